"""GCE's custom machine types, which are made to measure and priced by the CPU and the GiB."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from farside.catalog.machines import Catalog, MachineType, total_price
from farside.model.units import GIB, MIB

_MIB_STEP = 256  # A custom type's memory is a multiple of this.
_USUAL_MIB_PER_CPU = 4096


class Family(NamedTuple):
    """The shapes that a family's custom types can have."""

    prefix: str  # Of their names.
    cpu_counts: Sequence[int]
    least_mib_per_cpu: int
    most_mib_per_cpu: int
    most_gib: int


FAMILIES = {
    "n1": Family("custom", [1, *range(2, 97, 2)], 922, 6656, 624),
    "n2": Family("n2-custom", [*range(2, 33, 2), *range(36, 81, 4)], 512, 8192, 640),
    "n2d": Family("n2d-custom", [2, 4, 8, *range(16, 97, 16)], 512, 8192, 768),
    "e2": Family("e2-custom", range(2, 33, 2), 512, 8192, 128),
    "n4": Family("n4-custom", range(2, 81, 2), 2048, 8192, 640),
}


class Shape(NamedTuple):
    """A custom type's size."""

    name: str
    cpus: int
    memory: int


def custom_shape(family: str, cpus: float, memory: int | None = None) -> Shape | None:
    """The smallest valid shape with that much (by default 4 GiB a CPU), or None if none has."""
    rules = FAMILIES[family]
    wanted_mib = memory / MIB if memory else cpus * _USUAL_MIB_PER_CPU
    for count in rules.cpu_counts:
        if count < cpus:
            continue
        least_mib = max(wanted_mib, count * rules.least_mib_per_cpu)
        mib = _MIB_STEP * math.ceil(least_mib / _MIB_STEP)
        if mib <= min(count * rules.most_mib_per_cpu, rules.most_gib * 1024):
            return Shape(f"{rules.prefix}-{count}-{mib}", count, mib * MIB)
    return None


def custom_types(
    catalog: Catalog, cpus: float, memory: int, patterns: Sequence[str]
) -> Iterator[MachineType]:
    """Each family's smallest shape that will do, and those that a pattern names in full."""
    if not catalog.rates:
        return
    sizes = [(cpus, memory)]
    for count, mib in re.findall(r"custom-([0-9]+)-([0-9]+)", " ".join(patterns)):
        sizes.append((int(count), int(mib) * MIB))
    zones_of_families = _zones_of_families(catalog)
    for rate in catalog.rates:
        zones = sorted(zones_of_families.get((rate.family, rate.region), ()))
        if not zones:
            continue
        shapes = {custom_shape(rate.family, *size) for size in sizes}
        for shape in filter(None, shapes):
            prices = total_price((shape.cpus, rate.per_cpu), (shape.memory / GIB, rate.per_gib))
            yield MachineType(
                name=shape.name,
                kind="",
                region=rate.region,
                zones=zones,
                prices=prices,
                cpus=shape.cpus,
                memory=shape.memory,
            )


def _zones_of_families(catalog: Catalog) -> dict[tuple[str, str], set[str]]:
    """By family and region, the zones that have any of its predefined types."""
    zones: dict[tuple[str, str], set[str]] = {}
    for machine in catalog.machines:
        family = machine.name.partition("-")[0]
        zones.setdefault((family, machine.region), set()).update(machine.zones)
    return zones
