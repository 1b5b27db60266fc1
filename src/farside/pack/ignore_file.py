"""Applies `.farsideignore` files, which keep files here or bring back what git ignores."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from functools import cache

from farside.pack.project import IgnoreRules, unignored_folders
from farside.state.files import read_bytes, within

IGNORE_FILE = ".farsideignore"
_ENV_FILE = re.compile(r"\.envrc|\.env(\.(?!example$|sample$|template$).+)?")  # It holds secrets.


def ignore_files_in(listing: str) -> list[str]:
    """The names of the ignore files in a project's listing."""
    names = []
    for found in re.finditer(re.escape(IGNORE_FILE) + "\0", listing):
        start = listing.rfind("\0", 0, found.start()) + 1
        names.append(listing[start : found.end() - 1])
    return names


def travelling_names(root: str, names: list[str], excluded: list[str]) -> list[str]:
    """Some names below `root`, less what is ignored, `.env` files, and the `excluded` paths."""

    @cache
    def rules_in(folder: str) -> IgnoreRules | None:
        """The rules that hold in a folder. None if nothing in it travels."""
        path = os.path.join(root, folder)
        if folder:
            prefix = f"{folder}/"
            rules = rules_in(os.path.dirname(folder))
            # git still lists what it tracked in a folder that has become a link.
            if rules is None or rules.ignores(prefix) or os.path.islink(path) or path in excluded:
                return None
        else:
            prefix = ""
            rules = IgnoreRules()
        ignore_file = os.path.join(path, IGNORE_FILE)
        return rules.with_file(prefix, ignore_file) if os.path.isfile(ignore_file) else rules

    def travels(name: str) -> bool:
        folder, _, file_name = name.rpartition("/")
        rules = rules_in(folder)
        if rules is None or _ENV_FILE.fullmatch(file_name):
            return False
        if excluded and f"{root}/{name}" in excluded:
            return False
        return not rules.ignores(name)

    return [name for name in names if travels(name)]


def not_excluded(root: str, paths: list[str], excluded: list[str]) -> list[str]:
    """The same as `travelling_names`, for full paths."""
    names = [os.path.relpath(path, root) for path in paths]
    return [f"{root}/{name}" for name in travelling_names(root, names, excluded)]


def reincluded_names(root: str, ignore_file: str) -> Iterator[str]:
    """The files that an ignore file names after a `!`, which travel even if git ignores them.

    A pattern with a folder in it is looked for there. Any other is looked for in the folders that
    git does not ignore, so that no data set is searched.
    """
    text = read_bytes(f"{root}/{ignore_file}").decode("utf-8-sig", errors="replace")
    own_folder = os.path.dirname(f"{root}/{ignore_file}")
    for pattern in re.findall(r"(?m)^!(.*\S)", text):
        if not pattern.strip("*/"):  # It only undoes a `*` of the same file.
            continue
        if "/" in pattern.rstrip("/"):
            folders = [own_folder]
        else:
            folders = sorted(each for each in unignored_folders(root) if within(each, own_folder))
        for folder in folders:
            matches = glob.glob(f"{glob.escape(folder)}/{pattern.strip('/')}", recursive=True)
            for match in sorted(matches):
                yield from (os.path.relpath(file, root) for file in _files_at(match))


def _files_at(path: str) -> list[str]:
    """The files below a folder, or else the path itself."""
    if os.path.islink(path) or not os.path.isdir(path):
        return [path]
    return sorted(f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
