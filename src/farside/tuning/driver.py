"""The job that runs a sweep. It may be killed between any two lines: its ledger says what to do."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from dataclasses import replace
from typing import Any

from farside.client.console import Relay, printable
from farside.client.handle import Handle
from farside.client.placement import Placement
from farside.client.targets import Target
from farside.client.waiting import Tracker, stop_all
from farside.model.errors import DiskFull, Error, Shortage, TargetError, Unreachable, Unsatisfiable
from farside.model.spec import JobSpec
from farside.model.status import State, Status
from farside.node.function.context import context
from farside.state.disk_full import is_full
from farside.state.job_index import new_id
from farside.tuning.driver_log import summary_line, trial_line
from farside.tuning.driver_site import DriverSite
from farside.tuning.ledger import Run, best_run, runs_of
from farside.tuning.live_trial import LiveTrial
from farside.tuning.searches import Proposal, Search
from farside.tuning.trial_factory import TrialFactory
from farside.tuning.trial_template import TrialTemplate

# All of these are in seconds.
_POLL_INTERVAL = 0.1
_PAUSE_AFTER_ERROR = 1.0
_RESUBMIT_INTERVAL = 10.0  # Between submits to a target that has no answer, or no machine.
_BUDGET_INTERVAL = 1.0  # Between checks of whether an ended trial has left some of the budget.
_SHORTEST_PRUNING_INTERVAL = 0.25
_PRUNING_INTERVAL_PER_TRIAL = 0.05
_TIMEOUT_TOLERANCE = 1  # A driver that is stopped this close to its timeout has run out of time.

_PRUNED = "Pruned: it was worse than the median of the earlier trials."
_LEFT_RUNNING = Status(State.CANCELLED, "Its job goes on, since another submit started it.")


def _log(line: str) -> None:
    print(printable(line), flush=True)


class Driver:
    """Submits a search's trials, follows them, and writes each step in the ledger.

    A trial is first *pending*: it has been drawn, and may or may not have reached the ledger and
    its target. It is then *live*, until its ending is in the ledger.
    """

    def __init__(self, search: Search, template: TrialTemplate, site: DriverSite) -> None:
        from farside.tuning.study import Study

        template = template.for_driver(site.id)
        self._search = search
        self._site = site
        self._factory = TrialFactory(template, site)
        self._runs = runs_of(site.read_ledger())
        self._study = Study(search, site.id, str(context().output_dir), self._runs)
        self._tracker = Tracker()
        self._pending = [run for run in self._runs if not run.status]
        self._live: dict[int, LiveTrial] = {}  # By number. With the cache, two may share a job.
        self._finished_earlier = template.finished
        self._told_to_stop: set[Handle] = set()
        self._next_submit_at = 0.0
        self._next_pruning_at = 0.0
        self._budget_is_spent = False
        self._stop_reason: str | None = None  # Why the sweep ends early.
        self._too_many_failed = False
        self._is_failing = False  # It submits no more, and only follows its trials.

    def run(self) -> bool:
        """Run the sweep to its end. Returns False if this job was told to stop before that."""
        job = context()
        last_warning = ""
        while not job.stopping:
            try:
                if not self._step():
                    return True
            except TargetError as problem:
                if not self._may_pass(problem):
                    raise
                warning = f"{problem} Trying again."
                if warning != last_warning:
                    last_warning = warning
                    _log(warning)
                if not isinstance(problem, DiskFull):
                    self._next_submit_at = time.monotonic() + _RESUBMIT_INTERVAL
                time.sleep(_PAUSE_AFTER_ERROR)
        return False

    def _may_pass(self, problem: TargetError) -> bool:
        """Whether a target's error is worth waiting out."""
        if isinstance(problem, (Unreachable, Shortage, DiskFull)):
            return True
        return bool(self._live)  # A refusal may pass too, as a quota does when trials end.

    def _step(self) -> bool:
        """Submit a trial or else wait a moment, and return whether the sweep goes on."""
        backing_off = time.monotonic() < self._next_submit_at
        submitted = False
        if self._should_stop_early():
            if not backing_off:
                self._submit_pending()  # So that each has an ending.
            self.stop_trials()
        elif not backing_off:
            submitted = self._submit_pending() or self._submit_next()

        if not self._live:
            if submitted:  # It was finished by an earlier sweep.
                return True
            if not backing_off:
                return False  # Nothing runs, and there was nothing to submit.
            time.sleep(_POLL_INTERVAL)
            return True

        self._collect_endings(timeout=0 if submitted else _POLL_INTERVAL)
        if self._search.prune and time.monotonic() > self._next_pruning_at:
            self._prune()
        return True

    def _should_stop_early(self) -> bool:
        """Whether the goal is reached, or too many trials have failed. The first reason stays."""
        if self._stop_reason:
            return True
        if self._search.reached_goal(self._runs):
            self._stop_reason = "the goal was reached"
            return True
        if failures := self._search.excess_failures(self._runs):
            self._stop_reason = f"{failures.failed} of {failures.out_of} trials failed"
            self._too_many_failed = True
            return True
        return False

    def _record(self, run: Run, **fields: Any) -> None:
        """Set some of a trial's fields, first in the ledger and then in memory."""
        self._site.append_to_ledger({"trial": run.trial, **fields})
        vars(run).update(fields)

    def _submit_next(self) -> bool:
        """Draw and submit a trial, if `parallel`, the search and the budget allow one now."""
        if self._is_failing or len(self._live) >= self._search.parallel:
            return False
        proposal = self._search.propose(self._runs)
        if proposal is None:
            return False

        placement = self._place_within_budget(self._predecessor(proposal))
        self._budget_is_spent = placement is None
        if placement is None:
            if self._live:  # They may end without spending all that they were given.
                self._next_submit_at = time.monotonic() + _BUDGET_INTERVAL
            return False

        job_id = new_id()
        params = self._study.ask(proposal, job_id)
        run = Run(
            trial=len(self._runs),
            job=job_id,
            params=repr(params),
            key=proposal.key,
            after=proposal.after,
            budget=placement.spec.budget,
        )
        self._runs.append(run)
        if earlier := self._finished_earlier.get(run.params):
            self._record(run, **{**vars(run), **earlier, "is_hit": True})
            self._tell_of_ending(run)
        else:
            self._pending.append(run)
            self._submit(run, placement)
        return True

    def _place_within_budget(self, predecessor: Run | None) -> Placement | None:
        """Place the next trial with its part of the budget. None if that allows no trial now."""
        if not self._search.budget:
            return self._factory.place(budget=None, predecessor=predecessor)
        for budget in self._search.budgets_to_try(self._runs):
            with contextlib.suppress(Unsatisfiable):  # It is too little to start a machine.
                return self._factory.place(budget, predecessor)
        return None

    def _predecessor(self, trial: Proposal | Run) -> Run | None:
        """The trial that this one continues, if hyperband has promoted one."""
        return None if trial.after is None else self._runs[trial.after]

    def _submit_pending(self) -> bool:
        """Finish the submits that a kill or an error cut off. Returns whether there were any."""
        pending = list(self._pending)
        for run in pending:
            handle = self._factory.find(run) if run.submitted else None
            if handle:
                self._follow(run, handle)
            else:
                placement = self._factory.place(run.budget, self._predecessor(run))
                self._submit(run, placement)
        return bool(pending)

    def _submit(self, run: Run, placement: Placement) -> None:
        """Start a trial, but write it down first: a later driver then repeats the same submit."""
        self._record(run, **vars(run))
        handle = self._factory.start(run, placement)
        self._follow(run, handle)

    def _follow(self, run: Run, handle: Handle) -> None:
        """Make a pending trial live, once its target is known to have it."""
        if not run.submitted:
            found = {"job": handle.id, "is_hit": True} if handle.id != run.job else {}
            placed = self._site.submit_record_of(handle.id)
            self._record(run, submitted=time.time(), placed=placed, **found)
        self._pending.remove(run)
        followed = [trial.handle for trial in self._live.values() if trial.handle.id == handle.id]
        if not followed:
            self._tracker.add(handle)
        trial = LiveTrial(run, followed[0] if followed else handle, self._search.metric)
        self._live[run.trial] = trial

    def _collect_endings(self, timeout: float) -> None:
        """Wait up to `timeout` for trials to end, and conclude all that have."""
        self._tracker.poll(timeout)
        # The tracker tells of an ending only once, and concluding it may have to be repeated.
        for trial in list(self._live.values()):
            if trial.handle.final:
                self._conclude(trial, trial.handle.final)

    def _conclude(self, trial: LiveTrial, ending: Status) -> None:
        """Write a trial's ending and value in the ledger, the study and the log."""
        run = trial.run
        trial.read_metrics(ending)
        value = trial.value() if ending.state == State.SUCCEEDED else None
        ending = replace(ending, message=self._explain(trial, ending))
        curve = run.curve if self._search.prune else []  # Only pruning needs it later.
        self._record(run, status=ending.to_json(), value=value, curve=curve)
        del self._live[run.trial]
        self._tell_of_ending(run)
        self._site.clean_up_trial(run)

    def _tell_of_ending(self, run: Run) -> None:
        self._study.tell(run)
        line = trial_line(run, self._search.metric)
        _log(f"{line} (cached)" if run.is_hit else line)

    def _explain(self, trial: LiveTrial, ending: Status) -> str:
        """The message for a trial's ending: its job's own, unless the sweep knows more."""
        if ending.state == State.CANCELLED and not trial.run.is_hit:
            if trial.run.pruned:
                return _PRUNED
            if self._stop_reason:
                return f"The sweep stopped it, since {self._stop_reason}."
        if ending.state == State.SUCCEEDED and trial.value() is None:
            return f"It has no value: {trial.why_no_value()}."
        return ending.message

    def _prune(self) -> None:
        """Stop the running trials that lag behind the finished ones."""
        interval = max(_SHORTEST_PRUNING_INTERVAL, len(self._live) * _PRUNING_INTERVAL_PER_TRIAL)
        self._next_pruning_at = time.monotonic() + interval
        for trial in self._own_trials():
            if not trial.run.pruned and self._is_lagging(trial):
                self._record(trial.run, pruned=True)
            if trial.run.pruned:  # An earlier driver may have decided so, and then been killed.
                self._stop({trial.handle})

    def _own_trials(self) -> list[LiveTrial]:
        """The live trials whose jobs this sweep has started, and so may stop."""
        return [trial for trial in self._live.values() if not trial.run.is_hit]

    def _is_lagging(self, trial: LiveTrial) -> bool:
        status = trial.handle.status()
        if status.state != State.RUNNING:
            return False
        trial.read_metrics(status)
        return self._study.should_prune(trial.run)

    def _stop(self, handles: set[Handle]) -> None:
        """Tell jobs to stop, each of them once."""
        stop_all(list(handles - self._told_to_stop))
        self._told_to_stop |= handles

    def stop_trials(self) -> None:
        """Tell the live trials to stop, and the pending ones that have a job.

        A job that the cache has found goes on, and is no longer waited for.
        """
        handles = {trial.handle for trial in self._own_trials()}
        for run in self._pending:
            if not run.is_hit and (handle := self._factory.find(run)):
                handles.add(handle)
        self._stop(handles)
        for trial in list(self._live.values()):
            if trial.run.is_hit:
                self._conclude(trial, trial.handle.final or _LEFT_RUNNING)

    def finish_running_trials(self) -> bool:
        """Follow the trials that have a job to their end, and submit no more. Returns as `run`."""
        self._is_failing = True
        for run in list(self._pending):
            if handle := self._factory.find(run):
                self._follow(run, handle)
        self._pending = []
        if self._live:
            _log("The sweep submits no more trials. It fails once those that run have ended.")
        return self.run()

    def give_up(self) -> None:
        """Stop the trials, and record their endings for as long as this job is given."""
        self.stop_trials()
        while self._live:
            self._collect_endings(_POLL_INTERVAL)

    def close(self) -> str | None:
        """Sum up in the log, and return why the sweep has failed if it has."""
        metric = self._search.metric
        stop_reason = self._stop_reason
        if not stop_reason and self._budget_is_spent:
            stop_reason = "the budget is spent"
        _log(summary_line(self._runs, stop_reason))

        best = best_run(self._runs, self._search.minimize)
        if best:
            if not self._site.keeps_outputs:
                self._keep_outputs(best)
            _log(f"best: {trial_line(best, metric)}")

        if self._too_many_failed:
            return f"The sweep was stopped, since {stop_reason}."
        if not best:
            advice = f"`farside logs {self._site.id}` says why of each"
            return f"No trial gave a value of {metric}; {advice}."
        return None

    def _keep_outputs(self, run: Run) -> None:
        """Copy a trial's outputs to `best/` among the driver's.

        They would go with the trial's Job, and large ones have been handed to this pod alone.
        """
        from farside.client.job import Job

        try:
            if handle := self._factory.find(run):
                Job[Any](handle).download(context().output_dir / "best")
        except Error as problem:
            _log(f"The outputs of trial {run.trial} could not be kept: {problem}")


def drive(
    search: Search, template: TrialTemplate, target: Target, site_class: type[DriverSite]
) -> None:
    """The function of a driver's job. Stored pickles name it, and pass it these in order."""
    site = site_class(target)
    Relay.quiet = site_class is not DriverSite  # Its notes speak of the submitter's computer.
    spec = site.folder.record().spec
    driver, finished = _run_until_there_is_room(search, template, site)

    if finished:
        if failure := driver.close():
            sys.tracebacklimit = 0  # It is a verdict, and no crash.
            raise Error(failure)
        return

    # If it has only been preempted, its next attempt is to find the trials running.
    if _is_last_attempt(site, spec):
        driver.give_up()
        driver.close()
    # End by the signal that told it to stop, so that the job is not taken to have succeeded.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _run_until_there_is_room(
    search: Search, template: TrialTemplate, site: DriverSite
) -> tuple[Driver, bool]:
    """Run a driver, and return it with whether it has finished.

    A full disk may stop a driver at any line, as a kill does. So a new one starts from the ledger.
    """
    driver = None
    has_warned = False
    while True:
        try:
            driver = Driver(search, template, site)
            return driver, driver.run()
        except Exception as problem:
            if not is_full(problem):
                if driver:
                    _save_trials(driver, site, problem)
                raise
        if not has_warned:
            has_warned = True
            _log(f"The disk of {site.home.path} is full. Trying again.")
        time.sleep(_PAUSE_AFTER_ERROR)


def _save_trials(driver: Driver, site: DriverSite, problem: Exception) -> None:
    """Let a failing driver's trials finish. If it cannot follow them, they go on without it."""
    _log(f"The driver cannot go on: {problem}")
    with contextlib.suppress(Error):
        finished = driver.finish_running_trials()
        if not finished and _is_last_attempt(site, site.folder.record().spec):
            driver.give_up()


def _is_last_attempt(site: DriverSite, spec: JobSpec) -> bool:
    """Whether a driver that has been told to stop will not be started again."""
    start_event = site.folder.progress().started or {}
    running_for = time.time() - start_event.get("time", 0)
    if spec.timeout and running_for > spec.timeout - _TIMEOUT_TOLERANCE:
        return True
    return site.folder.cancelled() or context().attempt > spec.retries
