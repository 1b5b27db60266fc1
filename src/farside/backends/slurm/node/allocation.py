"""What an allocation runs: its job, and while it is kept warm any others that it is given."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import sys
import time
from collections.abc import Mapping

from farside.backends.slurm.node import states
from farside.backends.slurm.node.assignment import jobs_of, latest_assignment, listed, refresh
from farside.backends.slurm.node.secondary_node import other_nodes, share_of, tell_runner
from farside.backends.slurm.node.site import ask, seconds_of, squeue
from farside.backends.slurm.node.submitter import kind_of
from farside.model import endings
from farside.model.errors import TargetError
from farside.model.status import Reason, Status
from farside.model.stored import from_fields
from farside.node.agent.base_queue import end_attempt
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.launcher import Launcher
from farside.node.agent.outbox import Outbox
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.agent.runner_main import isolation_of, launch_of
from farside.node.machine import usable_cores
from farside.state.disk_full import with_room
from farside.state.files import append, discard, read_bytes
from farside.state.home import Home
from farside.state.staging_spec import Staged

_LEAD = 30  # Seconds beyond its grace, by which a job that can go on is stopped ahead of the limit.


def own_id(environment: Mapping[str, str]) -> str:
    """The SLURM_JOB_ID of an array's last element is the array's, and so names all the others."""
    if "SLURM_ARRAY_JOB_ID" in environment:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(environment)
    return environment["SLURM_JOB_ID"]


class Allocation:
    def __init__(self, home: Home, batch: str) -> None:
        self._home, self._batch = home, batch
        self._element = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
        self._launcher = Launcher(home, ForkserverPool(home, None))
        self._began, self._ends = time.time(), 0.0
        self._stopping = False
        self._stop_at = math.inf  # Negative once it has.
        self._running: QueuedJob | None = None
        signal.signal(signal.SIGTERM, self._stop)  # Slurm kills all once this process has gone.

    def _stop(self, *_: object) -> None:
        self._stopping = True
        if self._running:
            tell_runner(self._running)

    def serve(self) -> None:
        ids = jobs_of(self._home, self._batch)
        id: str | None = ids[self._element]
        while id and (job := self._take(id)):
            if job.record.spec.keep_warm and not self._ends:
                self._ends = time.time() + self._time_left()
            self._running = job
            over, self._running = self._run(job), None
            if job.record.spec.notify and job.folder.progress().ended:
                Outbox.of_agent(self._home).send_or_delegate(id, patience=5)
            # Any other element of an array would only keep those after it waiting.
            stays = over and job.record.spec.keep_warm and self._element == len(ids) - 1
            id = self._wait_for_another(job) if stays else None

    def _take(self, id: str) -> QueuedJob | None:
        refresh(folder := self._home.job(id))
        listed(self._home.queue)
        if not os.path.exists(self._home.queue_entry(id)) or folder.cancelled():
            return None
        job = QueuedJob.of(folder, QueueEntry.read(self._home.queue_entry(id)))
        job.pool, job.progress = job.pool._replace(cores=tuple(usable_cores())), folder.progress()
        assignment = latest_assignment(folder, job.progress.attempt)
        if not assignment or (assignment.batch, assignment.element) != (self._batch, self._element):
            return None  # It was submitted again, and is that one's.
        job.staged, self._log = from_fields(Staged, assignment.staged), assignment.log(self._home)
        if not job.progress.ended and folder.claimed(job.progress.attempt):
            # Slurm has requeued it, and its runner had no time to say why.
            state = states.state_in(read_bytes(self._log).decode(errors="replace")[-1000:])
            self._end(job, states.ending(state, 0) or endings.lost("Its node failed."))
        return None if job.progress.ended else job

    def _end(self, job: QueuedJob, ending: Status) -> None:
        with_room(lambda: end_attempt(job, ending))
        job.progress = job.folder.progress()
        if job.progress.ended:
            discard(self._home.queue_entry(job.record.id))

    def _run(self, job: QueuedJob) -> bool:
        """Whether the job is over. If its runner was killed, the agent will say why."""
        share, attempt = share_of(job, self._log), job.progress.attempt
        self._stop_at = self._time_to_stop(job)
        with other_nodes(self._home, job) as step:
            while not (self._stopping or job.folder.claimed(attempt)):
                if hopeless := self._launcher.hopeless(job):
                    self._end(job, hopeless)
                    return False
                with with_room(lambda: self._launcher.start(job, share)) as runner:
                    while not select.select([runner], [], [], 1)[0]:
                        listed(job.folder.path)  # So that the runner sees a request to cancel.
                        self._keep_time(job)
                        if step and step.poll() is not None and job.folder.claim(attempt):
                            said = read_bytes(self._log).decode(errors="replace").strip()[-300:]
                            self._end(job, endings.not_set_up(f"Its other nodes failed: {said}"))
                self._launcher.finish(job)
                if job.folder.cancelled():
                    break
        progress = job.folder.progress()
        if self._stop_at < 0 and not progress.ended and progress.attempt > attempt:
            with contextlib.suppress(TargetError):  # The agent then submits it again.
                ask(["scontrol", "requeue", own_id(os.environ)], os.environ)
        return progress.ended is not None

    def _time_to_stop(self, job: QueuedJob) -> float:
        """Slurm's own stop leaves too little time to save, and requeues nothing."""
        spec, grace = job.record.spec, QueueEntry.read(self._home.queue_entry(job.record.id)).grace
        if job.progress.attempt > spec.retries or Reason.PREEMPTED not in spec.retry_on:
            return math.inf
        if not (left := self._time_left()) or left > (spec.timeout or math.inf) + grace:
            return math.inf
        return time.monotonic() + max(left - grace - _LEAD, left / 2)

    def _keep_time(self, job: QueuedJob) -> None:
        if 0 <= self._stop_at < time.monotonic() and job.folder.progress().started:
            left = self._time_left()
            if left > 2 * (QueueEntry.read(self._home.queue_entry(job.record.id)).grace + _LEAD):
                self._stop_at = self._time_to_stop(job)  # It has been given more.
            else:
                self._stop_at = -1
                print(states.NEARLY_OUT_OF_TIME, flush=True)
                tell_runner(job)

    def _time_left(self) -> float:
        try:
            left = squeue(["--format=%L", f"--jobs={own_id(os.environ)}"], os.environ)
            return min(seconds_of(left.strip().partition("\n")[0]), 1e9)
        except TargetError:
            return 0

    def _wait_for_another(self, last: QueuedJob) -> str | None:
        folder, own = f"{self._home.cluster}/idle", f"{self._batch}_{self._element}_"
        self._home.make(folder)
        # A job with no `timeout` is given it only while half its time is left.
        idle = (
            f"{folder}/{kind_of(last)}_{own}{self._ends:.0f}_{(self._began + self._ends) / 2:.0f}"
        )
        append(idle, b"")
        since, withdrawn = time.monotonic(), math.inf
        while time.monotonic() < withdrawn + 60:
            for name in (name for name in listed(folder) if name.startswith(own)):
                os.unlink(f"{folder}/{name}")
                return None if self._stopping else name.removeprefix(own)
            if self._stopping or time.monotonic() > since + last.keep_warm:
                with contextlib.suppress(FileNotFoundError):  # Else it has just been taken.
                    os.unlink(idle)
                    return None
                withdrawn = min(withdrawn, time.monotonic())
            time.sleep(min(0.1, 0.01 + (time.monotonic() - since) / 1000))
        return None


def main() -> None:
    path, *rest = sys.argv[1:]
    if len(rest) == 1:
        Allocation(Home(path), rest[0]).serve()
        return
    job, terminal, *command = rest  # `farside exec`, in a step of the job's allocation.
    grant = Home(path).job(job).progress().granted or {}
    isolation = isolation_of(launch_of(Home(path), job, grant), grant)
    program, environment = isolation.exec_command(command, terminal=bool(terminal))
    os.chdir(isolation.launch.workdir)
    os.execvpe(program[0], program, environment)
