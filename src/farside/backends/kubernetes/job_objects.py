"""One job's pods and Job as of one look, and which pod stands for which attempt."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cached_property

from farside.backends.kubernetes import indexed_job, jobs
from farside.backends.kubernetes.api import Json
from farside.backends.kubernetes.jobs import attempt_of, first_attempt
from farside.backends.kubernetes.log_reader import LogReader
from farside.backends.kubernetes.node.contract import JOB_CONTAINER, JOB_LABEL
from farside.backends.kubernetes.pod_status import has_run, is_gone
from farside.backends.kubernetes.snapshot import ClusterSnapshot
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.backends.sync.replica import Replica
from farside.state.files import read_bytes
from farside.state.home import Home
from farside.state.job_folder import IMAGE_ID, in_attempt

# Files in an attempt's folder here.
_POD = "pod"  # The uid of the pod in which it was first seen to run.
UNREAD = "unread"  # Its store could not be asked for its ending.
SUSPENDED = "suspended"  # It ended because its Job was suspended.


class JobObjects:
    """What the cluster has of a job, with what its replica remembers of earlier looks."""

    def __init__(
        self,
        home: Home,
        cluster: ClusterSnapshot,
        replica_of: Callable[[str], Replica],
        id: str,
        submitted: SubmitRecord,
    ) -> None:
        self.home = home
        self.api = cluster.api
        self.id = id
        self.submitted = submitted
        self.replica = replica_of(id)
        self.is_guest = submitted.host != id  # It runs in another job's warm pod.
        self.pods = cluster.pods[submitted.host]
        self.leaders = jobs.leaders(self.pods)
        self._cluster = cluster
        self._replica_of = replica_of

    @cached_property
    def job(self) -> Json | None:
        """Its latest Job, or its host's."""
        return self._cluster.job(self.submitted.host)

    def list_leaders_anew(self) -> list[Json]:
        """Ask the server for the pods, past the informer. Returns those that lead an attempt."""
        self.pods = self.api.select("pods", JOB_LABEL, [self.submitted.host])
        return jobs.leaders(self.pods)

    def reader(self, pod: Json) -> LogReader:
        return LogReader.of(self.home, self.api, pod, self._replica_of)

    def update_submitted(self, submitted: SubmitRecord) -> None:
        self.submitted = submitted
        submitted.write(self.home, self.id)

    def mark(self, attempt: int, mark: str) -> None:
        self.replica.keep(in_attempt(attempt, mark), b"")

    def is_marked(self, attempt: int, mark: str) -> bool:
        return os.path.exists(self.replica.folder / in_attempt(attempt, mark))

    def ran_in(self, attempt: int) -> str:
        """The uid of the pod in which an attempt has run, if any. One that gave way has not."""
        uid = read_bytes(self.replica.folder / in_attempt(attempt, _POD)).decode()
        gave_way = [pod["metadata"]["uid"] for pod in self.pods if indexed_job.gave_way(pod)]
        return "" if uid in gave_way else uid

    def pod_of(self, attempt: int, among: Sequence[Json]) -> Json | None:
        """An attempt's pod. A Job that is resumed makes a second one, which is not taken."""
        pods = [pod for pod in among if self.is_guest or attempt_of(pod) == attempt]
        if uid := self.ran_in(attempt):
            return next((pod for pod in pods if pod["metadata"]["uid"] == uid), None)
        if not pods:
            return None
        pod = min(pods, key=lambda pod: (not has_run(pod), is_gone(pod)))
        if has_run(pod):
            self.replica.keep(in_attempt(attempt, _POD), pod["metadata"]["uid"].encode())
            self._keep_image_id(attempt, pod)
            return pod
        return None if pod["metadata"].get("deletionTimestamp") else pod

    def _keep_image_id(self, attempt: int, pod: Json) -> None:
        """Record what the name of a pod's image stood for, which the pod itself cannot know."""
        for container in pod["status"].get("containerStatuses", ()):
            if container["name"] == JOB_CONTAINER and container.get("imageID"):
                self.replica.keep(in_attempt(attempt, IMAGE_ID), container["imageID"].encode())

    def is_to_come(self, job: Json, attempt: int, node_count: int) -> bool:
        """Whether an attempt has yet to have its pod."""
        if self.is_guest or self.ran_in(attempt):
            return False
        attempts_seen = [attempt_of(pod) for pod in self.leaders]
        if node_count == 1:
            counts = job.get("status", {})
            next_attempt = first_attempt(job) + counts.get("failed", 0) + counts.get("succeeded", 0)
        else:  # Those counts would include the other nodes' pods.
            next_attempt = max([first_attempt(job), *attempts_seen])
            if indexed_job.is_spent(job, 0):
                next_attempt += 1
        return attempt >= max([next_attempt, *attempts_seen])

    def has_later_attempt(self, attempt: int) -> bool:
        later_pods = [pod for pod in self.leaders if attempt_of(pod) > attempt]
        return bool(later_pods or (self.job and first_attempt(self.job) > attempt))
