"""Reads a user's YAML or JSON file, with every value kept as the text that was typed.

So YAML never turns `1e-5`, `010`, `1:30`, `on` or `no` into something else.
"""

from __future__ import annotations

import json
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from farside.config.documents import cure_for
from farside.model import limits
from farside.model.errors import SpecError
from farside.model.units import format_size

_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"It is nested too deeply; the limit is {limits.DEPTH} levels."
_TEMPLATES = "Fill in its {{ templates }} first, or put them in quotes."


class Bare(str):
    """A number, a truth value or a null, as it was typed."""


class Joined(str):
    """Several lines with no dashes or quotes, of which YAML makes one."""

    lines: int


class Table(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class _Wrong(Exception):
    """A mark, and a sentence."""


class _Reader:
    """Writes out aliases, and counts what that comes to."""

    def __init__(self, nulls: bool) -> None:
        self._nulls, self._values, self._characters = nulls, 0, 0

    def value(self, node: Node, depth: int = 0) -> Any:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if depth > limits.DEPTH:
            raise _Wrong(node.start_mark, f"Its aliases have no end within {limits.DEPTH} levels.")
        if self._values > limits.VALUES or self._characters > limits.CHARACTERS:
            most = f"{limits.VALUES:,} values or {format_size(limits.CHARACTERS)}"
            raise _Wrong(node.start_mark, f"With its aliases written out, the file is over {most}.")
        only_an_anchor = node.anchor and node.tag == f"{_TAG}null" and not node.value
        if only_an_anchor or not str(node.tag).startswith(_TAG):
            raise _Wrong(node.start_mark, "Text that begins with ! or & must be put in quotes.")
        if isinstance(node, MappingNode):
            return self._table(node, depth + 1)
        if not isinstance(node, ScalarNode):
            return [self.value(each, depth + 1) for each in node.value]
        if node.tag == f"{_TAG}str":  # JSON writes some characters as two halves.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return None if self._nulls and node.tag == f"{_TAG}null" else Bare(node.value)

    def _table(self, node: MappingNode, depth: int) -> Table:
        table, merged = Table(), list[Any]()
        for key, inner in node.value:
            if not isinstance(key, ScalarNode):  # As in `{{ x }}`.
                raise _Wrong(key.start_mark, f"A name must be plain text. {_TEMPLATES}")
            name, value = str(self.value(key, depth) or key.value), self.value(inner, depth)
            if isinstance(inner, ScalarNode) and not inner.style:
                if node.flow_style and ":" in name and not (key.style or inner.value):
                    raise _Wrong(key.start_mark, f"Put a space after the colon in {name[:80]}.")
                if type(value) is str and (more := inner.end_mark.line - inner.start_mark.line):
                    value = Joined(value)
                    value.lines = 1 + more
            if key.tag == f"{_TAG}merge":
                merged += (sources := value if isinstance(value, list) else [value])
                if not all(isinstance(each, Table) for each in sources):
                    raise _Wrong(key.start_mark, "<< must be followed by a mapping's alias.")
            elif name in table:
                repeated = f"{name} is already given on line {table.lines[name]}; keep one."
                raise _Wrong(key.start_mark, repeated)
            else:
                table[name], table.lines[name] = value, key.start_mark.line + 1
        for source in merged:
            for name in (name for name in source if name not in table):
                table[name], table.lines[name] = source[name], source.lines[name]
        return table


def _fault(problem: MarkedYAMLError, data: bytes) -> tuple[Any, str]:
    mark, cause = problem.problem_mark, problem.problem
    if isinstance(problem, MaxDepthExceededError):
        return mark, _TOO_DEEP
    if "expected ':'" in cause or "end of stream" in cause:  # It is noticed only further down.
        mark = problem.context_mark or mark
    lines = data.decode(json.detect_encoding(data), "replace").split("\n")
    cure = "Check indentation and quotes."
    if "\\t" in cause:
        cure = "Use spaces, not tabs."
    elif "alias" in cause:
        cure = "Text that begins with * must be put in quotes."
    elif "escape" in f"{cause}{problem.context}":
        cure = "Put text with backslashes in single quotes."
    elif "{{" in "".join(lines[mark.line : mark.line + 1]):
        cure = _TEMPLATES
    return mark, f"{cause}. {cure_for(lines[max(0, mark.line - 1) : mark.line + 1]) or cure}"


def read_documents(source: str | int, name: str, *, nulls: bool = True) -> list[Any]:
    """Those of a path or a descriptor that are not empty. Without `nulls`, a null is `Bare`."""
    try:
        with open(source, "rb") as file:
            data = file.read(limits.TYPED_FILE + 1)
        if len(data) > limits.TYPED_FILE:
            most = format_size(limits.TYPED_FILE)
            raise SpecError(f"{name} is larger than {most}, the limit; keep only the job in it.")
        yaml = YAML(typ="safe", pure=True)
        yaml.max_depth = limits.DEPTH
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(filter(None, map(_Reader(nulls).value, yaml.compose_all(data))))
    except OSError as problem:
        raise SpecError(f"{name} cannot be read: {problem.strerror}.") from None
    except _Wrong as problem:
        mark, complaint = problem.args
    except MarkedYAMLError as problem:
        mark, complaint = _fault(problem, data)
    except AssertionError:  # As ruamel.yaml refuses a version.
        raise SpecError(f"{name} names a version of YAML after 1.2; drop its %YAML line.") from None
    except YAMLError:
        raise SpecError(
            f"{name} is not UTF-8 text, or has a control character; save it as UTF-8."
        ) from None
    raise SpecError(f"{name}, line {mark.line + 1}: {complaint}")
