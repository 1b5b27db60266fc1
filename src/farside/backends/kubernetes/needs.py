"""Which computers still need a job's Job and volume, and word for them if one deletes the Job.

Each has an annotation on the object, and takes that off once it has fetched all. A *need* is the
job's id for the computer that submitted it, and ID.IDENTITY for one that has discovered it.
"""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Callable
from typing import NamedTuple

from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.jobs import dismiss_controller
from farside.backends.kubernetes.manifest import MANAGED_LABELS
from farside.backends.kubernetes.node.contract import JOB_LABEL
from farside.backends.sync.registration import Registration
from farside.model.debug_log import debug
from farside.model.status import Status
from farside.state.discovered import is_discovered
from farside.state.home import Home
from farside.state.job_index import RECORD_ERRORS

NEEDED_BY = "farside/needed-by-"  # With a need, an annotation.
REGISTRATION = "farside/registration"  # An annotation of a Job, and of a warm pod for its guest.

_NEED = r"[0-9a-z]{8}(\.[0-9a-f]+)?"


class Farewell(NamedTuple):
    """Why another computer has deleted a job's Job."""

    ending: Status | None  # None if it has removed the job.


def need_of_discoverer(home: Home, job: str) -> str:
    return f"{job}.{home.identity()}"


def own_need(home: Home, job: str) -> str:
    return need_of_discoverer(home, job) if is_discovered(home.job(job)) else job


def job_of(need: str) -> str:
    return need.partition(".")[0]


def needs_on(thing: Json) -> list[str]:
    """The needs that a Job or a claim is annotated with."""
    names = thing["metadata"].get("annotations") or {}
    needs = [name.removeprefix(NEEDED_BY) for name in names if name.startswith(NEEDED_BY)]
    return [need for need in needs if re.fullmatch(_NEED, need)]


def is_needed_by_discoverer(thing: Json) -> bool:
    return any(need != job_of(need) for need in needs_on(thing))


def set_need(api: Api, path: str, need: str, *, is_needed: bool) -> Json | None:
    """Put a need on an object or take it off. Returns the object, unless that is gone."""
    annotations = {NEEDED_BY + need: "" if is_needed else None}
    return api.patch(path, {"metadata": {"annotations": annotations}})


def release_job(api: Api, name: str, need: str, ttl: int | None) -> bool:
    """Take a need off a Job, and with the last one give it a `ttl`. False if the Job is gone."""
    job = set_need(api, f"jobs/{name}", need, is_needed=False)
    if job and ttl is not None and not needs_on(job):
        api.patch(f"jobs/{name}", {"spec": {"ttlSecondsAfterFinished": ttl}})
    return job is not None


def _farewell_name(need: str) -> str:
    return f"farside-{need}-farewell"


def delete_jobs(api: Api, home: Home, id: str, farewell: Farewell) -> None:
    """Delete a job's Jobs, and leave a small Secret for each other computer that needs them."""
    ending = farewell.ending.to_json() if farewell.ending else None
    data = {"ending": base64.b64encode(json.dumps(ending).encode()).decode()}

    def tell(others: set[str]) -> None:
        for need in others - {own_need(home, id)}:
            metadata = {"name": _farewell_name(need), "labels": MANAGED_LABELS}
            with contextlib.suppress(Refused):  # A full quota must not keep the job running.
                api.create("secrets", {"metadata": metadata, "data": data})

    for job in api.select("jobs", JOB_LABEL, [id]):
        debug(f"job {id}: deleting its Job {job['metadata']['name']}")
        delete_job(api, job, tell)
        dismiss_controller(api, job)


def delete_job(api: Api, job: Json, see_to_needs: Callable[[set[str]], None]) -> None:
    """Delete a Job once its needs are seen to, including any that a computer adds meanwhile."""
    path = f"jobs/{job['metadata']['name']}"
    seen_to: set[str] = set()
    current: Json | None = job
    while current:
        new = set(needs_on(current)) - seen_to
        see_to_needs(new)
        seen_to |= new
        current = api.delete_as_seen(path, current)


def unregister(api: Api, id: str, host: str) -> None:
    """Keep a removed job from being found again on the Job or the warm pod that outlasts it."""
    changes = {"metadata": {"annotations": {REGISTRATION: None}}}
    for kind in ("jobs", "pods"):
        for thing in api.select(kind, JOB_LABEL, [host]):
            text = thing["metadata"].get("annotations", {}).get(REGISTRATION)
            registration = Registration.from_text(text)
            if registration and registration.record.get("id") == id:
                api.patch(f"{kind}/{thing['metadata']['name']}", changes)


def read_farewell(api: Api, need: str) -> Farewell | None:
    """The word that another computer has left for this one, if any."""
    secret = api.read(f"secrets/{_farewell_name(need)}")
    if secret:
        with contextlib.suppress(*RECORD_ERRORS):
            ending = json.loads(base64.b64decode(secret["data"]["ending"]))
            return Farewell(Status.from_json(ending) if ending else None)
    return None


def delete_farewell(api: Api, need: str) -> None:
    api.delete(f"secrets/{_farewell_name(need)}")
