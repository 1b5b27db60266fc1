"""On a worker: one attempt, from its claim until all that it has left is in the bucket."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from farside.backends.api import SetupResources
from farside.backends.cloud.node.bucket_queue import MOST_MEMORY, BucketQueue, WorkItem
from farside.backends.host.shared_server import ServerBackend
from farside.backends.sync.node.artifacts import unload
from farside.backends.sync.node.mirror import Mirror
from farside.backends.sync.node.restore import restore_files, restore_inputs, resume_at
from farside.backends.sync.node.stored import StoredJob
from farside.model import endings
from farside.model.errors import Error, TargetError
from farside.model.policy import already_scheduled, retry_with
from farside.model.presence import Absent
from farside.model.record import Record
from farside.model.status import Reason, Status
from farside.node.agent.attempt_loop import terminate_runner
from farside.node.agent.outbox import PendingNotification, announce, send_now
from farside.node.runner.launch import SubmitContext
from farside.state.disk_full import log_exception
from farside.state.files import append, remove_tree
from farside.state.home import Home
from farside.state.job_folder import OUTPUT, RUNNER_EVENTS, in_attempt
from farside.state.log_frames import note

_STORING = 600.0  # Seconds for which a bucket that fails is tried, once the work is done.


class AttemptThread(threading.Thread):
    """`seconds` is how long it may run. `secret` reads the cloud's store, if the machine can."""

    def __init__(
        self,
        home: Home,
        queue: BucketQueue,
        work_item: WorkItem,
        seconds: float,
        setup_resources: SetupResources,
        secret: Callable[[str], str | None] | None,
    ) -> None:
        super().__init__(daemon=True)
        self._home, self._queue, self.work_item = home, queue, work_item
        self._setup_resources, self._secret = setup_resources, secret
        self._server = ServerBackend(home, "worker", {"grace": work_item.grace})
        self._folder, self._until = home.job(work_item.job), time.monotonic() + seconds
        self._out_of_money = False
        self._notification: PendingNotification | None = None
        self.cost = work_item.spent
        self.entered = threading.Event()  # The machine's own queue knows of it, or never will.
        self.stopping = False

    def _secrets(self, record: Record) -> tuple[dict[str, str], list[list[str]]]:
        """Its variables, and indexes that need a login. Anyone's worker uses its own."""
        names = record.spec.secrets
        if self._secret and self.work_item.secret:
            if not (stored := self._secret(self.work_item.secret)):
                raise TargetError("Its secrets are no longer in the cloud's secret store.")
            variables, indexes, *recipients = json.loads(stored)
            for each in recipients:
                self._notification = PendingNotification(each, indexes, self._setup_resources.uv)
            return variables, indexes
        for name in (name for name in names if name not in os.environ):
            raise TargetError(f"Its worker has no {name}; export that where the worker runs.")
        return {name: os.environ[name] for name in names}, []

    def _enter(self, record: Record) -> None:
        work_item, store = self.work_item, self._queue.store
        variables, indexes = self._secrets(record)
        unload(store, work_item.stored_artifacts, self._home)
        restore_files(store, self._home, record, work_item.attempt)
        restore_inputs(store, self._home, record)
        # The worker has seen to it.
        offers = self._server.offers(replace(work_item.spec, disk=None))
        request = self._server.plan([record], offers[0])
        setup_resources = self._setup_resources._replace(
            indexes=indexes or work_item.indexes, sent=work_item.sent
        )
        around = SubmitContext(variables, work_item.umask, {}, False, work_item.terminals)
        self._server.start(request, around, setup_resources)

    def _attend(self) -> None:
        job, attempt, began = self.work_item.job, self.work_item.attempt, time.monotonic()
        due, told = 0.0, False
        with contextlib.closing(self._server.watch()) as watch:
            while not isinstance(self._server.observe([job])[0], Absent):
                self._out_of_money = time.monotonic() > self._until
                if self.stopping and not told and terminate_runner(self._folder):
                    told = True
                elif self._out_of_money or (self.stopping and not told):
                    self._server.stop([job])
                if time.monotonic() > due:
                    with contextlib.suppress(Error, OSError):  # The last copy is what counts.
                        self._mirror.copy(over=False)
                        if self._queue.cancelled(job, attempt):
                            self._server.stop([job])
                    due = time.monotonic() + min(10, 0.3 + (time.monotonic() - began) / 60)
                watch.changes(0.3)

    def _conclude(self, status: Status) -> WorkItem | None:
        """Record the ending with its cost. Returns the next attempt, if that is ours to queue."""
        work_item, spec = self.work_item, self.work_item.spec
        usage = replace(status.usage, cost=round(self.cost, 6))
        if status.state == "cancelled" and self.stopping:
            status = endings.preempted()
        elif status.state == "cancelled" and self._out_of_money:
            status = endings.out_of_budget(spec.budget)
        status = endings.of_attempt(status, work_item.attempt, usage)
        retry = retry_with(spec, spec.resources, status, MOST_MEMORY)
        if self._out_of_money:
            retry = None
        if retry is not None:
            said = (
                f"Attempt {work_item.attempt} failed. {status.message.rstrip('.')}. Trying again."
            )
            append(self._folder / in_attempt(work_item.attempt, OUTPUT), note(said))
        self._folder.end(RUNNER_EVENTS, status, retry, missing=self._folder.progress().missing)
        if retry is None or status.reason == Reason.PREEMPTED:
            return None
        return work_item._replace(attempt=work_item.attempt + 1, overrides=retry, spent=self.cost)

    def run(self) -> None:
        work_item, record = self.work_item, Record.from_json(self.work_item.record)
        # The queue in the bucket sees to these.
        record = already_scheduled(record)
        record = replace(record, options={**record.options, "retries": 0})
        store = self._queue.store
        remove_tree(self._folder.path)
        resume_at(self._home, record, work_item.attempt, work_item.overrides)
        self._mirror = Mirror(store, self._folder, work_item.attempt, record.spec.max_kept_size)
        try:
            self._enter(record)
            self.entered.set()
            self._attend()
            status = self._folder.progress().ended or endings.lost("Its worker lost sight of it.")
        except Exception as problem:
            log_exception()
            known = isinstance(problem, Error)
            status = endings.not_set_up(
                str(problem) if known else f"Its set-up failed: {problem!r}."
            )
        self.entered.set()
        following, deadline = self._conclude(status), time.monotonic() + _STORING
        # The ending is stored with word that this machine will send, so that no watcher does.
        notification = (
            self._notification
            if self._notification and announce(self._folder, self._notification)
            else None
        )
        while time.monotonic() < deadline:
            with contextlib.suppress(Error, OSError):
                self._mirror.copy(over=True)
                if following and not self._queue.cancelled(work_item.job, work_item.attempt):
                    self._queue.add(following)
                break
            time.sleep(5)
        if notification:
            send_now(self._home, work_item.job, notification)
        with contextlib.suppress(Error, OSError):
            if notification and StoredJob(store, work_item.job).summary(work_item.attempt):
                self._mirror.copy(over=True)  # Unless the job has been removed meanwhile.
            if time.monotonic() < deadline:
                remove_tree(self._folder.path)
