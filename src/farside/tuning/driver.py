"""The job that runs a sweep. It may be killed between any two lines: its ledger says what to do."""

from __future__ import annotations

import contextlib
import math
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
from farside.model.errors import Error, Shortage, TargetError, Unreachable, Unsatisfiable
from farside.model.record import Record
from farside.model.status import State, Status
from farside.model.units import count_of, format_cost
from farside.node.distributed.rank_env import is_torchrun
from farside.node.function.context import context
from farside.state.files import json_lines
from farside.state.job_folder import METRICS, in_attempt
from farside.state.job_index import new_id
from farside.tuning.driver_site import DriverSite
from farside.tuning.ledger import Run, ranked, runs_of, spelt
from farside.tuning.scoring import number
from farside.tuning.searches import Proposal, Search
from farside.tuning.trial_factory import TrialFactory
from farside.tuning.trial_template import TrialTemplate

_TICK = 0.1
_RETRY = 10.0  # Seconds between submits to a target that has no answer, or no machine.
_PRUNED = "Pruned: it was worse than the median of the earlier trials."


def _say(line: str) -> None:
    print(printable(line), flush=True)


def _has_ranks(record: Record) -> bool:
    return record.spec.distributed or is_torchrun(record.command or ())


class Driver:
    def __init__(self, search: Search, pattern: TrialTemplate, post: DriverSite) -> None:
        from farside.tuning.study import Study

        self._search, self._post, self._factory = search, post, TrialFactory(pattern, post)
        self._runs = runs_of(post.recall())
        self._study = Study(search, post.id, str(context().output_dir), self._runs)
        self._tracker = Tracker()
        self._live: dict[str, tuple[Run, Handle]] = {}
        self._read_to: dict[str, tuple[int, int]] = {}  # Of each one's metrics: attempt and offset.
        self._names: dict[str, set[str]] = {}  # Of all that each one has reported.
        self._unsent = [run for run in self._runs if not run.status]
        self._next_submit = self._next_pruning = 0.0
        self._spent = False
        self._over: str | None = None  # Why it ends early.
        self._failing = False
        self._stopped: set[Handle] = set()

    def run(self) -> bool:
        """False if it was told to stop before the end."""
        inside, said = context(), ""
        while not inside.stopping:
            try:
                if not self._step():
                    return True
            except TargetError as problem:
                # A refusal may pass too, as a quota does when trials end.
                if not (self._live or isinstance(problem, (Unreachable, Shortage))):
                    raise
                if said != (said := f"{problem} Trying again."):
                    _say(said)
                self._next_submit = time.monotonic() + _RETRY
                time.sleep(1)
        return False

    def _step(self) -> bool:
        """Submit a trial or else wait a moment, and say whether the sweep goes on."""
        held_up, submitted = time.monotonic() < self._next_submit, False
        if self._is_over():
            if not held_up:  # So that each has an ending.
                self._submit_unsent()
            self.stop_trials()
        elif not held_up:
            submitted = self._submit_unsent() or self._submit_next()
        if not self._live:
            time.sleep(_TICK * held_up)
            return held_up
        self._look(0 if submitted else _TICK)
        if self._search.prune and time.monotonic() > self._next_pruning:
            self._prune()
        return True

    def _look(self, timeout: float) -> None:
        """The tracker tells of an ending only once, and concluding it may have to be repeated."""
        self._tracker.poll(timeout)
        for run, handle in list(self._live.values()):
            if handle.final:
                self._conclude(run, handle, handle.final)

    def _note(self, run: Run, **fields: Any) -> None:
        self._post.note({"trial": run.trial, **fields})
        vars(run).update(fields)

    def _submit_next(self) -> bool:
        search = self._search
        if len(self._live) >= search.parallel or not (proposal := search.propose(self._runs)):
            return False
        at = self._place(self._earlier(proposal))
        self._spent = at is None
        if not at:
            self._next_submit = time.monotonic() + bool(self._live)
            return False
        job = new_id()
        params = repr(self._study.ask(proposal, job))
        run = Run(len(self._runs), job, params, proposal.key, proposal.after, at.spec.budget)
        self._runs.append(run)
        self._unsent.append(run)
        self._submit(run, at)
        return True

    def _submit(self, run: Run, at: Placement) -> None:
        self._note(run, **vars(run))
        self._follow(run, self._factory.start(run, at))

    def _place(self, earlier: Run | None) -> Placement | None:
        """None if the budget does not allow another trial now."""
        if not self._search.budget:
            return self._factory.place(None, earlier)
        for budget in self._search.all_rlimits(self._runs):
            with contextlib.suppress(Unsatisfiable):  # It is too little to start a machine.
                return self._factory.place(budget, earlier)
        return None

    def _submit_unsent(self) -> bool:
        """Those that were drawn, and may or may not have reached the ledger and their target."""
        for run in (unsent := list(self._unsent)):
            if run.submitted and (handle := self._factory.find(run)):
                self._follow(run, handle)
            else:
                self._submit(run, self._factory.place(run.budget, self._earlier(run)))
        return bool(unsent)

    def _earlier(self, later: Proposal | Run) -> Run | None:
        return None if later.after is None else self._runs[later.after]

    def _follow(self, run: Run, handle: Handle) -> None:
        if not run.submitted:
            self._note(run, submitted=time.time(), placed=self._post.placed(run.job))
        self._unsent.remove(run)
        self._live[run.job] = run, handle
        self._tracker.add(handle)

    def _read_curve(self, run: Run, handle: Handle, attempt: int) -> None:
        """Add the metric's new values. One with no `step` of its own follows the last."""
        known, offset = self._read_to.get(run.job, (1, 0))
        ranks = _has_ranks(handle.record)  # Else a `rank` is the user's own figure.
        for each in range(known, attempt + 1):
            offset = offset if each == known else 0
            data = handle.read(in_attempt(each, METRICS), offset)
            data = data if handle.final else data[: data.rfind(b"\n") + 1]
            self._read_to[run.job] = each, offset + len(data)
            for row in (row for row in json_lines(data) if not (ranks and row.get("rank"))):
                self._names.setdefault(run.job, set()).update(row)
                if self._search.metric in row:
                    step, value = row.get("step"), number(row[self._search.metric])
                    if not isinstance(step, int) or step < 0:
                        step = run.curve[-1][0] + 1 if run.curve else 0
                    run.curve.append((step, math.nan if value is None else value))

    def _prune(self) -> None:
        self._next_pruning = time.monotonic() + max(0.25, len(self._live) / 20)
        for run, handle in self._live.values():
            if not run.pruned and (status := handle.status()).state == State.RUNNING:
                self._read_curve(run, handle, status.attempt)
                if self._study.lags(run):
                    self._note(run, pruned=True)
            if run.pruned:
                self._stop({handle})

    def _conclude(self, run: Run, handle: Handle, status: Status) -> None:
        self._read_curve(run, handle, status.attempt)
        metric, last = self._search.metric, (run.curve[-1][1] if run.curve else None)
        value = last if status.state == State.SUCCEEDED and math.isfinite(last or 0) else None
        if run.pruned and status.state == State.CANCELLED:
            status = replace(status, message=_PRUNED)
        elif self._over and status.state == State.CANCELLED:
            status = replace(status, message=f"The sweep stopped it, since {self._over}.")
        elif status.state == State.SUCCEEDED and value is None:
            others = ", ".join(sorted(self._names.get(run.job, ()))[:10])
            lack = f"it neither reported nor returned {metric}" + f", only {others}" * bool(others)
            lack = lack if last is None else f"its last {metric} is not one finite number"
            status = replace(status, message=f"It has no value: {lack}.")
        curve = run.curve if self._search.prune else []
        self._note(run, status=status.to_json(), value=value, curve=curve)
        del self._live[run.job]
        self._names.pop(run.job, None)
        self._study.tell(run)
        plain = status.message.lower() == f"{status.state}."
        outcome = status.headline + f". {status.message}" * (not plain)
        _say(self._line(run, outcome))
        self._post.tidy(run)

    def _line(self, run: Run, otherwise: str = "") -> str:
        outcome = otherwise if run.value is None else f"{self._search.metric} {run.value:.6g}"
        return f"trial {run.trial} ({run.job}) {spelt(run.arguments)}: {outcome}"

    def _is_over(self) -> bool:
        if not self._over and self._search.reached_goal(self._runs):
            self._over = "the goal was reached"
        if not self._over and (failures := self._search.fails_too_often(self._runs)):
            self._over, self._failing = f"{failures} trials failed", True
        return bool(self._over)

    def _stop(self, handles: set[Handle]) -> None:
        stop_all([*handles - self._stopped])
        self._stopped |= handles

    def stop_trials(self) -> None:
        begun = filter(None, map(self._factory.find, self._unsent))
        self._stop({*begun, *(handle for _, handle in self._live.values())})

    def give_up(self) -> None:
        """Stop the trials, and record their endings for as long as this job is given."""
        self.stop_trials()
        while self._live:
            self._look(_TICK)

    def close(self) -> str | None:
        """Sum up, and say why the sweep has failed if it has."""
        runs, best = self._runs, ranked(self._runs, self._search.minimize)[:1]
        cost = sum(ending.usage.cost for run in runs if (ending := run.ending))
        why = self._over or "the budget is spent" * self._spent
        _say(
            f"{count_of(len(runs), 'trial')}, {sum(run.failed for run in runs)} failed"
            + f", for {format_cost(cost)}" * bool(cost)
            + f"; stopped early, since {why}" * bool(why)
        )
        for run in best:
            if not self._post.keeps_outputs:
                self._keep_outputs(run)
            _say(f"best: {self._line(run)}")
        if self._failing:
            return f"The sweep was stopped, since {why}."
        cure = f"`farside logs {self._post.id}` says why of each"
        return None if best else f"No trial gave a value of {self._search.metric}; {cure}."

    def _keep_outputs(self, run: Run) -> None:
        """They would go with the trial's Job, and large ones have been handed to this pod alone."""
        from farside.client.job import Job

        try:
            if handle := self._factory.find(run):
                Job[Any](handle).download(context().output_dir / "best")
        except Error as problem:
            _say(f"The outputs of trial {run.trial} could not be kept: {problem}")


def drive(search: Search, pattern: TrialTemplate, target: Target, kind: type[DriverSite]) -> None:
    """The driver's function. Stored pickles name it."""
    post = kind(target)
    Relay.quiet = kind is not DriverSite  # Its notes speak of the submitter's computer.
    driver, spec = Driver(search, pattern, post), post.folder.record().spec
    try:
        finished = driver.run()
    except Exception:
        with contextlib.suppress(Error):
            driver.stop_trials()
        raise
    if finished:
        if failure := driver.close():
            sys.tracebacklimit = 0  # It is a verdict, and no crash.
            raise Error(failure)
        return
    started = (post.folder.progress().started or {}).get("time", 0)
    overdue = spec.timeout and time.time() - started > spec.timeout - 1
    # If it has only been preempted, its next attempt is to find the trials running.
    if post.folder.cancelled() or overdue or context().attempt > spec.retries:
        driver.give_up()
        driver.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
