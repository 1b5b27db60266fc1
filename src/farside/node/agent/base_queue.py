"""The part of a queue that is the same on a machine and on a cluster.

It takes a job from its queue entry until it lacks only resources, and records its end. Its state is
on disk, so any agent can go on.
"""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from farside.model import endings, limits, policy
from farside.model.debug_log import debug
from farside.model.presence import Absent, Active, Presence, Waiting
from farside.model.spec import Options
from farside.model.status import Status
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.outbox import Outbox
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.agent.shares import Pool
from farside.node.agent.staging_pool import StagingPool
from farside.state.delivery import Delivery, is_delivered
from farside.state.dependencies import failure_after
from farside.state.disk_full import is_full, log_exception
from farside.state.files import append, discard
from farside.state.home import Home
from farside.state.job_folder import AGENT_EVENTS, OUTPUT, WORK, JobFolder, Progress, in_attempt

_FULL_DISK_PAUSE = 1.0  # Seconds after which a job that met a full disk is tried again.
_DELIVERY_PAUSE = 5.0  # Seconds between looks for a delivery that nobody has announced.


def jobs_due(times: Mapping[str, float]) -> list[str]:
    """The jobs whose time has come, by the steady clock."""
    return [id for id, due in times.items() if due < time.monotonic()]


class BaseQueue(ABC):
    """An agent's unfinished jobs. A subclass gives them resources."""

    pause = 0.5  # The longest that `schedule` may go uncalled.
    watched = False  # Whether any client waits for news.

    def __init__(
        self,
        home: Home,
        forkservers: ForkserverPool,
        selector: selectors.BaseSelector,
        changed: Callable[[str], None],
    ) -> None:
        """`changed` is called with the id of each job that has news for those who watch."""
        self._home = home
        self._forkservers = forkservers
        self._selector = selector
        self._changed = changed
        self._stagers = StagingPool(home, selector, self._on_staged)
        self._jobs: dict[str, QueuedJob] = {}
        self._dependents: dict[str, set[str]] = {}  # By job, those that are to run after it.
        self._deadlines: dict[str, float] = {}  # Of the jobs that will not wait for ever.
        self._retry_after_full_disk: dict[str, float] = {}  # When, for each job that met one.
        self._undelivered: dict[str, float] = {}  # When to look again, for each job that is held.
        self._just_ended: list[str] = []  # Those whose dependents have yet to hear of it.
        self.outbox = Outbox.of_agent(home)
        self.outbox.send_due(*self.outbox.jobs())

    @property
    def needed(self) -> bool:
        """Whether any job would miss the agent."""
        return bool(self._jobs)

    @abstractmethod
    def _advance(self, job: QueuedJob) -> None:
        """Work out from its folder what comes next for a job."""

    @abstractmethod
    def _presence(self, job: QueuedJob) -> Waiting | Active:
        """How a job stands that lacks nothing but resources."""

    @abstractmethod
    def _place(self) -> None:
        """Give resources to the jobs that can have them."""

    @abstractmethod
    def notice_cancel(self, id: str) -> None:
        """Act on a request to cancel that is in the job's folder."""

    def _resume(self, job: QueuedJob) -> None:
        """Do again what could not be written to a full disk."""
        self._advance(job)

    # Requests from clients.

    def turns_away(self, ids: list[str]) -> bool:
        """Whether the queue has no room for these jobs. It then deletes their queue entries."""
        new = [id for id in ids if id not in self._jobs]
        if not new or len(self._jobs) + len(new) <= limits.JOBS:
            return False
        debug(f"the queue is full, so the entries of {len(new)} new jobs are deleted")
        for id in new:
            discard(self._home.queue_entry(id))
        return True

    def accept(self, ids: list[str]) -> None:
        """Take up queue entries: new ones, or those that an earlier agent left."""
        new = []
        for id in ids:
            if id in self._jobs or not os.path.exists(self._home.queue_entry(id)):
                continue
            with self._isolated(id):
                queue_entry = QueueEntry.read(self._home.queue_entry(id))
                job = QueuedJob.of(self._home.job(id), queue_entry)
                new.append(job)
                self._jobs[id] = job
                debug(f"job {id}: it joins the queue")
                if timeout := policy.queue_timeout(job.record.spec, attempt=1):
                    self._deadlines[id] = time.monotonic() + timeout - job.seconds_in_queue()
        for job in sorted(new, key=lambda job: job.arrived):
            with self._isolated(job.record.id):
                self._advance(job)

    def observe(self, id: str, asker: str | None = None, waiting: bool = False) -> Presence:
        """How a job stands. `asker` is the job that asks, and may be `waiting` for it."""
        if id in self._undelivered:
            self._look_for_delivery(id)
        job = self._jobs.get(id)
        if not job:
            return Absent()
        if id in self._retry_after_full_disk:
            disk = f"the disk of {self._home.path}"
            return Waiting(f"Waiting for room on {disk}; `farside gc` may make some.")
        if job.after:
            return policy.waiting_for_dependencies(job.after)
        if staging_progress := self._stagers.progress(job):
            return Waiting(staging_progress, "submitting")
        return self._presence(job)

    def withdraw(self, id: str) -> bool:
        """Cancel a job if it has had no resources yet, and say whether that was so."""
        presence = self.observe(id)
        if not isinstance(presence, Waiting) or presence.code == "paused":
            return False
        self._cancel(self._jobs[id])
        return True

    def load(self, pool: Pool, environment: dict[str, str]) -> dict[str, Any]:
        """How much of a pool is taken, by whom, and how many jobs wait, if the queue knows."""
        return {}

    def _cancel(self, job: QueuedJob, ending: Status | None = None) -> None:
        with self._isolated(job.record.id):
            job.folder.cancel(ending)
            self.notice_cancel(job.record.id)

    # Each round of the agent.

    def schedule(self) -> None:
        """Start all that can start."""
        for id in jobs_due(self._retry_after_full_disk):
            del self._retry_after_full_disk[id]
            with self._isolated(id):
                self._resume(self._jobs[id])
        for id in jobs_due(self._undelivered):  # It may have come through another login node.
            self._look_for_delivery(id)
        while self._just_ended:
            self._advance_dependents(self._just_ended.pop())
        self._place()
        self._stagers.start()
        self.outbox.send_due()
        for id in jobs_due(self._deadlines):
            del self._deadlines[id]
            self._give_up_if_waiting(self._jobs[id])
        if self._just_ended:
            self.schedule()

    def _advance_dependents(self, ended: str) -> None:
        for id in self._dependents.pop(ended, ()):
            if id in self._jobs:
                with self._isolated(id):
                    self._advance(self._jobs[id])

    def _look_for_delivery(self, id: str) -> None:
        job = self._jobs[id]
        self._undelivered[id] = time.monotonic() + _DELIVERY_PAUSE
        if is_delivered(job.folder):
            with self._isolated(id):
                self._take_delivery(job)
                self._advance(job)
            self._changed(id)

    def _give_up_if_waiting(self, job: QueuedJob) -> None:
        """End a job whose `queue_timeout` has passed, unless it has had resources."""
        presence = self.observe(job.record.id)
        if not isinstance(presence, Waiting):
            return
        ending = policy.overdue(job.record.spec, job.progress.attempt, presence, waited=math.inf)
        if ending:
            self._cancel(job, ending)

    # One job's way through the queue.

    @contextlib.contextmanager
    def _isolated(self, id: str) -> Iterator[None]:
        """Keep an error in the handling of one job from holding up the others.

        On a full disk the job is put off. Any other error ends it.
        """
        try:
            yield
        except Exception as problem:
            if is_full(problem) and id in self._jobs:
                self._retry_after_full_disk[id] = time.monotonic() + _FULL_DISK_PAUSE
                return
            log_exception()
            with contextlib.suppress(Exception):  # Its folder may be what is damaged.
                _record_agent_failure(self._home.job(id), problem)
            self._forget(id)

    def _prepare(self, job: QueuedJob) -> bool:
        """Move on a job that has not begun, and say whether it lacks only resources.

        It is ended here if it has been cancelled, or if a job that it must follow has failed.
        """
        if job.folder.cancelled():
            requested = job.folder.requested_ending()
            self._end(job, requested or endings.cancelled_unstarted(job.progress.attempt))
            return False
        if failure := self._check_dependencies(job) or self._take_delivery(job):
            self._end(job, failure)
            return False
        if not job.after and not job.ready:
            self._stagers.request(job)
        return job.ready

    def _check_dependencies(self, job: QueuedJob) -> Status | None:
        """Note which jobs this one still waits for, and give its ending if one cannot succeed."""
        dependencies = policy.dependencies(job.record.spec, job.progress.attempt)
        for other in list(job.after or dependencies):
            if other in job.record.external:
                continue
            if other not in self._jobs:
                self.accept([other])  # Its entry may not have been taken up yet.
            if other in self._jobs:
                job.after.add(other)
                self._dependents.setdefault(other, set()).add(job.record.id)
                continue
            job.after.discard(other)
            ended = self._home.job(other).progress().ended
            if failure := failure_after(self._home, other, ended):
                return failure
        return None

    def _take_delivery(self, job: QueuedJob) -> Status | None:
        """Hold a job until its delivery has come, and give its ending if that has one."""
        record = job.record
        if not record.external:
            return None
        delivery = Delivery.read(job.folder)
        if not delivery:
            job.after.update(record.external)
            self._undelivered[record.id] = time.monotonic() + _DELIVERY_PAUSE
            return None
        job.after.difference_update(record.external)
        self._undelivered.pop(record.id, None)
        staging = job.staging
        if staging and not staging.sent.items() >= delivery.sent.items():
            from farside.state.build_once import key_of

            sent = {**staging.sent, **delivery.sent}
            job.staging = staging._replace(key=key_of(staging.key, sent), sent=sent)
        return delivery.ending

    def _on_staged(self, job: QueuedJob, problem: str | None) -> None:
        with self._isolated(job.record.id):
            if problem:
                self._end(job, endings.not_set_up(problem))
            else:
                self._advance(job)

    def _end(self, job: QueuedJob, ending: Status) -> None:
        """End the job's attempt, and go on to its retry if it has one."""
        end_attempt(job, ending)
        job.false_starts = 0
        self._advance(job)

    def _forget(self, id: str) -> None:
        """Take a job that has ended out of the queue, and send its notification."""
        debug(f"job {id}: it has ended, and leaves the queue")
        # Of a job that could not be read, only the outbox can tell whether it has one.
        if id not in self._jobs or self._jobs[id].record.spec.notify:
            self.outbox.send_due(id)
        with contextlib.suppress(OSError):
            discard(self._home.queue_entry(id))
        if job := self._jobs.pop(id, None):
            self._stagers.withdraw(job)
        self._deadlines.pop(id, None)
        self._undelivered.pop(id, None)
        self._retry_after_full_disk.pop(id, None)
        self._just_ended.append(id)
        self._changed(id)


def end_attempt(job: QueuedJob, ending: Status) -> None:
    """End an attempt that no runner will speak for, and decide whether it is retried."""
    status = endings.of_attempt(ending, job.progress.attempt, job.progress.usage)
    spec = job.record.spec
    most_memory = job.pool.memory // job.nodes_here
    resources = job.progress.resources(spec)
    is_cancelled = job.folder.cancelled()
    retry = policy.retry_with(spec, resources, status, most_memory, is_cancelled=is_cancelled)
    sequel = "no retry follows" if retry is None else "a retry follows"
    debug(f"job {job.record.id}: ending attempt {status.attempt} as {status.headline}; {sequel}")
    if retry is None and os.path.isdir(job.folder / WORK):
        _close_directory(job)
    _record_ending(job.folder, job.progress, ending, retry)


def _close_directory(job: QueuedJob) -> None:
    """Do for a job's files what its runner would have done at its end."""
    from farside.node.workdir.ending import close_directory
    from farside.state.log_frames import note

    home = os.path.dirname(os.path.dirname(job.folder.path))
    for remark in close_directory(home, job.folder, succeeded=False):
        with contextlib.suppress(OSError):
            log = job.folder / in_attempt(job.progress.attempt, OUTPUT)
            append(log, note(remark.text, is_urgent=remark.is_urgent))


def _record_agent_failure(folder: JobFolder, problem: Exception) -> None:
    """End a job for good with an error of the agent's, unless it has ended."""
    progress = folder.progress()
    if not progress.ended:
        cause = str(problem).rstrip(".") or type(problem).__name__
        ending = endings.not_set_up(f"The agent could not run it: {cause}.")
        _record_ending(folder, progress, ending, retry=None)


def _record_ending(
    folder: JobFolder, progress: Progress, ending: Status, retry: Options | None
) -> None:
    folder.make(in_attempt(progress.attempt))
    status = endings.of_attempt(ending, progress.attempt, progress.usage)
    folder.end(AGENT_EVENTS, status, retry)
