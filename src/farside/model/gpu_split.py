"""Pure rules for how a total number of GPUs is split among machines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from farside.model import limits
from farside.model.resources import GpuRequest
from farside.model.spec import JobSpec


def gpus_each(spec: JobSpec, count: int) -> tuple[str, ...]:
    """The `gpus` option that asks for `count` GPUs, of any model that the spec names."""
    models = [request.model for request in spec.resources.gpus] or [""]
    alternatives = [str(GpuRequest(count=count, model=model)) for model in models]
    return tuple(dict.fromkeys(alternatives))


def equal_shares(spec: JobSpec) -> Iterator[dict[str, Any]]:
    """The options for each way to split `total_gpus` evenly, the fewest nodes first."""
    total = spec.total_gpus or 0
    most_nodes = min(total, limits.NODES)
    for nodes in range(1, most_nodes + 1):
        if total % nodes == 0:
            yield {"nodes": nodes, "gpus": gpus_each(spec, total // nodes)}


class _MachineSet(NamedTuple):
    """Some of the machines. Of two sets with as many GPUs, the one that sorts first is better."""

    load: float  # The sum of how busy they are.
    unevenness: int  # The sum of the squares of their numbers of GPUs.
    members: tuple[int, ...]  # Their indexes.


def unequal_shares(total: int, machines: Sequence[tuple[int, float]]) -> dict[int, int] | None:
    """How many GPUs to take of which machines, by their indexes, the largest share first.

    `machines` gives each one's number of GPUs and how busy it is. Of the splits over the fewest
    machines it prefers the least busy, then whole machines, then the most even. It returns None
    if all the machines together have too few.
    """
    best_sets = {0: _MachineSet(load=0, unevenness=0, members=())}
    while max(best_sets) < total:
        best_sets = _with_one_more_machine(best_sets, machines)
        if not best_sets:
            return None

    sufficient = [gpus for gpus in best_sets if gpus >= total]
    chosen_gpus = min(sufficient, key=lambda gpus: (best_sets[gpus].load, gpus))
    capacities = [gpus for gpus, _ in machines]
    shares = {index: capacities[index] for index in best_sets[chosen_gpus].members}

    surplus = chosen_gpus - total
    for _ in range(surplus):
        largest = max(shares, key=lambda index: shares[index])
        shares[largest] -= 1

    largest_first = sorted(shares, key=lambda index: (-shares[index], index))
    return {index: shares[index] for index in largest_first}


def _with_one_more_machine(
    best_sets: dict[int, _MachineSet], machines: Sequence[tuple[int, float]]
) -> dict[int, _MachineSet]:
    """The best set for each number of GPUs that one of `best_sets` and one more machine have."""
    larger_sets: dict[int, _MachineSet] = {}
    for gpus_so_far, smaller in best_sets.items():
        for index, (gpus, load) in enumerate(machines):
            if not gpus or index in smaller.members:
                continue
            candidate = _MachineSet(
                load=round(smaller.load + load, 3),
                unevenness=smaller.unevenness + gpus**2,
                members=(*smaller.members, index),
            )
            together = gpus_so_far + gpus
            larger_sets[together] = min(candidate, larger_sets.get(together, candidate))
    return larger_sets
