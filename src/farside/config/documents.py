"""Reads the user's text and TOML files, with errors that name them, and writes YAML."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

from farside.model import limits
from farside.model.errors import SpecError
from farside.model.units import format_size

# What comes along when text is copied from a page or a word processor: spaces that are not ASCII
# or have no width, and typographic dashes and quotes.
_PASTED_CHARACTER = r"[^\S\x00-\x7f]|[\u200b\ufeff\u2010-\u2015\u2018-\u201f]"
# A NUL, or what `surrogateescape` makes of a byte that is not UTF-8.
_NOT_TEXT = r"[\0\udc80-\udcff]"
_UNWRAPPED_WIDTH = 10**6  # So wide that the YAML writer never wraps a line.


def cure_for(lines: Iterable[str]) -> str | None:
    """Advice on lines that could not be parsed, if they have a fault that is hard to see."""
    import unicodedata

    for line in lines:
        if line.lstrip().startswith("```"):
            return "Remove the ``` lines around it."
        if match := re.search(_PASTED_CHARACTER, line):
            character = match[0]
            name = unicodedata.name(character, "line break").lower()
            return f"It has the character U+{ord(character):04X} ({name}); type a plain one."
    return None


def read_text(path: str, most: int = limits.GENERATED_FILE) -> str:
    """The text of a UTF-8 file of at most `most` characters. It is empty if there is no file."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(most + 1)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as problem:
        raise SpecError(f"{path} cannot be read: {problem.strerror}.") from None

    if len(text) > most:
        raise SpecError(f"{path} is larger than {format_size(most)}, the limit for such a file.")
    if match := re.search(_NOT_TEXT, text):
        line_number = text.count("\n", 0, match.start()) + 1
        raise SpecError(f"{path}, line {line_number}: It is not UTF-8 text; save it as UTF-8.")
    return text


def read_toml(path: str) -> dict[str, Any]:
    """The contents of a TOML file. They are empty if there is no file."""
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: str) -> dict[str, Any]:
    """Parse TOML. `path` is where the text is from, for errors to name."""
    if not text:
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text + "\n")  # So a fault in the last line has a number too.
    except RecursionError:
        raise SpecError(f"{path} is nested too deeply.") from None
    except ValueError as problem:
        cure = _cure_for_toml(str(problem), text.split("\n"))
        raise SpecError(f"{path} cannot be read: {problem}. {cure}") from None


def _cure_for_toml(message: str, lines: list[str]) -> str:
    """Advice on the fault of which tomllib's `message` tells."""
    # tomllib gives the place only in words.
    place = re.search(r"at line (\d+)", message)
    line = lines[int(place[1]) - 1] if place else lines[-1]

    if re.match("Cannot (overwrite|declare)|Duplicate", message):
        return "That key or table is already given; keep one."
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "Write true and false in small letters."
    if "\\" in line:
        return "Put text with backslashes in single quotes."
    return cure_for([line]) or 'Write each setting like name = "text", with the quotes.'


def to_yaml(document: object, comment: str = "") -> str:
    """Write a document as YAML, below a comment.

    The form is one that YAML 1.1 reads alike, since that is the version that Kubernetes reads.
    """
    import io
    import json

    from ruamel.yaml import YAML
    from ruamel.yaml.scalarstring import walk_tree

    data = json.loads(json.dumps(document))  # A copy that has plain types, and shares no part.
    walk_tree(data)  # Text of several lines becomes a literal block.

    yaml = YAML()
    yaml.version = (1, 1)
    yaml.width = _UNWRAPPED_WIDTH
    output = io.StringIO()
    yaml.dump(data, output)
    _version_directive, _, body = output.getvalue().partition("---\n")

    header = "".join(f"# {line}\n" for line in comment.splitlines())
    return header + body.rstrip()
