"""Finds the tested libraries that a script imports before it does anything else.

The walk follows Python's own order, into the project's modules too. It stops at the first statement
that could affect a later import. It runs nothing, and has files only from the `read` it is given.
"""

from __future__ import annotations

import ast
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from farside.node.function.fork_safety import FORK_SAFE
from farside.node.script.decision import ScriptCommand

Reader = Callable[[str], "bytes | None"]  # A file's contents by its path, or None if there is none.

# The walk passes over these, and the script imports them itself. None of them configures a tested
# library, or loads a shared library that one of those has its own version of, as sqlite3 may.
_NEUTRAL = frozenset(
    """
    __future__ abc argparse array ast asyncio atexit base64 bisect bz2 calendar cmath codecs
    collections concurrent configparser contextlib contextvars copy csv ctypes dataclasses datetime
    decimal difflib enum errno faulthandler fcntl fnmatch fractions functools gc getopt getpass glob
    gzip hashlib heapq html http importlib inspect io itertools json locale logging lzma math mmap
    multiprocessing numbers operator os pathlib pdb pickle platform pprint queue random re resource
    runpy secrets select shlex shutil signal socket statistics string struct subprocess sys tarfile
    tempfile textwrap threading time timeit tomllib traceback types typing unicodedata urllib uuid
    warnings weakref xml zipfile zlib
    joblib tqdm typing_extensions
    """.split()  # noqa: SIM905
)
_IMPORTS_UNTESTED_LIBRARIES = "torch.utils.tensorboard"


class LeadingImports(NamedTuple):
    """What a script imports before it does anything else."""

    libraries: tuple[str, ...]  # The tested ones and their tested parts, in the script's order.
    installed: frozenset[str]  # The top-level modules that were taken not to be the project's.


class _Stop(Exception):
    """The walk has come to something that could matter."""


class _Module(NamedTuple):
    """A module or a package that the walk can read."""

    source: bytes
    folders: Sequence[str]  # Where its submodules are. Only a package has any.


def leading_imports(
    command: ScriptCommand, cwd: str, folders: Sequence[str], read: Reader, enough: float = math.inf
) -> LeadingImports:
    """The leading imports of a command's script or module, which imports from `folders`.

    The walk ends early once it has `enough` libraries.
    """
    walk = _Walk(folders, read, enough)
    try:
        if command.is_module:
            walk.run_module(command.target)
        else:
            walk.run(read(os.path.join(cwd, command.target)) or b"", package="")
    except (_Stop, RecursionError):
        pass
    return LeadingImports(tuple(walk.libraries), frozenset(walk.installed))


def _statements(source: bytes) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The job shows them as it compiles the file.
            return ast.parse(source).body
    except (SyntaxError, ValueError, MemoryError):
        raise _Stop from None


def _is_inert(statement: ast.stmt) -> bool:
    """Whether a statement is a docstring, or only gives a name to a constant."""
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    if isinstance(statement, ast.Assign):
        sets_names = all(isinstance(target, ast.Name) for target in statement.targets)
        return sets_names and isinstance(statement.value, ast.Constant)
    return False


def _with_parents(name: str) -> list[str]:
    """For `a.b.c`: `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _absolute_name(statement: ast.ImportFrom, package: str) -> str:
    """The module that a `from` statement names, in a module of `package`."""
    if not statement.level:
        return statement.module or ""
    packages = _with_parents(package) if package else []
    if statement.level > len(packages):
        raise _Stop
    base = packages[-statement.level]
    return f"{base}.{statement.module}" if statement.module else base


class _Walk:
    """Goes through import statements as Python would. Each method raises `_Stop` at the end."""

    def __init__(self, folders: Sequence[str], read: Reader, enough: float) -> None:
        self.libraries: list[str] = []
        self.installed: set[str] = set()
        self._folders = folders
        self._read = read
        self._enough = enough
        self._begun: dict[str, _Module] = {}

    def run(self, source: bytes, package: str) -> None:
        """Go through a file's statements."""
        for statement in _statements(source):
            if getattr(statement, "is_lazy", False):  # It imports only when its name is used.
                raise _Stop
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._import(alias.name)
            elif isinstance(statement, ast.ImportFrom):
                names = [alias.name for alias in statement.names]
                self._import_from(_absolute_name(statement, package), names)
            elif not _is_inert(statement):
                raise _Stop

    def run_module(self, name: str) -> None:
        """Go through what `python -m` runs: the packages above a module, and then the module."""
        self._import_own(name)
        if self._begun[name].folders:
            self._import_own(f"{name}.__main__")

    def _import(self, name: str) -> None:
        top_level = name.partition(".")[0]
        if top_level not in FORK_SAFE and top_level not in _NEUTRAL:
            self._import_own(name)
            return
        self.installed.add(top_level)
        modules = _with_parents(name)
        for module in modules:
            if module in FORK_SAFE and module not in self.libraries:
                self.libraries.append(module)
        if _IMPORTS_UNTESTED_LIBRARIES in modules or len(self.libraries) >= self._enough:
            raise _Stop

    def _import_from(self, module: str, names: Sequence[str]) -> None:
        self._import(module)
        for name in names:
            submodule = f"{module}.{name}"
            if module not in self._begun:
                self._import(submodule)
            elif self._find(name, self._begun[module].folders, is_last=True):
                self._import_own(submodule)
            elif self._begun[module].folders:  # It may be a submodule that the walk cannot read.
                raise _Stop

    def _import_own(self, name: str) -> None:
        """Go through a module that is no tested or neutral one, and the packages above it."""
        folders = self._folders
        for current in _with_parents(name):
            if current not in self._begun:
                parent, _, last_part = current.rpartition(".")
                module = self._find(last_part, folders, is_last=current == name)
                if not module:
                    raise _Stop
                self._begun[current] = module
                self.run(module.source, package=current if module.folders else parent)
            folders = self._begun[current].folders

    def _find(self, name: str, folders: Sequence[str], *, is_last: bool) -> _Module | None:
        """A module in some folders. One with no file is taken for a namespace, unless `is_last`."""
        paths = [os.path.join(folder, name) for folder in folders]
        for path in paths:
            source = self._read(f"{path}/__init__.py")
            if source is not None:
                return _Module(source, folders=[path])
            source = self._read(f"{path}.py")
            if source is not None:
                return _Module(source, folders=[])
        return None if is_last else _Module(b"", folders=paths)
