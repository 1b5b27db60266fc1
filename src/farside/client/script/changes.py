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
from farside.client.script.statements import UNKNOWN, Ran, statements_so_far
from farside.node.function import module_changes

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
# A module may hold one of these, but it is the process's.
_NOT_A_MODULES = (type(os.environ), logging.Logger)

Modules = dict[str, ModuleType]


class Change(NamedTuple):
    module: str
    names: tuple[str, ...]  # The attributes that lead from the module to the value.
    in_place: bool  # Whether what the value holds was changed, and not the attribute itself.
    is_early: bool = False  # Whether it was made before the other modules were imported.

    @property
    def value(self) -> Any:
        value: Any = sys.modules[self.module]
        for name in self.names:
            value = _stored(value, name)
        return value

    def __str__(self) -> str:
        return ".".join([self.module, *self.names])


def find_changes(submitted: object) -> list[Change]:
    modules = own_modules()
    if not modules:
        return []
    found = [Change(*made) for made in module_changes.made if made[0] in modules]  # In a job.
    found += _changed_constants(modules)
    for ran in statements_so_far(submitted):
        found += _made_by(ran, modules)
    changes = {str(change): _placed(change, modules) for change in found}
    return [change for change in changes.values() if change.value is not UNKNOWN]


def _stored(owner: object, name: str) -> Any:
    """An attribute as it is kept. No property is run, and a class's method stays wrapped."""
    if name in getattr(type(owner), "__slots__", ()):
        return getattr(owner, name, UNKNOWN)
    return getattr(owner, "__dict__", {}).get(name, UNKNOWN)


def _changed_constants(modules: Modules) -> Iterator[Change]:
    for module_name, module in modules.items():
        public = {n: v for n, v in vars(module).items() if type(v) in _SCALARS and n[0] != "_"}
        if not public:
            continue
        for name, literal in globals_of(module).constants.items():
            if name in public and public[name] != literal and _is_as_imported(module):
                yield Change(module_name, (name,), in_place=False)


def _is_as_imported(module: ModuleType) -> bool:
    """False if its file may have been edited since."""
    return os.path.getmtime(str(module.__file__)) <= farside._IMPORTED_AT


def _made_by(ran: Ran, modules: Modules) -> Iterator[Change]:
    statement, owner = ran.statement, ran.root
    names = list(statement.names[1:])
    is_early = not ran.imported_later.isdisjoint(modules)
    while names and type(owner) is ModuleType and type(_stored(owner, names[0])) is ModuleType:
        owner = _stored(owner, names.pop(0))
    if statement.kind == "call":
        function = _stored(owner, names[0]) if len(names) == 1 else None if names else owner
        for module, name in _set_by(function, modules):
            yield Change(module, (name,), in_place=True, is_early=is_early)
        return
    for module, path in _paths_from_a_module(owner, names, modules):
        change = _within_reach(module, path, is_mutation=statement.kind == "mutate")
        if change and not _shows_it_never_ran(statement.literal, change):
            yield change._replace(is_early=is_early)


def _set_by(function: object, modules: Modules) -> Iterator[tuple[str, str]]:
    if isinstance(function, FunctionType) and (module := modules.get(function.__module__)):
        facts = globals_of(module)
        for name in facts.setters.get(function.__name__, ()):
            if name in facts.defined and not isinstance(_stored(module, name), _NOT_A_MODULES):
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
    """A change that is made through a property, as to `frame.loc`, is one of the whole object."""
    value: Any = sys.modules[module]
    for count, name in enumerate(names):
        inner = _stored(value, name)
        if inner is UNKNOWN:
            return Change(module, tuple(names[:count]), in_place=True) if count else None
        is_entered = is_mutation or count < len(names) - 1
        is_imported = not count and name not in globals_of(value).defined
        if is_entered and (is_imported or isinstance(inner, (*_NOT_A_MODULES, ModuleType))):
            return None
        value = inner
    return Change(module, tuple(names), in_place=is_mutation)


def _shows_it_never_ran(literal: object, change: Change) -> bool:
    """Whether an attribute lacks the value that a statement, perhaps under an `if`, gives it."""
    if change.in_place or type(literal) not in _SCALARS:
        return False
    return type(change.value) is not type(literal) or change.value != literal


def _placed(change: Change, modules: Modules) -> Change:
    """A module that has `from config import LR` shows whether it came before the change."""
    if change.in_place and type(change.value) not in _SCALARS:
        return change
    for name, module in modules.items():
        copy = _stored(module, change.names[0])
        is_other = name != change.module and len(change.names) == 1 and copy is not UNKNOWN
        if is_other and change.names[0] in globals_of(module).imported:
            return change._replace(is_early=copy is change.value)
    return change
