"""Keeps with a function's value the files that the paths in it lead to, as they are at its return.

They go in the job's `returned/`, which reaches a store and a client as its other folders do.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from farside.model.attachments import VALUE_INPUTS
from farside.model.record import Record
from farside.model.units import MIB, format_size
from farside.node.workdir.baseline import Baseline
from farside.state.build_once import key_of
from farside.state.disk_full import retry_while_full
from farside.state.files import clone, link_or_copy, remove_tree, within
from farside.state.job_folder import CHECKPOINT, OUTPUTS, RETURNED, WORK
from farside.state.pickle_file import ReturnedPath

# For the files that the job only found there. A path may well name a whole data set.
_BUDGET = 64 * MIB
_LEAST_COST = 2**16  # What the smallest file counts for.
_WORTH_WAITING = 64 * MIB  # A larger copy may itself be what fills the disk.
_CLOCK_TICK = 0.02  # Seconds by which a file's time may lag.


class _Place(NamedTuple):
    """Where a returned path lies."""

    name: str  # Below `returned/`.
    path: str  # Within the job's folder if it is there, so that its files can be linked.
    is_received: bool = False  # Whether it came with the value of another job.


class _Entry(NamedTuple):
    """A file or an empty folder."""

    suffix: str  # After the returned path.
    source: str
    size: int | None  # None for a folder.
    is_written: bool
    may_link: bool  # Whether nothing will write to it again.


class _NotKept(Exception):
    """A path's files stay where they are. The argument, if any, is the reason to give."""


class Keeper:
    """Keeps the files of one value. `own_files` is the folder that has the job's `work/`."""

    def __init__(self, record: Record, own_files: str, began: float) -> None:
        self._record = record
        self._own_files = own_files
        self._work = os.path.realpath(f"{own_files}/{WORK}")
        self._baseline = Baseline.read(self._work)
        self._began = began - _CLOCK_TICK
        self._budget = _BUDGET

    def keep(self, paths: Mapping[str, str]) -> dict[str, ReturnedPath]:
        """Keep the files of those paths that lead into the job's own folders.

        Both mappings go by a path's text in the pickle.
        """
        remove_tree(f"{self._own_files}/{RETURNED}")  # An earlier attempt's.
        kept = {}
        for text, path in paths.items():
            place = self._place_of(path)
            if not place:
                continue
            try:
                kept[text] = self._keep_one(place)
            except (_NotKept, OSError) as problem:
                if problem.args:
                    _say(f"{text} is returned as a plain path, without its files: {problem}.")
        return kept

    def _place_of(self, path: str) -> _Place | None:
        """None for a path that leads nowhere, out of the job's folders, or to all of them."""
        if not os.path.exists(path):
            return None
        full = os.path.abspath(path)
        for top in (self._own_files, os.path.realpath(self._own_files)):
            for area in (OUTPUTS, CHECKPOINT):
                if within(full, f"{top}/{area}"):
                    return _Place(name=full[len(top) + 1 :], path=full)
            if within(full, f"{top}/{WORK}"):
                return self._in_project(full.removeprefix(f"{top}/{WORK}"), full)
        if not self._record.code.copied:
            return self._in_project(full, full)
        # A container has its copy of the project at the submitter's path.
        in_copy = self._work + full
        is_in_copy = os.path.exists(in_copy) and os.path.samefile(in_copy, full)
        return self._in_project(full, in_copy) if is_in_copy else None

    def _in_project(self, submitters_path: str, path: str) -> _Place | None:
        root = self._record.code.root
        if not within(submitters_path, root) or within(self._record.cwd, submitters_path):
            return None
        parts = os.path.relpath(submitters_path, self._record.cwd).split("/", 4)
        if parts[0] != VALUE_INPUTS or len(parts) < 4:
            return _Place(name=f"{WORK}/{os.path.relpath(submitters_path, root)}", path=path)
        # Its name grows no longer from step to step, and differs from any other step's.
        _, job, _, area, *rest = parts
        return _Place(name="/".join([key_of(job, area)[:8], *rest]), path=path, is_received=True)

    def _keep_one(self, place: _Place) -> ReturnedPath:
        entries = self._within_budget(place)
        to_copy = sum(entry.size or 0 for entry in entries if not entry.may_link)
        is_large = to_copy > _WORTH_WAITING
        if is_large and to_copy > shutil.disk_usage(self._own_files).free // 2:
            raise _NotKept(f"a copy of {format_size(to_copy)} would fill the disk")
        top = f"{self._own_files}/{RETURNED}/{place.name}"
        for entry in entries:
            copy = partial(_copy, entry, top + entry.suffix)
            retry_while_full(copy, patience=0 if is_large else None)
        return ReturnedPath(
            name=place.name,
            size=sum(entry.size or 0 for entry in entries),
            is_folder=os.path.isdir(place.path),
            is_written=any(entry.is_written for entry in entries),
        )

    def _within_budget(self, place: _Place) -> list[_Entry]:
        """All that a path leads to, unless too much of that is not the job's own."""
        entries = []
        cost = 0
        for suffix, source, found in _walk(place.path):
            entry = self._entry(place, suffix, source, found)
            entries.append(entry)
            if not entry.is_written:
                cost += max(found.st_size, _LEAST_COST)
            if cost > self._budget:
                if not suffix or not self._has_changed(place, entries):
                    raise _NotKept
                raise _NotKept(
                    f"the job did not write over {format_size(_BUDGET)}, or a thousand files, of "
                    "what is in it. Return a folder of the job's own"
                )
        self._budget -= cost
        return entries

    def _has_changed(self, place: _Place, entries: list[_Entry]) -> bool:
        """Whether the job seems to have written in a folder, of which these entries were seen."""
        is_touched = os.stat(place.path).st_mtime >= self._began
        return is_touched or any(entry.is_written for entry in entries)

    def _entry(self, place: _Place, suffix: str, source: str, found: os.stat_result) -> _Entry:
        if within(source, self._work):
            in_work = source[len(self._work) :]
            is_written = not self._baseline.is_untouched(self._work, in_work, found)
            # A local job's files become the user's. A new link would count as a change to another.
            may_link = is_written and self._record.code.copied
        elif within(source, os.path.realpath(self._own_files)):
            is_written = may_link = True
        else:
            is_written = found.st_ctime >= self._began
            may_link = False
        is_shared = place.is_received and found.st_nlink > 1  # With a cache, and read-only.
        return _Entry(
            suffix=suffix,
            source=source,
            size=None if stat.S_ISDIR(found.st_mode) else found.st_size,
            is_written=is_written or place.is_received,
            may_link=may_link or is_shared,
        )


def _walk(
    path: str, suffix: str = "", above: tuple[str, ...] = ()
) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yield each file and empty folder at a path: what follows that, its real path, its status.

    Links are followed, but for those that lead nowhere or in a circle.
    """
    real = os.path.realpath(path)
    if real in above or not os.path.exists(real):
        return
    found = os.stat(real)
    names = os.listdir(real) if stat.S_ISDIR(found.st_mode) else []
    names = [name for name in names if name != "__pycache__"]  # No list of a job's files has it.
    for name in names:
        yield from _walk(f"{real}/{name}", f"{suffix}/{name}", (*above, real))
    if not names and (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode)):
        yield suffix, real, found


def _copy(entry: _Entry, destination: str) -> None:
    if entry.size is None:
        os.makedirs(destination, exist_ok=True)
    elif not os.path.exists(destination):  # Else another returned path leads to it too.
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        copy = link_or_copy if entry.may_link else clone
        try:
            copy(entry.source, destination)
        except OSError:
            remove_tree(destination)
            raise


def _say(sentence: str) -> None:
    print(f"farside: {sentence}", file=sys.stderr)
