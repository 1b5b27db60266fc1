"""The command that shows jobs in TensorBoard."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from farside.cli.parameters import any_jobs, handles_of
from farside.model.errors import SpecError, TargetError

if TYPE_CHECKING:
    from farside.client.handle import Handle

_MOST_CHECKED = 10


def _shown(handle: Handle) -> list[Handle]:
    """A sweep stands for its trials so far."""
    from farside.client.job import Job
    from farside.tuning.sweep import sweep_of

    sweep = sweep_of(Job(handle))
    return [each.job._handle for each in (sweep.trials if sweep else ()) if each.job] or [handle]


def _remark(handle: Handle) -> str | None:
    """Why the board will show nothing of a job for now, if that is so."""
    from farside.board.event_files import event_files
    from farside.client.removal import is_driver

    if is_driver(handle):
        return f"sweep {handle.id} has no trials yet; name it again once it has"
    try:
        if (state := handle.status().state) in ("queued", "starting"):
            return f"job {handle.id} is still {state}; its curves will follow"
        if not event_files(handle):
            lack = "has no event files" + " yet" * (not state.final)
            return f"job {handle.id} {lack}"
    except TargetError as problem:
        return f"{problem} The board keeps trying for job {handle.id}."
    return None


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
    handles = [each for handle in named for each in _shown(handle)]
    ids, ours = [handle.id for handle in handles], Board(current_home())
    if stop:
        ours.drop([*ids, *(handle.id for handle in named)])
        if jobs and ours.jobs() and (address := ours.address()):
            say(f"TensorBoard goes on with its other jobs, at {address}")
        else:
            say("TensorBoard has ended" if ours.stop() else "TensorBoard was not running")
        return
    if not (address := ours.show(ids, port) if ids else ours.address()):
        raise SpecError("TensorBoard is not running. Name its jobs, as in `farside board JOB`.")
    click.echo(address)
    for remark in filter(None, map(_remark, handles[:_MOST_CHECKED])):
        say(remark)
