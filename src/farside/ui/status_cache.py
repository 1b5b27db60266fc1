"""How jobs stand, for a view that is redrawn often and must not wait for a slow target."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from farside.backends.api import Backend
from farside.client.handle import Handle, statuses
from farside.client.job import stored
from farside.model.errors import Error, TargetError
from farside.model.record import Record
from farside.model.status import State, Status
from farside.state.home import Home
from farside.state.job_folder import FETCHED
from farside.state.job_index import DAMAGED, JobStore

_PATIENCE = 0.5  # Seconds. A later answer is kept for the next look.
_BATCH = 64
_REMEMBERED = 20_000


class Row(NamedTuple):
    """A job with a damaged record has no handle, and one not yet heard of has no status."""

    id: str
    handle: Handle | None
    status: Status | None = None
    problem: str | None = None  # Why the status is missing, or may be out of date.


class Survey:
    """Any thread may use it. Each target is asked from a thread of its own, one at a time."""

    def __init__(self, home: Home) -> None:
        self._home, self._store = home, JobStore(home)
        self.handle = lru_cache(_REMEMBERED)(lambda id: Handle(home, self._store.record(id)))
        self._heard: dict[str, Row] = {}  # Of jobs that are not known to have ended.
        self._turns: dict[Backend, threading.Lock] = {}
        self._slow: set[Backend] = set()

    def rows(
        self, states: Collection[State], wanted: Callable[[Record], bool] | None
    ) -> Iterator[Row]:
        """Newest first, found as they are asked for. With no `states`, those in any.

        A job whose state is unknown may be in any, so it is never left out for that.
        """
        ids = self._store.newest()
        if states and not any(state.final for state in states):
            live = sorted(stored(self._home, live=True), key=lambda each: -each.record.submitted)
            ids = (handle.id for handle in live)
        found = (
            row
            for row in map(self._row, ids)
            if not wanted or (row.handle and wanted(row.handle.record))
        )
        while batch := list(itertools.islice(found, _BATCH)):
            for row in self._look(batch):
                if not states or not row.status or row.status.state in states:
                    yield row

    def row(self, id: str) -> Row:
        return self._look([self._row(id)])[0]

    def _row(self, id: str) -> Row:
        try:
            return Row(id, self.handle(id))
        except Error as problem:
            return Row(id, None, problem=str(problem))

    def _known(self, row: Row) -> Row:
        if row.handle and row.handle.final:
            self._heard.pop(row.id, None)
            return row._replace(status=row.handle.final)
        return self._heard.get(row.id, row)

    def _look(self, rows: Sequence[Row]) -> list[Row]:
        batches: dict[Backend, list[Handle]] = {}
        for handle in (row.handle for row in rows if row.handle and not row.handle.final):
            if os.path.exists(self._home.job(handle.id) / FETCHED):  # It needs no target.
                self._ask([handle])
            else:
                batches.setdefault(handle.backend, []).append(handle)
        threads = {
            backend: threading.Thread(target=self._ask_in_turn, args=(backend, batch), daemon=True)
            for backend, batch in batches.items()
        }
        awaited, deadline = threads.keys() - self._slow, time.monotonic() + _PATIENCE
        for thread in threads.values():
            thread.start()
        for backend in awaited:
            threads[backend].join(max(0, deadline - time.monotonic()))
            if threads[backend].is_alive():
                self._slow.add(backend)
        return [self._known(row) for row in rows]

    def _ask_in_turn(self, backend: Backend, batch: list[Handle]) -> None:
        turn = self._turns.setdefault(backend, threading.Lock())
        if not turn.acquire(timeout=10 * _PATIENCE):
            self._doubt(batch, f"{batch[0].record.target} is slow to answer.")
            return
        try:
            began = time.monotonic()
            self._ask(batch)
            if time.monotonic() - began < _PATIENCE:
                self._slow.discard(backend)
        finally:
            turn.release()

    def _ask(self, batch: list[Handle]) -> None:
        try:
            for handle, status in zip(batch, statuses(batch)):
                self._heard[handle.id] = Row(handle.id, handle, status)
        except TargetError as problem:
            self._doubt(batch, str(problem))
        except (Error, *DAMAGED) as problem:
            if len(batch) == 1:
                self._doubt(batch, f"Job {batch[0].id} cannot be read ({problem!r}).")
            else:
                for handle in batch:
                    self._ask([handle])

    def _doubt(self, batch: list[Handle], problem: str) -> None:
        for handle in batch:
            last = self._heard.get(handle.id, Row(handle.id, handle))
            self._heard[handle.id] = last._replace(problem=problem)
