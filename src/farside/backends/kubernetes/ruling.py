"""Keeps a job's final ending beside its registration, if a computer has decided that ending.

A pod stores its own ending. But a computer ends a job whose pod has died or has never run. Another
computer that finds the job later has only this *ruling* from which to learn the same ending.
"""

from __future__ import annotations

import contextlib
import json

from farside.backends.kubernetes import needs, volumes
from farside.backends.kubernetes.api import Refused
from farside.backends.kubernetes.job_objects import JobObjects
from farside.model.errors import TargetError
from farside.model.status import Status
from farside.state.job_index import RECORD_ERRORS

_ANNOTATION = "farside/ruling-"  # With a job's id, an annotation of its volume.
_FILE = "ruling.json"  # In a job's folder in a store.


def announce(objects: JobObjects, ending: Status, *, delete_jobs: bool) -> None:
    """Leave a ruling, and delete the job's Jobs if they would go on. Safe to repeat."""
    text = json.dumps(ending.to_json())
    volume = objects.submitted.volume
    if volume:
        changes = {"metadata": {"annotations": {_ANNOTATION + objects.id: text}}}
        with contextlib.suppress(Refused):  # That must not keep the job running.
            objects.api.patch(volumes.path_of(volume), changes)
    if delete_jobs:
        needs.delete_jobs(objects.api, objects.home, objects.id, needs.Farewell(ending))

    # This comes last, since a store may be slow to open. Only a job that has run is found there.
    store = objects.replica.stored
    has_run = ending.attempt > 1 or objects.ran_in(1)
    if store and has_run and not volume:
        with contextlib.suppress(TargetError):
            store.put_note(_FILE, text.encode())


def read_on_volume(objects: JobObjects) -> Status | None:
    volume = objects.submitted.volume
    if not volume:
        return None
    with contextlib.suppress(Refused):
        if claim := objects.api.read(volumes.path_of(volume)):
            return _parsed(claim["metadata"].get("annotations", {}).get(_ANNOTATION + objects.id))
    return None


def read_in_store(objects: JobObjects) -> Status | None:
    """Raises `TargetError` if the store cannot be asked."""
    store = objects.replica.stored
    if not store or objects.submitted.volume:
        return None
    return _parsed(store.read_note(_FILE))


def _parsed(text: str | bytes | None) -> Status | None:
    with contextlib.suppress(*RECORD_ERRORS):
        return Status.from_json(json.loads(text)) if text else None
    return None
