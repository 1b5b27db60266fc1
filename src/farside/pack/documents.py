"""Reads the user's text and TOML files, with errors that name them."""

from __future__ import annotations

import sys
from typing import Any

from farside.model.errors import SpecError


def read_text(path: str) -> str:
    """The text of a file, which is empty if there is none."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except UnicodeError:
        raise SpecError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except OSError as problem:
        raise SpecError(f"{path} cannot be read: {problem.strerror}.") from None


def read_toml(path: str) -> dict[str, Any]:
    if not (text := read_text(path)):
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except ValueError as problem:
        raise SpecError(f"{path} cannot be read: {problem}.") from None
