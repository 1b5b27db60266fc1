"""Freezes a job's code: each file as a blob, and a manifest of them that is a blob too."""

from __future__ import annotations

import json
import os
import site
import sys
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import farside
from farside.agent.home import Home
from farside.model.record import FORMAT, Code
from farside.pack.needs import find_needs, modules_in
from farside.pack.project import find_project, python_files
from farside.pack.stamps import Memo
from farside.stores import blobs

_OURS = os.path.dirname(os.path.realpath(farside.__file__)) + "/"


class Frozen(NamedTuple):
    code: Code
    folders: list[str]  # The folders of `path` that hold the user's code.
    modules: set[str]  # The top-level modules that those folders give the job.
    configures_libraries: bool


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


@cache
def _is_installed(folder: str) -> bool:
    """Whether an entry of the import path belongs to Python or its packages, not to the user."""
    places = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    inside = any(_within(os.path.realpath(folder), os.path.realpath(place)) for place in places)
    return inside or folder.endswith((".zip", "-packages"))


@cache
def _storer(home: Home) -> Memo[dict[str, object] | None]:
    def store(path: str) -> tuple[dict[str, object] | None, list[str]]:
        try:
            with open(path, "rb") as file:
                data, runs = file.read(), bool(os.fstat(file.fileno()).st_mode & 0o100)
        except (
            OSError
        ):  # Deleted but still tracked, or a broken link: the job cannot read it either.
            return None, [path]
        return {"sha256": blobs.put(home, data), "executable": runs}, [path]

    return Memo(store)


def _store(home: Home, root: str, files: Iterable[str]) -> str:
    store = _storer(home)
    by_folder: dict[str, dict[str, object]] = {}
    for path in files:
        if entry := store(path):
            folder, _, name = path.rpartition("/")
            by_folder.setdefault(folder or "/", {})[name] = entry
    folders = {os.path.relpath(folder, root): entries for folder, entries in by_folder.items()}
    for folder in list(folders):  # So that a package without __init__.py is known too.
        while (folder := os.path.dirname(folder)) and not folder.endswith(".."):
            folders.setdefault(folder, {})
    manifest = json.dumps({"format": FORMAT, "folders": folders}, sort_keys=True).encode()
    if not blobs.has(home, blobs.digest_of(manifest)):
        entries = (entry for folder in by_folder.values() for entry in folder.values())
        if not all(blobs.has(home, entry["sha256"]) for entry in entries):  # type: ignore[index]
            _storer.cache_clear()  # The home was emptied under this process.
            return _store(home, root, files)
    return blobs.put(home, manifest)


def freeze(
    home: Home, cwd: str, path: Iterable[str], words: Iterable[str], scripts: Iterable[str] = ()
) -> Frozen:
    """Snapshot the project's Python files, and any others of the user's that the job may need.

    `path` is the job's import path, whose first entry is the user's wherever it lies. `words` come
    from the job's code or command, and `scripts` are files that it will run.
    """
    project = find_project(cwd)
    real = {
        entry: os.path.realpath(os.path.join(cwd, entry))
        for entry in path
        if not _is_installed(os.path.join(cwd, entry))
    }
    first = next(iter(real.values()), None)
    mine = {e: r for e, r in real.items() if r == first or not project or _within(r, project)}
    needs = find_needs(mine.values(), words, scripts)
    main = getattr(sys.modules["__main__"], "__file__", None)
    files = {*needs.files, *(python_files(project) if project else ())}
    if main and main.endswith(".py") and os.path.dirname(main := os.path.realpath(main)) == first:
        files.add(main)  # Not run again, but quoted in tracebacks.
    files = {file for file in files if not file.startswith((_OURS, f"{home.path}/jobs/"))}
    root = project or cwd
    code = Code(root, _store(home, root, files))
    return Frozen(code, list(mine), modules_in(mine.values()), needs.configures_libraries)
