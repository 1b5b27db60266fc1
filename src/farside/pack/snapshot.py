"""Freezes a job's code: each file as a blob, and a manifest of them that is a blob too."""

from __future__ import annotations

import itertools
import json
import os
import site
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import farside
from farside.agent.home import Home
from farside.agent.link import enclosing_job
from farside.model.record import FORMAT, Code
from farside.pack.needs import find_needs, modules_in
from farside.pack.project import find_project, python_files
from farside.pack.stamps import Memo
from farside.runner.files import read_json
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


def _inherited(home: Home) -> dict[str, dict[str, object]]:
    """The frozen files of the job that this process is in: its children run the same code."""
    if not enclosing_job(home):
        return {}
    root, folders = (
        os.environ["FARSIDE_CODE_ROOT"],
        read_json(os.environ["FARSIDE_CODE"])["folders"],
    )
    return {
        os.path.normpath(f"{root}/{folder}"): found for folder, found in folders.items() if found
    }


@cache
def _storer(home: Home) -> Memo[dict[str, object] | None]:
    def store(path: str) -> tuple[dict[str, object] | None, list[str]]:
        try:
            with open(path, "rb") as file:
                data, runs = file.read(), bool(os.fstat(file.fileno()).st_mode & 0o100)
        except OSError:  # Deleted but still tracked, or a broken link.
            return None, [path]
        return {"sha256": blobs.put(home, data), "executable": runs}, [path]

    return Memo(store)


def _store(home: Home, root: str, files: set[str]) -> str:
    store = _storer(home)
    by_folder: dict[str, dict[str, object]] = {}
    for path in files:
        if entry := store(path):
            folder, _, name = path.rpartition("/")
            by_folder.setdefault(folder or "/", {})[name] = entry
    for folder, frozen in _inherited(home).items():
        by_folder.setdefault(folder, {}).update(frozen)
    folders = {os.path.relpath(folder, root): entries for folder, entries in by_folder.items()}
    for folder in list(folders):  # Those above too, so that a deleted package can be found.
        while os.path.basename(folder) not in (".", ".."):
            folder = os.path.dirname(folder) or "."
            folders.setdefault(folder, {})
    manifest = json.dumps({"format": FORMAT, "folders": folders}, sort_keys=True).encode()
    own = (str(entry["sha256"]) for entry in filter(None, map(store, files)))
    if not blobs.has(home, blobs.digest_of(manifest)) and not all(blobs.has(home, d) for d in own):
        _storer.cache_clear()  # The home was emptied under this process.
        return _store(home, root, files)
    return blobs.put(home, manifest)


class Leads(NamedTuple):
    """What points to the code that a job may need."""

    path: list[str]  # Its import path.
    words: set[str]  # From its own code or command.
    scripts: Sequence[str] = ()  # Files that it will run.
    quoted: Sequence[str] = ()  # Files whose functions travel by value; tracebacks quote them.


def freeze(home: Home, cwd: str, leads: Leads) -> Frozen:
    """Snapshot the project's Python files, and any others of the user's that the job may need."""
    project = find_project(cwd)
    entries = {entry: os.path.join(cwd, entry) for entry in leads.path}
    mine = {entry: os.path.realpath(at) for entry, at in entries.items() if not _is_installed(at)}
    if project:
        # Those that follow Python's own folders are other projects' editable installs.
        ahead = set(itertools.takewhile(mine.__contains__, leads.path))
        mine = {entry: at for entry, at in mine.items() if entry in ahead or _within(at, project)}
    needs = find_needs(mine.values(), leads.words, leads.scripts)
    files = {*needs.files, *(python_files(project) if project else ())}
    for folder, name in map(os.path.split, leads.quoted):
        if name.endswith(".py") and not _is_installed(folder):
            files.add(os.path.join(os.path.realpath(folder), name))
    files = {file for file in files if not file.startswith((_OURS, f"{home.path}/jobs/"))}
    code = Code(project or cwd, _store(home, project or cwd, files))
    return Frozen(code, list(mine), modules_in(mine.values()), needs.configures_libraries)
