"""The user's own claims: how they can be mounted, and keeping the pods of one on one node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from farside.backends.kubernetes.api import Api, Json
from farside.model.errors import Unsatisfiable
from farside.state.build_once import key_of

HOSTNAME = "kubernetes.io/hostname"
_MOUNTS = "farside/mounts-"  # With a key for a claim's name, a label of each pod that has it.


class Claim(NamedTuple):
    name: str
    uid: str
    access_modes: frozenset[str]
    is_bound: bool  # If not, the first pod to have it may decide in which zone its disk is.
    is_being_deleted: bool

    @property
    def is_for_one_node(self) -> bool:
        return self.access_modes == {"ReadWriteOnce"}

    @property
    def is_for_one_pod(self) -> bool:
        return "ReadWriteOncePod" in self.access_modes

    def owner_reference(self) -> Json:
        """The reference by which an object is deleted with this claim."""
        kind = "PersistentVolumeClaim"
        return {"apiVersion": "v1", "kind": kind, "name": self.name, "uid": self.uid}


def read_claim(api: Api, name: str) -> Claim | None:
    """None if there is no such claim, or the user may not list claims."""
    found = api.list_if_allowed("persistentvolumeclaims", fieldSelector=f"metadata.name={name}")
    if not found:
        return None
    spec = found[0]["spec"]
    status = found[0]["status"]
    return Claim(
        name=name,
        uid=found[0]["metadata"]["uid"],
        access_modes=frozenset([*spec["accessModes"], *status.get("accessModes", ())]),
        is_bound=status["phase"] != "Pending",
        is_being_deleted=bool(found[0]["metadata"].get("deletionTimestamp")),
    )


def check_as_store(claim: Claim, node_count: int) -> None:
    """Refuse a claim that the pods which need a store could not all mount."""
    cure = "Make the target's `store` a ReadWriteMany claim or a bucket."
    if claim.is_for_one_pod:
        raise Unsatisfiable(
            f"The store's claim {claim.name} is ReadWriteOncePod, so no job could have it while "
            f"another pod does. {cure}"
        )
    if claim.is_for_one_node and node_count > 1:
        raise Unsatisfiable(
            f"The job asks for {node_count} nodes, but the store's claim {claim.name} is "
            f"ReadWriteOnce, which only one node can mount. {cure}"
        )


def keep_together(template: Json, claims: Sequence[str]) -> None:
    """Have a pod go to the node of any others that have the claims. The first can go anywhere."""
    for name in claims:
        label = {_MOUNTS + key_of(name): "true"}
        template["metadata"]["labels"].update(label)
        pod_affinity = template["spec"].setdefault("affinity", {}).setdefault("podAffinity", {})
        terms = pod_affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", [])
        terms.append({"labelSelector": {"matchLabels": label}, "topologyKey": HOSTNAME})
