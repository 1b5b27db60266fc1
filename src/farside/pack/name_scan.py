"""Finds the Python files that a job may import, without running anything.

A file or package is needed if its name appears as a word in the job's own code or command, or in
a file that is needed. That errs on the side of too many, and so catches imports inside functions,
`importlib.import_module("name")` and `sh -c "python name.py"`.

It serves a job that runs in place, where a file too many costs nothing. One that travels needs the
stricter `imports.py`, since there a name too many is a folder sent or a package installed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from farside.node.function.fork_safety import SETTINGS
from farside.state.stat_cache import Memo

_SETS_A_VARIABLE = r"environ\[[^\]]*\]\s*=[^=]|environ\.(?:setdefault|update)|putenv"
_INSTALLED = ("pyvenv.cfg", "conda-meta", "site-packages")
_NEVER = ("__pycache__", "farside")  # A job has the farside of its runner.


class Needs(NamedTuple):
    files: set[str]
    configures_libraries: bool
    words: set[str]  # Of the job's own code or command, and of those files.


def words_of(text: str) -> set[str]:
    """`my-script.py` gives `my-script`, `my`, `script` and `py`."""
    whole = set(re.findall(r"[\w-]+", text))
    return whole.union(*(word.split("-") for word in whole if "-" in word))


def _read(path: str) -> tuple[tuple[set[str], bool], list[str]]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read()
    except OSError:
        text = ""
    configures = "environ" in text and all(re.search(p, text) for p in (SETTINGS, _SETS_A_VARIABLE))
    return (words_of(text), configures), [path]


def _list(folder: str) -> tuple[tuple[set[str], set[str]], list[str]]:
    modules, folders, installed = set(), set(), False
    try:
        for entry in os.scandir(folder):
            installed |= entry.name in _INSTALLED
            if entry.name.endswith(".py") and entry.is_file():
                modules.add(entry.name[:-3])
            elif "." not in entry.name and entry.name not in _NEVER and entry.is_dir():
                folders.add(entry.name)
    except OSError:
        pass
    return (set(), set()) if installed else (modules, folders), [folder]


_texts, _listings = Memo(_read), Memo(_list)


def configures_libraries(path: str) -> bool:
    return _texts(path)[1]


def modules_in(roots: Iterable[str]) -> set[str]:
    """The names that can be imported from these folders, as modules or as regular packages."""
    found = set()
    for root in roots:
        modules, folders = _listings(root)
        found |= modules | {n for n in folders if os.path.exists(f"{root}/{n}/__init__.py")}
    return found


def find_needs(roots: Iterable[str], words: Iterable[str], scripts: Iterable[str]) -> Needs:
    """Search the import `roots`, starting from some `words` and the `scripts` that will run."""
    return _searches((tuple(roots), frozenset(words), tuple(scripts)))


def _search(key: tuple[Sequence[str], frozenset[str], Sequence[str]]) -> tuple[Needs, list[str]]:
    """Also returns the paths that decide the outcome."""
    roots, words, scripts = key
    known, files, configures = {*words, "__init__", "__main__"}, set(), False
    listings = {root: _listings(root) for root in roots}
    packages: set[str] = set()
    entered: set[str] = set()
    looked_at: set[str] = set()
    new = set(scripts)
    while True:
        for path in new:
            found, sets = _texts(path)
            known |= found
            configures |= sets
        files |= new
        new, size = set(), len(listings)
        for folder, (modules, folders) in list(listings.items()):
            whole = folder in packages  # Packages often import their parts by listing them.
            new |= {
                f"{folder}/{name}.py" for name in (modules if whole else modules & known)
            } - files
            for name in folders if whole else folders & known:
                if (path := f"{folder}/{name}") in entered:
                    continue
                looked_at.add(path)
                is_package = os.path.exists(f"{path}/__init__.py")
                real = os.path.realpath(path) if os.path.islink(path) else path
                if is_package or name in known:
                    entered.add(path)
                    listings.setdefault(real, _listings(real))
                if is_package:
                    packages.add(real)
                    size = -1
        if not new and len(listings) == size:
            return Needs(files, configures, known), [*files, *listings, *looked_at]


_searches = Memo(_search, most=16)
