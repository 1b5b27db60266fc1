"""Matches paths against the glob patterns of `outputs` and `get --path`, with no file system."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase


class Patterns:
    """Glob patterns, as in a shell: `**` crosses folders, and no wildcard matches a leading dot.

    A pattern that matches a folder matches all that is below it, so `.` matches everything.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = [_split(pattern) for pattern in patterns]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: str) -> bool:
        parts = path.split("/")
        return any(_match(pattern, parts, partly=False) for pattern in self._patterns)

    def may_match_below(self, folder: str) -> bool:
        """Whether some path in a folder could match."""
        parts = _split(folder)
        return any(_match(pattern, parts, partly=True) for pattern in self._patterns)


def fixed_folder(pattern: str) -> str:
    """The folder that holds all of a pattern's matches: `runs/a` for `runs/a/*/model.pt`."""
    fixed = []
    for part in _split(pattern)[:-1]:
        if any(character in part for character in "*?["):
            break
        fixed.append(part)
    return "/".join(fixed)


def _split(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path).split("/") if part != "."]


def _match(pattern: Sequence[str], parts: Sequence[str], *, partly: bool) -> bool:
    """With `partly`, it is enough that `parts` match the start of the pattern."""
    if not pattern:
        return True
    if not parts:
        return partly
    wanted, part = pattern[0], parts[0]
    hidden = part.startswith(".")
    if wanted == "**":
        if _match(pattern[1:], parts, partly=partly):
            return True
        return not hidden and _match(pattern, parts[1:], partly=partly)
    if hidden and not wanted.startswith("."):
        return False
    if part != wanted and not fnmatchcase(part, wanted):
        return False
    return _match(pattern[1:], parts[1:], partly=partly)
