"""`Sweep` and `Trial`: a sweep as any process sees it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from farside.client import waiting
from farside.client.handle import Handle, statuses
from farside.client.job import Job, job
from farside.client.metrics import reports_of
from farside.model.errors import Error, SpecError
from farside.model.record import Record
from farside.model.status import State, Status
from farside.state.discovered import is_discovered
from farside.state.files import read_json
from farside.state.job_folder import TRIAL_TEMPLATE
from farside.state.job_index import JobStore
from farside.tuning.driver_site import remote_site_class
from farside.tuning.import_trial import adopt, is_adoptable
from farside.tuning.ledger import DRIVER_LABELS, MAXIMIZE, MINIMIZE, Run, best_run, runs_of

# The status of a trial that has neither an ending in the ledger nor a job here.
_UNDER_WAY = Status(State.RUNNING, "Submitted; its driver has not yet seen it end.")
_ABANDONED = Status(State.CANCELLED, "The sweep ended before this trial was seen to.")


@dataclass(frozen=True)
class Trial:
    """One choice of a sweep's parameters, and how it has fared.

    `value` is None unless the trial succeeded with a finite one. `job` is None if it was removed,
    or if its record is damaged.

    >>> sweep = farside.sweep(lambda x: x * x, {"x": [3]}, minimize="loss")
    >>> sweep.wait().state
    'succeeded'
    >>> [(trial.number, trial.params, trial.value) for trial in sweep.trials]
    [(0, {'x': 3}, 9.0)]
    """

    number: int
    params: dict[str, Any]
    value: float | None
    status: Status
    job: Job[Any] | None


class Sweep:
    """A sweep, by the id or name of its driver's job.

    `job` is the driver, whose log has a line for each trial, and `id` is that job's. `metric` is
    the metric's name, and `minimize` says whether less is better. Raises `SpecError` for a job that
    drives no sweep.

    >>> started = farside.sweep(lambda x: x * x, {"x": [-1, 2]}, minimize="loss", name="squares")
    >>> sweep = farside.Sweep("squares")  # From any process.
    >>> sweep.wait().state
    'succeeded'
    >>> sweep.best.params
    {'x': -1}
    """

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
        """All the trials that have been submitted so far, by number."""
        return self._as_trials(self._read_ledger())

    @property
    def jobs(self) -> list[Job[Any]]:
        """The jobs of the trials so far, by number, less any that have been removed."""
        return [Job(handle) for handle in self._find_jobs(self._read_ledger()).values()]

    @property
    def best(self) -> Trial | None:
        """The trial with the best value so far, if any has a value."""
        run = best_run(self._read_ledger(), self.minimize)
        if run is None:
            return None
        (trial,) = self._as_trials([run])
        return trial

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the driver to end, and return its status. Raises `WaitTimeout`."""
        return self.job.wait(timeout)

    def cancel(self) -> None:
        """End the driver, and its trials even if it is not running to see to that."""
        self.job.cancel()
        unended = [run for run in self._read_ledger() if not run.status and not run.is_hit]
        waiting.cancel_all(list(self._find_jobs(unended).values()))

    def _read_ledger(self) -> list[Run]:
        return runs_of(report.values for report in reports_of(self.job._handle))

    def _find_job(self, run: Run) -> Handle | None:
        """A trial's job, if it has one here. That of a driver on a target is adopted first."""
        driver = self.job._handle
        home = driver.home
        driver_folder = home.job(self.id)
        url = driver.record.url
        has_template = not is_discovered(driver_folder)  # Else its trials are discovered too.
        is_known = run.is_hit and JobStore(home).exists(run.job)
        is_elsewhere = remote_site_class(url) and not is_known
        if has_template and is_elsewhere and is_adoptable(run, driver_folder):
            template = Record.from_json(read_json(driver_folder / TRIAL_TEMPLATE))
            adopt(home, run, replace(template, url=url), driver_folder)
        try:
            return Handle(home, JobStore(home).record(run.job))
        except Error:  # It has been removed, or is damaged. That hides no other trial.
            return None

    def _find_jobs(self, runs: list[Run]) -> dict[int, Handle]:
        """The jobs of those trials that have one here, by the trial's number."""
        handles = {}
        for run in runs:
            if handle := self._find_job(run):
                handles[run.trial] = handle
        return handles

    def _as_trials(self, runs: list[Run]) -> list[Trial]:
        """Add each run's job and status. A target is asked only if the ledger has no ending."""
        handles = self._find_jobs(runs)
        live = [run.trial for run in runs if not run.status and run.trial in handles]
        live_statuses = dict(zip(live, statuses([handles[number] for number in live])))
        without_job = _ABANDONED if self.job._handle.final else _UNDER_WAY
        trials = []
        for run in runs:
            handle = handles.get(run.trial)
            trial = Trial(
                number=run.trial,
                params=run.arguments,
                value=run.value,
                status=run.ending or live_statuses.get(run.trial, without_job),
                job=Job(handle) if handle else None,
            )
            trials.append(trial)
        return trials

    def __reduce__(self) -> tuple[object, ...]:
        return Sweep, (self.id,)

    def __repr__(self) -> str:
        return f"<farside.Sweep {self.id} {self.job.name!r}>"


def best_first(trials: Iterable[Trial], minimize: bool) -> list[Trial]:
    """The trials, sorted from the best on. Those with no value come last."""
    sign = 1 if minimize else -1
    return sorted(trials, key=lambda trial: (trial.value is None, sign * (trial.value or 0)))


def _is_driver(job: Job[Any]) -> bool:
    labels = job._handle.record.spec.labels
    is_labelled_driver = DRIVER_LABELS.items() <= labels.items()
    has_metric = MINIMIZE in labels or MAXIMIZE in labels
    return is_labelled_driver and has_metric


def sweep_of(job: Job[Any]) -> Sweep | None:
    """The sweep that a job drives, if any. It asks no target."""
    return Sweep(job) if _is_driver(job) else None
