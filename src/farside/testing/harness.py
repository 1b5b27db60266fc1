"""What the conformance suite needs to know of a target."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import farside
from farside.model.backoff import backoff

T = TypeVar("T")

_POLL_INTERVAL = 0.01


def wait_for(condition: Callable[[], T], seconds: float = 60) -> T:
    """Wait for the first true value of `condition()`, and fail if none comes in time."""
    for _ in backoff(first=_POLL_INTERVAL, longest=_POLL_INTERVAL, deadline=seconds):
        if value := condition():
            return value
    raise AssertionError(f"{condition} did not come true")


@dataclass(frozen=True, kw_only=True)
class Harness:
    """A target under test: how to send jobs to it, what it has, and how to disturb it."""

    options: Mapping[str, Any]  # For every job: `on`, at the least.
    cpus: float  # All that the target can run at once; two or more.
    cut_off: Callable[[], object]  # Kills whatever stands between a client and its jobs.
    running: Callable[[], Collection[object]]  # All that farside and its jobs have running there.
    gpus: int = 0  # How many it has, real or pretended.
    exceptions: Mapping[int, str] = field(default_factory=dict)  # Promises not kept, and why.
    # Signals the runner of a job that cannot signal its own parent, as in a container.
    signal_runner: Callable[[farside.Job[Any], int], object] | None = None

    def task(self, function: Callable[..., T], **options: Any) -> farside.Task[..., T]:
        """Like `farside.task`, on this target."""
        return farside.task(function, **{**self.options, **options})

    def command(self, words: list[str], **options: Any) -> farside.Task[..., int]:
        """Like `farside.command`, on this target."""
        return farside.command(words, **{**self.options, **options})

    def fill(self) -> farside.Job[int]:
        """Occupy the target, so that later jobs wait until the returned one is cancelled."""
        job = self.command(["sh", "-c", "echo up; exec sleep 600"], cpus=self.cpus).submit()
        assert next(job.logs(follow=True), None) == "up", job.status().message
        return job
