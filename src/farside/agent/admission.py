"""Decides which waiting job starts next, and on which cores and cards. Pure: no clock, no I/O.

Jobs start in order of arrival. A later job may pass a blocked one only while that one is held up
by jobs older than itself. Once those are gone, what it needs is reserved as it comes free, so it
waits for one round of younger jobs at most.

A job that a running job submitted takes its parent's place in the order. While a job waits for
its children it lends them its CPUs, and its memory and GPUs too if they could not start otherwise.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from farside.agent.gpus import Gpu
from farside.model.resources import GpuRequest, Resources
from farside.model.units import count_of, format_size

Order = tuple[int, ...]


class Pool(NamedTuple):
    """What a job's submitter may use. Each job brings its own, so settings apply at once."""

    cpus: float
    memory: int
    cores: tuple[int, ...]
    gpus: tuple[Gpu, ...]


class Need(NamedTuple):
    resources: Resources
    pool: Pool
    parent: str | None = None
    group: str | None = None
    parallel: int | None = None

    @property
    def cpus(self) -> float:
        return self.resources.cpus or min(1, self.pool.cpus)


class Share(NamedTuple):
    cores: tuple[int, ...]
    gpus: tuple[Gpu, ...]


class _Holding(NamedTuple):
    job: str
    order: Order
    need: Need
    cpus: float
    memory: int
    share: Share


def _eligible(request: GpuRequest, pool: Pool) -> list[Gpu]:
    cards = [gpu for gpu in pool.gpus if request.matches(gpu.vendor, gpu.model)]
    return [gpu for gpu in cards if gpu.vendor == cards[0].vendor]  # No program uses two makes.


def _pick_gpus(need: Need, taken: Collection[str], lent: Collection[str] = ()) -> list[Gpu] | None:
    for request in need.resources.gpus:
        cards = _eligible(request, need.pool)
        count = request.count or len(cards)
        free = sorted((gpu for gpu in cards if gpu.id not in taken), key=lambda gpu: gpu.id in lent)
        if len(free) >= count > 0:
            return free[:count]
    return None if need.resources.gpus else []


def _gpu_ids(held: Sequence[_Holding]) -> set[str]:
    return {gpu.id for holding in held for gpu in holding.share.gpus}


def shortages(need: Need, held: Sequence[_Holding] = ()) -> Iterator[str]:
    """Each thing that the job lacks beside these holdings, and how much of it is free."""
    pool, resources = need.pool, need.resources
    cpus = round(pool.cpus - sum(holding.cpus for holding in held), 3)
    if need.cpus > cpus:
        yield f"{count_of(need.cpus, 'CPU')} ({max(0, cpus):g} of {pool.cpus:g} free)"
    memory = pool.memory - sum(holding.memory for holding in held)
    if resources.memory and resources.memory > memory:
        free = f"{format_size(max(0, memory))} of {format_size(pool.memory)} free"
        yield f"{format_size(resources.memory)} of memory ({free})"
    if resources.gpus and _pick_gpus(need, taken := _gpu_ids(held)) is None:
        cards = {gpu.id for request in resources.gpus for gpu in _eligible(request, pool)}
        wanted = " or ".join(request.describe() for request in resources.gpus)
        yield f"{wanted} ({len(cards - taken)} of {len(cards)} free)"


def _fits(need: Need, held: Sequence[_Holding]) -> bool:
    return next(shortages(need, held), None) is None


def _pick_cores(need: Need, held: Sequence[_Holding]) -> tuple[int, ...]:
    """The least busy cores, or all of them for a job that is not confined."""
    limit = need.resources.cpu_limit
    if not limit:
        return need.pool.cores
    load = dict.fromkeys(need.pool.cores, 0.0)
    for holding in held:
        for core in load.keys() & holding.share.cores:
            load[core] += holding.cpus / len(holding.share.cores)
    return tuple(sorted(sorted(load, key=load.__getitem__)[: math.ceil(limit)]))


def _ordinal(number: int) -> str:
    endings = {} if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{endings.get(number % 10, 'th')}"


class Admission:
    def __init__(self) -> None:
        self._running: dict[str, _Holding] = {}
        self._waiting: dict[str, tuple[Order, Need]] = {}
        self._line: list[tuple[Order, str]] = []
        # Jobs with equal needs share a lane, and only its first is ever weighed.
        self._lanes: dict[Need, list[tuple[Order, str]]] = {}

    def _order(self, arrived: int, need: Need) -> Order:
        parent = self._running.get(need.parent or "")
        return (*parent.order, arrived) if parent else (arrived,)

    def add(self, job: str, arrived: int, need: Need) -> None:
        order = self._order(arrived, need)
        self._waiting[job] = order, need
        bisect.insort(self._line, (order, job))
        bisect.insort(self._lanes.setdefault(need, []), (order, job))

    def hold(self, job: str, arrived: int, need: Need, share: Share) -> None:
        """Count a job as running, whether it has just been chosen or was found so."""
        self.remove(job)
        order, memory = self._order(arrived, need), need.resources.memory or 0
        self._running[job] = _Holding(job, order, need, need.cpus, memory, share)

    def remove(self, job: str) -> None:
        self._running.pop(job, None)
        if job in self._waiting:
            order, need = self._waiting.pop(job)
            for line in (self._line, self._lanes[need]):
                del line[bisect.bisect_left(line, (order, job))]
            if not self._lanes[need]:
                del self._lanes[need]

    def choose(self, lenders: Collection[str] = ()) -> tuple[str, Share] | None:
        """The next job that may start. `lenders` are running jobs that wait for their children."""
        reserved: list[_Holding] = []
        for (order, job), need in sorted((lane[0], need) for need, lane in self._lanes.items()):
            if self._group_is_full(need):
                continue
            held = self._held_against(need, lenders)
            if _fits(need, held + reserved):
                lent = _gpu_ids(list(self._running.values()))
                gpus = _pick_gpus(need, _gpu_ids(held + reserved), lent) or []
                return job, Share(_pick_cores(need, held), tuple(gpus))
            if _fits(need, [holding for holding in held if holding.order < order]):
                cards = (gpu for ask in need.resources.gpus for gpu in _eligible(ask, need.pool))
                memory, share = need.resources.memory or 0, Share((), tuple(cards))
                reserved.append(_Holding(job, order, need, need.cpus, memory, share))
        return None

    def explain(self, job: str, lenders: Collection[str] = ()) -> str:
        order, need = self._waiting[job]
        if self._group_is_full(need):
            cause = f"its turn in a group that runs {need.parallel} at a time"
        else:
            cause = " and ".join(shortages(need, self._held_against(need, lenders)))
        place = _ordinal(bisect.bisect_left(self._line, (order, job)) + 1)
        return f"Waiting for {cause or 'earlier jobs to start'}; {place} in the queue."

    def _group_is_full(self, need: Need) -> bool:
        peers = (holding for holding in self._running.values() if holding.need.group == need.group)
        return need.parallel is not None and sum(1 for _ in peers) >= need.parallel

    def _held_against(self, need: Need, lenders: Collection[str]) -> list[_Holding]:
        running = list(self._running.values())
        if not lenders or need.parent not in self._running:
            return running
        busy = [holding for holding in running if holding.job not in lenders]
        idle = [holding._replace(cpus=0) for holding in running if holding.job in lenders]
        lineage = self._running[need.parent].order
        strangers = [holding for holding in idle if lineage[: len(holding.order)] != holding.order]
        for kept in (idle, strangers):
            if _fits(need, kept):
                return busy + kept
        # Other waiting jobs hold what is missing. They give way only if they too are stuck.
        return busy + strangers if any(h.need.parent in lenders for h in busy) else busy
