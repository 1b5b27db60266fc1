"""The commands that make things: run, plan, rerun and build."""

from __future__ import annotations

import os
import stat
import sys
from typing import TYPE_CHECKING, Any

import click

from farside.cli.parameters import F, given_options, job_options, json_flag, one_job, print_json
from farside.model.errors import SpecError
from farside.model.spec import merge_options
from farside.model.status import EXIT_REFUSED, Reason

if TYPE_CHECKING:
    from farside.client.handle import Handle
    from farside.client.task import Task

# Options end at the first word of the command, so that its own flags are never taken for ours.
WORDS_LAST = {"allow_interspersed_args": False}


def what_to_run(command: F) -> F:
    file = click.option("-f", "--file", type=click.Path(), help="Read a YAML job file first.")
    words = click.argument("words", metavar="COMMAND...", nargs=-1, type=click.Path(readable=False))
    return file(words(job_options(command)))


def _hush(ctx: click.Context, param: click.Parameter, quiet: bool) -> bool:
    if quiet:
        from farside.client.console import Relay

        Relay.quiet = True
    return quiet


def _how_to_run(command: F) -> F:
    detach = click.option("-d", "--detach", is_flag=True, help="Print the job's id and return.")
    quiet = click.option(
        "-q", "--quiet", is_flag=True, callback=_hush, help="Print only the job's own output."
    )
    return detach(quiet(command))


def given_task(file: str | None, words: tuple[str, ...], flags: dict[str, Any]) -> Task[..., int]:
    from farside.client.task import command

    from_file, options = None, dict[str, Any]()
    if file is not None:
        from farside.config.job_file import read_job_file

        from_file, options = read_job_file(file)
    if not (to_run := words or from_file):
        where = f"{file} has no `command:`, and none follows" if file else "There is nothing to run"
        raise SpecError(f"{where}. Give a command, as in `farside run python train.py`.")
    return command(to_run, **merge_options(options, given_options(flags)))


def _input_is_waiting() -> bool:
    import select

    try:
        found = os.fstat(0)
    except OSError:
        return False
    if stat.S_ISFIFO(found.st_mode):
        poll = select.poll()
        poll.register(0, select.POLLIN)
        return any(events & select.POLLIN for _, events in poll.poll(0))
    return stat.S_ISREG(found.st_mode) and found.st_size > 0


def _launch(handle: Handle, detach: bool, quiet: bool) -> None:
    from farside.client import attach, console
    from farside.state.log_frames import CUT_SHORT

    relay = console.Relay()
    if detach:
        relay.say(attach.announcement(handle))
        click.echo(handle.id)
        return
    if _input_is_waiting():
        relay.say("a job's stdin is empty; to give it a file, run sh -c 'COMMAND < FILE'")
    try:
        status = attach.attach(handle, relay)
    except BrokenPipeError:  # As in `farside run yes | head`, where the command itself would end.
        handle.backend.stop([handle.id])
        raise
    cut = CUT_SHORT in status.message
    if quiet and (cut or status.reason == Reason.SETUP):
        console.say(status.message)
    if quiet and relay.loss:
        console.say(relay.loss)
    # Whoever keeps the output must not take a part of it for the whole.
    sys.exit(status.exit_code or EXIT_REFUSED * bool(cut or relay.loss or handle.unfetched))


@click.command(context_settings=WORDS_LAST)
@_how_to_run
@what_to_run
def run(file: str | None, words: tuple[str, ...], detach: bool, quiet: bool, **flags: Any) -> None:
    """Run a command as a job.

    Its output and exit status are the command's own, or 137 out of memory, 124 timeout, and 125 if
    it was refused or could not start. Ctrl-C cancels it; closing the terminal does not.
    """
    task = given_task(file, words, flags)
    _launch(task._start(((), {}), watched=not detach), detach, quiet)


@click.command(context_settings=WORDS_LAST)
@json_flag
@what_to_run
def plan(file: str | None, words: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Show what `run` would create, and create nothing."""
    made = given_task(file, words, flags).plan()
    if as_json:
        print_json(made._json())
    else:
        click.echo(made)


@click.command()
@one_job
@_how_to_run
@click.option("--resume", is_flag=True, help="Start with the files that the old job left.")
@job_options
def rerun(job: str, detach: bool, quiet: bool, resume: bool, **flags: Any) -> None:
    """Run a job again, or a group's failures.

    The new job has the old one's code, as it was when that was submitted, and its options unless
    flags change them. It has the environment of this shell.
    """
    from farside.client import submission
    from farside.client.group import group
    from farside.client.job import find_handle
    from farside.client.targets import current_home
    from farside.state.groups import has_group

    home, options = current_home(), given_options(flags)
    if has_group(home, job):
        if resume:
            raise SpecError("--resume takes one job; `farside ls --group` lists a group's.")
        found = group(job)
        before = set(found.jobs)
        for new in (each for each in found.rerun(**options).jobs if each not in before):
            click.echo(new.id)
        return
    old = find_handle(home, job)
    options |= {"resume_from": old.id} if resume else {}
    _launch(submission.rerun([old], options, watched=not detach)[0], detach, quiet)


def _what_to_build(command: F) -> F:
    words = click.argument("words", metavar="[COMMAND]...", nargs=-1)
    names = "on", "image", "packages", "gpus", "env", "workdir", "max_project_size"
    return words(job_options(command, names))


@click.command(context_settings=WORDS_LAST)
@click.option(
    "--registry", metavar="HOST/NAME[:TAG]|ecr|gar", help="Push here (default: the target's)."
)
@click.option("--platform", default="linux/amd64", show_default=True, help="The image's platform.")
@_what_to_build
def build(words: tuple[str, ...], registry: str | None, platform: str, **flags: Any) -> None:
    """Push an image with this project and its packages, and print its name.

    It needs no Docker daemon, unless --image is a Dockerfile. The image runs COMMAND by default.
    """
    from farside.client.build import build_image
    from farside.client.command_payload import command_words
    from farside.client.console import Relay
    from farside.client.targets import current_home
    from farside.state.gc_lock import submitting

    relay, command = Relay(), command_words(words) if words else ()
    try:
        with submitting(current_home()):
            pushed = build_image(command, given_options(flags), registry, platform, relay)
    finally:
        relay.end_progress()
    click.echo(pushed)
