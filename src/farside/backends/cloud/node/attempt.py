"""On a worker: one attempt, from its claim until all that it has left is in the bucket."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Optional

from farside.backends.api import SetupResources
from farside.backends.cloud.node.bucket_queue import MOST_MEMORY, BucketQueue, JobSecrets, WorkItem
from farside.backends.cloud.node.recovery import end_of_group
from farside.backends.host.shared_server import ServerBackend
from farside.backends.sync.node.artifacts import download_artifacts
from farside.backends.sync.node.delivery import fetch_delivery
from farside.backends.sync.node.mirror import Mirror
from farside.backends.sync.node.restore import restore_files, restore_inputs, resume_at
from farside.backends.sync.node.stored import StoredJob
from farside.model import endings
from farside.model.backoff import backoff, pause_after
from farside.model.errors import Error, TargetError
from farside.model.policy import already_scheduled, retry_with
from farside.model.presence import Absent
from farside.model.record import Record
from farside.model.status import Reason, Status
from farside.node.agent.attempt_loop import terminate_runner
from farside.node.agent.outbox import PendingNotification, record_pending, send_now
from farside.node.runner.facts import MACHINE_VARIABLE
from farside.node.runner.launch import SubmitContext
from farside.state.disk_full import log_exception
from farside.state.files import append, remove_tree
from farside.state.home import Home
from farside.state.job_folder import NO_ENTRY, OUTPUT, RUNNER_EVENTS, in_attempt
from farside.state.log_frames import note
from farside.state.segments import remove_passing_job

ReadSecret = Callable[[str], Optional[str]]  # Reads the cloud's secret store.

_POLL = 0.3  # Seconds between looks at the running job.
_STORING_PATIENCE = 600.0  # Seconds for which a bucket that fails is tried, once the work is done.


class AttemptThread(threading.Thread):
    """Runs an attempt in this machine's own queue, and mirrors its folder to the bucket.

    `time_limit` is the seconds that its budget and the machine's deadline allow. Only a rented
    machine has `read_secret`.
    """

    def __init__(
        self,
        home: Home,
        queue: BucketQueue,
        work_item: WorkItem,
        *,
        machine: str,
        time_limit: float,
        setup_resources: SetupResources,
        read_secret: ReadSecret | None,
    ) -> None:
        super().__init__(daemon=True)
        self.work_item = work_item
        self.cost = work_item.spent  # The worker adds to it.
        self.stopping = False  # The worker sets it when it must leave.
        # The worker sets it if `time_limit` is its group's end, which leaves the job some budget.
        self.outlasts_group = False
        self.is_settled = False  # Its ending is stored, and any next attempt is queued.
        self.entered = threading.Event()  # The machine's own queue knows of it, or never will.
        self._home = home
        self._queue = queue
        self._machine = machine
        self._setup_resources = setup_resources
        self._read_secret = read_secret
        self._server = ServerBackend(home, "worker", {"grace": work_item.grace})
        self._folder = home.job(work_item.job)
        self._deadline = time.monotonic() + time_limit
        self._is_out_of_money = False
        self._is_preempted = False  # Then a ruling ends it: a client's, or its group's.
        self._notification: PendingNotification | None = None

    def run(self) -> None:
        work_item = self.work_item
        # The queue in the bucket sees to `after`, `parallel` and retries.
        record = already_scheduled(Record.from_json(work_item.record))
        record = replace(record, options={**record.options, "retries": 0})
        remove_tree(self._folder.path)
        resume_at(self._home, record, work_item.attempt, work_item.overrides)
        mirror = Mirror(
            self._queue.store, self._folder, work_item.attempt, record.spec.max_kept_size
        )
        status = self._run_job(record, mirror)
        self.entered.set()
        next_attempt = self._record_ending(status)
        self._hand_back(mirror, next_attempt)

    def _run_job(self, record: Record, mirror: Mirror) -> Status:
        try:
            self._submit(record)
            self.entered.set()
            self._follow(mirror)
            return self._folder.progress().ended or endings.lost("Its worker lost sight of it.")
        except Exception as problem:
            log_exception()
            if isinstance(problem, Error):
                return endings.not_set_up(str(problem))
            return endings.not_set_up(f"Its set-up failed: {problem!r}.")

    # Starting.

    def _secrets(self, record: Record) -> JobSecrets:
        """Read the job's secrets from the cloud's store. Anyone's worker uses its own variables."""
        if self._read_secret and self.work_item.secret:
            stored = self._read_secret(self.work_item.secret)
            if not stored:
                raise TargetError("Its secrets are no longer in the cloud's secret store.")
            return JobSecrets.from_text(stored)
        names = record.spec.secrets
        for name in names:
            if name not in os.environ:
                raise TargetError(f"Its worker has no {name}; export that where the worker runs.")
        return JobSecrets(variables={name: os.environ[name] for name in names}, indexes=[])

    def _submit(self, record: Record) -> None:
        """Fetch what the job needs, and give it to this machine's own queue."""
        work_item = self.work_item
        store = self._queue.store
        secrets = self._secrets(record)
        if secrets.recipients:
            self._notification = PendingNotification(
                secrets.recipients, indexes=secrets.indexes, uv=self._setup_resources.uv
            )
        download_artifacts(store, work_item.stored_artifacts, self._home)
        restore_files(store, self._home, record, work_item.attempt)
        as_submitted = Record.from_json(work_item.record)
        restore_inputs(store, self._home, as_submitted)
        sent = dict(work_item.sent)
        if as_submitted.external_inputs:
            sent.update(fetch_delivery(store, self._home, record.id).sent)
        offers = self._server.offers(replace(work_item.spec, disk=None))  # The worker checked it.
        request = self._server.plan([record], offers[0])
        setup_resources = self._setup_resources._replace(
            indexes=secrets.indexes or work_item.indexes, sent=sent
        )
        submit_context = SubmitContext(
            environment={**secrets.variables, MACHINE_VARIABLE: self._machine},
            umask=work_item.umask,
            rlimits={},
            watched=False,
            terminals=work_item.terminals,
        )
        append(self._folder / NO_ENTRY, b"")
        self._server.start(request, submit_context, setup_resources)

    # Running.

    def _follow(self, mirror: Mirror) -> None:
        """Wait for the job to end, mirror it meanwhile, and stop it if that is called for."""
        job = self.work_item.job
        began = time.monotonic()
        next_copy = 0.0
        has_had_notice = False
        with contextlib.closing(self._server.watch()) as watch:
            while not isinstance(self._server.observe([job])[0], Absent):
                self._is_out_of_money = time.monotonic() > self._deadline
                needs_notice = self.stopping and not has_had_notice
                if needs_notice and terminate_runner(self._folder):
                    has_had_notice = True
                elif needs_notice or self._is_out_of_money:  # With no runner yet, it is cancelled.
                    self._server.stop([job])
                if time.monotonic() > next_copy:
                    self._exchange_with_bucket(mirror)
                    now = time.monotonic()
                    pause = pause_after(now - began, shortest=_POLL, longest=10, share=1 / 60)
                    next_copy = now + pause
                watch.changes(_POLL)

    def _exchange_with_bucket(self, mirror: Mirror) -> None:
        """Copy the job's news there, and obey any request to cancel."""
        with contextlib.suppress(Error, OSError):  # The last copy is what counts.
            mirror.copy(over=False)
            if self._is_cancelled():
                self._server.stop([self.work_item.job])

    def _is_cancelled(self) -> bool:
        return self._queue.cancelled(self.work_item.job, self.work_item.attempt)

    # Ending.

    def _record_ending(self, status: Status) -> WorkItem | None:
        """Record the ending with its cost. Returns the next attempt, if that is ours to queue."""
        work_item = self.work_item
        spec = work_item.spec
        usage = replace(status.usage, cost=round(self.cost, 6))
        if status.state == "cancelled" and self.stopping:
            status = endings.preempted()
        elif status.state == "cancelled" and self._is_out_of_money and self.outlasts_group:
            status = end_of_group()
        elif status.state == "cancelled" and self._is_out_of_money:
            status = endings.out_of_budget(spec.budget)
        status = endings.of_attempt(status, work_item.attempt, usage)

        retry = None
        if self.outlasts_group or not self._is_out_of_money:
            retry = retry_with(spec, spec.resources, status, MOST_MEMORY)
        if retry is not None:
            cause = status.message.rstrip(".")
            line = note(f"Attempt {work_item.attempt} failed. {cause}. Trying again.")
            append(self._folder / in_attempt(work_item.attempt, OUTPUT), line)
        self._folder.end(RUNNER_EVENTS, status, retry, missing=self._folder.progress().missing)
        self._is_preempted = status.reason == Reason.PREEMPTED
        if retry is None or self._is_preempted:
            return None
        return work_item.next(retry, spent=self.cost)

    def _hand_back(self, mirror: Mirror, next_attempt: WorkItem | None) -> None:
        """Store all that the attempt has left, send any notification, and remove its folder."""
        job = self.work_item.job
        # The ending is stored with word that this machine will send, so that no watcher does.
        notification = self._notification
        if notification and not record_pending(self._folder, notification):
            notification = None
        is_stored = self._store_ending(mirror, next_attempt)
        self.is_settled = is_stored and not self._is_preempted
        if notification:
            send_now(self._home, job, notification)
        with contextlib.suppress(Error, OSError):
            # Store how the sending went, unless the job has been removed meanwhile.
            if notification and StoredJob(self._queue.store, job).summary(self.work_item.attempt):
                mirror.copy(over=True)
            if is_stored:
                remove_passing_job(self._home, self._folder)

    def _store_ending(self, mirror: Mirror, next_attempt: WorkItem | None) -> bool:
        """Make the last copy, and queue the next attempt. False if the bucket kept failing."""
        for _ in backoff(first=5, longest=5, deadline=_STORING_PATIENCE):
            with contextlib.suppress(Error, OSError):
                mirror.copy(over=True)
                if next_attempt and not self._is_cancelled():
                    self._queue.add(next_attempt)
                return True
        return False
