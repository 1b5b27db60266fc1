"""Finds how a cloud's jobs stand, and does for them what no machine of theirs can.

Whichever client looks does it, the watcher included, so all of it is safe to do twice.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import cached_property

from farside.backends.api import Absent, Active, Presence, Waiting
from farside.backends.cloud.autoscaler import Fleet, is_gone, last_lines
from farside.backends.cloud.node.bucket_queue import (
    CLOSING,
    LEASE,
    MOST_MEMORY,
    WITHDRAWN,
    Errand,
    Pulse,
    Queue,
)
from farside.backends.cloud.settings import Terms
from farside.backends.dependencies import Holding, overdue
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import StoreSource
from farside.model import clock, endings
from farside.model.errors import TargetError, Unreachable, Unsatisfiable
from farside.model.status import Reason, Status
from farside.state.files import recall, write_json
from farside.state.job_folder import in_attempt

ERRAND = "errand.json"  # In a job's folder here: that of its first attempt.
DRAFT = "errand.draft"  # The same, until all that the job needs has been stored.
_SHORTAGE = 60.0  # Seconds between tries at a cloud that had no machine.
_shortages: dict[str, tuple[float, str]] = {}


class Round:
    """One look at some jobs of one queue. In a submit, `say` tells of launches and errors rise."""

    def __init__(
        self,
        terms: Terms,
        look_at: Callable[[str], object],
        say: Callable[[str], object] | None = None,
    ) -> None:
        self._terms, self._home, self._say = terms, terms.home, say
        self._queue = Queue(terms.bucket, terms.settings["queue"])
        self._fleet = Fleet(terms, self._queue)
        self._holding = Holding(terms.home, look_at)

    @cached_property
    def _entries(self) -> dict[str, int]:
        return {entry: number for number, entry in enumerate(self._queue.entries())}

    def submit(self, jobs: list[str]) -> None:
        """Queue drafted jobs in one turn, so that no other client rents for only some of them."""
        with self._fleet.turn():
            for folder in map(self._home.job, jobs):
                errand = Errand.read(folder / DRAFT)
                os.rename(folder / DRAFT, folder / ERRAND)
                if not (errand.spec.after or errand.record["parallel"] or folder.cancelled()):
                    self._queue.add(errand)
        self.presences(jobs)

    def presences(self, jobs: list[str]) -> dict[str, Presence]:
        seen = {job: self._follow(job) for job in jobs}
        queued = [each for each in seen.values() if isinstance(each, Errand)]
        found = {job: each for job, each in seen.items() if not isinstance(each, Errand)}
        if queued or Absent in map(type, found.values()):
            with self._fleet.turn():  # Another client may have rented, or cancelled, meanwhile.
                vars(self).pop("_entries", None)
                waiting = len(self._entries) + sum(isinstance(e, Waiting) for e in found.values())
                found |= {errand.job: self._provide(errand, waiting) for errand in queued}
                if Absent in map(type, found.values()):
                    self._fleet.reap()
        for job in (job for job, each in found.items() if isinstance(each, Absent)):
            self._clear_up(job)
        return found

    def withdraw(self, job: str) -> bool:
        """Cancel a job, unless a worker has taken its attempt."""
        errand = self._errand(job)
        if not errand or not self._queue.claim(errand, WITHDRAWN):
            return False
        self._home.job(job).cancel()
        self._end(errand, endings.cancelled_unstarted(errand.attempt))
        return True

    def _replica(self, job: str) -> Replica:
        return Replica(self._home, job, StoreSource(lambda: self._queue.store, job))

    def _errand(self, job: str) -> Errand | None:
        """That of the job's current attempt, unless it is over."""
        folder = self._home.job(job)
        if (progress := folder.progress()).ended:
            return None
        first = Errand.read(folder / ERRAND)
        spent = progress.previous.usage.cost if progress.previous else 0
        return first._replace(attempt=progress.attempt, overrides=progress.overrides, spent=spent)

    def _end(self, errand: Errand, ending: Status, cost: float = 0, *, again: bool = True) -> None:
        self._replica(errand.job).end(
            ending, errand.attempt, MOST_MEMORY, again=again, cost=max(cost, errand.spent)
        )

    def _withdraw(self, errand: Errand, ending: Status) -> bool:
        """End an attempt, unless a worker has just taken it."""
        if ours := self._queue.claim(errand, WITHDRAWN):
            # A timeout of an attempt that never began is the queue's, and ends the job.
            self._end(errand, ending, again=ending.reason != Reason.TIMEOUT)
        self._entries.pop(errand.entry, None)
        return ours

    def _follow(self, job: str) -> Presence | Errand:
        """Its errand, if that is in the queue."""
        folder = self._home.job(job)
        while errand := self._errand(job):
            record, queued = folder.record(), errand.entry in self._entries
            held = None if queued or errand.attempt > 1 else self._holding.check(record)
            worker = None if queued or held else self._queue.claimant(job, errand.attempt)
            if worker is not None:
                if self._with_worker(errand, worker):
                    return Active()
            elif folder.cancelled():
                self._withdraw(errand, endings.cancelled_unstarted(errand.attempt))
            elif isinstance(held, Status):
                self._withdraw(errand, held)
            elif held:
                return held
            else:
                if not queued:
                    self._queue.add(errand)
                return errand
        return Absent()

    def _provide(self, errand: Errand, waiting: int) -> Presence:
        job = errand.job
        found: Waiting | Status | None = None
        if errand.entry not in self._entries:  # It has just been taken.
            return Active()
        until, said = _shortages.get(errand.batch, (0.0, ""))
        try:
            if self._home.job(job).cancelled():
                found = endings.cancelled_unstarted(errand.attempt)
            elif time.monotonic() > until:
                errand = errand._replace(spent=errand.spent + self._fleet.wasted(errand))
                found = self._fleet.provide(errand, self._entries, waiting, self._say or str)
        except Unreachable:
            raise
        except (TargetError, Unsatisfiable) as problem:
            if self._say and not any(not hire.gone for hire in self._fleet.hires):
                raise
            if isinstance(problem, Unsatisfiable):
                found = endings.not_set_up(str(problem))
            else:
                said = str(problem)
                _shortages[errand.batch] = time.monotonic() + _SHORTAGE, said
        found = found or Waiting(f"Waiting for a machine, and asking every minute. {said}")
        found = overdue(self._home.job(job).record(), errand.attempt, found)
        if not isinstance(found, Status):
            return found
        return Absent() if self._withdraw(errand, found) and not self._errand(job) else Active()

    def _with_worker(self, errand: Errand, worker: str) -> bool:
        """Whether the attempt is still going on."""
        replica, job, attempt = self._replica(errand.job), errand.job, errand.attempt
        if worker == WITHDRAWN:  # By a client that died before it could say so.
            self._end(errand, endings.cancelled_unstarted(attempt))
            return False
        if replica.folder.cancelled():
            self._queue.cancel(job, attempt)
        replica.apply_stored_summaries()
        if replica.is_past(attempt):
            return False
        pulse = self._fleet.pulse(worker) or Pulse()
        if not (ending := self._fate(errand, worker, pulse)):
            return True
        self._queue.cancel(job, attempt)  # In case its worker is only out of reach.
        stopped = replica.apply_stored_summaries()
        cost = stopped.usage.cost if stopped else pulse.costs.get(job, 0)
        self._end(errand, endings.cancelled() if replica.folder.cancelled() else ending, cost)
        return False

    def _fate(self, errand: Errand, worker: str, pulse: Pulse) -> Status | None:
        """What ended an attempt of which no ending is stored, if anything has."""
        hire = next((hire for hire in self._fleet.ledger() if hire.order.name == worker), None)
        machine = self._fleet.machine(hire) if hire else None
        gone = hire and is_gone(machine)
        if not (pulse.ended or gone or self._silence(errand, pulse) > LEASE):
            return None
        if machine and machine.state != "ended":
            self._terms.provider.destroy(machine)
        if pulse.ended == "preempted" or (hire and self._fleet.was_preempted(hire, machine)):
            return endings.preempted("the cloud took its spot machine back")
        if pulse.ended == "stopped":
            return endings.preempted("its worker was told to end")
        if pulse.ended:
            said = last_lines(pulse.detail or pulse.ended)
            return endings.lost(f"Its worker left without storing its ending: {said}.")
        if hire and pulse.cost * 3600 > (hire.rental.lifetime - CLOSING) * hire.rental.price:
            return endings.out_of_budget(errand.spec.budget)
        if gone:
            why = (
                machine.why.rstrip(".") if machine and machine.why else "it was deleted, or failed"
            )
            return endings.lost(f"Its machine, {worker}, is gone: {why}.")
        return endings.lost(f"Its worker, {worker}, fell silent.")

    def _silence(self, errand: Errand, pulse: Pulse) -> float:
        """For how long its worker's lease has gone unrenewed, by this machine's clock alone."""
        path = self._home.job(errand.job) / in_attempt(errand.attempt, "lease.json")
        if (seen := recall(path)) and seen["beat"] == pulse.beat:
            return clock.since(seen["at"])
        self._home.make(os.path.dirname(path))
        write_json(path, {"beat": pulse.beat, "at": clock.moment()})
        return 0

    def _clear_up(self, job: str) -> None:
        if secret := Errand.read(self._home.job(job) / ERRAND).secret:
            self._terms.provider.delete_secret(secret)
        self._replica(job).mark_fetched()
