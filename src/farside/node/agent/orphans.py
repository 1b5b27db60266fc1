"""Ends what a dead runner left behind, before its share is given to another job."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from farside.model.errors import TargetError
from farside.model.stored import from_fields
from farside.node.agent.queue_entry import QueueEntry
from farside.node.isolation.cgroup import Cgroup
from farside.node.runner import processes
from farside.state.files import remove_tree
from farside.state.home import Home
from farside.state.job_folder import HOME, Progress, in_attempt


def kill_orphans(home: Home, job: str, progress: Progress, seen_to_die: bool) -> None:
    folder, started = home.job(job), progress.started or {}
    cgroup = started.get("cgroup") and from_fields(Cgroup, started["cgroup"])
    # If it died some time ago, its process id may since have become a stranger's session.
    session = started.get("runner") if seen_to_die else None
    mark = os.fsencode(f"FARSIDE_ATTEMPT_DIR={folder / in_attempt(progress.attempt)}".rstrip("/"))
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and (
        left := [*processes.orphans(session, mark), *(cgroup.pids() if cgroup else [])]
    ):
        processes.send_signal(left, signal.SIGKILL)
        time.sleep(0.01)
    if cgroup:
        cgroup.remove()
    if container := started.get("container"):
        from farside.node.isolation.docker_cli import remove

        queue_entry = QueueEntry.read(home.queue_entry(job))
        assert queue_entry.staging and queue_entry.staging.engine
        with contextlib.suppress(TargetError):  # With no daemon, nothing is running.
            remove(queue_entry.staging.engine, container, queue_entry.submit_context.environment)
    with contextlib.suppress(OSError):
        remove_tree(folder / in_attempt(progress.attempt, HOME))
