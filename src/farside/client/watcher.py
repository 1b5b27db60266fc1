"""One detached process for each home, which keeps looking at jobs that rely on being looked at.

A backend that `needs_watcher` does in `reconcile` what its platform will not. The watcher is only a
client that waits, and leaves when those jobs have ended.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping

from farside.model.debug_log import debug
from farside.node.agent.agent_client import detach
from farside.node.agent.outbox import Outbox
from farside.node.runner.launch import outer_environment, python_command
from farside.state.files import append, lock_if_free, open_private
from farside.state.home import Home

_PROCESS = "farside.client.watcher_process"


def marks_folder(home: Home) -> str:
    """The folder with an empty file for each job that is watched."""
    return f"{home.path}/watched"


def watch_jobs(home: Home, jobs: list[str], environment: Mapping[str, str]) -> None:
    """Have the watcher look after some jobs, and start it unless one runs.

    Its `environment` must have the variables that lead to the targets' credentials.
    """
    home.make(marks_folder(home))
    for job in jobs:
        append(f"{marks_folder(home)}/{job}", b"")
    with lock_if_free(f"{home.lock}.watcher") as lock:
        if not lock:  # A watcher holds it, and will find the marks.
            return
        debug("starting the watcher")
        command = python_command([sys.executable], _PROCESS, str(lock.fileno()), home.path)
        with open(f"{home.path}/watcher.log", "wb", opener=open_private) as log:
            detach(command, log, [lock.fileno()], {**environment, "FARSIDE_HOME": home.path})


def send_leftover_notification(home: Home, job: str) -> None:
    """See that a watcher runs if an ended job's notification waits, since the last may be gone."""
    if Outbox.of_watcher(home).holds(job):
        watch_jobs(home, [], outer_environment())
