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
        """Whether any pattern matches a normalized path, or a folder above it."""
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
    """The components of a path or a pattern. `.` has none."""
    return [part for part in posixpath.normpath(path).split("/") if part != "."]


def _match(pattern: Sequence[str], parts: Sequence[str], *, partly: bool) -> bool:
    """Whether a pattern matches a path or a folder above it, both given as components.

    With `partly`, it is enough that `parts` match the start of the pattern.
    """
    if not pattern:
        return True
    if not parts:
        return partly

    glob = pattern[0]
    name = parts[0]
    is_hidden = name.startswith(".")
    if glob == "**":
        # It stands either for no folder at all, or for this one and perhaps more.
        if _match(pattern[1:], parts, partly=partly):
            return True
        return not is_hidden and _match(pattern, parts[1:], partly=partly)
    if is_hidden and not glob.startswith("."):
        return False
    # A name such as `run[1]` is matched by itself, too.
    if name != glob and not fnmatchcase(name, glob):
        return False
    return _match(pattern[1:], parts[1:], partly=partly)
