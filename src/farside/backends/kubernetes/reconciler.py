"""Kubernetes' part of `backends/reconcile.py`: how an attempt stands, and what is due for it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from farside.backends.kubernetes import diagnosis, held_jobs, indexed_job
from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.clean_up import CleanUp
from farside.backends.kubernetes.delivery import deliver, inputs_to_bring
from farside.backends.kubernetes.diagnosis import Diagnosis
from farside.backends.kubernetes.ending import EndingRecorder
from farside.backends.kubernetes.informer import informer_for
from farside.backends.kubernetes.job_objects import SUSPENDED, JobObjects
from farside.backends.kubernetes.jobs import attempt_of, first_attempt, has_sidecar
from farside.backends.kubernetes.node import contract, holds
from farside.backends.kubernetes.pod_status import (
    age_of,
    has_run,
    is_cut_off,
    is_over,
    is_over_or_gone,
    is_running,
    needs_rescue,
)
from farside.backends.kubernetes.replacement import JobReplacement
from farside.backends.kubernetes.snapshot import ClusterSnapshot
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.backends.reconcile import FOR_SUBMITTER, DependencyGate, Finding, JobReconciler
from farside.backends.sync.replica import Replica
from farside.model import endings
from farside.model.debug_log import debug
from farside.model.presence import Absent, Active, Presence, Waiting
from farside.model.resources import Resources
from farside.model.status import Reason, Status
from farside.state.build_once import once
from farside.state.gc_lock import is_being_submitted
from farside.state.home import Home
from farside.state.job_folder import CANCEL, in_attempt

_STORING = 600.0  # Seconds beyond its grace that a cancelled job may take to store its files.
_UNEVENTFUL = 2.0  # Seconds. Most pods run before anything worth telling has happened to them.

_DELIVERED = "delivered"  # A file in an attempt's folder here.


class KubernetesReconciler:
    """One look at some jobs of one namespace."""

    def __init__(
        self,
        home: Home,
        api: Api,
        replica_of: Callable[[str], Replica],
        ids: Sequence[str],
        *,
        waiting: bool = False,
    ) -> None:
        self.home = home
        self.api = api
        self.replica_of = replica_of
        self._submitted = {id: record for id in ids if (record := SubmitRecord.read(home, id))}
        self.cluster = ClusterSnapshot(api, self._submitted.values(), waiting=waiting)

    def _another(self, id: str) -> KubernetesReconciler:
        return KubernetesReconciler(self.home, self.api, self.replica_of, [id])

    def observe(self) -> dict[str, Presence]:
        gate = DependencyGate(self.home, lambda id: self._another(id).observe())
        return {
            id: _KubernetesJob(self, id, submitted, gate).observe()
            for id, submitted in self._submitted.items()
        }

    def reconcile(self) -> dict[str, Presence]:
        gate = DependencyGate(self.home, lambda id: self._another(id).reconcile())
        presences = {}
        for id, submitted in self._submitted.items():
            job = _KubernetesJob(self, id, submitted, gate)
            presences[id] = job.reconcile()
            if isinstance(presences[id], Absent):
                job.clean_up()
            else:
                job.tell_controller()
        return presences


class _KubernetesJob(JobReconciler):
    def __init__(
        self, look: KubernetesReconciler, id: str, submitted: SubmitRecord, gate: DependencyGate
    ) -> None:
        self._objects = JobObjects(look.home, look.cluster, look.replica_of, id, submitted)
        self._replica = self._objects.replica
        super().__init__(self._replica.folder, gate)
        self._home = look.home
        self._api = look.api
        self._cluster = look.cluster
        self._id = id
        self._nodes = self.record.spec.node_count
        self._pod: Json | None = None  # That of the attempt last inspected.
        if self._objects.is_guest:
            informer_for(self._api).guests.setdefault(submitted.host, set()).add(id)

    @property
    def _job(self) -> Json | None:
        return self._objects.job

    @property
    def _submitted(self) -> SubmitRecord:
        return self._objects.submitted

    def _resources(self) -> Resources:
        return self.folder.progress().resources(self.record.spec)

    # How an attempt stands.

    def inspect(self, attempt: int) -> Finding | None:
        if self._was_let_go_by_another():
            self._note_let_go()
        if attempt > 1 and self._replacement(attempt).is_half_done():
            return Finding(Active(), self._replacement(attempt).finish)
        pod = self._pod = self._objects.pod_of(attempt, self._objects.leaders)
        if pod and has_run(pod):
            reader = self._objects.reader(pod)
            is_up_to_date = reader.catch_up(self._id, follow=self._cluster.waiting)
            if not is_up_to_date:
                return Finding(Active())
        if self._replica.is_past(attempt):
            return None
        finding = self._with_pod(pod) if pod else self._without_pod(attempt)
        if self._nodes > 1 and not self.folder.progress().started:
            return finding._replace(state=self._with_other_nodes(finding.state))
        return finding

    def _with_pod(self, pod: Json) -> Finding:
        is_cancelled = self.folder.cancelled()
        if is_over_or_gone(pod):
            return Finding(endings.cancelled() if is_cancelled else self._of_dead(pod))
        if needs_rescue(pod):  # Its files are being saved.
            return self._being_cancelled(pod) if is_cancelled else Finding(Active())
        if not is_running(pod):
            if is_cancelled:
                return Finding(endings.cancelled_unstarted(attempt_of(pod)))
            return Finding(self._of_pending(pod) or Active())
        if is_cancelled:
            return self._being_cancelled(pod)
        needs_earlier_files = attempt_of(pod) > 1 and not self._replica.has_source
        waits_for_files = (
            self._submitted.delivered
            or needs_earlier_files
            or inputs_to_bring(self._home, self.record)
        )
        if waits_for_files and not self.is_discovered and not self.folder.progress().granted:
            return Finding(Active(), partial(self._deliver, pod))
        return Finding(Active())

    def _of_dead(self, pod: Json) -> Status:
        was_deleted = pod["metadata"].get("deletionTimestamp")
        if was_deleted and (ending := diagnosis.of_deleted_pod(self._job)):
            return ending
        return diagnosis.of_dead_pod(pod, self._resources())

    def _of_pending(self, pod: Json) -> Diagnosis | None:
        age = age_of(pod, self._api.now())
        events = self._cluster.events(pod) if age > _UNEVENTFUL else []
        autoscaling = self._submitted.autoscaling
        return diagnosis.of_pending_pod(pod, events, age, self._resources(), autoscaling)

    def _being_cancelled(self, pod: Json) -> Finding:
        """How a cancelled job stands whose pod runs. That has time to store its files."""
        is_hopeless = is_cut_off(pod)
        action = None
        if contract.CANCEL + self._id in pod["metadata"].get("annotations", {}):
            waited = time.time() - os.path.getmtime(self.folder / CANCEL)
            is_hopeless = is_hopeless or waited > self._submitted.grace + _STORING
        else:
            action = partial(self._ask_to_stop, pod)
        return Finding(endings.cancelled() if is_hopeless else Active(), action)

    def _without_pod(self, attempt: int) -> Finding:
        if self.folder.cancelled():
            if self._objects.ran_in(attempt):
                return Finding(endings.cancelled())
            return Finding(endings.cancelled_unstarted(attempt))
        if self._submitted.unfinished:
            return Finding(self._of_unfinished_submit())
        is_job_gone = self._submitted.held and self._cluster.checks_held and not self._job
        if self._submitted.held and not is_job_gone:
            waiting = Waiting("Waiting for Kubernetes to create its pod.")
            return Finding(waiting, self._let_go, is_held=True)
        job = self._job
        is_to_come = job and self._objects.is_to_come(job, attempt, self._nodes)
        if job and is_to_come and (finding := self._before_its_pod(job, attempt)):
            return finding
        # The Job was looked at later than the pods.
        leaders = self._objects.list_leaders_anew()
        if self._objects.pod_of(attempt, leaders):
            return Finding(Active())
        was_resumed = self._objects.ran_in(attempt) and attempt in map(attempt_of, leaders)
        return Finding(diagnosis.SUSPENDED if was_resumed else diagnosis.of_vanished_pod(job))

    def _of_unfinished_submit(self) -> Diagnosis:
        # In this order, since the submit may have finished just now.
        is_under_way = is_being_submitted(self._home, self._id)
        if is_under_way or SubmitRecord.read(self._home, self._id) != self._submitted:
            return Waiting("Being submitted.")
        return endings.unknown_to_target()

    def _before_its_pod(self, job: Json, attempt: int) -> Finding | None:
        """How an attempt stands that has no pod yet. None if the Job has ended without one."""
        has_ended = diagnosis.final_condition(job) or indexed_job.is_spent(job, 0)
        needs_new_job = attempt > first_attempt(job) and (has_ended or self._has_stalled(attempt))
        if holds.is_held(job) and holds.controller_of(job):
            return Finding(Waiting("Waiting for earlier jobs; the cluster will then start it."))
        if self.is_discovered and (needs_new_job or holds.is_held(job)):
            return Finding(FOR_SUBMITTER)
        if needs_new_job:
            waiting = Waiting("Waiting for Kubernetes to create another pod.")
            return Finding(waiting, partial(self._replacement(attempt).replace, job))
        if has_ended:
            return None
        state = diagnosis.of_job_without_pod(job, self._cluster.events(job))
        return Finding(state, self._end_sidecars)

    def _has_stalled(self, attempt: int) -> bool:
        """Whether the Job has not counted the attempt before this one, and so makes no next."""
        if self._objects.is_marked(attempt - 1, SUSPENDED):
            return True
        # The Job would wait for ever for a pod that cannot start.
        previous = self.folder.progress().previous
        failed_in_set_up = previous is not None and previous.reason == Reason.SETUP
        return failed_in_set_up and not self._objects.ran_in(attempt - 1)

    def _with_other_nodes(self, of_leader: Presence | Status) -> Presence | Status:
        """How an attempt on several nodes stands, before it has begun."""
        if self.folder.cancelled():
            return of_leader
        if failure := indexed_job.failure_among(self._objects.pods):
            return failure
        if isinstance(of_leader, Status) or not self._pod:
            return of_leader
        of_others = indexed_job.of_other_nodes(
            self._nodes,
            self._objects.pods,
            read_job=lambda: self._job,
            diagnose_pending=self._of_pending,
            events_of=self._cluster.events,
        )
        if isinstance(of_leader, Waiting) and not isinstance(of_others, Status):
            return of_leader
        return of_others or of_leader

    # What moves it on.

    def _let_go(self) -> None:
        if not self._job or held_jobs.let_go(self._api, self._job):
            self._note_let_go()

    def _note_let_go(self) -> None:
        self._objects.update_submitted(self._submitted._replace(held=False))

    def _was_let_go_by_another(self) -> bool:
        """Whether a chain controller has let it go, while it is on record here as held."""
        if not self._submitted.held:
            return False
        if self._objects.pods:
            return True
        job = self._job if self._cluster.checks_held else None
        return job is not None and holds.has_been_let_go(job)

    def tell_controller(self) -> None:
        if self._submitted.held and self._cluster.checks_held and self._job:
            held_jobs.tell_controller(self._api, self._home, self.record, self._job)

    def _deliver(self, pod: Json) -> None:
        def send(mark: str) -> None:
            with_code = self._submitted.delivered
            deliver(
                self._home, self._api, pod, self.record, self._replica, mark, with_code=with_code
            )

        once(self.folder / in_attempt(attempt_of(pod), _DELIVERED), send)

    def _ask_to_stop(self, pod: Json) -> None:
        debug(f"job {self._id}: asking its pod to stop it")
        annotations = {contract.CANCEL + self._id: ""}
        self._api.patch(
            f"pods/{pod['metadata']['name']}", {"metadata": {"annotations": annotations}}
        )
        os.utime(self.folder / CANCEL)  # Its time to stop counts from now.

    def _end_sidecars(self) -> None:
        """A sidecar would keep the last attempt's pod, and its GPUs."""
        for pod in self._objects.leaders:
            if is_over(pod) and has_sidecar(pod) and pod["status"]["phase"] == "Running":
                debug(f"job {self._id}: ending a pod that only a sidecar keeps")
                deadline = {"spec": {"activeDeadlineSeconds": 1}}
                self._api.patch(f"pods/{pod['metadata']['name']}", deadline)

    def _replacement(self, attempt: int) -> JobReplacement:
        return JobReplacement(self._api, self.folder, self.record, self._submitted, attempt)

    # Its end.

    def end(self, ending: Status, attempt: int) -> Waiting | None:
        of_removed = partial(self.ending_of_removed, self._home)
        recorder = EndingRecorder(
            self._objects, self.record, attempt, pod=self._pod, ending_of_removed=of_removed
        )
        return recorder.end(ending)

    def clean_up(self) -> None:
        CleanUp(self._objects, self.record).run()
