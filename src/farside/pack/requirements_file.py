"""Reads pip's requirements files."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator

from farside.config.documents import read_text
from farside.model import limits
from farside.model.errors import SpecError
from farside.pack.declared import Declared

_LONG_FLAGS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_INDEX_OPTIONS = ("index-url", "extra-index-url", "find-links", "trusted-host", "no-index", "pre")
_IGNORED_OPTIONS = ("prefer-binary", "only-binary", "no-binary", "require-hashes", "use-feature")

_FLAG_AND_VALUE = r"(--[\w-]*|-\w?)[\s=]*(.*)"  # It matches any line that starts with a dash.
_COMMENT = r"(^|\s)#.*"
_HASH = r"\s--hash[= ]\s*(\S+)"
_OPTION_OF_REQUIREMENT = r"\s--(hash|config-settings)[= ]\s*\S+"


def read_requirements(
    declared: Declared, text: str, path: str, including_files: tuple[str, ...] = ()
) -> None:
    """Add what the `text` of the file at `path` names, with the files that it includes."""
    folder = os.path.dirname(path)
    for number, full_line in _logical_lines(text):
        line = re.sub(_OPTION_OF_REQUIREMENT, "", full_line).strip()
        declared.add_hashes(line, re.findall(_HASH, full_line))
        where = f"{path}, line {number}"
        if line.startswith("-"):
            _read_option(declared, line, where, open_files=(path, *including_files))
        elif line:
            declared.add(line, folder, where)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines less comments, joined where one ends in a backslash. Each has its last number."""
    line = ""
    # The empty one ends a last line that has a backslash.
    for number, part in enumerate([*text.splitlines(), ""], 1):
        line += re.sub(_COMMENT, "", part).strip()
        if line.endswith("\\"):
            line = f"{line[:-1]} "
        else:
            yield number, line
            line = ""


def _read_option(declared: Declared, line: str, where: str, open_files: tuple[str, ...]) -> None:
    """Act on a line such as `-r more.txt`. `open_files` has its own file, then the outer ones."""
    flag, quoted_value = re.fullmatch(_FLAG_AND_VALUE, line).groups()  # type: ignore[union-attr]
    option = _LONG_FLAGS.get(flag, flag).lstrip("-")
    try:
        value = " ".join(shlex.split(quoted_value))
    except ValueError:
        raise SpecError(f"{where}: a quote is not closed; close it, or remove it.") from None
    folder = os.path.dirname(open_files[0])
    path = os.path.normpath(os.path.join(folder, value))

    if option == "editable":
        is_bare_name = not re.search(r"[/:.]", value)  # `add` would take it for a package's.
        declared.add(path if is_bare_name else value, folder, where)
    elif option in ("requirement", "constraint"):
        if path in open_files or not os.path.isfile(path):
            raise SpecError(f"{where}: {value} is missing, or includes this file again.")
        if len(open_files) >= limits.DEPTH:
            raise SpecError(f"{where}: files include each other over {limits.DEPTH} deep.")
        _include(declared, path, open_files, as_constraints=option == "constraint")
    elif option in _INDEX_OPTIONS:
        is_local = option == "find-links" and ":" not in value
        declared.indexes.append((option, path if is_local else value))
    elif option not in _IGNORED_OPTIONS:
        raise SpecError(f"{where}: {flag} is not an option of a requirements file; remove it.")


def _include(
    declared: Declared, path: str, open_files: tuple[str, ...], as_constraints: bool
) -> None:
    """Read a file that another names. One that is reached in several ways is read once."""
    key = (path, as_constraints or declared.is_constraints_file)
    if key in declared.included_files:
        return
    declared.included_files.add(key)
    if not as_constraints:
        read_requirements(declared, read_text(path), path, open_files)
        return
    inner = Declared(
        hashes=declared.hashes, is_constraints_file=True, included_files=declared.included_files
    )
    read_requirements(inner, read_text(path), path, open_files)
    declared.constraints += inner.requirements + inner.constraints
