"""Runs one attempt where there is no agent: in a scheduler's allocation, or in a pod."""

from __future__ import annotations

import select
import signal
import socket
from collections.abc import Callable, Mapping

from farside.model.status import Status
from farside.node.agent.launcher import Launcher
from farside.node.agent.queued_job import QueuedJob
from farside.node.runner.processes import send_signal
from farside.state.disk_full import retry_while_full
from farside.state.job_folder import JobFolder


def run_attempt(
    launcher: Launcher,
    job: QueuedJob,
    share: Mapping[str, object],
    *,
    is_called_off: Callable[[], bool],
    tick: Callable[[], object],
    pause: Callable[[], float] = lambda: 1.0,
) -> Status | None:
    """Start a runner and wait for it, and another if it leaves before it has claimed the attempt.

    `tick` is called after each `pause` while a runner lives. Returns an ending only if runners keep
    failing to start. The caller records that, and explains any other that no runner has recorded.
    """

    def start() -> socket.socket | None:
        if is_called_off():
            return None
        try:
            return launcher.start(job, share)
        except OSError:
            tick()  # While the disk is full, a request to stop must still be heard.
            raise

    attempt = job.progress.attempt
    while not job.folder.claimed(attempt) and not is_called_off():
        if ending := launcher.hopeless(job):
            return ending
        runner = retry_while_full(start)
        if not runner:
            break
        with runner:
            while not _closes_within(runner, pause()):
                tick()
        launcher.finish(job)
    return None


def _closes_within(runner: socket.socket, seconds: float) -> bool:
    """Wait for the connection to a runner to close. Nothing else makes it readable."""
    readable, _, _ = select.select([runner], [], [], seconds)
    return bool(readable)


def terminate_runner(folder: JobFolder) -> bool:
    """Pass on a SIGTERM that a platform gave to another process. False if no runner has begun."""
    progress = folder.progress()
    if not progress.started or progress.ended:
        return False
    send_signal([progress.started["runner"]], signal.SIGTERM)
    return True
