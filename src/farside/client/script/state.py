"""Wraps a function, so that its job first gets what the script has set up around it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from importlib.util import resolve_name
from typing import NamedTuple

import cloudpickle

from farside.client.kernel import is_in_kernel
from farside.client.script.changes import Change, find_changes
from farside.client.script.own_modules import own_modules
from farside.model.credentials import is_credential
from farside.model.errors import SpecError
from farside.node.function import library_state, module_changes, pickling
from farside.node.function.library_state import LoadStep, Setting
from farside.pack.import_graph import mentions_in


class ScriptState(NamedTuple):
    """The steps by which a job gets what its script has set up."""

    early: list[LoadStep]  # Taken before the function is loaded.
    late: list[LoadStep]  # Taken after that.
    modules: set[str]  # The user's own that the steps import.
    notes: list[str]

    def around(self, function: object) -> LoadStep:
        """What to pickle in a function's place. Loading it takes the steps, and gives that."""
        return LoadStep(library_state.after_steps, (self.early, function, self.late))


def script_state(function: object, imported: Iterable[str]) -> ScriptState:
    """The state that bears on a job whose function and arguments import these modules."""
    state = ScriptState(early=[], late=[], modules=set(), notes=[])
    if is_in_kernel():
        state.early.append(LoadStep(library_state.keep_figures, ()))
    changes = find_changes(function)
    settings = _library_settings()
    if not (changes or settings):
        return state
    reached = _reached(imported)
    for setting, step in settings:
        if not reached.isdisjoint(setting.users):
            _add_setting(state, setting, step, reached)
    # A module that travels by value has its changes with it.
    by_name = reached - cloudpickle.list_registry_pickle_by_value()
    for change in changes:
        if change.module in by_name:
            steps = state.early if change.is_early else state.late
            steps.extend(_steps_for(change))
            state.modules.add(change.module)
    return state


def _library_settings() -> list[tuple[Setting, LoadStep]]:
    """The libraries' settings that have been made here, each with the step that makes it again."""
    loaded = [setting for setting in library_state.SETTINGS if _is_loaded(setting.library)]
    settings = []
    for setting in loaded:
        if step := setting.read():
            settings.append((setting, step))
    return settings


def _is_loaded(library: str) -> bool:
    """Whether a library is loaded, and not a module of the user's own that has its name."""
    path = getattr(sys.modules.get(library), "__file__", None) or ""
    return "-packages/" in path


def _add_setting(state: ScriptState, setting: Setting, step: LoadStep, reached: set[str]) -> None:
    """Add the step for a library's setting, or a note if that cannot travel."""
    if problem := _unpicklable(step):
        state.notes.append(
            f"The job starts without this script's settings of {setting.library}, which "
            f"cannot be pickled ({problem}). Make them inside the function."
        )
    elif setting.is_early:
        state.early.append(step)
    else:
        # The script's settings include those that its modules made as they were imported.
        for name, module in own_modules().items():
            if name in reached and setting.library in mentions_in(str(module.__file__)).modules:
                state.late.append(LoadStep(module_changes.import_if_there, (name,)))
        state.late.append(step)


def _steps_for(change: Change) -> list[LoadStep]:
    """The steps that make a change in a job. A credential is taken from its variable there."""
    value = change.value
    names = list(change.names)
    if isinstance(value, type) and change.in_place:  # A class travels by name, without its values.
        steps = []
        for name, attribute in vars(value).items():
            if not name.startswith("_") and _is_data(attribute):
                steps += _steps_for(Change(change.module, (*names, name), in_place=False))
        return steps
    if isinstance(value, str):
        for variable, text in os.environ.items():
            if text == value and is_credential(variable, value):
                return [
                    LoadStep(module_changes.change_to_variable, (change.module, names, variable))
                ]
    if problem := _unpicklable(value):
        raise SpecError(
            f"The job cannot be sent: this script has changed `{change}`, and its value cannot "
            f"be pickled ({problem}). Change it inside the function instead."
        )
    return [
        LoadStep(module_changes.change_attribute, (change.module, names, value, change.in_place))
    ]


def _is_data(value: object) -> bool:
    """Whether a class's attribute is a plain value, and no method or property."""
    return not callable(value) and not hasattr(type(value), "__get__")


def _unpicklable(value: object) -> Exception | None:
    """The error that pickling a value raises, if any."""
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
