"""Ends what a dead runner left behind, before its share is given to another job."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from farside.agent.home import Home
from farside.agent.ticket import Ticket
from farside.model.errors import TargetError
from farside.model.stored import from_fields
from farside.runner import processes
from farside.runner.cgroup import Cgroup
from farside.runner.files import remove_tree
from farside.runner.folder import HOME, Progress, in_attempt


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
        processes.send(left, signal.SIGKILL)
        time.sleep(0.01)
    if cgroup:
        cgroup.remove()
    if container := started.get("container"):
        from farside.runner.engine import remove

        ticket = Ticket.read(home.ticket(job))
        assert ticket.staging and ticket.staging.engine
        with contextlib.suppress(TargetError):  # With no daemon, nothing is running.
            remove(ticket.staging.engine, container, ticket.surroundings.environment)
    with contextlib.suppress(OSError):
        remove_tree(folder / in_attempt(progress.attempt, HOME))
