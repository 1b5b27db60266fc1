"""Finds the variable that holds what cannot be pickled."""

from __future__ import annotations

import functools
import inspect
import itertools
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

from farside.node.function.pickling import code_within, dump

_PATIENCE = 3.0  # Seconds to search before naming the nearest holder found so far.


def _pickles(thing: object) -> bool:
    try:
        dump(thing)
    except Exception:
        return False
    return True


def _parts(label: str, thing: Any) -> Iterator[tuple[str, object]]:
    """What pickling `thing` would pickle next. A label has backticks around its expression."""
    opening, _, closing = label.rpartition("`")
    if isinstance(thing, types.FunctionType):
        user = f"that {thing.__qualname__} uses"
        for name in (name for code in code_within(thing.__code__) for name in code.co_names):
            if name in thing.__globals__:
                yield f"the global variable `{name}` {user}", thing.__globals__[name]
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
            if cell != types.CellType():
                yield f"the enclosing variable `{name}` {user}", cell.cell_contents
        for name, parameter in inspect.signature(thing, follow_wrapped=False).parameters.items():
            yield f"the default of `{name}` in {thing.__qualname__}", parameter.default
    elif isinstance(thing, types.MethodType):
        yield f"the object `self` of {thing.__func__.__qualname__}", thing.__self__
        yield label, thing.__func__
    elif isinstance(thing, functools.partial):
        yield label, thing.func
        yield from arguments(thing.func, thing.args, thing.keywords)
    elif isinstance(thing, (staticmethod, classmethod)):
        yield label, thing.__func__
    elif isinstance(thing, (dict, list, tuple)):
        for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield f"{opening}[{repr(key)[:40]}]`{closing}", item
    for name, value in getattr(thing, "__dict__", {}).items():
        if not isinstance(value, (types.GetSetDescriptorType, types.MemberDescriptorType)):
            yield f"{opening}.{name}`{closing}", value
    yield f"the class `{type(thing).__name__}`", type(thing)


def arguments(function: Any, args: Iterable[object], kwargs: Any) -> Iterator[tuple[str, object]]:
    """A call's arguments, labelled with the names of their parameters where those are known."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    numbered = (f"args[{n}]" for n in itertools.count(len(names)))
    for name, value in [*zip(itertools.chain(names, numbered), args), *kwargs.items()]:
        yield f"the argument `{name}`", value


def culprit(candidates: Iterable[tuple[str, object]]) -> str | None:
    """The label of the innermost thing that fails to pickle, among or within the candidates."""
    deadline, seen = time.monotonic() + _PATIENCE, set()

    def search(parts: Iterable[tuple[str, object]], depth: int) -> str | None:
        for label, thing in parts:
            if id(thing) not in seen and time.monotonic() < deadline and not _pickles(thing):
                seen.add(id(thing))
                inner = search(_parts(label, thing), depth + 1) if depth < 20 else None
                # A function fails only through what it uses: here, a cycle back to a holder.
                if inner or not isinstance(thing, (types.FunctionType, type)):
                    return inner or label
        return None

    return search(candidates, 0)
