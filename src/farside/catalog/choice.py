"""Which machines of a catalog fit a request, or why none does."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase, translate
from operator import attrgetter
from typing import NamedTuple

from farside.catalog.machines import (
    Catalog,
    Machine,
    cost,
    custom_shape,
    in_bulk,
    usable,
    with_share,
)
from farside.model import policy
from farside.model.errors import SpecError, Unsatisfiable, suggest
from farside.model.resources import GpuRequest
from farside.model.units import GIB, MIB, count_of, format_size

ARCHITECTURES = ("x86_64", "arm64")
KINDS = ("burstable", "shared_core", "fractional_gpu")


class Wanted(NamedTuple):
    """A figure left as None has a default, which is waived if no machine at any price meets it."""

    cpus: float | None  # By default one, or four for each GPU.
    memory: int | None  # For the job itself. By default the whole machine has 4 GiB for each CPU.
    gpus: tuple[GpuRequest, ...] = ()
    gpu_memory: int | None = None
    spot: bool = False
    max_price: float | None = None
    arch: str = "x86_64"
    allow: frozenset[str] = frozenset()  # Of `KINDS`.
    types: tuple[str, ...] = ()  # Patterns. What they match is allowed, if it has the `arch`.


class Fit(NamedTuple):
    name: str
    region: str
    zones: tuple[str, ...]  # Empty if unknown. Where each zone has its spot price, each is a fit.
    price: float  # USD an hour, with its GPUs.
    spot: bool
    cpus: float
    memory: int
    usable_memory: int
    arch: str
    gpus: float = 0
    gpu_vendor: str = ""
    gpu_model: str = ""
    gpu_memory: int = 0
    attached: str | None = None  # The GCE accelerator type to attach, `gpus` times.

    def __str__(self) -> str:
        has = f"{count_of(self.cpus, 'CPU')}, {format_size(self.usable_memory)} for the job"
        if self.gpus:
            has += f", {self.gpus:g} {self.gpu_model} with {format_size(self.gpu_memory)}"
        return f"{self.name} in {self.region} ({has}) at ${self.price:g} an hour"


def fits(catalog: Catalog, wanted: Wanted) -> list[Fit]:
    """All that fit, cheapest first, and then by name and region. None at all is `Unsatisfiable`."""
    for given, known in ((wanted.allow, KINDS), ([wanted.arch], ARCHITECTURES)):
        for word in sorted(set(given).difference(known)):
            raise SpecError(f"There are no {word!r} machines. {suggest(word, known)}")
    if wanted.gpu_memory and not wanted.gpus:
        wanted = wanted._replace(gpus=(GpuRequest(1),))
    found, limit = _search(catalog, wanted), wanted.max_price
    if affordable := [fit for fit in found if limit is None or fit.price <= limit]:
        return affordable
    asked = [
        count_of(wanted.cpus, "CPU") if wanted.cpus else "",
        f"{format_size(wanted.memory)} of memory" if wanted.memory else "",
        " or ".join(request.describe() for request in wanted.gpus),
        f"{format_size(wanted.gpu_memory)} on each GPU" if wanted.gpu_memory else "",
        " or ".join(wanted.types),
        f"spot, {wanted.arch}" if wanted.spot else wanted.arch,
        f"max_price ${limit:g} an hour" if found else "",
    ]
    where = f"{catalog.provider.upper()} machine in {', '.join(catalog.regions)}"
    cure = [f"The cheapest is {found[0]}." if found else _nearest(catalog, wanted), *catalog.notes]
    raise Unsatisfiable(f"No {where} fits: {', '.join(filter(None, asked))}. {' '.join(cure)}")


@in_bulk()
def _search(catalog: Catalog, wanted: Wanted) -> list[Fit]:
    found: list[Fit] = []
    for each in (wanted, wanted._replace(cpus=wanted.cpus or 1, memory=wanted.memory or MIB)):
        found = found or [fit for gpus in each.gpus or [None] for fit in _for(catalog, each, gpus)]
    for field in ("region", "name", "price"):  # Much faster than one sort by all three.
        found.sort(key=attrgetter(field))
    return list(dict.fromkeys(found)) if len(wanted.gpus) > 1 else found


def _for(catalog: Catalog, wanted: Wanted, request: GpuRequest | None) -> Iterator[Fit]:
    cpus = wanted.cpus or policy.default_cpus((request.count or 1) if request else 0)
    memory = with_share(wanted.memory) if wanted.memory else policy.default_memory(cpus)
    named, allowed = re.compile("|".join(map(translate, wanted.types))).match, {"", *wanted.allow}
    cards = [card for card in catalog.cards if request and _serves(card, request, wanted)]
    spot, quotes = wanted.spot, catalog.quotes if wanted.spot else {}
    for m in (*catalog.machines, *_custom(catalog, cpus, memory, " ".join(wanted.types))):
        enough = m.cpus >= cpus and m.memory >= memory and m.arch == wanted.arch
        if not enough or not (named(m.name) if wanted.types else m.kind in allowed):
            continue
        has = spot, m.cpus, m.memory, usable(m.memory), m.arch
        if not request or _serves(m, request, wanted):
            rest = (*has, *m[8:], None)
            for zone, quote in quotes.get(m.region, {}).get(m.name, {}).items():
                if quote and zone in m.zones:
                    yield Fit._make((m.name, m.region, (zone,), quote, *rest))
            if usd := m.prices[spot]:
                yield Fit._make((m.name, m.region, tuple(m.zones), usd, *rest))
        for card in cards if cards and m.name.startswith(("n1-", "custom-")) else ():
            zones = tuple(zone for zone in m.zones if zone in card.zones)
            within = zones and m.cpus <= card.cpus and m.memory <= card.memory
            if within and (usd := cost((1, m.prices), (1, card.prices))[spot]):
                yield Fit(m.name, m.region, zones, usd, *has, *card[8:], attached=card.name)


def _custom(catalog: Catalog, cpus: float, memory: int, types: str) -> Iterator[Machine]:
    """Each family's smallest shape that will do, and those named in full, in the family's zones."""
    spelt = re.findall(r"custom-([0-9]+)-([0-9]+)", types)
    sizes = [(cpus, memory), *((int(count), int(mib) * MIB) for count, mib in spelt)]
    zones: dict[tuple[str, str], set[str]] = {}
    for m in catalog.machines if catalog.rates else ():
        zones.setdefault((m.name.partition("-")[0], m.region), set()).update(m.zones)
    for family, region, cpu, gib in catalog.rates:
        where = sorted(zones.get((family, region), ()))
        shapes = {shape for size in sizes if where and (shape := custom_shape(family, *size))}
        for name, n, size in shapes:
            yield Machine(name, "", region, where, cost((n, cpu), (size / GIB, gib)), n, size)


def _serves(m: Machine, request: GpuRequest, wanted: Wanted) -> bool:
    # Whole GiB are the size that a card is sold as. Any other is the driver's, up to 7% below it.
    sold_as = m.gpu_memory / (0.93 if m.gpu_memory % GIB else 1)
    if math.ceil(m.gpus) < (request.count or 1) or sold_as < (wanted.gpu_memory or 0):
        return False
    brand = "Tesla" if m.gpu_model in ("P4", "P100", "T4", "V100") else ""
    model = f"{brand} {m.gpu_model} {sold_as // GIB:.0f}GB"
    return request.matches(m.gpu_vendor, model) if request.model else m.gpu_vendor == "nvidia"


def _nearest(catalog: Catalog, wanted: Wanted) -> str:
    """What fits with one condition lifted, or else has the largest part of what was asked."""
    if not catalog.machines:
        return "The catalog has no machine there at all; check the place's name."
    named = [m for m in catalog.machines if any(fnmatchcase(m.name, t) for t in wanted.types)]
    if named and not any(any(m.prices) for m in named):
        return f"The price of {named[0].name} is not known, so it is not offered."
    for other, condition in [
        (wanted._replace(spot=False), "without spot"),
        *((wanted._replace(arch=arch), f"on {arch}") for arch in ARCHITECTURES),
        *((wanted._replace(allow=frozenset([kind])), f"if {kind} is allowed") for kind in KINDS),
        (wanted._replace(types=()), "if it may be of another type"),
    ]:
        if found := _search(catalog, other):
            return f"The nearest is {found[0]}, {condition}."
    one = tuple(GpuRequest(1, request.model) for request in wanted.gpus)
    if found := _search(catalog, wanted._replace(cpus=1, memory=MIB, gpus=one, gpu_memory=None)):
        gpus = min((request.count or 1 for request in wanted.gpus), default=0)
        needs = {"cpus": wanted.cpus, "usable_memory": wanted.memory, "gpus": gpus}
        needs["gpu_memory"] = wanted.gpu_memory
        met = [math.prod(min(1, getattr(f, n) / v) for n, v in needs.items() if v) for f in found]
        return f"The nearest is {found[met.index(max(met))]}."
    models = sorted({m.gpu_model for m in (*catalog.machines, *catalog.cards) if m.gpus})
    return f"The GPUs there: {', '.join(models) or 'none'}." if one else "None such has a price."
