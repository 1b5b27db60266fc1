"""The checks on text and lists that the parsers of options share."""

from __future__ import annotations

import os
import re
from typing import Any

_CONTROL_CHARACTER = r"[\x00-\x1f\x7f-\x9f]"


def text(value: object) -> str:
    """A string or a path as text. Raises `ValueError` if it is blank or has a control character."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty")
    if re.search(_CONTROL_CHARACTER, value):
        raise ValueError("holds a control character; remove it")
    return value


def items(value: object) -> list[Any]:
    """The items of an option that takes either one value or several."""
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(value)
    return [value]
