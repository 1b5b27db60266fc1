"""Follows a job's imports through the user's own files, out to the installed packages."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.machinery import PathFinder
from typing import NamedTuple

from farside.pack.project import python_files
from farside.state.files import within
from farside.state.stat_cache import Memo

_GIVEN = ("__main__", "farside", "cloudpickle")  # Every job has these.
_NAME = r"[\w.]+(?:[ \t]+as[ \t]+\w+)?"
_IMPORT = (
    rf"(?m)(?:^(?P<indent>[ \t]*)|[;:'\"][ \t]*)"
    rf"(?:import[ \t]+(?P<plain>{_NAME}(?:[ \t]*,[ \t]*{_NAME})*)"
    r"|from[ \t]+(?P<source>[\w.]+)[ \t]*import[ \t]*(?P<parts>\([^)]*\)|(?:\\\n|[^\n;#])*))"
)
_LONG_STRING = r"(?s)(\"{3}|'{3}).*?\1"
_SCRIPT = r"(?<![\w./-])[\w./-]+\.(?:py|sh)\b"
_BY_NAME = (
    r"""(?:_target_:|class_path:|import_module\(|__import__\(|\s-m\s|["']-m["'],)\s*["']?([\w.]+)"""
)


@cache
def is_installed(folder: str) -> bool:
    """Whether an entry of the import path belongs to Python or its packages, not to the user."""
    places = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    inside = any(within(os.path.realpath(folder), os.path.realpath(place)) for place in places)
    return inside or folder.endswith((".zip", "-packages"))


class Mentions(NamedTuple):
    """What some code names. A module that starts with a dot is relative."""

    modules: dict[str, bool]  # True if it is imported whatever happens.
    scripts: set[str] = set()


def mentions(text: str) -> Mentions:
    """Text is searched, not parsed, so shell scripts and notebooks' magics are no obstacle."""
    modules = dict.fromkeys(re.findall(_BY_NAME, text), False)
    quoted = [found.span() for found in re.finditer(_LONG_STRING, text)]
    for found in re.finditer(_IMPORT, text):
        is_certain = found["indent"] == "" and not any(a < found.start() < b for a, b in quoted)
        listed = re.sub(r"#.*|\bas\s+\w+", "", found["plain"] or found["parts"])
        names = re.findall(r"[\w.]+", listed)
        if source := found["source"]:
            names = [source, *(source + "." * (source[-1] != ".") + name for name in names)]
        for name in names:
            modules[name] = modules.get(name, False) or is_certain
    return Mentions(modules, set(re.findall(_SCRIPT, re.sub(r"(?m)^\s*#.*", "", text))))


def _read(path: str) -> tuple[Mentions, list[str]]:
    text = ""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
        if path.endswith(".ipynb"):
            cells = (cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
            text = "\n".join("".join(cell["source"]) for cell in cells)
    return mentions(text), [path]


mentions_in = Memo(_read)


def _python_files(package: str) -> Iterator[str]:
    for folder, folders, names in os.walk(package):
        folders[:] = [name for name in folders if name.isidentifier() and name != "tests"]
        yield from (f"{folder}/{name}" for name in names if name.endswith(".py"))


class Survey:
    """Nothing is imported. What only may be imported is followed too, and marked False."""

    def __init__(self, path: Sequence[str], cwd: str, project: str | None) -> None:
        self._project = project
        self._path = [*(os.path.join(cwd, entry) for entry in path), *filter(None, sys.path)]
        self._cwd = cwd
        self._places: dict[str, list[str]] = {}
        self.files: dict[str, bool] = {}  # The user's own.
        self.imported: set[str] = set()  # Those of them that some import names.
        self.own: dict[str, bool] = {}  # The user's top-level modules and packages, by path.
        self.installed: dict[str, bool] = {}  # Other modules, by their full names.
        self.packages: set[str] = set()  # The outermost regular packages among the user's own.
        self.aliases: dict[str, str] = {}  # Packages that no folder on a path gives that name.

    def follow(
        self, modules: dict[str, bool], scripts: Iterable[str] = (), optional: Iterable[str] = ()
    ) -> None:
        todo = [*((script, False) for script in optional), *((script, True) for script in scripts)]
        for name, sure in modules.items():
            todo += self._files_of(name, sure)
        while todo:
            file, sure = todo.pop()
            if self.files.get(file) not in (sure, True):
                self.files[file], folder = sure, os.path.dirname(file)
                found = mentions_in(file)
                for name, always in found.modules.items():
                    todo += self._files_of(name, sure and always, folder)
                for name in found.scripts:  # That it may run.
                    if os.path.isfile(script := os.path.normpath(os.path.join(self._cwd, name))):
                        self._path.append(os.path.dirname(script))
                        todo.append((script, False))

    def search_too(self, folders: Sequence[str]) -> None:
        """Follow all again, with more folders to import from."""
        files, self.files, self._places = self.files, {}, {}
        self._path += folders
        self.follow({}, [file for file in files if files[file]], files)

    def _find(self, top: str) -> list[str]:
        """A top-level module's file, or a package's folders."""
        if top not in self._places:
            spec = PathFinder.find_spec(top, self._path)
            if not (spec and spec.origin):  # An editable install may have a finder of its own.
                finders = (
                    f for f in sys.meta_path if f is not PathFinder and hasattr(f, "find_spec")
                )
                spec = next(filter(None, (f.find_spec(top, None) for f in finders)), spec)
            places = spec and (spec.submodule_search_locations or [spec.origin or ""])
            # Iterating would look for a namespace package anew, on this process's own path.
            self._places[top] = [
                p for p in getattr(places, "_path", places or ()) if os.path.isabs(p)
            ]
        return self._places[top]

    def _files_of(self, name: str, sure: bool, importer: str = "") -> Iterator[tuple[str, bool]]:
        parts = name.lstrip(".").split(".")
        if name.startswith("."):
            above = "../" * (len(name) - len(name.lstrip(".")) - 1)
            yield from self._noted(_along(os.path.normpath(f"{importer}/{above}"), parts, sure))
            return
        if parts[0] in _GIVEN:
            return
        places = [(place, parts[1:]) for place in self._find(parts[0])]
        for alias, place in _editable_aliases().items():
            if f"{name}.".startswith(f"{alias}.") and not place.endswith(f"/{alias}"):
                places, self.aliases[alias] = [], place
                yield from self._within(place, parts[alias.count(".") + 1 :], sure)
        if not places and self._project:  # The code may add to its own path.
            endings = f"/{parts[0]}.py", f"/{parts[0]}/__init__.py"
            yield from ((f, False) for f in python_files(self._project) if f.endswith(endings))
        for place, rest in places:
            if not is_installed(os.path.dirname(place)):
                above, base = os.path.split(place)
                place = os.path.join(os.path.realpath(above), base)
                self.own[place] = self.own.get(place, False) or sure
                yield from self._within(place, rest, sure)
            elif parts[0] not in sys.stdlib_module_names:
                self.installed[name] = self.installed.get(name, False) or sure

    def _within(self, place: str, parts: Sequence[str], sure: bool) -> Iterator[tuple[str, bool]]:
        folders = itertools.accumulate(parts, os.path.join, initial=place)
        package = next((each for each in folders if os.path.isfile(f"{each}/__init__.py")), None)
        if package and package not in self.packages:  # It may load any of its parts by name.
            self.packages.add(package)
            yield from ((file, False) for file in _python_files(package))
        named = [(place, sure)] if os.path.isfile(place) else _along(place, parts, sure)
        yield from self._noted(named)

    def _noted(self, found: Iterable[tuple[str, bool]]) -> Iterator[tuple[str, bool]]:
        for file, sure in found:
            self.imported.add(file)
            yield file, sure


def _editable_aliases() -> dict[str, str]:
    """The folders of the packages that setuptools' editable installs serve, by name."""
    finders = (sys.modules.get(getattr(finder, "__module__", "")) for finder in sys.meta_path)
    return {name: at for module in finders for name, at in getattr(module, "MAPPING", {}).items()}


def _along(folder: str, parts: Sequence[str], sure: bool) -> Iterator[tuple[str, bool]]:
    """The files that run when `parts` is imported from the package in `folder`."""
    candidates = [f"{folder}/__init__.py"]
    for part in filter(None, parts):
        folder += f"/{part}"
        candidates += [f"{folder}.py", f"{folder}/__init__.py"]
    candidates.append(f"{folder}/__main__.py")
    return ((file, sure and "__main__" not in file) for file in candidates if os.path.isfile(file))
