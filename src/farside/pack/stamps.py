"""Remembers what was read from files for as long as they have not changed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from farside.runner.files import Stamp, stamp

T = TypeVar("T")


def settled(mark: tuple[int, ...] | None, read_at: int) -> bool:
    """A file that changed within its clock's last tick could change again and look the same."""
    tick = 2_000_000_000 if mark and mark[0] % 1_000_000_000 == 0 else 20_000_000
    return mark is None or mark[0] < read_at - tick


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
