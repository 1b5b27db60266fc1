"""A namespace of a Kubernetes cluster, behind the seam."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, BinaryIO

from farside.backends import reconcile
from farside.backends.api import (
    Backend,
    Capabilities,
    ExecCommand,
    Garbage,
    HealthReport,
    Machine,
    Offer,
    Request,
    SetupResources,
)
from farside.backends.host.agent_backend import check_gpu_options, check_not_warm
from farside.backends.kubernetes import inventory, manifest, pvc_store, rbac, volumes
from farside.backends.kubernetes.api import Api, Json, api_at, kubeconfig_paths
from farside.backends.kubernetes.diagnosis import is_over, state_of
from farside.backends.kubernetes.exec_channel import command_for
from farside.backends.kubernetes.indexed_job import node_of
from farside.backends.kubernetes.informer import Listener, pods_at, select
from farside.backends.kubernetes.jobs import delete_jobs
from farside.backends.kubernetes.log_reader import rpc_in, source_in
from farside.backends.kubernetes.node.contract import CARRIED, HOME
from farside.backends.kubernetes.node.rpc_handler import PodRpcHandler
from farside.backends.kubernetes.node_selection import fit
from farside.backends.kubernetes.reconciler import KubernetesReconciler
from farside.backends.kubernetes.settings import (
    OF_A_JOB,
    Settings,
    check_store_login,
    job_url,
    parse_target,
    store_of,
)
from farside.backends.kubernetes.submit import KubernetesOffer, Submitter, shown
from farside.backends.kubernetes.submit_record import SubmitRecord, hosts_in_use
from farside.backends.rpc.node.remote_exec import exec_program
from farside.backends.settings import parse_settings
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import RpcSource, StoreSource
from farside.model.errors import TargetError, Unsatisfiable
from farside.model.presence import Absent, Presence, Waiting
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec, names_dockerfile
from farside.model.units import format_size
from farside.node.runner.launch import SubmitContext, python_command
from farside.node.workdir.manifest import Manifest
from farside.node.workdir.stream import FilePart, FileRequest
from farside.pack.runtime_bundle import runtime_bundle_key
from farside.state.bucket import bucket_at, with_region
from farside.state.files import discard
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.state.object_store import Store

_REFUSED = {
    "gpu_share": "Kubernetes hands out whole GPUs",
    "priority": "set `priority_class` in the `kubernetes` option instead",
}
_NO_VOLUME = (
    "The job has no `store`, and no volume, since {}. Beyond {} of result and files, its pod "
    "waits for this computer to fetch them, and a retry gets its files from here."
)
_FOR_A_HELPER = ("user", "fs_group", "python", "pull_policy", "service_account")


def _helper_image(job: Record | None) -> str | None:
    """A claim's helper has the job's image, which its node is likely to have already."""
    image = job.spec.image if job else None
    return None if names_dockerfile(image or "") else image


class KubernetesBackend(Backend[KubernetesOffer]):
    capabilities = Capabilities(
        needs_watcher=True, takes_registry=True, sweep_driver="sweep.driver-on-kubernetes"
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

    def _opened(self, url: str, job: Callable[[], Record] | None = None) -> Store:
        if not url.startswith("pvc:"):
            return bucket_at(url)
        return pvc_store.Claim(self._api, url, _helper_image(job and job()), self._settings)

    def _volume(self, name: str, job: Callable[[], Record]) -> Store:
        return volumes.Volume(self._api, f"pvc://{name}", _helper_image(job()), self._settings)

    def _store(self, url: str | None, job: Callable[[], Record]) -> Callable[[], Store] | None:
        return partial(self._opened, url, job) if url else None

    def _replica(self, job: str) -> Replica:
        record = self._home.job(job).record
        store = self._store(self._settings.get("store"), record)
        if not store and (placed := SubmitRecord.read(self._home, job)) and placed.volume:
            store = partial(self._volume, placed.volume, record)
        return Replica(self._home, job, StoreSource(store, job) if store else None)

    def _is_fetched(self, job: str) -> bool:
        return Replica(self._home, job, None).is_fetched

    def _check(self, spec: JobSpec, settings: Settings) -> None:
        check_gpu_options(spec)
        for name in (name for name in _REFUSED if getattr(spec, name)):
            raise Unsatisfiable(f"`{name}` cannot be honoured: {_REFUSED[name]}.")
        if spec.renumbers_ports:
            raise Unsatisfiable(
                "`ports` keep their numbers in a pod; `farside forward JOB HERE:PORT` gives one "
                "another."
            )
        check_not_warm(spec)
        check_store_login(settings)
        if spec.keep_warm and spec.retries:
            raise Unsatisfiable(
                "`keep_warm` cannot go with `retries`, which take new pods; drop one."
            )
        if names_dockerfile(spec.image or "") and "registry" not in settings:
            raise Unsatisfiable("image: a Dockerfile needs the target's `registry` to push to.")

    def offers(self, spec: JobSpec) -> list[Offer[KubernetesOffer]]:
        own = parse_settings("kubernetes", OF_A_JOB, spec.kubernetes)
        settings = {**self._settings, **own}
        self._check(spec, settings)
        api, seen = self._api, inventory.nodes_of(self._api)
        manifest.check_version(spec, api.version)
        autoscaling = settings.get("autoscaling")
        closed = bool(seen) and not (
            any(n.rented for n in seen or ()) if autoscaling is None else autoscaling
        )
        found = fit(spec, seen or [], settings.get("node_selector", {}), closed)
        options = dict(found.options)
        if callable(edit := own.get("pod")):  # A job's record holds only its name.
            name = f"{edit.__module__}:{getattr(edit, '__qualname__', 'pod')}"
            options["kubernetes"] = {**spec.kubernetes, "pod": name}
        pod = manifest.pod_of(replace(spec, **options), settings, found, runtime_bundle_key())
        store, way = None, dict[str, Any]()
        if connection := store_of(settings):
            store = with_region(connection.full_url)
        volume = volumes.Availability(None)
        if not store:
            volume = volumes.availability(api, spec, settings, pod)
        if store and store.startswith("pvc:"):
            pod["metadata"]["labels"][pvc_store.LABEL] = pvc_store.label_of(store, settings)
        if volume.size or (store and store.startswith("pvc:")):
            # What its helper pod needs, when a later client starts one.
            way = {name: settings.get(name) for name in _FOR_A_HELPER}
            way["pull_secrets"] = ",".join(settings.get("pull_secrets", ())) or None
        detached_notes = [reconcile.NOTE] if spec.after else []
        if volume.why_not:
            detached_notes.append(_NO_VOLUME.format(volume.why_not, format_size(CARRIED)))
        offer = Offer(
            place=api.name,
            notes=("`farside forward JOB PORT` reaches the job's ports.",) if spec.ports else (),
            detached_notes=tuple(detached_notes),
            detail=KubernetesOffer(
                settings, found, pod, store, False if closed else autoscaling, volume
            ),
            destination=Destination(True, not spec.image and "python" not in settings, True, True),
            url=job_url(
                api.context, api.namespace, kubeconfig=self._kubeconfig, store=store, **way
            ),
            options=options,
            shares_outputs=bool(store),
        )
        return [offer]

    def plan(
        self, jobs: Sequence[Record], offer: Offer[KubernetesOffer]
    ) -> Request[KubernetesOffer]:
        job = shown(jobs[0], offer.detail)
        job["metadata"]["namespace"] = self._api.namespace
        return Request(jobs, offer, job, document=True)

    def start(
        self,
        request: Request[KubernetesOffer],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        terms, jobs = request.offer.detail, request.jobs
        store = self._store(terms.store, lambda: jobs[0])
        Submitter(self._home, self._api, terms, store, setup_resources).start(jobs, submit_context)
        self.reconcile([job.id for job in jobs if job.spec.after or job.parallel])

    def _look(self, jobs: Sequence[str], *, waiting: bool) -> KubernetesReconciler | None:
        """None if all are known to have ended, so that the cluster need not be reached."""
        live = [job for job in jobs if not self._is_fetched(job)]
        if not live:
            return None
        return KubernetesReconciler(self._home, self._api, self._replica, live, waiting=waiting)

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        look = self._look(jobs, waiting=waiting)
        presences = look.observe() if look else {}
        return [presences.get(job, Absent()) for job in jobs]

    def reconcile(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        look = self._look(jobs, waiting=waiting)
        presences = look.reconcile() if look else {}
        return [presences.get(job, Absent()) for job in jobs]

    def watch(self) -> Listener:
        return Listener(pods_at(self._api))

    def _pod(self, job: str) -> Json | None:
        """The one in which the job is running."""
        if self._is_fetched(job) or not (placed := SubmitRecord.read(self._home, job)):
            return None
        pods = pods_at(self._api).of([placed.host])[placed.host]
        running = (pod for pod in pods if state_of(pod, "job", "running") and not pod.get("gone"))
        return next((pod for pod in running if not node_of(pod)), None)

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        return self._replica(job).open(name, offset)

    def _live_source(self, job: str) -> RpcSource | None:
        """The job's own folder, once an attempt has begun there and while its pod runs."""
        pod = self._pod(job)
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

    def _entered(
        self, job: str, words: Callable[[str], Sequence[str]], terminal: bool = False
    ) -> list[str]:
        """`words` is given the folder of a runtime bundle, and gives what follows its Python."""
        if not (pod := self._pod(job)):
            raise TargetError(f"Job {job} is not running.")
        # The pod may have another release's runtime bundle, with other modules. A call sends ours.
        rpc_in(self._api, pod).handler(PodRpcHandler).is_idle()
        python = manifest.main_container(pod)["command"][0]
        command = [python, *words(f"{HOME}/kits/{runtime_bundle_key()}")]
        return command_for(self._api, pod["metadata"]["name"], command, terminal=terminal)

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        def words(runtime_bundle: str) -> list[str]:
            program = exec_program(
                HOME, runtime_bundle, PodRpcHandler, job, command, terminal=terminal
            )
            return ["-Ic", *program]

        return ExecCommand(
            self._entered(job, words, terminal), os.environ, os.getcwd(), not terminal
        )

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        program = partial(
            python_command, ["-I"], "farside.node.port_forward", "localhost", str(port)
        )
        return self._entered(job, lambda runtime_bundle: program(root=runtime_bundle))

    def stop(self, jobs: Sequence[str]) -> None:
        for job in jobs:
            if not self._is_fetched(job):
                self._home.job(job).cancel()
        self.reconcile(jobs)

    def withdraw(self, job: str) -> bool:
        """A pod that has a node may start at any moment, so it is too late for its job."""
        if not isinstance(self.observe([job])[0], Waiting):
            return False
        pods = select(self._api, "pods", manifest.JOB, [job])  # A watch may lag.
        if any(pod["spec"].get("nodeName") and not is_over(pod) for pod in pods):
            return False
        self.stop([job])
        return True

    def release(self, job: str) -> None:
        """Its pod goes too, unless that was kept warm and is running another job."""
        placed, record = SubmitRecord.read(self._home, job), self._home.job(job).record
        shared = record().spec.keep_warm and job in hosts_in_use(self._home, besides=job)
        if placed and placed.host == job and not shared:
            delete_jobs(self._api, job)
        if placed and placed.volume:
            may_be_warm = placed.host != job or bool(shared)
            volumes.release(self._api, placed.volume, job, may_be_warm=may_be_warm)
        if placed and (store := self._store(self._settings.get("store"), record)):
            store().remove(f"jobs/{job}")
        discard(self._home.away(job))

    def size_of(self, job: str) -> int:
        store = self._store(self._settings.get("store"), self._home.job(job).record)
        return sum(store().sizes(f"jobs/{job}").values()) if store else 0

    def garbage(self, without: Collection[str], say: object) -> Iterator[Garbage]:
        from farside.backends.host.garbage import in_store
        from farside.backends.kubernetes.garbage import forgotten

        yield from forgotten(self._home, self._api)
        if connection := store_of(self._settings):
            url = with_region(connection.full_url)
            yield from in_store(
                self._opened(url), url.partition("?")[0], runtime_bundle_key(), without
            )

    def owned(self) -> list[str]:
        return self._home.jobs_away()

    def machines(self) -> list[Machine]:
        return inventory.machines(self._api)

    def check(self) -> HealthReport:
        api, store = self._api, store_of(self._settings)
        lacks, seen = rbac.lacking(api), inventory.nodes_of(api)
        problems = [f"You may not {', '.join(lacks)}; ask for the Role below."] * bool(lacks)
        try:
            manifest.check_version(JobSpec(), api.version)
            check_store_login(self._settings)
            if store and store.url.startswith("pvc:") and not lacks:
                self._opened(store.url).sizes("blobs")
            elif store:
                with_region(store.full_url)
        except (TargetError, Unsatisfiable) as problem:
            problems.append(str(problem))
        facts = {
            "cluster": f"{api.name}, Kubernetes {api.version}",
            "rights": f"{len(lacks)} missing" if lacks else "all that farside needs",
            "nodes": "not yours to list" if seen is None else str(len(seen)),
            "store": store.url if store else "none",
        }
        if not store:
            size, why_not = volumes.availability(api, JobSpec(), self._settings)
            facts["volume"] = f"{format_size(size)} for each job" if size else f"none: {why_not}"
        return HealthReport(facts, problems, rbac.role(api.namespace))
