"""The testbed's servers and cluster, set up so that each test has them to itself."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import cards
import psutil
from support import BLAS_SETTINGS, processes_running, wait_for, write


def kill_agents(home):
    for process in processes_running("agent.boot", home):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Servers:
    """Writes targets for them, with connections, homes, claims and GPUs of this test's own."""

    def __init__(self, home, testbed):
        self.home, self.homes = home, Path(testbed("HOMES"))
        self.folder = Path(tempfile.mkdtemp(dir=self.homes))
        self.folder.chmod(0o1777)
        self.sockets = tempfile.mkdtemp()
        self.config = write(
            home.parent / "ssh_config",
            f"ControlPath {self.sockets}/%r@%h:%p\nInclude {testbed('SSH_CONFIG')}\n",
        )
        self.gpus()

    def far_home(self, user="ada"):
        return self.homes / user / self.folder.name

    def target(self, name, url, **settings):
        setup = [f"PATH={self.folder}:$PATH", f"export FARSIDE_CLAIMS={self.folder}/$HOSTNAME"]
        setup += [f"export {name}={value}" for name, value in BLAS_SETTINGS.items()]
        usual = {"ssh_config": str(self.config), "home": f"~/{self.folder.name}", "grace": 1}
        settings = {"url": url, "setup": setup, **usual, **settings}
        with open(self.home / "config.toml", "a") as config:
            config.write(
                f"[targets.{name}]\n" + "".join(f"{k} = {v!r}\n" for k, v in settings.items())
            )
        return name

    def gpus(self, *used):
        """Cards of 24 GiB, with this many MiB of each in use by someone."""
        self.pretend(cards.Host(tuple(cards.Card(used=each) for each in used)))

    def pretend(self, host):
        """Give every server the cards of a `cards.Host`."""
        cards.install(host, self.folder, python="/usr/bin/python3")

    def cut(self):
        """End every shared connection."""
        for socket in Path(self.sockets).iterdir():
            subprocess.run(
                ["ssh", "-F", "none", "-S", socket, "-O", "exit", "x"], capture_output=True
            )

    @contextlib.contextmanager
    def unreachable(self, host):
        config = self.config.read_text()
        self.config.write_text(f"Host {host}\n  Port 1\nHost *\n{config}")
        self.cut()
        try:
            yield
        finally:
            self.config.write_text(config)

    def close(self):
        import farside
        from farside.client.waiting import cancel_all

        with contextlib.suppress(farside.Error):
            cancel_all([job._handle for job in farside.jobs()])
        self.cut()
        for folder in (self.far_home("ada"), self.far_home("bob"), self.folder, self.sockets):
            shutil.rmtree(folder, ignore_errors=True)


def squeue(*words):
    return subprocess.check_output(["squeue", "--noheader", "--array", *words], text=True).split()


@contextlib.contextmanager
def whole_cluster():
    with open(os.environ["SLURM_CONF"]) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if left := squeue("--format=%F"):
                subprocess.run(["scancel", *set(left)])
            wait_for(lambda: not squeue(), 60)


def stand_in(name, script):
    """Puts a script before the real command, which it calls as $real."""
    path = Path(os.environ["PATH"].split(":")[0], name)
    write(path, f"#!/bin/sh\nreal={shutil.which(name)}\n{script}").chmod(0o755)


def stand_in_for_submits(script):
    """Like `stand_in`, for the calls of sbatch that are no mere trial."""
    stand_in("sbatch", f'[ "$1" = --test-only ] && exec $real "$@"\n{script}')
