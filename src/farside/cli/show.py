"""The commands that look at one job: show and logs."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

import farside
from farside.cli.parameters import json_flag, one_job, print_json
from farside.model.status import Status

if TYPE_CHECKING:
    from farside.client.handle import Handle

_MOST_PACKAGES = 20  # A longer list would push the state and the message off the screen.


def job_json(handle: Handle, status: Status) -> dict[str, Any]:
    """A job as `show`, `ls` and `wait` print it with `--json`."""
    from farside.client.plan import common_json
    from farside.client.run_facts import strict_json

    record = handle.record
    return {
        "id": record.id,
        "name": record.name,
        **status.to_json(),
        "stale_seconds": status.stale_seconds,
        **common_json(record, handle.resources),
        "params": strict_json(record.params),
        "git": record.git,
        "labels": record.spec.labels,
        "group": record.group,
        "submitted": record.submitted,
    }


@click.command()
@one_job
@json_flag
def show(job: str, as_json: bool) -> None:
    """Show what a job was, how it stands, and what it used; or a group's jobs."""
    from farside.cli.groups import group_named, show_group
    from farside.client.cache.explaining import outcome_of
    from farside.client.html import summary_rows
    from farside.client.notifications import deliveries_of
    from farside.client.plan import further_options, table, what_runs
    from farside.client.run_facts import argument_texts, git_text, strict_json
    from farside.client.run_reader import RunReader
    from farside.tuning.sweep import sweep_of

    if (group := group_named(job)) is not None:
        show_group(group, job_json, as_json=as_json)
        return
    found = farside.job(job)
    handle = found._handle
    status = found.status()
    deliveries = deliveries_of(handle, status)
    facts, report = RunReader().read(handle, status)
    cache = outcome_of(handle.home, handle.record)
    if as_json:
        further = {
            **strict_json(facts._asdict()),
            "notifications": [delivery._asdict() for delivery in deliveries],
            "cache": cache.to_json() if cache else None,
        }
        print_json({**job_json(handle, status), **further})
        return

    record = handle.record
    sweep = sweep_of(found)
    rows = {
        "job": f"{record.id} ({record.name})",
        "state": status.headline,
        "message": status.message,
        "exit status": "" if status.exit_code is None else str(status.exit_code),
        **what_runs(record),
        "parameters": _listed(argument_texts(record.params), "="),
        "returned": "" if sweep else facts.value or "",
        "git": git_text(record.git),
        "directory": record.cwd,
        "submitted": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.submitted)),
        "group": record.group or "",
        **further_options(record),
        "cache": str(cache or ""),
        **summary_rows(handle, status),
        "ran in": _listed(facts.place, " "),
        "image": facts.image or further_options(record).get("image", ""),
        "notification": "; ".join(delivery.describe() for delivery in deliveries),
        "last report": ", ".join(f"{name}={value}" for name, value in report.items()),
        "best trial": _describe_best_trial(sweep) if sweep else "",
        "folder": handle.home.job(record.id).path,
        "installed": _describe_packages(facts.packages),
    }
    click.echo(table({name: value for name, value in rows.items() if value}))


def _listed(values: Mapping[str, str], separator: str) -> str:
    return ", ".join(f"{name}{separator}{value}" for name, value in values.items())


def _describe_packages(packages: Mapping[str, str]) -> str:
    if len(packages) > _MOST_PACKAGES:
        return f"{len(packages)} packages; --json lists them"
    return _listed(packages, "==")


def _describe_best_trial(sweep: farside.Sweep) -> str:
    from farside.tuning.ledger import format_params

    best = sweep.best
    if not best:
        return ""
    return f"{best.number}, with {sweep.metric} {best.value:.6g}: {format_params(best.params)}"


@click.command()
@one_job
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--rank", type=int, help="Only this rank's lines, without their marks.")
@click.option(
    "-n", "--tail", metavar="N", type=click.IntRange(min=0), help="Begin with the last N lines."
)
def logs(job: str, follow: bool, rank: int | None, tail: int | None) -> None:
    """Print a job's stdout and stderr, each to its own stream.

    Each line of a group's jobs begins with its item's index.
    """
    from farside.cli.groups import group_named, print_logs
    from farside.client import attach, console
    from farside.client.log_end import log_reader

    if (group := group_named(job)) is not None:
        print_logs(group, follow=follow, rank=rank, tail=tail)
        return
    handle = farside.job(job)._handle
    relay = console.Relay()
    reader = log_reader(handle, rank=rank, last=tail)
    if follow:
        attach.stream(handle, reader, relay)
    else:
        relay.write(reader.read(handle.status()))
