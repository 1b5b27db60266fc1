"""`after` and `parallel`, for targets on which the submitter's side lets each job go."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import cached_property, lru_cache

from farside.backends.api import Waiting
from farside.model import endings
from farside.model.record import Record
from farside.model.status import State, Status
from farside.state.files import Damaged
from farside.state.home import Home

NOTE = "A job with `after` or `parallel` is let go by this computer, and waits while that sleeps."


@lru_cache(maxsize=2**14)
def _place(home: Home, job: str) -> tuple[str | None, float]:
    record = home.job(job).record()
    return record.group, record.submitted


class DependencyGate:
    """For one look. `look_at` brings a job's folder up to date."""

    def __init__(self, home: Home, look_at: Callable[[str], object]) -> None:
        self._home, self._look_at = home, look_at
        self._seen: set[str] = set()
        self._damaged: dict[str, Status] = {}

    @cached_property
    def _groups(self) -> dict[str | None, list[str]]:
        places = {}
        for job in self._home.jobs_away():
            with contextlib.suppress(OSError, ValueError):  # It is being removed.
                places[job] = _place(self._home, job)
        groups: dict[str | None, list[str]] = {}
        for job in sorted(places, key=lambda job: places[job][1]):
            groups.setdefault(places[job][0], []).append(job)
        return groups

    def _ending(self, job: str) -> Status | None:
        """That of a job which another waits for. Damage to its files is no fault of the other."""
        if job not in self._seen and self._home.is_away(job):
            self._seen.add(job)
            try:
                self._look_at(job)
            except Damaged as problem:
                self._damaged[job] = endings.lost(str(problem))
        return self._home.job(job).progress().ended or self._damaged.get(job)

    def check(self, job: Record) -> Waiting | Status | None:
        """None if it may go."""
        found = self._check(job)
        return found and overdue(job, 1, found)

    def _check(self, job: Record) -> Waiting | Status | None:
        for other in job.spec.after:
            if not (ended := self._ending(other)) and self._home.is_away(other):
                return Waiting(f"Waiting for {other} to succeed.")
            if not ended or ended.state != State.SUCCEEDED:
                return endings.after_failure(other, ended)
        if job.parallel:
            line = self._groups.get(job.group, [])
            while job.id not in (first := line[: job.parallel]) and job.id in line:
                if not (done := [each for each in first if not self._home.is_away(each)]):
                    return Waiting(
                        f"Waiting for its turn: its group runs {job.parallel} at a time."
                    )
                line[: job.parallel] = [each for each in first if each not in done]
        return None


def overdue(job: Record, attempt: int, found: Waiting | Status) -> Waiting | Status:
    """The ending of a job that has waited past its `queue_timeout`."""
    patience = job.spec.queue_timeout
    late = patience and attempt == 1 and time.time() > job.submitted + patience
    return (
        endings.gave_up(patience or 0, found.why) if late and isinstance(found, Waiting) else found
    )
