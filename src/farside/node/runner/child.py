"""The first moments of a job's own process, between the fork and the user's code."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Callable
from typing import NoReturn

from farside.model.errors import Error, TargetError
from farside.model.status import EXIT_REFUSED, Reason
from farside.node.isolation.process import Isolation
from farside.node.runner.capture import Capture
from farside.node.runner.launch import Launch
from farside.node.runner.processes import die_with_parent
from farside.state.disk_full import retry_while_full
from farside.state.files import write_json
from farside.state.job_folder import FAILURE


def enter(
    isolation: Isolation, capture: Capture, attach_stdin: Callable[[], None] | None = None
) -> None:
    """Take on the job's streams, limits and directory, or end the process saying why not."""
    launch = isolation.launch
    try:
        die_with_parent()
        if os.getpgrp() != os.getpid():  # With a terminal it already leads a session.
            os.setpgid(0, 0)
        capture.attach()
        if attach_stdin:
            attach_stdin()
        if launch.handout.problem:
            raise TargetError(launch.handout.problem)
        os.umask(launch.submit_context.umask)
        if launch.has_own_directory or launch.record.spec.resume_from:
            from farside.node.workdir.layout import lay_out

            retry_while_full(lambda: lay_out(launch))
        elif launch.record.spec.inputs:  # They are values with no files.
            from farside.node.workdir.values import link_values

            retry_while_full(lambda: link_values(launch, mounted={}))
        retry_while_full(isolation.enter)
    except (Error, OSError) as problem:
        refuse(launch, problem)


def refuse(launch: Launch, problem: Exception) -> NoReturn:
    """End the job's process before its code begins, as a failure of its set-up."""
    _give_up(launch.file(FAILURE), f"Could not start: {str(problem).rstrip('.')}.")


def execute(isolation: Isolation) -> NoReturn:
    """Replace this process with the job's program."""
    command, environment = isolation.program()
    become(command, environment, isolation.launch.file(FAILURE))


def become(command: list[str], environment: dict[str, str], failure_file: str) -> NoReturn:
    """Execute a program, or say in `failure_file` why not."""
    program = command[0]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(program, command, environment)
    except FileNotFoundError:
        advice = "Check its spelling, the PATH, and the #! line if it is a script"
        if " " in program:
            advice = "Give each word as its own argument, or run it through `sh -c`"
        _give_up(failure_file, f"Could not start {program!r}: not found. {advice}.")
    except OSError as problem:
        advice = "A script needs `chmod +x` and a #! line, or its interpreter before it"
        if problem.errno == errno.E2BIG:
            advice = "Put long words and variables in a file, and name that in `inputs`"
        _give_up(failure_file, f"Could not start {program!r}: {problem.strerror}. {advice}.")


def _give_up(failure_file: str, message: str) -> NoReturn:
    """End the process, and leave its runner the reason."""
    try:
        retry_while_full(
            lambda: write_json(failure_file, {"reason": Reason.SETUP, "message": message})
        )
    finally:
        os._exit(EXIT_REFUSED)
