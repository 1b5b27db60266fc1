"""The faults. They run inside the testbed's namespaces, where every process is the testbed's."""

import contextlib
import errno
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from support import wait_for, write

MARKS = {
    "agent": "farside.node.agent.boot",
    "runner": "farside.node.agent.forkserver",
    "watcher": "farside.client.watcher_process",
}
LONGEST = 2.0  # Seconds for which a disk stays full, a clock wrong or a connection cut.
# What farside keeps of its own, as a path from the state folder.
STATE = r"index\.jsonl|(groups|blobs|machines)/.*|.*/queue/\w+|jobs/\w+/(attempt-\d+/)?[\w.]+"
# libfaketime 0.9.10 takes a deadline on the monotonic clock for a time of day.
STEADY_SLEEP = b"""#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int clock_nanosleep(int clock, int flags, const void *until, void *left) {
    return syscall(SYS_clock_nanosleep, clock, flags, until, left) ? errno : 0;
}"""


def _hold(chance):
    time.sleep(LONGEST * chance.random())


def serving(role):
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if f"from {MARKS[role]} import main" in " ".join(process.info["cmdline"] or ()) and (
                role != "runner" or (os.getsid(process.pid) == process.pid and process.children())
            ):
                found.append(process)
    return found


def kill(chance, role):
    """False if there is none to kill."""
    with contextlib.suppress(IndexError, psutil.NoSuchProcess):
        chance.choice(serving(role)).kill()
        return True
    return False


def cut(chance, *ports):
    """Connections to these ports are reset, and new ones refused, for a while."""
    rule = ["OUTPUT", "-p", "tcp", "-m", "multiport", "--dports", ",".join(map(str, ports))]
    rule += ["-j", "REJECT", "--reject-with", "tcp-reset"]
    subprocess.run(["/usr/sbin/iptables", "-I", *rule], check=True)
    try:
        _hold(chance)
    finally:
        subprocess.run(["/usr/sbin/iptables", "-D", *rule], check=True)
    return True


def restart(chance, daemon, *ready, by=signal.SIGKILL):
    """Kill a daemon of the testbed's, start it as it was started, and wait until it answers."""
    (keeper,) = (
        process
        for process in psutil.process_iter(["name", "cmdline"])
        if process.info["name"] == "flock"
        and process.info["cmdline"][3].endswith(f".{daemon}.lock")
    )
    words, environment = keeper.cmdline(), keeper.environ()
    with open(f"/proc/{keeper.pid}/fd/1", "ab") as log:
        keeper.children()[0].send_signal(by)
        keeper.wait()
        _hold(chance)
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.run(["setsid", "-f", *words], env=environment, cwd="/", **streams)
    wait_for(lambda: not subprocess.run(ready, capture_output=True).returncode, 120)
    return True


@contextlib.contextmanager
def slurm_administrator():
    """Slurm drains a node on which it could not start a job, and holds the job, until told."""

    def tend():
        while not over.wait(2):
            subprocess.getoutput(
                "sinfo -ht drain -o %N | xargs -rI% scontrol update nodename=% state=resume; "
                "squeue -hrt PD -o '%i %r' | awk '/held/ {print $1}' | xargs -r scontrol release"
            )

    over = threading.Event()
    threading.Thread(target=tend, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def reboot(chance, host):
    subprocess.run(["docker", "restart", "--time=0", host], check=True, capture_output=True)
    return True


@contextlib.contextmanager
def small_disk(folder, owner=0):
    """A tmpfs in the place of a folder, with the same files."""
    folder.mkdir(exist_ok=True)
    files = {path: path.read_bytes() for path in folder.iterdir()}
    options = f"size=256m,mode=700,uid={owner}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
    for path, data in files.items():
        path.write_bytes(data)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(chance, disks):
    """For a while, all room is taken as soon as it comes free."""
    ballast, until = chance.choice(disks) / "ballast", time.monotonic() + LONGEST * chance.random()
    with open(ballast, "wb", buffering=0) as file:
        while not file.tell() or time.monotonic() < until:
            try:
                file.write(bytes(2**20))
            except OSError as problem:
                assert problem.errno == errno.ENOSPC
                time.sleep(0.005)
    ballast.unlink()
    return True


def truncate(chance, homes, damaged):
    """Mostly a file that was written lately. Notes the jobs whose own file it was."""
    files = {}
    for home in homes:
        for folder, _, names in os.walk(home):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    if re.fullmatch(STATE, str(path.relative_to(home))) and path.stat().st_size:
                        files[path, home] = path.stat()
    newest = sorted(files, key=lambda file: -files[file].st_mtime)
    if not newest:
        return False
    path, home = file = chance.choice(newest[: chance.choice([10, 40, None])])
    names = [f"{p.relative_to(h)}" for p, h in files if os.path.samestat(files[p, h], files[file])]
    try:
        os.truncate(path, chance.choice([0, chance.randrange(files[file].st_size)]))
    except FileNotFoundError:
        return False
    damaged += names
    return f"{path.relative_to(home.parent)}"


class Clock:
    """A Python whose time of day, and that of all that it starts, can be set by libfaketime."""

    def __init__(self, folder):
        self._offset = write(folder / "offset", "+0")
        (library,) = Path("/usr/lib").glob("*/faketime/libfaketime.so.1")
        steady = folder / "steady.so"
        subprocess.run(["cc", "-shared", "-xc", "-o", steady, "-"], input=STEADY_SLEEP, check=True)
        # It passes for the environment's own, so that farside starts it again for its agent.
        self.python = write(
            folder / "bin/python",
            f"""\
            #!/bin/bash
            export LD_PRELOAD={steady}:{library} FAKETIME_TIMESTAMP_FILE={self._offset}
            export FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1
            exec -a "$0" {sys.executable} "$@"
            """,
        )
        self.python.chmod(0o755)
        (folder / "bin/python3").symlink_to("python")
        for name in ("lib", "pyvenv.cfg", "bin/uv"):
            (folder / name).symlink_to(Path(sys.prefix, name))

    def jump(self, chance):
        """By an hour or by two days, either way, and later back."""
        for offset in (chance.choice("+-") + chance.choice(["1h", "2d"]), "+0"):
            write(self._offset.with_name("draft"), offset).replace(self._offset)
            _hold(chance)
        return True
