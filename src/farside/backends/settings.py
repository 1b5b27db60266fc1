"""Checks a target's settings against the parsers that its backend has for them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from farside.model.errors import SpecError, suggest
from farside.model.resources import parse_named
from farside.model.text import items, text

Parsers = Mapping[str, Callable[[Any], Any]]  # By setting. Each raises `ValueError` for a bad one.

_FOLDER = r"(/[\w./=,@-]*)?"
_BUCKET_URL = rf"(s3|gs)://[\w.-]+{_FOLDER}(\?.+)?"
_VOLUME_URL = rf"pvc://[-.a-z0-9]+{_FOLDER}"


class UnknownSetting(SpecError):
    """A target was given a setting that its kind does not have."""


def parse_settings(what: str, parsers: Parsers, given: Mapping[str, object]) -> dict[str, Any]:
    """Parse each setting that is given. `what` names their owner in the message of an error."""
    for name in given:
        if name not in parsers:
            raise UnknownSetting(f"{what} has no setting {name!r}. {suggest(name, parsers)}")
    return {name: parse_named(name, parsers[name], value) for name, value in given.items()}


def parse_shell_lines(value: object) -> str:
    """Parse a script for the shell, given as one text or as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise ValueError("must be lines for the shell")
    return "\n".join(map(str, lines))


def parse_names(value: object) -> list[str]:
    """Parse some names, given as a list or with commas between them."""
    return [word.strip() for item in items(value) for word in text(item).split(",")]


def parse_store_url(value: object) -> str:
    """Parse the URL of a store, and drop any slash at the end of its path."""
    url = text(value)
    if not re.fullmatch(f"{_BUCKET_URL}|{_VOLUME_URL}", url, re.ASCII) or "/.." in url:
        raise ValueError("is not a store; write s3://BUCKET/PREFIX, gs://… or pvc://CLAIM/FOLDER")
    location, question_mark, query = url.partition("?")
    return location.rstrip("/") + question_mark + query
