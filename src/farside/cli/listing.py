"""The command that lists jobs, ls, and its table."""

from __future__ import annotations

import itertools
import sys
import time
from typing import TYPE_CHECKING

import click

from farside.cli import dashboard
from farside.cli.parameters import json_flag, labels_filter, parse_labels, print_json
from farside.cli.show import job_json
from farside.model.status import State, Status
from farside.model.units import format_duration, format_size

if TYPE_CHECKING:
    from farside.client.handle import Handle

_HEADINGS = ["ID", "NAME", "STATE", "TARGET", "AGE", "TIME", "MEMORY"]
_NAME_COLUMN = _HEADINGS.index("NAME")
_STATE_COLUMN = _HEADINGS.index("STATE")
_GAP = "  "
_COLOURS = {State.SUCCEEDED: "green", State.FAILED: "red", State.RUNNING: "cyan"}
_WIDEST_CALL = 100  # A job's name with its arguments.
# On a terminal, calls have at least this much room, and messages are left out if they have less.
_NARROWEST_CALL = 20
_NARROWEST_MESSAGE = 11


@click.command()
@click.option("--state", type=click.Choice([state.value for state in State]), help="Only these.")
@click.option("--name", help="Only jobs of this name.")
@labels_filter
@click.option("--group", metavar="ID", help="Only the jobs of this group.")
@click.option("--on", metavar="TARGET", help="Your jobs there, whichever computer submitted them.")
@click.option("-n", "--limit", type=click.IntRange(1), default=50, help="How many (default: 50).")
@click.option("-a", "--all", "everything", is_flag=True, help="No limit.")
@click.option("-w", "--watch", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@json_flag
def ls(
    state: str | None,
    name: str | None,
    labels: tuple[str, ...],
    group: str | None,
    on: str | None,
    limit: int,
    everything: bool,
    watch: bool,
    as_json: bool,
) -> None:
    """List jobs, newest first."""
    from farside.client.console import say
    from farside.client.job import matcher, select

    wanted_labels = parse_labels(labels)
    most = None if everything else limit
    if watch and as_json:
        raise click.UsageError("--watch draws a table; for JSON, run `ls --json` repeatedly.")
    if watch:
        filters_records = name or wanted_labels or group
        is_wanted = matcher(name, wanted_labels, group) if filters_records else None
        if on is not None:
            is_wanted = dashboard.also_on_target(on, is_wanted)
        dashboard.watch(state, is_wanted, most, _table)
        return

    matching = select(state, name, wanted_labels, group, on=on, most=most)
    found = list(itertools.islice(matching, most))
    if as_json:
        print_json([job_json(handle, status) for handle, status in found])
    elif found:
        click.echo("\n".join(_table(found)))
    elif state or name or labels or group or on:
        say("no jobs match")
    else:
        say("no jobs to list; try `farside run`")

    has_more = next(matching, None) is not None
    if has_more:
        say(f"these are the newest {limit}; --all lists the rest")


def _table(jobs: list[tuple[Handle, Status]]) -> list[str]:
    """The lines of the table of jobs. On a terminal, calls and messages are cut to fit."""
    import shutil

    from rich.cells import cell_len, set_cell_size

    from farside.client.console import printable
    from farside.client.run_facts import call_text, differing_params

    rows = [_cells(handle, status) for handle, status in jobs]
    messages = [_message(status) for _, status in jobs]
    widths = [max(map(cell_len, column)) for column in zip(_HEADINGS, *rows)]
    room = sys.maxsize  # For the call and the message.
    if sys.stdout.isatty():
        taken = sum(widths) - widths[_NAME_COLUMN] + len(_GAP) * (len(widths) - 1)
        room = shutil.get_terminal_size().columns - taken
    call_width = _call_width(room, max(map(cell_len, messages)))

    records = [handle.record for handle, _ in jobs]
    for row, record, differing in zip(rows, records, differing_params(records)):
        row[_NAME_COLUMN] = printable(call_text(record, call_width, differing))
    widths[_NAME_COLUMN] = max(cell_len(row[_NAME_COLUMN]) for row in (_HEADINGS, *rows))
    if sys.stdout.isatty():
        widths[_NAME_COLUMN] = min(widths[_NAME_COLUMN], call_width)
    message_width = room - widths[_NAME_COLUMN] - len(_GAP)

    def cut_to(width: int, text: str) -> str:
        if cell_len(text) <= width:
            return text
        return set_cell_size(text, width - 1) + "…"

    def line(row: list[str], colour: str | None, message: str) -> str:
        cells = [set_cell_size(cut_to(width, text), width) for text, width in zip(row, widths)]
        cells[_STATE_COLUMN] = click.style(cells[_STATE_COLUMN], fg=colour)
        if message_width >= _NARROWEST_MESSAGE:
            cells.append(cut_to(message_width, message))
        return _GAP.join(cells).rstrip()

    lines = [line(_HEADINGS, colour=None, message="")]
    for row, message, (_, status) in zip(rows, messages, jobs):
        lines.append(line(row, _COLOURS.get(status.state), message))
    return lines


def _call_width(room: int, longest_message: int) -> int:
    """How much of some room the calls may take. Messages get up to half."""
    for_messages = min(longest_message + len(_GAP), room // 2) if longest_message else 0
    return min(max(room - for_messages, _NARROWEST_CALL), _WIDEST_CALL)


def _message(status: Status) -> str:
    """Why a job waits, has failed, or was cancelled by an earlier step."""
    from farside.client.console import printable

    needs_explaining = status.state in (State.QUEUED, State.FAILED) or status.failed_step
    return printable(status.message) if needs_explaining else ""


def _cells(handle: Handle, status: Status) -> list[str]:
    """A job's cell under each of the headings."""
    from farside.client.console import printable

    name = printable(handle.record.name)
    age = format_duration(max(1, round(time.time() - handle.record.submitted)))
    usage = status.usage
    duration = format_duration(usage.wall_seconds) if usage.wall_seconds else ""
    memory = format_size(usage.peak_memory) if usage.peak_memory else ""
    state = status.headline
    if status.stale_seconds is not None:
        state += f" ({format_duration(max(1, round(status.stale_seconds)))} ago)"
    return [handle.id, name, state, printable(handle.record.target), age, duration, memory]
