"""What `farside run` does with its command line, once that is parsed. It needs no click."""

from __future__ import annotations

import os
import select
import stat
from typing import TYPE_CHECKING, Any

from farside.cli.following import follow
from farside.model.command_flags import SBATCH_MODULE
from farside.model.errors import SpecError
from farside.model.interaction import only_reads_stdin
from farside.model.spec import Options, merge_options

if TYPE_CHECKING:
    from farside.client.batch_script import Array
    from farside.client.handle import Handle
    from farside.client.payload import Arguments
    from farside.client.task import Task

_NO_ARGUMENTS: Arguments = ((), {})  # A command line has all its words already.


def given_task(words: tuple[str, ...], options: Options, file: str | None = None) -> Task[..., int]:
    """The task that a command line describes. Its words and options win over its job file's."""
    from farside.client.task import command

    file_command = None
    file_options: dict[str, Any] = {}
    if file is not None:
        from farside.config.job_file import read_job_file

        file_command, file_options = read_job_file(file)
    to_run = words or file_command
    if not to_run:
        cause = f"{file} has no `command:`, and none follows" if file else "There is nothing to run"
        raise SpecError(f"{cause}. Give a command, as in `farside run python train.py`.")
    return command(to_run, **merge_options(file_options, options))


def array_asked_for(task: Task[..., int]) -> Array | None:
    """The array that a task's #SBATCH lines ask for, if they do."""
    if callable(task._work) or SBATCH_MODULE not in task._work[2:3]:
        return None
    from farside.client.batch_script import array_of

    return array_of(task._work, task._options)


def _stdin_has_data() -> bool:
    """Whether stdin is a file or a pipe with something in it, which was meant for the job."""
    try:
        stdin = os.fstat(0)
    except OSError:
        return False
    if stat.S_ISFIFO(stdin.st_mode):
        poll = select.poll()
        poll.register(0, select.POLLIN)
        return any(events & select.POLLIN for _, events in poll.poll(0))
    return stat.S_ISREG(stdin.st_mode) and stdin.st_size > 0


def follow_or_detach(handle: Handle, *, detach: bool) -> None:
    """Show a submitted job's output and exit with its status; with `detach`, only print its id."""
    from farside.client import attach, console

    relay = console.Relay()
    if detach:
        relay.say(attach.announcement(handle))
        print(handle.id, flush=True)
        return
    if _stdin_has_data():
        relay.say("a job's stdin is empty; to pass this one on, add -i")
    follow(handle, relay)


def _refuse_if_idle(words: tuple[str, ...]) -> None:
    """Refuse a shell or a Python that would find its stdin empty, and succeed at once."""
    if only_reads_stdin(words):
        line = " ".join(words)
        raise SpecError(
            f"`{line}` would end at once, since a job's stdin is empty. Use `farside run -it "
            f"{line}` for a terminal, or -i to pass on a pipe or a file."
        )


def run_task(task: Task[..., int], words: tuple[str, ...], *, detach: bool) -> None:
    """Submit the task of a command line, or its array, and follow that unless `detach` is set."""
    if array := array_asked_for(task):
        from farside.cli.array_jobs import run_array

        run_array(array, detach=detach)
    else:
        _refuse_if_idle(words)
        follow_or_detach(task._start(_NO_ARGUMENTS, watched=not detach), detach=detach)
