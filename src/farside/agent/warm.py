"""A warm interpreter: it imports libraries once, then forks a runner for each order.

It ends rather than fork from a state that a fresh Python would not be in. The agent then sees the
order's listener close, and starts another interpreter or a cold job.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
from typing import Any

from farside.agent.attendant import attend
from farside.agent.home import Home
from farside.runner import work
from farside.runner.boot import sitecustomize
from farside.runner.cgroup import nursery
from farside.runner.files import read_bytes
from farside.runner.launch import Launch
from farside.runner.libraries import FORK_SAFE, renew
from farside.runner.supervisor import fork


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def _threads_survive_a_fork() -> bool:
    """Libraries that can be forked stop their threads for it, or have only an allocator's."""
    if not (pid := fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    names = (read_bytes(f"/proc/self/task/{thread}/comm") for thread in others)
    return any(name and not name.startswith(b"jemalloc") for name in names)


class _Libraries:
    def __init__(self) -> None:
        self._tried: set[str] = set()
        self._stamps: dict[str, object] = {}

    def prepare(self, path: list[str], modules: list[str]) -> None:
        if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            sys.exit("A package has changed since it was imported; starting afresh.")
        new = [name for name in ("farside.runner.call", *modules) if name not in self._tried]
        if not new:
            return
        self._tried.update(new)
        sys.path[:] = path
        self._watch([folder for folder in path if folder.endswith("-packages")])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gc.disable()  # Nearly all that an import makes is kept.
        for name in new:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as missing:
                if not f"{name}.".startswith(f"{missing.name}."):
                    raise
        untested = set(new) - {"farside.runner.call", *FORK_SAFE}
        if threading.active_count() > 1 or (untested and _threads_survive_a_fork()):
            print(f"Importing {', '.join(new)} left threads running; starting cold.", flush=True)
            os._exit(1)
        spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        self._watch([file for space in spaces if isinstance(file := space.get("__file__"), str)])
        gc.freeze()  # A job's collections would otherwise copy every page of the libraries.
        gc.enable()

    def _watch(self, paths: list[str]) -> None:
        self._stamps.update({path: _stamp(path) for path in paths if path not in self._stamps})


def _serve(control: socket.socket) -> tuple[dict[str, Any], socket.socket]:
    """Returns only in a new runner, with its order and its listener."""
    libraries = _Libraries()
    while True:
        size, handed, _, _ = socket.recv_fds(control, 4, 1)
        if not size:
            os._exit(0)
        order = json.loads(control.recv(int.from_bytes(size, "big"), socket.MSG_WAITALL))
        if order["path"] is not None:
            libraries.prepare(order["path"], order["modules"])
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the runners.
        for descriptor in handed:
            os.set_inheritable(descriptor, False)
            if not fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return order, socket.socket(fileno=descriptor)
            os.close(descriptor)


def _become(launch: Launch, first_environment: dict[str, str]) -> None:
    """Make this fork what a Python started for the job would be, and call the function."""
    from farside.runner import call

    for name, value in launch.environment.items():
        if first_environment.get(name) != value:  # What a library changed since, it keeps.
            os.environ[name] = value
    sitecustomize.freeze()
    renew()
    call.main(launch.record.call)


def main() -> None:
    home, first_environment = Home(sys.argv[1]), dict(os.environ)
    sitecustomize.emulate_cpu_count()
    nursery()  # While this is the only process of its scope.
    with socket.socket(fileno=int(sys.argv[2])) as control:
        control.set_inheritable(False)
        order, listener = _serve(control)
    launch = attend(home, order["job"], order["grant"], listener)
    if order["path"] is None:
        work.execute(launch)
    _become(launch, first_environment)
