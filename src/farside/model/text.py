"""The checks on text and lists that the parsers of options share."""

from __future__ import annotations

import os
import re
from typing import Any


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", value):
        raise ValueError("holds a control character; remove it")
    return value


def items(value: object) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]
