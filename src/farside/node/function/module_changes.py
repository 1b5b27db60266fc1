"""In a job: makes the changes that its script had made to the user's own modules."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from typing import Any

# For the jobs that this one submits: a module, the names of attributes, and whether in place.
made: list[tuple[str, tuple[str, ...], bool]] = []


def change_attribute(module: str, names: list[str], value: Any, in_place: bool) -> None:
    """Give `module.names[0].names[1]…` a value. `in_place` keeps an object that others share."""
    owner = functools.reduce(getattr, names[:-1], importlib.import_module(module))
    if not (in_place and _fill(getattr(owner, names[-1], None), value)):
        setattr(owner, names[-1], value)
    made.append((module, tuple(names), in_place))


def change_to_variable(module: str, names: list[str], variable: str) -> None:
    """The same for a credential, which is not stored: the job has it in a variable, or lacks it."""
    if variable in os.environ:
        change_attribute(module, names, os.environ[variable], in_place=False)


def _fill(old: Any, new: Any) -> bool:
    """Make an object hold what another holds, if its kind allows that."""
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
