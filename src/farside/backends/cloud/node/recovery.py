"""Lets each machine of a group go on from the one before it, with no client.

See docs/reference/clouds.md.

A group has one machine at a time, and all are the same worker, under the group's name. So what
that worker has claimed and is not running now belongs to a machine that has gone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from farside.backends.cloud.node.bucket_queue import MOST_MEMORY, BucketQueue, Ruling, WorkItem
from farside.backends.cloud.node.lease import Lease
from farside.backends.sync.node.stored import StoredJob
from farside.backends.sync.node.summary import Event, Summary
from farside.model import endings
from farside.model.policy import retry_with
from farside.model.status import Reason, Status
from farside.state.job_folder import RUNNER_EVENTS

MOST_VAIN_BOOTS = 3  # Machines of a group that may come and go without an attempt.
TAKEN_BACK = "the cloud took its spot machine back"
_WORTH_A_MACHINE = 600.0  # Seconds.


def is_own_attempt(lease: Lease, work_item: WorkItem, *, served: int, in_group: bool) -> bool:
    """Whether a machine or a group was ordered for an attempt, when it has `served` so many.

    A group is for all its job's attempts. If a budget may have set its end time, none could be sure
    to finish before that, so each gets what is left.
    """
    if not in_group:
        return lease.is_for(work_item, served)
    if work_item.job != lease.job or lease.time_left <= work_item.grace:
        return False
    return not served or bool(work_item.spec.budget) or lease.can_finish(work_item)


def ends_before_budget(lease: Lease, work_item: WorkItem) -> bool:
    """Whether waits for capacity have left a group much less time than an attempt may pay for."""
    affordable = work_item.affordable_seconds(lease.price)
    return bool(work_item.spec.budget) and affordable > lease.time_left + _WORTH_A_MACHINE


def loss_of_machine(*, spot: bool) -> Status:
    """The ending of an attempt whose machine has gone from a group that is still there."""
    if spot:
        return endings.preempted(TAKEN_BACK)
    return endings.lost("Its machine is gone: it was deleted, or failed.")


def end_of_group() -> Status:
    """The ending of an attempt that is stopped at its group's end, with some budget left."""
    return endings.lost("Its machines' time ran out, some of it in waits for capacity.")


def attempt_after(work_item: WorkItem, ruling: Ruling) -> WorkItem | None:
    """The attempt that follows one on which there is a ruling, as a client would also make it."""
    spec = work_item.spec
    ending = replace(ruling.ending, attempt=work_item.attempt)
    retry = retry_with(spec, spec.resources, ending, MOST_MEMORY, was_placed=ruling.was_placed)
    return None if retry is None else work_item.next(retry, spent=ruling.cost)


class Recovery:
    """Keeps in the bucket the attempts that a group has taken, and settles those that were cut off.

    Every method raises what the bucket does, and is safe to repeat, on this machine or the next.
    """

    def __init__(self, queue: BucketQueue, group: str, *, spot: bool) -> None:
        self._queue = queue
        self._group = group
        self._spot = spot
        self._found_unclaimed: set[str] = set()

    def claim(self, work_item: WorkItem) -> bool:
        """Take an attempt for this machine. False if another, even of this group, was first."""
        if work_item.name not in self._found_unclaimed:
            if self._queue.claimant(work_item.job, work_item.attempt) is not None:
                self._queue.drop(work_item.entry)
                return False
            self._found_unclaimed.add(work_item.name)
        self._queue.note_taken(self._group, work_item)
        if self._queue.claim(work_item, self._group):
            return True
        self.release(work_item)
        return False

    def release(self, work_item: WorkItem) -> None:
        """Forget an attempt for which no later machine has anything to do."""
        self._queue.drop_taken(self._group, work_item)

    def settle(self, costs: Mapping[str, float]) -> None:
        """End each attempt that the group still has, and queue its retry. None may be running.

        `costs` has what each job was last known to have cost.
        """
        for work_item in self._queue.taken(self._group):
            is_ours = self._queue.claimant(work_item.job, work_item.attempt) == self._group
            if is_ours and self._queue.has_job(work_item.job):
                following = self._end(work_item, costs.get(work_item.job, 0))
                if following and self._queue.claimant(following.job, following.attempt) is None:
                    self._queue.add(following)
            self.release(work_item)

    def _end(self, work_item: WorkItem, cost: float) -> WorkItem | None:
        """See that an attempt has an ending, and return the attempt that follows from that."""
        job = work_item.job
        attempt = work_item.attempt
        is_cancelled = self._queue.cancelled(job, attempt)
        summary = StoredJob(self._queue.store, job).summary(attempt)
        if ended := _ended_event(summary):
            stored = Status.from_json(ended["status"])
            cost = stored.usage.cost
            if stored.reason != Reason.PREEMPTED:  # A client takes it from the summary.
                is_over = is_cancelled or ended["retry"] is None
                return None if is_over else work_item.next(ended["retry"], spent=cost)
        # A client that cancels an attempt only because its machine is gone has ruled already.
        ending = endings.cancelled() if is_cancelled else loss_of_machine(spot=self._spot)
        ruling = Ruling(ending=ending, was_placed=True, cost=max(cost, work_item.spent))
        return attempt_after(work_item, self._queue.rule(job, attempt, ruling))


def _ended_event(summary: Summary | None) -> Event | None:
    events = summary.events.get(RUNNER_EVENTS, []) if summary else []
    return next((event for event in reversed(events) if event.get("event") == "ended"), None)
