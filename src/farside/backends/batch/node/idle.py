"""Allocations that are kept warm. Each has an empty file, and is taken by renaming that."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from farside.backends.batch.node.assignment import listed
from farside.node.agent.queued_job import QueuedJob
from farside.state.files import append
from farside.state.home import Home

_MARGIN = 30  # Seconds that an allocation must have left beyond a job's `timeout`.


def kind_of(job: QueuedJob) -> str:
    """A name that is equal for jobs that could have each other's allocation."""
    assert job.request is not None
    return f"{job.request['kind']}-{job.progress.resources(job.record.spec).memory}"


def _folder(home: Home) -> str:
    return f"{home.cluster}/idle"


class IdleAllocation(NamedTuple):
    """An allocation that waits for a job. Its fields make up its file's name."""

    kind: str
    batch: str
    element: int
    ends: int  # Seconds since the epoch.
    half_way: int

    def _path(self, home: Home) -> str:
        return f"{_folder(home)}/{'_'.join(map(str, self))}"

    @property
    def _taken_prefix(self) -> str:
        return f"{self.batch}_{self.element}_"

    # For the login node.

    def has_time_for(self, timeout: float | None) -> bool:
        """A job with no `timeout` is given it only while half its time is left."""
        last_start = self.ends - timeout - _MARGIN if timeout else self.half_way
        return time.time() <= last_start

    def take(self, home: Home, job: str) -> bool:
        """Give it a job. False if it has just been taken, or has left."""
        try:
            os.rename(self._path(home), f"{_folder(home)}/{self._taken_prefix}{job}")
        except FileNotFoundError:
            return False
        return True

    # For the allocation.

    def offer(self, home: Home) -> None:
        home.make(_folder(home))
        append(self._path(home), b"")

    def withdraw(self, home: Home) -> bool:
        """False if it has just been taken."""
        try:
            os.unlink(self._path(home))
        except FileNotFoundError:
            return False
        return True

    def receive(self, home: Home) -> str | None:
        """The job that it has been given, if any."""
        for name in listed(_folder(home)):
            if name.startswith(self._taken_prefix):
                os.unlink(f"{_folder(home)}/{name}")
                return name.removeprefix(self._taken_prefix)
        return None


def idle_allocations(home: Home, kind: str) -> list[IdleAllocation]:
    found = []
    for name in listed(_folder(home)):
        if name.startswith(f"{kind}_"):
            _, batch, element, ends, half_way = name.split("_")
            found.append(IdleAllocation(kind, batch, int(element), int(ends), int(half_way)))
    return found
