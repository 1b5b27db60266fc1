"""A warm forkserver: it imports libraries once, then forks runners, which fork jobs.

Each ends rather than fork from a state that a fresh Python would not be in. The agent then sees the
order's listener close, and starts another forkserver or a cold job.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from farside.node.agent.forkserver_process import CONTROL
from farside.node.agent.runner_main import attend
from farside.node.boot import sitecustomize
from farside.node.function import fast_exit
from farside.node.function.fork_safety import FORK_SAFE, renew
from farside.node.isolation.cgroup import delegated_cgroup
from farside.node.isolation.process import Isolation
from farside.node.runner import child
from farside.node.runner.launch import Launch
from farside.node.runner.supervisor import fork
from farside.state.files import read_bytes
from farside.state.home import Home

_BURST = 1.0  # Seconds.
_PATIENCE = 300  # Seconds, after which imports are taken to have hung.


def _threads_survive_a_fork() -> bool:
    """Libraries that can be forked stop their threads for it, or have only an allocator's."""
    if not (pid := fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    names = (read_bytes(f"/proc/self/task/{thread}/comm") for thread in others)
    return any(name and not name.startswith(b"jemalloc") for name in names)


def _version(path: str) -> tuple[int, int, int] | None:
    """What differs after a file is written or replaced. The first part is when it was written.

    It is not the time of the last status change, which uv moves by linking the file elsewhere.
    """
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_ino, found.st_size


class _Libraries:
    def __init__(self) -> None:
        self._stamps: dict[str, object] = {}
        self._installed: dict[str, object] = {}
        self._checked = 0.0

    def check(self) -> None:
        """An installer always changes site-packages itself. A file below it changes only by hand,
        so those, of which there are thousands, are not looked at again within a burst of jobs."""
        stamps = self._stamps
        if time.monotonic() - self._checked > _BURST:
            stamps, self._checked = {**stamps, **self._installed}, time.monotonic()
        if any(_version(file) != mark for file, mark in stamps.items()):
            sys.exit("A package has changed since it was imported; starting afresh.")

    def load(self, path: list[str], modules: list[str]) -> None:
        self.check()
        sys.path[:] = path = path or list(sys.path)
        began = time.time_ns()
        frozen = "FARSIDE_CODE" in os.environ  # The project's folders change, but not its snapshot.
        self._watch([folder for folder in path if folder.endswith("-packages") or not frozen])
        gc.disable()  # Nearly all that an import makes is kept.
        for name in ("farside.node.function.call", *modules):
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as missing:
                if not f"{name}.".startswith(f"{missing.name}."):
                    raise
        untested = set(modules) - set(FORK_SAFE)
        if threading.active_count() > 1 or (untested and _threads_survive_a_fork()):
            print(
                f"Importing {', '.join(modules)} left threads running; starting cold.", flush=True
            )
            os._exit(1)
        spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        files = [file for space in spaces if isinstance(file := space.get("__file__"), str)]
        if any((mark := _version(file)) and began < mark[0] < time.time_ns() for file in files):
            sys.exit("A package changed while it was being imported; starting afresh.")
        self._watch(files)
        # What the user named may be work in progress, wherever it lies.
        theirs = (getattr(sys.modules.get(name), "__file__", None) for name in untested)
        self._stamps.update({file: _version(file) for file in theirs if file})
        gc.freeze()  # A job's collections would otherwise copy every page of the libraries.
        gc.enable()

    def _watch(self, paths: list[str]) -> None:
        standard = f"{os.path.dirname(os.__file__)}/"
        for path in paths:
            installed = os.path.isfile(path) and ("-packages/" in path or path.startswith(standard))
            (self._installed if installed else self._stamps).setdefault(path, _version(path))


def _orders(control: socket.socket) -> Iterator[tuple[dict[str, Any], list[socket.socket]]]:
    while True:
        size, descriptors, _, _ = socket.recv_fds(control, 4, 1)
        if not size:
            os._exit(0)
        handed = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        for each in handed:
            each.set_inheritable(False)
        yield json.loads(control.recv(int.from_bytes(size, "big"), socket.MSG_WAITALL)), handed


def _be_forkserver(control: socket.socket, libraries: _Libraries) -> socket.socket:
    """Returns only in a new runner, with the socket on which its orders will come."""
    for order, handed in _orders(control):
        if "modules" in order:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.sched_setaffinity(0, order["cores"])
            signal.alarm(_PATIENCE)
            libraries.load(order["path"], order["modules"])
            signal.alarm(0)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the runners.
        if not fork():
            break
        handed[0].close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    return handed[0]


def _be_runner(control: socket.socket, libraries: _Libraries, home: Home) -> tuple[Isolation, bool]:
    """Supervise one attempt after another. Returns only in a job's own process."""
    for order, handed in _orders(control):
        libraries.check()
        if isolation := attend(home, order["job"], order["grant"], handed[0]):
            break
    assert isolation is not None
    return isolation, order["warm"]


def _become(launch: Launch, first_environment: dict[str, str]) -> NoReturn:
    """Make this fork what a Python started for the job would be, and call the function."""
    from farside.node.function import call

    # What a library changed after the forkserver began, it keeps.
    os.environ.update(launch.environment.items() - first_environment.items())
    sitecustomize.freeze()
    sitecustomize.log_writes()
    into = call.own_folder(launch.record)
    renew()
    assert launch.record.call is not None
    inherited = set(sys.modules)
    gc.freeze()
    # A GPU's driver, or a module that we have not tested, gets the shutdown it was written for.
    thorough = bool(launch.gpus or set(launch.record.spec.named_preloads) - set(FORK_SAFE))
    fast_exit.exit_process(call.run(launch.record.call, into), inherited, thorough=thorough)


def main() -> None:
    home, first_environment, libraries = Home(sys.argv[1]), dict(os.environ), _Libraries()
    sitecustomize.emulate_cpu_count()
    if not sys.flags.no_site:  # Not a bare one: it will call functions, so begin on that now.
        with contextlib.suppress(ImportError):
            import farside.node.function.call  # noqa: F401
    sitecustomize.freeze()  # Only one that preloads the user's own code has any to serve yet.
    delegated_cgroup()  # While this is the only process of its scope.
    with socket.socket(fileno=CONTROL) as control:
        control.set_inheritable(False)
        own_control = _be_forkserver(control, libraries)
    with own_control:
        isolation, warm = _be_runner(own_control, libraries, home)
    if not warm:
        child.execute(isolation)
    _become(isolation.launch, first_environment)
