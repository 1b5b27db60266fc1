"""Hands a batch of jobs to a cluster: each to a warm pod, or else as a Job with its Secrets."""

from __future__ import annotations

import base64
import contextlib
import copy
import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from farside.backends.api import SetupResources
from farside.backends.host.agent_backend import GRACE
from farside.backends.kubernetes import manifest, volumes
from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.diagnosis import state_of
from farside.backends.kubernetes.informer import select
from farside.backends.kubernetes.jobs import unsuspend
from farside.backends.kubernetes.log_reader import rpc_in
from farside.backends.kubernetes.manifest import JOB, OURS, OWNER, QUEUE, owner
from farside.backends.kubernetes.node.contract import Order, job_name
from farside.backends.kubernetes.node.rpc_handler import PodRpcHandler
from farside.backends.kubernetes.node_selection import Fit
from farside.backends.kubernetes.settings import Settings, sends_login
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.backends.rpc.client import zipped_runtime_bundle
from farside.backends.rpc.upload import Upload
from farside.backends.sync.node.artifacts import (
    ArtifactUploader,
    StoredArtifact,
    artifacts_of,
    checked,
    gc_lock_in,
    own_files,
    zipped,
)
from farside.model.attachments import RESUMED_INPUT
from farside.model.errors import SpecError, TargetError, Unreachable
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.model.stored import to_fields
from farside.model.units import MIB, format_size
from farside.node.runner.launch import SubmitContext
from farside.node.staging.uv import usual_index
from farside.pack.indexes import user_indexes
from farside.state.build_once import key_of
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.state.object_store import Store

SMALL = 3 * MIB  # Of code and arguments, packed, how much travels in Secrets.
_SECRET = MIB - 2**14  # What one holds.
_KIND = "farside/kind"


class KubernetesOffer(NamedTuple):
    """An offer's detail."""

    settings: Settings
    fit: Fit
    pod: Json
    store: str | None
    autoscaling: bool | None
    volume: volumes.Availability = volumes.Availability(None)


def _secrets(name: str, **parcels: bytes) -> dict[str, dict[str, bytes]]:
    """Files by name, in as few Secrets as will hold them."""
    secrets: list[dict[str, bytes]] = [{}]
    for kind, data in parcels.items():
        number = 0
        while data:
            room = _SECRET - sum(map(len, secrets[-1].values()))
            secrets[-1][f"{kind}-{number}"], data, number = data[:room], data[room:], number + 1
            secrets += [{}] * bool(data)
    return {name + f"-{'abcdefgh'[n]}" * bool(n): files for n, files in enumerate(secrets)}


def shared_secrets(first_job: str, code: bytes) -> dict[str, dict[str, bytes]]:
    """The Secrets that the jobs of a batch share. A pod finds the runtime bundle as `kit-*`."""
    return _secrets(f"{job_name(first_job)}-code", kit=zipped_runtime_bundle(), code=code)


def shown(job: Record, terms: KubernetesOffer) -> Json:
    """The Job of a project that one Secret holds."""
    name = job_name(job.id)
    parcels = {"kit-0": f"{name}-code", "code-0": f"{name}-code", "order-0": name, "call-0": name}
    body = manifest.job_of(job, terms.pod, terms.settings, parcels)
    if terms.volume.size:
        volumes.attach(body, name, terms.settings)
    return body


class Submitter:
    def __init__(
        self,
        home: Home,
        api: Api,
        terms: KubernetesOffer,
        store: Callable[[], Store] | None,
        setup_resources: SetupResources,
    ) -> None:
        self._home, self._api, self._terms, self._store = home, api, terms, store
        self._settings = terms.settings
        self._progress, self._indexes = setup_resources.progress or str, setup_resources.indexes
        self._pod = copy.deepcopy(terms.pod)
        self._holding = contextlib.ExitStack()
        self._is_attached = False

    def start(self, jobs: Sequence[Record], submit_context: SubmitContext) -> None:
        first, terms = jobs[0], self._terms
        spec = first.spec
        self._is_attached = submit_context.watched
        if not (terms.store or terms.volume.size):
            self._check_without_volume(spec, terms.volume.why_not)
        login = {}
        if sends_login(self._settings):
            from farside.state.bucket import own_login

            login = own_login()
        points = manifest.mount_points(spec)
        order = Order(
            record={},
            secrets={name: submit_context.environment[name] for name in spec.secrets},
            indexes=[*usual_index(), *(self._indexes or user_indexes(submit_context.environment))],
            umask=submit_context.umask,
            terminals=submit_context.terminals,
            grace=self._settings.get("grace", GRACE),
            setup=self._settings.get("setup", ""),
            gpus=terms.fit.gpus,
            most_memory=terms.fit.most_memory,
            mounts={name: path for name, path in points.items() if name != path},
            environment=self._bake(first),
            store=terms.store,
            store_login=login,
            token=os.urandom(16).hex(),
            recipients=submit_context.recipients,
        )
        kind = key_of(self._home.name, self._pod, order.setup, terms.volume.size)
        placed = SubmitRecord(
            "", order.most_memory, order.grace, terms.autoscaling, self._settings.get("queue")
        )
        if "ttl" in self._settings:
            placed = placed._replace(usual_ttl=False, ttl=int(self._settings["ttl"]))
        if spec.keep_warm:
            self._pod["metadata"]["labels"][_KIND] = kind
        for job in jobs:
            self._home.mark_remote(job.id)
        alone = spec.node_count == 1
        if spec.keep_warm != 0 and alone and not (spec.retries or spec.after or first.parallel):
            pods = [
                pod
                for pod in select(self._api, "pods", _KIND, [kind])
                if state_of(pod, "job", "running")
            ]
            jobs = [job for job in jobs if not self._lodge(job, order, placed, pods)]
        if jobs:
            with self._holding:
                self._create(jobs, order, placed, submit_context.watched)

    def _check_without_volume(self, spec: JobSpec, why: str) -> None:
        """Such a pod waits for a client to fetch its work, which it must not do on GPUs."""
        if (spec.resources.gpus or spec.tpus) and not self._is_attached:
            raise SpecError(
                "A detached job with GPUs needs somewhere to leave its work when it ends, and "
                f"this one has no volume, since {why}. Set the target's `store`, such as "
                "s3://BUCKET/PREFIX or pvc://CLAIM; or stay attached, with `run`."
            )

    def _check_suspensions(self, queue: str) -> None:
        """Only a store, a volume or a client can tell a resumed Job's pod that it is the second."""
        if not self._is_attached:
            raise SpecError(
                f"Kueue may suspend and resume a job of the queue {queue}, and with no store or "
                "volume its attempt would then run twice. Set the target's `store`, such as "
                "s3://BUCKET/PREFIX or pvc://CLAIM; or stay attached, with `run`."
            )

    def _create_volume(self, job: Record, placed: SubmitRecord) -> str | None:
        """Returns its name, if the job is to have one and may."""
        if not (size := self._terms.volume.size):
            return None
        placed._replace(unfinished=True, volume=job_name(job.id)).write(self._home, job.id)
        try:
            volumes.create(self._api, job.id, size, self._home.identity())
        except Refused as refusal:
            self._check_without_volume(job.spec, f"it cannot be claimed ({str(refusal)[:-1]})")
            return None
        return job_name(job.id)

    def _with_volume(self, order: Order, volume: str | None) -> Order:
        if not volume:
            return order
        return order._replace(store=f"pvc://{volume}", volume_size=self._terms.volume.size)

    def _bake(self, job: Record) -> str | None:
        """With a registry, the environment goes in the image. Returns its folder there."""
        from farside.model.spec import names_dockerfile

        registry = self._settings.get("registry")
        if not registry or not (job.code.environment or names_dockerfile(job.spec.image or "")):
            return None
        from farside.images.build import push_environment_image
        from farside.model.progress import Reporter

        platform = f"linux/{self._terms.fit.selector.get('kubernetes.io/arch', 'amd64')}"
        reporter = Reporter(self._progress, self._progress)
        old = manifest.main_container(self._pod)["image"]
        image, folder = push_environment_image(
            self._home, job, registry, platform, self._settings.get("python"), reporter
        )
        for container in (
            *self._pod["spec"].get("initContainers", ()),
            *self._pod["spec"]["containers"],
        ):
            container["image"] = image if container["image"] == old else container["image"]
        return folder

    def _lodge(self, job: Record, order: Order, placed: SubmitRecord, pods: list[Json]) -> bool:
        """Give a job to the first of the warm pods that is free. Each is tried once."""
        while pods:
            rpc = rpc_in(self._api, pod := pods.pop())
            try:
                if not rpc.handler(PodRpcHandler).is_idle():
                    continue
                sent = Upload(self._home, rpc, self._progress, patient=False).send_files([job])
            except TargetError:  # It has just left, or is not ours to enter.
                continue
            volume = volumes.of_pod(pod)
            if self._terms.volume.size and not (
                volume and volumes.share(self._api, volume, job.id)
            ):
                continue
            host = pod["metadata"]["labels"][JOB]
            placed._replace(host=host, volume=volume).write(self._home, job.id)
            given = self._with_volume(order, volume)._replace(record=job.to_json(), sent=sent)
            try:
                if rpc.handler(PodRpcHandler).take(job.id, to_fields(given)):
                    return True
            except Unreachable:
                raise
            except TargetError:  # It may have taken the job before it went, so none other may.
                return True
            if volume:
                volumes.release(self._api, volume, job.id, may_be_warm=True)
        return False

    def _uploader(self, store: Store) -> ArtifactUploader:
        self._holding.enter_context(gc_lock_in(store).submitting())
        return ArtifactUploader(store, self._progress)

    def _create(
        self, jobs: Sequence[Record], order: Order, placed: SubmitRecord, watched: bool
    ) -> None:
        artifacts = artifacts_of(self._home, jobs, self._progress)
        code = zipped(checked(self._home, artifacts.shared), SMALL)
        calls = {
            job.id: zipped(own_files(self._home, job), SMALL - len(code or b"")) for job in jobs
        }
        uploader = (
            self._store and not (code and all(calls.values())) and self._uploader(self._store())
        )
        delivered = not (uploader or (code and all(calls.values())))
        alone = jobs[0].spec.node_count == 1
        # The files of a job that is resumed are safe here, so it is worth a try by the watcher.
        has_client = watched or RESUMED_INPUT in jobs[0].spec.inputs
        if delivered and not (has_client and alone):
            raise SpecError(
                f"The job's code, inputs and arguments take more than the {format_size(SMALL)} "
                "that Secrets can carry. Set the target's `store`"
                + (", or use `run`, which sends them once the pod has started." if alone else ".")
            )
        stored_artifacts: list[StoredArtifact] = (
            uploader.ship(artifacts.shared) if uploader and not code else []
        )
        shared = shared_secrets(jobs[0].id, code or b"")
        made = []
        for job in jobs:
            own = uploader.ship_own(self._home, job) if uploader and not calls[job.id] else []
            volume = self._create_volume(job, placed._replace(host=job.id))
            given = self._with_volume(order, volume)._replace(
                record=job.to_json(),
                sent=artifacts.sent,
                stored_artifacts=[*stored_artifacts, *own],
                delivered=delivered,
            )
            secrets = _secrets(
                job_name(job.id),
                order=json.dumps(to_fields(given)).encode(),
                call=calls[job.id] or b"",
            )
            parcels = {
                file: name for name, files in {**shared, **secrets}.items() for file in files
            }
            placed = placed._replace(host=job.id, delivered=delivered, secrets=[*secrets, *shared])
            placed = placed._replace(volume=volume)
            placed._replace(unfinished=True).write(self._home, job.id)
            if uploader:
                uploader.kept_for(job.id, given.stored_artifacts)
            body = manifest.job_of(job, self._pod, self._settings, parcels)
            if volume:
                volumes.attach(body, volume, self._settings)
            body["metadata"]["labels"][OWNER] = self._home.identity()
            created = self._api.create("jobs", body)
            # A namespace may have a default queue, which the server has now named.
            queue = created["metadata"]["labels"].get(QUEUE)
            if queue and not (self._terms.store or volume):
                self._check_suspensions(queue)
            made.append((job, placed._replace(queue=queue), owner(created)))
            self._put(secrets, [made[-1][2]])
            if not alone:
                service = manifest.service_of(job.id)
                service["metadata"]["ownerReferences"] = [made[-1][2]]
                self._api.create("services", service)
        self._put(shared, [reference for _, _, reference in made])
        for job, placed, _ in made:
            if not (held := bool(job.spec.after or job.parallel)):
                unsuspend(self._api, job_name(job.id), placed.queue)
            placed._replace(held=held).write(self._home, job.id)

    def _put(self, secrets: dict[str, dict[str, bytes]], owners: list[Json]) -> None:
        for name, files in secrets.items():
            data = {file: base64.b64encode(content).decode() for file, content in files.items()}
            about = {"name": name, "labels": OURS, "ownerReferences": owners}
            self._api.create("secrets", {"metadata": about, "immutable": True, "data": data})
