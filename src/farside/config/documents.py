"""Reads the user's text and TOML files, with errors that name them, and writes YAML."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

from farside.model import limits
from farside.model.errors import SpecError
from farside.model.units import format_size

# What comes along when text is copied from a page or a word processor.
_PASTED = r"[^\S\x00-\x7f]|[\u200b\ufeff\u2010-\u2015\u2018-\u201f]"


def cure_for(lines: Iterable[str]) -> str | None:
    """For lines that could not be read, if they have a fault that is hard to see."""
    import unicodedata

    for line in lines:
        if line.lstrip().startswith("```"):
            return "Remove the ``` lines around it."
        if odd := re.search(_PASTED, line):
            name = unicodedata.name(odd[0], "line break").lower()
            return f"It has the character U+{ord(odd[0]):04X} ({name}); type a plain one."
    return None


def read_text(path: str, most: int = limits.MADE_FILE) -> str:
    """The text of a file, which is empty if there is none."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(most + 1)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as problem:
        raise SpecError(f"{path} cannot be read: {problem.strerror}.") from None
    if len(text) > most:
        raise SpecError(f"{path} is larger than {format_size(most)}, the limit for such a file.")
    if odd := re.search(r"[\0\udc80-\udcff]", text):
        line = text.count("\n", 0, odd.start()) + 1
        raise SpecError(f"{path}, line {line}: It is not UTF-8 text; save it as UTF-8.")
    return text


def _toml_fault(said: str, lines: list[str]) -> str:
    """tomllib gives the place only in words."""
    at = re.search(r"at line (\d+)", said)
    line = lines[int(at[1]) - 1 if at else -1]
    if re.match("Cannot (overwrite|declare)|Duplicate", said):
        return "That key or table is already given; keep one."
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "Write true and false in small letters."
    if "\\" in line:
        return "Put text with backslashes in single quotes."
    return cure_for([line]) or 'Write each setting like name = "text", with the quotes.'


def read_toml(path: str) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: str) -> dict[str, Any]:
    """`path` is where the text is from."""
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
        cure = _toml_fault(str(problem), text.split("\n"))
        raise SpecError(f"{path} cannot be read: {problem}. {cure}") from None


def yaml_of(document: object, comment: str = "") -> str:
    """In a form that YAML 1.1 reads alike, since Kubernetes does."""
    import io
    import json

    from ruamel.yaml import YAML
    from ruamel.yaml.scalarstring import walk_tree

    yaml, data = YAML(), json.loads(json.dumps(document))
    yaml.version, yaml.width = (1, 1), 10**6
    walk_tree(data)
    yaml.dump(data, text := io.StringIO())
    head = "".join(f"# {line}\n" for line in comment.splitlines())
    return head + text.getvalue().partition("---\n")[2].rstrip()
