"""Pickles the large values within a call first, each by itself.

A value's bytes then do not depend on what is around it, so equal ones can be stored once. All the
pickles have one memo, so an object that the call has twice is still one object in the job.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Sequence, Sized
from typing import Any, cast

from farside.node.function.pickling import Pickler, ReachedEarly, ReduceJob, dump_for_job
from farside.state.pickle_file import SHARED_FROM, TooLarge

_LONG = 64  # A container with more items than this counts as one value.
_MOST_LARGE_ITEMS = 8  # So does one with more large items than this.
_DEEPEST = 8
_MOST_VALUES = 64

_SCALARS = (int, float, complex, bool, type(None))
_CONTAINERS = (str, bytes, bytearray, tuple, list, dict, set, frozenset)
_PLAIN_CLASSES = (object, tuple, types.SimpleNamespace)
_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs_ex__")

# The identity and the length of the latest large values, which the next call may have too.
_met_before: deque[tuple[int, int]] = deque(maxlen=_MOST_VALUES)


def _length(value: object) -> int:
    """The length of a built-in container. Others count as 0, since their `len` may do anything."""
    return len(cast("Sized", value)) if type(value) in _CONTAINERS else 0


def _is_plainly_small(value: object) -> bool:
    if type(value) in (str, bytes):
        return _length(value) < SHARED_FROM // 4  # A character takes up to 4 bytes.
    return type(value) in _SCALARS or (type(value) in (tuple, list, dict) and not value)


def _is_pickled_as_it_is(value: object, pickler: Pickler) -> bool:
    """Whether an object's pickle holds just its attributes and, for a named tuple, its items."""
    cls = type(value)
    if cls in pickler.dispatch_table or pickler.reducer_override(value) is not NotImplemented:
        return False
    own_classes = [base for base in cls.__mro__ if base not in _PLAIN_CLASSES]
    return not any(method in vars(base) for base in own_classes for method in _PICKLING_METHODS)


def _captured_by(function: types.FunctionType, pickler: Pickler) -> list[object]:
    """The globals, variables and defaults that travel with a function."""
    reduced = pickler.reducer_override(function)
    state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
    if not isinstance(state, tuple):  # It goes by name, or is made again by a decorator.
        return []
    _, slots = state
    captured = [*slots["__globals__"].values(), function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            captured.append(cell.cell_contents)
    return captured


def _items_of(value: Any, pickler: Pickler) -> Sequence[object]:
    """Objects that a value's pickle is sure to hold."""
    cls = type(value)
    if cls in (tuple, list):
        return cast("Sequence[object]", value)
    if cls is dict:
        return list(value.values()) if len(value) <= _LONG else ()
    if cls is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if cls is types.FunctionType:
        return _captured_by(value, pickler)
    if isinstance(value, (type, types.ModuleType)) or not _is_pickled_as_it_is(value, pickler):
        return ()
    if isinstance(value, tuple):
        return value
    return list(getattr(value, "__dict__", {}).values())


class _Search:
    """Lists the large values within a large one. Each comes after those that it holds."""

    def __init__(self, reduce_job: ReduceJob) -> None:
        self._reduce_job = reduce_job
        self._seen: set[int] = set()
        self.found: list[object] = []

    def look_into(self, value: object, depth: int = 0) -> None:
        self._seen.add(id(value))
        if depth == _DEEPEST:
            return
        for item in sorted(self._large_items(value), key=_likeliest_shared_first):
            if id(item) not in self._seen and len(self.found) < _MOST_VALUES:
                self.look_into(item, depth + 1)
                self.found.append(item)

    def _large_items(self, value: object) -> list[object]:
        items = _items_of(value, Pickler(reduce_job=self._reduce_job))
        if len(items) > _LONG:  # The calls of a chunk show what they share in the first.
            return [item for item in items[:1] if self._is_large(item)]
        candidates = [item for item in items if not _is_plainly_small(item)]
        if len(candidates) == 1:  # The size must be its.
            return candidates
        large = [item for item in candidates if self._is_large(item)]
        return large if len(large) <= _MOST_LARGE_ITEMS else []

    def _is_large(self, value: object) -> bool:
        try:
            Pickler(reduce_job=self._reduce_job, limit=SHARED_FROM).dump(value)
        except TooLarge:
            return True
        return False


def _likeliest_shared_first(value: object) -> tuple[bool, int]:
    """A sort key. A pickle's bytes depend on how many objects the pickles before it have."""
    is_new = (id(value), _length(value)) not in _met_before
    return is_new, -_length(value)


def dump_large(
    value: object, reduce_job: ReduceJob, *, within: object, first: Sequence[object]
) -> Pickler:
    """Like `dump_for_job`, with the large values `within` some part of it ahead of the rest.

    Only the parts in `first` are loaded sooner.
    """
    search = _Search(reduce_job)
    search.look_into(within)
    _met_before.extend((id(each), _length(each)) for each in search.found)
    try:
        return dump_for_job(value, reduce_job, ahead=[*first, *search.found])
    except ReachedEarly:  # Where a cycle is entered may decide whether it can be loaded.
        return dump_for_job(value, reduce_job)
