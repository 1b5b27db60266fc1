"""Hands a batch of jobs to a cluster: each to a warm pod, or else as a Job with its Secrets."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from farside.backends.api import SetupResources, ignore
from farside.backends.kubernetes import disruption, held_inputs, manifest, pod_secrets, volumes
from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.jobs import unsuspend
from farside.backends.kubernetes.manifest import HOME_LABEL
from farside.backends.kubernetes.needs import NEEDED_BY, REGISTRATION
from farside.backends.kubernetes.node.contract import (
    JOB_LABEL,
    QUEUE_LABEL,
    PodInstructions,
    job_name,
)
from farside.backends.kubernetes.node.rpc_handler import PodRpcHandler
from farside.backends.kubernetes.offers import KubernetesOffer
from farside.backends.kubernetes.owner import owner_in, place_of
from farside.backends.kubernetes.pod_attachments import mount_points
from farside.backends.kubernetes.pod_rpc import rpc_in
from farside.backends.kubernetes.pod_secrets import MOST_IN_SECRETS, Secrets
from farside.backends.kubernetes.pod_status import is_running
from farside.backends.kubernetes.settings import sends_login
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.backends.rpc.upload import Upload
from farside.backends.sync.node.artifacts import (
    ArtifactUploader,
    Files,
    StoredArtifact,
    artifacts_of,
    gc_lock_in,
    own_files,
    segments_among,
    verified,
    zipped,
)
from farside.backends.sync.registration import key_in_store
from farside.model.attachments import RESUMED_INPUT
from farside.model.debug_log import debug
from farside.model.errors import SpecError, TargetError, Unreachable
from farside.model.option_parsers import names_dockerfile
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.model.stored import to_fields
from farside.model.units import format_size
from farside.node.runner.launch import SubmitContext
from farside.node.staging.uv import usual_index
from farside.pack.indexes import user_indexes
from farside.state.build_once import key_of
from farside.state.files import within
from farside.state.home import Home
from farside.state.segments import name_in_home

if TYPE_CHECKING:
    from farside.state.object_store import Store

_WARM_KEY_LABEL = "farside/kind"  # Equal for pods that could run each other's jobs.


class _Payload(NamedTuple):
    """How the files of a batch reach its pods: in Secrets, through the store, or from a client."""

    shared_secrets: Secrets
    calls: dict[str, bytes | None]  # Each job's own files, zipped; None if too large for Secrets.
    input_manifests: dict[str, str]  # For each input that is a path of the submitter's.
    uploader: ArtifactUploader | None  # Set if anything goes through the store.
    shared_in_store: list[StoredArtifact]
    is_delivered: bool  # Whether a client brings them once a pod runs.


class _SuspendedJob(NamedTuple):
    """A job whose Job has been created, and has yet to be let go."""

    record: Record
    submitted: SubmitRecord
    owner: Json  # The reference to its Job.


def planned_job(job: Record, offer: KubernetesOffer) -> Json:
    """The Job that `farside plan` shows: that of a project which one Secret holds."""
    files = pod_secrets.files_of_a_small_job(job.id)
    body = manifest.job_of(job, offer.template, offer.settings, files)
    if offer.volume.size:
        volumes.attach(body, job_name(job.id), offer.settings)
    return body


def _may_use_warm_pod(job: Record) -> bool:
    spec = job.spec
    if spec.keep_warm == 0 or spec.node_count > 1:
        return False
    return not (spec.retries or spec.after or job.parallel)  # These need a Job of their own.


class KubernetesSubmitter:
    """Submits one batch of jobs, which have the same options."""

    def __init__(
        self,
        home: Home,
        api: Api,
        offer: KubernetesOffer,
        open_store: Callable[[], Store] | None,
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        self._home = home
        self._api = api
        self._offer = offer
        self._settings = offer.settings
        self._open_store = open_store
        self._context = submit_context
        self._is_attached = submit_context.watched
        self._progress = setup_resources.progress or ignore
        self._indexes = setup_resources.indexes
        self._template = copy.deepcopy(offer.template)
        self._owner = owner_in(api)

    def submit(self, jobs: Sequence[Record]) -> None:
        first = jobs[0]
        if not (self._offer.store or self._offer.volume.size):
            self._check_without_volume(first.spec, self._offer.volume.why_not)
        instructions = self._common_instructions(first)
        warm_key = key_of(
            self._home.name, self._template, instructions.setup, self._offer.volume.size
        )
        if first.spec.keep_warm:
            self._template["metadata"]["labels"][_WARM_KEY_LABEL] = warm_key

        for job in jobs:
            self._home.mark_remote(job.id)
        if _may_use_warm_pod(first):
            jobs = self._give_to_warm_pods(jobs, instructions, warm_key)
        if jobs:
            self._create_jobs(jobs, instructions)

    # What is refused.

    def _check_without_volume(self, spec: JobSpec, why: str) -> None:
        """A pod with no store or volume waits for a client, which it must not do on GPUs."""
        has_accelerators = spec.resources.gpus or spec.tpus
        if has_accelerators and not self._is_attached:
            raise SpecError(
                "A detached job with GPUs needs somewhere to leave its work when it ends, and "
                f"this one has no volume, since {why}. Set the target's `store`, such as "
                "s3://BUCKET/PREFIX or pvc://CLAIM; or stay attached, with `run`."
            )

    def _check_queue_without_volume(self, queue: str) -> None:
        """Only a store, a volume or a client can tell a resumed Job's pod that it is the second."""
        if not self._is_attached:
            raise SpecError(
                f"Kueue may suspend and resume a job of the queue {queue}, and with no store or "
                "volume its attempt would then run twice. Set the target's `store`, such as "
                "s3://BUCKET/PREFIX or pvc://CLAIM; or stay attached, with `run`."
            )

    def _check_delivery(self, spec: JobSpec) -> None:
        """Refuse a job whose files a client would have to bring, if none can."""
        too_large = (
            f"The job's code, inputs and arguments take more than the "
            f"{format_size(MOST_IN_SECRETS)} that Secrets can carry. Set the target's `store`"
        )
        if spec.node_count > 1:
            raise SpecError(f"{too_large}.")
        # Files that were fetched from another job are safe here, so the watcher may try.
        is_from_a_job = any(within(source, self._home.inputs) for source in spec.inputs.values())
        if not (self._is_attached or is_from_a_job or RESUMED_INPUT in spec.inputs):
            raise SpecError(
                f"{too_large}, or use `run`, which sends them once the pod has started."
            )

    # What the pod and later clients are told.

    def _common_instructions(self, first: Record) -> PodInstructions:
        """The instructions, less what is one job's own. This builds any image that is needed."""
        store_login = {}
        if sends_login(self._settings):
            from farside.state.bucket import own_login

            store_login = own_login()
        environment = self._context.environment
        mounts = mount_points(first.spec)
        return PodInstructions(
            record={},
            secrets={name: environment[name] for name in first.spec.secrets},
            indexes=[*usual_index(), *(self._indexes or user_indexes(environment))],
            umask=self._context.umask,
            terminals=self._context.terminals,
            grace=self._offer.grace,
            setup=self._settings.get("setup", ""),
            gpus=self._offer.requirements.gpus,
            most_memory=self._offer.requirements.most_memory,
            mounts={name: path for name, path in mounts.items() if name != path},
            environment=self._build_image(first),
            store=self._offer.store,
            store_login=store_login,
            token=os.urandom(16).hex(),
            recipients=self._context.recipients,
            owner=self._owner,
        )

    def _build_image(self, job: Record) -> str | None:
        """With a registry, put the environment in the pod's image. Returns its folder there."""
        registry = self._settings.get("registry")
        needs_building = job.code.environment or names_dockerfile(job.spec.image or "")
        if not (registry and needs_building):
            return None
        from farside.images.build import push_environment_image
        from farside.model.progress import Reporter

        architecture = self._offer.requirements.selector.get("kubernetes.io/arch", "amd64")
        reporter = Reporter(note=self._progress, progress=self._progress)
        python = self._settings.get("python")
        base_image = manifest.main_container(self._template)["image"]
        image, folder = push_environment_image(
            self._home, job, registry, f"linux/{architecture}", python, reporter
        )
        for container in manifest.all_containers(self._template):
            if container["image"] == base_image:
                container["image"] = image
        return folder

    def _with_volume(self, instructions: PodInstructions, volume: str | None) -> PodInstructions:
        if not volume:
            return instructions
        return instructions._replace(store=f"pvc://{volume}", volume_size=self._offer.volume.size)

    def _registration(self, job: Record, *, host: str) -> str:
        submitted = self._submit_record(host=host, volume=None)
        return submitted.registration(job, self._owner, self._offer.store).to_text()

    def _with_registration(
        self, instructions: PodInstructions, job: str, registration: str
    ) -> PodInstructions:
        """Have the pod put a job's registration in the store, which a claim's client could not."""
        if not self._offer.store:
            return instructions
        key = key_in_store(job, place_of(self._api), self._owner)
        return instructions._replace(registration=(key, registration))

    def _submit_record(self, *, host: str, volume: str | None) -> SubmitRecord:
        ttl = self._settings.get("ttl")
        return SubmitRecord(
            host=host,
            most_memory=self._offer.requirements.most_memory,
            grace=self._offer.grace,
            autoscaling=self._offer.autoscaling,
            queue=self._settings.get("queue"),
            usual_ttl=ttl is None,
            volume=volume,
            ttl=None if ttl is None else int(ttl),
            helper=self._offer.helper,
        )

    # Warm pods.

    def _give_to_warm_pods(
        self, jobs: Sequence[Record], instructions: PodInstructions, warm_key: str
    ) -> list[Record]:
        """Give a job to each warm pod that is idle, and return the jobs that are left."""
        pods = self._api.select("pods", _WARM_KEY_LABEL, [warm_key])
        untried = [pod for pod in pods if is_running(pod)]
        left = list(jobs)
        while left and untried:
            if self._give_to_pod(left[0], instructions, untried.pop()):
                del left[0]
        return left

    def _give_to_pod(self, job: Record, instructions: PodInstructions, pod: Json) -> bool:
        """Offer a job to a warm pod. False if it is certain that the pod will not run it."""
        rpc = rpc_in(self._api, pod)
        handler = rpc.handler(PodRpcHandler)
        try:
            if not handler.is_idle():
                return False
            manifests = Upload(self._home, rpc, self._progress, patient=False).send_files([job])
        except TargetError:  # It has just left, or is not ours to enter.
            return False

        host = pod["metadata"]["labels"][JOB_LABEL]
        registration = self._registration(job, host=host)
        volume = volumes.attached_to(pod)
        if self._offer.volume.size:
            has_volume = volume and volumes.share(self._api, volume, job.id, registration)
            if not has_volume:
                return False
        self._submit_record(host=host, volume=volume).write(self._home, job.id)
        instructions = self._with_volume(instructions, volume)
        instructions = self._with_registration(instructions, job.id, registration)
        instructions = instructions._replace(record=job.to_json(), sent=manifests)
        debug(f"job {job.id}: it is offered to the warm pod {pod['metadata']['name']}")
        try:
            if handler.take(job.id, to_fields(instructions)):
                disruption.protect_for_guest(self._api, pod, self._template, job.id, registration)
                return True
        except Unreachable:
            raise
        except TargetError:  # It may have taken the job before it went, so none other may.
            return True
        if volume:
            volumes.release(self._api, volume, job.id, may_be_warm=True)
        return False

    # New Jobs.

    def _create_jobs(self, jobs: Sequence[Record], instructions: PodInstructions) -> None:
        """Create each Job suspended, then the Secrets that it owns, and only then let it go."""
        with contextlib.ExitStack() as locks:
            payload = self._prepare_payload(jobs, locks)
            suspended = [self._create_suspended(job, instructions, payload) for job in jobs]
            owners = [job.owner for job in suspended]
            pod_secrets.create(self._api, payload.shared_secrets, owners)
            for job in suspended:
                self._finish(job.record, job.submitted)

    def _prepare_payload(self, jobs: Sequence[Record], locks: contextlib.ExitStack) -> _Payload:
        """Zip what fits in Secrets, and upload shared files that do not.

        Until `locks` is closed, `gc` leaves the store alone.
        """
        artifacts = artifacts_of(self._home, jobs, self._progress)
        code, segments_in_code = self._zip_shared(jobs, verified(self._home, artifacts.shared))
        room_for_call = MOST_IN_SECRETS - len(code or b"")
        calls = {job.id: self._zip_call(job, segments_in_code, room_for_call) for job in jobs}
        fits_in_secrets = bool(code) and all(calls.values())

        uploader = None
        shared_in_store = []
        if self._open_store and not fits_in_secrets:
            store = self._open_store()
            locks.enter_context(gc_lock_in(store).submitting())
            uploader = ArtifactUploader(store, self._progress)
            if not code:
                shared_in_store = uploader.upload(artifacts.shared)
        is_delivered = not fits_in_secrets and not uploader
        if is_delivered:
            self._check_delivery(jobs[0].spec)
        return _Payload(
            shared_secrets=pod_secrets.shared_secrets(jobs[0].id, code or b""),
            calls=calls,
            input_manifests=artifacts.sent,
            uploader=uploader,
            shared_in_store=shared_in_store,
            is_delivered=is_delivered,
        )

    @property
    def _has_bucket(self) -> bool:
        """Whether segments go through the store at any size. A claim would need a helper pod."""
        store = self._offer.store
        return bool(store and not store.startswith("pvc:"))

    def _zip_shared(self, jobs: Sequence[Record], code: Files) -> tuple[bytes | None, set[str]]:
        """A zip of the code, and the segments in it: those that all the jobs have, if they fit."""
        common = set.intersection(*(set(self._home.job(job.id).segments()) for job in jobs))
        if common and not self._has_bucket:
            folder = self._home.job(jobs[0].id)
            segments = {name_in_home(name): folder / name for name in common}
            if with_segments := zipped({**code, **segments}, MOST_IN_SECRETS):
                return with_segments, common
        return zipped(code, MOST_IN_SECRETS), set()

    def _zip_call(self, job: Record, segments_in_code: set[str], room: int) -> bytes | None:
        """Zip a job's own files. None if they are not to go in its Secrets."""
        files = {
            name: path
            for name, path in own_files(self._home, job).items()
            if os.path.basename(name) not in segments_in_code
        }
        if self._has_bucket and segments_among(files):
            return None
        return zipped(files, room)

    def _create_suspended(
        self, job: Record, instructions: PodInstructions, payload: _Payload
    ) -> _SuspendedJob:
        """Create all the objects that are one job's alone. Each is recorded here first."""
        call = payload.calls[job.id]
        in_store = list(payload.shared_in_store)
        if payload.uploader and not call:
            in_store += payload.uploader.upload_own(self._home, job)
        registration = self._registration(job, host=job.id)
        volume = self._create_volume(job)
        instructions = self._with_registration(instructions, job.id, registration)
        instructions = self._with_volume(instructions, volume)._replace(
            record=job.to_json(),
            sent=payload.input_manifests,
            stored_artifacts=in_store,
            delivered=payload.is_delivered,
        )
        own_secrets = pod_secrets.own_secrets(job.id, instructions, call or b"")
        submitted = self._submit_record(host=job.id, volume=volume)._replace(
            delivered=payload.is_delivered,
            secrets=[*own_secrets, *payload.shared_secrets, *held_inputs.files_to_come(job)],
        )
        submitted._replace(unfinished=True).write(self._home, job.id)
        if payload.uploader:
            payload.uploader.record_needs(job.id, in_store)

        secrets = {**payload.shared_secrets, **own_secrets}
        created = self._create_job(job, secrets, volume, registration)
        if volume:
            volumes.register(self._api, volume, job.id, registration)
        # A namespace may have a default queue, which the server has now named.
        queue = created["metadata"]["labels"].get(QUEUE_LABEL)
        if queue and not (self._offer.store or volume):
            self._check_queue_without_volume(queue)
        owner = manifest.owner_reference(created)
        pod_secrets.create(self._api, own_secrets, [owner])
        if job.spec.node_count > 1:
            service = manifest.service_of(job.id)
            service["metadata"]["ownerReferences"] = [owner]
            self._api.create("services", service)
        return _SuspendedJob(record=job, submitted=submitted._replace(queue=queue), owner=owner)

    def _create_volume(self, job: Record) -> str | None:
        """Create a job's volume, if it is to have one and may. Returns its name."""
        size = self._offer.volume.size
        if not size:
            return None
        name = job_name(job.id)
        submitted = self._submit_record(host=job.id, volume=name)
        submitted._replace(unfinished=True).write(self._home, job.id)
        try:
            volumes.create(self._api, job.id, size, self._home.identity())
        except Refused as refusal:
            self._check_without_volume(job.spec, volumes.explain_refusal(refusal))
            return None
        return name

    def _create_job(
        self, job: Record, secrets: Secrets, volume: str | None, registration: str
    ) -> Json:
        files = {**pod_secrets.files_by_secret(secrets), **held_inputs.files_to_come(job)}
        body = manifest.job_of(job, self._template, self._settings, files)
        if volume:
            volumes.attach(body, volume, self._settings)
        body["metadata"]["labels"][HOME_LABEL] = self._home.identity()
        body["metadata"]["annotations"].update({REGISTRATION: registration, NEEDED_BY + job.id: ""})
        debug(f"job {job.id}: creating its Job, suspended")
        return self._api.create("jobs", body)

    def _finish(self, job: Record, submitted: SubmitRecord) -> None:
        """Let a Job go, unless it must wait for others, and record that its submit is complete."""
        is_held = bool(job.spec.after or job.parallel)
        if not is_held:
            unsuspend(self._api, job_name(job.id), submitted.queue)
        submitted._replace(held=is_held).write(self._home, job.id)
