"""Reads the files that `env_file` names. Their lines are secrets, so no complaint quotes one."""

from __future__ import annotations

import io
import os
import re

from dotenv.parser import Binding, parse_stream

from farside.config.documents import cure_for, read_text
from farside.model import limits
from farside.model.errors import SpecError
from farside.model.resources import GPU_VARIABLES
from farside.model.spec import VARIABLE


def _complaint(entry: Binding, lines: dict[str, int]) -> str | None:
    name, value, typed = entry.key, entry.value or "", entry.original.string
    if entry.error or (name and not re.fullmatch(VARIABLE, name)) or "\0" in value:
        return f"It is not of the form NAME=VALUE. {cure_for([typed]) or 'Check its quotes.'}"
    if name in lines:
        return f"{name} is already given on line {lines[name]}; keep one."
    if name and entry.value is None and name not in os.environ:
        return "It has no value, and is not the name of a variable that is set here."
    if name in GPU_VARIABLES:
        return f"farside sets {name} to the job's own GPUs; remove it, and ask with `gpus`."
    # Some tools would expand this, and some would not.
    if "${" in value and not typed.partition("=")[2].lstrip().startswith("'"):
        return "${...} is not expanded; write the value out, or keep it as it is in single quotes."
    return None


def read_env_file(path: str) -> dict[str, str]:
    """A name alone has the value that it has here."""
    if not os.path.exists(path):
        raise SpecError(f"env_file: there is no file {path}.")
    variables, lines = {}, dict[str, int]()
    for entry in parse_stream(io.StringIO(read_text(path, limits.TYPED_FILE))):
        typed, line = entry.original
        line += typed[: len(typed) - len(typed.lstrip())].count("\n")  # Past empty lines.
        if complaint := _complaint(entry, lines):
            raise SpecError(f"{path}, line {line}: {complaint}")
        if name := entry.key:
            variables[name] = os.environ[name] if entry.value is None else entry.value
            lines[name] = line
    return variables
