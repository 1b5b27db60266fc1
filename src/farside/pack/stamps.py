"""Remembers what was read from files for as long as they have not changed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from farside.runner.files import Stamp, settled, stamp

T = TypeVar("T")


class Memo(Generic[T]):
    """`compute` returns a value for a key, with the paths whose change would outdate it."""

    def __init__(self, compute: Callable[[str], tuple[T, Iterable[str]]]) -> None:
        self._compute = compute
        self._known: dict[str, tuple[T, list[tuple[str, Stamp | None]]]] = {}

    def __call__(self, key: str) -> T:
        known = self._known.get(key)
        if known and all(stamp(path) == mark for path, mark in known[1]):
            return known[0]
        began = time.time_ns()
        value, paths = self._compute(key)
        marks = [(path, stamp(path)) for path in paths]
        if all(settled(mark, began) for _, mark in marks):
            self._known[key] = value, marks
        return value
