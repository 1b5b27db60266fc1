"""The commands for rented machines: machines, provision and worker."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from farside.backends.cloud.providers import BUILT_IN_PROVIDERS
from farside.cli.parameters import (
    CommandFunction,
    confirm,
    given_options,
    job_options,
    json_flag,
    print_json,
    print_rows,
    yes_flag,
)
from farside.model.errors import Error, SpecError
from farside.model.resources import parse_named
from farside.model.status import EXIT_REFUSED
from farside.model.units import format_cost, format_size, parse_duration

if TYPE_CHECKING:
    from farside.backends.cloud.settings import CloudSettings
    from farside.catalog.choice import Candidate
    from farside.client.targets import Target

_MACHINE_OPTIONS = ("cpus", "memory", "gpus", "gpu_memory", "disk", "spot", "max_price")
_ROWS_SHOWN = 20


class _Cloud(NamedTuple):
    target: Target
    settings: CloudSettings


class _MachineRow(NamedTuple):
    target: str
    machine: Candidate


def _clouds(names: tuple[str, ...]) -> list[_Cloud]:
    """The named targets; or else all the clouds that are configured."""
    from farside.backends.cloud.backend import CloudBackend
    from farside.client.targets import Target, current_home, find_targets, named_targets

    if names:
        targets = find_targets(names)
    else:
        # A built-in target that nobody has configured is only its name.
        known = named_targets()
        targets = [target for name, target in known.items() if target != Target(name, name)]
    clouds = []
    for target in targets:
        backend = target.backend(current_home())
        if isinstance(backend, CloudBackend):
            clouds.append(_Cloud(target, backend.settings))
        elif names:
            raise SpecError(f"{target.name} rents no machines; name an ec2 or a gce target.")
    if not clouds:
        raise SpecError("No cloud is configured; name one, such as ec2 or gce://PROJECT.")
    return clouds


def _settings_of(name: str) -> CloudSettings:
    return _clouds((name,))[0].settings


def _machine_options(command: CommandFunction) -> CommandFunction:
    """The flags for those of a job's options that bear on its machine."""
    return job_options(command, (*_MACHINE_OPTIONS, *BUILT_IN_PROVIDERS, "settings"))


@click.command()
@click.option(
    "--on",
    metavar="TARGET",
    multiple=True,
    help="Default: every configured cloud. May be repeated.",
)
@_machine_options
@click.option("-n", "--limit", type=click.IntRange(1), help="How many (default: 20; all in JSON).")
@json_flag
def machines(limit: int | None, as_json: bool, **flags: Any) -> None:
    """List the cloud machines that fit, cheapest first."""
    rows = _machines_that_fit(given_options(flags))
    if not rows:
        sys.exit(EXIT_REFUSED)
    rows.sort(key=lambda row: row.machine.price)
    if as_json:
        print_json([_as_json(row) for row in rows[:limit]])
        return
    header = ["TARGET", "NAME", "REGION", "PER HOUR", "CPUS", "MEMORY", "GPUS"]
    shown = rows[: limit or _ROWS_SHOWN]
    print_rows([header, *map(_as_cells, shown)])


def _machines_that_fit(options: dict[str, Any]) -> list[_MachineRow]:
    """The machines of all the clouds. It says how old each one's prices are, or why it has none."""
    from farside.client.console import say
    from farside.model.spec import merge_options, spec_of

    rows = []
    problems = []
    for target, target_settings in _clouds(options.get("on", ())):
        spec = spec_of(merge_options(target.defaults, options))
        settings = target_settings.for_job(spec)
        try:
            rows += [_MachineRow(target.name, machine) for machine in settings.candidates(spec)]
            catalog = settings.catalog
            say(" ".join([f"{target.name}: prices of {catalog.as_of}.", *catalog.notes]))
        except Error as problem:
            problems.append(f"{target.name}: {problem}")
    for message in problems:
        say(message)
    return rows


def _as_json(row: _MachineRow) -> dict[str, Any]:
    machine = row.machine
    return {
        "target": row.target,
        "name": machine.name,
        "region": machine.region,
        "zones": machine.zones,
        "price": machine.price,
        "spot": machine.spot,
        "arch": machine.arch,
        "cpus": machine.cpus,
        "memory": machine.memory,
        "usable_memory": machine.usable_memory,
        "gpus": machine.gpus,
        "gpu_model": machine.gpu_model or None,
        "gpu_memory": machine.gpu_memory or None,
    }


def _as_cells(row: _MachineRow) -> list[str]:
    machine = row.machine
    place = machine.zones[0] if len(machine.zones) == 1 else machine.region
    gpus = ""
    if machine.gpus:
        gpus = f"{machine.gpus:g} x {machine.gpu_model} ({format_size(machine.gpu_memory)})"
    return [
        row.target,
        machine.name,
        place,
        format_cost(machine.price),
        f"{machine.cpus:g}",
        format_size(machine.memory),
        gpus,
    ]


@click.command()
@click.argument("target")
@yes_flag
def provision(target: str, yes: bool) -> None:
    """Show, and then create, a cloud's bucket and the least role for its machines.

    It waits until they are in effect, prints the least rights that a user needs, and checks the
    account as `doctor` does.
    """
    from farside.backends.cloud import readiness
    from farside.client.console import say
    from farside.client.plan import table

    settings = _settings_of(target)
    provider = settings.provider
    if not provider.can_provision:
        raise SpecError(
            f"farside cannot provision {provider.title}. Create a bucket that its machines can "
            "read and write, and make that the target's `store`."
        )
    has_changed = _take_steps(settings, yes)
    settings = settings.updated({})  # A new bucket may now be the default.
    if policy := provider.user_policy(settings.bare_store_url):
        _print_document(policy.title, policy.document)
    if has_changed:
        findings = readiness.check_when_in_effect(settings, say)
    else:
        findings = readiness.check(settings)
    report = readiness.health_report(settings, findings)
    facts = {name: text for name, text in report.facts.items() if name != "below"}
    click.echo(table(facts), err=True)
    for problem in report.problems:
        say(problem)
    if report.problems:
        say(f"{target} is not ready; `farside doctor {target}` checks it again")
        sys.exit(EXIT_REFUSED)
    say(f"{target} is ready, with the store {settings.store_url}")


def _take_steps(settings: CloudSettings, yes: bool) -> bool:
    """Show what the account lacks, and create it on a yes. Return whether it lacked anything."""
    from farside.backends.cloud.readiness import apply_patiently
    from farside.client.console import say

    taken: set[str] = set()
    while True:
        missing = settings.provider.provision_steps(settings.bare_store_url)
        steps = [step for step in missing if step.title not in taken]
        for step in steps:
            _print_document(step.title, step.document)
        if steps and not confirm("Create these?", yes):
            sys.exit(1)
        for step in steps:
            apply_patiently(step, say)
            taken.add(step.title)
        if not any(step.leads_to_more for step in steps):
            return bool(taken)


def _print_document(title: str, document: Mapping[str, Any]) -> None:
    import json

    click.echo(f"{title}:\n{json.dumps(document, indent=2)}")


@click.command()
@click.argument("queue")
@click.option("--keep-warm", metavar="TIME", help="Leave when idle this long (default: never).")
def worker(queue: str, keep_warm: str | None) -> None:
    """Run the jobs of a cloud queue on this machine, until Ctrl-C.

    QUEUE is a target that has a `queue`, or STORE/queues/NAME.
    """
    from farside.backends.api import SetupResources
    from farside.backends.cloud.node.bucket_queue import BucketQueue
    from farside.backends.cloud.node.worker import Worker
    from farside.client.console import say
    from farside.client.targets import current_home
    from farside.node.staging.uv import own_uv
    from farside.pack.runtime_bundle import runtime_bundle
    from farside.state.bucket import bucket_at, with_region
    from farside.state.home import HOST, Home
    from farside.state.job_index import new_id

    store, queue_name = _store_and_name(queue)
    idle_limit = math.inf
    if keep_warm:
        idle_limit = parse_named("keep-warm", partial(parse_duration, zero=True), keep_warm)
    home = Home(f"{current_home().path}/worker")
    bucket_queue = BucketQueue(bucket_at(with_region(store)), queue_name)
    say(f"serving the queue {queue_name} in {store}; Ctrl-C stops its jobs, and then this")
    setup_resources = SetupResources(runtime_bundle=runtime_bundle(home), uv=own_uv())
    worker_name = f"{HOST}-{new_id()}"
    Worker(home, bucket_queue, worker_name, setup_resources, say, keep_warm=idle_limit).serve()


def _store_and_name(queue: str) -> tuple[str, str]:
    """Where a queue is, from a target's name or from STORE/queues/NAME."""
    store, _, name = queue.rstrip("/").rpartition("/queues/")
    if store.startswith(("s3://", "gs://")):
        return store, name
    settings = _settings_of(queue)
    if "queue" not in settings.values:
        raise SpecError(f"The target {queue} has no `queue`; give it a name for one.")
    return settings.store_url, settings.values["queue"]
