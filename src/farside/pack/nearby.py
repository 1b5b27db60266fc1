"""Finds the configs and scripts beside a job that git does not list, as with no project."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Collection

from farside.pack.project import configs_among
from farside.state.stat_cache import Memo

_USUAL_FOLDERS = ("conf", "config", "configs", "cfg", "scripts")
_DEPTH = 3
_MOST_ENTRIES = 2000  # Of one folder.


def _list(folder: str) -> tuple[tuple[list[str], list[str]], list[str]]:
    files, folders = [], []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in itertools.islice(listing, _MOST_ENTRIES):
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            else:
                files.append(entry.name)
    return (configs_among(folder, files), folders), [folder]


_listings = Memo(_list)


def nearby_configs(folder: str, words: Collection[str], depth: int = _DEPTH) -> list[str]:
    """The configs and scripts in a folder that the job's code or command may name.

    `words` are those of that code. All that lies in a folder such as `conf` counts as named.
    """
    configs, folders = _listings(folder)
    found = [f"{folder}/{name}" for name in configs if _is_named(name, words)]
    for name in folders if depth else ():
        if name in _USUAL_FOLDERS:
            found += _all_configs(f"{folder}/{name}", depth - 1)
        elif name in words:
            found += nearby_configs(f"{folder}/{name}", words, depth - 1)
    return found


def _is_named(name: str, words: Collection[str]) -> bool:
    return all(word in words for word in name.split("."))


def _all_configs(folder: str, depth: int) -> list[str]:
    configs, folders = _listings(folder)
    found = [f"{folder}/{name}" for name in configs]
    for name in folders if depth else ():
        found += _all_configs(f"{folder}/{name}", depth - 1)
    return found
