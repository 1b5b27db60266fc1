"""The commands that delete: rm and gc."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING

import click

from farside.cli.parameters import (
    agreed,
    any_jobs,
    given_options,
    json_flag,
    print_json,
    print_rows,
    yes_flag,
)
from farside.model.errors import SpecError
from farside.model.resources import parse_named
from farside.model.status import EXIT_REFUSED, State
from farside.model.units import count_of, format_size, parse_duration, parse_size

if TYPE_CHECKING:
    from farside.client.handle import Handle


def _adopt(driver: Handle) -> object:
    """Listing a sweep's trials puts those of a server on record here."""
    from farside.client.job import Job
    from farside.tuning.sweep import sweep_of

    return (sweep := sweep_of(Job(driver))) and sweep.trials


def _has_results(handle: Handle) -> bool:
    from farside.client.job import Job
    from farside.tuning.sweep import sweep_of

    return bool((sweep := sweep_of(Job(handle))) and sweep.best)


def _once(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise click.BadParameter("give it once")
    return values[0] if values else None


_filter = partial(click.option, multiple=True, callback=_once)


def _age(text: str) -> float:
    return float(parse_named("older-than", partial(parse_duration, zero=True), text))


@click.command()
@any_jobs
@_filter("--state", type=click.Choice([state.value for state in State]), help="Only these.")
@_filter("--name", help="All jobs of this name.")
@click.option("--labels", metavar="KEY=VALUE...", multiple=True, help="Jobs with this label.")
@_filter("--group", metavar="ID", help="The jobs of this group.")
@_filter("--older-than", metavar="TIME", help="Jobs that ended at least this long ago.")
@click.option("-f", "--force", is_flag=True, help="Cancel those that have not ended; spare none.")
@click.option("--wait", is_flag=True, help="Wait until they, and jobs that need them, have ended.")
@click.option("--dry-run", is_flag=True, help="List the jobs, and delete nothing.")
@json_flag
def rm(
    jobs: tuple[str, ...],
    state: str | None,
    name: str | None,
    labels: tuple[str, ...],
    group: str | None,
    older_than: str | None,
    force: bool,
    wait: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete jobs, with their logs, results and outputs.

    Name them, or give filters, all of which a job must match.
    """
    from farside.client.console import say
    from farside.client.job import expand, select
    from farside.client.removal import Removal, ended_for, readable
    from farside.client.targets import current_home
    from farside.state.groups import has_group, read_group, remove_group
    from farside.state.job_index import JobStore

    given = [("state", state), ("name", name), ("group", group), ("older-than", older_than)]
    filters = [(f, v) for f, v in (*given, *(("labels", v) for v in labels)) if v is not None]
    for flag, _ in (pair for pair in filters if not pair[1].strip(", ")):
        raise SpecError(f"--{flag} is empty, so nothing was removed; give it a value.")
    if not (jobs or filters):
        raise SpecError("Name the jobs to remove, or give a filter, such as --older-than 7d.")
    if force and wait:
        raise SpecError("--force cancels what --wait would wait for; choose one.")
    home = current_home()
    ids, removal = expand(home, jobs), Removal(home, _adopt, force=force, wait=wait)
    if filters:
        age = None if older_than is None else _age(older_than)
        wanted, named = given_options({"labels": labels}).get("labels"), set(ids)
        if labels and not wanted:
            raise SpecError("--labels names no label, so nothing was removed; write KEY=VALUE.")
        ids = [
            handle.id
            for handle, status in select(state, name, wanted, group)
            if (not jobs or handle.id in named)
            and (age is None or ended_for(handle, status) >= age)
        ][::-1]
        if state in (State.FAILED, State.CANCELLED) and not (force or jobs):
            for sweep in filter(_has_results, readable(home, ids)):
                say(f"keeping sweep {sweep.id}, which has results; to remove it, give its id")
                ids.remove(sweep.id)
        if not (force or wait) and (needed := removal.in_use(readable(home, ids))):
            users = " ".join(sorted({user.id for found in needed.values() for user in found})[:5])
            say(f"keeping {count_of(len(needed), 'job')} for those that have not ended: {users}")
            ids = [id for id in ids if id not in needed]
    if dry_run:
        handles = readable(home, ids)
        names = {each.id: each.record.name for each in (*handles, *removal.trials_of(handles))}
        ids = list(dict.fromkeys([*ids, *names]))
        if not as_json:
            print_rows([[id, names.get(id, "(damaged)")] for id in ids])
    else:
        ids = removal.remove(ids)
        for id in (id for id in (*jobs, group or "") if has_group(home, id)):
            if not any(map(JobStore(home).exists, read_group(home, id).jobs)):
                remove_group(home, id)
    if as_json:
        print_json(ids)
    if filters or dry_run:
        done = "would remove" if dry_run else "removed"
        say(f"{done} {count_of(len(ids), 'job')}" if ids else "no jobs match")


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@click.option("--older-than", metavar="TIME", help="Also jobs that ended at least this long ago.")
@click.option("--max-size", metavar="SIZE", help="Also the oldest ended jobs, until all fit in it.")
@click.option("--all", "everything", is_flag=True, help="Also rented machines that may be at work.")
@click.option("--dry-run", is_flag=True, help="Only show.")
@yes_flag
@json_flag
def gc(
    names: tuple[str, ...],
    older_than: str | None,
    max_size: str | None,
    everything: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Show what nothing uses, and delete it on a yes.

    It looks at this machine and for rented machines; at a server, cluster or store only if its
    TARGET is named. No job is deleted without --older-than or --max-size.
    """
    from farside.client.console import say
    from farside.client.garbage import Collection
    from farside.client.removal import Removal
    from farside.client.targets import current_home, find_targets

    limits = {} if older_than is None else {"age": _age(older_than)}
    limits |= {} if max_size is None else {"size": parse_named("max-size", parse_size, max_size)}
    home = current_home()
    collection = Collection(home, find_targets(names) if names else [], Removal(home, _adopt))
    found = collection.find(**limits)
    doomed = [each for each in found if each.stray or everything]
    if not as_json:
        print_rows(
            [
                [
                    "delete" if each.stray or everything else "keep",
                    f"{each.kind} {each.name}".strip(),
                    each.place,
                    format_size(each.size) * bool(each.size),
                    each.about,
                ]
                for each in found
            ]
        )
    size = format_size(sum(each.size for each in doomed))
    say(f"this would free {size}" if doomed else "found nothing to delete")
    gone, failed = set(), set()
    if doomed and not dry_run and agreed("Delete these?", yes):
        for each in (each for each in doomed if (each.place, each.name) not in failed):
            failed.add((each.place, each.name))  # What a place shares goes, or stays, together.
            with collection.trying():
                if each.delete():
                    gone.add(each)
                failed.remove((each.place, each.name))
        rest = "; the rest failed, or has come into use" * (len(gone) < len(doomed))
        say(f"freed {format_size(sum(each.size for each in gone))}{rest}")
    if as_json:
        fields = "kind", "name", "place", "about", "size", "stray"
        print_json([{**{n: getattr(e, n) for n in fields}, "deleted": e in gone} for e in found])
    sys.exit(EXIT_REFUSED if collection.failed else 0)
