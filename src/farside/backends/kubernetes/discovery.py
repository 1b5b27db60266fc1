"""Finds a user's jobs in a namespace, whichever computer submitted them.

A job's registration is on its Job or warm pod, on its volume, and in its store once it has run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from farside.backends.api import FoundJob, Say
from farside.backends.kubernetes import diagnosis, needs, volumes
from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.needs import NEEDED_BY, REGISTRATION
from farside.backends.kubernetes.node.contract import JOB_LABEL, job_name
from farside.backends.kubernetes.offers import helper_pod_settings
from farside.backends.kubernetes.owner import owner_in, place_of
from farside.backends.kubernetes.settings import Settings, job_url, store_of
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.backends.sync.registration import (
    Registration,
    StoredRegistrations,
    tell_of_other_owners,
)
from farside.state.bucket import with_region
from farside.state.home import Home
from farside.state.job_index import RECORD_ERRORS, is_id

if TYPE_CHECKING:
    from farside.state.object_store import Store


class _Namespace(NamedTuple):
    """farside's objects, as of one listing."""

    jobs: list[Json]
    pods: list[Json]
    claims: list[Json]

    @classmethod
    def read(cls, api: Api) -> _Namespace:
        # The Jobs come last, so that none is missed whose pod or claim is listed.
        claims = api.list_if_allowed("persistentvolumeclaims", labelSelector=JOB_LABEL) or []
        pods = api.list_all("pods", labelSelector=JOB_LABEL)
        jobs = api.list_all("jobs", labelSelector=JOB_LABEL)
        return cls(jobs=jobs, pods=pods, claims=claims)

    def registrations(self) -> Iterator[Registration]:
        for thing in (*self.jobs, *self.pods, *self.claims):
            if thing["metadata"].get("deletionTimestamp"):
                continue
            for name, text in thing["metadata"].get("annotations", {}).items():
                may_be_one = name == REGISTRATION or name.startswith(NEEDED_BY)
                if may_be_one and (registration := Registration.from_text(text)):
                    yield registration


class Discovery:
    """One search of a namespace, and of the store of the target that is searched."""

    def __init__(
        self, home: Home, api: Api, settings: Settings, open_store: Callable[[str], Store], say: Say
    ) -> None:
        self._home = home
        self._api = api
        self._settings = settings
        self._open_store = open_store
        self._say = say
        self._owner = owner_in(api)
        self._namespace = _Namespace.read(api)
        self._jobs: dict[str, list[Json]] = {}  # The Jobs of each job.
        for job in self._namespace.jobs:
            self._jobs.setdefault(job["metadata"]["labels"][JOB_LABEL], []).append(job)
        self._claims = {claim["metadata"]["name"]: claim for claim in self._namespace.claims}

    def find(self, known: Collection[str]) -> Iterator[FoundJob]:
        own: dict[str, Registration] = {}
        other_owners = set()
        for registration in self._namespace.registrations():
            id = str(registration.record.get("id"))
            if registration.owner != self._owner:
                other_owners.add(registration.owner)
            elif is_id(id):
                own[id] = registration
        yield from (FoundJob(id) for id in own if id in known)
        for id in own.keys() - set(known):
            yield from self._join(id, own[id], is_in_store=False)

        has_any = bool(own)
        if url := self._store_url():
            stored = StoredRegistrations(self._open_store(url), place_of(self._api), self._owner)
            yield from self._only_in_store(stored, known, own.keys())
            has_any = has_any or bool(stored.jobs)
            if not has_any:
                other_owners |= stored.other_owners()
        if not has_any:
            tell_of_other_owners(self._owner, other_owners, self._say)

    def _only_in_store(
        self, stored: StoredRegistrations, known: Collection[str], found: Collection[str]
    ) -> Iterator[FoundJob]:
        ids = [id for id in stored.jobs if id not in found]
        yield from (FoundJob(id) for id in ids if id in known)
        for id in ids:
            if id not in known and (registration := stored.read(id)):
                yield from self._join(id, registration, is_in_store=True)

    def _store_url(self) -> str | None:
        connection = store_of(self._settings)
        return with_region(connection.full_url) if connection else None

    def _join(
        self, id: str, registration: Registration, *, is_in_store: bool
    ) -> Iterator[FoundJob]:
        """Yield a new job, once the cluster knows that this computer needs its Job and volume.

        Its store must be the target's own. One that it merely names would be sent our credentials.
        """
        its_store = registration.details.get("store")
        store = self._store_url() if its_store else None
        if its_store and its_store != (store or "").partition("?")[0]:
            self._say(f"Job {id} is passed over: it needs a target whose `store` is {its_store}.")
            return
        try:
            submitted = SubmitRecord.from_registration(registration)
        except RECORD_ERRORS as problem:
            self._say(f"Job {id} is passed over, since its record is damaged: {problem}.")
            return

        need = needs.need_of_discoverer(self._home, id)
        paths = [f"jobs/{job['metadata']['name']}" for job in self._jobs.get(id, ())]
        jobs = [needs.set_need(self._api, path, need, is_needed=True) for path in paths]
        volume = job_name(submitted.host)
        if self._has_files_in(volume, id) and volumes.share(self._api, volume, need):
            submitted = submitted._replace(volume=volume)
        is_guest = submitted.host != id
        if not (any(jobs) or submitted.volume or is_guest or is_in_store):
            return  # What it was found by has just been deleted, and nothing tells how it ended.

        api = self._api
        helper = helper_pod_settings(self._settings)
        url = job_url(api.context, api.namespace, kubeconfig=api.kubeconfig, store=store, **helper)
        hosts = self._jobs.get(submitted.host, ())
        yield FoundJob(
            id,
            record=registration.record,
            url=url,
            files=submitted.as_files(),
            needs_watcher=any(not diagnosis.final_condition(job) for job in hosts),
        )

    def _has_files_in(self, volume: str, job: str) -> bool:
        claim = self._claims.get(volume)
        return claim is not None and job in map(needs.job_of, needs.needs_on(claim))
