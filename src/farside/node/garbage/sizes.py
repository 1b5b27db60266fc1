"""Counts the bytes that jobs take up, and those that a deletion would free."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Iterator, Sequence

from farside.node.garbage.layout import INDEX
from farside.state.home import Home
from farside.state.job_folder import is_segment


def file_stats(path: str, *, with_segments: bool = True) -> Iterator[os.stat_result]:
    """The `lstat` of a file, or of every file below a folder."""
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        if stat.S_ISDIR(found.st_mode):
            for name in os.listdir(path):
                if with_segments or not is_segment(name):
                    yield from file_stats(f"{path}/{name}", with_segments=with_segments)
        else:
            yield found


def size_without_segments(path: str) -> int:
    """The bytes in a job's folder, less those that jobs may share. Links are not followed."""
    return sum(file.st_size for file in file_stats(path, with_segments=False))


def segment_sizes(home: Home, newest_first: Sequence[str]) -> dict[str, int]:
    """By job, the bytes of its segments. Each counts only for the newest job that has it.

    Jobs are removed from the oldest on, so that is the one whose removal frees the room.
    """
    sizes = dict.fromkeys(newest_first, 0)
    counted: set[int] = set()
    for id in newest_first:
        folder = home.job(id)
        for name in folder.segments():
            for file in file_stats(folder / name):
                if file.st_ino not in counted:
                    counted.add(file.st_ino)
                    sizes[id] += file.st_size
    return sizes


def bytes_freed(home: Home, names_by_kind: dict[str, list[str]]) -> dict[str, int]:
    """What deleting these paths would free, by kind. A file is freed with its last link."""
    sizes = dict.fromkeys(names_by_kind, 0)
    links_seen = Counter[tuple[int, int]]()
    for kind, names in names_by_kind.items():
        for name in names:
            if name == INDEX:  # It is pruned, not deleted.
                continue
            for file in file_stats(f"{home.path}/{name}"):
                identity = file.st_dev, file.st_ino
                links_seen[identity] += 1
                if links_seen[identity] == file.st_nlink:
                    sizes[kind] += file.st_size
    return sizes
