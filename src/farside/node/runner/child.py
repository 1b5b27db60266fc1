"""The first moments of a job's own process, between the fork and the user's code."""

from __future__ import annotations

import errno
import os
import signal
from typing import NoReturn

from farside.model.errors import Error
from farside.model.status import EXIT_REFUSED, Reason
from farside.node.isolation.process import Isolation
from farside.node.runner.capture import Capture
from farside.node.runner.processes import die_with_parent
from farside.state.disk_full import with_room
from farside.state.files import write_json
from farside.state.job_folder import FAILURE


def enter(isolation: Isolation, capture: Capture) -> None:
    """Take on the job's streams, limits and directory, or end the process saying why not."""
    try:
        die_with_parent()
        os.setpgid(0, 0)
        capture.attach()
        os.umask(isolation.launch.submit_context.umask)
        if isolation.launch.has_own_directory or isolation.launch.record.spec.resume_from:
            from farside.node.workdir.layout import lay_out

            with_room(lambda: lay_out(isolation.launch))
        with_room(isolation.enter)
    except (Error, OSError) as problem:
        _give_up(isolation.launch.file(FAILURE), f"Could not start: {str(problem).rstrip('.')}.")


def execute(isolation: Isolation) -> NoReturn:
    become(*isolation.program(), isolation.launch.file(FAILURE))


def become(command: list[str], environment: dict[str, str], failure: str) -> NoReturn:
    """Execute a program, or say in the file `failure` why not."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except FileNotFoundError:
        cure = "Check its spelling, the PATH, and the #! line if it is a script"
        if " " in command[0]:
            cure = "Give each word as its own argument, or run it through `sh -c`"
        _give_up(failure, f"Could not start {command[0]!r}: not found. {cure}.")
    except OSError as problem:
        cure = "A script needs `chmod +x` and a #! line, or its interpreter before it"
        if problem.errno == errno.E2BIG:
            cure = "Put long words and variables in a file, and name that in `inputs`"
        _give_up(failure, f"Could not start {command[0]!r}: {problem.strerror}. {cure}.")


def _give_up(failure: str, message: str) -> NoReturn:
    try:
        with_room(lambda: write_json(failure, {"reason": Reason.SETUP, "message": message}))
    finally:
        os._exit(EXIT_REFUSED)
