"""The views that keep themselves up to date: `ui` in a browser, and `ls --watch` in a terminal."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from farside.model.status import State, Status

if TYPE_CHECKING:
    from farside.client.handle import Handle
    from farside.model.record import Record

    Found = list[tuple[Handle, Status]]

_PAUSE = 1.0


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="PORT",
    help="Serve here (default: any free one).",
)
def ui(port: int) -> None:
    """Show jobs in a browser, live, and print the page's address.

    It serves this machine only, until Ctrl-C. Whoever has the address can read and cancel your
    jobs.
    """
    from farside.client.console import say
    from farside.client.targets import current_home
    from farside.ui.server import DashboardServer

    with DashboardServer(current_home(), port) as server:
        click.echo(server.address)
        say("open this address in a browser; Ctrl-C ends the page, and no job")
        server.serve_forever()


def _looks(
    state: str | None, wanted: Callable[[Record], bool] | None, limit: int | None
) -> Iterator[tuple[Found, list[str]]]:
    """Again and again: the jobs whose state is known, and a sentence on any others."""
    from farside.client.console import printable
    from farside.client.targets import current_home
    from farside.ui.status_cache import StatusCache

    survey = StatusCache(current_home())
    while True:
        began = time.monotonic()
        rows = list(itertools.islice(survey.rows([State(state)] if state else [], wanted), limit))
        notes = [
            row.problem or f"Asking {row.handle.record.target if row.handle else row.id}…"
            for row in rows
            if row.problem or not row.status
        ]
        found = [(row.handle, row.status) for row in rows if row.handle and row.status]
        yield found, [*map(printable, dict.fromkeys(notes))] if rows else ["No jobs to list yet."]
        time.sleep(max(_PAUSE, time.monotonic() - began))


def watch(
    state: str | None,
    wanted: Callable[[Record], bool] | None,
    limit: int | None,
    table: Callable[[Found], list[str]],
) -> None:
    """Redraw the table until Ctrl-C. Into a pipe, print it again when a job's state changes."""
    from collections import Counter

    from rich.live import Live
    from rich.text import Text

    looks, last = _looks(state, wanted, limit), None
    if not sys.stdout.isatty():
        for found, notes in looks:
            if (now := ([(handle.id, status.state) for handle, status in found], notes)) != last:
                click.echo("\n".join([*notes, *(table(found) if found else ()), ""]))
            last = now
    with Live(screen=True, auto_refresh=False) as screen:
        for found, notes in looks:
            counts = Counter(status.state for _, status in found)
            tally = ", ".join(f"{counts[each]} {each}" for each in State if counts[each])
            top = "  ".join(filter(None, [time.strftime("%H:%M:%S"), tally, "(Ctrl-C leaves)"]))
            lines = [click.style(top, dim=True), *notes, "", *(table(found) if found else ())]
            screen.update(Text.from_ansi("\n".join(lines)), refresh=True)
