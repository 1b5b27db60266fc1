"""Finds the Python files that a job may import, without running anything.

A file or package is needed if its name appears as a word in the job's own code or command, or in
a file that is needed. That errs on the side of too many, and so catches imports inside functions,
`importlib.import_module("name")` and `sh -c "python name.py"`.

It serves a job that runs in place, where a file too many costs nothing. One that travels needs the
stricter `import_graph.py`, since there a name too many is a folder sent or a package installed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from farside.node.function.fork_safety import IMPORT_TIME_VARIABLES
from farside.state.stat_cache import Memo

_SETS_A_VARIABLE = r"environ\[[^\]]*\]\s*=[^=]|environ\.(?:setdefault|update)|putenv"
_SIGNS_OF_ENVIRONMENT = ("pyvenv.cfg", "conda-meta", "site-packages")
_SKIPPED_FOLDERS = ("__pycache__", "farside")  # A job has the farside of its runner.


class Needs(NamedTuple):
    """The files that a job may import, and what is in them."""

    files: set[str]
    configures_libraries: bool
    words: set[str]  # Of the job's own code or command, and of those files.


class _FileSummary(NamedTuple):
    words: set[str]
    configures_libraries: bool


class _Importables(NamedTuple):
    """The names in a folder that an import could mean."""

    modules: set[str]
    folders: set[str]


def words_of(text: str) -> set[str]:
    """The words in a text: `my-script.py` gives `my-script`, `my`, `script` and `py`."""
    whole = set(re.findall(r"[\w-]+", text))
    return whole.union(*(word.split("-") for word in whole if "-" in word))


def _summarize(path: str) -> tuple[_FileSummary, list[str]]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read()
    except OSError:
        text = ""
    return _FileSummary(words_of(text), _sets_library_variable(text)), [path]


def _sets_library_variable(text: str) -> bool:
    if "environ" not in text:  # Quicker to tell than the patterns.
        return False
    return bool(re.search(IMPORT_TIME_VARIABLES, text) and re.search(_SETS_A_VARIABLE, text))


def _list_importables(folder: str) -> tuple[_Importables, list[str]]:
    modules = set()
    folders = set()
    is_environment = False
    try:
        for entry in os.scandir(folder):
            if entry.name in _SIGNS_OF_ENVIRONMENT:
                is_environment = True
            if entry.name.endswith(".py") and entry.is_file():
                modules.add(entry.name.removesuffix(".py"))
            elif "." not in entry.name and entry.name not in _SKIPPED_FOLDERS and entry.is_dir():
                folders.add(entry.name)
    except OSError:
        pass
    if is_environment:
        return _Importables(set(), set()), [folder]
    return _Importables(modules, folders), [folder]


_summary_of = Memo(_summarize)
_importables_in = Memo(_list_importables)


def configures_libraries(path: str) -> bool:
    """Whether a file seems to set a variable that a library reads as it is imported."""
    return _summary_of(path).configures_libraries


def modules_in(roots: Iterable[str]) -> set[str]:
    """The names that can be imported from these folders, as modules or as regular packages."""
    found = set()
    for root in roots:
        modules, folders = _importables_in(root)
        found |= modules
        found |= {name for name in folders if os.path.exists(f"{root}/{name}/__init__.py")}
    return found


class _Query(NamedTuple):
    """The arguments of `find_needs`, as a key."""

    roots: tuple[str, ...]
    words: frozenset[str]
    scripts: tuple[str, ...]
    without: tuple[str, ...]


def find_needs(
    roots: Iterable[str], words: Iterable[str], scripts: Iterable[str], without: Iterable[str] = ()
) -> Needs:
    """Search the import `roots`, starting from some `words` and the `scripts` that will run.

    The folders in `without` are not entered.
    """
    return _needs_for(_Query(tuple(roots), frozenset(words), tuple(scripts), tuple(without)))


class _NameScan:
    """One search. Files give words, and words give files, until neither gives more."""

    def __init__(self, roots: Iterable[str], words: Iterable[str], without: Iterable[str]) -> None:
        self._words = {*words, "__init__", "__main__"}
        self._files: set[str] = set()
        self._configures_libraries = False
        self._listings = {root: _importables_in(root) for root in roots}  # By folder.
        self._packages: set[str] = set()  # The folders with an `__init__.py`, by real path.
        self._done_with = set(without)  # The subfolders that have been entered, or must not be.
        self._looked_at: set[str] = set()

    def run(self, scripts: Iterable[str]) -> Needs:
        new_files = set(scripts)
        while True:
            self._read(new_files)
            new_files = set()
            has_more_to_search = False
            for folder in list(self._listings):
                named = self._named_in(folder)
                new_files |= {f"{folder}/{name}.py" for name in named.modules} - self._files
                for name in named.folders:
                    if self._enter(folder, name):
                        has_more_to_search = True
            if not new_files and not has_more_to_search:
                return Needs(self._files, self._configures_libraries, self._words)

    def deciding_paths(self) -> list[str]:
        """The files and folders whose change could change the outcome."""
        return [*self._files, *self._listings, *self._looked_at]

    def _read(self, files: set[str]) -> None:
        for path in files:
            summary = _summary_of(path)
            self._words |= summary.words
            if summary.configures_libraries:
                self._configures_libraries = True
        self._files |= files

    def _named_in(self, folder: str) -> _Importables:
        """What the words so far may import from a folder."""
        listing = self._listings[folder]
        if folder in self._packages:  # Packages often import their parts by listing them.
            return listing
        return _Importables(listing.modules & self._words, listing.folders & self._words)

    def _enter(self, parent: str, name: str) -> bool:
        """Search a subfolder too, if it is a package or is named. Whether that may find more."""
        path = f"{parent}/{name}"
        if path in self._done_with:
            return False
        self._looked_at.add(path)
        is_package = os.path.exists(f"{path}/__init__.py")
        if not is_package and name not in self._words:
            return False
        self._done_with.add(path)
        real = os.path.realpath(path) if os.path.islink(path) else path
        is_new = real not in self._listings
        if is_new:
            self._listings[real] = _importables_in(real)
        if is_package:
            self._packages.add(real)
        return is_new or is_package


def _scan(query: _Query) -> tuple[Needs, list[str]]:
    scan = _NameScan(query.roots, query.words, query.without)
    needs = scan.run(query.scripts)
    return needs, scan.deciding_paths()


_needs_for = Memo(_scan, most=16)
