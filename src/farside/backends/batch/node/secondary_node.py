"""The nodes of an allocation other than its first, and what every node does alike.

Each has a small state folder of its own within the attempt's, so that every file has one writer.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence

from farside.backends.batch.node import cluster
from farside.backends.batch.node.assignment import latest_assignment, refresh
from farside.backends.batch.node.node_gpus import own_gpus
from farside.backends.batch.node.scheduler import BatchScheduler, has_amd_gpus
from farside.backends.sync.node.restore import resume_at
from farside.model.backoff import pause_after
from farside.model.errors import TargetError
from farside.model.stored import ISOLATION_KEY, from_fields
from farside.node.agent.attempt_loop import run_attempt, terminate_runner
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.launcher import Launcher
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.gpus import Gpu
from farside.node.machine import usable_cores
from farside.node.runner.launch import python_command
from farside.state.disk_full import CHARGED_SINCE, retry_while_full
from farside.state.files import (
    discard,
    length_of,
    link_or_copy,
    read_bytes,
    remove_tree,
    write_json,
)
from farside.state.home import Home, runtime_folder
from farside.state.job_folder import in_attempt
from farside.state.staging_spec import Staged

_LEAVING = 10  # Seconds that the other nodes have to end, once the first has.
_NOT_READY_PATIENCE = 300  # Seconds. That outlasts a controller's restart or its failover.


def enter_allocation(home: Home) -> BatchScheduler:
    """The cluster's scheduler. This process takes on the variables that its jobs inherit."""
    scheduler = cluster.scheduler_class(home.cluster)(os.environ)
    os.environ.update(scheduler.job_variables())
    os.environ[CHARGED_SINCE] = str(int(time.time()))
    return scheduler


def share_of(job: QueuedJob, scheduler: BatchScheduler, log: str) -> Mapping[str, object]:
    """All of this node's part of the allocation."""
    assert job.request is not None
    return {
        "cores": job.pool.cores,
        "gpus": _gpus_of(job, scheduler),
        ISOLATION_KEY: [*job.request[ISOLATION_KEY], log, os.path.getsize(log)],
    }


def _gpus_of(job: QueuedJob, scheduler: BatchScheduler) -> list[Gpu]:
    requests = job.record.spec.resources.gpus
    if not requests:
        return []
    if job.request and job.request.get("finds_own_gpus"):
        return own_gpus(requests)
    vendor = "amd" if has_amd_gpus() else "nvidia"
    return [Gpu(id, vendor, model="") for id in scheduler.gpu_ids()]


class Step:
    """The scheduler's command that runs a program on the other nodes. `log` gets its output."""

    def __init__(self, words: Sequence[str], log: str, not_ready: str) -> None:
        self._words = words
        self._log = log
        self._not_ready = not_ready
        self._began = time.monotonic()
        self._start()

    def _start(self) -> None:
        self._log_offset = length_of(self._log)
        self._process = subprocess.Popen(self._words, start_new_session=True)
        now = time.monotonic()
        self._next_try = now + pause_after(now - self._began, shortest=0, longest=15, share=0.25)

    def output(self) -> str:
        """What the batch log has gained since the latest try."""
        return read_bytes(self._log, self._log_offset).decode(errors="replace")

    def keep_going(self) -> bool:
        """Start the command again if the nodes were not ready. False once it has ended for good."""
        if self._process.poll() is None:
            return True
        now = time.monotonic()
        is_out_of_patience = now > self._began + _NOT_READY_PATIENCE
        if is_out_of_patience or not re.search(self._not_ready, self.output()):
            return False
        if now >= self._next_try:
            self._start()
        return True

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LEAVING)
        self._process.terminate()


@contextlib.contextmanager
def other_nodes(
    home: Home, scheduler: BatchScheduler, job: QueuedJob, log: str
) -> Iterator[Step | None]:
    """Run `main` on each of the job's other nodes, if it has any."""
    count = job.record.spec.node_count - 1
    if not count:
        yield None
        return
    hosts = [os.uname().nodename]
    with contextlib.suppress(TargetError):
        hosts = [*scheduler.addresses(scheduler.allocation_facts()), *hosts]
    python = [sys.executable, "-I", "-S"]
    program = python_command(python, __name__, home.path, job.record.id, *hosts)
    words = [*scheduler.other_nodes_prefix(count), *program]
    with contextlib.closing(Step(words, log, scheduler.nodes_not_ready)) as step:
        yield step


def _entry_for(entry: QueueEntry, node: int, hosts: Sequence[str]) -> QueueEntry:
    """A job's queue entry, as one of its other nodes has it. `hosts` lead to node 0."""
    rendezvous = entry.submit_context.rendezvous
    assert rendezvous is not None
    context = entry.submit_context._replace(rendezvous=rendezvous._replace(node=node, hosts=hosts))
    return entry._replace(submit_context=context)


def _make_own_home(home: Home, job: QueuedJob, entry: QueueEntry, node: int) -> Home:
    id = job.record.id
    progress = job.progress
    own = Home(job.folder / in_attempt(progress.attempt, f"node-{node}"))
    remove_tree(own.path)  # The job may have been requeued before it began.
    resume_at(own, job.record, progress.attempt, progress.overrides)
    own.make(own.host)
    os.makedirs(home.caches, 0o700, exist_ok=True)
    os.symlink(home.caches, own.caches)
    os.symlink(home.blobs, own.blobs)
    os.symlink(tempfile.mkdtemp(dir=runtime_folder()), own.queue)  # The entry has secrets.
    if job.record.call:
        for name in job.folder.pickle_files():
            link_or_copy(job.folder / name, own.job(id) / name)
    write_json(own.queue_entry(id), entry.to_json())
    return own


def main() -> None:
    path, id, *hosts = sys.argv[1:]
    home = Home(path)
    scheduler = enter_allocation(home)
    node = scheduler.own_node()
    shared_folder = home.job(id)
    refresh(shared_folder)
    entry = _entry_for(QueueEntry.read(home.queue_entry(id)), node, hosts)
    job = QueuedJob.of(shared_folder, entry)
    job.progress = shared_folder.progress()
    attempt = job.progress.attempt
    assignment = latest_assignment(shared_folder, attempt)
    assert assignment is not None
    job.staged = from_fields(Staged, assignment.staged)
    job.pool = job.pool._replace(cores=tuple(usable_cores()))
    own = retry_while_full(lambda: _make_own_home(home, job, entry, node))
    job.folder = own.job(id)
    is_stopping = False

    def on_sigterm(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True
        terminate_runner(job.folder)

    def drop_secrets_once_read() -> None:
        if job.folder.claimed(attempt):
            discard(own.queue_entry(id))

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        ending = run_attempt(
            Launcher(own, ForkserverPool(own, None)),
            job,
            share_of(job, scheduler, assignment.log(home)),
            is_called_off=lambda: is_stopping or shared_folder.claimed(attempt),
            tick=drop_secrets_once_read,
        )
    finally:
        remove_tree(os.path.realpath(own.queue))
    if ending:
        sys.exit(f"Node {node}: {ending.message}")
