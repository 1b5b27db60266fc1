"""Reads a job file: YAML with `command` and any options, each read by its own parser."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from farside.config.yaml_file import BareScalar, JoinedLines, YamlMapping, read_documents
from farside.model.errors import SpecError
from farside.model.spec import OPTIONS, parse_options, unknown_option

_NULLS = ("", "~", "null")
_SHAPE = "A job file is a list of `key: value` lines for one job, such as `command: ls`."


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise SpecError(f"{what} must be plain text here; put it in quotes.")
    return str(value)


def _texts(value: Any, what: str) -> str | list[str]:
    if isinstance(value, list):
        return [_text(item, f"An item of {what}") for item in value]
    return _text(value, what)


def _nested(value: Any, typed: bool) -> Any:
    """If `typed`, with numbers, truth values and nulls as kubectl reads them."""
    if isinstance(value, dict):
        return {key: _nested(each, typed) for key, each in value.items()}
    if isinstance(value, list):
        return [_nested(each, typed) for each in value]
    if typed and isinstance(value, BareScalar):
        with contextlib.suppress(ValueError):
            return int(re.sub(r"^0(?=\d)", "0o", value), 0)  # A file's mode, such as 0400.
        return {"true": True, "false": False, **dict.fromkeys(_NULLS)}.get(
            value.lower(), str(value)
        )
    return str(value)


def _is_meant_as_a_list(name: str, typed: JoinedLines) -> bool:
    """It has an item for each line. One long item may be wrapped."""
    form = OPTIONS[name]["form"]
    item = r"\w[\w.-]*=" if re.match(r"\w+=", form) else r"[\w*./~]"
    return form.endswith("...") and len(re.findall(f"(?:^| ){item}", typed)) == typed.lines


def _parsed(name: str, typed: Any) -> Any:
    if name != "command" and name not in OPTIONS:
        raise unknown_option(name, "command")
    if isinstance(typed, BareScalar) and typed.lower() in _NULLS:
        return None
    if isinstance(typed, JoinedLines) and name != "command" and _is_meant_as_a_list(name, typed):
        raise SpecError(f"YAML joins the lines of {name} into one; begin each with `- `.")
    if not isinstance(typed, dict):
        value: object = _texts(typed, name)
    elif name == "command":
        raise SpecError("command must be a list of words, or one string for the shell.")
    elif OPTIONS[name]["nests"]:
        value = {key: _nested(each, typed=key == "pod") for key, each in typed.items()}
    else:
        value = {key: _texts(each, f"{name}: {key}") for key, each in typed.items()}
    return value if name == "command" else parse_options({name: value})[name]


def read_job_file(path: str) -> tuple[str | list[str] | None, dict[str, Any]]:
    """The command and the parsed options. A relative `workdir` starts from the file's folder."""
    if not (documents := read_documents(path, path, nulls=False)):
        raise SpecError(f"{path} is empty; it needs at least a `command:` line.")
    table, *others = documents
    if others or not isinstance(table, YamlMapping):
        line = min(others[0].lines.values()) if others and isinstance(others[0], YamlMapping) else 1
        raise SpecError(f"{path}, line {line}: {_SHAPE}")
    options = {}
    for name, typed in table.items():
        try:
            options[name] = _parsed(name, typed)
        except SpecError as problem:
            foreign = len(table.keys() - {"command", *OPTIONS}) > max(1, len(table) / 2)
            cure = " For another tool's file, `farside convert` prints a job file."
            said = f"{problem}{cure * foreign}"
            raise SpecError(f"{path}, line {table.lines[name]}: {said}") from None
    if workdir := options.get("workdir"):
        folder = os.path.dirname(os.path.abspath(path))
        options["workdir"] = os.path.join(folder, os.path.expanduser(workdir))
    return options.pop("command", None), options
