"""The items of a `map`: what they were, and how an error names the one that it is of."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from farside.client.console import printable
from farside.client.handle import Handle
from farside.client.payload import Arguments
from farside.client.results import Outcome, RemoteTraceback
from farside.model.errors import Error
from farside.state.groups import label_of
from farside.state.job_folder import ARGUMENTS

_WIDEST_CALL = 200  # Characters.


class Member(NamedTuple):
    """A job at its place in a group. With the cache, one job may have several places."""

    handle: Handle
    indexes: range  # Those of the items that it has.

    @property
    def label(self) -> str:
        """Its item's index, or the first and last of a chunk, as in `4-7`."""
        return label_of(self.indexes)


class GivenItems(NamedTuple):
    """The items of a `map`, as the process that submitted it still has them."""

    calls: list[Arguments]
    params_of: Callable[[Arguments], dict[str, Any]]  # Describes a call, as a record would.


def item_of(call: Arguments) -> Any:
    """A call's item: its one argument, a tuple of several, or the parameters of a grid's point."""
    args, kwargs = call
    if kwargs:
        return dict(kwargs)
    return args[0] if len(args) == 1 else tuple(args)


def stored_items(handle: Handle, own_words: int) -> list[Any]:
    """A job's items, read back from its folder.

    The item of a command is its last `own_words` words, or with none its parameters.
    """
    record = handle.record
    if record.command:
        if own_words:
            return [item_of((record.command[-own_words:], {}))]
        return [copy.deepcopy(dict(record.params))]
    from farside.node.function import unpickling

    try:
        with open(handle.home.job(handle.id) / ARGUMENTS, "rb") as file:
            return [item_of(call) for call in unpickling.load(file)]
    except Exception as problem:
        raise Error(
            f"The items of job {handle.id} cannot be loaded here: {type(problem).__name__}: "
            f"{problem}. Its `params` describe them, and `as_completed()` gives the results alone."
        ) from problem


def recorded_params(member: Member, index: int) -> dict[str, Any]:
    """One item's parameters, as far as its job's record tells.

    That of a chunk has a list for each argument that varies.
    """
    calls = len(member.indexes)
    offset = index - member.indexes.start
    params = {}
    for name, value in member.handle.record.params.items():
        varies = calls > 1 and isinstance(value, list) and len(value) == calls
        params[name] = value[offset] if varies else value
    return params


def item_text(member: Member, params: Mapping[str, Any], favoured: Collection[str] = ()) -> str:
    """An item's call, such as `train(lr=0.1)`. If it is long, the `favoured` parameters stay."""
    from farside.client.run_facts import call_text

    record = replace(member.handle.record, params=params)
    return printable(call_text(record, _WIDEST_CALL, favoured))


def naming_item(error: BaseException, which: str, call: str, member: Member) -> Outcome:
    """The outcome of a failed call, whose error says `which` item it is of, and what that was.

    An exception that the call raised keeps its type and its text, and gets a note.
    """
    cause = error.__cause__
    if isinstance(cause, RemoteTraceback):
        note = f"{which}: {call}"
        if hasattr(error, "add_note"):
            # Its class may forbid assignment, as a frozen dataclass does.
            object.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])
        else:  # Python 3.10 shows no notes.
            cause.args = (f"{note}, {cause}",)
        return Outcome(error=error)

    sharing = f", one of items {member.label} that share a job" if len(member.indexes) > 1 else ""
    own = copy.copy(error)  # The calls of a chunk may have been given one error.
    own.args = (f"{which}{sharing}: {call}. {error}",)
    if cause:
        own.__cause__ = cause
    return Outcome(error=own)
