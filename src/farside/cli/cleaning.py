"""The commands that delete: rm and gc."""

from __future__ import annotations

import math
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from farside.cli.parameters import (
    any_jobs,
    confirm,
    json_flag,
    labels_filter,
    parse_labels,
    print_json,
    print_rows,
    yes_flag,
)
from farside.model.debug_log import debug
from farside.model.errors import SpecError
from farside.model.resources import parse_named
from farside.model.status import EXIT_REFUSED, State
from farside.model.units import count_of, format_size, parse_duration, parse_size

if TYPE_CHECKING:
    from farside.backends.api import Garbage
    from farside.client.garbage import GarbageCollector
    from farside.client.handle import Handle
    from farside.client.removal import Removal
    from farside.state.home import Home

_MOST_USERS_NAMED = 5  # In the note on jobs that are kept because others need them.


class _RemovalFilters(NamedTuple):
    """The flags by which `rm` chooses jobs, as they were typed."""

    state: str | None
    name: str | None
    labels: tuple[str, ...]
    group: str | None
    older_than: str | None

    def given(self) -> list[tuple[str, str]]:
        """The flag and the value of each filter that was given, even if the value is empty."""
        flags = [
            ("--state", self.state),
            ("--name", self.name),
            ("--group", self.group),
            ("--older-than", self.older_than),
            *(("--labels", label) for label in self.labels),
        ]
        return [(flag, value) for flag, value in flags if value is not None]


def _only_value(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise click.BadParameter("give it once")
    return values[0] if values else None


# An option that may be given only once. Of a repeated one, click would keep the last in silence.
_single_option = partial(click.option, multiple=True, callback=_only_value)


def _parse_age(older_than: str) -> float:
    return float(parse_named("older-than", partial(parse_duration, zero=True), older_than))


def _adopt_trials(driver: Handle) -> None:
    """Put on record here the trials that a sweep's driver has submitted on a server."""
    from farside.client.job import Job
    from farside.tuning.sweep import sweep_of

    if sweep := sweep_of(Job(driver)):
        _ = sweep.trials  # Listing them adopts them.


@click.command()
@any_jobs
@_single_option("--state", type=click.Choice([state.value for state in State]), help="Only these.")
@_single_option("--name", help="All jobs of this name.")
@labels_filter
@_single_option("--group", metavar="ID", help="The jobs of this group.")
@_single_option("--older-than", metavar="TIME", help="Jobs that ended at least this long ago.")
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
    from farside.client.job import expand_groups
    from farside.client.removal import Removal
    from farside.client.targets import current_home

    filters = _RemovalFilters(
        state=state, name=name, labels=labels, group=group, older_than=older_than
    )
    has_filters = bool(filters.given())
    _refuse_empty_filters(filters)
    if not jobs and not has_filters:
        raise SpecError("Name the jobs to remove, or give a filter, such as --older-than 7d.")
    if force and wait:
        raise SpecError("--force cancels what --wait would wait for; choose one.")

    home = current_home()
    ids = expand_groups(home, jobs)
    removal = Removal(home, _adopt_trials, force=force, wait=wait)
    if has_filters:
        ids = _matching_ids(filters, among=set(ids) if jobs else None)
        clears_failures = state in (State.FAILED, State.CANCELLED) and not jobs
        if clears_failures and not force:
            ids = _without_sweeps_that_have_results(home, ids)
        if not force and not wait:
            ids = _without_jobs_in_use(home, removal, ids)
    references = (*jobs, group) if group else jobs
    shared = _shared_with_others(home, ids, references)
    ids = [id for id in ids if id not in shared]

    if dry_run:
        names = _names_with_trials(home, removal, ids)
        ids = list(names)
        if not as_json:
            print_rows([[id, job_name] for id, job_name in names.items()])
    else:
        debug(f"removing {count_of(len(ids), 'job')}, and any trials of theirs")
        ids = removal.remove(ids)
        _remove_emptied_groups(home, references, shared)

    if as_json:
        print_json(ids)
    if has_filters or dry_run:
        verb = "would remove" if dry_run else "removed"
        say(f"{verb} {count_of(len(ids), 'job')}" if ids else "no jobs match")


def _refuse_empty_filters(filters: _RemovalFilters) -> None:
    """Refuse a filter with no value, such as an unset shell variable. It might match every job."""
    for flag, value in filters.given():
        if not value.strip(", "):
            raise SpecError(f"{flag} is empty, so nothing was removed; give it a value.")


def _matching_ids(filters: _RemovalFilters, among: set[str] | None) -> list[str]:
    """The jobs that match every filter, oldest first. With `among`, only those of these ids."""
    from farside.client.job import select
    from farside.client.removal import seconds_since_end

    least_age = None if filters.older_than is None else _parse_age(filters.older_than)
    labels = parse_labels(filters.labels)
    if filters.labels and not labels:
        raise SpecError("--labels names no label, so nothing was removed; write KEY=VALUE.")

    newest_first = []
    matching = select(filters.state, filters.name, labels, filters.group, fresh_only=True)
    for handle, status in matching:
        if among is not None and handle.id not in among:
            continue
        if least_age is None or seconds_since_end(handle, status) >= least_age:
            newest_first.append(handle.id)
    return list(reversed(newest_first))


def _without_sweeps_that_have_results(home: Home, ids: list[str]) -> list[str]:
    """Spare each sweep that has a best trial, and say so. Its trials would go with it."""
    from farside.client.console import say
    from farside.client.job import Job
    from farside.client.removal import readable_handles
    from farside.tuning.sweep import sweep_of

    spared = set()
    for handle in readable_handles(home, ids):
        sweep = sweep_of(Job(handle))
        if sweep and sweep.best:
            say(f"keeping sweep {handle.id}, which has results; to remove it, give its id")
            spared.add(handle.id)
    return [id for id in ids if id not in spared]


def _without_jobs_in_use(home: Home, removal: Removal, ids: list[str]) -> list[str]:
    """Spare the jobs that unended ones still need, and say so."""
    from farside.client.console import say
    from farside.client.removal import readable_handles

    users_by_job = removal.in_use(readable_handles(home, ids))
    if not users_by_job:
        return ids
    user_ids = sorted({user.id for users in users_by_job.values() for user in users})
    named = " ".join(user_ids[:_MOST_USERS_NAMED])
    say(f"keeping {count_of(len(users_by_job), 'job')} for those that have not ended: {named}")
    return [id for id in ids if id not in users_by_job]


def _shared_with_others(home: Home, ids: list[str], references: tuple[str, ...]) -> set[str]:
    """Those of the jobs that are meant only as part of a group, and that another submit has too."""
    from farside.client.cache.sharing import kept_for_others
    from farside.client.console import say
    from farside.client.removal import readable_handles
    from farside.state.groups import has_group

    groups = [reference for reference in references if has_group(home, reference)]
    if not groups:
        return set()
    members = readable_handles(home, (id for id in ids if id not in references))
    shared = kept_for_others(home, members, groups)
    if shared:
        say(f"keeping {count_of(len(shared), 'job')} that the cache has shared with another submit")
    return shared


def _names_with_trials(home: Home, removal: Removal, ids: list[str]) -> dict[str, str]:
    """The name of each job that a removal would take, by id: these, and then their trials."""
    from farside.client.removal import readable_handles

    handles = readable_handles(home, ids)
    names = dict.fromkeys(ids, "(damaged)")
    for handle in (*handles, *removal.trials_of(handles)):
        names[handle.id] = handle.record.name
    return names


def _remove_emptied_groups(home: Home, references: tuple[str, ...], shared: set[str]) -> None:
    """Remove each group among the references that has no jobs left, other than `shared` ones."""
    from farside.state.groups import has_group, read_group, remove_group
    from farside.state.job_index import JobStore

    store = JobStore(home)
    for reference in references:
        if not has_group(home, reference):
            continue
        members = read_group(home, reference).jobs
        if not any(store.exists(member) for member in members if member not in shared):
            debug(f"removing group {reference}, which has no jobs left")
            remove_group(home, reference)


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@click.option("--older-than", metavar="TIME", help="Also jobs that ended at least this long ago.")
@click.option("--max-size", metavar="SIZE", help="Also the oldest ended jobs, until all fit in it.")
@click.option("--all", "everything", is_flag=True, help="Also your rented machines at work.")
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
    from farside.client.garbage import GarbageCollector
    from farside.client.removal import Removal
    from farside.client.targets import current_home, find_targets

    age_limit = math.inf if older_than is None else _parse_age(older_than)
    size_limit = math.inf if max_size is None else parse_named("max-size", parse_size, max_size)
    home = current_home()
    targets = find_targets(names) if names else []
    collection = GarbageCollector(home, targets, Removal(home, _adopt_trials))

    def is_to_go(garbage: Garbage) -> bool:
        return garbage.stray or (everything and not garbage.spared)

    found = collection.find(age=age_limit, size=size_limit)
    to_delete = [garbage for garbage in found if is_to_go(garbage)]
    if not as_json:
        print_rows([_garbage_row(garbage, is_to_go(garbage)) for garbage in found])
    if to_delete:
        say(f"this would free {format_size(sum(garbage.size for garbage in to_delete))}")
    else:
        say("found nothing to delete")

    deleted: set[Garbage] = set()
    if to_delete and not dry_run and confirm("Delete these?", yes):
        deleted = _delete_garbage(collection, to_delete)
        summary = f"freed {format_size(sum(garbage.size for garbage in deleted))}"
        if len(deleted) < len(to_delete):
            summary += "; the rest failed, or has come into use"
        say(summary)

    if as_json:
        print_json([_garbage_json(garbage, garbage in deleted) for garbage in found])
    sys.exit(EXIT_REFUSED if collection.failed else 0)


def _delete_garbage(collection: GarbageCollector, to_delete: list[Garbage]) -> set[Garbage]:
    """Delete each in turn, and return those that went. A failure is reported, and the rest go on.

    What a place's jobs share has no name, and goes or stays together: after one kind of it has
    failed, the other kinds in that place are not tried.
    """
    deleted = set()
    failed = set()
    for garbage in to_delete:
        unit = (garbage.place, garbage.name)
        if unit in failed:
            continue
        debug(f"deleting {_title(garbage)}")
        has_failed = True  # `trying` swallows the error.
        with collection.reporting_errors():
            if garbage.delete():
                deleted.add(garbage)
            has_failed = False
        if has_failed:
            failed.add(unit)
    return deleted


def _title(garbage: Garbage) -> str:
    return f"{garbage.kind} {garbage.name}".strip()


def _garbage_row(garbage: Garbage, is_to_go: bool) -> list[str]:
    action = "delete" if is_to_go else "keep"
    size = format_size(garbage.size) if garbage.size else ""
    return [action, _title(garbage), garbage.place, size, garbage.about]


def _garbage_json(garbage: Garbage, was_deleted: bool) -> dict[str, Any]:
    return {
        "kind": garbage.kind,
        "name": garbage.name,
        "place": garbage.place,
        "about": garbage.about,
        "size": garbage.size,
        "stray": garbage.stray,
        "deleted": was_deleted,
    }
