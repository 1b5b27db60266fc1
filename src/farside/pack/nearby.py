"""Finds the configs and scripts beside a job that git does not list, as with no project."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Collection
from typing import NamedTuple

from farside.pack.project import configs_among
from farside.state.stat_cache import Memo

_USUAL_FOLDERS = ("conf", "config", "configs", "cfg", "scripts")
_DEPTH = 3
_MOST_ENTRIES = 2000  # Of one folder.


class _ConfigListing(NamedTuple):
    """The names of a folder's configs and scripts, and of its subfolders."""

    configs: list[str]
    folders: list[str]


def _list_configs(folder: str) -> tuple[_ConfigListing, list[str]]:
    files = []
    folders = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MOST_ENTRIES):
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            else:
                files.append(entry.name)
    return _ConfigListing(configs_among(folder, files), folders), [folder]


_listing_of = Memo(_list_configs)


def nearby_configs(folder: str, words: Collection[str], depth: int = _DEPTH) -> list[str]:
    """The configs and scripts in a folder that the job's code or command may name.

    `words` are those of that code. All that lies in a folder such as `conf` counts as named.
    """
    listing = _listing_of(folder)
    found = [f"{folder}/{name}" for name in listing.configs if _is_named(name, words)]
    if depth == 0:
        return found
    for name in listing.folders:
        if name in _USUAL_FOLDERS:
            found += _all_configs(f"{folder}/{name}", depth - 1)
        elif name in words:
            found += nearby_configs(f"{folder}/{name}", words, depth - 1)
    return found


def _is_named(file_name: str, words: Collection[str]) -> bool:
    return all(part in words for part in file_name.split("."))


def _all_configs(folder: str, depth: int) -> list[str]:
    listing = _listing_of(folder)
    found = [f"{folder}/{name}" for name in listing.configs]
    if depth == 0:
        return found
    for name in listing.folders:
        found += _all_configs(f"{folder}/{name}", depth - 1)
    return found
