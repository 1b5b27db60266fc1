"""Finds the Jobs and volumes that a state folder made and has since forgotten."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial

from farside.backends.api import Garbage
from farside.backends.kubernetes import volumes
from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.informer import select
from farside.backends.kubernetes.manifest import JOB, OWNER
from farside.backends.kubernetes.submit_record import hosts_in_use
from farside.state.home import Home
from farside.state.job_folder import RECORD
from farside.state.job_index import is_id


def forgotten(home: Home, api: Api) -> Iterator[Garbage]:
    def is_stray(id: str) -> bool:
        """A warm pod may have outlived its own job, and be running another."""
        known = os.path.lexists(home.job(id) / RECORD)
        return not known and id not in hosts_in_use(home)

    def delete(id: str, name: str) -> bool:
        if stray := is_stray(id):
            api.delete(f"jobs/{name}")
        return stray

    for job in select(api, "jobs", OWNER, [home.identity()]):
        name, id = job["metadata"]["name"], job["metadata"]["labels"].get(JOB, "")
        if is_id(id) and is_stray(id):
            about = "its job has been removed here"
            yield Garbage("Job", name, api.name, about, 0, partial(delete, id, name))

    def is_unneeded(claim: Json) -> bool:
        needed = any(os.path.lexists(home.job(id) / RECORD) for id in volumes.needed_by(claim))
        return not needed and not claim["metadata"].get("ownerReferences")

    def delete_claim(name: str) -> bool:
        path = f"{volumes.CLAIMS}/{name}"
        claim = api.patch(path, {})
        if claim and not is_unneeded(claim):
            return False
        api.delete(path)
        return True

    for claim in filter(is_unneeded, volumes.of_home(api, home.identity())):
        if not claim["metadata"].get("deletionTimestamp"):
            name, about = claim["metadata"]["name"], "its job has been removed here"
            yield Garbage("volume", name, api.name, about, 0, partial(delete_claim, name))
