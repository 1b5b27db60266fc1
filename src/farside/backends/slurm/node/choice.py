"""Chooses a partition for a job, and the figures that the job has left open. Pure."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.backends.slurm.node.partitions import UNTRACKED, Partition, SlurmNode
from farside.model import policy
from farside.model.errors import Unsatisfiable, suggest
from farside.model.resources import GpuRequest
from farside.model.spec import JobSpec
from farside.model.units import count_of, format_duration, format_size


class PartitionChoice(NamedTuple):
    """A partition, and what to ask for on each node."""

    partition: Partition
    cpus: int
    memory: int
    most_memory: int
    gres: str | None = None
    feature: str | None = None  # That names the GPU's model, where its type does not.
    is_exclusive: bool = False


class _Cards(NamedTuple):
    """The GPUs of a node that would do."""

    number: int = 0
    type: str = ""
    feature: str | None = None


def _is_slice(name: str) -> bool:
    """Whether it names a part of a card, such as a100_1g.5gb."""
    return re.search(r"\dg\.\d+gb", name) is not None


def _cards(request: GpuRequest, node: SlurmNode) -> _Cards:
    # A slice is given only to those who name it.
    cards = {
        kind: n for kind, n in node.gpus.items() if _is_slice(kind) == _is_slice(request.model)
    }
    if not request.model or request.model.lower() == "nvidia":
        kind = max(cards, key=cards.__getitem__, default="") if cards != node.gpus else ""
        return _Cards(cards[kind], kind) if kind else _Cards(sum(cards.values()))
    for kind, count in cards.items():
        if request.matches("", kind):
            return _Cards(count, kind)
    for feature in node.features:
        if request.matches("", feature):
            return _Cards(sum(cards.values()), feature=feature)
    return _Cards()


def _on_node(
    spec: JobSpec, request: GpuRequest | None, partition: Partition, node: SlurmNode
) -> PartitionChoice | None:
    """None if the node could not hold the job."""
    cards = _cards(request, node) if request else _Cards()
    gpus = (request.count or cards.number) if request else 0
    if request and not 0 < gpus <= cards.number:
        return None
    asked = spec.resources
    is_exclusive = request == GpuRequest(None)
    default_cpus = node.cpus if is_exclusive else min(node.cpus, policy.default_cpus(gpus))
    cpus = math.ceil(asked.cpu_limit or asked.cpus or default_cpus)
    default_memory = min(node.memory, policy.default_memory(cpus))
    if is_exclusive and node.memory < UNTRACKED:
        default_memory = node.memory
    memory = asked.memory_limit or asked.memory or default_memory
    if cpus > node.cpus or memory > node.memory:
        return None
    gres = ":".join(filter(None, ["gpu", cards.type, str(gpus)])) if gpus else None
    return PartitionChoice(partition, cpus, memory, node.memory, gres, cards.feature, is_exclusive)


def _in_partition(
    spec: JobSpec, request: GpuRequest | None, partition: Partition, nodes: Sequence[SlurmNode]
) -> PartitionChoice | None:
    if partition.time < (spec.timeout or 0):
        return None
    choices = [choice for node in nodes if (choice := _on_node(spec, request, partition, node))]
    if not partition.least_nodes <= spec.node_count <= min(len(choices), partition.most_nodes):
        return None
    if not choices[0].is_exclusive:  # The least of the defaults, so that any of the nodes will do.
        return min(choices, key=_size)
    return sorted(choices, key=_size, reverse=True)[spec.node_count - 1]


def _size(choice: PartitionChoice) -> tuple[int, int]:
    return choice.cpus, choice.memory


def _candidates(partitions: Sequence[Partition], named: str | None) -> Sequence[Partition]:
    if not named:
        return partitions
    known = {partition.name: partition for partition in partitions}
    for name in named.split(","):
        if name not in known:
            raise Unsatisfiable(f"The cluster has no partition {name!r}. {suggest(name, known)}")
    return [known[name] for name in named.split(",")]


def choose(
    spec: JobSpec, partitions: Sequence[Partition], options: Mapping[str, str]
) -> PartitionChoice:
    """The first partition, of those named if any are, with nodes that could hold the job."""
    candidates = _candidates(partitions, options.get("partition"))
    usable_now = [
        (partition, [node for node in partition.nodes if not node.is_down])
        for partition in candidates
        if partition.is_open_to(options)
    ]
    last_resort = [(partition, partition.nodes) for partition in candidates]
    for places in (usable_now, last_resort):
        for request in spec.resources.gpus or [None]:
            for partition, nodes in places:
                if choice := _in_partition(spec, request, partition, nodes):
                    return choice
    limits = " ".join(_describe_limits(each, spec.node_count) for each in candidates if each.nodes)
    raise Unsatisfiable(
        f"The job asks for {_describe_request(spec)}, which no partition can hold. {limits} "
        "Ask for less, or name another partition."
    )


def _describe_request(spec: JobSpec) -> str:
    text = str(spec.resources).replace(" (not confined)", "").replace(", no memory limit", "")
    if spec.node_count > 1:
        text += f" on each of {spec.node_count} nodes"
    if spec.timeout:
        text += f" for {format_duration(spec.timeout)}"
    return text


def _describe_limits(partition: Partition, node_count: int) -> str:
    nodes = partition.nodes
    cpus = count_of(max(node.cpus for node in nodes), "CPU")
    memory = format_size(max(node.memory for node in nodes))
    most_of_type: dict[str, int] = {}
    for node in nodes:
        for kind, count in node.gpus.items():
            most_of_type[kind] = max(count, most_of_type.get(kind, 0))
    gpus = " or ".join(GpuRequest(count, kind).describe() for kind, count in most_of_type.items())
    text = (
        f"A node of {partition.name} has at most {cpus}, {memory} of memory and {gpus or 'no GPU'}"
    )
    if partition.time < math.inf:
        text += f", for up to {format_duration(partition.time)}"
    text += "."
    if node_count > 1:
        text += f" A job can have {min(len(nodes), partition.most_nodes):g} of them."
    if partition.least_nodes > 1:
        text += f" A job must have at least {partition.least_nodes} of them."
    return text
