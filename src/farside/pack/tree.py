"""Stores a whole folder for travel, at the cost of a `stat` for each file that has not changed."""

from __future__ import annotations

import marshal
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypedDict

from farside.model.errors import SpecError
from farside.model.units import format_size
from farside.pack.credentials import is_credential_file, untracked
from farside.pack.ignore_file import (
    IGNORE_FILE,
    ignore_files_in,
    reincluded_names,
    travelling_names,
)
from farside.pack.project import file_listing, own_files, to_listing
from farside.state import blobs
from farside.state.files import is_settled, read_bytes, stamp, within, write_whole
from farside.state.home import Home

ManifestEntry = dict[str, Any]

# A file's stamp (its time of change, inode and size), then its mode. It is a plain tuple, since
# `marshal` takes no other and a project may have very many.
_FileStat = tuple[int, ...]
_SIZE = 2
_MODE = 3
_UNSETTLED: _FileStat = ()  # Stored for a file that had only just changed. It equals no real one.

_MOST_PATHS_NAMED = 5  # In the refusal of a project that is too large.
_NEARLY_ALL = 0.9


class _TreeCache(TypedDict, total=False):
    """What the last submit stored about a folder. The keys are the stored format."""

    listed: object  # All that decided `names`, or None if that had only just changed.
    names: list[str]
    marks: list[_FileStat | None]  # For each name.
    entries: bytes  # For each name. Marshalled apart, and read only when something has changed.
    credentials: list[str]
    occasion: object  # What else was in the snapshot.
    snapshot: str


def _load_cache(path: str) -> _TreeCache:
    try:
        cache: _TreeCache = marshal.loads(read_bytes(path))
    except (EOFError, ValueError, TypeError):
        return {"listed": None, "names": [], "marks": [], "entries": marshal.dumps([])}
    return cache


def store_file(home: Home, path: str) -> ManifestEntry:
    """Store a file as a blob, and return its entry. A link is all in its entry."""
    if os.path.islink(path):
        return {"link": os.readlink(path)}
    try:
        with open(path, "rb") as file:
            is_executable = bool(os.fstat(file.fileno()).st_mode & stat.S_IXUSR)
            return {"sha256": blobs.put_file(home, file), "executable": is_executable}
    except PermissionError as problem:
        if problem.filename != path:
            raise
        raise SpecError(
            f"{path} cannot be read; allow that, or list it in {IGNORE_FILE}."
        ) from None


def _stat_all(root: str, names: list[str]) -> list[_FileStat | None]:
    stats: list[_FileStat | None] = []
    folder = os.open(root, os.O_RDONLY)
    for name in names:
        try:
            found = os.lstat(name, dir_fd=folder)
            stats.append((found.st_ctime_ns, found.st_ino, found.st_size, found.st_mode))
        except OSError:  # Deleted, but still tracked.
            stats.append(None)
    os.close(folder)
    return stats


class Tree:
    """A folder's files that git would add, less `.farsideignore`, environments and credentials."""

    def __init__(self, home: Home, root: str, excluded: Sequence[str]) -> None:
        """List the folder. The `excluded` paths reach the job another way, or not at all."""
        excluded = [path for path in excluded if within(path, root)]
        self._home = home
        self.root = root
        self._began_ns = time.time_ns()
        # Among the blobs, so that it cannot outlive them.
        self._cache_path = f"{home.blobs}/tree-{blobs.digest_of(os.fsencode(root))}"
        self._cache = _load_cache(self._cache_path)

        listing = file_listing(root)
        ignore_files = [IGNORE_FILE, *ignore_files_in(listing)]
        for name in dict.fromkeys(ignore_files):
            listing += to_listing(reincluded_names(root, name))
        self._ignore_stamps = [stamp(f"{root}/{name}") for name in ignore_files]
        self._names_key = [blobs.digest_of(os.fsencode(listing)), self._ignore_stamps, excluded]
        if self._names_key == self._cache["listed"]:
            self.names = self._cache["names"]
        else:
            self.names = travelling_names(root, own_files(root, listing), excluded)

        self._stats = _stat_all(root, self.names)  # None for a file that does not travel.
        self._credentials = self._find_credentials()
        self.left_out = untracked(root, self._credentials)
        for name in self.left_out:
            self._stats[self.names.index(name)] = None
        self.size = sum(found[_SIZE] for found in self._stats if found)

    def _is_unchanged(self) -> bool:
        return self._cache["marks"] == self._stats and self._cache["names"] == self.names

    def _find_credentials(self) -> list[str]:
        """The names of the files that look like credentials. Only changed files are read."""
        cache = self._cache
        old_stats = {}
        if "credentials" in cache:
            if self._is_unchanged():
                return list(cache["credentials"])
            old_stats = dict(zip(cache["names"], cache["marks"]))
        credentials = []
        for name, found in zip(self.names, self._stats):
            if not found or not stat.S_ISREG(found[_MODE]):
                continue
            if old_stats.get(name) == found:
                is_credential = name in cache["credentials"]
            else:
                is_credential = is_credential_file(f"{self.root}/{name}", found[_SIZE])
            if is_credential:
                credentials.append(name)
        return credentials

    def sizes(self) -> dict[str, int]:
        """The sizes of its files, by path."""
        files = zip(self.names, self._stats)
        return {f"{self.root}/{name}": found[_SIZE] for name, found in files if found}

    def links(self) -> list[str]:
        """The paths of its symbolic links."""
        return [
            f"{self.root}/{name}"
            for name, found in zip(self.names, self._stats)
            if found and stat.S_ISLNK(found[_MODE])
        ]

    def unchanged_snapshot(self, other_contents: object) -> str | None:
        """The snapshot that `remember` was given, if neither a file nor the rest has changed."""
        if self._is_unchanged() and self._cache.get("occasion") == other_contents:
            return self._cache["snapshot"]
        return None

    def store(self) -> dict[str, ManifestEntry]:
        """Store the files that have changed, and return the entries of all, by path."""
        cache = self._cache
        stats_and_entries = zip(cache["marks"], marshal.loads(cache["entries"]))
        old_by_name = dict(zip(cache["names"], stats_and_entries))
        self._entries: list[ManifestEntry | None] = []
        for name, found in zip(self.names, self._stats):
            old_stat, entry = old_by_name.get(name, (None, None))
            if found != old_stat:
                entry = self._store_changed(name, found)
            self._entries.append(entry)
        files = zip(self.names, self._entries)
        return {f"{self.root}/{name}": entry for name, entry in files if entry}

    def _store_changed(self, name: str, found: _FileStat | None) -> ManifestEntry | None:
        """Store one file. None if it is gone, or is neither a regular file nor a link."""
        if not found or not (stat.S_ISREG(found[_MODE]) or stat.S_ISLNK(found[_MODE])):
            return None
        try:
            return store_file(self._home, f"{self.root}/{name}")
        except FileNotFoundError:
            return None

    def remember(self, other_contents: object, snapshot: str) -> None:
        """Write the cache for the next submit. Call it after `store`.

        `other_contents` stands for whatever else the snapshot holds.
        """
        began = self._began_ns
        are_names_settled = all(is_settled(each, began) for each in self._ignore_stamps)
        cache: _TreeCache = {
            "listed": self._names_key if are_names_settled else None,
            "names": self.names,
            "marks": [found if is_settled(found, began) else _UNSETTLED for found in self._stats],
            "entries": marshal.dumps(self._entries),
            "credentials": self._credentials,
            "occasion": other_contents,
            "snapshot": snapshot,
        }
        write_whole(self._cache_path, [marshal.dumps(dict(cache))])

    def largest(self) -> list[tuple[str, int]]:
        """The largest top-level paths with their sizes, each narrowed to what holds nearly all."""
        sizes = Counter[str]()  # Of files, and of folders, whose paths end in a slash.
        for name, found in zip(self.names, self._stats):
            folders = [name[: slash.end()] for slash in re.finditer("/", name)]
            for path in (*folders, name):
                sizes[path] += found[_SIZE] if found else 0
        top_level = [path for path, _ in sizes.most_common() if "/" not in path.rstrip("/")]
        paths = [_narrowed(top, sizes) for top in top_level[:_MOST_PATHS_NAMED]]
        return [(os.path.join(self.root, path), sizes[path]) for path in paths]


def _narrowed(top: str, sizes: Counter[str]) -> str:
    """Follow a path down for as long as one part holds nearly all of its size."""
    if not top.endswith("/"):
        return top
    least = _NEARLY_ALL * sizes[top]
    return max((path for path in sizes if path.startswith(top) and sizes[path] >= least), key=len)


def check_size(trees: list[Tree], root: str, limit: int) -> None:
    """Refuse trees that hold more than `limit` bytes together, and name their largest paths."""
    total = sum(tree.size for tree in trees)
    if total <= limit:
        return
    largest = [path_and_size for tree in trees for path_and_size in tree.largest()]
    largest.sort(key=lambda path_and_size: path_and_size[1], reverse=True)
    one_percent = total / 100
    listed = ", ".join(
        f"{path.removeprefix(root + '/')} ({format_size(size)})"
        for path, size in largest[:_MOST_PATHS_NAMED]
        if size > one_percent
    )
    raise SpecError(
        f"The project at {root} holds {format_size(total)}, and at most {format_size(limit)} "
        f"is sent with a job. Its largest paths: {listed or 'none stands out'}. List what the "
        f"job does not need in {IGNORE_FILE}, pass data as `inputs`, or raise "
        "`max_project_size`."
    )
