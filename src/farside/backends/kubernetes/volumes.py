"""The volume that keeps a job's files when its target has no store.

It is a PersistentVolumeClaim of the cluster's default storage class, made with the job's Job but
not owned by it. It has an annotation for each need (see `needs.py`), since a warm pod's guests
share their host's, and several computers may follow a job. The submitter's has the registration.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.claims import Claim
from farside.backends.kubernetes.helper_pod import PVC_LABEL
from farside.backends.kubernetes.manifest import (
    HOME_LABEL,
    MANAGED_LABELS,
    give_volumes_to_user,
    owner_reference,
)
from farside.backends.kubernetes.needs import NEEDED_BY, job_of, needs_on, set_need
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.contract import JOB_LABEL
from farside.backends.kubernetes.pvc_store import PvcStore, pvc_label_value
from farside.backends.kubernetes.quantities import spell_size
from farside.backends.kubernetes.settings import Settings
from farside.model.debug_log import debug
from farside.model.spec import JobSpec
from farside.model.units import GIB, format_size

_PVCS = "persistentvolumeclaims"
_DEFAULT_SIZE = 20 * GIB
_ROOM_FOR_REGISTRATIONS = 2**17  # Bytes, half of what the annotations of a claim may have.
_NAME_IN_POD = "farside-files"


class VolumeAvailability(NamedTuple):
    """The size of the volume that a job can have; or else why it can have none."""

    size: int | None = None
    why_not: str = ""


def path_of(name: str) -> str:
    return f"{_PVCS}/{name}"


def is_being_deleted(claim: Json) -> bool:
    return bool(claim["metadata"].get("deletionTimestamp"))


def _claim_manifest(name: str, size: int, **metadata: object) -> Json:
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


def explain_refusal(refusal: Refused) -> str:
    """Why a job has no volume, as a clause, when the server has refused its claim."""
    return f"it cannot be claimed ({str(refusal).rstrip('.')})"


def availability(
    api: Api, spec: JobSpec, settings: Settings, template: Json | None = None
) -> VolumeAvailability:
    """Whether a job can have a volume.

    The server is asked what it would make of a claim. That needs no right to list storage classes.
    """
    size = settings.get("volume", max(_DEFAULT_SIZE, spec.disk or 0))
    if not size:
        return VolumeAvailability(why_not="its `volume` is false")
    if spec.node_count > 1:
        return VolumeAvailability(why_not="the pods of several nodes cannot share one")
    if template and (name := _claim_at_risk(template)):
        why_not = f"its `fsGroup` would change the group of the claim {name}"
        return VolumeAvailability(why_not=why_not)
    try:
        claim = api.request("POST", _PVCS, _claim_manifest("farside-dry-run", size), dryRun="All")
    except Refused as refusal:
        return VolumeAvailability(why_not=explain_refusal(refusal))
    if not claim["spec"].get("storageClassName"):
        return VolumeAvailability(why_not="the cluster has no default storage class")
    return VolumeAvailability(size=size)


def create(api: Api, job: str, size: int, home_identity: str) -> None:
    """Create a job's volume. Raises `Refused`, as when a quota is used up."""
    claim = _claim_manifest(
        contract.job_name(job),
        size,
        labels={**MANAGED_LABELS, JOB_LABEL: job, HOME_LABEL: home_identity},
        annotations={NEEDED_BY + job: ""},
    )
    debug(f"job {job}: claiming a volume of {format_size(size)}")
    api.create(_PVCS, claim)


def register(api: Api, name: str, job: str, registration: str) -> None:
    """Let other computers find a job by its volume. Without a Job, they would take it for lost."""
    api.patch(path_of(name), {"metadata": {"annotations": {NEEDED_BY + job: registration}}})


def attach(job: Json, name: str, settings: Settings) -> None:
    """Mount a volume in a Job's pod, where a store that is a claim would be."""
    template = job["spec"]["template"]
    pod = template["spec"]
    template["metadata"]["labels"][PVC_LABEL] = pvc_label_value(f"pvc://{name}", settings)
    pod["volumes"].append({"name": _NAME_IN_POD, "persistentVolumeClaim": {"claimName": name}})
    mount = {"name": _NAME_IN_POD, "mountPath": contract.PVC_STORE}
    for container in pod["containers"]:
        if container["name"] in (contract.JOB_CONTAINER, contract.RESCUE_CONTAINER):
            container["volumeMounts"].append(dict(mount))
    give_volumes_to_user(template)


def attached_to(pod: Json) -> str | None:
    """The name of a pod's volume, if it has one."""
    for volume in pod["spec"]["volumes"]:
        if volume["name"] == _NAME_IN_POD:
            return str(volume["persistentVolumeClaim"]["claimName"])
    return None


def share(api: Api, name: str, need: str, registration: str = "") -> bool:
    """Record that a guest or another computer needs a volume. False if that is gone, or going."""
    changes = {"annotations": {NEEDED_BY + need: registration}, "ownerReferences": None}
    claim = api.patch(path_of(name), {"metadata": changes})
    if claim is None or is_being_deleted(claim):
        return False
    if sum(map(len, claim["metadata"]["annotations"].values())) > _ROOM_FOR_REGISTRATIONS:
        set_need(api, path_of(name), need, is_needed=True)  # This one does without.
    return True


def release(api: Api, name: str, need: str, *, may_be_warm: bool) -> bool:
    """Take a need off a volume. True if no other computer needs it for that job."""
    claim = set_need(api, path_of(name), need, is_needed=False)
    if claim is None:
        return True
    _delete_if_unneeded(api, claim, may_be_warm=may_be_warm)
    return job_of(need) not in map(job_of, needs_on(claim))


def release_for_all(api: Api, name: str, job: str, *, may_be_warm: bool) -> None:
    """Take every computer's need for a job off a volume, since the job is being removed."""
    claim = api.read(path_of(name))
    if claim is None:
        return
    dropped = {NEEDED_BY + need: None for need in needs_on(claim) if job_of(need) == job}
    if claim := api.patch(path_of(name), {"metadata": {"annotations": dropped}}):
        _delete_if_unneeded(api, claim, may_be_warm=may_be_warm)


def _delete_if_unneeded(api: Api, claim: Json, *, may_be_warm: bool) -> None:
    """One that a warm pod may still have is left to go with that pod's Job."""
    if needs_on(claim):
        return
    name = claim["metadata"]["name"]
    if may_be_warm:
        host = claim["metadata"]["labels"][JOB_LABEL]
        if jobs_of_host := api.select("jobs", JOB_LABEL, [host]):
            debug(f"leaving the volume {name} to go with the Job of a warm pod")
            _set_owners(api, claim, jobs_of_host)
            return
    debug(f"deleting the volume {name}, since no job needs it")
    unneeded: Json | None = claim
    while unneeded and not needs_on(unneeded):  # Another computer may have just found it.
        unneeded = api.delete_as_seen(path_of(name), unneeded)


def _set_owners(api: Api, claim: Json, jobs: list[Json]) -> None:
    """Have a claim go with some Jobs, unless it has changed since it was read."""
    changes = {
        "ownerReferences": [owner_reference(job) for job in jobs],
        "resourceVersion": claim["metadata"]["resourceVersion"],
    }
    with contextlib.suppress(Refused):  # A guest has just come.
        api.patch(path_of(claim["metadata"]["name"]), {"metadata": changes})


def made_by_home(api: Api, home_identity: str) -> list[Json]:
    """The claims that a state folder has made."""
    try:
        return api.select(_PVCS, HOME_LABEL, [home_identity])
    except Refused:  # Whoever may not list claims has made none.
        return []


class VolumeStore(PvcStore):
    """Reads a job's volume. One that no pod ever had, or that is gone, is empty."""

    is_made_by_farside = True

    def _is_empty(self, claim: Claim | None) -> bool:
        return claim is None or claim.is_being_deleted or not claim.is_bound
