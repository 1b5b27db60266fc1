"""`Sweep` and `Trial`: a sweep as any process sees it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from farside.client import waiting
from farside.client.handle import Handle, statuses
from farside.client.job import Job, find_handle, job
from farside.model.errors import SpecError
from farside.model.record import Record
from farside.model.status import State, Status
from farside.state.files import read_json
from farside.state.job_folder import PATTERN
from farside.state.job_index import JobStore
from farside.tuning.driver_site import far_post
from farside.tuning.import_trial import adopt, is_adoptable
from farside.tuning.ledger import DRIVER, MAXIMIZE, MINIMIZE, Run, ranked, runs_of

_UNDER_WAY = Status(State.RUNNING, "Submitted; its driver has not yet seen it end.")
_LEFT = Status(State.CANCELLED, "The sweep ended before this trial was seen to.")


@dataclass(frozen=True)
class Trial:
    """`value` is None unless it succeeded with a finite one; `job`, if it was removed."""

    number: int
    params: dict[str, Any]
    value: float | None
    status: Status
    job: Job[Any] | None


class Sweep:
    """A sweep, by the id or name of its driver's job. That is `job`, whose log tells its story."""

    def __init__(self, id_or_name: str | Job[Any]) -> None:
        self.job: Job[Any] = id_or_name if isinstance(id_or_name, Job) else job(id_or_name)
        if not _is_driver(self.job):
            raise SpecError(f"Job {self.job.id} is not a sweep; give the id or name of a driver.")
        labels = self.job._handle.record.spec.labels
        self.id: str = self.job.id
        self.minimize: bool = MINIMIZE in labels
        self.metric: str = labels[MINIMIZE if self.minimize else MAXIMIZE]

    @property
    def trials(self) -> list[Trial]:
        """All that have been submitted so far, by number."""
        return self._trials(self._runs())

    @property
    def best(self) -> Trial | None:
        """The one with the best value so far, if any has a value."""
        return next(iter(self._trials(ranked(self._runs(), self.minimize)[:1])), None)

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the driver to end, and return its status. Raises `WaitTimeout`."""
        return self.job.wait(timeout)

    def cancel(self) -> None:
        """End the driver, and its trials even if it is not running to see to that."""
        self.job.cancel()
        handles = (self._handle(run) for run in self._runs() if not run.status)
        waiting.cancel_all([handle for handle in handles if handle])

    def _runs(self) -> list[Run]:
        return runs_of(self.job.metrics())

    def _handle(self, run: Run) -> Handle | None:
        driver = self.job._handle
        home, folder, url = driver.home, driver.home.job(self.id), driver.record.url
        if far_post(url) and is_adoptable(run, folder):
            adopt(
                home, run, replace(Record.from_json(read_json(folder / PATTERN)), url=url), folder
            )
        return find_handle(home, run.job) if JobStore(home).exists(run.job) else None

    def _trials(self, runs: list[Run]) -> list[Trial]:
        handles = {run.trial: handle for run in runs if (handle := self._handle(run))}
        live = [run.trial for run in runs if not run.status and run.trial in handles]
        seen = dict(zip(live, statuses([handles[number] for number in live])))
        unseen = _LEFT if self.job._handle.final else _UNDER_WAY
        return [
            Trial(
                run.trial,
                run.arguments,
                run.value,
                run.ending or seen.get(run.trial, unseen),
                Job(handles[run.trial]) if run.trial in handles else None,
            )
            for run in runs
        ]

    def __reduce__(self) -> tuple[object, ...]:
        return Sweep, (self.id,)

    def __repr__(self) -> str:
        return f"<farside.Sweep {self.id} {self.job.name!r}>"


def from_the_best(trials: Iterable[Trial], minimize: bool) -> list[Trial]:
    """Those with no value come last."""
    sign = 1 if minimize else -1
    return sorted(trials, key=lambda trial: (trial.value is None, (trial.value or 0) * sign))


def _is_driver(job: Job[Any]) -> bool:
    labels = job._handle.record.spec.labels
    return DRIVER.items() <= labels.items() and (MINIMIZE in labels or MAXIMIZE in labels)


def sweep_of(job: Job[Any]) -> Sweep | None:
    """The sweep that a job drives, if any. It asks no target."""
    return Sweep(job) if _is_driver(job) else None
