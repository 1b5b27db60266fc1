"""What jobs need and hold of a machine, and whether one more fits. Pure: no clock, no I/O."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from farside.model.resources import GpuRequest, Resources
from farside.model.spec import JobSpec
from farside.model.stored import from_fields, from_values
from farside.model.units import count_of, format_size
from farside.node.gpus import Gpu

Order = tuple[int, ...]  # Minus the priority, the time of arrival, then those of descendants.

_USABLE = 0.93  # Of the memory that a card is sold with, the driver reports at least this much.


class Pool(NamedTuple):
    """What a job's submitter may use. Each job brings its own, so settings apply at once."""

    cpus: float
    memory: int
    cores: tuple[int, ...]
    gpus: tuple[Gpu, ...]
    claims_folder: str | None = None  # Where the machine's users keep their claims.
    shared: bool = False  # A server, where programs that farside did not start have GPUs too.
    spare: tuple[float, int] = (0, 0)  # The CPUs and memory that the machine has beyond the pool.
    allocated: bool = False  # A scheduler gave it to one job, and holds that to it.

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Pool:
        tuples: dict[str, Any] = {n: tuple(data[n]) for n in ("cores", "spare") if n in data}
        tuples["gpus"] = tuple(from_values(Gpu, gpu) for gpu in data["gpus"])
        return from_fields(cls, {**data, **tuples})


class Need(NamedTuple):
    resources: Resources
    pool: Pool
    parent: str | None = None
    group: str | None = None
    parallel: int | None = None
    priority: int = 0
    gpu_memory: int = 0
    gpu_share: bool = False

    @classmethod
    def of(cls, spec: JobSpec, pool: Pool) -> Need:
        wishes = spec.priority, spec.gpu_memory or 0, spec.gpu_share
        return cls(spec.resources, pool, None, None, None, *wishes)

    @property
    def cpus(self) -> float:
        whole_machine = GpuRequest(None) in self.resources.gpus
        return self.resources.cpus or (self.pool.cpus if whole_machine else min(1, self.pool.cpus))

    def eligible(self, request: GpuRequest) -> list[Gpu]:
        least = self.gpu_memory * (1 if self.gpu_share else _USABLE)
        cards = [
            g for g in self.pool.gpus if request.matches(g.vendor, g.model) and g.memory >= least
        ]
        return [gpu for gpu in cards if gpu.vendor == cards[0].vendor]  # No program uses two makes.

    @property
    def cards(self) -> tuple[Gpu, ...]:
        """All that would do."""
        found = (gpu for request in self.resources.gpus for gpu in self.eligible(request))
        return tuple(dict.fromkeys(found))


class Share(NamedTuple):
    cores: tuple[int, ...]
    gpus: tuple[Gpu, ...]


class Reservation(NamedTuple):
    job: str
    order: Order
    need: Need
    cpus: float
    memory: int
    share: Share
    owner: str = ""  # Set if it is not this agent's.

    @classmethod
    def of(cls, job: str, order: Order, need: Need, share: Share, owner: str = "") -> Reservation:
        return cls(job, order, need, need.cpus, need.resources.memory or 0, share, owner)


class Others(NamedTuple):
    holding: list[Reservation]
    waiting: list[Reservation]


def _room(need: Need, card: Gpu, held: Sequence[Reservation]) -> float:
    """The memory that would be left on a card with this job on it: negative if it cannot be."""
    users = [each.need for each in held if any(gpu.id == card.id for gpu in each.share.gpus)]
    if not all(each.gpu_share for each in (need, *users)):
        return -1 if users else math.inf
    return card.memory - sum(each.gpu_memory for each in (need, *users))


def pick_gpus(
    need: Need, held: Sequence[Reservation], last: Collection[str] = ()
) -> list[Gpu] | None:
    """A job that shares goes on the fullest card, which leaves others whole.

    Of cards that are as good, those with an id in `last` are taken last.
    """
    for request in need.resources.gpus:
        cards = need.eligible(request)
        count, room = request.count or len(cards), {gpu: _room(need, gpu, held) for gpu in cards}
        free = sorted((g for g in cards if room[g] >= 0), key=lambda g: (room[g], g.id in last))
        if len(free) >= count > 0:
            return free[:count]
    return None if need.resources.gpus else []


def unheld(pool: Pool, held: Sequence[Reservation]) -> tuple[float, int]:
    """The CPUs and memory that are free. Other users take first from what is not in the pool."""
    ours, theirs = ([each for each in held if bool(each.owner) == other] for other in (False, True))
    cpus = max(0, sum(each.cpus for each in theirs) - pool.spare[0])
    memory = max(0, sum(each.memory for each in theirs) - pool.spare[1])
    return (
        max(0, round(pool.cpus - cpus - sum(each.cpus for each in ours), 3)),
        max(0, pool.memory - memory - sum(each.memory for each in ours)),
    )


def shortages(need: Need, held: Sequence[Reservation] = ()) -> Iterator[str]:
    """Each thing that the job lacks beside these holdings, and how much of it is free."""
    pool, resources, (cpus, memory) = need.pool, need.resources, unheld(need.pool, held)
    if need.cpus > cpus:
        yield f"{count_of(need.cpus, 'CPU')} ({cpus:g} of {pool.cpus:g} free)"
    if resources.memory and resources.memory > memory:
        free = f"{format_size(memory)} of {format_size(pool.memory)} free"
        yield f"{format_size(resources.memory)} of memory ({free})"
    if resources.gpus and pick_gpus(need, held) is None:
        wanted = " or ".join(request.describe() for request in resources.gpus)
        wanted += f" with {format_size(need.gpu_memory)}" if need.gpu_memory else ""
        usable = sum(_room(need, card, held) >= 0 for card in need.cards)
        yield f"{wanted} ({usable} of {len(need.cards)} free)"


def fits(need: Need, held: Sequence[Reservation]) -> bool:
    return next(shortages(need, held), None) is None


def pick_cores(need: Need, held: Sequence[Reservation]) -> tuple[int, ...]:
    """The least busy cores, or all of them for a job that is not confined."""
    limit = need.resources.cpu_limit
    if not limit:
        return need.pool.cores
    load = dict.fromkeys(need.pool.cores, 0.0)
    for holding in held:
        for core in load.keys() & holding.share.cores:
            load[core] += holding.cpus / len(holding.share.cores)
    return tuple(sorted(sorted(load, key=load.__getitem__)[: math.ceil(limit)]))


def who_holds(held: Sequence[Reservation]) -> list[str]:
    """A clause for each owner, such as `bob holds 2 CPUs and 1 GPU`."""
    clauses = []
    for owner in dict.fromkeys(each.owner for each in held):
        theirs = [each for each in held if each.owner == owner]
        cpus, memory = sum(h.cpus for h in theirs), sum(h.memory for h in theirs)
        cards = len({gpu.id for each in theirs for gpu in each.share.gpus})
        parts = [count_of(cpus, "CPU"), f"{format_size(memory)} of memory", count_of(cards, "GPU")]
        if has := [part for part, amount in zip(parts, (cpus, memory, cards)) if amount]:
            clauses.append(f"{f'{owner} holds' if owner else 'your jobs hold'} {' and '.join(has)}")
    return clauses
