"""Hands an attempt to a runner from the forkserver that suits it, and takes the runner back."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import threading
from collections.abc import Mapping

from farside.model import endings
from farside.model.status import Status
from farside.node.agent.agent_client import connect, listen_and_connect
from farside.node.agent.forkserver_key import ForkserverKey
from farside.node.agent.forkserver_pool import Forkserver, ForkserverPool
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.state.files import lock_folder, read_bytes
from farside.state.home import Home
from farside.state.job_folder import AGENT_EVENTS, IMPORTED, in_attempt

# After so many false starts a job starts cold, and after one more it is given up.
# Once may be an upgrade; twice is a pattern.
_MOST_FALSE_STARTS = 2
# A process that dies without a word was killed, which says nothing against the job.
_MOST_SILENT_FALSE_STARTS = 20


def reach_runner(home: Home, job: str, attempt: int) -> socket.socket | None:
    """A connection that closes when a runner that was started earlier ends; None if it has."""
    if runner := connect(home.runner_socket(job, attempt)):
        return runner
    folder = home.job(job) / in_attempt(attempt)
    try:
        os.close(lock_folder(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
    except BlockingIOError:  # It lives, but its socket was deleted, or is in another /tmp.
        return _connection_until_unlocked(folder)
    return None


def _connection_until_unlocked(folder: str) -> socket.socket:
    """A connection that closes when nobody has the lock on a folder any more."""
    ours, theirs = socket.socketpair()

    def wait() -> None:
        with theirs, contextlib.suppress(OSError):
            os.close(lock_folder(folder, fcntl.LOCK_EX))

    threading.Thread(target=wait, daemon=True).start()
    return ours


class Launcher:
    """Starts runners, and learns from each how the next should be started."""

    def __init__(self, home: Home, forkservers: ForkserverPool) -> None:
        self._home = home
        self._forkservers = forkservers

    def start(self, job: QueuedJob, share: Mapping[str, object]) -> socket.socket:
        """Grant a job its share, and start a runner for it.

        Returns a connection that closes when the runner has finished, or has died.
        """
        record = job.record
        attempt = job.progress.attempt
        job.environment = QueueEntry.read(self._home.queue_entry(record.id)).environment()
        memory = job.progress.overrides.get("memory", record.spec.memory)
        grant = {"attempt": attempt, "memory": memory, **share}
        event = dict(grant)
        if job.staged:
            grant["staged"] = job.staged._asdict()
            # Events are read at every look, and the runner records the packages.
            event["staged"] = job.staged.without_packages()
        job.folder.make(in_attempt(attempt))
        job.folder.note(attempt, AGENT_EVENTS, "granted", **event)

        modules = self._forkservers.modules(record)
        key = self._choose_key(job, modules)
        listener, runner = listen_and_connect(self._home.runner_socket(record.id, attempt))
        with listener:
            job.forkserver = self._forkservers.get(key, job.keep_warm)
            job.forkserver.load(key.script_imports or modules)
            job.forkserver.run(record.id, grant, listener)
        return runner

    def _choose_key(self, job: QueuedJob, modules: list[str]) -> ForkserverKey:
        """The key of the job's forkserver, or of a bare one if such runners keep dying."""
        key = job.forkserver_key(modules, self._home.blobs)
        if key.warm and job.false_starts == _MOST_FALSE_STARTS:
            self._forkservers.unsafe.add(key)
        if key in self._forkservers.unsafe:
            return job.forkserver_key(None, self._home.blobs)
        return key

    def finish(self, job: QueuedJob) -> None:
        """Take back a job's runner, once the connection to that has closed."""
        # A runner that leaves an attempt in good order removes its socket.
        runner_socket = self._home.runner_socket(job.record.id, job.progress.attempt)
        left_in_order = not os.path.exists(runner_socket)
        if job.forkserver:  # A runner that an earlier agent started has none.
            self._take_back(job, job.forkserver, left_in_order)
        job.environment = {}

    def _take_back(self, job: QueuedJob, forkserver: Forkserver, left_in_order: bool) -> None:
        # A runner that has held secrets leaves, and they with it.
        forkserver.take_back(job.record.id, reuse=left_in_order and not job.record.spec.secrets)
        if job.folder.claimed(job.progress.attempt):
            job.false_starts = 0
            self._forkservers.keep(forkserver, job.keep_warm)
            self._learn_imports(job, forkserver)
        elif not left_in_order and not job.folder.cancelled():
            job.false_starts += 1
            forkserver.relay_output()
            self._forkservers.discard(forkserver)

    def hopeless(self, job: QueuedJob) -> Status | None:
        """The ending of a job whose runners keep failing to start."""
        if job.false_starts <= _MOST_FALSE_STARTS:
            return None
        output = job.forkserver.last_output if job.forkserver else b""
        last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
        if not last_line and job.false_starts <= _MOST_SILENT_FALSE_STARTS:
            return None
        cause = last_line or f"see {self._home.log}"
        return endings.not_set_up(f"Its runner could not start: {cause}.")

    def _learn_imports(self, job: QueuedJob, forkserver: Forkserver) -> None:
        """Import now what this job had to import itself, so that its next run finds it ready."""
        imported = read_bytes(job.folder / in_attempt(job.progress.attempt, IMPORTED))
        if not imported or not forkserver.key.warm:
            return
        with contextlib.suppress(ValueError):
            self._forkservers.learn(job.record, json.loads(imported))
        modules = self._forkservers.modules(job.record)
        key = job.forkserver_key(modules, self._home.blobs)
        if job.keep_warm and key not in self._forkservers.unsafe:
            self._forkservers.get(key, job.keep_warm).load(modules)
