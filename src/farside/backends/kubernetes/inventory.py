"""A cluster's nodes, for those who may list them."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from farside.backends.api import Machine
from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.quantities import parse_quantity

GPU_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
# The labels that name a card's model: NVIDIA's, AMD's, GKE's, Karpenter's and EKS Auto Mode's.
PRODUCT, GKE = "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"
KARPENTER = "karpenter.k8s.aws/instance-gpu-name", "eks.amazonaws.com/instance-gpu-name"
MODEL_LABELS = (PRODUCT, "amd.com/gpu.product-name", GKE, *KARPENTER)
_CLOUDS = ("aws:", "gce:", "azure:", "oci", "digitalocean:", "linode:", "openstack:")


class Node(NamedTuple):
    name: str
    labels: Mapping[str, str]
    has: Mapping[str, float]  # What it can hand out, by resource.
    rented: bool  # Whether more like it, or unlike it, may be a request away.
    problem: str | None

    @property
    def model(self) -> tuple[str, str] | None:
        """The label that names its cards, and what it says."""
        return next(((key, self.labels[key]) for key in MODEL_LABELS if key in self.labels), None)


def _amounts(resources: Json) -> dict[str, float]:
    return {name: float(parse_quantity(amount)) for name, amount in resources.items()}


def _node(node: Json) -> Node:
    spec, status = node["spec"], node["status"]
    ready = any(
        c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", ())
    )
    return Node(
        node["metadata"]["name"],
        node["metadata"].get("labels", {}),
        _amounts(status.get("allocatable", {})),
        spec.get("providerID", "").startswith(_CLOUDS),
        "It is cordoned." if spec.get("unschedulable") else None if ready else "It is not ready.",
    )


def _listed(api: Api, path: str, **query: object) -> list[Json] | None:
    try:
        return api.list(path, **query)[0]
    except Refused as refusal:
        if refusal.status != 403:
            raise
    return None


@lru_cache(maxsize=4)
def _nodes(api: Api, pid: int, minute: float) -> list[Node] | None:
    found = _listed(api, "/api/v1/nodes")
    return None if found is None else list(map(_node, found))


def nodes_of(api: Api) -> list[Node] | None:
    """None for a user with the rights of one namespace."""
    return _nodes(api, os.getpid(), time.monotonic() // 60)


def machines(api: Api) -> list[Machine]:
    """The nodes; or, for a user who cannot see what they hold, the namespace's quotas."""
    live = "status.phase!=Succeeded,status.phase!=Failed"
    nodes = nodes_of(api)
    if nodes is None or (pods := _listed(api, "/api/v1/pods", fieldSelector=live)) is None:
        quotas = list(map(_quota, _listed(api, "resourcequotas") or ()))
        return quotas or [Machine(api.name, problem="Its nodes are not yours to see.")]
    found = []
    for node in nodes:
        asks = [
            (pod["metadata"]["namespace"], _amounts(container["resources"].get("requests", {})))
            for pod in pods
            if pod["spec"].get("nodeName") == node.name
            for container in pod["spec"]["containers"]
        ]
        cpus, memory = (node.has.get(name, 0) for name in ("cpu", "memory"))
        used = [sum(ask.get(name, 0) for _, ask in asks) for name in ("cpu", "memory")]
        count = sum(int(node.has.get(name, 0)) for name in GPU_RESOURCES.values())
        users = [
            who
            for who, ask in asks
            for n in GPU_RESOURCES.values()
            for _ in range(int(ask.get(n, 0)))
        ]
        gpus = [
            ((node.model or ("", "GPU"))[1], user) for user in [*users, *[None] * count][:count]
        ]
        figures = cpus, round(cpus - used[0], 3), int(memory), int(memory - used[1])
        found.append(Machine(node.name, *figures, gpus, problem=node.problem))
    return found


def _quota(quota: Json) -> Machine:
    hard, used = (_amounts(quota["status"].get(part, {})) for part in ("hard", "used"))

    def figures(name: str) -> tuple[float, float]:
        key = next((k for k in (name, f"requests.{name}", f"limits.{name}") if k in hard), name)
        return hard.get(key, 0), hard.get(key, 0) - used.get(key, 0)

    memory, (cards, free) = figures("memory"), map(int, figures(GPU_RESOURCES["nvidia"]))
    gpus = [("GPU", None if number < free else "in use") for number in range(cards)]
    name = f"quota {quota['metadata']['name']}"
    return Machine(name, *figures("cpu"), int(memory[0]), int(memory[1]), gpus)
