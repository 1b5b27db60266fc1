"""Makes a sweep's jobs from the one that was packed when it was submitted."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from farside.backends.api import SetupResources
from farside.client.console import Relay
from farside.client.download import view_of
from farside.client.handle import Handle
from farside.client.placement import Placement
from farside.client.rerun import resubmit_options
from farside.client.submission import Submission
from farside.model.errors import DiskFull, Unreachable
from farside.model.record import Record
from farside.model.spec import Options
from farside.state import blobs
from farside.state.cache_index import NOTE, CacheNote
from farside.state.files import write_whole
from farside.state.gc_lock import submitting
from farside.state.job_folder import TEMPLATE_FUNCTION
from farside.state.job_index import JobStore
from farside.tuning.driver_site import DriverSite, RemoteDriverSite
from farside.tuning.import_trial import adopt
from farside.tuning.ledger import Run
from farside.tuning.trial_template import TrialTemplate, draft_of


class _TrialSubmission(Submission):
    """A submit by a driver, which follows the job itself and repeats a submit that is cut off."""

    def __init__(self, placement: Placement, setup_resources: SetupResources | None) -> None:
        super().__init__(placement)
        self._resources_of_driver = setup_resources

    def _watch(self, jobs: Sequence[Record]) -> None:
        """Start no watcher: the driver looks after its trials, and a watcher would end with it."""

    def _setup_resources(self, job: Record, relay: Relay) -> SetupResources:
        return self._resources_of_driver or super()._setup_resources(job, relay)

    def _withdraw(self, handles: list[Handle], sent: int, remove: Callable[[str], None]) -> None:
        """Take back a failed submit, unless it was cut off, by a lost link or a full disk.

        Such a one is repeated, so it must not be cancelled meanwhile.
        """
        problem = sys.exc_info()[1]
        if not isinstance(problem, (Unreachable, DiskFull)):
            super()._withdraw(handles, sent, remove)


class TrialFactory:
    """Places, starts and finds the jobs of one sweep's trials."""

    def __init__(self, template: TrialTemplate, site: DriverSite) -> None:
        self._template = template.record
        self._unstored_blobs = template.blobs
        self._cache_note = template.cache
        self._site = site
        self._store = JobStore(site.home)
        if template.function:
            write_whole(site.folder / TEMPLATE_FUNCTION, [template.function])

    def find(self, run: Run) -> Handle | None:
        """A trial's job, if it has one."""
        home = self._site.home
        if run.placed and not self._store.exists(run.job):  # An earlier pod submitted it.
            placement = self.place(budget=None, predecessor=None)
            adopt(home, run, self._template_at(placement), self._site.folder)
        if not self._store.exists(run.job):
            return None
        return Handle(home, self._store.record(run.job))

    def _template_at(self, placement: Placement) -> Record:
        url = placement.url_of(placement.offer)
        return replace(
            self._template, url=url, options=placement.options, external=placement.external
        )

    def place(self, budget: float | None, predecessor: Run | None) -> Placement:
        """Choose where a trial runs. It starts with the files of its predecessor, if that left any.

        Raises `Unsatisfiable` if the budget starts no machine.
        """
        options: Options = {
            **resubmit_options(self._template),
            "after": self._template.spec.after or None,
            "budget": budget,
        }
        earlier_job = self.find(predecessor) if predecessor else None
        if earlier_job and _has_left_files(earlier_job):
            options = {**options, "resume_from": earlier_job.id}
        placement = self._site.place(options)
        if budget:  # Only the request shows whether that is enough.
            trial = replace(self._template, options=placement.options)
            placement.backend.plan([trial], placement.offer)
        return placement

    def start(self, run: Run, placement: Placement) -> Handle:
        """Store and queue a trial's job, unless the cache has one. Safe to repeat."""
        if self._cache_note is None or self.find(run):
            return self._start(run, placement, note=None)
        from farside.tuning.trial_cache import TrialCache

        is_local = not isinstance(self._site, RemoteDriverSite)
        cache = TrialCache(self._cache_note, reads_inputs_afresh=is_local)
        return cache.find_or_start(run, placement, partial(self._start, run, placement))

    def _start(self, run: Run, placement: Placement, note: CacheNote | None) -> Handle:
        home = self._site.home
        record, files, links = draft_of(run, self._template_at(placement), self._site.folder)
        if note:
            files[NOTE] = [note.to_bytes()]
        if existing := self.find(run):
            record = existing.record
            offered_urls = [placement.url_of(offer) for offer in placement.offers]
            if record.url not in offered_urls:
                return existing  # Its machine does not answer; waiting for the job will tell.
        elif os.path.exists(home.job(run.job).path):
            self._store.remove(run.job)  # A folder with no record: storing it was cut off.

        with submitting(home):
            # No sooner, since `gc` keeps only the blobs that a job has.
            for data in self._unstored_blobs:
                blobs.put(home, data)
            submission = _TrialSubmission(placement, self._site.setup_resources())
            (handle,) = submission.start([(record, files, links)])
        self._unstored_blobs = ()
        return handle


def _has_left_files(job: Handle) -> bool:
    """Whether a job has ended, with files that another could start from."""
    if not job.status().state.final:
        return False
    return bool(view_of(job, everything=False).everything())
