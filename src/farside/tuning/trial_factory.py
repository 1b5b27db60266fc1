"""Makes a sweep's jobs from the one that was packed when it was submitted."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from farside.backends.api import SetupResources
from farside.client.console import Relay
from farside.client.download import view_of
from farside.client.handle import Handle
from farside.client.placement import Placement
from farside.client.submission import Submission, as_asked
from farside.model.errors import Unreachable
from farside.model.record import Record
from farside.model.spec import Options
from farside.state import blobs
from farside.state.files import write_whole
from farside.state.gc_lock import submitting
from farside.state.job_folder import PATTERN_FUNCTION
from farside.state.job_index import JobStore
from farside.tuning.driver_site import DriverSite
from farside.tuning.import_trial import adopt
from farside.tuning.ledger import Run
from farside.tuning.trial_template import TrialTemplate, draft_of


class _FromDriver(Submission):
    def __init__(self, placement: Placement, setup_resources: SetupResources | None) -> None:
        super().__init__(placement)
        self._given = setup_resources

    def _watch(self, jobs: Sequence[Record]) -> None:
        """The driver looks after them. A watcher that it started would end with it."""

    def _setup_resources(self, job: Record, relay: Relay) -> SetupResources:
        return self._given or super()._setup_resources(job, relay)

    def _withdraw(self, handles: list[Handle], sent: int, remove: Callable[[str], None]) -> None:
        """A submit that was cut off is repeated, so it must not be cancelled meanwhile."""
        if not isinstance(sys.exc_info()[1], Unreachable):
            super()._withdraw(handles, sent, remove)


class TrialFactory:
    def __init__(self, pattern: TrialTemplate, post: DriverSite) -> None:
        self._record, self._post, self._store = pattern.record, post, JobStore(post.home)
        self._blobs = pattern.blobs
        if pattern.function:
            write_whole(post.folder / PATTERN_FUNCTION, [pattern.function])

    def find(self, run: Run) -> Handle | None:
        home, store = self._post.home, self._store
        if run.placed and not store.exists(run.job):  # An earlier pod submitted it.
            adopt(home, run, self._pattern_at(self.place(None, None)), self._post.folder)
        return Handle(home, store.record(run.job)) if store.exists(run.job) else None

    def _pattern_at(self, at: Placement) -> Record:
        return replace(self._record, url=at.url_of(at.offer), options=at.options)

    def place(self, budget: float | None, earlier: Run | None) -> Placement:
        """With the files of an `earlier` trial, if it left any."""
        record = self._record
        options: Options = {
            **as_asked(record),
            "after": record.spec.after or None,
            "budget": budget,
        }
        old = earlier and self.find(earlier)
        if old and old.status().state.final and view_of(old, everything=False).everything():
            options = {**options, "resume_from": old.id}
        at = self._post.place(options)
        if budget:  # Raises `Unsatisfiable` if that starts no machine.
            at.backend.plan([replace(record, options=at.options)], at.offer)
        return at

    def start(self, run: Run, at: Placement) -> Handle:
        """Safe to repeat, as a backend's `start` is."""
        record, files, links = draft_of(run, self._pattern_at(at), self._post.folder)
        if begun := self.find(run):
            record = begun.record
            same = [offer for offer in at.offers if at.url_of(offer) == record.url]
            if not same:  # Its machine does not answer; waiting for the job will tell.
                return begun
        elif os.path.exists(self._post.home.job(run.job).path):
            self._store.remove(run.job)
        with submitting(self._post.home):
            for data in self._blobs:  # No sooner, since `gc` keeps only those that a job has.
                blobs.put(self._post.home, data)
            (handle,) = _FromDriver(at, self._post.setup_resources()).start(
                [(record, files, links)]
            )
        self._blobs = ()
        return handle
