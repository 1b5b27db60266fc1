"""Reads a job file: YAML with `command` and any options.

Values are taken as the text that was typed, and each option's own parser reads that. So YAML
never turns `1e-5`, `010`, `1:30` or `no` into something else.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from farside.model.errors import SpecError, suggest
from farside.model.spec import OPTIONS, SYNONYMS, parse_options

_LARGEST = 2**20


class _Wrong(Exception):
    def __init__(self, node: Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def _text(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode):
        raise _Wrong(node, f"{what} must be plain text here; put it in quotes.")
    return str(node.value)


def _entries(mapping: MappingNode) -> Iterator[tuple[str, Node, Node]]:
    seen: dict[str, Node] = {}
    for key, value in mapping.value:
        name = _text(key, "A name")
        if name in seen:
            first = seen[name].start_mark.line + 1
            raise _Wrong(key, f"{name} is already given on line {first}; keep one.")
        seen[name] = key
        yield name, key, value


def _value(node: Node, option: str) -> Any:
    if isinstance(node, SequenceNode):
        return [_text(item, f"An item of {option}") for item in node.value]
    if isinstance(node, MappingNode):
        return {name: _text(value, f"{option}: {name}") for name, _, value in _entries(node)}
    return None if str(node.tag).endswith(":null") else node.value


def _job(root: Node) -> tuple[str | list[str] | None, dict[str, Any]]:
    if not isinstance(root, MappingNode):
        raise _Wrong(root, "A job file is a list of `key: value` lines, such as `command: ls`.")
    command, options = None, {}
    for name, key, node in _entries(root):
        if name != "command" and name not in OPTIONS:
            cure = suggest(SYNONYMS.get(name, name), ["command", *OPTIONS])
            raise _Wrong(key, f"There is no option {name!r}. {cure}")
        value = _value(node, name)
        if name != "command":
            try:
                options.update(parse_options({name: value}))
            except SpecError as problem:
                raise _Wrong(key, str(problem)) from None
        elif isinstance(value, dict):
            raise _Wrong(key, "command must be a list of words, or one string for the shell.")
        else:
            command = value
    return command, options


def read_job_file(path: str) -> tuple[str | list[str] | None, dict[str, Any]]:
    """The command and the parsed options. A relative `workdir` starts from the file's folder."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise SpecError(f"{path} is larger than 1 MiB, the limit for a job file.")
        yaml = YAML(typ="safe", pure=True)
        yaml.max_depth = 8
        root = yaml.compose(data)
        if root is None:
            raise SpecError(f"{path} is empty; it needs at least a `command:` line.")
        command, options = _job(root)
    except OSError as problem:
        raise SpecError(f"{path} cannot be read: {problem.strerror}.") from None
    except _Wrong as problem:
        raise SpecError(f"{path}, {problem}") from None
    except MaxDepthExceededError:
        raise SpecError(f"{path} is nested too deeply; a job file has two levels.") from None
    except MarkedYAMLError as problem:
        cure = (
            "Use spaces, not tabs" if "\\t" in problem.problem else "Check indentation and quotes"
        )
        line = problem.problem_mark.line + 1
        raise SpecError(f"{path}, line {line}: {problem.problem}. {cure}.") from None
    except YAMLError:
        raise SpecError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    if workdir := options.get("workdir"):
        folder = os.path.dirname(os.path.abspath(path))
        options["workdir"] = os.path.join(folder, os.path.expanduser(workdir))
    return command, options
