"""Checks a target's settings against the parsers that its backend has for them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from farside.model.errors import SpecError, suggest
from farside.model.resources import parse_named
from farside.model.text import items, text

_STORE = r"(s3|gs)://[\w.-]+(/[\w./=,@-]*)?(\?.+)?|pvc://[-.a-z0-9]+(/[\w./=,@-]*)?"
Parsers = Mapping[str, Callable[[Any], Any]]


class UnknownSetting(SpecError):
    """A target was given a setting that its kind does not have."""


def parse_settings(what: str, parsers: Parsers, given: Mapping[str, object]) -> dict[str, Any]:
    for name in given.keys() - parsers.keys():
        raise UnknownSetting(f"{what} has no setting {name!r}. {suggest(name, parsers)}")
    return {name: parse_named(name, parsers[name], value) for name, value in given.items()}


def shell_lines(value: object) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise ValueError("must be lines for the shell")
    return "\n".join(map(str, lines))


def words(value: object) -> list[str]:
    return [word.strip() for item in items(value) for word in text(item).split(",")]


def store_url(value: object) -> str:
    if not re.fullmatch(_STORE, url := text(value), re.ASCII) or "/.." in url:
        raise ValueError("is not a store; write s3://BUCKET/PREFIX, gs://… or pvc://CLAIM/FOLDER")
    plain, mark, query = url.partition("?")
    return plain.rstrip("/") + mark + query
