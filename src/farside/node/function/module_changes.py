"""In a job: makes the changes that its script had made to the user's own modules."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from typing import Any, NamedTuple


class AppliedChange(NamedTuple):
    """A call of `change_attribute`, without its value."""

    module: str
    names: tuple[str, ...]
    in_place: bool


made: list[AppliedChange] = []  # Kept for the jobs that this one submits.


def change_attribute(module: str, names: list[str], value: Any, in_place: bool) -> None:
    """Give `module.names[0].names[1]…` a value. `in_place` keeps an object that others share."""
    *owner_names, attribute = names
    owner = functools.reduce(getattr, owner_names, importlib.import_module(module))
    was_filled = in_place and _fill(getattr(owner, attribute, None), value)
    if not was_filled:
        setattr(owner, attribute, value)
    made.append(AppliedChange(module, tuple(names), in_place))


def change_to_variable(module: str, names: list[str], variable: str) -> None:
    """Give an attribute the value of an environment variable, if the job has that.

    This is for a credential, which is not stored.
    """
    if variable in os.environ:
        change_attribute(module, names, os.environ[variable], in_place=False)


def _fill(old: Any, new: Any) -> bool:
    """Make an object hold what another holds. False if its kind does not allow that."""
    if type(old) is not type(new) or old is new:
        return False
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, (dict, set)):
        old.clear()
        old.update(new)
    elif getattr(new, "__dict__", None) and not isinstance(new, type):
        vars(old).update(vars(new))
    else:
        return False
    return True


def import_if_there(module: str) -> None:
    """Import a module that the function may or may not come to need."""
    with contextlib.suppress(ImportError):
        importlib.import_module(module)
