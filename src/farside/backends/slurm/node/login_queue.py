"""The agent's queue on a login node: it feeds jobs to Slurm, and follows all with one query."""

from __future__ import annotations

import contextlib
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from farside.backends.slurm.node import states
from farside.backends.slurm.node.assignment import (
    Assignment,
    batch_folder,
    jobs_of,
    latest_assignment,
    listed,
    refresh,
    slurm_id,
)
from farside.backends.slurm.node.site import ask, check_cluster, squeue
from farside.backends.slurm.node.submitter import BatchSubmitter
from farside.model import endings
from farside.model.errors import TargetError, Unreachable
from farside.model.status import Status
from farside.node.agent.base_queue import BaseQueue
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.state.files import discard, read_bytes, remove_tree
from farside.state.job_folder import CANCEL

_SOONEST, _WATCHED, _UNWATCHED = 2.0, 10.0, 60.0  # Seconds between queries.
# Seconds after which a submit that Slurm does not list is repeated. Only one of the two would run.
_UNANSWERED = 15.0
_REMEMBERED = 120.0  # Seconds for which Slurm is taken to list a job that has ended.


class _Row(NamedTuple):
    id: str
    state: str
    reason: str


class Queue(BaseQueue):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A slow controller must hold up no answer. With one thread, a listing or a scancel comes
        # after the submits that were begun before it.
        self._asker = ThreadPoolExecutor(1)
        self._submitter = BatchSubmitter(self._home, self._asker)
        self._unsent: dict[str, QueuedJob] = {}
        self._sent: dict[str, Assignment] = {}
        self._since: dict[str, float] = {}  # When each of those was first known to be.
        self._rows: dict[tuple[str, int], _Row] = {}
        self._doomed: list[Assignment] = []  # For one scancel.
        self._scancel_failed = self._listed = 0.0  # When; the next listing shows what it left.
        self._environment: dict[str, str] = {}
        self._newest = 0
        self._problem = ""
        self._asked, self._interval = time.monotonic(), _SOONEST
        self._wanted_until = 0.0
        self._query: tuple[float, Future[str]] | None = None
        self._checked = False
        self._requeued: set[tuple[str, int]] = set()  # Begun attempts that were listed as pending.

    @property
    def needed(self) -> bool:
        """A job that Slurm has, and that needs no retry or message, can do without the agent."""
        unsettled = len(self._jobs) > len(self._sent) or self._deadlines or self._doomed
        specs = (job.record.spec for job in self._jobs.values())
        awaited = any(spec.retries or spec.notify for spec in specs)
        awaited = awaited or time.monotonic() < self._wanted_until
        return bool(unsettled or awaited or self._submitter.submit)

    def _advance(self, job: QueuedJob) -> None:
        id = job.record.id
        self._unsent.pop(id, None)
        self._wanted_until = time.monotonic() + min(job.keep_warm, 300)
        if job.arrived > self._newest:  # Its login is the least likely to have run out.
            self._environment = QueueEntry.read(self._home.queue_entry(id)).public_environment()
            self._newest = job.arrived
        job.progress = job.folder.progress()
        if job.progress.ended:
            self._forget(id)
        elif not job.released and (
            assignment := latest_assignment(job.folder, job.progress.attempt)
        ):
            self._sent[id], self._since[id] = assignment, time.monotonic()
        elif self._prepare(job):
            self._unsent[id] = job

    def _presence(self, job: QueuedJob) -> str | bool:
        if not (assignment := self._sent.get(job.record.id)):
            return self._submitter.why_held(job)
        row, submit = self._row(assignment), self._submitter.submit
        begun = job.folder.claimed(job.progress.attempt) and not (
            row and row.state in states.WAITING
        )
        if row and row.state in states.PAUSED:
            return states.why_paused(row.id, row.state)
        if assignment.warm or begun or (row and row.state in (*states.HOLDING, *states.OVER)):
            return True
        if submit and submit.batch == assignment.batch:
            return self._submitter.why_held(job)
        if self._problem or not row:
            return f"Waiting in Slurm's queue. {self._problem}".strip()
        assert job.request is not None
        return states.why_waiting(*row, job.request["needs"])

    def _row(self, assignment: Assignment) -> _Row | None:
        return self._rows.get((assignment.batch, assignment.element))

    def withdraw(self, id: str) -> bool:
        return not states.is_paused(self.observe(id)) and super().withdraw(id)

    def notice_cancel(self, id: str) -> None:
        """A runner that has begun finds the request by itself."""
        job, assignment = self._jobs.get(id), self._sent.get(id)
        with self._isolated(id):
            if job and not assignment:
                self._advance(job)
            elif job and assignment:
                self._interval = _SOONEST
                job.progress = job.folder.progress()
                if not job.progress.ended and job.folder.claim(job.progress.attempt):
                    self._doom(assignment)
                    self._end(
                        job,
                        job.folder.verdict() or endings.cancelled_unstarted(job.progress.attempt),
                    )

    def _doom(self, assignment: Assignment) -> None:
        if not assignment.warm:
            self._doomed.append(assignment)

    def _scancel(self, doomed: list[Assignment]) -> None:
        rows = zip(doomed, map(self._row, doomed))
        ids = (row.id if row else slurm_id(self._home, assignment) for assignment, row in rows)
        if known := list(filter(None, ids)):
            try:
                ask(["scancel", "--quiet", *known], self._environment)
            except Unreachable:  # Not to be repeated by id: a crash may give that to another.
                self._scancel_failed = time.monotonic()

    def _place(self) -> None:
        # A runner removes its job's queue entry, so one listing tells of every ending.
        for id in self._sent.keys() - set(os.listdir(self._home.queue)):
            self._forget(id)
        self.pause = min(0.5, 0.01 + len(self._sent) / 2000) if self.watched else 0.5
        if self._doomed:
            self._asker.submit(self._scancel, self._doomed)
            self._doomed = []  # Were this to fail, such a job would find its attempt claimed.
        answered = self._query and self._query[1].done()  # Then so is any earlier submit.
        if self._submitter.submit and self._submitter.submit.answer.done():
            self._conclude()
        longest = _WATCHED if self.watched or self._unsent else _UNWATCHED
        due = time.monotonic() > self._asked + min(self._interval, longest)
        if self._query and answered:
            (began, answer), self._query, self._asked = self._query, None, time.monotonic()
            self._follow(began, answer)
        elif self._query:
            self.pause = min(self.pause, 0.05)
        elif (self._jobs or self._scancel_failed > self._listed) and due:
            self._query = time.monotonic(), self._asker.submit(self._list)
            self._interval = min(1.5 * self._interval, _UNWATCHED)
        if self._unsent and not self._submitter.submit:
            self._feed()
        if self._submitter.submit:
            self.pause = min(self.pause, 0.02)

    def _feed(self) -> None:
        running = [self._jobs[id].record.group for id in self._sent]
        jobs = [job for id, job in self._unsent.items() if id not in self._cramped]
        for job in self._submitter.feed(jobs, running, self._isolated):
            with self._isolated(job.record.id):
                job.released, self._interval = False, _SOONEST
                self._advance(job)
            self._changed(job.record.id)

    def _conclude(self) -> None:
        assert self._submitter.submit is not None
        batch, jobs = self._submitter.submit.batch, self._submitter.submit.jobs
        returned, problem = self._submitter.conclude(self._unsent.values())
        for job in returned:
            id = job.record.id
            if id in self._sent and self._sent[id].batch == batch:
                with self._isolated(id):
                    del self._sent[id]
                    job.released = True
                    if problem:
                        self._end(job, endings.not_set_up(f"Slurm refused it. {problem}"))
                    else:
                        self._advance(job)
        for job in jobs:
            self._changed(job.record.id)

    def _list(self) -> str:
        if not self._checked:
            check_cluster(self._home.cluster, self._environment)
            self._checked = True
        query = ["--all", "--array", "--states=all", "--format=%i|%K|%T|%r|%j"]
        return squeue([f"--user={os.getuid()}", *query], self._environment, patience=300)

    def _follow(self, began: float, answer: Future[str]) -> None:
        try:
            rows = [
                line.split("|", 4) for line in answer.result().splitlines() if line.count("|") > 3
            ]
        except TargetError as problem:  # That says nothing of the jobs.
            self._problem = str(problem)
            return
        by_id = {id: _Row(id, state, reason) for id, _, state, reason, _ in rows}
        self._rows = {
            (name.rpartition(".")[2], int(element) if element.isdecimal() else 0): by_id[id]
            for id, element, _, _, name in rows
        }
        # Someone may have renamed it. After a crash, its id may also have gone to another batch.
        batches = set(listed(f"{self._home.cluster}/batches"))
        others = {id: by_id[id] for id, *_, name in rows if name.rpartition(".")[2] not in batches}
        for assignment in self._sent.values():
            key = assignment.batch, assignment.element
            if key not in self._rows and (
                row := others.get(slurm_id(self._home, assignment) or "")
            ):
                self._rows[key] = row
        self._problem, self._listed = "", began
        self._submitter.try_again()
        for id, assignment in list(self._sent.items()):
            with self._isolated(id):
                self._check(self._jobs[id], assignment, began)
        self._doom_strays(batches)
        live = {batch for batch, _ in self._rows} | {each.batch for each in self._sent.values()}
        for batch in batches - live:
            with contextlib.suppress(OSError):  # Unless another login node is just submitting it.
                if os.path.getmtime(folder := batch_folder(self._home, batch)) < time.time() - 3600:
                    remove_tree(folder)

    def _doom_strays(self, batches: set[str]) -> None:
        """What waits for a job that has ended: scancel failed, or a crash requeued it."""
        followed = {(each.batch, each.element) for each in self._sent.values()}
        queue_entries = set(os.listdir(self._home.queue))  # Another login node's jobs have one too.
        for (batch, element), row in self._rows.items():
            if (
                row.state in states.WAITING
                and batch in batches
                and (batch, element) not in followed
            ):
                with contextlib.suppress(OSError, ValueError):
                    if jobs_of(self._home, batch)[element] not in queue_entries:
                        self._doomed.append(Assignment(0, batch, element, False, {}))

    def _check(self, job: QueuedJob, assignment: Assignment, listed_at: float) -> None:
        row, folder = self._row(assignment), job.folder
        if row and row.state not in states.OVER:
            return self._check_live(job, assignment, row)
        # It may have been submitted since the listing, or another login node's agent may be at it.
        doubtful = not row and not slurm_id(self._home, assignment)
        if not row and listed_at - self._since[job.record.id] < (_UNANSWERED if doubtful else 5):
            return None
        # A controller that crashes forgets its last submits. One that had ended would be listed.
        young = abs(time.time() - os.path.getmtime(assignment.path(folder))) < _REMEMBERED
        doubtful |= not row and young and not os.path.exists(assignment.log(self._home))
        refresh(folder)
        progress = job.progress = folder.progress()
        del self._sent[job.record.id]
        job.released, claimed = True, folder.claimed(progress.attempt)
        if progress.ended or (progress.attempt > assignment.attempt and not claimed):
            return self._advance(job)
        if not claimed and row and row.state == "FAILED" and job.false_starts < 2:
            job.false_starts += 1  # On a full disk, Slurm cannot even make its log.
            doubtful = not read_bytes(assignment.log(self._home), size=1)
        if not claimed and (assignment.warm or doubtful):
            discard(assignment.path(folder))
            return self._advance(job)
        if not row and slurm_id(self._home, assignment) not in {r.id for r in self._rows.values()}:
            self._doom(assignment)  # In case it does run, unlisted.
        return self._end(job, self._ending(job, assignment, row.state if row else ""))

    def _check_live(self, job: QueuedJob, assignment: Assignment, row: _Row) -> None:
        folder = job.folder
        if row.state in states.PAUSED:  # It has had its turn, so `queue_timeout` is over.
            self._deadlines.pop(job.record.id, None)
        if folder.cancelled():  # Its runner cannot hear that, or is stuck.
            if row.state != "RUNNING" or os.path.getmtime(folder / CANCEL) < time.time() - 120:
                self._doomed.append(assignment)
        elif row.state in states.WAITING:
            job.progress = folder.progress()
            attempt = job.record.id, job.progress.attempt
            if attempt in self._requeued and not job.progress.ended:  # It began before the listing.
                self._end(job, self._ending(job, assignment, ""))
                if job.progress.ended:
                    self._doomed.append(assignment)
            elif folder.claimed(job.progress.attempt):
                self._requeued.add(attempt)
                self._interval = _SOONEST

    def _ending(self, job: QueuedJob, assignment: Assignment, state: str) -> Status:
        if job.folder.cancelled():
            return endings.cancelled()
        if state == "CANCELLED" and not job.folder.claimed(job.progress.attempt):
            return endings.cancelled(states.CANCELLED_EARLY)
        log = read_bytes(assignment.log(self._home)).decode(errors="replace")[-4000:]
        memory = job.need.resources.memory or 0
        if ending := states.ending(state, memory) or states.ending(states.state_in(log), memory):
            return ending
        if job.folder.claimed(job.progress.attempt):
            return endings.lost("Its runner vanished.")
        if not state and not os.path.exists(assignment.log(self._home)):  # Past `MinJobAge`.
            return endings.not_set_up(
                "Slurm no longer lists it, and it left no log: it was cancelled there while it "
                "waited, or the nodes do not share farside's folder."
            )
        last = log.strip().rpartition("\n")[2]
        cause = last or "it printed nothing; check that the nodes share farside's folder"
        return endings.not_set_up(f"Its batch script ended before the job began: {cause}.")

    def _forget(self, id: str) -> None:
        self._sent.pop(id, None)
        self._since.pop(id, None)
        self._unsent.pop(id, None)
        self._submitter.try_again()
        if id in self._jobs and self._jobs[id].record.spec.notify:
            refresh(self._home.job(id))
        super()._forget(id)
