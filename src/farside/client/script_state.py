"""Wraps a function, so that its job first gets what the script has set up around it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from importlib.util import resolve_name
from typing import NamedTuple

from farside.client.changed_attributes import find_changes, own_modules
from farside.client.kernel import is_in_kernel
from farside.model.errors import SpecError
from farside.pack.imports import mentions_in
from farside.runner import library_state, pickling
from farside.runner.library_state import Step


class ScriptState(NamedTuple):
    early: list[Step]  # Taken before the function is loaded.
    late: list[Step]
    modules: set[str]  # The user's own that the steps import.
    notes: list[str]

    def around(self, function: object) -> Step:
        return Step(library_state.after_steps, (self.early, function, self.late))


def script_state(imported: Iterable[str]) -> ScriptState:
    """The state that bears on a job whose function and arguments import these modules."""
    state = ScriptState([], [], set(), [])
    if is_in_kernel():
        state.early.append(Step(library_state.keep_figures, ()))
    changes = find_changes()
    settings = [each for each in library_state.SETTINGS if each.library in sys.modules]
    steps = [(setting, step) for setting in settings if (step := setting.read())]
    if not (changes or steps):
        return state
    reached = _reached(imported)
    for setting, step in steps:
        if reached.isdisjoint(setting.users):
            continue
        if problem := _unpicklable(step):
            state.notes.append(
                f"The job starts without this script's settings of {setting.library}, which "
                f"cannot be pickled ({problem}). Make them inside the function."
            )
        else:
            (state.early if setting.is_early else state.late).append(step)
    for change in (change for change in changes if change.module in reached):
        if problem := _unpicklable(change.value):
            raise SpecError(
                f"The job cannot be sent: this script has set `{change}`, and its value cannot "
                f"be pickled ({problem}). Set it inside the function instead."
            )
        arguments = change.module, list(change.names), change.value, change.in_place
        step = Step(library_state.change_attribute, arguments)
        (state.early if change.is_early else state.late).append(step)
        state.modules.add(change.module)
    return state


def _unpicklable(value: object) -> Exception | None:
    try:
        pickling.dump(value)
    except Exception as problem:
        return problem
    return None


def _reached(imported: Iterable[str]) -> set[str]:
    """Some modules, their parents, and all that the user's own among them may import."""
    modules = own_modules()
    reached: set[str] = set()
    todo = list(imported)
    while todo:
        name = todo.pop()
        if not name or name in reached:
            continue
        reached.add(name)
        todo.append(name.rpartition(".")[0])
        if module := modules.get(name):
            for each in mentions_in(str(module.__file__)).modules:
                with contextlib.suppress(ImportError):
                    todo.append(resolve_name(each, module.__package__))
    return reached
