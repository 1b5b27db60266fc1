"""Reads the files that `env_file` names. Their lines are secrets, so no complaint quotes one."""

from __future__ import annotations

import io
import os
import re

from dotenv.parser import Binding, parse_stream

from farside.config.documents import cure_for, read_text
from farside.model import limits
from farside.model.errors import SpecError
from farside.model.option_parsers import VARIABLE
from farside.model.resources import GPU_VARIABLES


def read_env_file(path: str) -> dict[str, str]:
    """The variables in an env file. A name alone takes the value that it has in this process."""
    if not os.path.exists(path):
        raise SpecError(f"env_file: there is no file {path}.")
    text = read_text(path, limits.HANDWRITTEN_FILE)

    variables: dict[str, str] = {}
    line_numbers: dict[str, int] = {}
    for entry in parse_stream(io.StringIO(text)):
        line_number = _line_number(entry)
        if complaint := _complaint(entry, line_numbers):
            raise SpecError(f"{path}, line {line_number}: {complaint}")
        name = entry.key
        if name:  # A comment has none.
            variables[name] = os.environ[name] if entry.value is None else entry.value
            line_numbers[name] = line_number
    return variables


def _line_number(entry: Binding) -> int:
    """The line on which an entry begins. dotenv counts the empty lines before it as part of it."""
    typed = entry.original.string
    leading_space = typed[: len(typed) - len(typed.lstrip())]
    return entry.original.line + leading_space.count("\n")


def _complaint(entry: Binding, line_numbers: dict[str, int]) -> str | None:
    """What is wrong with an entry, if anything. `line_numbers` has the names given before it."""
    name = entry.key
    value = entry.value or ""
    typed = entry.original.string

    has_bad_name = name and not re.fullmatch(VARIABLE, name)
    if entry.error or has_bad_name or "\0" in value:
        cure = cure_for([typed]) or "Check its quotes."
        return f"It is not of the form NAME=VALUE. {cure}"
    if name in line_numbers:
        return f"{name} is already given on line {line_numbers[name]}; keep one."
    if name and entry.value is None and name not in os.environ:
        return "It has no value, and is not the name of a variable that is set here."
    if name in GPU_VARIABLES:
        return f"farside sets {name} to the job's own GPUs; remove it, and ask with `gpus`."
    # Some tools would expand this, and some would not.
    if "${" in value and not _is_single_quoted(typed):
        return "${...} is not expanded; write the value out, or keep it as it is in single quotes."
    return None


def _is_single_quoted(typed: str) -> bool:
    """Whether the value of an entry, as it was typed, is in single quotes."""
    _, _, typed_value = typed.partition("=")
    return typed_value.lstrip().startswith("'")
