"""The agent's queue on a login node: it submits jobs, and follows them all with one listing."""

from __future__ import annotations

import contextlib
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from farside.backends.batch.node import cluster
from farside.backends.batch.node.assignment import (
    Assignment,
    batch_folder,
    jobs_of,
    latest_assignment,
    listed,
    native_id,
    refresh,
)
from farside.backends.batch.node.scheduler import BatchScheduler, ListedJob, Phase
from farside.backends.batch.node.submitter import BatchSubmitter
from farside.model import endings
from farside.model.debug_log import debug
from farside.model.errors import Error
from farside.model.presence import Active, Waiting
from farside.model.status import Status
from farside.node.agent.base_queue import BaseQueue
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.runner.heartbeat import may_be_running
from farside.state.files import discard, read_bytes, remove_tree
from farside.state.job_folder import CANCEL

# Seconds between listings: after a change, while a client waits, and otherwise.
_SOONEST = 2.0
_WATCHED = 10.0
_UNWATCHED = 60.0
# Seconds for which a job may be missing from the listing: one whose submit gave an id, and one
# whose submit did not. The latter is then repeated, and only one of the two would run.
_LISTING_DELAY = 5.0
_UNANSWERED = 15.0
_STUCK = 120.0  # Seconds past its grace, after which the scheduler is asked to end a job.
_LONGEST_STAY = 300.0  # Seconds for which an agent with nothing to do waits for more.
_BATCH_KEPT = 3600.0  # Seconds for which a batch's folder stays, though nothing of it is listed.


class _Listing(NamedTuple):
    """A call of `list_jobs` that is under way."""

    began: float
    answer: Future[list[ListedJob]]


def _batch_of(job: ListedJob) -> str:
    return job.name.rpartition(".")[2]


def _age(path: str) -> float:
    return time.time() - os.path.getmtime(path)


def _awaits_retry(job: QueuedJob, assignment: Assignment) -> bool:
    """Whether the assigned attempt has run, so that its absence from a listing is no mere delay."""
    attempt = job.folder.progress().attempt
    return attempt > assignment.attempt and not job.folder.claimed(attempt)


class BatchQueue(BaseQueue):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A slow scheduler must hold up no answer. With one thread, a listing or a cancel comes
        # after the submits that were begun before it.
        self._worker = ThreadPoolExecutor(1)
        self._scheduler_class = cluster.scheduler_class(self._home.cluster)
        self._title = self._scheduler_class.title
        self._submitter = BatchSubmitter(self._home, self._worker)
        self._unsent: dict[str, QueuedJob] = {}
        self._sent: dict[str, Assignment] = {}
        self._sent_since: dict[str, float] = {}  # When each of those was first known to be.
        self._to_cancel: list[Assignment] = []
        self._cancel_failed_at = 0.0  # The next listing shows what that has left.
        self._environment: dict[str, str] = {}  # That of the newest job.
        self._newest_arrival = 0
        self._wanted_until = 0.0
        self._is_name_checked = False
        self._listing: _Listing | None = None
        self._listing_problem = ""
        self._last_answer = time.monotonic()
        self._interval = _SOONEST
        self._listed: dict[tuple[str, int], ListedJob] = {}  # By batch and element.
        self._listed_at = 0.0
        self._requeued: set[tuple[str, int]] = set()  # Begun attempts that were listed as waiting.
        self._were_hopeless: set[str] = set()  # The scheduler's ids, as of the listing before.

    @property
    def _scheduler(self) -> BatchScheduler:
        return self._scheduler_class(self._environment)

    @property
    def needed(self) -> bool:
        """A job that the scheduler has, and that needs no retry or message, can do without us."""
        has_unsent = len(self._jobs) > len(self._sent)
        if has_unsent or self._deadlines or self._to_cancel or self._submitter.under_way:
            return True
        specs = (job.record.spec for job in self._jobs.values())
        has_sequel = any(spec.retries or spec.notify for spec in specs)
        return has_sequel or time.monotonic() < self._wanted_until

    def _advance(self, job: QueuedJob) -> None:
        id = job.record.id
        self._unsent.pop(id, None)
        self._wanted_until = time.monotonic() + min(job.keep_warm, _LONGEST_STAY)
        if job.arrived > self._newest_arrival:  # Its login is the least likely to have run out.
            self._environment = QueueEntry.read(self._home.queue_entry(id)).public_environment()
            self._newest_arrival = job.arrived
        job.progress = job.folder.progress()
        if job.progress.ended:
            self._forget(id)
            return
        assignment = None if job.released else latest_assignment(job.folder, job.progress.attempt)
        if assignment:
            self._sent[id] = assignment
            self._sent_since[id] = time.monotonic()
        elif self._prepare(job):
            self._unsent[id] = job

    def _forget(self, id: str) -> None:
        self._sent.pop(id, None)
        self._sent_since.pop(id, None)
        self._unsent.pop(id, None)
        self._submitter.try_again()
        if id in self._jobs and self._jobs[id].record.spec.notify:
            refresh(self._home.job(id))
        super()._forget(id)

    def _listed_as(self, assignment: Assignment) -> ListedJob | None:
        return self._listed.get((assignment.batch, assignment.element))

    def _presence(self, job: QueuedJob) -> Waiting | Active:
        assignment = self._sent.get(job.record.id)
        if not assignment:
            return self._submitter.why_held(job)
        row = self._listed_as(assignment)
        phase = row.phase if row else Phase.UNKNOWN
        if row and phase is Phase.PAUSED:
            native = f"{self._title} job {row.id}: {row.state}"
            return Waiting(f"Waiting for {self._title} to let it go on ({native}).", "paused")
        has_begun = job.folder.claimed(job.progress.attempt) and phase is not Phase.WAITING
        was_allocated = phase in (Phase.ALLOCATED, Phase.RUNNING) or phase.is_over
        if assignment.warm or has_begun or was_allocated:
            return Active()
        submit = self._submitter.under_way
        if submit and submit.batch == assignment.batch:
            return self._submitter.why_held(job)
        if self._listing_problem or not row:
            return Waiting(f"Waiting in {self._title}'s queue. {self._listing_problem}".strip())
        assert job.request is not None
        return Waiting(self._scheduler.why_waiting(row, job.request["needs"]))

    # Cancelling.

    def notice_cancel(self, id: str) -> None:
        """End a job that has not begun. A runner that has begun finds the request by itself."""
        job = self._jobs.get(id)
        assignment = self._sent.get(id)
        if not job:
            return
        with self._isolated(id):
            if not assignment:
                self._advance(job)
                return
            self._interval = _SOONEST
            job.progress = job.folder.progress()
            attempt = job.progress.attempt
            if not job.progress.ended and job.folder.claim(attempt):
                self._cancel_allocation(assignment)
                self._end(
                    job, job.folder.requested_ending() or endings.cancelled_unstarted(attempt)
                )

    def _cancel_allocation(self, assignment: Assignment) -> None:
        """Have it cancelled with the next round, unless it was another job's before."""
        if not assignment.warm:
            self._to_cancel.append(assignment)

    def _send_cancels(self, assignments: list[Assignment]) -> None:
        ids = []
        for assignment in assignments:
            row = self._listed_as(assignment)
            if id := (row.id if row else native_id(self._home, assignment)):
                ids.append(id)
        if not ids:
            return
        debug(f"cancelling {' '.join(ids)} in {self._title}")
        try:
            with cluster.reporting_bugs(self._title, "cancel"):
                self._scheduler.cancel(ids)
        except (Error, OSError) as problem:
            # The next listing shows what is left. Its ids may by then be other jobs'.
            debug(f"cancelling failed: {problem}")
            self._cancel_failed_at = time.monotonic()

    # Each round of the agent.

    def _place(self) -> None:
        # A runner removes its job's queue entry, so one look at the folder tells of every ending.
        for id in self._sent.keys() - set(os.listdir(self._home.queue)):
            self._forget(id)
        self.pause = min(0.5, 0.01 + len(self._sent) / 2000) if self.watched else 0.5
        if self._to_cancel:
            self._worker.submit(self._send_cancels, self._to_cancel)
            self._to_cancel = []  # Were this to fail, such a job would find its attempt claimed.
        # In this order: if the listing is done, then so is any earlier submit.
        is_listing_done = self._listing is not None and self._listing.answer.done()
        submit = self._submitter.under_way
        if submit and submit.answer.done():
            self._conclude_submit()
        self._keep_listing(is_listing_done)
        if self._unsent and not self._submitter.under_way:
            self._submit_more()
        if self._submitter.under_way:
            self.pause = min(self.pause, 0.02)

    def _keep_listing(self, is_done: bool) -> None:
        """Take a listing that is done, or begin one that is due."""
        longest = _WATCHED if self.watched or self._unsent else _UNWATCHED
        is_due = time.monotonic() > self._last_answer + min(self._interval, longest)
        is_needed = self._jobs or self._cancel_failed_at > self._listed_at
        if self._listing and is_done:
            listing = self._listing
            self._listing = None
            self._last_answer = time.monotonic()
            self._take_listing(listing)
        elif self._listing:
            self.pause = min(self.pause, 0.05)
        elif is_needed and is_due:
            self._listing = _Listing(time.monotonic(), self._worker.submit(self._list_jobs))
            self._interval = min(1.5 * self._interval, _UNWATCHED)

    def _submit_more(self) -> None:
        groups_sent = [self._jobs[id].record.group for id in self._sent]
        jobs = [job for id, job in self._unsent.items() if id not in self._retry_after_full_disk]
        for job in self._submitter.hand_over(jobs, groups_sent, self._isolated):
            with self._isolated(job.record.id):
                job.released = False
                self._interval = _SOONEST
                self._advance(job)
            self._changed(job.record.id)

    def _conclude_submit(self) -> None:
        submit = self._submitter.under_way
        assert submit is not None
        not_taken, refusal = self._submitter.conclude(self._unsent.values())
        for job in not_taken:
            id = job.record.id
            if id not in self._sent or self._sent[id].batch != submit.batch:
                continue
            with self._isolated(id):
                self._release(job)
                if refusal:
                    self._end(job, endings.not_set_up(f"{self._title} refused it. {refusal}"))
                else:
                    self._advance(job)
        for job in submit.jobs:
            self._changed(job.record.id)

    # What a listing shows.

    def _list_jobs(self) -> list[ListedJob]:
        if not self._is_name_checked:
            cluster.check_name(self._home.cluster, self._scheduler)
            self._is_name_checked = True
        with cluster.reporting_bugs(self._title, "list_jobs"):
            return [row._replace(phase=Phase(row.phase)) for row in self._scheduler.list_jobs()]

    def _take_listing(self, listing: _Listing) -> None:
        try:
            rows = listing.answer.result()
        except (Error, OSError) as problem:  # That says nothing of the jobs.
            self._listing_problem = str(problem)
            return
        batches = set(listed(f"{self._home.cluster}/batches"))
        self._listed = {(_batch_of(row), row.element): row for row in rows}
        self._find_renamed([row for row in rows if _batch_of(row) not in batches])
        self._listing_problem = ""
        self._listed_at = listing.began
        self._submitter.try_again()
        for id, assignment in list(self._sent.items()):
            with self._isolated(id):
                self._check(self._jobs[id], assignment)
        self._were_hopeless = {row.id for row in rows if row.cure}
        self._cancel_strays(batches)
        self._remove_old_batches(batches)

    def _find_renamed(self, foreign: list[ListedJob]) -> None:
        """Find jobs by id, but only among those of no batch: a crash may give an id out again."""
        by_id = {row.id: row for row in foreign}
        for assignment in self._sent.values():
            if self._listed_as(assignment):
                continue
            if row := by_id.get(native_id(self._home, assignment) or ""):
                self._listed[assignment.batch, assignment.element] = row

    def _cancel_strays(self, batches: set[str]) -> None:
        """Cancel what waits for a job that has ended: a cancel failed, or a crash requeued it."""
        followed = {(each.batch, each.element) for each in self._sent.values()}
        unfinished = set(os.listdir(self._home.queue))  # Another login node's jobs are here too.
        for (batch, element), row in self._listed.items():
            if (
                row.phase is not Phase.WAITING
                or batch not in batches
                or (batch, element) in followed
            ):
                continue
            with contextlib.suppress(OSError, ValueError):
                if jobs_of(self._home, batch)[element] not in unfinished:
                    self._to_cancel.append(Assignment(0, batch, element, warm=False, staged={}))

    def _remove_old_batches(self, batches: set[str]) -> None:
        live = {batch for batch, _ in self._listed} | {each.batch for each in self._sent.values()}
        for batch in batches - live:
            folder = batch_folder(self._home, batch)
            with contextlib.suppress(OSError):
                if _age(folder) > _BATCH_KEPT:  # Else another login node may be submitting it.
                    remove_tree(folder)

    def _check(self, job: QueuedJob, assignment: Assignment) -> None:
        row = self._listed_as(assignment)
        if row and not row.phase.is_over:
            self._check_live(job, assignment, row)
            return
        # It may have been submitted since the listing, or another login node's agent may be at it.
        is_unanswered = not row and not native_id(self._home, assignment)
        patience = _UNANSWERED if is_unanswered else _LISTING_DELAY
        missing_for = self._listed_at - self._sent_since[job.record.id]
        if row or missing_for >= patience or (missing_for > 0 and _awaits_retry(job, assignment)):
            never_arrived = is_unanswered or (not row and self._was_forgotten(job, assignment))
            self._check_gone(job, assignment, row, never_arrived=never_arrived)

    def _was_forgotten(self, job: QueuedJob, assignment: Assignment) -> bool:
        """A scheduler that crashes forgets its last submits. One that had ended would be listed."""
        is_recent = abs(_age(assignment.path(job.folder))) < self._scheduler.lists_ended_for
        return is_recent and not os.path.exists(assignment.log(self._home))

    def _check_gone(
        self, job: QueuedJob, assignment: Assignment, row: ListedJob | None, *, never_arrived: bool
    ) -> None:
        """Submit again or end a job whose allocation is over, or is not listed."""
        if self._follow_newer_assignment(job, assignment):
            return
        progress = job.progress
        has_begun = job.folder.claimed(progress.attempt)
        if progress.ended or (progress.attempt > assignment.attempt and not has_begun):
            self._release(job)
            self._advance(job)
            return
        should_be_listed = self._scheduler.lists_ended_for > 0
        if not row and should_be_listed and may_be_running(job.folder, job.progress):
            return  # The scheduler has crashed and forgotten it. A retry would run beside it.
        deserves_another = never_arrived
        if not has_begun and row and row.phase is Phase.FAILED and job.false_starts < 2:
            job.false_starts += 1  # On a full disk, the scheduler cannot even make its log.
            deserves_another = not read_bytes(assignment.log(self._home), size=1)
        if not has_begun and (assignment.warm or deserves_another):
            debug(f"job {job.record.id}: it never began, and is submitted again")
            discard(assignment.path(job.folder))
            self._release(job)
            self._advance(job)
            return
        ending = self._ending(job, assignment, row)
        if not has_begun and not job.folder.claim(progress.attempt):
            return  # It has just begun after all.
        listed_ids = {each.id for each in self._listed.values()}
        if not row and native_id(self._home, assignment) not in listed_ids:
            self._cancel_allocation(assignment)  # In case it does run, unlisted.
        self._release(job)
        self._end(job, ending)

    def _release(self, job: QueuedJob) -> None:
        """Stop following a job's allocation. If the job goes on, it is submitted again."""
        del self._sent[job.record.id]
        job.released = True

    def _follow_newer_assignment(self, job: QueuedJob, assignment: Assignment) -> bool:
        """Read a job's progress anew, and follow any allocation that another agent has given it.

        True if there is one. What the listing says of the earlier allocation is then of no account.
        """
        refresh(job.folder)
        job.progress = job.folder.progress()
        if job.progress.ended or latest_assignment(job.folder, job.progress.attempt) == assignment:
            return False
        del self._sent[job.record.id]
        self._advance(job)
        return True

    def _check_live(self, job: QueuedJob, assignment: Assignment, row: ListedJob) -> None:
        if row.phase is Phase.PAUSED:  # It has had its turn, so `queue_timeout` is over.
            self._deadlines.pop(job.record.id, None)
        if job.folder.cancelled():  # Its runner cannot hear that, or is stuck.
            if row.phase is not Phase.RUNNING or self._is_stuck(job):
                self._to_cancel.append(assignment)
        elif row.phase is Phase.WAITING and row.cure:
            self._check_hopeless(job, assignment, row)
        elif row.phase is Phase.WAITING:
            self._check_requeued(job, assignment)

    def _check_hopeless(self, job: QueuedJob, assignment: Assignment, row: ListedJob) -> None:
        """End a job that can never start, once two listings in a row have said so."""
        if self._follow_newer_assignment(job, assignment):
            return
        if row.id not in self._were_hopeless or job.progress.ended:
            self._interval = _SOONEST
        elif job.folder.claim(job.progress.attempt):
            self._cancel_allocation(assignment)
            cause = f"{self._title} would never start it ({row.reason})."
            self._end(job, endings.not_set_up(f"{cause} {row.cure}"))
        else:
            self._check_requeued(job, assignment)

    def _is_stuck(self, job: QueuedJob) -> bool:
        """Whether a job that was cancelled should have stopped long ago."""
        waited = _age(job.folder / CANCEL)
        if waited <= _STUCK:
            return False
        try:
            grace = QueueEntry.read(self._home.queue_entry(job.record.id)).grace
        except FileNotFoundError:  # Its runner has finished.
            return True
        return waited > _STUCK + grace

    def _check_requeued(self, job: QueuedJob, assignment: Assignment) -> None:
        """End an attempt that has begun, once two listings show it as waiting and it is silent."""
        job.progress = job.folder.progress()
        attempt = job.record.id, job.progress.attempt
        if job.progress.ended or not job.folder.claimed(job.progress.attempt):
            return
        if attempt not in self._requeued:  # It may have begun since the listing.
            self._requeued.add(attempt)
            self._interval = _SOONEST
            return
        if self._follow_newer_assignment(job, assignment):
            return
        has_moved_on = job.progress.ended or (job.record.id, job.progress.attempt) != attempt
        if has_moved_on:
            return
        if may_be_running(job.folder, job.progress):
            return  # The scheduler has crashed and forgotten that it began.
        self._end(job, self._ending(job, assignment, None))
        if job.progress.ended:
            self._to_cancel.append(assignment)

    def _ending(self, job: QueuedJob, assignment: Assignment, row: ListedJob | None) -> Status:
        """Why an attempt ended whose runner has not said."""
        title = self._title
        has_begun = job.folder.claimed(job.progress.attempt)
        if job.folder.cancelled():
            return endings.cancelled()
        if row and row.phase is Phase.CANCELLED and not has_begun:
            return endings.cancelled(
                f"Cancelled in {title} before it began: by a user, or by a node that could not "
                "launch it."
            )
        log = read_bytes(assignment.log(self._home)).decode(errors="replace")[-4000:]
        memory = job.need.resources.memory or 0
        ending = self._scheduler.ending(row.state, memory) if row else None
        if ending := ending or cluster.ending_in_log(self._scheduler, log, memory):
            return ending
        if has_begun:
            return endings.lost("Its runner vanished.")
        if not row and not os.path.exists(assignment.log(self._home)):
            return endings.not_set_up(
                f"{title} no longer lists it, and it left no log: it was cancelled there while it "
                "waited, or the nodes do not share farside's folder."
            )
        last_line = log.strip().rpartition("\n")[2]
        cause = last_line or "it printed nothing; check that the nodes share farside's folder"
        return endings.not_set_up(f"Its batch script ended before the job began: {cause}.")
