"""The backend for a namespace of a Kubernetes cluster."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, BinaryIO

from farside.backends.api import (
    Backend,
    Capabilities,
    ExecCommand,
    FoundJob,
    Garbage,
    HealthReport,
    Machine,
    Offer,
    Request,
    Say,
    SetupResources,
)
from farside.backends.kubernetes import inventory, manifest, needs, rbac, volumes
from farside.backends.kubernetes.api import Api, Json, api_at
from farside.backends.kubernetes.claims import check_as_store, read_claim
from farside.backends.kubernetes.exec_channel import command_for
from farside.backends.kubernetes.held_inputs import deliver_inputs
from farside.backends.kubernetes.held_jobs import HandOver
from farside.backends.kubernetes.indexed_job import node_of
from farside.backends.kubernetes.informer import PodWatch, informer_for
from farside.backends.kubernetes.login import kubeconfig_paths
from farside.backends.kubernetes.node.contract import HOME, JOB_LABEL
from farside.backends.kubernetes.node.rpc_handler import PodRpcHandler
from farside.backends.kubernetes.offers import (
    KubernetesOffer,
    check_supported,
    helper_for_target,
    make_offer,
)
from farside.backends.kubernetes.platforms import platform_of
from farside.backends.kubernetes.pod_rpc import rpc_in, source_in
from farside.backends.kubernetes.pod_status import is_gone, is_over, is_running
from farside.backends.kubernetes.pvc_store import PvcStore
from farside.backends.kubernetes.reconciler import KubernetesReconciler
from farside.backends.kubernetes.settings import (
    JOB_SETTINGS,
    check_store_login,
    parse_target,
    store_of,
)
from farside.backends.kubernetes.submit import KubernetesSubmitter, planned_job
from farside.backends.kubernetes.submit_record import SubmitRecord, hosts_in_use
from farside.backends.rpc.node.remote_exec import exec_program
from farside.backends.settings import parse_settings
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import RpcSource, StoreSource
from farside.model.debug_log import debug
from farside.model.errors import TargetError, Unsatisfiable
from farside.model.option_parsers import names_dockerfile
from farside.model.presence import Absent, Presence, Waiting
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.model.units import format_size
from farside.node.runner.launch import SubmitContext, python_command
from farside.node.workdir.manifest import Manifest
from farside.node.workdir.stream import FilePart, FileRequest
from farside.pack.runtime_bundle import runtime_bundle_key
from farside.state.bucket import bucket_at, with_region
from farside.state.delivery import Delivery
from farside.state.discovered import is_discovered
from farside.state.files import discard
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.state.object_store import Store


def _helper_image(job: Record) -> str | None:
    """The image for a claim's helper pod: the job's, which its node is likely to have already."""
    image = job.spec.image
    return None if names_dockerfile(image or "") else image


def _runtime_bundle_in_pod() -> str:
    return f"{HOME}/kits/{runtime_bundle_key()}"


class KubernetesBackend(Backend[KubernetesOffer]):
    """Runs each job as a Job, or in a warm pod. It connects only when it must."""

    capabilities = Capabilities(
        needs_watcher=True,
        takes_registry=True,
        sweep_driver="sweep.driver-on-kubernetes",
        takes_deliveries=True,
        explains_holds=True,
    )

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        self._home = home
        self._place, self._settings = parse_target(url, settings)

    @property
    def _api(self) -> Api:
        return api_at(self._kubeconfig, self._place)

    @cached_property
    def _kubeconfig(self) -> str | None:
        return kubeconfig_paths(self._settings.get("kubeconfig"))

    @property
    def queue(self) -> str:
        return f"{self._place} {self._settings.get('store')}"

    # Stores and replicas.

    def _open_store(
        self, url: str, read_record: Callable[[], Record] | None = None, helper: Json | None = None
    ) -> Store:
        """Open a store. Only a claim needs the record of the job for which that is done."""
        if not url.startswith("pvc:"):
            return bucket_at(url)
        job = read_record() if read_record else None
        image = _helper_image(job) if job else None

        def make_template() -> Json:
            return helper or self._helper_template(job.id if job else None)

        return PvcStore(self._api, url, image, self._settings, make_template)

    def _open_volume(self, name: str, job: str) -> Store:
        image = _helper_image(self._home.job(job).record())
        make_template = partial(self._helper_template, job)
        return volumes.VolumeStore(self._api, f"pvc://{name}", image, self._settings, make_template)

    def _helper_template(self, job: str | None) -> Json:
        """The helper pod that was worked out at a job's submit, or else one for the target."""
        submitted = SubmitRecord.read(self._home, job) if job else None
        if submitted and submitted.helper:
            return submitted.helper
        return helper_for_target(self._api, self._settings)

    def _source(self, job: str) -> StoreSource | None:
        """Where a job's files outlast its pod: the store, or else its volume. It opens lazily."""
        if url := self._settings.get("store"):
            return StoreSource(partial(self._open_store, url, self._home.job(job).record), job)
        submitted = SubmitRecord.read(self._home, job)
        if submitted and submitted.volume:
            return StoreSource(partial(self._open_volume, submitted.volume, job), job)
        return None

    def _replica(self, job: str) -> Replica:
        return Replica(self._home, job, self._source(job))

    def _is_fetched(self, job: str) -> bool:
        return Replica(self._home, job, source=None).is_fetched

    # Submitting.

    def offers(self, spec: JobSpec) -> list[Offer[KubernetesOffer]]:
        settings = {**self._settings, **parse_settings("kubernetes", JOB_SETTINGS, spec.kubernetes)}
        check_supported(spec, settings)
        return [make_offer(self._api, spec, settings)]

    def plan(
        self, jobs: Sequence[Record], offer: Offer[KubernetesOffer]
    ) -> Request[KubernetesOffer]:
        body = planned_job(jobs[0], offer.detail)
        body["metadata"]["namespace"] = self._api.namespace
        return Request(jobs=jobs, offer=offer, body=body, document=True)

    def start(
        self,
        request: Request[KubernetesOffer],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        offer = request.offer.detail
        jobs = request.jobs
        open_store = None
        if offer.store:
            helper = offer.binding_helper or offer.helper
            open_store = partial(self._open_store, offer.store, lambda: jobs[0], helper)
        submitter = KubernetesSubmitter(
            self._home, self._api, offer, open_store, submit_context, setup_resources
        )
        submitter.submit(jobs)
        held = [job for job in jobs if job.spec.after or job.parallel]
        self.reconcile([job.id for job in held])  # Some may be free to go at once.
        say = None if submit_context.watched else setup_resources.say
        HandOver(self._home, self._api, offer, say).run(held)

    def deliver(self, jobs: Sequence[str], delivery: Delivery) -> None:
        if delivery.inputs:
            url = self._settings.get("store")
            store = self._open_store(url, self._home.job(jobs[0]).record) if url else None
            delivery = deliver_inputs(self._home, self._api, store, jobs, delivery)
        for job in jobs:
            delivery.write(self._home.job(job))
        self.reconcile(jobs)

    # Following.

    def _reconciler(self, jobs: Sequence[str], *, waiting: bool) -> KubernetesReconciler | None:
        """A look at some jobs. None if all have ended, so that the cluster need not be reached."""
        live = [job for job in jobs if not self._is_fetched(job)]
        if not live:
            return None
        return KubernetesReconciler(self._home, self._api, self._replica, live, waiting=waiting)

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        reconciler = self._reconciler(jobs, waiting=waiting)
        presences = reconciler.observe() if reconciler else {}
        return [presences.get(job, Absent()) for job in jobs]

    def reconcile(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        reconciler = self._reconciler(jobs, waiting=waiting)
        presences = reconciler.reconcile() if reconciler else {}
        return [presences.get(job, Absent()) for job in jobs]

    def watch(self) -> PodWatch:
        return PodWatch(informer_for(self._api))

    def owned(self) -> list[str]:
        return self._home.jobs_away()

    def discover(self, known: Collection[str], say: Say) -> Iterator[FoundJob]:
        from farside.backends.kubernetes.discovery import Discovery

        return Discovery(self._home, self._api, self._settings, self._open_store, say).find(known)

    def _running_pod(self, job: str) -> Json | None:
        """The pod in which a job is running; of several, that of node 0."""
        if self._is_fetched(job):
            return None
        submitted = SubmitRecord.read(self._home, job)
        if not submitted:
            return None
        for pod in informer_for(self._api).pods_of([submitted.host])[submitted.host]:
            if is_running(pod) and not is_gone(pod) and node_of(pod) == 0:
                return pod
        return None

    # Reading.

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        return self._replica(job).open(name, offset)

    def _live_source(self, job: str) -> RpcSource | None:
        """The job's own folder, once an attempt has begun there and while its pod runs."""
        pod = self._running_pod(job)
        if not pod or not self._home.job(job).progress().started:
            return None
        return source_in(self._api, pod, job)

    def files(self, job: str) -> Manifest:
        if live := self._live_source(job):
            return live.manifest(0)
        progress = self._home.job(job).progress()
        if progress.attempt == 1 and not (progress.granted or progress.ended):
            return {}  # Its volume has nothing yet, and a helper might keep its pod from that.
        return self._replica(job).files()

    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        if requests and (live := self._live_source(job)):
            return live.fetch(0, requests)
        return self._replica(job).fetch(requests)

    # Entering a job that is running.

    def _python_in_pod(self, job: str, arguments: Sequence[str], *, terminal: bool) -> list[str]:
        """A command of this machine that runs Python in a job's pod, with our runtime bundle."""
        pod = self._running_pod(job)
        if not pod:
            raise TargetError(f"Job {job} is not running.")
        # The pod may have another release's runtime bundle, with other modules. A call sends ours.
        rpc_in(self._api, pod).handler(PodRpcHandler).is_idle()
        command = [manifest.python_of(pod), *arguments]
        return command_for(self._api, pod["metadata"]["name"], command, terminal=terminal)

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        program = exec_program(
            HOME, _runtime_bundle_in_pod(), PodRpcHandler, job, command, terminal=terminal
        )
        words = self._python_in_pod(job, ["-Ic", *program], terminal=terminal)
        return ExecCommand(words, environment=os.environ, cwd=os.getcwd(), after_nul=not terminal)

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        module = "farside.node.port_forward"
        bundle = _runtime_bundle_in_pod()
        arguments = python_command(["-I"], module, "localhost", str(port), root=bundle)
        return self._python_in_pod(job, arguments, terminal=False)

    # Ending.

    def stop(self, jobs: Sequence[str]) -> None:
        for job in jobs:
            if not self._is_fetched(job):
                self._home.job(job).cancel()
        self.reconcile(jobs)

    def withdraw(self, job: str) -> bool:
        """Cancel a job unless its pod has a node, since it may then start at any moment."""
        (presence,) = self.observe([job])
        if not isinstance(presence, Waiting):
            return False
        pods = self._api.select("pods", JOB_LABEL, [job])  # The informer may lag.
        if any(pod["spec"].get("nodeName") and not is_over(pod) for pod in pods):
            return False
        self.stop([job])
        return True

    def release(self, job: str) -> None:
        """Free all that a job holds. Its pod stays if it was kept warm and runs another job."""
        submitted = SubmitRecord.read(self._home, job)
        folder = self._home.job(job)
        was_kept_warm = bool(folder.record().spec.keep_warm)
        hosts_another = was_kept_warm and self._may_host_another(job)
        if submitted:
            is_pod_shared = submitted.host != job or hosts_another
            if is_pod_shared:
                needs.unregister(self._api, job, submitted.host)
            else:
                needs.delete_jobs(self._api, self._home, job, needs.Farewell(ending=None))
            if submitted.volume:
                volumes.release_for_all(self._api, submitted.volume, job, may_be_warm=is_pod_shared)
            if url := self._settings.get("store"):
                debug(f"job {job}: deleting its files in the store")
                self._open_store(url, folder.record).remove(f"jobs/{job}")
        discard(self._home.away(job))

    def _may_host_another(self, job: str) -> bool:
        """Whether a warm pod may be running a guest. Only its submitter knows of those."""
        if not is_discovered(self._home.job(job)):
            return job in hosts_in_use(self._home, besides=job)
        return any(map(is_running, self._api.select("pods", JOB_LABEL, [job])))

    # The target as a whole.

    def size_of(self, job: str) -> int:
        url = self._settings.get("store")
        if not url:
            return 0
        store = self._open_store(url, self._home.job(job).record)
        return sum(store.sizes(f"jobs/{job}").values())

    def garbage(self, without: Collection[str], say: Say) -> Iterator[Garbage]:
        from farside.backends.host.garbage import in_store
        from farside.backends.kubernetes.garbage import forgotten

        yield from forgotten(self._home, self._api)
        if connection := store_of(self._settings):
            url = with_region(connection.full_url)
            place = url.partition("?")[0]
            store = self._open_store(url)
            if isinstance(store, PvcStore) and not store.has_contents():
                return  # Even a collection's lock would decide where its disk is made.
            yield from in_store(store, place, runtime_bundle_key(), without)

    def machines(self) -> list[Machine]:
        return inventory.machines(self._api)

    def check(self) -> HealthReport:
        api = self._api
        store = store_of(self._settings)
        missing_rights = rbac.missing_rights(api)
        nodes = inventory.nodes_of(api)

        problems = []
        if missing_rights:
            problems.append(f"You may not {', '.join(missing_rights)}; ask for the Role below.")
        try:
            manifest.check_version(JobSpec(), api.version)
            check_store_login(self._settings)
            if store and store.url.startswith("pvc:") and not missing_rights:
                if claim := read_claim(api, store.url.split("/")[2]):
                    check_as_store(claim, node_count=1)
                self._open_store(store.url).sizes("blobs")  # This takes a helper pod.
            elif store:
                with_region(store.full_url)
        except (TargetError, Unsatisfiable) as problem:
            problems.append(str(problem))

        rights = f"{len(missing_rights)} missing" if missing_rights else "all that farside needs"
        facts = {
            "cluster": f"{api.name}, Kubernetes {api.version}",
            "rights": rights,
            "nodes": "not yours to list" if nodes is None else str(len(nodes)),
            "store": store.url if store else "none",
        }
        if platform := platform_of(api).name:
            facts["platform"] = platform
        if not store:
            size, why_not = volumes.availability(api, JobSpec(), self._settings)
            facts["volume"] = f"{format_size(size)} for each job" if size else f"none: {why_not}"
        return HealthReport(facts=facts, problems=problems, document=rbac.role(api.namespace))
