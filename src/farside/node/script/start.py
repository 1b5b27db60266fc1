"""Makes a fork of a forkserver what `python SCRIPT` is once it has made its leading imports."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import resource
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import decode_source
from typing import NamedTuple

from farside.node.boot import sitecustomize
from farside.node.function.fork_safety import READ_AT_START
from farside.node.runner.launch import Launch
from farside.node.script.decision import ScriptCommand, script_command
from farside.node.script.leading_imports import leading_imports
from farside.node.script.plan import find_program
from farside.state.files import within

_RUN_AS_PYTHON_STARTS = {"sitecustomize", "usercustomize"}


class MustStartCold(Exception):
    """A fork would not be what a new Python is. The text says why."""


class FirstState(NamedTuple):
    """How a forkserver was before it imported any library."""

    environment: Mapping[str, str]
    python_path: Sequence[str]  # The beginning of `path`, which it had from PYTHONPATH.
    path: Sequence[str]
    stack_limit: int


def stack_limit() -> int:
    """This process's soft limit on the size of its stack."""
    soft, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return soft


def python_path(variable: str) -> list[str]:
    """What a job's PYTHONPATH puts on `sys.path`: all but the first folder, which is farside's."""
    entries = map(os.path.abspath, variable.split(os.pathsep))
    return list(dict.fromkeys(entries))[1:]


class _ScriptCall(partial[object]):
    """Runs a script with no frame of its own, and flushes the streams afterwards, as Python does.

    Python's `main` drops this as soon as it has returned or raised, before any traceback is shown.
    """

    def __del__(self) -> None:
        for name in ("stderr", "stdout"):
            with contextlib.suppress(Exception):  # The script may have closed or replaced it.
                getattr(sys, name).flush()


class WarmScript:
    """A job's script in this process. `prepare` it, and then call what that returns."""

    def __init__(self, launch: Launch, first: FirstState) -> None:
        self._launch = launch
        self._first = first
        self._words = launch.command()
        command = script_command(self._words)
        assert command is not None
        self._command: ScriptCommand = command
        self._file = os.path.join(os.getcwd(), command.target)  # Python does not normalise it.
        self._frozen: sitecustomize.FrozenCode | None = None

    def prepare(self, libraries: Sequence[str], sought: Set[str]) -> Callable[[], object]:
        """Take on the job's variables, path, arguments and code, and return what runs the script.

        The forkserver has imported `libraries`, and has looked for the top-level modules `sought`.
        Raises `MustStartCold`, and then the process is fit only to execute the command.
        """
        self._check_process()
        os.environ.update(self._launch.environment.items() - self._first.environment.items())
        sys.path[:] = self._import_path()
        self._frozen = sitecustomize.freeze()

        found = leading_imports(self._command, os.getcwd(), sys.path, self._read, len(libraries))
        if found.libraries[: len(libraries)] != tuple(libraries):
            raise MustStartCold("its first imports are not those of its snapshot")
        self._check_shadows({*sought, *found.installed, *_RUN_AS_PYTHON_STARTS})

        if hasattr(sys, "orig_argv"):
            sys.orig_argv[:] = self._words
        return self._prepare_module() if self._command.is_module else self._prepare_file()

    def _check_process(self) -> None:
        """Check that the forkserver began as the job's own Python would have."""
        environment = self._launch.environment
        python = find_program(self._command.python, environment.get("PATH", ""), os.getcwd())
        if python != sys.executable:
            raise MustStartCold(f"its Python is {python}, and not {sys.executable}")
        for name, _ in environment.items() - self._first.environment.items():
            if name != "PYTHONPATH" and re.search(READ_AT_START, name):
                raise MustStartCold(f"it has its own {name}")
        # An empty entry stands for the working directory.
        library_path = environment.get("LD_LIBRARY_PATH")
        if library_path and "" in library_path.split(os.pathsep) and glob.glob("*.so*"):
            raise MustStartCold("its working directory has shared libraries")
        if stack_limit() != self._first.stack_limit:  # Threads take their size from the first.
            raise MustStartCold("it has its own limit on the stack")

    def _import_path(self) -> list[str]:
        """`sys.path` with the job's own folder and PYTHONPATH in place of the forkserver's."""
        replaced = self._first.python_path
        if sys.path[: len(replaced)] != replaced:
            raise MustStartCold("a package has put a folder before those of PYTHONPATH")
        rest = [*python_path(self._launch.environment["PYTHONPATH"]), *sys.path[len(replaced) :]]
        is_module = self._command.is_module
        first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(self._file))
        return [first, *dict.fromkeys(rest)]

    def _read(self, path: str) -> bytes | None:
        """A file as the job is to have it, which is the frozen one if there is one."""
        blob = self._frozen.blob(path) if self._frozen else None
        try:
            with open(blob or path, "rb") as file:
                return file.read()
        except OSError:
            return None

    def _check_shadows(self, sought: Set[str]) -> None:
        """Check that no folder of the job's own has a module that the forkserver looked for."""
        for folder in filter(self._is_jobs_own, sys.path):
            for name in sought & self._names_in(folder):
                spec = PathFinder.find_spec(name, [folder])
                # A folder with no `__init__.py` counts only where there is no other of its name.
                if spec and (spec.origin or name not in sys.modules):
                    raise MustStartCold(f"{folder} has its own {name}")

    def _is_jobs_own(self, folder: str) -> bool:
        """Whether the job may find other modules in a folder than the forkserver did."""
        if folder == sys.path[0] or folder not in self._first.path:
            return True
        is_pythons = folder.endswith("-packages") or within(folder, f"{sys.base_prefix}/lib")
        return within(folder, self._launch.record.code.root) and not is_pythons

    def _names_in(self, folder: str) -> set[str]:
        """What a folder has, on disk or frozen, less any suffixes."""
        names = self._frozen.names_in(folder) if self._frozen else []
        try:
            names += os.listdir(folder)
        except FileNotFoundError:
            pass
        except OSError:  # Such as a zip file.
            raise MustStartCold(f"{folder} cannot be listed") from None
        return {name.partition(".")[0] for name in names}

    def _prepare_module(self) -> Callable[[], object]:
        sys.argv[:] = ["-m", *self._command.arguments]
        return partial(runpy._run_module_as_main, self._command.target)  # type: ignore[attr-defined]

    def _prepare_file(self) -> Callable[[], object]:
        blob = self._frozen.blob(self._file) if self._frozen else None
        if blob and not sitecustomize.is_whole(blob):
            raise MustStartCold("its frozen copy is damaged")
        source = self._read(self._file) or b""
        try:
            decode_source(source)  # Python refuses a script even for a comment that is not text.
            code = compile(source, self._file, "exec", dont_inherit=True)
        except (SyntaxError, UnicodeError, Warning):
            raise MustStartCold("it does not compile") from None
        sys.argv[:] = [self._command.target, *self._command.arguments]
        main = vars(sys.modules["__main__"])
        loader = SourceFileLoader("__main__", self._file)
        main.update(__file__=self._file, __loader__=loader)
        if sys.version_info < (3, 15):
            main["__cached__"] = None
        return _ScriptCall(exec, code, main)
