"""What the conformance suite needs to know of a target."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import farside

T = TypeVar("T")


def wait_for(condition: Callable[[], T], seconds: float = 60) -> T:
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.01)
    return value


@dataclass(frozen=True, kw_only=True)
class Harness:
    options: Mapping[str, Any]  # For every job: `on`, at the least.
    cpus: float  # All that the target can run at once; two or more.
    cut_off: Callable[[], object]  # Kills whatever stands between a client and its jobs.
    running: Callable[[], Collection[object]]  # All that farside and its jobs have running there.
    gpus: int = 0  # How many it has, real or pretended.
    exceptions: Mapping[int, str] = field(default_factory=dict)  # Promises not kept, and why.
    # Signals the runner of a job that cannot signal its own parent, as in a container.
    signal_runner: Callable[[farside.Job[Any], int], object] | None = None

    def task(self, function: Callable[..., T], **options: Any) -> farside.Task[..., T]:
        return farside.task(function, **{**self.options, **options})

    def command(self, words: list[str], **options: Any) -> farside.Task[..., int]:
        return farside.command(words, **{**self.options, **options})

    def fill(self) -> farside.Job[int]:
        """Occupy the target, so that later jobs wait until the returned one is cancelled."""
        job = self.command(["sh", "-c", "echo up; exec sleep 600"], cpus=self.cpus).submit()
        assert next(job.logs(follow=True), None) == "up", job.status().message
        return job
