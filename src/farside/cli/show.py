"""The commands that only look: ls, show, logs and doctor."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Any

import click

import farside
from farside.cli import dashboard
from farside.cli.parameters import given_options, json_flag, one_job, print_json
from farside.model.status import EXIT_REFUSED, State, Status
from farside.model.units import format_duration, format_size

if TYPE_CHECKING:
    from farside.client.handle import Handle

_COLOURS = {State.SUCCEEDED: "green", State.FAILED: "red", State.RUNNING: "cyan"}
_MEMORY_LIMITS = {
    "cgroup": "held by a cgroup",
    "systemd": "held by a cgroup, through systemd-run --user",
    "sampling": "held by sampling (no cgroup can be made here), so a job may overshoot briefly",
    "none": "not enforced on this system",
}
_CPU_LIMITS = {
    "affinity": "held by core affinity and thread counts",
    "threads": "thread counts only; not enforced on this system",
}


def job_json(handle: Handle, status: Status) -> dict[str, Any]:
    from farside.client.plan import described

    record = handle.record
    return {
        "id": record.id,
        "name": record.name,
        **status.to_json(),
        **described(record, handle.resources),
        "labels": record.spec.labels,
        "group": record.group,
        "submitted": record.submitted,
    }


def _table(found: list[tuple[Handle, Status]]) -> list[str]:
    import shutil

    from rich.cells import cell_len, set_cell_size

    from farside.client.console import printable

    rows = [("ID", "NAME", "STATE", "AGE", "TIME", "MEMORY", "")]
    for handle, status in found:
        usage, record = status.usage, handle.record
        age = format_duration(max(1, round(time.time() - record.submitted)))
        ran = usage.wall_seconds
        figures = (format_duration(ran), format_size(usage.peak_memory)) if ran else ("", "")
        note = status.message if status.state in (State.QUEUED, State.FAILED) else ""
        rows.append(
            (record.id, printable(record.name), status.headline, age, *figures, printable(note))
        )
    widths = [max(map(cell_len, column)) for column in zip(*rows)][:-1]
    room = sys.maxsize
    if sys.stdout.isatty():
        widths[1] = min(widths[1], 30)
        room = shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths)

    def fit(text: str, width: int) -> str:
        return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"

    lines = []
    for row, state in zip(rows, [None, *(status.state for _, status in found)]):
        cells = [set_cell_size(fit(text, width), width) for text, width in zip(row, widths)]
        cells[2] = click.style(cells[2], fg=state and _COLOURS.get(state))
        lines.append("  ".join([*cells, fit(row[-1], room) if room > 10 else ""]).rstrip())
    return lines


@click.command()
@click.option("--state", type=click.Choice([state.value for state in State]), help="Only these.")
@click.option("--name", help="Only jobs of this name.")
@click.option("--labels", metavar="KEY=VALUE...", multiple=True, help="Only jobs with this label.")
@click.option("--group", metavar="ID", help="Only the jobs of this group.")
@click.option("-n", "--limit", type=click.IntRange(1), default=50, help="How many (default: 50).")
@click.option("-a", "--all", "everything", is_flag=True, help="No limit.")
@click.option("-w", "--watch", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@json_flag
def ls(
    state: str | None,
    name: str | None,
    labels: tuple[str, ...],
    group: str | None,
    limit: int,
    everything: bool,
    watch: bool,
    as_json: bool,
) -> None:
    """List jobs, newest first."""
    from farside.client.console import say
    from farside.client.job import matcher, select

    wanted = name, given_options({"labels": labels}).get("labels"), group
    if watch and as_json:
        raise click.UsageError("--watch draws a table; for JSON, run `ls --json` repeatedly.")
    if watch:
        matches = matcher(*wanted) if any(wanted) else None
        dashboard.watch(state, matches, None if everything else limit, _table)
    matching = select(state, *wanted)
    found = list(itertools.islice(matching, None if everything else limit))
    if as_json:
        print_json([job_json(handle, status) for handle, status in found])
    elif found:
        click.echo("\n".join(_table(found)))
    else:
        say(
            "no jobs match"
            if state or name or labels or group
            else "no jobs to list; try `farside run`"
        )
    if next(matching, None):
        say(f"these are the newest {limit}; --all lists the rest")


def _last_report(handle: Handle, status: Status) -> dict[str, Any]:
    """Without holding or parsing all the others."""
    from farside.state.files import json_lines
    from farside.state.job_folder import METRICS, in_attempt

    for attempt in range(status.attempt, 0, -1):
        name = in_attempt(attempt, METRICS)
        with contextlib.suppress(FileNotFoundError), handle.backend.open(handle.id, name) as file:
            if rows := json_lines(b"".join(deque(file, maxlen=100))):
                return rows[-1]
    return {}


def _best(sweep: farside.Sweep) -> str:
    from farside.tuning.ledger import format_params

    if not (best := sweep.best):
        return ""
    return f"{best.number}, with {sweep.metric} {best.value:.6g}: {format_params(best.params)}"


@click.command()
@one_job
@json_flag
def show(job: str, as_json: bool) -> None:
    """Show how a job stands, and what it used."""
    from farside.client.html import facts
    from farside.client.notifications import delivered
    from farside.client.plan import further_options, table, what_runs
    from farside.tuning.sweep import sweep_of

    found = farside.job(job)
    handle, status = found._handle, found.status()
    sent = delivered(handle, status)
    if as_json:
        print_json({**job_json(handle, status), "notifications": [each._asdict() for each in sent]})
        return
    record = handle.record
    sweep = sweep_of(found)
    report = {} if sweep else _last_report(handle, status)  # A driver's are its ledger.
    rows = {
        "job": f"{record.id} ({record.name})",
        "state": status.headline,
        "message": status.message,
        "exit status": "" if status.exit_code is None else str(status.exit_code),
        **what_runs(record),
        "directory": record.cwd,
        "submitted": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.submitted)),
        "group": record.group or "",
        **further_options(record),
        **facts(handle, status),
        "notification": "; ".join(each.describe() for each in sent),
        "last report": ", ".join(f"{k}={v}" for k, v in report.items()),
        "best trial": _best(sweep) if sweep else "",
        "folder": handle.home.job(record.id).path,
    }
    click.echo(table({name: value for name, value in rows.items() if value}))


@click.command()
@one_job
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--rank", type=int, help="Only this rank's lines, without their marks.")
def logs(job: str, follow: bool, rank: int | None) -> None:
    """Print a job's stdout and stderr, each to its own stream."""
    from farside.client import attach, console
    from farside.client.handle import Tail

    handle, relay = farside.job(job)._handle, console.Relay()
    if follow:
        attach.stream(handle, Tail(handle, rank), relay)
    else:
        relay.write(Tail(handle, rank).read(handle.status()))


def _check_target(name: str, as_json: bool) -> None:
    from farside.client.plan import table
    from farside.client.targets import current_home, find_targets
    from farside.config.documents import to_yaml

    found = find_targets((name,))[0].backend(current_home()).check()
    rows = table({**found.facts, "problems": " ".join(found.problems) or "none"})
    if as_json:
        print_json({**found.facts, "problems": found.problems, "document": found.document})
    else:
        click.echo(to_yaml(found.document, rows) if found.document else rows)
    sys.exit(EXIT_REFUSED if found.problems else 0)


@click.command()
@click.argument("target", required=False)
@json_flag
def doctor(target: str | None, as_json: bool) -> None:
    """Check this machine and its limits, or a target and your rights there."""
    if target not in (None, "local"):
        _check_target(target, as_json)
    from farside.backends.host.local import LocalBackend
    from farside.client.plan import table
    from farside.client.targets import config_path, current_home, named_targets

    home, targets = current_home(), named_targets()
    facts = LocalBackend(home, "local", targets["local"].settings).describe()
    about = {"version": farside.__version__, "python": sys.executable, "home": home.path}
    if as_json:
        print_json({**about, "config": config_path(), "targets": list(targets), **facts})
    else:
        rows = {
            **about,
            "config": config_path(),
            "targets": ", ".join(targets),
            "agent": f"answers, as process {facts['agent_pid']}",
            "CPUs": f"{facts['cpus']:g}",
            "CPU limits": _CPU_LIMITS[facts["cpu_limits"]],
            "memory": format_size(facts["memory"]),
            "memory limits": _MEMORY_LIMITS[facts["memory_limits"]],
            "GPUs": "" if facts["gpus"] else "none found",
            **{f"GPU {n}": f"{gpu['model']} ({gpu['id']})" for n, gpu in enumerate(facts["gpus"])},
            "problem": " ".join(facts["problems"]),
        }
        click.echo(table({name: value for name, value in rows.items() if value}))
    sys.exit(EXIT_REFUSED if facts["problems"] else 0)
