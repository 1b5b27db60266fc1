"""Frees what a job that has ended no longer needs: its Secret, its Job and its volume."""

from __future__ import annotations

import contextlib

from farside.backends.kubernetes import diagnosis, disruption, needs, ruling, volumes
from farside.backends.kubernetes.api import Refused
from farside.backends.kubernetes.informer import informer_for
from farside.backends.kubernetes.job_objects import UNREAD, JobObjects
from farside.backends.kubernetes.jobs import has_sidecar, latest_jobs
from farside.backends.kubernetes.node.contract import job_name
from farside.backends.kubernetes.pod_status import is_over, is_running
from farside.model.record import Record
from farside.model.status import State
from farside.state.discovered import is_discovered

_FETCHED_TTL = 600  # Seconds for which a Job stays once its ending has been fetched.


class CleanUp:
    """The clean-up after one job. It is safe to repeat."""

    def __init__(self, objects: JobObjects, record: Record) -> None:
        self._objects = objects
        self._record = record
        self._home = objects.home
        self._api = objects.api
        self._submitted = objects.submitted
        self._replica = objects.replica

    @property
    def _may_stay_warm(self) -> bool:
        return self._objects.is_guest or bool(self._record.spec.keep_warm)

    @property
    def _need(self) -> str:
        return needs.own_need(self._home, self._record.id)

    def run(self) -> None:
        with contextlib.suppress(Refused):  # Its objects go with the Job in any case.
            if not self._objects.is_guest:
                self._finish_announcement()
                self._delete_objects()
            self._release_volume()
        self._replica.mark_fetched()
        self._stop_following()

    def _finish_announcement(self) -> None:
        """Delete a Job that still waits to run, if whoever ended the job was cut off."""
        ending = self._replica.folder.progress().ended
        if not ending or ending.state == State.SUCCEEDED or self._objects.ran_in(ending.attempt):
            return
        if self._may_stay_warm and any(map(is_running, self._objects.leaders)):
            return  # Its pod may have a guest.
        job = latest_jobs(self._api, [self._record.id]).get(self._record.id)
        if job and not diagnosis.final_condition(job):
            ruling.announce(self._objects, ending, delete_jobs=True)

    def _delete_objects(self) -> None:
        """Its secrets go now. Its Job stays a little, for whoever wants to look at it."""
        names = {pod["metadata"]["labels"]["job-name"] for pod in self._objects.leaders}
        if not names and (job := self._objects.job):
            names = {job["metadata"]["name"]}
        self._api.delete(f"secrets/{job_name(self._record.id)}")

        folder = self._replica.folder
        has_sidecars = any(map(has_sidecar, self._objects.leaders))
        has_pods_that_stay = self._record.spec.node_count > 1 or has_sidecars
        if has_pods_that_stay and not is_discovered(folder):  # The submitter has yet to read them.
            farewell = needs.Farewell(ending=folder.progress().ended)
            needs.delete_jobs(self._api, self._home, self._record.id, farewell)

        ttl = _FETCHED_TTL if self._submitted.usual_ttl else self._submitted.ttl
        released = [needs.release_job(self._api, name, self._need, ttl) for name in names]
        if not any(released):  # Another computer may have deleted them.
            needs.delete_farewell(self._api, self._need)

    def _may_have_run(self) -> bool:
        progress = self._replica.folder.progress()
        has_begun = progress.attempt > 1 or progress.granted or self._objects.ran_in(1)
        return bool(has_begun) or self._objects.is_marked(1, UNREAD)

    def _release_volume(self) -> None:
        """Give back a volume that has nothing which is not here. Any other stays until `rm`."""
        volume = self._submitted.volume
        if not volume or (self._may_have_run() and not self._replica.has_everything()):
            return
        # While another computer needs it, it stays on record here for `rm`.
        if volumes.release(self._api, volume, self._need, may_be_warm=self._may_stay_warm):
            self._objects.update_submitted(self._submitted._replace(volume=None))

    def _stop_following(self) -> None:
        """Stop reading its pods' logs. A pod that stays warm may now be evicted."""
        host = self._submitted.host
        informer_for(self._api).guests.get(host, set()).discard(self._record.id)
        for pod in self._objects.leaders:
            if is_over(pod) or not self._may_stay_warm:
                self._objects.reader(pod).forget()
            else:
                name = pod["metadata"]["name"]
                disruption.release_if_idle(self._api, name, self._record.id, host)
