"""Waits for jobs to change, at a cost that follows the changes and not the number of jobs."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from farside.backends.api import Backend, Watch
from farside.client.handle import Handle, statuses
from farside.client.targets import needing_room
from farside.model.errors import Unreachable, WaitTimeout
from farside.model.resources import parse_named
from farside.model.status import Status
from farside.model.units import format_duration, parse_duration
from farside.state.files import Damaged

TICK = 0.03  # Seconds between reads of the output of a job that is followed.


class Tracker:
    """Jobs that have not ended. Other threads may `add` while one polls."""

    def __init__(self, handles: Iterable[Handle] = ()) -> None:
        self._pending = {handle.id: handle for handle in handles}
        self._due = set(self._pending)
        self._lock = threading.Lock()
        self._watches: dict[Backend[Any], Watch] = {}
        self._backends = {handle.backend for handle in self._pending.values()}
        self._retry_at: dict[Backend[Any], float] = {}
        self._checked = time.monotonic()

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, handle: Handle) -> None:
        with self._lock:
            self._pending[handle.id] = handle
            self._due.add(handle.id)
            self._backends = {*self._backends, handle.backend}

    def doubt(self) -> None:
        """Have the next poll look at every job."""
        with self._lock:
            self._due.update(self._pending)

    def poll(self, timeout: float) -> list[tuple[Handle, Status]]:
        """The jobs that may have changed, waiting this long at most for there to be one."""
        # Not every change is announced: a job's place in the queue, or one on another host.
        period = max(0.5, len(self._pending) / 200)
        waits = self._pending and not self._due
        changed = self._changes(min(timeout, period)) if waits else ()
        with self._lock:
            if changed is None or time.monotonic() > self._checked + period:
                changed, self._checked = self._pending, time.monotonic()
            due = [self._pending[id] for id in {*changed, *self._due} if id in self._pending]
            self._due.clear()
        found: list[tuple[Handle, Status]] = []
        for backend in self._reachable({handle.backend for handle in due}):
            with self._tolerating(backend):
                theirs = [handle for handle in due if handle.backend is backend]
                found += zip(theirs, statuses(theirs, waiting=True))
                self._retry_at[backend] = 0
        with self._lock:
            for handle, status in found:
                if status.state.final:
                    del self._pending[handle.id]
        return found

    def _changes(self, timeout: float) -> Iterable[str] | None:
        changed: set[str] | None = set()
        if not (backends := self._reachable(self._backends)):
            time.sleep(timeout)
        for backend in backends:
            with self._tolerating(backend):
                watch = self._watches.setdefault(
                    backend, self._watches.get(backend) or backend.watch()
                )
                news = watch.changes(timeout if len(backends) == 1 else min(timeout, 0.05))
                changed = None if news is None or changed is None else {*changed, *news}
        return changed

    def _reachable(self, backends: Iterable[Backend[Any]]) -> list[Backend[Any]]:
        return [each for each in backends if self._retry_at.get(each, 0) <= time.monotonic()]

    @contextlib.contextmanager
    def _tolerating(self, backend: Backend[Any]) -> Iterator[None]:
        """A connection that is lost during a wait is waited for too, and holds up no other."""
        try:
            yield
        except Unreachable as problem:
            if backend not in self._retry_at:  # It has never answered.
                raise
            if not self._retry_at[backend]:
                from farside.client.console import say

                say(f"{problem} Its jobs go on; trying again.")
            self._retry_at[backend] = time.monotonic() + (1 if len(self._backends) == 1 else 15)

    def close(self) -> None:
        for watch in self._watches.values():
            watch.close()


def updates(
    handles: Iterable[Handle], timeout: float | str | None = None, tick: float = math.inf
) -> Iterator[list[tuple[Handle, Status]]]:
    """News of the jobs until all have ended, at least once a `tick` even if there is none."""
    seconds = math.inf if timeout is None else timeout
    if not isinstance(seconds, (int, float)):
        seconds = float(parse_named("timeout", partial(parse_duration, zero=True), timeout))
    deadline = time.monotonic() + seconds
    with contextlib.closing(Tracker(handles)) as tracker:
        while len(tracker):
            yield tracker.poll(max(0, min(tick, deadline - time.monotonic())))
            if len(tracker) and time.monotonic() >= deadline:
                tracker.doubt()  # The consumer may have been the slow one.
                yield tracker.poll(0)
                if not len(tracker):
                    return
                which = "The job has" if len(tracker) == 1 else f"{len(tracker)} jobs have"
                waited = format_duration(max(0, seconds))
                raise WaitTimeout(f"{which} not ended after {waited}, and will go on.")


def follow(
    handle: Handle, timeout: float | None = None, tick: float = math.inf
) -> Iterator[Status]:
    """The job's latest status, at least once a `tick`. The last is final."""
    status = None
    for news in updates([handle], timeout, tick):
        status = news[0][1] if news else status
        assert status is not None
        yield status


def wait(handle: Handle, timeout: float | None = None) -> Status:
    for _ in follow(handle, timeout):
        pass
    return handle.status()


def stop_all(handles: Sequence[Handle]) -> None:
    """A target that cannot be reached is an error, but only once the others have been told."""
    problems = []
    for backend in {handle.backend for handle in handles}:
        jobs = [handle.id for handle in handles if handle.backend is backend and not handle.final]
        try:
            # The next look tells of a damaged job, and ends the others.
            with needing_room(handles[0].home), contextlib.suppress(Damaged):
                backend.stop(jobs)
        except Unreachable as problem:
            problems.append(
                f"{problem} Not cancelled: {' '.join(jobs[:5])}; try `farside cancel` later."
            )
    if problems:
        raise Unreachable(" ".join(problems))


def cancel_all(handles: Sequence[Handle]) -> list[Status]:
    """Stop the jobs, wait for them to be gone, and return how each ended."""
    stop_all(handles)
    for _ in updates(handles):
        pass
    return statuses(handles)
