"""What a catalog holds: a cloud's machine types, with their prices. Sizes are in bytes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Optional

from farside.model.units import MIB

# USD an hour on demand, and for spot. None is unknown, and what has no price is never offered.
Prices = Sequence[Optional[float]]
ON_DEMAND = 0
SPOT = 1

SpotQuotes = Mapping[str, Mapping[str, Mapping[str, float]]]  # By region, type and zone.

_KEPT_FOR_PROGRAMS = 512 * MIB


class MachineType(NamedTuple):
    """One type of machine in one region."""

    name: str
    # "" for an ordinary one. A target must `allow` one that is "burstable", "shared_core" or
    # "fractional_gpu", and must name an "accelerator" in its `types`.
    kind: str
    region: str
    zones: Sequence[str]  # Empty if unknown.
    prices: Prices
    cpus: float
    memory: int
    arch: str = "x86_64"  # Or arm64.
    gpus: float = 0
    gpu_vendor: str = ""  # In lower case, such as "nvidia".
    gpu_model: str = ""
    gpu_memory: int = 0  # Of each card, or of the slice.


class CustomRate(NamedTuple):
    """What the parts of a machine that is made to measure cost."""

    family: str
    region: str
    per_cpu: Prices
    per_gib: Prices


class Catalog(NamedTuple):
    """What a cloud rents out in some regions. Most clouds need only the first four fields."""

    title: str  # The cloud's name in messages.
    regions: tuple[str, ...]
    as_of: str  # The UTC day on which the prices were fetched, or their file was written.
    machines: Sequence[MachineType]
    notes: tuple[str, ...] = ()  # What the user should know of the prices, such as their age.
    quotes: SpotQuotes = {}  # For a cloud whose spot prices differ from zone to zone.
    # GPUs that are attached to a machine, each with the most CPUs and memory that may have.
    cards: Sequence[MachineType] = ()
    card_hosts: tuple[str, ...] = ()  # How the names of the types that take a card begin.
    # Makes types to measure from the `rates`, given the CPUs, the memory and the target's `types`.
    custom_types: Callable[[Catalog, float, int, Sequence[str]], Iterable[MachineType]] | None = (
        None
    )
    rates: Sequence[CustomRate] = ()

    def within(self, places: Sequence[str]) -> Catalog:
        """Only what can be had in these regions and zones."""
        return self._replace(
            regions=tuple(places),
            machines=list(_available_in(places, self.machines)),
            cards=list(_available_in(places, self.cards)),
        )


def _available_in(places: Sequence[str], machines: Sequence[MachineType]) -> Iterator[MachineType]:
    for machine in machines:
        if machine.region in places or not machine.zones:
            yield machine
            continue
        zones = [zone for zone in machine.zones if zone in places]
        if zones:
            yield machine._replace(zones=zones)


@contextlib.contextmanager
def in_bulk() -> Iterator[None]:
    """Pause the garbage collector, which would take a fifth of the time of making many rows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def usable_memory(total: int) -> int:
    """What is left for a job: the kernel keeps a sixteenth, and the system's programs 512 MiB."""
    return total * 15 // 16 - _KEPT_FOR_PROGRAMS


def total_memory_for(usable: int) -> int:
    """The least memory of a machine that leaves a job this much."""
    return ((usable + _KEPT_FOR_PROGRAMS) * 16 + 14) // 15  # Rounded up.


def total_price(*parts: tuple[float, Prices]) -> Prices:
    """The sum of amounts at their prices. It is unknown where that of any part is."""
    totals: list[float | None] = []
    for market in (ON_DEMAND, SPOT):
        costs = [amount * (prices[market] or 0) for amount, prices in parts]
        totals.append(round(sum(costs), 6) if all(costs) else None)
    return totals


def kind_of(
    gpus: float, gpu_vendor: str, *, is_burstable: bool = False, has_other_accelerator: bool = False
) -> str:
    """The `kind` of a machine type."""
    if has_other_accelerator or gpu_vendor not in ("", "nvidia", "amd"):
        return "accelerator"
    if is_burstable:
        return "burstable"
    if 0 < gpus < 1:
        return "fractional_gpu"
    return ""
