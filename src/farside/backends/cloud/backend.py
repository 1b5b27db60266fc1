"""EC2 and GCE behind the seam: a queue in a bucket, and machines that are rented to serve it."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import BinaryIO, NamedTuple, NoReturn

from farside.backends.api import (
    Backend,
    Capabilities,
    Garbage,
    HealthReport,
    Machine,
    Offer,
    Request,
    SetupResources,
    ignore,
)
from farside.backends.cloud.launch_request import first_that_can_be
from farside.backends.cloud.node.bucket_queue import WorkItem
from farside.backends.cloud.notes import detached_notes_on, notes_on
from farside.backends.cloud.reconciler import DRAFT, WORK_ITEM, CloudReconciler
from farside.backends.cloud.settings import CloudSettings
from farside.backends.cloud.user_data import has_login, public
from farside.backends.host.agent_backend import GRACE, check_gpu_options
from farside.backends.host.local import refuse_containers_options
from farside.backends.rpc.client import zipped_runtime_bundle
from farside.backends.sync.node.artifacts import ArtifactUploader, artifacts_of, checked, gc_lock_in
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import StoreSource
from farside.model.backoff import pause_after
from farside.model.errors import Error, SpecError, TargetError, Unreachable, Unsatisfiable
from farside.model.presence import Absent, Presence
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec
from farside.node.runner.launch import SubmitContext, outer_environment
from farside.node.staging.uv import usual_index
from farside.node.workdir.manifest import Manifest
from farside.node.workdir.stream import FilePart, FileRequest
from farside.pack.indexes import user_indexes
from farside.pack.runtime_bundle import runtime_bundle_key
from farside.state.bucket import bucket_at, with_region
from farside.state.build_once import key_of
from farside.state.files import append, discard, read_bytes, write_whole
from farside.state.home import Home
from farside.state.job_folder import CANCEL

_REFUSED = {
    "tpus": "farside rents none; use on='k8s'",
    "connections": "a rented machine reaches buckets by its role; drop it, or use `secrets`",
    "ports": "farside opens no port on a rented machine, and cannot forward one; drop it",
}
_LONGEST_PAUSE = 15.0  # Seconds between looks at a job that has long been going.


class _Watch:
    """A bucket announces nothing."""

    def changes(self, timeout: float) -> Collection[str] | None:
        time.sleep(timeout)
        return ()

    def close(self) -> None:
        pass


class _Look(NamedTuple):
    """What was last seen of a job."""

    presence: Presence
    since: float  # When it was first seen so.
    next: float  # When another look is due.


class CloudBackend(Backend[CloudSettings]):
    capabilities = Capabilities(needs_watcher=True, rents=True)

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        self._home, self.terms = home, CloudSettings(home, url, settings)
        self._looks: dict[str, _Look] = {}

    @property
    def queue(self) -> str:
        return str(self.terms.settings.get("store"))

    def _work_item(
        self, job: Record, terms: CloudSettings, environment: Mapping[str, str]
    ) -> WorkItem:
        indexes = [*usual_index(), *user_indexes(environment)]
        hidden = job.spec.secrets or job.spec.notify or any(has_login(url) for _, url in indexes)
        grace = terms.settings.get("grace", GRACE)
        return WorkItem(
            job.to_json(), (), {}, public(indexes), job.id if hidden else None, 0o022, {}, grace
        )

    def offers(self, spec: JobSpec) -> list[Offer[CloudSettings]]:
        check_gpu_options(spec)
        for name in (name for name in _REFUSED if getattr(spec, name)):
            raise Unsatisfiable(f"`{name}` cannot be honoured: {_REFUSED[name]}.")
        if spec.node_count > 1:
            raise Unsatisfiable(
                "`nodes` cannot be honoured: a job has one rented machine; ask for a larger one."
            )
        if not spec.image:
            refuse_containers_options(spec, "shm")
        terms = self.terms.with_settings(spec.settings_for(self.terms.cloud))
        fit = terms.fits(spec)[0]
        if not (spec.timeout or spec.budget):
            raise SpecError(
                "A job on a rented machine needs `timeout` or `budget`, from which the machine "
                "gets its deadline; add one, such as --timeout 2h or --budget 5."
            )
        try:
            store = with_region(terms.store_url)
        except Unreachable:
            raise
        except TargetError as problem:
            raise TargetError(f"{problem} `farside provision` creates a bucket.") from None
        # Unless it is named, a queue is for one kind of machine, with this very farside.
        machine = fit.name, spec.spot, spec.disk, bool(spec.image)
        kind = key_of(self._home.name, terms.url, *machine, runtime_bundle_key())
        terms = terms.with_settings({"store": store, "queue": terms.settings.get("queue", kind)})
        notes = *terms.catalog.notes, *notes_on(spec, store)
        to = Destination(copied=True, bare=not spec.image, other_python=True, far=True)
        place = f"{fit}, by the prices of {terms.catalog.as_of}"
        offer = Offer(
            place,
            terms,
            price=fit.price,
            notes=notes,
            detached_notes=tuple(detached_notes_on(spec)),
            destination=to,
            url=terms.url,
            all_at_once=True,
        )
        return [offer]

    def plan(self, jobs: Sequence[Record], offer: Offer[CloudSettings]) -> Request[CloudSettings]:
        """The request for the cheapest machine, in the first zone to be tried."""
        terms = offer.detail
        work_item = self._work_item(jobs[0], terms, outer_environment())
        launch = first_that_can_be(terms, work_item, len(jobs), lambda launch: launch, str)
        body = terms.provider.request(launch.order)
        brief = json.dumps(body, indent=2).replace(
            json.dumps(launch.order.script), '"(see --json)"'
        )
        notes = *offer.notes, f"The machine would be rented {launch.bound}."
        return Request(jobs, replace(offer, notes=notes), body, brief)

    def start(
        self,
        request: Request[CloudSettings],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        terms = request.offer.detail
        with gc_lock_in(terms.bucket).submitting():
            self._ship(request, submit_context, setup_resources)
        CloudReconciler(terms, self._look_at, setup_resources.say or ignore).submit(
            [job.id for job in request.jobs]
        )

    def _ship(
        self,
        request: Request[CloudSettings],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        terms, jobs, progress = request.offer.detail, request.jobs, setup_resources.progress or str
        bucket, artifacts = terms.bucket, artifacts_of(self._home, jobs, progress)
        if not bucket.read(runtime_bundle := f"kits/{runtime_bundle_key()}.zip", 0, 1):
            bucket.put(runtime_bundle, zipped_runtime_bundle())
        uploader, environment = ArtifactUploader(bucket, progress), submit_context.environment
        stored_artifacts = uploader.ship(checked(self._home, artifacts.shared))
        plain = self._work_item(jobs[0], terms, environment)
        secrets = {name: environment[name] for name in jobs[0].spec.secrets}
        for job in jobs:
            work_item = plain._replace(
                record=job.to_json(),
                stored_artifacts=[*stored_artifacts, *uploader.ship_own(self._home, job)],
                sent=artifacts.sent,
                secret=plain.secret and job.id,
                umask=submit_context.umask,
                terminals=submit_context.terminals,
            )
            uploader.kept_for(job.id, work_item.stored_artifacts, runtime_bundle)
            self._home.mark_remote(job.id)
            write_whole(self._home.job(job.id) / DRAFT, [work_item.to_bytes()])
            if work_item.secret:
                indexes = [*usual_index(), *user_indexes(environment)]
                hidden = [secrets, indexes, *filter(None, [submit_context.recipients])]
                terms.provider.put_secret(work_item.secret, json.dumps(hidden))

    def _backend_of(self, job: str) -> CloudBackend:
        """That of a job which another is to follow, and which may be in another queue."""
        return CloudBackend(self._home, self._home.job(job).record().url, {})

    def _look_at(self, job: str) -> None:
        self._backend_of(job).reconcile([job])

    def _replica(self, job: str) -> Replica:
        return Replica(self._home, job, StoreSource(lambda: self.terms.bucket, job))

    def _live(self, jobs: Sequence[str]) -> list[str]:
        """Those that were sent, and are not known to have ended."""
        sent = [job for job in jobs if os.path.exists(self._home.job(job) / WORK_ITEM)]
        return [job for job in sent if not self._replica(job).is_fetched]

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        def catch_up(job: str) -> None:
            self._backend_of(job).observe([job])

        live = self._live(jobs)
        presences = CloudReconciler(self.terms, catch_up).observe(live) if live else {}
        return [presences.get(job, Absent()) for job in jobs]

    def reconcile(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        """Each look is paid for, so one that is only awaited is looked at less and less often."""
        now = time.monotonic()
        live = self._live(jobs)
        # A copy, since other threads look at jobs and cancel them meanwhile.
        looks = {job: look for job in live if (look := self._looks.get(job))}
        due = [job for job in live if not waiting or job not in looks or looks[job].next < now]
        for job, presence in self._round().reconcile(due).items() if due else ():
            is_same = job in looks and type(looks[job].presence) is type(presence)
            since = looks[job].since if is_same else now
            pause = pause_after(now - since, shortest=0, longest=_LONGEST_PAUSE, share=1 / 30)
            looks[job] = self._looks[job] = _Look(presence, since, now + pause)
        return [looks[job].presence if job in looks else Absent() for job in jobs]

    def _round(self) -> CloudReconciler:
        """With new terms, since prices change while a job waits."""
        return CloudReconciler(self.terms.with_settings({}), self._look_at)

    def watch(self) -> _Watch:
        return _Watch()

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        return self._replica(job).open(name, offset)

    def files(self, job: str) -> Manifest:
        return self._replica(job).files()

    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        return self._replica(job).fetch(requests)

    def exec_command(self, job: str, command: object, *, terminal: bool = False) -> NoReturn:
        raise TargetError("farside opens no port on a rented machine, so it cannot be entered.")

    def tunnel(self, job: str, port: int) -> NoReturn:
        self.exec_command(job, ())

    def stop(self, jobs: Sequence[str]) -> None:
        for job in jobs:
            if not self._replica(job).is_fetched:
                append(self._home.job(job) / CANCEL, b"")
            self._looks.pop(job, None)
        self.reconcile(jobs)

    def withdraw(self, job: str) -> bool:
        was_sent = os.path.exists(self._home.job(job) / WORK_ITEM)
        if not (was_sent and self._round().withdraw(job)):
            return False
        self.reconcile([job])  # Which ends any machine that was rented for it alone.
        return True

    def release(self, job: str) -> None:
        draft = read_bytes(self._home.job(job) / DRAFT)  # Of a submit that was cut off.
        if draft and (secret := WorkItem.from_bytes(draft).secret):
            self.terms.provider.delete_secret(secret)
        self.terms.bucket.remove(f"jobs/{job}")
        discard(self._home.away(job))

    def size_of(self, job: str) -> int:
        return sum(self.terms.bucket.sizes(f"jobs/{job}").values())

    def garbage(self, without: Collection[str], say: object) -> list[Garbage]:
        from farside.backends.host.garbage import in_store

        url = with_region(self.terms.store_url)
        return in_store(bucket_at(url), url.partition("?")[0], runtime_bundle_key(), without)

    def billed_resources(self, say: Callable[[str], object]) -> Iterator[Garbage]:
        from farside.backends.cloud.garbage import labelled

        return labelled(self.terms, say)

    def owned(self) -> list[str]:
        return self._home.jobs_away()

    def machines(self) -> list[Machine]:
        rented = [each for each in self.terms.provider.machines() if each.state != "ended"]
        found = [Machine(m.name, problem=f"{m.type} in {m.zone}, {m.state}") for m in rented]
        return found or [Machine(self.terms.provider.url, problem="No machine is rented.")]

    def check(self) -> HealthReport:
        terms, problems = self.terms, []
        facts = {"cloud": terms.provider.url, "store": terms.store_url}
        try:
            facts["prices"] = f"of {terms.catalog.as_of}"
            if steps := terms.provider.provisions(terms.store_url.partition("?")[0]):
                problems += [
                    f"`farside provision` has yet to: {'; '.join(step.title for step in steps)}."
                ]
        except Error as problem:
            problems.append(str(problem))
        return HealthReport(facts, problems)
