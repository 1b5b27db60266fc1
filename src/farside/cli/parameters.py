"""What several commands share: flags and arguments, and the ways to print and to ask."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from farside.model.errors import Error
from farside.model.spec import OPTIONS, parse_options

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from farside.client.handle import Handle

CommandFunction = TypeVar("CommandFunction", bound=Callable[..., Any])

# A command's `context_settings`, if its last arguments are another program's command line. Options
# then end at the first argument, so that the program's own flags are never taken for farside's.
WORDS_LAST = {"allow_interspersed_args": False}

_MOST_JOBS_COMPLETED = 200


def _complete_job(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """The ids and names of recent jobs that begin with what was typed."""
    from click.shell_completion import CompletionItem

    from farside.client.lookup import stored_jobs
    from farside.client.targets import current_home

    recent = list(itertools.islice(stored_jobs(current_home()), _MOST_JOBS_COMPLETED))
    hints = {handle.id: handle.record.name for handle in recent}
    for handle in recent:
        hints[handle.record.name] = "the newest of this name"
    return [
        CompletionItem(word, help=hint) for word, hint in hints.items() if word.startswith(typed)
    ]


def _complete_target(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """The names of targets that begin with what was typed; none if the configuration is wrong."""
    from farside.client.targets import named_targets

    try:
        return [name for name in named_targets() if name.startswith(typed)]
    except Error:
        return []


one_job = click.argument("job", shell_complete=_complete_job)
many_jobs = click.argument(
    "jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=_complete_job
)
any_jobs = click.argument("jobs", metavar="[JOB]...", nargs=-1, shell_complete=_complete_job)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
labels_filter = click.option(
    "--labels",
    metavar="KEY=VALUE",
    multiple=True,
    help="Only jobs with this label. May be repeated.",
)
yes_flag = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


def job_options(command: CommandFunction, names: Iterable[str] = OPTIONS) -> CommandFunction:
    """Give a command a flag for each of these options of a job."""
    completions = {"after": _complete_job, "on": _complete_target}
    for name in reversed(list(names)):  # Help lists first the flag that was added last.
        form = OPTIONS[name]["form"]
        is_repeatable = form.endswith("...")
        help_text = OPTIONS[name]["help"]
        if is_repeatable:
            help_text += " May be repeated."
        flag = f"--{name.replace('_', '-')}"
        add_flag = click.option(
            f"{flag}/--no-cache" if name == "cache" else flag,
            metavar=form.removesuffix("..."),
            is_flag=None if form else True,
            default=None,
            multiple=is_repeatable,
            help=help_text,
            shell_complete=completions.get(name),
        )
        command = add_flag(command)
    return command


def given_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Parse the flags of `job_options`, less those that were not given."""
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    return parse_options(given)


def parse_labels(labels: tuple[str, ...]) -> dict[str, str] | None:
    """The labels that a `--labels` filter names, or None if it was not given."""
    return given_options({"labels": labels}).get("labels")


def handles_of(references: tuple[str, ...]) -> list[Handle]:
    """The jobs that ids, names and group ids stand for."""
    from farside.client.job import expand_groups
    from farside.client.lookup import find_handle
    from farside.client.targets import current_home

    home = current_home()
    return [find_handle(home, id) for id in expand_groups(home, references)]


def print_json(value: object) -> None:
    import json

    click.echo(json.dumps(value, indent=2))


def print_rows(rows: list[list[str]]) -> None:
    """Print a table in aligned columns, with any control characters spelt out."""
    from farside.client.console import printable

    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths)]
        click.echo(printable("  ".join(cells).rstrip()))


def confirm(question: str, yes: bool) -> bool:
    """Whether to go ahead: with `--yes`, or on a yes at the terminal. With neither, say why not."""
    from farside.client.console import say

    if yes:
        return True
    if not os.isatty(0):
        say("nothing was changed; add --yes to go ahead")
        return False
    return click.confirm(question, err=True)
