"""What a job asks of a node, in the cluster's own words, and whether any could give it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.backends.kubernetes.api import Json
from farside.backends.kubernetes.inventory import GKE, GPU_RESOURCES, KARPENTER, PRODUCT, Node
from farside.model import policy
from farside.model.errors import SpecError, Unsatisfiable
from farside.model.resources import GpuRequest
from farside.model.spec import JobSpec, Options
from farside.model.units import GIB, MIB, count_of, format_size

_MOST_CPUS, _MOST_MEMORY, _MOST_GPUS = 2000, 32 * 2**40, 64  # More than any machine has.
_USUAL_GPUS = 8
_MEMORY_LABELS = ("nvidia.com/gpu.memory", "karpenter.k8s.aws/instance-gpu-memory")  # In MiB.
_REPORTED = 0.9  # Of its nominal memory, what a card may report.


class _Card(NamedTuple):
    """For a cluster whose nodes cannot be seen, or are yet to be made."""

    name: str
    gibibytes: int
    gke: str
    products: str


_CARDS = [
    _Card("T4", 16, "tesla-t4", "Tesla-T4"),
    _Card("P4", 8, "tesla-p4", "Tesla-P4"),
    _Card("P100", 16, "tesla-p100", "Tesla-P100-PCIE-16GB Tesla-P100-SXM2-16GB"),
    _Card("V100", 16, "tesla-v100", "Tesla-V100-SXM2-16GB Tesla-V100-PCIE-16GB"),
    _Card("V100 32GB", 32, "", "Tesla-V100-SXM2-32GB Tesla-V100-PCIE-32GB"),
    _Card("A10", 24, "", "NVIDIA-A10"),
    _Card("A10G", 24, "", "NVIDIA-A10G"),
    _Card("A40", 48, "", "NVIDIA-A40"),
    _Card("A100 40GB", 40, "tesla-a100", "NVIDIA-A100-SXM4-40GB NVIDIA-A100-PCIE-40GB"),
    _Card("A100 80GB", 80, "a100-80gb", "NVIDIA-A100-SXM4-80GB NVIDIA-A100-80GB-PCIe"),
    _Card("L4", 24, "l4", "NVIDIA-L4"),
    _Card("L40", 48, "", "NVIDIA-L40"),
    _Card("L40S", 48, "", "NVIDIA-L40S"),
    _Card(
        "H100",
        80,
        "h100-80gb h100-mega-80gb",
        "NVIDIA-H100-80GB-HBM3 NVIDIA-H100-PCIe NVIDIA-H100-NVL",
    ),
    _Card("H200", 141, "h200-141gb", "NVIDIA-H200 NVIDIA-H200-NVL"),
    _Card("B200", 180, "b200", "NVIDIA-B200"),
    _Card("RTX A6000", 48, "", "NVIDIA-RTX-A6000"),
    _Card("RTX 3090", 24, "", "NVIDIA-GeForce-RTX-3090"),
    _Card("RTX 4090", 24, "", "NVIDIA-GeForce-RTX-4090"),
]
# GKE's name for each generation, and the topologies that fit on one node, by their chips.
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4"}
TPUS = {
    "v4": ("tpu-v4-podslice", {4: "2x2x1"}),
    "v5e": ("tpu-v5-lite-podslice", _FLAT),
    "v5p": ("tpu-v5p-slice", {4: "2x2x1"}),
    "v6e": ("tpu-v6e-slice", _FLAT),
}


class Fit(NamedTuple):
    devices: Mapping[str, int] = {}  # By extended resource.
    choices: Mapping[str, Sequence[str]] = {}  # A node must have one of these labels' values.
    selector: Mapping[str, str] = {}
    options: Options = {}  # The figures that the spec left open.
    most_memory: int = _MOST_MEMORY

    @property
    def gpus(self) -> tuple[str, int]:
        asked = ((v, self.devices[n]) for v, n in GPU_RESOURCES.items() if n in self.devices)
        return next(asked, ("", 0))

    def affinity(self) -> Json:
        terms = [
            {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}
            for key, values in self.choices.items()
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        return {"nodeAffinity": required} if terms else {}


def _tpus(asked: str) -> Fit:
    kind, _, shape = asked.partition(":")
    count = math.prod(map(int, shape.split("x")))
    if re.fullmatch(r"(preemptible-)?v[23]", kind):
        if count % 8:
            raise SpecError(f"tpus: {kind} comes in cores by the eight; write {kind}:8.")
        return Fit({f"cloud-tpus.google.com/{kind}": count})
    if kind not in TPUS:
        raise Unsatisfiable(f"tpus: there is no kind {kind}; choose v2, v3, {', '.join(TPUS)}.")
    name, shapes = TPUS[kind]
    if count not in shapes:
        counts = " or ".join(map(str, shapes))
        raise Unsatisfiable(f"tpus: one node has {counts} chips of {kind}, not {count}.")
    labels = {"accelerator": name, "topology": shape if "x" in shape else shapes[count]}
    selector = {f"cloud.google.com/gke-tpu-{key}": value for key, value in labels.items()}
    return Fit({"google.com/tpu": count}, selector=selector)


def _card_memory(node: Node) -> float:
    for key in (key for key in _MEMORY_LABELS if node.labels.get(key, "").isdigit()):
        return int(node.labels[key]) * MIB
    names = (card for card in _CARDS if node.labels.get(GKE, "")[7:] in card.gke.split())
    return next((card.gibibytes * GIB for card in names), 0)


def _seen(ask: GpuRequest, memory: int, nodes: Sequence[Node]) -> Fit | None:
    """By the labels that the nodes have."""
    for vendor, resource in GPU_RESOURCES.items():
        fitting = [
            node
            for node in nodes
            if node.has.get(resource, 0) >= (ask.count or 1)
            and ask.matches(vendor, (node.model or ("", ""))[1])
            and _card_memory(node) >= memory * _REPORTED
        ]
        if fitting:
            choices: dict[str, list[str]] = {}
            for key, value in sorted({node.model for node in fitting if node.model}):
                if memory or not ask.matches(vendor, ""):
                    choices.setdefault(key, []).append(value)
            count = ask.count or int(max(node.has[resource] for node in fitting))
            return Fit({resource: count}, choices)
    return None


def _guessed(ask: GpuRequest, memory: int) -> Fit | None:
    """By every label that such a card is known to have."""
    if not ask.count or ask.count > _MOST_GPUS:
        return None
    for vendor, resource in GPU_RESOURCES.items():
        if ask.matches(vendor, "") and not memory:
            return Fit({resource: ask.count})
    named = [card for card in _CARDS if ask.matches("nvidia", f"{card.name} {card.products}")]
    cards = [card for card in named if card.gibibytes * GIB >= memory]
    # Karpenter has one name for the cards of every size.
    short = {card.name.split()[0] for card in cards}
    short -= {card.name.split()[0] for card in _CARDS if card not in cards}
    choices = {
        PRODUCT: [name for card in cards for name in card.products.split()],
        GKE: [f"nvidia-{name}" for card in cards for name in card.gke.split()],
        **{key: sorted(map(str.lower, short)) for key in KARPENTER},
    }
    choices = {key: values for key, values in choices.items() if values}
    return Fit({GPU_RESOURCES["nvidia"]: ask.count}, choices) if cards else None


def _gpus(spec: JobSpec, nodes: Sequence[Node], closed: bool) -> Fit:
    """The first alternative that can be had, with any others that differ only in their model."""
    asks, memory = spec.resources.gpus, spec.gpu_memory or 0
    found = [fit for ask in asks if (fit := _seen(ask, memory, nodes))]
    if not (found := found or [f for ask in asks if not closed and (f := _guessed(ask, memory))]):
        wanted = " or ".join(ask.describe() for ask in asks)
        wanted += f" of {format_size(memory)}" * bool(memory)
        cards = {
            (n.model or ("", "GPU"))[1]: n.has[r]
            for n in sorted(nodes, key=_cards)
            for r in GPU_RESOURCES.values()
            if n.has.get(r)
        }
        has = ", ".join(f"{count:g} x {model}" for model, count in cards.items()) or "no GPU"
        raise Unsatisfiable(
            f"The job asks for {wanted}, but the cluster's nodes have {has}."
            if closed
            else f"The job asks for {wanted}, for which farside knows no node label; ask for a "
            "plain count, and name the model in the target's `node_selector`."
        )
    alike = [fit for fit in found if fit.devices == found[0].devices]
    keys = [key for fit in alike for key in fit.choices] * all(fit.choices for fit in alike)
    choices = {key: sorted({v for fit in alike for v in fit.choices.get(key, ())}) for key in keys}
    return Fit(found[0].devices, choices)


def _cards(node: Node) -> float:
    return sum(node.has.get(resource, 0) for resource in GPU_RESOURCES.values())


def fit(spec: JobSpec, nodes: Sequence[Node], selector: Mapping[str, str], closed: bool) -> Fit:
    """`closed` says that the cluster will never have other nodes than these."""
    if spec.tpus and spec.resources.gpus:
        raise SpecError("tpus: no node has both GPUs and TPUs; ask for one kind.")
    nodes = [node for node in nodes if selector.items() <= node.labels.items()]
    found = (
        _tpus(spec.tpus)
        if spec.tpus
        else _gpus(spec, nodes, closed)
        if spec.resources.gpus
        else Fit()
    )
    found = found._replace(selector={**found.selector, **selector})
    nodes = [
        node
        for node in nodes
        if all(node.has.get(name, 0) >= count for name, count in found.devices.items())
        and found.selector.items() <= node.labels.items()
        and (not found.choices or any(node.labels.get(k) in v for k, v in found.choices.items()))
    ]
    if closed and not nodes:
        wanted = f"tpus={spec.tpus}" if spec.tpus else f"the `node_selector` {dict(selector)}"
        raise Unsatisfiable(f"The job asks for {wanted}, which no node of the cluster has.")
    most = {"cpu": _MOST_CPUS, "memory": _MOST_MEMORY, "ephemeral-storage": math.inf}
    sizes = [node.has for node in nodes] if closed else [most]
    resources = spec.resources
    needs = {"cpu": resources.cpus, "memory": resources.memory, "ephemeral-storage": spec.disk}
    roomy = [has for has in sizes if all(has.get(n, 0) >= (need or 0) for n, need in needs.items())]
    if not roomy:
        largest = max(sizes, key=lambda has: (has["cpu"], has["memory"]))
        raise Unsatisfiable(
            f"The job asks for {_spelt(needs)}, but "
            + (
                f"the largest node has {_spelt({n: largest[n] for n in needs if needs[n]})}"
                if closed
                else "no node is that large"
            )
            + ". Ask for less."
        )
    _check_count(spec, found, roomy if closed else None)
    cpus, memory = (max(has[name] for has in roomy) for name in ("cpu", "memory"))
    # A node's own daemons take some of it.
    sharing = math.ceil(spec.node_count / len(roomy)) if closed else 1
    most_cpus = round(max(1, math.ceil(cpus) - 1) / sharing, 2)
    given = resources.cpus or min(policy.default_cpus(found.gpus[1]), most_cpus)
    usual = {
        "cpus": given,
        "memory": int(min(policy.default_memory(given), memory * 0.8 / sharing) // MIB * MIB),
    }
    options = {name: figure for name, figure in usual.items() if getattr(spec, name) is None}
    return found._replace(options=options, most_memory=int(memory))


def _check_count(spec: JobSpec, found: Fit, nodes: Sequence[Mapping[str, float]] | None) -> None:
    """Several pods may share a node. `nodes` is None if the cluster may grow."""
    if nodes is None:
        if spec.total_gpus and found.gpus[1] > _USUAL_GPUS:
            raise Unsatisfiable(f"total_gpus: a node is taken to have at most {_USUAL_GPUS}.")
        return
    needs = {"cpu": spec.resources.cpus, "memory": spec.resources.memory, **found.devices}
    needs = {name: need for name, need in needs.items() if need}
    room = sum(
        min(
            (int(has[name] / need + 1e-9) for name, need in needs.items() if need), default=math.inf
        )
        for has in nodes
    )
    if room < spec.node_count:
        raise Unsatisfiable(
            f"The job asks for {spec.node_count} nodes, but the cluster has room for {room} such "
            "pods. Ask for fewer, or for less on each."
        )


def _spelt(amounts: Mapping[str, float | None]) -> str:
    words = {"memory": "memory", "ephemeral-storage": "disk"}
    return " and ".join(
        count_of(amount, "CPU") if name == "cpu" else f"{format_size(amount)} of {words[name]}"
        for name, amount in amounts.items()
        if amount
    )
