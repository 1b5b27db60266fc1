"""Surveys the garbage in a state folder, and deletes what the user has agreed to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from farside.node.garbage.in_use import InUse
from farside.node.garbage.layout import BLOBS, INDEX, TRASH, TREE_CACHE, names_in
from farside.node.garbage.sizes import bytes_freed
from farside.node.garbage.unused import Unused
from farside.state import gc_lock
from farside.state.files import remove_tree, write_whole
from farside.state.home import Home
from farside.state.job_index import JobStore


class Survey(NamedTuple):
    """What could be deleted from one place, with notes on what has to stay."""

    names: dict[str, list[str]]  # Paths from the home, by kind.
    sizes: dict[str, int]  # By kind.
    notes: list[str]


def _scan(
    home: Home, runtime_bundle: str, without: Collection[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """The paths that may be deleted by kind, and a note for each kind that stays as a whole."""
    in_use = InUse(home, without)
    unused = Unused(home, in_use).by_kind(runtime_bundle)
    deletable = {
        kind: names for kind, names in unused.items() if names and kind not in in_use.whole_kinds
    }
    notes = [
        f"all {kind} stay, since {why}" for kind, why in in_use.whole_kinds.items() if unused[kind]
    ]
    return deletable, notes


def survey(home: Home, runtime_bundle: str, without: Collection[str] = ()) -> Survey:
    """What could be deleted once the jobs in `without` have been.

    `runtime_bundle` is the caller's, and stays.
    """
    names, notes = _scan(home, runtime_bundle, set(without))
    return Survey(names=names, sizes=bytes_freed(home, names), notes=notes)


def collect(home: Home, runtime_bundle: str, agreed: Collection[str]) -> list[str]:
    """Delete those of a survey's names that are still unused, and return them.

    Submits wait only while they are moved aside, and a kill leaves nothing half there.
    """
    lock = gc_lock.gc_lock_of(home)
    agreed = set(agreed)
    trash = f"{home.path}/{TRASH}{os.urandom(6).hex()}"
    with lock.collecting() as check_lock:
        unused, _ = _scan(home, runtime_bundle, without=())
        to_delete = [name for names in unused.values() for name in names if name in agreed]
        _invalidate_caches(home, to_delete)
        for number, name in enumerate(to_delete):
            check_lock()
            if name == INDEX:
                _prune_index(home)
            else:
                _move_to_trash(home, name, trash, number)
    with contextlib.suppress(FileNotFoundError):  # Another collection has taken it over.
        remove_tree(trash)
    for mark in lock.marks():
        if not mark.live:
            lock.drop(mark.name)
    return to_delete


def _invalidate_caches(home: Home, to_delete: Sequence[str]) -> None:
    """Drop whatever remembers that these paths are here, before any of them goes.

    On a full disk that also makes a little room.
    """
    if any(name.startswith(f"{BLOBS}/") for name in to_delete):
        for name in names_in(home, BLOBS):
            if name.startswith(TREE_CACHE):
                remove_tree(f"{home.blobs}/{name}")
    if to_delete:
        home.note_collection()


def _prune_index(home: Home) -> None:
    with contextlib.suppress(OSError):
        write_whole(f"{home.path}/{INDEX}", JobStore(home).pruned_index())


def _move_to_trash(home: Home, name: str, trash: str, number: int) -> None:
    """Move a path into the trash under a number, or delete it in place where that fails."""
    try:
        home.make(trash)
        os.rename(f"{home.path}/{name}", f"{trash}/{number}")
    except OSError:  # The disk is full, or that folder is on another.
        remove_tree(f"{home.path}/{name}")
