"""Freezes a job's code: each file as a blob, and a manifest of them that is a blob too."""

from __future__ import annotations

import itertools
import json
import os
import stat
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import farside
from farside.model.frozen import CONFIG_SUFFIXES, LARGEST_CONFIG, MOST_CONFIGS
from farside.model.record import FORMAT, Code
from farside.node.agent.agent_client import enclosing_job
from farside.pack.import_graph import is_library_folder
from farside.pack.name_scan import find_needs, modules_in
from farside.pack.nearby import nearby_configs
from farside.pack.project import find_project, frozen_files
from farside.state import blobs
from farside.state.files import append, read_json, within
from farside.state.home import Home
from farside.state.job_folder import HAS_GUESTS, WORK
from farside.state.stat_cache import Memo

FARSIDE_FOLDER = os.path.dirname(os.path.realpath(farside.__file__)) + "/"
_SNAPSHOTS_REMEMBERED = 16


class PackedCode(NamedTuple):
    """A job's stored code, and what was learned of it on the way."""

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
    optional_packages: Sequence[str] = ()  # What the values among its arguments may need.
    is_open_ended: bool = False  # Whether it may run any of the project's code, as a shell may.

    @property
    def sources(self) -> list[str]:
        """The user's own files among `quoted`."""
        files = []
        for path in self.quoted:
            folder, name = os.path.split(path)
            if name.endswith(".py") and not is_library_folder(folder):
                files.append(os.path.join(os.path.realpath(folder), name))
        return files


def freeze(home: Home, cwd: str, references: CodeReferences) -> PackedCode:
    """Snapshot the project's code, configs and scripts, and any others that the job may need."""
    _mark_as_guest(home, cwd)
    project = find_project(cwd)
    folders = _users_folders(references.path, cwd)
    exported = [folder for entry, folder in folders.items() if entry in references.exported]
    if project:
        folders = _without_other_projects(folders, references.path, project)

    needs = find_needs(folders.values(), references.words, references.scripts, without=[home.path])
    files = set(needs.files)
    if project:
        files.update(frozen_files(project))
    files.update(references.sources)
    files.update(nearby_configs(cwd, needs.words)[:MOST_CONFIGS])
    not_the_users = (FARSIDE_FOLDER, f"{home.path}/")
    files = {file for file in files if not file.startswith(not_the_users)}

    root = project or cwd
    snapshot = _store_snapshot(home, root, files)
    return PackedCode(
        code=Code(
            root,
            snapshot,
            path=exported,
            python=sys.executable,
            is_open_ended=references.is_open_ended,
        ),
        folders=list(folders),
        modules=frozenset(modules_in(folders.values())),
        configures_libraries=needs.configures_libraries,
    )


def _mark_as_guest(home: Home, cwd: str) -> None:
    """Tell the enclosing job if a child is to run in its directory, which must then stay as is."""
    parent = enclosing_job(home)
    if parent and within(cwd, os.path.realpath(home.job(parent) / WORK)):
        append(home.job(parent) / HAS_GUESTS, b"")


def _users_folders(import_path: list[str], cwd: str) -> dict[str, str]:
    """The real path of each entry of an import path that is not Python's own."""
    folders = {}
    for entry in import_path:
        folder = os.path.join(cwd, entry)
        if not is_library_folder(folder):
            folders[entry] = os.path.realpath(folder)
    return folders


def _without_other_projects(
    folders: dict[str, str], import_path: list[str], project: str
) -> dict[str, str]:
    """Drop other projects' editable installs, which follow Python's own folders on the path."""
    leading = set(itertools.takewhile(lambda entry: entry in folders, import_path))
    return {
        entry: folder
        for entry, folder in folders.items()
        if entry in leading or within(folder, project)
    }


class _ParentsCode(NamedTuple):
    """The frozen files of the job that this process is in: its children run the same code."""

    root: str
    manifest: str  # Its path.


class _Selection(NamedTuple):
    """What a snapshot is taken of."""

    root: str
    files: frozenset[str]
    inherited: _ParentsCode | None


def _store_snapshot(home: Home, root: str, files: set[str]) -> str:
    """Store some files and their manifest, and return the manifest's blob."""
    selection = _Selection(root, frozenset(files), inherited=_parents_code(home))
    snapshot = _store_of(home, home.last_collection()).snapshot(selection)
    if snapshot and blobs.has(home, snapshot):
        return snapshot
    # Outside a collection, blobs go only together, as when the home is emptied under this process.
    _store_of.cache_clear()
    return _store_snapshot(home, root, files)


class _SnapshotStore:
    """Stores files and manifests in a home, and does not read again what has not changed."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._entry_of = Memo(self._store_file)
        self.snapshot = Memo(self._store_selection, most=_SNAPSHOTS_REMEMBERED)

    def _store_selection(self, selection: _Selection) -> tuple[str | None, frozenset[str]]:
        """The manifest's blob. None if the blobs that were stored earlier have gone."""
        entries = {}
        for path in selection.files:
            if entry := self._entry_of(path):
                entries[path] = entry
        sample = next(iter(entries.values()), None)  # Blobs go together, so one tells of all.
        if sample and not blobs.has(self._home, str(sample["sha256"])):
            return None, selection.files
        inherited = _inherited_entries(selection.inherited) if selection.inherited else {}
        return store_manifest(self._home, selection.root, {**entries, **inherited}), selection.files

    def _store_file(self, path: str) -> tuple[dict[str, object] | None, list[str]]:
        """The file's entry for a manifest. None if it is to be left out."""
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if path.endswith(CONFIG_SUFFIXES) and status.st_size > LARGEST_CONFIG:
                    return None, [path]
                data = file.read()
        except OSError:  # Deleted but still tracked, or a broken link.
            return None, [path]
        is_executable = bool(status.st_mode & stat.S_IXUSR)
        return {"sha256": blobs.put(self._home, data), "executable": is_executable}, [path]


@lru_cache(maxsize=4)
def _store_of(home: Home, collection: str) -> _SnapshotStore:
    """Each `collection` of the home's garbage has its own, since that may have removed blobs."""
    return _SnapshotStore(home)


def _parents_code(home: Home) -> _ParentsCode | None:
    if not enclosing_job(home) or os.environ.get("FARSIDE_LIVE_CODE"):
        return None
    return _ParentsCode(os.environ["FARSIDE_CODE_ROOT"], os.environ["FARSIDE_CODE"])


def _inherited_entries(code: _ParentsCode) -> dict[str, object]:
    manifest = read_json(code.manifest)
    entries = {}
    for folder, files in manifest["folders"].items():
        for name, entry in files.items():
            if name.endswith(".py"):  # Not its configs: it may write one for each child.
                entries[os.path.normpath(f"{code.root}/{folder}/{name}")] = entry
    return entries


def store_manifest(
    home: Home, root: str, entries: Mapping[str, object], empty_folders: Sequence[str] = ()
) -> str:
    """Store a manifest, and return its blob. `entries` and `empty_folders` are by full path."""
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
