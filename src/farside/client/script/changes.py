"""Finds what has been changed from outside in the user's own modules, since their import.

A job imports those modules afresh. It must get `model.LR = 0.1`, but must work out for itself what
a module computes, such as its device or a cache. So only these count as changes: what the script's
statements assign or mutate, what it passes to a setter, and a constant that has another value than
its file gives.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import farside
from farside.client.script.own_modules import globals_of, own_modules
from farside.client.script.statements import UNKNOWN, ExecutedStatement, statements_so_far
from farside.node.function import module_changes

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
# A module may hold one of these, but it is the process's.
_PROCESS_WIDE_TYPES = (type(os.environ), logging.Logger)

Modules = dict[str, ModuleType]


class Change(NamedTuple):
    """A value in one of the user's modules that has been changed from outside."""

    module: str
    names: tuple[str, ...]  # The attributes that lead from the module to the value.
    in_place: bool  # Whether what the value holds was changed, and not the attribute itself.
    is_early: bool = False  # Whether it was made before the other modules were imported.

    @property
    def value(self) -> Any:
        """What it is now, or UNKNOWN if it is gone."""
        value: Any = sys.modules[self.module]
        for name in self.names:
            value = _stored(value, name)
        return value

    def __str__(self) -> str:
        return ".".join([self.module, *self.names])


def find_changes(submitted: object) -> list[Change]:
    """The changes so far, less those that the `submitted` function would make itself."""
    modules = own_modules()
    if not modules:
        return []
    found = [  # If this process is itself a job, those that it was given.
        Change(applied.module, applied.names, in_place=applied.in_place)
        for applied in module_changes.made
        if applied.module in modules
    ]
    found += _changed_constants(modules)
    for executed in statements_so_far(submitted):
        found += _made_by(executed, modules)
    changes = {str(change): _with_timing(change, modules) for change in found}
    return [change for change in changes.values() if change.value is not UNKNOWN]


def _stored(owner: object, name: str) -> Any:
    """An attribute as it is kept. No property is run, and a class's method stays wrapped."""
    if name in getattr(type(owner), "__slots__", ()):
        return getattr(owner, name, UNKNOWN)
    return getattr(owner, "__dict__", {}).get(name, UNKNOWN)


def _changed_constants(modules: Modules) -> Iterator[Change]:
    """The constants whose value is not the one in their module's file."""
    for module_name, module in modules.items():
        public = {
            name: value
            for name, value in vars(module).items()
            if type(value) in _SCALARS and not name.startswith("_")
        }
        if not public:
            continue
        for name, literal in globals_of(module).constants.items():
            if name in public and public[name] != literal and _is_as_imported(module):
                yield Change(module_name, (name,), in_place=False)


def _is_as_imported(module: ModuleType) -> bool:
    """Whether a module's file cannot have been edited since its import."""
    return os.path.getmtime(str(module.__file__)) <= farside._IMPORTED_AT


def _made_by(executed: ExecutedStatement, modules: Modules) -> Iterator[Change]:
    """The changes that one statement has made."""
    statement = executed.statement
    is_early = not executed.imported_later.isdisjoint(modules)
    owner, names = _past_packages(executed.root, statement.names[1:])
    if statement.kind == "call":
        for module, name in _set_by(_called(owner, names), modules):
            yield Change(module, (name,), in_place=True, is_early=is_early)
        return
    for module, path in _paths_from_a_module(owner, names, modules):
        change = _within_reach(module, path, is_mutation=statement.kind == "mutate")
        if change and not _shows_it_never_ran(statement.literal, change):
            yield change._replace(is_early=is_early)


def _past_packages(owner: object, names: Sequence[str]) -> tuple[object, Sequence[str]]:
    """Follow attributes while they lead from a module to another. Returns that, and the rest."""
    while names and type(owner) is ModuleType and type(_stored(owner, names[0])) is ModuleType:
        owner = _stored(owner, names[0])
        names = names[1:]
    return owner, names


def _called(owner: object, names: Sequence[str]) -> object:
    """What a call of `owner`, or of an attribute of it, calls. None for anything deeper."""
    if not names:
        return owner
    if len(names) == 1:
        return _stored(owner, names[0])
    return None


def _set_by(function: object, modules: Modules) -> Iterator[tuple[str, str]]:
    """The module and the name of each global that a function sets by its arguments."""
    if not isinstance(function, FunctionType) or function.__module__ not in modules:
        return
    module = modules[function.__module__]
    facts = globals_of(module)
    for name in facts.setters.get(function.__name__, ()):
        if name in facts.defined and not isinstance(_stored(module, name), _PROCESS_WIDE_TYPES):
            yield function.__module__, name


def _paths_from_a_module(
    owner: object, names: Sequence[str], modules: Modules
) -> Iterator[tuple[str, list[str]]]:
    """The own module that has `owner`, or is it, with the names from there to the last of these."""
    if isinstance(owner, ModuleType):
        if modules.get(owner.__name__) is owner and names:
            yield owner.__name__, list(names)
    elif type(owner) not in _SCALARS:  # As after `from model import config`.
        for module_name, module in modules.items():
            for name, value in vars(module).items():
                if value is owner and name in globals_of(module).defined:
                    yield module_name, [name, *names]


def _within_reach(module: str, names: list[str], *, is_mutation: bool) -> Change | None:
    """The change to what some attributes lead to. None if that is not the module's own.

    A change that is made through a property, as to `frame.loc`, is one of the whole object.
    """
    value: Any = sys.modules[module]
    for depth, name in enumerate(names):
        is_global = depth == 0
        inner = _stored(value, name)
        if inner is UNKNOWN:
            return None if is_global else Change(module, tuple(names[:depth]), in_place=True)
        is_changed_inside = is_mutation or depth < len(names) - 1
        is_imported = is_global and name not in globals_of(value).defined
        is_shared = isinstance(inner, (*_PROCESS_WIDE_TYPES, ModuleType))
        if is_changed_inside and (is_imported or is_shared):
            return None
        value = inner
    return Change(module, tuple(names), in_place=is_mutation)


def _shows_it_never_ran(literal: object, change: Change) -> bool:
    """Whether an attribute lacks the value that a statement, perhaps under an `if`, gives it."""
    if change.in_place or type(literal) not in _SCALARS:
        return False
    return type(change.value) is not type(literal) or change.value != literal


def _with_timing(change: Change, modules: Modules) -> Change:
    """A change with `is_early` corrected, where another module shows when it was made.

    One that has `from config import LR` has the new value only if it was imported after the change.
    """
    is_mutation = change.in_place and type(change.value) not in _SCALARS
    if is_mutation or len(change.names) > 1:
        return change
    name = change.names[0]
    for module_name, module in modules.items():
        copy = _stored(module, name)
        has_copy = module_name != change.module and copy is not UNKNOWN
        if has_copy and name in globals_of(module).imported:
            return change._replace(is_early=copy is change.value)
    return change
