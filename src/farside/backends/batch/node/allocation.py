"""What an allocation runs: its job, and while it is kept warm any others that it is given."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import time

from farside.backends.batch.node import cluster
from farside.backends.batch.node.assignment import jobs_of, latest_assignment, listed, refresh
from farside.backends.batch.node.idle import IdleAllocation, kind_of
from farside.backends.batch.node.scheduler import BatchScheduler
from farside.backends.batch.node.secondary_node import Step, enter_allocation, other_nodes, share_of
from farside.model import endings
from farside.model.backoff import pause_after
from farside.model.errors import TargetError
from farside.model.policy import is_retried
from farside.model.status import Reason, Status
from farside.model.stored import from_fields
from farside.node.agent.attempt_loop import run_attempt, terminate_runner
from farside.node.agent.base_queue import end_attempt
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.launcher import Launcher
from farside.node.agent.outbox import Outbox
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.agent.runner_main import isolation_of, launch_of
from farside.node.machine import usable_cores
from farside.node.runner.heartbeat import may_be_running
from farside.state.disk_full import retry_while_full
from farside.state.files import discard, read_bytes
from farside.state.home import Home
from farside.state.staging_spec import Staged

_LEAD = 30  # Seconds beyond its grace, by which a job that can go on is stopped ahead of the limit.
_FOR_EVER = 1e9  # Seconds.
_EARLIER_START_PAUSE = 1.0  # Seconds between looks at a runner of another allocation.
_RENAME_DELAY = 60.0  # Seconds in which NFS shows the new name of a file whose old one has gone.


class Allocation:
    """The process that the batch script becomes."""

    def __init__(self, home: Home, scheduler: BatchScheduler, batch: str) -> None:
        self._home = home
        self._scheduler = scheduler
        self._batch = batch
        self._element = scheduler.own_element()
        self._launcher = Launcher(home, ForkserverPool(home, None))
        self._log = ""
        self._began = time.time()
        self._ends: float | None = None  # Asked for only if it is kept warm.
        self._running: QueuedJob | None = None
        self._is_stopping = False
        self._has_told_runner = False  # To stop.
        self._stop_at = math.inf  # When to stop the job ahead of the time limit.
        self._has_stopped_early = False
        # The scheduler kills all once this process has gone.
        for number in scheduler.stop_signals:
            signal.signal(number, self._on_stop_signal)
        for number in scheduler.ignored_signals:
            signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, this is not inherited.

    def _on_stop_signal(self, *_: object) -> None:
        is_first = not self._is_stopping
        self._is_stopping = True
        if is_first:
            self._note_state()
        if self._running:
            self._has_told_runner = terminate_runner(self._running.folder)

    def _note_state(self) -> None:
        """Say in the batch log why the scheduler is stopping this, for the runner and the agent."""
        with contextlib.suppress(TargetError, OSError):
            if state := self._scheduler.state_at_stop():
                os.write(sys.stdout.fileno(), f"{cluster.STOPPED_IN_STATE}{state}\n".encode())

    def serve(self) -> None:
        ids = jobs_of(self._home, self._batch)
        if self._element not in range(len(ids)):
            sys.exit(f"own_element gave {self._element!r} in a batch of {len(ids)}; count from 0")
        # Any other element of an array would only keep those after it waiting.
        may_stay = self._element == len(ids) - 1
        id: str | None = ids[self._element]
        while id and (job := self._take(id)):
            spec = job.record.spec
            if spec.keep_warm and self._ends is None:
                self._ends = time.time() + self._time_left()
            self._running = job
            has_ended = self._run(job)
            self._running = None
            if spec.notify and job.folder.progress().ended:
                Outbox.of_agent(self._home).send_or_delegate(id, patience=5)
            id = self._wait_for_another(job) if has_ended and spec.keep_warm and may_stay else None

    def _take(self, id: str) -> QueuedJob | None:
        """The job, unless it has ended or is no longer this allocation's.

        A scheduler that has crashed may start an allocation twice. The later then waits.
        """
        while (job := self._assigned(id)) and may_be_running(job.folder, job.progress):
            if self._is_stopping:
                return None
            time.sleep(_EARLIER_START_PAUSE)
        if not job:
            return None
        if not job.progress.ended and job.folder.claimed(job.progress.attempt):
            # The scheduler has requeued it, and its runner had no time to say why.
            ending = cluster.ending_in_log(self._scheduler, self._read_log()[-1000:], memory=0)
            self._end(job, ending or endings.lost("Its node failed."))
        return None if job.progress.ended else job

    def _assigned(self, id: str) -> QueuedJob | None:
        """The job as its files now have it, if it is in the queue and is this allocation's."""
        folder = self._home.job(id)
        refresh(folder)
        listed(self._home.queue)
        if not os.path.exists(self._home.queue_entry(id)) or folder.cancelled():
            return None
        job = QueuedJob.of(folder, QueueEntry.read(self._home.queue_entry(id)))
        job.pool = job.pool._replace(cores=tuple(usable_cores()))
        job.progress = folder.progress()
        assignment = latest_assignment(folder, job.progress.attempt)
        if not assignment or (assignment.batch, assignment.element) != (self._batch, self._element):
            return None  # It was submitted again, and is that one's.
        job.staged = from_fields(Staged, assignment.staged)
        self._log = assignment.log(self._home)
        return job

    def _read_log(self) -> str:
        return read_bytes(self._log).decode(errors="replace")

    def _end(self, job: QueuedJob, ending: Status) -> None:
        retry_while_full(lambda: end_attempt(job, ending))
        job.progress = job.folder.progress()
        if job.progress.ended:
            discard(self._home.queue_entry(job.record.id))

    def _fail_unless_begun(self, job: QueuedJob, attempt: int, message: str) -> None:
        if retry_while_full(lambda: job.folder.claim(attempt)):
            self._end(job, endings.not_set_up(message))

    def _run(self, job: QueuedJob) -> bool:
        """Run an attempt, and say whether the job is over. The agent explains a killed runner."""
        attempt = job.progress.attempt
        self._stop_at = self._time_to_stop(job)
        self._has_stopped_early = False
        try:
            share = share_of(job, self._scheduler, self._log)
        except TargetError as problem:
            self._fail_unless_begun(job, attempt, str(problem))
            return False
        with other_nodes(self._home, self._scheduler, job, self._log) as step:
            ending = run_attempt(
                self._launcher,
                job,
                share,
                is_called_off=lambda: self._is_stopping or job.folder.cancelled(),
                tick=lambda: self._tick(job, attempt, step),
            )
            if ending:
                self._end(job, ending)
                return False
        progress = job.folder.progress()
        if self._has_stopped_early and not progress.ended and progress.attempt > attempt:
            with contextlib.suppress(TargetError):  # The agent then submits it again.
                self._scheduler.requeue()
        return progress.ended is not None

    def _tick(self, job: QueuedJob, attempt: int, step: Step | None) -> None:
        listed(job.folder.path)  # So that the runner sees a request to cancel.
        if self._is_stopping and not self._has_told_runner:  # It had not begun at the signal.
            self._has_told_runner = terminate_runner(job.folder)
        self._keep_time(job)
        if step and not job.folder.claimed(attempt) and not step.keep_going():
            output = step.output().strip()[-300:]
            self._fail_unless_begun(job, attempt, f"Its other nodes failed: {output}")

    # The time limit. A scheduler's own stop leaves too little time to save, and requeues nothing.

    def _time_left(self) -> float:
        """0 if the scheduler does not say."""
        try:
            return min(self._scheduler.time_left(), _FOR_EVER)
        except TargetError:
            return 0

    def _grace(self, job: QueuedJob) -> float:
        return QueueEntry.read(self._home.queue_entry(job.record.id)).grace

    def _time_to_stop(self, job: QueuedJob) -> float:
        spec = job.record.spec
        if not is_retried(spec, Reason.PREEMPTED, job.progress.attempt):
            return math.inf
        left = self._time_left()
        grace = self._grace(job)
        if not left or left > (spec.timeout or math.inf) + grace:
            return math.inf
        return time.monotonic() + max(left - grace - _LEAD, left / 2)

    def _keep_time(self, job: QueuedJob) -> None:
        if time.monotonic() <= self._stop_at or not job.folder.progress().started:
            return
        if self._time_left() > 2 * (self._grace(job) + _LEAD):  # It has been given more.
            self._stop_at = self._time_to_stop(job)
            return
        self._stop_at = math.inf
        self._has_stopped_early = True
        with contextlib.suppress(OSError):  # The stop cannot wait for a full disk.
            os.write(sys.stdout.fileno(), f"{cluster.NEARLY_OUT_OF_TIME}\n".encode())
        terminate_runner(job.folder)

    def _wait_for_another(self, last: QueuedJob) -> str | None:
        """Stay warm, and return the next job that is given to this allocation."""
        assert self._ends is not None
        half_way = (self._began + self._ends) / 2
        idle = IdleAllocation(
            kind_of(last), self._batch, self._element, round(self._ends), round(half_way)
        )
        idle.offer(self._home)
        since = time.monotonic()
        give_up_at = math.inf
        while time.monotonic() < give_up_at:
            if job := idle.receive(self._home):
                return None if self._is_stopping else job
            waited = time.monotonic() - since
            if self._is_stopping or waited > last.keep_warm:
                if idle.withdraw(self._home):
                    return None
                give_up_at = min(give_up_at, time.monotonic() + _RENAME_DELAY)
            time.sleep(pause_after(waited, shortest=0.01, longest=0.1, share=0.001))
        return None


def _exec_beside(home: Home, job: str, command: list[str], *, terminal: bool) -> None:
    """Become the command of `farside exec`, in the job's allocation."""
    from farside.node.isolation.beside import program_beside

    grant = home.job(job).progress().granted or {}
    isolation = isolation_of(launch_of(home, job, grant), grant)
    program = program_beside(isolation, command, terminal=terminal)
    os.chdir(program.cwd)
    os.execvpe(program.words[0], program.words, program.environment)


def main() -> None:
    """Takes a home, and then a batch; or a job, whether it has a terminal, and a command."""
    path, *arguments = sys.argv[1:]
    home = Home(path)
    scheduler = enter_allocation(home)
    if len(arguments) == 1:
        Allocation(home, scheduler, batch=arguments[0]).serve()
    else:
        job, terminal, *command = arguments
        _exec_beside(home, job, command, terminal=bool(terminal))
