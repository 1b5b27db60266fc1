"""How a total number of GPUs is split among machines. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from farside.model import limits
from farside.model.resources import GpuRequest
from farside.model.spec import JobSpec


def gpus_each(spec: JobSpec, count: int) -> tuple[str, ...]:
    """The `gpus` option for so many, of the models that the spec names."""
    models = [ask.model for ask in spec.resources.gpus] or [""]
    return tuple(dict.fromkeys(str(GpuRequest(count, model)) for model in models))


def equal_shares(spec: JobSpec) -> Iterator[dict[str, Any]]:
    """The options for each way to split `total_gpus` evenly, the fewest nodes first."""
    total = spec.total_gpus or 0
    for nodes in (n for n in range(1, min(total, limits.NODES) + 1) if not total % n):
        yield {"nodes": nodes, "gpus": gpus_each(spec, total // nodes)}


def unequal_shares(total: int, machines: Sequence[tuple[int, float]]) -> dict[int, int] | None:
    """From each machine's GPUs and how busy it is, the GPUs to take of each, the most first.

    Of the splits over the fewest machines: the least busy, then whole machines, then the most even.
    """
    best: dict[int, tuple[float, int, tuple[int, ...]]] = {0: (0, 0, ())}  # By their GPUs.
    while best and max(best) < total:
        longer: dict[int, tuple[float, int, tuple[int, ...]]] = {}
        for had, (busy, spread, chosen) in best.items():
            for number, (has, load) in enumerate(machines):
                if has and number not in chosen:
                    way = round(busy + load, 3), spread + has**2, (*chosen, number)
                    longer[had + has] = min(way, longer.get(had + has, way))
        best = longer
    if not best:
        return None
    enough = min((had for had in best if had >= total), key=lambda had: (best[had][0], had))
    shares = {number: machines[number][0] for number in best[enough][2]}
    for _ in range(enough - total):
        shares[max(shares, key=shares.__getitem__)] -= 1
    return dict(sorted(shares.items(), key=lambda share: (-share[1], share[0])))
