"""Does an agent's work for the jobs of a platform that has no agent.

The platform's part finds how an attempt stands, and names any action that is due. This part applies
`model/policy.py`, and takes the actions. Any client may do so, the watcher included, so all of it
is safe to do twice. Only the computer that submitted a job starts anything for it, since its locks
and ledgers are its own.
"""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

from farside.model import endings, policy
from farside.model.debug_log import debug
from farside.model.presence import Absent, Active, Presence, Waiting
from farside.model.record import Record
from farside.model.status import Status
from farside.node.agent.outbox import Outbox
from farside.state.delivery import Delivery
from farside.state.dependencies import failure_after
from farside.state.discovered import is_discovered
from farside.state.files import Damaged
from farside.state.home import Home
from farside.state.job_folder import JobFolder

# How a discovered job stands that needs something started.
FOR_SUBMITTER = Waiting("Waiting for the computer that submitted it to start it.")


class Finding(NamedTuple):
    """How an attempt stands, and what would move it on."""

    state: Presence | Status  # A status is an ending that has yet to be recorded.
    action: Callable[[], object] | None = None
    is_held: bool = False  # The action lets the job go, so `after` and `parallel` must allow it.


class JobReconciler(ABC):
    """Brings one job up to date, once. A platform supplies `inspect` and `end`."""

    def __init__(self, folder: JobFolder, gate: DependencyGate) -> None:
        self.folder = folder
        self.record = folder.record()
        self.is_discovered = is_discovered(folder)  # Another computer has submitted it.
        self._gate = gate

    @abstractmethod
    def inspect(self, attempt: int) -> Finding | None:
        """Read the platform, and copy the job's news here. None if that has ended the attempt."""

    @abstractmethod
    def end(self, ending: Status, attempt: int) -> Presence | None:
        """Record an attempt's ending. If that cannot be done now, return how the job stands."""

    def observe(self) -> Presence:
        """How the job stands. One whose ending has yet to be recorded counts as active."""
        while not (progress := self.folder.progress()).ended:
            if finding := self._find(progress.attempt):
                return Active() if isinstance(finding.state, Status) else finding.state
        return Absent()

    def reconcile(self) -> Presence:
        """Take every step that is due, and say how the job then stands."""
        while not (progress := self.folder.progress()).ended:
            finding = self._find(progress.attempt)
            if finding and (presence := self.act_on(finding, progress.attempt)):
                return presence
        return Absent()

    def act_on(self, finding: Finding, attempt: int) -> Presence | None:
        """Take a finding's action, and record any ending. None if the attempt is then over."""
        if finding.action:
            finding.action()
        state = finding.state
        if isinstance(state, Waiting) and not self.is_discovered:
            waited = time.time() - self.record.submitted
            state = policy.overdue(self.record.spec, attempt, state, waited) or state
        if not isinstance(state, Status):
            return state
        debug(f"job {self.record.id}: ending attempt {attempt} as {state.headline}")
        return self.end(state, attempt)

    def ending_of_removed(self, home: Home) -> Status:
        """The ending of a job that another computer has removed.

        No notification tells of it, since the job's own machine may have sent the true one.
        """
        Outbox.of_watcher(home).drop(self.record.id)
        return endings.lost("It was removed from its target by `farside rm` on another computer.")

    def _find(self, attempt: int) -> Finding | None:
        finding = self.inspect(attempt)
        if finding and finding.is_held:
            if self.is_discovered:
                return Finding(FOR_SUBMITTER)
            if obstacle := self._gate.obstacle(self.record, attempt):
                return Finding(obstacle)
            debug(f"job {self.record.id}: neither `after` nor `parallel` holds it back")
        return finding


class _PlaceInGroup(NamedTuple):
    submitted: float
    group: str | None


@lru_cache(maxsize=2**14)
def _place_in_group(home: Home, job: str) -> _PlaceInGroup:
    record = home.job(job).record()
    return _PlaceInGroup(record.submitted, record.group)


class DependencyGate:
    """Applies `after` and `parallel` during one look. `catch_up` updates a job's folder."""

    def __init__(self, home: Home, catch_up: Callable[[str], object]) -> None:
        self._home = home
        self._catch_up = catch_up
        self._caught_up: set[str] = set()
        self._damaged: dict[str, Status] = {}

    def obstacle(self, job: Record, attempt: int) -> Waiting | Status | None:
        """Why a job must wait, or its ending if it can never go. None if it may go."""
        unfinished: list[str] = []
        for dependency in policy.dependencies(job.spec, attempt):
            if dependency in job.external:
                continue
            # In this order, since another client may see it end in between.
            was_unfinished = self._home.is_away(dependency)
            ending = self._ending_of(dependency)
            if not ending and was_unfinished:
                unfinished.append(dependency)
            elif failure := failure_after(self._home, dependency, ending):
                return failure
        if job.external:
            delivery = Delivery.read(self._home.job(job.id))
            if not delivery:
                unfinished += job.external
            elif delivery.ending:
                return delivery.ending
        if unfinished:
            return policy.waiting_for_dependencies(unfinished)
        if job.parallel and attempt == 1 and not self._has_turn(job):
            return Waiting(f"Waiting for {policy.turn_in_group(job.parallel)}.")
        return None

    def _ending_of(self, dependency: str) -> Status | None:
        """A dependency's ending, if it has one. Damage to its files counts as one."""
        if dependency not in self._caught_up and self._home.is_away(dependency):
            self._caught_up.add(dependency)
            try:
                self._catch_up(dependency)
            except Damaged as problem:
                self._damaged[dependency] = endings.lost(str(problem))
        return self._home.job(dependency).progress().ended or self._damaged.get(dependency)

    @cached_property
    def _groups(self) -> dict[str | None, list[str]]:
        """The jobs of each group that were not yet seen to end, the earliest first."""
        places = {}
        for job in self._home.jobs_away():
            with contextlib.suppress(OSError, ValueError):  # It is being removed.
                places[job] = _place_in_group(self._home, job)
        groups: dict[str | None, list[str]] = {}
        for job in sorted(places, key=lambda job: places[job].submitted):
            groups.setdefault(places[job].group, []).append(job)
        return groups

    def _has_turn(self, job: Record) -> bool:
        """Whether a job's group lets it go.

        Jobs go in order, so all those ahead of it that have not ended are under way.
        """
        line = self._groups.get(job.group, [])
        if job.id not in line:
            return True
        under_way = 0
        while line[under_way] != job.id and policy.free_turns(job.parallel, under_way):
            if self._home.is_away(line[under_way]):
                under_way += 1
            else:  # It has ended since the line was made.
                del line[under_way]
        return policy.free_turns(job.parallel, under_way) > 0
