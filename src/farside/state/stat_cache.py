"""Remembers what was read from files for as long as they have not changed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from farside.state.files import Stamp, settled, stamp

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Memo(Generic[K, T]):
    """`compute` returns a value for a key, with the paths whose change would outdate it."""

    def __init__(
        self, compute: Callable[[K], tuple[T, Iterable[str]]], most: float = math.inf
    ) -> None:
        self._compute = compute
        self._most = most  # Keys to remember.
        self._known: dict[K, tuple[T, list[tuple[str, Stamp | None]]]] = {}

    def __call__(self, key: K) -> T:
        known = self._known.get(key)
        if known and all(stamp(path) == mark for path, mark in known[1]):
            return known[0]
        began = time.time_ns()
        value, paths = self._compute(key)
        marks = [(path, stamp(path)) for path in paths]
        if all(settled(mark, began) for _, mark in marks):
            if len(self._known) >= self._most:
                self._known.clear()
            self._known[key] = value, marks
        return value
