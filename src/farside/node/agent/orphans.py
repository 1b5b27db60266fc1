"""Ends what a dead runner left behind, before its share is given to another job."""

from __future__ import annotations

import contextlib
import os
import signal

from farside.model.backoff import backoff
from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.model.stored import from_fields
from farside.node.agent.queue_entry import QueueEntry
from farside.node.isolation.cgroup import Cgroup
from farside.node.runner import processes
from farside.state.files import remove_tree
from farside.state.home import Home
from farside.state.job_folder import HOME, Progress, in_attempt

_PATIENCE = 5.0  # Seconds for which processes that do not die are killed again.
_PAUSE = 0.01


def kill_orphans(home: Home, job: str, progress: Progress, seen_to_die: bool) -> None:
    """Kill an attempt's processes, and remove its cgroup, its container and its home folder.

    `seen_to_die` says that the runner died just now, while this agent was following it.
    """
    folder = home.job(job)
    started = progress.started or {}
    cgroup = from_fields(Cgroup, started["cgroup"]) if started.get("cgroup") else None
    # If it died some time ago, its process id may since have become a stranger's session.
    session = started.get("runner") if seen_to_die else None
    attempt_folder = (folder / in_attempt(progress.attempt)).rstrip("/")

    debug(f"job {job}: its runner is gone, so what is left of attempt {progress.attempt} is killed")
    _kill_processes(attempt_folder, session, cgroup)
    if cgroup:
        cgroup.remove()
    if container := started.get("container"):
        _remove_container(home, job, container)
    with contextlib.suppress(OSError):
        remove_tree(folder / in_attempt(progress.attempt, HOME))


def _kill_processes(attempt_folder: str, session: int | None, cgroup: Cgroup | None) -> None:
    """Kill whatever has the attempt's variable, or is in its runner's session or its cgroup."""
    variable = os.fsencode(f"FARSIDE_ATTEMPT_DIR={attempt_folder}")
    for _ in backoff(first=_PAUSE, longest=_PAUSE, deadline=_PATIENCE):
        pids = processes.orphans(session, variable)
        if cgroup:
            pids = [*pids, *cgroup.pids()]
        if not pids:
            return
        processes.send_signal(pids, signal.SIGKILL)


def _remove_container(home: Home, job: str, container: str) -> None:
    from farside.node.isolation import docker_cli

    queue_entry = QueueEntry.read(home.queue_entry(job))
    assert queue_entry.staging and queue_entry.staging.engine
    engine = queue_entry.staging.engine
    debug(f"job {job}: running {engine.program} rm for {container}")
    with contextlib.suppress(TargetError):  # With no daemon, nothing is running.
        docker_cli.remove(engine, container, queue_entry.submit_context.environment)
