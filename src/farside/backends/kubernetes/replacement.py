"""Gives a job a new Job, when the old one cannot give more memory or has miscounted attempts."""

from __future__ import annotations

import os

from farside.backends.kubernetes import needs
from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.jobs import first_attempt, without_identity
from farside.backends.kubernetes.manifest import owner_reference, set_attempts
from farside.backends.kubernetes.node.contract import JOB_LABEL, job_name
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.model.debug_log import debug
from farside.model.record import Record
from farside.state.files import append, discard
from farside.state.job_folder import JobFolder, in_attempt

_UNDER_WAY = "replacing"  # An empty file in the attempt's folder, until the old Job is deleted.


class JobReplacement:
    """The change to a Job that begins with `attempt`. One that is cut off can be finished."""

    def __init__(
        self, api: Api, folder: JobFolder, record: Record, submitted: SubmitRecord, attempt: int
    ) -> None:
        self._api = api
        self._folder = folder
        self._record = record
        self._submitted = submitted
        self._attempt = attempt
        self._mark = folder / in_attempt(attempt, _UNDER_WAY)

    def replace(self, old: Json) -> None:
        overrides = self._folder.progress().overrides
        manifest = without_identity(old)
        set_attempts(manifest, self._record, first_attempt=self._attempt, overrides=overrides)
        debug(f"job {self._record.id}: replacing its Job, for attempt {self._attempt}")
        self._folder.make(in_attempt(self._attempt))
        append(self._mark, b"")
        self._hand_over(old, self._api.create("jobs", manifest))

    def is_half_done(self) -> bool:
        """Whether the new Job is there, and the old one still is too."""
        return os.path.exists(self._mark) and len(self._jobs()) > 1

    def finish(self) -> None:
        jobs = self._jobs()
        for old in jobs[:-1]:
            self._hand_over(old, new=jobs[-1])

    def _jobs(self) -> list[Json]:
        return sorted(self._api.select("jobs", JOB_LABEL, [self._record.id]), key=first_attempt)

    def _hand_over(self, old: Json, new: Json) -> None:
        """Give the new Job what the old one owns, and delete that."""
        owned = [f"secrets/{secret}" for secret in self._submitted.secrets]
        if self._record.spec.node_count > 1:
            owned.append(f"services/{job_name(self._record.id)}")
        for path in owned:
            self._api.patch(path, {"metadata": {"ownerReferences": [owner_reference(new)]}})

        def pass_on(old_needs: set[str]) -> None:
            for need in old_needs - set(needs.needs_on(new)):
                needs.set_need(self._api, f"jobs/{new['metadata']['name']}", need, is_needed=True)

        needs.delete_job(self._api, old, pass_on)
        discard(self._mark)
