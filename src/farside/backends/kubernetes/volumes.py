"""The volume that keeps a job's files when its target has no store.

It is a claim of the cluster's default storage class, made with the job's Job but not owned by it.
An annotation names each job that needs it, since a warm pod's guests share their host's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.informer import select
from farside.backends.kubernetes.manifest import JOB, OURS, OWNER, main_container, owner
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.pvc_store import LABEL, Claim, label_of
from farside.backends.kubernetes.quantities import spell_size
from farside.backends.kubernetes.settings import Settings
from farside.model.spec import JobSpec
from farside.model.units import GIB

CLAIMS = "persistentvolumeclaims"
DEFAULT_SIZE = 20 * GIB
_NEEDED_BY = "farside/needed-by-"  # With a job's id, an annotation.
_NAME_IN_POD = "farside-files"


class Availability(NamedTuple):
    """The size of the volume that a job can have; or else why it can have none."""

    size: int | None
    why_not: str = ""


def _claim(name: str, size: int, **metadata: object) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, **metadata},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": spell_size(size)}},
        },
    }


def _claim_at_risk(template: Json) -> str | None:
    """A claim of the user's whose files would get the group that a volume needs."""
    security = template["spec"].get("securityContext", {})
    if "fsGroup" in security or not security.get("runAsGroup"):
        return None
    for volume in template["spec"]["volumes"]:
        claim = volume.get("persistentVolumeClaim")
        if claim and not claim.get("readOnly"):
            return str(claim["claimName"])
    return None


def availability(
    api: Api, spec: JobSpec, settings: Settings, template: Json | None = None
) -> Availability:
    """Ask the server what it would make of a claim. That needs no right to list storage classes."""
    size = settings.get("volume", max(DEFAULT_SIZE, spec.disk or 0))
    if not size:
        return Availability(None, "its `volume` is false")
    if spec.node_count > 1:
        return Availability(None, "the pods of several nodes cannot share one")
    if template and (claim := _claim_at_risk(template)):
        return Availability(None, f"its `fsGroup` would change the group of the claim {claim}")
    try:
        made = api.ask("POST", CLAIMS, _claim("farside-dry-run", size), dryRun="All")
    except Refused as refusal:
        return Availability(None, f"it cannot be claimed ({str(refusal).rstrip('.')})")
    if not made["spec"].get("storageClassName"):
        return Availability(None, "the cluster has no default storage class")
    return Availability(size)


def create(api: Api, job: str, size: int, home_identity: str) -> None:
    """Raises `Refused`, as when a quota is used up."""
    labels = {**OURS, JOB: job, OWNER: home_identity}
    claim = _claim(contract.job_name(job), size, labels=labels, annotations={_NEEDED_BY + job: ""})
    api.create(CLAIMS, claim)


def attach(job: Json, name: str, settings: Settings) -> None:
    """Mount a volume in a Job's pod, where a store that is a claim would be."""
    template = job["spec"]["template"]
    pod = template["spec"]
    template["metadata"]["labels"][LABEL] = label_of(f"pvc://{name}", settings)
    pod["volumes"].append({"name": _NAME_IN_POD, "persistentVolumeClaim": {"claimName": name}})
    main_container(template)["volumeMounts"].append(
        {"name": _NAME_IN_POD, "mountPath": contract.CLAIM}
    )
    security = pod.get("securityContext", {})
    if group := security.get("runAsGroup"):  # A new volume is root's.
        security.setdefault("fsGroup", group)
        security.setdefault("fsGroupChangePolicy", "OnRootMismatch")


def of_pod(pod: Json) -> str | None:
    for volume in pod["spec"]["volumes"]:
        if volume["name"] == _NAME_IN_POD:
            return str(volume["persistentVolumeClaim"]["claimName"])
    return None


def share(api: Api, name: str, job: str) -> bool:
    """Record that a guest of a warm pod needs its volume. False if that is being deleted."""
    changes = {"annotations": {_NEEDED_BY + job: ""}, "ownerReferences": None}
    claim = api.patch(f"{CLAIMS}/{name}", {"metadata": changes})
    return claim is not None and not claim["metadata"].get("deletionTimestamp")


def release(api: Api, name: str, job: str, *, may_be_warm: bool) -> None:
    """Record that a job no longer needs a volume, and delete that if no other does.

    One that a warm pod may still have is left to go with that pod's Job.
    """
    path = f"{CLAIMS}/{name}"
    claim = api.patch(path, {"metadata": {"annotations": {_NEEDED_BY + job: None}}})
    if claim is None or needed_by(claim):
        return
    hosts = select(api, "jobs", JOB, [claim["metadata"]["labels"][JOB]]) if may_be_warm else []
    if not hosts:
        api.delete(path)
        return
    version = claim["metadata"]["resourceVersion"]
    changes = {"ownerReferences": list(map(owner, hosts)), "resourceVersion": version}
    with contextlib.suppress(Refused):  # A guest has just come.
        api.patch(path, {"metadata": changes})


def needed_by(claim: Json) -> list[str]:
    names = claim["metadata"].get("annotations", {})
    return [name.removeprefix(_NEEDED_BY) for name in names if name.startswith(_NEEDED_BY)]


def of_home(api: Api, home_identity: str) -> Iterator[Json]:
    with contextlib.suppress(Refused):  # Whoever may not list claims has made none.
        yield from select(api, CLAIMS, OWNER, [home_identity])


class Volume(Claim):
    """Reads a job's volume. One that no pod ever had, or that is gone, is empty."""

    is_ours = True
    _is_bound = False

    def _has_contents(self) -> bool:
        if not self._is_bound:
            claim = self._api.patch(f"{CLAIMS}/{self._claim}", {})
            if claim and not claim["metadata"].get("deletionTimestamp"):
                self._is_bound = claim["status"]["phase"] == "Bound"
        return self._is_bound

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        return super().read(name, offset, size) if self._has_contents() else None

    def size(self, name: str) -> int:
        if not self._has_contents():
            raise FileNotFoundError(name)
        return super().size(name)

    def sizes(self, folder: str) -> dict[str, int]:
        return super().sizes(folder) if self._has_contents() else {}
