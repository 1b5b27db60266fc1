"""The command that shows jobs in TensorBoard."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from farside.cli.parameters import any_jobs, handles_of
from farside.model.errors import SpecError, TargetError
from farside.model.status import State

if TYPE_CHECKING:
    from farside.board.control import Board
    from farside.client.handle import Handle

_MOST_JOBS_CHECKED = 10  # For event files, which may take a request to each one's target.


@click.command()
@any_jobs
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve here; 0 is any (default: the first free one from 6006).",
)
@click.option("--stop", is_flag=True, help="End TensorBoard, or take only these jobs off it.")
def board(jobs: tuple[str, ...], port: int | None, stop: bool) -> None:
    """Show jobs in TensorBoard, live, and print its address.

    It reads the event files that they write, in any folder, and runs until --stop. Jobs
    named later are added to it.
    """
    from farside.board.control import Board
    from farside.client.console import say
    from farside.client.targets import current_home

    named = handles_of(jobs)
    shown = []
    for handle in named:
        shown += _jobs_to_show(handle)
    tensorboard = Board(current_home())

    if stop:
        tensorboard.drop([handle.id for handle in (*shown, *named)])
        _stop(tensorboard, unless_jobs_are_left=bool(jobs))
        return

    ids = [handle.id for handle in shown]
    address = tensorboard.show(ids, port) if ids else tensorboard.address()
    if not address:
        raise SpecError("TensorBoard is not running. Name its jobs, as in `farside board JOB`.")
    click.echo(address)
    for handle in shown[:_MOST_JOBS_CHECKED]:
        if reason := _why_nothing_is_shown(handle):
            say(reason)


def _jobs_to_show(handle: Handle) -> list[Handle]:
    """The jobs that one stands for: a sweep's trials so far, if it has any, and else itself."""
    from farside.client.job import Job
    from farside.tuning.sweep import sweep_of

    sweep = sweep_of(Job(handle))
    if not sweep:
        return [handle]
    trials = [trial.job._handle for trial in sweep.trials if trial.job]
    return trials or [handle]


def _stop(tensorboard: Board, *, unless_jobs_are_left: bool) -> None:
    from farside.client.console import say

    goes_on = unless_jobs_are_left and tensorboard.jobs()
    address = tensorboard.address() if goes_on else None
    if address:
        say(f"TensorBoard goes on with its other jobs, at {address}")
        return
    was_running = tensorboard.stop()
    say("TensorBoard has ended" if was_running else "TensorBoard was not running")


def _why_nothing_is_shown(handle: Handle) -> str | None:
    """Why the board will show nothing of a job for now, if that is so."""
    from farside.board.event_files import event_files
    from farside.client.removal import is_driver

    if is_driver(handle):
        return f"sweep {handle.id} has no trials yet; name it again once it has"
    try:
        state = handle.status().state
        if state in (State.QUEUED, State.STARTING):
            return f"job {handle.id} is still {state}; its curves will follow"
        if event_files(handle):
            return None
    except TargetError as problem:
        return f"{problem} The board keeps trying for job {handle.id}."
    yet = "" if state.final else " yet"
    return f"job {handle.id} has no event files{yet}"
