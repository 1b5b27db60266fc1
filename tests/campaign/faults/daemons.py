"""Cuts connections to the testbed's daemons and servers, and restarts them."""

import contextlib
import signal
import subprocess
import threading

import psutil
from support import wait_for

from campaign.faults import last_a_while

_TURNS_BEFORE_REGISTRATION = 6  # Slurm gives a job 10 s to appear on its node.
_RESUME_AND_RELEASE = (
    "sinfo -ht drain -o %N | xargs -rI% scontrol update nodename=% state=resume; "
    "squeue -hrt PD -o '%i %r' | awk '/held/ {print $1}' | xargs -r scontrol release"
)


def cut(chance, ports):
    """Reset the connections to some ports, and refuse new ones, for a while."""
    rule = ["OUTPUT", "-p", "tcp", "-m", "multiport", "--dports", ",".join(map(str, ports))]
    rule += ["-j", "REJECT", "--reject-with", "tcp-reset"]
    subprocess.run(["/usr/sbin/iptables", "--wait", "-I", *rule], check=True)
    try:
        last_a_while(chance)
    finally:
        subprocess.run(["/usr/sbin/iptables", "--wait", "-D", *rule], check=True)
    return True


def restart(chance, daemon, ready, by=signal.SIGKILL):
    """Kill a daemon, start it as it was started, and wait until the command `ready` succeeds."""
    keeper = _keeper_of(daemon)
    # The campaign has mounts of its own, which a daemon must not inherit.
    start = ["/usr/bin/nsenter", "--target=1", "--mount", "setsid", "-f", *keeper.cmdline()]
    environment = keeper.environ()
    with open(f"/proc/{keeper.pid}/fd/1", "ab") as log:
        keeper.children()[0].send_signal(by)
        keeper.wait()
        last_a_while(chance)
        subprocess.run(start, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    wait_for(lambda: subprocess.run(ready, capture_output=True).returncode == 0, 120)
    return True


def _keeper_of(daemon):
    """The `flock` that has started one of the testbed's daemons, and holds its lock."""
    for process in psutil.process_iter(["name", "cmdline"]):
        is_flock = process.info["name"] == "flock"
        if is_flock and any(word.endswith(f".{daemon}.lock") for word in process.info["cmdline"]):
            return process
    raise LookupError(f"The testbed's {daemon} is not running.")


def reboot(chance, host):
    subprocess.run(["docker", "restart", "--time=0", host], check=True, capture_output=True)
    return True


def _lists_only_lost_jobs():
    """Whether Slurm lists jobs as running, though none has a process.

    A controller that has crashed may have forgotten their endings. It learns of them only when the
    nodes next register, which `scontrol reconfigure` brings forward.
    """
    if any(process.info["name"] == "slurmstepd" for process in psutil.process_iter(["name"])):
        return False
    return bool(subprocess.run(["squeue", "-ht", "R"], capture_output=True).stdout)


@contextlib.contextmanager
def slurm_administrator():
    """Resume the nodes that Slurm drains, release the jobs that it holds, and find lost ones."""
    over = threading.Event()

    def tend():
        turns_with_no_process = 0
        while not over.wait(2):
            subprocess.getoutput(_RESUME_AND_RELEASE)
            turns_with_no_process = turns_with_no_process + 1 if _lists_only_lost_jobs() else 0
            if turns_with_no_process > _TURNS_BEFORE_REGISTRATION:
                subprocess.run(["scontrol", "reconfigure"], capture_output=True)
                turns_with_no_process = 0

    threading.Thread(target=tend, daemon=True).start()
    try:
        yield
    finally:
        over.set()
