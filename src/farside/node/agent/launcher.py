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
from farside.node.agent.agent_client import connect, listen
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.state.files import lock_folder, read_bytes
from farside.state.home import Home
from farside.state.job_folder import AGENT_EVENTS, IMPORTED, in_attempt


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
    ours, theirs = socket.socketpair()

    def wait() -> None:
        with theirs, contextlib.suppress(OSError):
            os.close(lock_folder(folder, fcntl.LOCK_EX))

    threading.Thread(target=wait, daemon=True).start()
    return ours


class Launcher:
    def __init__(self, home: Home, forkservers: ForkserverPool) -> None:
        self._home = home
        self._forkservers = forkservers

    def start(self, job: QueuedJob, share: Mapping[str, object]) -> socket.socket:
        """Returns a connection that closes when the runner has finished, or has died."""
        record, attempt = job.record, job.progress.attempt
        job.environment = QueueEntry.read(self._home.queue_entry(record.id)).environment()
        memory = job.progress.overrides.get("memory", record.spec.memory)
        grant = {"attempt": attempt, "memory": memory, **share}
        if job.staged:
            grant["staged"] = job.staged._asdict()
        job.folder.make(in_attempt(attempt))
        job.folder.note(attempt, AGENT_EVENTS, "granted", **grant)
        modules = self._forkservers.modules(record)
        wanted = job.forkserver_key(modules, self._home.blobs)
        if job.false_starts == 2 and wanted.warm:  # Once may be an upgrade; twice is a pattern.
            self._forkservers.unsafe.add(wanted)
        if wanted in self._forkservers.unsafe:
            wanted = job.forkserver_key(None, self._home.blobs)
        path = self._home.runner_socket(record.id, attempt)
        with listen(path) as listener:
            runner = connect(path)
            assert runner is not None
            job.forkserver = self._forkservers.get(wanted, job.keep_warm)
            job.forkserver.load(modules)
            job.forkserver.run(record.id, grant, listener)
        return runner

    def finish(self, job: QueuedJob) -> None:
        """Call when the connection has closed."""
        id, attempt = job.record.id, job.progress.attempt
        # A runner that leaves an attempt in good order removes its socket.
        sound = not os.path.exists(self._home.runner_socket(id, attempt))
        if job.forkserver:  # One that has held secrets leaves, and they with it.
            job.forkserver.take_back(id, reuse=sound and not job.record.spec.secrets)
        if job.forkserver and job.folder.claimed(attempt):
            job.false_starts = 0
            self._forkservers.keep(job.forkserver, job.keep_warm)
            self._learn(job)
        elif job.forkserver and not (sound or job.folder.cancelled()):
            job.false_starts += 1
            job.forkserver.relay()
            self._forkservers.discard(job.forkserver)
        job.environment = {}

    def hopeless(self, job: QueuedJob) -> Status | None:
        """The ending of a job whose runners keep failing to start."""
        if job.false_starts <= 2:
            return None
        said = job.forkserver.said.decode(errors="replace").strip() if job.forkserver else ""
        cause = said.rpartition("\n")[2] or f"see {self._home.log}"
        return endings.not_set_up(f"Its runner could not start: {cause}.")

    def _learn(self, job: QueuedJob) -> None:
        """Import now what this job had to import itself, so that its next run finds it ready."""
        used = read_bytes(job.folder / in_attempt(job.progress.attempt, IMPORTED))
        if used and job.forkserver and job.forkserver.forkserver_key.warm:
            with contextlib.suppress(ValueError):
                self._forkservers.learn(job.record, json.loads(used))
            modules = self._forkservers.modules(job.record)
            wanted = job.forkserver_key(modules, self._home.blobs)
            if job.keep_warm and wanted not in self._forkservers.unsafe:
                self._forkservers.get(wanted, job.keep_warm).load(modules)
