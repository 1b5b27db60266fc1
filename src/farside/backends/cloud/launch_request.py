"""Which machine to ask for, for how long, and where to ask next if there is none."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from farside.backends.cloud.node.bucket_queue import CLOSING, WorkItem
from farside.backends.cloud.node.worker import Lease
from farside.backends.cloud.providers.base import Order
from farside.backends.cloud.settings import CloudSettings
from farside.backends.cloud.user_data import boot_script, public
from farside.catalog.choice import Fit
from farside.model import clock
from farside.model.errors import Shortage, Unsatisfiable
from farside.model.spec import JobSpec
from farside.model.units import GIB, count_of, format_cost, format_duration
from farside.pack.runtime_bundle import runtime_bundle_key
from farside.state.job_index import new_id

T = TypeVar("T")

BOOT = 900.0  # Seconds for a machine to boot and run `setup`.
_DISK = 60 * GIB
_SET_UP = 1800.0  # Seconds for a job's image, packages and inputs, which `timeout` does not count.
_SHORTEST = 300.0  # A machine that cannot be had for this long is not worth starting.
_LONGEST = 119 * 86400.0
_DEARER = 2  # With no `max_price`, how many times the cheapest price a substitute may cost.
_TYPES_TRIED = 6  # In each region.


class LaunchRecord(NamedTuple):
    """An entry of the ledger."""

    order: Order
    lease: Lease  # Its `born` is when it was ordered, by this machine's clock.
    entry: str  # Of the attempt that it was rented for.
    batch: str  # The job's group, or else the job.
    slots: int
    ordered: Sequence[Any]  # A moment of `clock`.
    history: Sequence[str] = ()  # The places that had none.
    accepted: bool = False
    gone: bool = False
    failure: str | None = None  # Why it could not start.
    idled: str | None = None  # Why it started, and yet went with no job.
    wasted: float = 0  # What it cost, if it ran none.

    def __str__(self) -> str:
        order, price = self.order, format_cost(self.lease.price)
        return f"{order.type}{' (spot)' * order.spot} in {order.zone} at {price} an hour"

    @property
    def bound(self) -> str:
        seconds = self.lease.lifetime
        cost = format_cost(seconds * self.lease.price / 3600)
        return f"for at most {format_duration(seconds)} and {cost}, with its disk on top"


def slots(fit: Fit, spec: JobSpec) -> int:
    """How many such jobs it runs at once."""
    resources = spec.resources
    counts = [fit.cpus / (resources.cpus or 1), fit.usable_memory / (resources.memory or 1)]
    counts += [fit.gpus / (ask.count or fit.gpus) for ask in resources.gpus[:1]]
    return max(1, int(min(counts)))


def lifetime(work_item: WorkItem, price: float, jobs: int = 1, at_once: int = 1) -> int:
    """For a machine that is to run so many such jobs. Its start is within their budgets."""
    spec = work_item.spec
    each = (spec.timeout or math.inf) + work_item.grace + _SET_UP
    wanted = BOOT + math.ceil(jobs / at_once) * each + (spec.keep_warm or 0) + CLOSING
    # Whole minutes.
    return int(min(wanted, jobs * work_item.affordable(price), _LONGEST) // 60 * 60)


def _affordable(fits: Sequence[Fit], work_item: WorkItem) -> list[Fit]:
    if (work_item.spec.timeout or 0) > _LONGEST - 86400:
        raise Unsatisfiable("timeout: a job can have a rented machine for 118 days; lower it.")
    most = work_item.spec.max_price or _DEARER * fits[0].price
    found = [f for f in fits if f.price <= most and lifetime(work_item, f.price) >= _SHORTEST]
    if not found:
        bought = format_duration(work_item.affordable(fits[0].price))
        raise Unsatisfiable(
            f"What the job has of its `budget` buys {bought} of {fits[0]}, and a machine takes "
            "minutes to start; raise it."
        )
    return found


def _launch(
    terms: CloudSettings, work_item: WorkItem, fit: Fit, zone: str, waiting: int
) -> LaunchRecord:
    spec, provider, name = work_item.spec, terms.provider, f"farside-{new_id()}"
    queue, room = terms.settings["queue"], slots(fit, spec)
    parallel = work_item.record["parallel"] or waiting
    machines = min(terms.max_machines or 1, math.ceil(parallel / room))
    jobs = (
        max(min(waiting, room), math.ceil(waiting / machines)) if work_item.record["group"] else 1
    )
    seconds = lifetime(work_item, fit.price, jobs, min(room, parallel))
    disk = spec.disk or _DISK
    lease = Lease(fit.price, fit.spot, seconds, disk, work_item.job, work_item.attempt, time.time())
    facts = {
        "name": name,
        "cloud": terms.cloud,
        "machine": provider.facts,
        "store": terms.store_url,
        "login": provider.login_for(terms.store_url),
        "kit": f"kits/{runtime_bundle_key()}.zip",
        "queue": queue,
        "rental": lease,
        "indexes": public(work_item.indexes),
    }
    setup, power_off = terms.settings.get("setup", ""), None if provider.keeps_deadline else seconds
    script = boot_script(
        facts, setup, power_off=power_off, docker=bool(spec.image), detach=provider.has_cloud_init
    )
    labels = {"farside": "worker", "queue": queue, "deadline": f"{lease.born + seconds:.0f}"}
    machine = fit.name, fit.region, zone, fit.arch, fit.gpus, fit.attached, fit.spot
    order = Order(name, *machine, disk, seconds, script, labels)
    return LaunchRecord(order, lease, work_item.entry, work_item.batch, room, clock.moment())


def first_that_can_be(
    terms: CloudSettings,
    work_item: WorkItem,
    waiting: int,
    launch: Callable[[LaunchRecord], T],
    say: Callable[[str], object],
) -> T:
    """Try each zone of each fit, cheapest first, until `launch` raises no `Shortage`."""
    history: list[str] = []
    tried: dict[str, set[str]] = {}
    closed: set[object] = set()
    for fit in _affordable(terms.fits(work_item.spec), work_item):
        types = tried.setdefault(fit.region, set())
        kind = fit.gpu_model or fit.name  # A card's quota is for all the types that have it.
        scopes = {"type": (fit.region, kind), "region": fit.region, "all": None}
        if closed & {*scopes.values()} or len(types | {fit.name}) > _TYPES_TRIED:
            continue
        types.add(fit.name)
        for zone in terms.provider.zones(fit.region, fit.name, fit.zones):
            try:
                return launch(
                    _launch(terms, work_item, fit, zone, waiting)._replace(history=history)
                )
            except Shortage as shortage:
                history.append(f"{fit.name} in {zone}: {shortage}")
                say(history[-1])
                if shortage.scope in scopes:
                    closed.add(scopes[shortage.scope])
                    break
    if not history:
        raise Unsatisfiable("No zone that the target allows has a machine that fits.")
    told = " ".join(dict.fromkeys([history[0], history[-1]]))
    raise Shortage(f"No machine could be had in {count_of(len(history), 'place')}. {told}", "all")
