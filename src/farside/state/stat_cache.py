"""Remembers what was read from files for as long as they have not changed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from farside.state.files import Stamp, is_settled, stamp

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Memo(Generic[K, T]):
    """A function of one key, whose values are cached until a file that they depend on changes.

    `compute` returns a value for a key, with the paths whose change would outdate it.
    """

    def __init__(
        self, compute: Callable[[K], tuple[T, Iterable[str]]], most: float = math.inf
    ) -> None:
        self._compute = compute
        self._most = most  # Keys to remember.
        self._known: dict[K, tuple[T, list[tuple[str, Stamp | None]]]] = {}

    def __call__(self, key: K) -> T:
        known = self._known.get(key)
        if known:
            value, stamps = known
            if all(stamp(path) == earlier for path, earlier in stamps):
                return value
        began = time.time_ns()
        value, paths = self._compute(key)
        stamps = [(path, stamp(path)) for path in paths]
        if all(is_settled(file_stamp, began) for _, file_stamp in stamps):
            if len(self._known) >= self._most:
                self._known.clear()
            self._known[key] = (value, stamps)
        return value
