"""The first moments of a job's own process, between the fork and the user's code."""

from __future__ import annotations

import os
import signal
from typing import NoReturn

from farside.model.status import EXIT_REFUSED, Reason
from farside.runner.allowance import take_on
from farside.runner.capture import Capture
from farside.runner.cgroup import Cgroup
from farside.runner.files import write_json
from farside.runner.folder import FAILURE
from farside.runner.launch import Launch
from farside.runner.machine import LINUX
from farside.runner.processes import die_with_parent


def enter(launch: Launch, capture: Capture, cgroup: Cgroup | None) -> None:
    """Take on the job's streams, limits and directory, or end the process saying why not."""
    try:
        die_with_parent()
        os.setpgid(0, 0)
        capture.attach()
        if cgroup:
            cgroup.enter()
        if LINUX:
            os.sched_setaffinity(0, launch.cores)
        os.umask(launch.surroundings.umask)
        take_on(launch.surroundings.allowance)
        os.chdir(launch.record.cwd)
    except OSError as problem:
        _give_up(launch, f"Could not start: {problem}.")


def execute(launch: Launch) -> NoReturn:
    command = launch.command()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), launch.environment)
    except FileNotFoundError:
        cure = "Check its spelling, the PATH, and the #! line if it is a script"
        if " " in command[0]:
            cure = "Give each word as its own argument, or run it through `sh -c`"
        _give_up(launch, f"Could not start {command[0]!r}: not found. {cure}.")
    except OSError as problem:
        cure = "A script needs `chmod +x` and a #! line, or its interpreter before it"
        _give_up(launch, f"Could not start {command[0]!r}: {problem.strerror}. {cure}.")


def _give_up(launch: Launch, message: str) -> NoReturn:
    try:
        write_json(launch.file(FAILURE), {"reason": Reason.SETUP, "message": message})
    finally:
        os._exit(EXIT_REFUSED)
