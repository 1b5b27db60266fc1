"""The libraries of a forkserver: importing them, and noticing that they have changed on disk."""

from __future__ import annotations

import gc
import glob
import importlib
import os
import site
import sys
import threading
import time
from collections.abc import Mapping

from farside.node.function.fork_safety import FORK_SAFE
from farside.node.runner.launch import ROOT
from farside.node.runner.processes import fork
from farside.state.files import read_bytes

_FULL_CHECK_INTERVAL = 1.0  # The least seconds between two looks at all installed files.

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


def _site_paths() -> list[str]:
    """What Python made `sys.path` from: each `.pth` file, and the user's folder if it may have one.

    `pip install --user` creates that folder, and `conda develop` appends to such a file.
    """
    paths = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for folder in sys.path:
        if folder.endswith("-packages"):
            paths += glob.glob(f"{glob.escape(folder)}/*.pth")
    return paths


def _change_variables(changes: Mapping[str, str | None]) -> None:
    """Set some variables, and delete those whose value is None."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class Libraries:
    """Imports libraries, and ends the process if they have changed on disk since."""

    def __init__(self) -> None:
        # An installer always changes site-packages itself. A file below it changes only by hand,
        # so those, of which there are thousands, are not looked at again within a burst of jobs.
        self._always_checked: dict[str, _FileVersion | None] = {}
        self._installed: dict[str, _FileVersion | None] = {}
        self._last_full_check = 0.0
        self._variables: dict[str, str | None] = {}

    def set_variables(self) -> None:
        """Set the variables that the libraries set as they were imported."""
        _change_variables(self._variables)

    def _take_back_variables(self, before: Mapping[str, str]) -> None:
        """Note how the libraries have changed the variables, and undo that.

        In an allocation or a pod, a job's variables are made from those of its forkserver.
        """
        changed = {name for name, _ in os.environ.items() ^ before.items()}
        self._variables = {name: os.environ.get(name) for name in changed}
        _change_variables({name: before.get(name) for name in changed})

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
        self._watch([*self._folders_to_watch(), *_site_paths()])

        gc.disable()  # Nearly all that an import makes is kept.
        environment = dict(os.environ)
        self.set_variables()
        self._import(modules)
        self._take_back_variables(environment)
        files = _imported_files()
        if any(_was_written_since(file, began) for file in files):
            sys.exit("A package changed while it was being imported; starting afresh.")
        self._watch(files)
        # What the user named may be work in progress, wherever it lies.
        for name in set(modules) - set(FORK_SAFE):
            if file := getattr(sys.modules.get(name), "__file__", None):
                self._always_checked[file] = _version_of(file)
        gc.freeze()  # A job's collections would otherwise copy every page of the libraries.
        gc.enable()

    def _folders_to_watch(self) -> list[str]:
        if "FARSIDE_CODE" in os.environ:  # The project's folders change, but not its snapshot.
            return [folder for folder in sys.path if folder.endswith("-packages")]
        return sys.path

    def _import(self, modules: list[str]) -> None:
        """Import what calls a function, and the modules. Ends the process if it cannot fork."""
        for name in ("farside.node.function.call", *modules):
            _import_if_there(name)
        untested = set(modules) - set(FORK_SAFE)
        if threading.active_count() > 1 or (untested and _threads_survive_a_fork()):
            names = ", ".join(modules)
            print(f"Importing {names} left threads running; starting cold.", flush=True)
            os._exit(1)

    def _watch(self, paths: list[str]) -> None:
        """Note the versions of files and folders, unless they have been noted before."""
        standard_library = f"{os.path.dirname(os.__file__)}/"
        farside_itself = f"{ROOT}/farside/"  # In a runtime bundle it is outside site-packages.
        for path in paths:
            is_of_a_library = "-packages/" in path or path.startswith(
                (standard_library, farside_itself)
            )
            if is_of_a_library and os.path.isfile(path) and not path.endswith(".pth"):
                self._installed.setdefault(path, _version_of(path))
            else:
                self._always_checked.setdefault(path, _version_of(path))
