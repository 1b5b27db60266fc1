"""Finds how jobs stand, and does for them what the cluster will not.

Whichever client looks does it, the watcher included, so all of it is safe to do twice.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from http import HTTPStatus
from typing import NamedTuple

from farside.backends.api import Absent, Active, Presence, Waiting
from farside.backends.dependencies import DependencyGate, overdue
from farside.backends.kubernetes import diagnosis, indexed_job, volumes
from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.diagnosis import Finding, age_of, is_over, state_of
from farside.backends.kubernetes.informer import pods_at, select
from farside.backends.kubernetes.log_reader import LogReader, rpc_in
from farside.backends.kubernetes.manifest import FAILURES, JOB, QUEUE, for_attempt, owner
from farside.backends.kubernetes.node.contract import CANCEL, RPC_HANDLER, job_name
from farside.backends.rpc.upload import Upload
from farside.backends.sync.replica import Replica
from farside.model import endings
from farside.model.errors import TargetError
from farside.model.status import Reason, Status
from farside.model.stored import from_fields
from farside.node.workdir.archive import LISTING
from farside.state.build_once import once
from farside.state.files import Damaged, discard, read_bytes, read_json, write_json
from farside.state.gc_lock import is_being_submitted, submitting
from farside.state.home import Home
from farside.state.job_folder import CANCEL as CANCELLED
from farside.state.job_folder import RESTORED, in_attempt

_PLACED = "kubernetes.json"
_FETCHED_TTL = 600
_STORING = 600.0  # Seconds beyond its grace that a cancelled job may take to store its files.
_POD = "pod"
_UNREAD = "unread"  # Marks an attempt whose store could not be asked for its ending.
_ROUTINE = "SuccessfulCreate Completed Scheduled FailedScheduling Created Started Suspended Resumed"
_TELLING = ",".join(f"reason!={reason}" for reason in _ROUTINE.split())
_events: dict[Api, tuple[float, dict[str, list[Json]]]] = {}


class SubmitRecord(NamedTuple):
    """What a later client needs to know of how a job was submitted."""

    host: str  # The job whose pod runs it: itself, unless that pod was warm.
    most_memory: int
    grace: float
    autoscaling: bool | None = None
    queue: str | None = None
    delivered: bool = False
    secrets: Sequence[str] = ()  # Its own first.
    usual_ttl: bool = True
    unfinished: bool = False  # Until all of its objects exist.
    held: bool = False  # Until `after` and `parallel` let it go.
    volume: str | None = None  # The claim that has its files, for as long as it needs that.
    ttl: int | None = None  # Its Job's, to be set once its ending has been fetched.

    def write(self, home: Home, job: str) -> None:
        write_json(home.job(job) / _PLACED, self._asdict())

    @classmethod
    def read(cls, home: Home, job: str) -> SubmitRecord | None:
        with contextlib.suppress(FileNotFoundError):
            return from_fields(cls, read_json(home.job(job) / _PLACED))
        return None


def hosts_in_use(home: Home, besides: str | None = None) -> set[str]:
    """The jobs whose pods run the unfinished jobs, as far as that can be read."""
    hosts = set()
    for job in home.jobs_away():
        with contextlib.suppress(Damaged):
            if job != besides and (placed := SubmitRecord.read(home, job)):
                hosts.add(placed.host)
    return hosts


def release(api: Api, name: str, queue: str | None) -> None:
    """Let a Job have its pod. Kueue does that itself, for one that is in a queue."""
    label = {"metadata": {"labels": {QUEUE: queue}}}
    api.patch(f"jobs/{name}", label if queue else {"spec": {"suspend": False}})


def _first(thing: Json) -> int:
    """The first attempt of a Job, or of a pod's Job."""
    name = thing["metadata"]["labels"].get("job-name") or thing["metadata"]["name"]
    return int([*name.split("-"), 1][2])


def _attempt(pod: Json) -> int:
    return _first(pod) + int(pod["metadata"].get("annotations", {}).get(FAILURES, 0))


def _has_run(pod: Json) -> bool:
    return bool(state_of(pod, "job", "running") or state_of(pod, "job", "terminated"))


def _firsts(pods: Sequence[Json]) -> list[Json]:
    """Those that run an attempt as node 0."""
    return [pod for pod in pods if not (indexed_job.node_of(pod) or indexed_job.gave_way(pod))]


class KubernetesReconciler:
    """One look at some jobs, which asks the server for each kind of thing once at most."""

    def __init__(
        self,
        home: Home,
        api: Api,
        replica: Callable[[str], Replica],
        jobs: Sequence[str],
        waiting: bool,
    ) -> None:
        self.home, self.api, self.replica, self.waiting = home, api, replica, waiting
        self.placed = {job: placed for job in jobs if (placed := SubmitRecord.read(home, job))}
        self.holding = DependencyGate(
            home, lambda job: KubernetesReconciler(home, api, replica, [job], False).presences()
        )
        self._hosts = {placed.host for placed in self.placed.values() if not placed.held}
        self.pods = pods_at(api).of({placed.host for placed in self.placed.values()})

    @cached_property
    def _events(self) -> dict[str, list[Json]]:
        if not self.waiting or time.monotonic() > _events.get(self.api, (0.0,))[0]:
            found: dict[str, list[Json]] = {}
            for event in self.api.list("events", fieldSelector=_TELLING)[0]:
                found.setdefault(event["involvedObject"].get("uid"), []).append(event)
            _events[self.api] = time.monotonic() + 1 + len(found) / 200, found
        return _events[self.api][1]

    def events(self, thing: Json) -> list[Json]:
        return self._events.get(thing["metadata"]["uid"], [])

    @cached_property
    def _jobs(self) -> dict[str, Json]:
        """Only of those that have no pod to tell of them."""
        return _latest_jobs(self.api, [host for host in self._hosts if not self.pods[host]])

    def job(self, id: str) -> Json | None:
        """Its latest Job."""
        listed = id in self._hosts and not self.pods[id]
        return (self._jobs if listed else _latest_jobs(self.api, [id])).get(id)

    def presences(self) -> dict[str, Presence]:
        return {
            id: JobReconciler(self, id, placed).presence() for id, placed in self.placed.items()
        }


class JobReconciler:
    def __init__(self, round: KubernetesReconciler, id: str, placed: SubmitRecord) -> None:
        self._round, self._api, self._id, self._placed = round, round.api, id, placed
        self._replica = round.replica(id)
        self._folder = self._replica.folder
        self._record = self._folder.record()
        self._guest, self._all = placed.host != id, round.pods[placed.host]
        self._nodes = self._record.spec.node_count
        self._pods = _firsts(self._all)
        if self._guest:
            pods_at(self._api).guests.setdefault(placed.host, set()).add(id)

    @cached_property
    def _job(self) -> Json | None:
        return self._round.job(self._placed.host)

    def _reader(self, pod: Json) -> LogReader:
        return LogReader.of(self._round.home, self._api, pod, self._round.replica)

    def _own(self, attempt: int) -> str:
        """The uid of the pod in which an attempt was first seen to run."""
        own = read_bytes(self._folder / in_attempt(attempt, _POD)).decode()
        void = (pod["metadata"]["uid"] for pod in self._all if indexed_job.gave_way(pod))
        return "" if own in void else own

    def _pod(self, attempt: int, among: Sequence[Json]) -> Json | None:
        """A Job that is resumed makes a second pod for the same attempt, which is not taken."""
        pods = [pod for pod in among if self._guest or _attempt(pod) == attempt]
        if own := self._own(attempt):
            return next((pod for pod in pods if pod["metadata"]["uid"] == own), None)
        pod = min(pods, key=lambda pod: (not _has_run(pod), bool(pod.get("gone"))), default=None)
        if pod and _has_run(pod):
            self._replica.keep(in_attempt(attempt, _POD), pod["metadata"]["uid"].encode())
        return (
            pod if pod and (_has_run(pod) or not pod["metadata"].get("deletionTimestamp")) else None
        )

    def presence(self) -> Presence:
        while not (progress := self._folder.progress()).ended:
            pod = self._pod(attempt := progress.attempt, self._pods)
            reader = pod and _has_run(pod) and self._reader(pod)
            if reader and not reader.catch_up(self._id, follow=self._round.waiting):
                return Active()
            if self._replica.is_past(attempt):
                continue
            found = self._with_pod(pod) if pod else self._without_pod(attempt)
            if self._nodes > 1 and not self._folder.progress().started:
                found = self._with_others(found, pod)
            if isinstance(found, Waiting):
                found = overdue(self._record, attempt, found)
            if not isinstance(found, Status):
                return found
            if problem := self._end(found, attempt, pod):
                return problem
        self._clear_up()
        return Absent()

    def _end(self, ending: Status, attempt: int, pod: Json | None) -> Waiting | None:
        """Unless the store has a better ending, or cannot be asked."""
        over = not pod or is_over(pod) or pod.get("gone")
        try:
            may_have_run = not self._placed.held and (not pod or _has_run(pod))
            if over and may_have_run and ending.reason != Reason.SETUP:
                self._replica.apply_stored_summaries()
        except TargetError as problem:
            self._replica.keep(in_attempt(attempt, _UNREAD), b"")
            if not self._folder.cancelled():
                return Waiting(f"Its pod has gone, and its ending may be in its store. {problem}")
        if not self._replica.is_past(attempt):
            has_run = bool(self._own(attempt))
            is_queue_timeout = ending.reason == Reason.TIMEOUT and not has_run
            is_hopeless = ending.reason == Reason.SETUP and not has_run
            # With no Job left to copy, nothing can follow.
            again = bool((over or is_hopeless) and not is_queue_timeout and self._job)
            self._replica.end(ending, attempt, self._placed.most_memory, again=again)
            done = pod and over and not self._record.spec.retries and ending != diagnosis.SUSPENDED
            if self._folder.progress().ended and not (self._guest or done):
                delete_jobs(self._api, self._id)
        return None

    def _of_pending(self, pod: Json) -> Finding | None:
        # Most pods are running before anything worth telling has happened to them.
        events = self._round.events(pod) if (age := age_of(pod, self._api.now())) > 2 else []
        wanted = self._folder.progress().resources(self._record.spec)
        return diagnosis.of_pending(pod, events, age, wanted, self._placed.autoscaling)

    def _with_others(self, found: Presence | Status, pod: Json | None) -> Presence | Status:
        """For an attempt on several nodes that has not begun. `found` is by its first pod."""
        if self._folder.cancelled():
            return found
        if failure := indexed_job.failure_among(self._all):
            return failure
        if isinstance(found, Status) or not pod:
            return found
        ways = lambda: self._job, self._of_pending, self._round.events
        others = indexed_job.of_others(self._nodes, self._all, *ways)
        return (
            found
            if isinstance(found, Waiting) and not isinstance(others, Status)
            else others or found
        )

    def _with_pod(self, pod: Json) -> Presence | Status:
        wanted = self._folder.progress().resources(self._record.spec)
        cancelled, deleted = self._folder.cancelled(), pod["metadata"].get("deletionTimestamp")
        if is_over(pod) or pod.get("gone"):
            if cancelled:
                return endings.cancelled()
            return (deleted and diagnosis.of_deleter(self._job)) or diagnosis.of_dead(pod, wanted)
        if not state_of(pod, "job", "running"):
            if cancelled:
                return endings.cancelled_unstarted(_attempt(pod))
            return self._of_pending(pod) or Active()
        if cancelled:
            return self._cancel(pod)
        needs_earlier = _attempt(pod) > 1 and not self._replica.has_source
        if (self._placed.delivered or needs_earlier) and not self._folder.progress().granted:
            once(self._folder / in_attempt(_attempt(pod), "delivered"), partial(self._deliver, pod))
        return Active()

    def _cancel(self, pod: Json) -> Presence | Status:
        if (mark := CANCEL + self._id) not in pod["metadata"].get("annotations", {}):
            self._api.patch(
                f"pods/{pod['metadata']['name']}", {"metadata": {"annotations": {mark: ""}}}
            )
            os.utime(self._folder / CANCELLED)
        waited = time.time() - os.path.getmtime(self._folder / CANCELLED)
        hopeless = waited > self._placed.grace + _STORING or diagnosis.is_cut_off(pod)
        return endings.cancelled() if hopeless else Active()

    def _deliver(self, pod: Json, mark: str) -> None:
        rpc = rpc_in(self._api, pod)

        def still_here(_: str) -> None:
            rpc.call("call", RPC_HANDLER, {}, "free")

        # If it is refused, the pod gives up and says why.
        with contextlib.suppress(Refused), submitting(self._round.home):
            still_here("")
            upload = Upload(self._round.home, rpc, still_here, patient=False)
            sent = upload.send_files([self._record]) if self._placed.delivered else {}
            if not self._replica.has_source:
                self._send_earlier_files(upload, f"{mark}.manifest")
            rpc.call("call", RPC_HANDLER, {}, "say", self._id, sent)
        write_json(mark, {})

    def _send_earlier_files(self, upload: Upload, listing: str) -> None:
        """Send a retry what was fetched of the attempts before it. `listing` is a free path."""
        archive, paths = self._replica.as_archive()
        if not archive.manifest:
            return
        write_json(listing, archive.to_json())
        files = {**paths, LISTING: listing}
        upload.send_as({f"jobs/{self._id}/{RESTORED}/{n}": path for n, path in files.items()})
        discard(listing)

    def _without_pod(self, attempt: int) -> Presence | Status:
        placed = self._placed
        if self._folder.cancelled():
            return (
                endings.cancelled() if self._own(attempt) else endings.cancelled_unstarted(attempt)
            )
        if placed.unfinished:
            home = self._round.home
            # In this order, since the submit may have finished just now.
            if is_being_submitted(home, self._id) or SubmitRecord.read(home, self._id) != placed:
                return Waiting("Being submitted.")
            return endings.not_handed_over()
        if placed.held:
            return self._round.holding.check(self._record) or self._let_go()
        if (job := self._job) and not self._guest and not self._own(attempt):
            status = job.get("status", {})
            had = _first(job) + status.get("failed", 0) + status.get("succeeded", 0)
            if self._nodes > 1:  # Those count the other nodes' pods too.
                had = max([_first(job), *map(_attempt, self._pods)]) + indexed_job.is_spent(job, 0)
            to_come = attempt >= had and all(_attempt(pod) <= attempt for pod in self._pods)
            if found := to_come and self._before_its_pod(job, attempt):
                return found
        self._all = select(self._api, "pods", JOB, [placed.host])  # The Job was looked at later.
        pods = _firsts(self._all)
        if self._pod(attempt, pods):
            return Active()
        resumed = self._own(attempt) and any(_attempt(pod) == attempt for pod in pods)
        return diagnosis.SUSPENDED if resumed else diagnosis.of_vanished(job)

    def _let_go(self) -> Waiting:
        waiting = Waiting("Waiting for Kubernetes to create its pod.")
        name, queue = job_name(self._id), self._placed.queue
        if self._job and self._job["spec"]["parallelism"] == 0:
            # Kueue may have admitted it with no pods, and must now be asked for some.
            spec = {"parallelism": self._nodes, "suspend": bool(queue)}
            version = {"resourceVersion": self._job["metadata"]["resourceVersion"]}
            try:
                self._api.patch(f"jobs/{name}", {"metadata": version, "spec": spec})
            except Refused as refusal:
                if refusal.status != HTTPStatus.CONFLICT:
                    raise
                return waiting  # Another client may have just done it.
        else:
            release(self._api, name, queue)
        self._placed._replace(held=False).write(self._round.home, self._id)
        return waiting

    def _before_its_pod(self, job: Json, attempt: int) -> Finding | None:
        """None if the Job has ended without one."""
        previous = self._folder.progress().previous
        ended = diagnosis.failure_of(job) or indexed_job.is_spent(job, 0)
        suspended = previous and previous.message == diagnosis.SUSPENDED.message
        # The Job would wait for ever for a pod that cannot start.
        is_stuck = previous and previous.reason == Reason.SETUP and not self._own(attempt - 1)
        if attempt > _first(job) and (ended or suspended or is_stuck):
            return self._go_on(job, attempt)
        for pod in self._pods:  # A sidecar would keep the last attempt's pod, and its GPUs.
            if is_over(pod) and _has_sidecar(pod) and pod["status"]["phase"] == "Running":
                self._api.patch(
                    f"pods/{pod['metadata']['name']}", {"spec": {"activeDeadlineSeconds": 1}}
                )
        return None if ended else diagnosis.of_podless(job, self._round.events(job))

    def _go_on(self, old: Json, attempt: int) -> Waiting:
        """With a new Job: the old one's pod cannot have more memory, or its count is wrong."""
        spec = {key: v for key, v in old["spec"].items() if key not in ("selector", "backoffLimit")}
        labels = spec["template"]["metadata"]["labels"]
        for label in [label for label in labels if label.endswith(("controller-uid", "job-name"))]:
            del labels[label]
        kept = {key: old["metadata"][key] for key in ("labels", "annotations")}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": kept, "spec": spec}
        overrides = self._folder.progress().overrides
        made = self._api.create("jobs", for_attempt(job, self._record, attempt, overrides))
        owned = [f"secrets/{secret}" for secret in self._placed.secrets]
        for path in (*owned, *[f"services/{job_name(self._id)}"] * (self._nodes > 1)):
            self._api.patch(path, {"metadata": {"ownerReferences": [owner(made)]}})
        self._api.delete(f"jobs/{old['metadata']['name']}")
        return Waiting("Waiting for Kubernetes to create another pod.")

    def _clear_up(self) -> None:
        """Its secrets go now. Its Job stays a little, for whoever wants to look at it."""
        names = {pod["metadata"]["labels"]["job-name"] for pod in self._pods}
        if not names and not self._guest and self._job:
            names = {self._job["metadata"]["name"]}
        with contextlib.suppress(Refused):  # They go with the Job in any case.
            if not self._guest:
                self._api.delete(f"secrets/{job_name(self._id)}")
                if self._nodes > 1 or any(map(_has_sidecar, self._pods)):  # These would stay.
                    delete_jobs(self._api, self._id)
                ttl = _FETCHED_TTL if self._placed.usual_ttl else self._placed.ttl
                for name in names if ttl is not None else ():
                    self._api.patch(f"jobs/{name}", {"spec": {"ttlSecondsAfterFinished": ttl}})
            self._release_volume()
        self._replica.mark_fetched()
        pods_at(self._api).guests.get(self._placed.host, set()).discard(self._id)
        for pod in self._pods:
            if is_over(pod) or not (self._guest or self._record.spec.keep_warm):
                self._reader(pod).forget()

    def _release_volume(self) -> None:
        """Give back a volume that has nothing which is not here. Any other stays until `rm`."""
        if not (volume := self._placed.volume):
            return
        progress = self._folder.progress()
        is_unread = os.path.exists(self._folder / in_attempt(1, _UNREAD))
        never_ran = progress.attempt == 1 and not (progress.granted or self._own(1) or is_unread)
        if never_ran or self._replica.has_everything():
            may_be_warm = self._guest or bool(self._record.spec.keep_warm)
            volumes.release(self._api, volume, self._id, may_be_warm=may_be_warm)
            self._placed._replace(volume=None).write(self._round.home, self._id)


def _has_sidecar(pod: Json) -> bool:
    return len(pod["spec"]["containers"]) > 1


def _latest_jobs(api: Api, ids: Sequence[str]) -> dict[str, Json]:
    found = sorted(select(api, "jobs", JOB, ids), key=_first)
    return {job["metadata"]["labels"][JOB]: job for job in found}


def delete_jobs(api: Api, id: str) -> None:
    for job in select(api, "jobs", JOB, [id]):
        api.delete(f"jobs/{job['metadata']['name']}")
