"""A forkserver's process: it imports libraries once, then forks runners, which fork jobs.

Each ends rather than fork from a state that a fresh Python would not be in. The agent then sees the
attempt's listener close, and starts another forkserver or a cold job.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

from farside.node.agent.forkserver_process import CONTROL
from farside.node.agent.handover import receive_request
from farside.node.agent.runner_main import supervise_attempt
from farside.node.boot import debug_hooks, sitecustomize
from farside.node.function import fast_exit
from farside.node.function.fork_safety import FORK_SAFE, renew
from farside.node.isolation.cgroup import delegated_cgroup
from farside.node.isolation.process import Isolation
from farside.node.machine import pin_to_cores
from farside.node.runner import child
from farside.node.runner.launch import ROOT, Launch
from farside.node.runner.processes import fork
from farside.state.files import read_bytes
from farside.state.home import Home

_FULL_CHECK_INTERVAL = 1.0  # The least seconds between two looks at all installed files.
_IMPORT_TIMEOUT = 300  # Seconds, after which imports are taken to have hung.

# When a file was written, in nanoseconds, its inode and its size.
_FileVersion = tuple[int, int, int]


def _threads_survive_a_fork() -> bool:
    """Fork, and say whether other threads are still running afterwards.

    Libraries that can be forked stop their threads for it, or have only an allocator's.
    """
    pid = fork()
    if not pid:
        os._exit(0)
    os.waitpid(pid, 0)
    other_threads = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    names = (read_bytes(f"/proc/self/task/{thread}/comm") for thread in other_threads)
    return any(name and not name.startswith(b"jemalloc") for name in names)


def _version_of(path: str) -> _FileVersion | None:
    """What differs after a file is written or replaced. None if it is not there.

    It has no time of the last status change, which uv moves by linking the file elsewhere.
    """
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_ino, found.st_size


def _was_written_since(path: str, since_ns: int) -> bool:
    """Whether a file was written between a time and now. One dated in the future was not."""
    version = _version_of(path)
    if version is None:
        return False
    written_ns, _, _ = version
    return since_ns < written_ns < time.time_ns()


def _import_if_there(name: str) -> None:
    """Import a module, unless it or a package above it is missing."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as missing:
        is_itself_missing = f"{name}.".startswith(f"{missing.name}.")
        if not is_itself_missing:
            raise


def _imported_files() -> list[str]:
    """The files of all the modules that this process has imported."""
    files = []
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str):
            files.append(file)
    return files


class _Libraries:
    """Imports libraries, and ends the process if they have changed on disk since."""

    def __init__(self) -> None:
        # An installer always changes site-packages itself. A file below it changes only by hand,
        # so those, of which there are thousands, are not looked at again within a burst of jobs.
        self._always_checked: dict[str, _FileVersion | None] = {}
        self._installed: dict[str, _FileVersion | None] = {}
        self._last_full_check = 0.0

    def exit_if_changed(self) -> None:
        versions = self._always_checked
        if time.monotonic() - self._last_full_check > _FULL_CHECK_INTERVAL:
            versions = {**versions, **self._installed}
            self._last_full_check = time.monotonic()
        if any(_version_of(path) != version for path, version in versions.items()):
            sys.exit("A package has changed since it was imported; starting afresh.")

    def load(self, path: list[str], modules: list[str]) -> None:
        """Import modules from a search path, or from the current one if that is empty."""
        self.exit_if_changed()
        if path:
            sys.path[:] = path
        began = time.time_ns()
        if "FARSIDE_CODE" in os.environ:  # The project's folders change, but not its snapshot.
            self._watch([folder for folder in sys.path if folder.endswith("-packages")])
        else:
            self._watch(sys.path)

        gc.disable()  # Nearly all that an import makes is kept.
        for name in ("farside.node.function.call", *modules):
            _import_if_there(name)
        untested = set(modules) - set(FORK_SAFE)
        if threading.active_count() > 1 or (untested and _threads_survive_a_fork()):
            names = ", ".join(modules)
            print(f"Importing {names} left threads running; starting cold.", flush=True)
            os._exit(1)

        files = _imported_files()
        if any(_was_written_since(file, began) for file in files):
            sys.exit("A package changed while it was being imported; starting afresh.")
        self._watch(files)
        for name in untested:  # What the user named may be work in progress, wherever it lies.
            if file := getattr(sys.modules.get(name), "__file__", None):
                self._always_checked[file] = _version_of(file)
        gc.freeze()  # A job's collections would otherwise copy every page of the libraries.
        gc.enable()

    def _watch(self, paths: list[str]) -> None:
        """Note the versions of files and folders, unless they have been noted before."""
        standard_library = f"{os.path.dirname(os.__file__)}/"
        farside_itself = f"{ROOT}/farside/"  # In a runtime bundle it is outside site-packages.
        for path in paths:
            is_of_a_library = "-packages/" in path or path.startswith(
                (standard_library, farside_itself)
            )
            if is_of_a_library and os.path.isfile(path):
                self._installed.setdefault(path, _version_of(path))
            else:
                self._always_checked.setdefault(path, _version_of(path))


def _be_forkserver(control: socket.socket, libraries: _Libraries) -> socket.socket:
    """Import modules and fork runners, as the agent asks.

    Returns only in a new runner, with the socket on which its requests will come.
    """
    while True:
        request, handed = receive_request(control)
        if "modules" in request:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            pin_to_cores(request["cores"])
            signal.alarm(_IMPORT_TIMEOUT)
            libraries.load(request["path"], request["modules"])
            signal.alarm(0)
            continue
        runner_control = handed[0]
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the runners.
        if fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            return runner_control
        runner_control.close()


def _be_runner(control: socket.socket, libraries: _Libraries, home: Home) -> tuple[Isolation, bool]:
    """Supervise one attempt after another.

    Returns only in a job's own process, with its isolation and whether it starts warm.
    """
    while True:
        request, handed = receive_request(control)
        libraries.exit_if_changed()
        isolation = supervise_attempt(home, request["job"], request["grant"], listener=handed[0])
        if isolation:
            return isolation, request["warm"]


def _be_warm_job(launch: Launch, first_environment: dict[str, str]) -> NoReturn:
    """Make this fork what a Python started for the job would be, and call the function."""
    from farside.node.function import call

    # What a library changed after the forkserver began, it keeps.
    os.environ.update(launch.environment.items() - first_environment.items())
    sitecustomize.freeze()
    sitecustomize.log_writes()
    sitecustomize.check_gpu()
    debug_hooks.install()
    own_folder = call.own_folder(launch.record)
    renew()
    inherited = set(sys.modules)
    gc.freeze()
    # A GPU's driver, or a module that we have not tested, gets the shutdown it was written for.
    untested = set(launch.record.spec.named_preloads) - set(FORK_SAFE)
    thorough = bool(launch.gpus or untested)
    status = call.run(launch.record, own_folder)
    fast_exit.exit_process(status, inherited, thorough=thorough)


def main() -> None:
    """Be a forkserver; in its forks, a runner; and in theirs, a job. The argument is the home."""
    gc.disable()
    home = Home(sys.argv[1])
    first_environment = dict(os.environ)
    libraries = _Libraries()
    sitecustomize.emulate_cpu_count()
    if not sys.flags.no_site:  # Not a bare one: it will call functions, so begin on that now.
        with contextlib.suppress(ImportError):
            # This checks each file that a job compiles. A job that loaded it could not exit fast.
            import hashlib  # noqa: F401

            import farside.node.function.call  # noqa: F401
    sitecustomize.freeze()  # Only one that preloads the user's own code has any to serve yet.
    delegated_cgroup()  # While this is the only process of its scope.
    gc.freeze()
    gc.enable()

    with socket.socket(fileno=CONTROL) as control:
        control.set_inheritable(False)
        runner_control = _be_forkserver(control, libraries)
    with runner_control:
        isolation, is_warm = _be_runner(runner_control, libraries, home)
    if not is_warm:
        child.execute(isolation)
    _be_warm_job(isolation.launch, first_environment)
