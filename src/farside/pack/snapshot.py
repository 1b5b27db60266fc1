"""Freezes a job's code: each file as a blob, and a manifest of them that is a blob too."""

from __future__ import annotations

import itertools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import farside
from farside.model.frozen import CONFIG_SUFFIXES, LARGEST_CONFIG, MOST_CONFIGS
from farside.model.record import FORMAT, Code
from farside.node.agent.agent_client import enclosing_job
from farside.pack.import_graph import is_installed
from farside.pack.name_scan import find_needs, modules_in
from farside.pack.nearby import nearby_configs
from farside.pack.project import find_project, frozen_files
from farside.state import blobs
from farside.state.files import append, read_json, within
from farside.state.home import Home
from farside.state.job_folder import HAS_GUESTS, WORK
from farside.state.stat_cache import Memo

OURS = os.path.dirname(os.path.realpath(farside.__file__)) + "/"


class Frozen(NamedTuple):
    code: Code
    folders: Sequence[str] = ()  # The folders of `path` that hold the user's code.
    modules: frozenset[str] = frozenset()  # The top-level modules that those give the job.
    configures_libraries: bool = False
    notes: Sequence[str] = ()


class CodeReferences(NamedTuple):
    """What points to the code that a job may need."""

    path: list[str]  # Where it may look for modules.
    exported: list[str]  # Those of them that a Python would not look in unless told.
    words: set[str]  # From its own code or command.
    modules: dict[str, bool]  # Those that it imports itself; True if whatever happens.
    scripts: Sequence[str] = ()  # Files that it will run.
    quoted: Sequence[str] = ()  # Files whose functions travel by value; tracebacks quote them.
    optional_scripts: Sequence[str] = ()
    programs: Sequence[str] = ()  # Words that may name a package's command.
    packages: Sequence[str] = ()  # What it cannot run without.

    @property
    def sources(self) -> list[str]:
        """The user's own files among `quoted`."""
        return [
            os.path.join(os.path.realpath(folder), name)
            for folder, name in map(os.path.split, self.quoted)
            if name.endswith(".py") and not is_installed(folder)
        ]


def store_manifest(
    home: Home, root: str, entries: Mapping[str, object], empty_folders: Sequence[str] = ()
) -> str:
    """`entries` and `empty_folders` are by full path."""
    by_folder: dict[str, dict[str, object]] = {folder: {} for folder in empty_folders}
    for path, entry in entries.items():
        folder, _, name = path.rpartition("/")
        by_folder.setdefault(folder or "/", {})[name] = entry
    folders = {os.path.relpath(folder, root): files for folder, files in by_folder.items()}
    for folder in list(folders):  # Those above too, so that a deleted package can be found.
        while os.path.basename(folder) not in (".", ".."):
            folder = os.path.dirname(folder) or "."
            folders.setdefault(folder, {})
    manifest = {"format": FORMAT, "folders": folders}
    return blobs.put(home, json.dumps(manifest, sort_keys=True).encode())


def _inherited(home: Home) -> dict[str, object]:
    """The frozen files of the job that this process is in: its children run the same code."""
    if not enclosing_job(home):
        return {}
    root = os.environ["FARSIDE_CODE_ROOT"]
    return {
        os.path.normpath(f"{root}/{folder}/{name}"): entry
        for folder, files in read_json(os.environ["FARSIDE_CODE"])["folders"].items()
        for name, entry in files.items()
        if name.endswith(".py")  # It may write a config for each of them.
    }


@lru_cache(maxsize=4)
def _storer(home: Home, collection: str) -> Memo[str, dict[str, object] | None]:
    def store(path: str) -> tuple[dict[str, object] | None, list[str]]:
        try:
            with open(path, "rb") as file:
                found = os.fstat(file.fileno())
                if path.endswith(CONFIG_SUFFIXES) and found.st_size > LARGEST_CONFIG:
                    return None, [path]
                data, runs = file.read(), bool(found.st_mode & 0o100)
        except OSError:  # Deleted but still tracked, or a broken link.
            return None, [path]
        digest = blobs.put(home, data)
        return {"sha256": digest, "executable": runs}, [path]

    return Memo(store)


def _store(home: Home, root: str, files: set[str]) -> str:
    storer = _storer(home, home.last_collection())
    own = {path: entry for path in files if (entry := storer(path))}
    # Else blobs go together, as when the home is emptied under this process, so one tells of all.
    if not all(
        blobs.has(home, str(entry["sha256"])) for entry in itertools.islice(own.values(), 1)
    ):
        _storer.cache_clear()
        return _store(home, root, files)
    return store_manifest(home, root, {**own, **_inherited(home)})


def _mark_as_guest(home: Home, cwd: str) -> None:
    """A job that is to run in its parent's own directory needs that to stay as it is."""
    if (parent := enclosing_job(home)) and within(cwd, os.path.realpath(home.job(parent) / WORK)):
        append(home.job(parent) / HAS_GUESTS, b"")


def freeze(home: Home, cwd: str, references: CodeReferences) -> Frozen:
    """Snapshot the project's code, configs and scripts, and any others that the job may need."""
    _mark_as_guest(home, cwd)
    project = find_project(cwd)
    entries = {entry: os.path.join(cwd, entry) for entry in references.path}
    mine = {entry: os.path.realpath(at) for entry, at in entries.items() if not is_installed(at)}
    path = [at for entry, at in mine.items() if entry in references.exported]
    if project:
        # Those that follow Python's own folders are other projects' editable installs.
        ahead = set(itertools.takewhile(mine.__contains__, references.path))
        mine = {entry: at for entry, at in mine.items() if entry in ahead or within(at, project)}
    needs = find_needs(mine.values(), references.words, references.scripts)
    files = {*needs.files, *(frozen_files(project) if project else ()), *references.sources}
    files.update(nearby_configs(cwd, needs.words)[:MOST_CONFIGS])
    files = {file for file in files if not file.startswith((OURS, f"{home.path}/"))}
    root = project or cwd
    code = Code(root, _store(home, root, files), path=path, python=sys.executable)
    return Frozen(
        code, list(mine), frozenset(modules_in(mine.values())), needs.configures_libraries
    )
