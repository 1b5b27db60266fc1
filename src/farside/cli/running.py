"""The commands that make things: run, plan, rerun and build."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from farside.cli.interactive import interaction_of, kind_asked_for, stdin_flags, take_part
from farside.cli.parameters import (
    WORDS_LAST,
    CommandFunction,
    given_options,
    job_options,
    json_flag,
    one_job,
    print_json,
)
from farside.cli.submitting import array_asked_for, follow_or_detach, given_task, run_task
from farside.model.errors import SpecError
from farside.model.interaction import PIPE

if TYPE_CHECKING:
    from farside.client.handle import Handle

_BUILD_OPTIONS = ("on", "image", "packages", "gpus", "env", "workdir", "max_project_size")


def what_to_run(command: CommandFunction) -> CommandFunction:
    """Give a command the parameters that `given_task` reads: a job file, words and options."""
    add_file = click.option("-f", "--file", type=click.Path(), help="Read a YAML job file first.")
    add_words = click.argument(
        "words", metavar="COMMAND...", nargs=-1, type=click.Path(readable=False)
    )
    return add_file(add_words(job_options(command)))


def _apply_quiet(ctx: click.Context, param: click.Parameter, quiet: bool) -> None:
    """For `--quiet`, silence farside's own words in all of this process."""
    if quiet:
        from farside.client.console import Relay

        Relay.quiet = True


def _how_to_run(command: CommandFunction) -> CommandFunction:
    """Give a command `--detach` and `--quiet`."""
    add_detach = click.option("-d", "--detach", is_flag=True, help="Print the job's id and return.")
    add_quiet = click.option(
        "-q",
        "--quiet",
        is_flag=True,
        expose_value=False,
        callback=_apply_quiet,
        help="Print only the job's own output.",
    )
    return add_detach(add_quiet(command))


@click.command(context_settings=WORDS_LAST)
@_how_to_run
@stdin_flags
@what_to_run
def run(
    file: str | None,
    words: tuple[str, ...],
    detach: bool,
    interactive: bool,
    tty: bool,
    linger: str | None,
    **flags: Any,
) -> None:
    """Run a command as a job.

    Its output and exit status are the command's own, or 137 out of memory, 124 timeout, and 125 if
    it was refused or could not start. Ctrl-C cancels it; closing the terminal does not. With -it,
    Ctrl-C goes to the command.
    """
    task = given_task(words, given_options(flags), file)
    kind = kind_asked_for(interactive=interactive, tty=tty)
    if interaction := interaction_of(kind, linger, detach=detach):
        from farside.client.interactive.start import start

        take_part(interaction.kind, partial(start, task, interaction))
    else:
        run_task(task, words, detach=detach)


@click.command(context_settings=WORDS_LAST)
@json_flag
@what_to_run
def plan(file: str | None, words: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Show what `run` would create, and create nothing."""
    task = given_task(words, given_options(flags), file)
    if array := array_asked_for(task):  # Its jobs are all alike.
        task = task.options(**array.options)
    job_plan = task.plan()
    if as_json:
        print_json(job_plan._json())
    else:
        click.echo(job_plan)


@click.command()
@one_job
@_how_to_run
@stdin_flags
@click.option("--resume", is_flag=True, help="Start with the files that the old job left.")
@click.option("--downstream", is_flag=True, help="Also rerun the jobs that its failure cancelled.")
@job_options
def rerun(
    job: str,
    detach: bool,
    interactive: bool,
    tty: bool,
    linger: str | None,
    resume: bool,
    downstream: bool,
    **flags: Any,
) -> None:
    """Run a job again, or a group's failures.

    The new job has the old one's code, as it was when that was submitted, and its options unless
    flags change them. It has the environment of this shell. Where a job that it depends on has
    failed and been rerun, it waits for that rerun.
    """
    from farside.client.lookup import find_handle
    from farside.client.rerun import rerun as rerun_jobs
    from farside.client.targets import current_home
    from farside.state.groups import has_group, read_group

    home = current_home()
    options = given_options(flags)
    kind = kind_asked_for(interactive=interactive, tty=tty)
    if downstream and kind:
        raise SpecError("--downstream leaves its jobs running unattended; drop -i and -t.")
    if has_group(home, job):
        if resume or kind:
            flag = "--resume" if resume else "-i"
            raise SpecError(f"{flag} takes one job; `farside ls --group` lists a group's.")
        members = read_group(home, job).jobs
        if downstream:
            _rerun_downstream(members, options)
        else:
            _rerun_failures(job, options)
            _mention_downstream(job, members)
        return

    old = find_handle(home, job)
    if resume:
        options["resume_from"] = old.id
    if downstream:
        _rerun_downstream([old.id], options)
        return
    had = old.record.interaction
    if not kind and had and had.kind != PIPE:  # Stdin is read only if -i says so.
        kind = had.kind
    interaction = interaction_of(kind, linger, detach=detach)

    def submit() -> Handle:
        (new,) = rerun_jobs([old], options, watched=not detach, interaction=interaction)
        _mention_downstream(old.id, [old.id])
        return new

    if interaction:
        take_part(interaction.kind, submit)
    else:
        follow_or_detach(submit(), detach=detach)


def _mention_downstream(reference: str, steps: list[str]) -> None:
    """Tell of the command that reruns what some steps' failure has cancelled, if it has."""
    from farside.client.console import say
    from farside.client.rerun import has_cancelled_others
    from farside.client.targets import current_home

    if has_cancelled_others(current_home(), steps):
        say(f"`farside rerun --downstream {reference}` reruns the jobs that were cancelled with it")


def _rerun_downstream(steps: list[str], options: dict[str, Any]) -> None:
    """Run failed steps again with what they cancelled, and print the ids of the new jobs."""
    from farside.client.console import say
    from farside.client.rerun import rerun_downstream
    from farside.client.targets import current_home

    new_jobs = rerun_downstream(current_home(), steps, options)
    for job in new_jobs:
        click.echo(job.id)
    if not new_jobs:
        say("nothing is left to rerun; --downstream takes only what failed or was cancelled")


def _rerun_failures(group_id: str, options: dict[str, Any]) -> None:
    """Run a group's failures again, and print the ids of the new jobs."""
    from farside.client.console import say
    from farside.client.group import group

    old_group = group(group_id)
    old_jobs = set(old_group.jobs)
    new_jobs = [job for job in old_group.rerun(**options).jobs if job not in old_jobs]
    for job in new_jobs:
        click.echo(job.id)
    if not new_jobs:
        say(f"nothing is rerun, since no job of group {group_id} has failed or was cancelled")


def _what_to_build(command: CommandFunction) -> CommandFunction:
    """Give a command the words of an image's own command, and the options that bear on an image."""
    add_words = click.argument("words", metavar="[COMMAND]...", nargs=-1)
    return add_words(job_options(command, _BUILD_OPTIONS))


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

    relay = Relay()
    command = command_words(words) if words else ()
    try:
        with submitting(current_home()):
            image = build_image(command, given_options(flags), registry, platform, relay)
    finally:
        relay.end_progress()
    click.echo(image)
