"""The commands for rented machines: machines, provision and worker."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from farside.cli.parameters import (
    F,
    agreed,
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
    from farside.catalog.choice import Fit
    from farside.client.targets import Target


def _clouds(names: tuple[str, ...]) -> list[tuple[Target, CloudSettings]]:
    """The named targets; or else all the clouds that are configured."""
    from farside.backends.cloud.backend import CloudBackend
    from farside.client.targets import Target, current_home, find_targets, named_targets

    configured = [target for n, target in named_targets().items() if target != Target(n, n)]
    found = []
    for target in find_targets(names) if names else configured:
        if isinstance(backend := target.backend(current_home()), CloudBackend):
            found.append((target, backend.terms))
        elif names:
            raise SpecError(f"{target.name} rents no machines; name an ec2 or a gce target.")
    if not found:
        raise SpecError("No cloud is configured; name one, such as ec2 or gce://PROJECT.")
    return found


def _what_is_wanted(command: F) -> F:
    names = "cpus", "memory", "gpus", "gpu_memory", "disk", "spot", "max_price", "ec2", "gce"
    return job_options(command, names)


def _fit_json(target: str, fit: Fit) -> dict[str, Any]:
    shown = "name region zones price spot arch cpus memory usable_memory gpus"
    cards = {"gpu_model": fit.gpu_model or None, "gpu_memory": fit.gpu_memory or None}
    return {"target": target, **{name: getattr(fit, name) for name in shown.split()}, **cards}


@click.command()
@click.option("--on", metavar="TARGET...", multiple=True, help="Default: every configured cloud.")
@_what_is_wanted
@click.option("-n", "--limit", type=click.IntRange(1), help="How many (default: 20; all in JSON).")
@json_flag
def machines(limit: int | None, as_json: bool, **flags: Any) -> None:
    """List the cloud machines that fit, cheapest first."""
    from farside.client.console import say
    from farside.model.spec import merge_options, spec_of

    options, found, problems = given_options(flags), [], []
    for target, terms in _clouds(options.get("on", ())):
        spec = spec_of(merge_options(target.defaults, options))
        terms = terms.with_settings(spec.settings_for(terms.cloud))
        try:
            found += [(target.name, fit) for fit in terms.fits(spec)]
            say(
                " ".join([f"{target.name}: prices of {terms.catalog.as_of}.", *terms.catalog.notes])
            )
        except Error as problem:
            problems.append(f"{target.name}: {problem}")
    for problem_text in problems:
        say(problem_text)
    if not found:
        sys.exit(EXIT_REFUSED)
    found.sort(key=lambda pair: pair[1].price)
    if as_json:
        print_json([_fit_json(*pair) for pair in found[:limit]])
        return
    rows = [["TARGET", "NAME", "REGION", "PER HOUR", "CPUS", "MEMORY", "GPUS"]]
    for name, fit in found[: limit or 20]:
        gpus = f"{fit.gpus:g} x {fit.gpu_model} ({format_size(fit.gpu_memory)})" * bool(fit.gpus)
        place = fit.zones[0] if len(fit.zones) == 1 else fit.region
        rows.append(
            [
                name,
                fit.name,
                place,
                format_cost(fit.price),
                f"{fit.cpus:g}",
                format_size(fit.memory),
                gpus,
            ]
        )
    print_rows(rows)


@click.command()
@click.argument("target")
@yes_flag
def provision(target: str, yes: bool) -> None:
    """Show, and then create, a cloud's bucket and the least role for its machines."""
    import json

    from farside.client.console import say

    [(_, terms)] = _clouds((target,))
    steps = terms.provider.provisions(terms.store_url.partition("?")[0])
    for step in steps:
        click.echo(f"{step.title}:\n{json.dumps(step.document, indent=2)}")
    if steps and not agreed("Create these?", yes):
        sys.exit(1)
    for step in steps:
        step.apply()
    say(f"{target} is ready, with the store {terms.store_url}")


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

    store, _, name = queue.rstrip("/").rpartition("/queues/")
    if not store.startswith(("s3://", "gs://")):
        [(_, terms)] = _clouds((queue,))
        if not (name := terms.settings.get("queue", "")):
            raise SpecError(f"The target {queue} has no `queue`; give it a name for one.")
        store = terms.store_url
    patience = (
        parse_named("keep-warm", lambda v: parse_duration(v, zero=True), keep_warm)
        if keep_warm
        else float("inf")
    )
    home, served = (
        Home(f"{current_home().path}/worker"),
        BucketQueue(bucket_at(with_region(store)), name),
    )
    say(f"serving the queue {name} in {store}; Ctrl-C stops its jobs, and then this")
    setup_resources = SetupResources(runtime_bundle(home), uv=own_uv())
    Worker(home, served, f"{HOST}-{new_id()}", setup_resources, say, keep_warm=patience).serve()
