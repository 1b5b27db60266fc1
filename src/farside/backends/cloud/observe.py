"""Finds how a cloud's jobs stand, and does for them what no machine of theirs can.

Whichever client looks does it, the watcher included, so all of it is safe to do twice.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import cached_property

from farside.backends.api import Absent, Active, Presence, Waiting
from farside.backends.cloud.autoscaler import Autoscaler, is_gone, last_lines
from farside.backends.cloud.node.bucket_queue import (
    CLOSING,
    LEASE,
    MOST_MEMORY,
    WITHDRAWN,
    BucketQueue,
    Heartbeat,
    WorkItem,
)
from farside.backends.cloud.settings import CloudSettings
from farside.backends.dependencies import DependencyGate, overdue
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import StoreSource
from farside.model import clock, endings
from farside.model.errors import TargetError, Unreachable, Unsatisfiable
from farside.model.status import Reason, Status
from farside.state.files import recall, write_json
from farside.state.job_folder import in_attempt

WORK_ITEM = "errand.json"  # In a job's folder here: that of its first attempt.
DRAFT = "errand.draft"  # The same, until all that the job needs has been stored.
_SHORTAGE = 60.0  # Seconds between tries at a cloud that had no machine.
_shortages: dict[str, tuple[float, str]] = {}


class CloudReconciler:
    """One look at some jobs of one queue. In a submit, `say` tells of launches and errors rise."""

    def __init__(
        self,
        terms: CloudSettings,
        look_at: Callable[[str], object],
        say: Callable[[str], object] | None = None,
    ) -> None:
        self._terms, self._home, self._say = terms, terms.home, say
        self._queue = BucketQueue(terms.bucket, terms.settings["queue"])
        self._fleet = Autoscaler(terms, self._queue)
        self._holding = DependencyGate(terms.home, look_at)

    @cached_property
    def _entries(self) -> dict[str, int]:
        return {entry: number for number, entry in enumerate(self._queue.entries())}

    def submit(self, jobs: list[str]) -> None:
        """Queue drafted jobs in one turn, so that no other client rents for only some of them."""
        with self._fleet.turn():
            for folder in map(self._home.job, jobs):
                work_item = WorkItem.read(folder / DRAFT)
                os.rename(folder / DRAFT, folder / WORK_ITEM)
                if not (work_item.spec.after or work_item.record["parallel"] or folder.cancelled()):
                    self._queue.add(work_item)
        self.presences(jobs)

    def presences(self, jobs: list[str]) -> dict[str, Presence]:
        seen = {job: self._follow(job) for job in jobs}
        queued = [each for each in seen.values() if isinstance(each, WorkItem)]
        found = {job: each for job, each in seen.items() if not isinstance(each, WorkItem)}
        if queued or Absent in map(type, found.values()):
            with self._fleet.turn():  # Another client may have rented, or cancelled, meanwhile.
                vars(self).pop("_entries", None)
                waiting = len(self._entries) + sum(isinstance(e, Waiting) for e in found.values())
                found |= {work_item.job: self._provide(work_item, waiting) for work_item in queued}
                if Absent in map(type, found.values()):
                    self._fleet.reap()
        for job in (job for job, each in found.items() if isinstance(each, Absent)):
            self._clear_up(job)
        return found

    def withdraw(self, job: str) -> bool:
        """Cancel a job, unless a worker has taken its attempt."""
        work_item = self._work_item(job)
        if not work_item or not self._queue.claim(work_item, WITHDRAWN):
            return False
        self._home.job(job).cancel()
        self._end(work_item, endings.cancelled_unstarted(work_item.attempt))
        return True

    def _replica(self, job: str) -> Replica:
        return Replica(self._home, job, StoreSource(lambda: self._queue.store, job))

    def _work_item(self, job: str) -> WorkItem | None:
        """That of the job's current attempt, unless it is over."""
        folder = self._home.job(job)
        if (progress := folder.progress()).ended:
            return None
        first = WorkItem.read(folder / WORK_ITEM)
        spent = progress.previous.usage.cost if progress.previous else 0
        return first._replace(attempt=progress.attempt, overrides=progress.overrides, spent=spent)

    def _end(
        self, work_item: WorkItem, ending: Status, cost: float = 0, *, again: bool = True
    ) -> None:
        self._replica(work_item.job).end(
            ending, work_item.attempt, MOST_MEMORY, again=again, cost=max(cost, work_item.spent)
        )

    def _withdraw(self, work_item: WorkItem, ending: Status) -> bool:
        """End an attempt, unless a worker has just taken it."""
        if ours := self._queue.claim(work_item, WITHDRAWN):
            # A timeout of an attempt that never began is the queue's, and ends the job.
            self._end(work_item, ending, again=ending.reason != Reason.TIMEOUT)
        self._entries.pop(work_item.entry, None)
        return ours

    def _follow(self, job: str) -> Presence | WorkItem:
        """Its work item, if that is in the queue."""
        folder = self._home.job(job)
        while work_item := self._work_item(job):
            record, queued = folder.record(), work_item.entry in self._entries
            held = None if queued or work_item.attempt > 1 else self._holding.check(record)
            worker = None if queued or held else self._queue.claimant(job, work_item.attempt)
            if worker is not None:
                if self._with_worker(work_item, worker):
                    return Active()
            elif folder.cancelled():
                self._withdraw(work_item, endings.cancelled_unstarted(work_item.attempt))
            elif isinstance(held, Status):
                self._withdraw(work_item, held)
            elif held:
                return held
            else:
                if not queued:
                    self._queue.add(work_item)
                return work_item
        return Absent()

    def _provide(self, work_item: WorkItem, waiting: int) -> Presence:
        job = work_item.job
        found: Waiting | Status | None = None
        if work_item.entry not in self._entries:  # It has just been taken.
            return Active()
        until, said = _shortages.get(work_item.batch, (0.0, ""))
        try:
            if self._home.job(job).cancelled():
                found = endings.cancelled_unstarted(work_item.attempt)
            elif time.monotonic() > until:
                work_item = work_item._replace(
                    spent=work_item.spent + self._fleet.wasted(work_item)
                )
                found = self._fleet.provide(work_item, self._entries, waiting, self._say or str)
        except Unreachable:
            raise
        except (TargetError, Unsatisfiable) as problem:
            if self._say and not any(not launch.gone for launch in self._fleet.launches):
                raise
            if isinstance(problem, Unsatisfiable):
                found = endings.not_set_up(str(problem))
            else:
                said = str(problem)
                _shortages[work_item.batch] = time.monotonic() + _SHORTAGE, said
        found = found or Waiting(f"Waiting for a machine, and asking every minute. {said}")
        found = overdue(self._home.job(job).record(), work_item.attempt, found)
        if not isinstance(found, Status):
            return found
        return (
            Absent() if self._withdraw(work_item, found) and not self._work_item(job) else Active()
        )

    def _with_worker(self, work_item: WorkItem, worker: str) -> bool:
        """Whether the attempt is still going on."""
        replica, job, attempt = self._replica(work_item.job), work_item.job, work_item.attempt
        if worker == WITHDRAWN:  # By a client that died before it could say so.
            self._end(work_item, endings.cancelled_unstarted(attempt))
            return False
        if replica.folder.cancelled():
            self._queue.cancel(job, attempt)
        replica.apply_stored_summaries()
        if replica.is_past(attempt):
            return False
        heartbeat = self._fleet.heartbeat(worker) or Heartbeat()
        if not (ending := self._fate(work_item, worker, heartbeat)):
            return True
        self._queue.cancel(job, attempt)  # In case its worker is only out of reach.
        stopped = replica.apply_stored_summaries()
        cost = stopped.usage.cost if stopped else heartbeat.costs.get(job, 0)
        self._end(work_item, endings.cancelled() if replica.folder.cancelled() else ending, cost)
        return False

    def _fate(self, work_item: WorkItem, worker: str, heartbeat: Heartbeat) -> Status | None:
        """What ended an attempt of which no ending is stored, if anything has."""
        launch = next(
            (launch for launch in self._fleet.ledger() if launch.order.name == worker), None
        )
        machine = self._fleet.machine(launch) if launch else None
        gone = launch and is_gone(machine)
        if not (heartbeat.ended or gone or self._silence(work_item, heartbeat) > LEASE):
            return None
        if machine and machine.state != "ended":
            self._terms.provider.destroy(machine)
        if heartbeat.ended == "preempted" or (
            launch and self._fleet.was_preempted(launch, machine)
        ):
            return endings.preempted("the cloud took its spot machine back")
        if heartbeat.ended == "stopped":
            return endings.preempted("its worker was told to end")
        if heartbeat.ended:
            said = last_lines(heartbeat.detail or heartbeat.ended)
            return endings.lost(f"Its worker left without storing its ending: {said}.")
        if (
            launch
            and heartbeat.cost * 3600 > (launch.lease.lifetime - CLOSING) * launch.lease.price
        ):
            return endings.out_of_budget(work_item.spec.budget)
        if gone:
            why = (
                machine.why.rstrip(".") if machine and machine.why else "it was deleted, or failed"
            )
            return endings.lost(f"Its machine, {worker}, is gone: {why}.")
        return endings.lost(f"Its worker, {worker}, fell silent.")

    def _silence(self, work_item: WorkItem, heartbeat: Heartbeat) -> float:
        """For how long its worker's lease has gone unrenewed, by this machine's clock alone."""
        path = self._home.job(work_item.job) / in_attempt(work_item.attempt, "lease.json")
        if (seen := recall(path)) and seen["beat"] == heartbeat.beat:
            return clock.since(seen["at"])
        self._home.make(os.path.dirname(path))
        write_json(path, {"beat": heartbeat.beat, "at": clock.moment()})
        return 0

    def _clear_up(self, job: str) -> None:
        if secret := WorkItem.read(self._home.job(job) / WORK_ITEM).secret:
            self._terms.provider.delete_secret(secret)
        self._replica(job).mark_fetched()
