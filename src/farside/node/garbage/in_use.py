"""Finds what the jobs and processes of a state folder still need."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from farside.model.attachments import VALUE_PATH, is_remote, job_reference
from farside.model.errors import Error
from farside.model.record import Code, Record
from farside.node.garbage.layout import (
    BLOBS,
    ENVIRONMENTS,
    IMAGES,
    INPUTS,
    RUNTIME_BUNDLES,
    names_in,
)
from farside.node.staging.inputs.jobs import cache_entry
from farside.state import gc_lock
from farside.state.blobs import digest_of
from farside.state.delivery import Delivery
from farside.state.files import read_bytes, read_json, within
from farside.state.home import Home
from farside.state.job_folder import RECORD
from farside.state.job_index import RECORD_ERRORS


def queue_entries_in(home: Home) -> dict[str, str]:
    """The path of each job's queue entry, whichever of the hosts that share the home has it."""
    entries = {}
    for host in ("hosts/*", "cluster"):
        for path in glob.glob(f"{glob.escape(home.path)}/{host}/queue/*"):
            entries[os.path.basename(path)] = path
    return entries


def _staging_in(queue_entry: str) -> dict[str, Any]:
    """The stored fields of a queue entry's `Staging`. Empty if it has none, or cannot be read."""
    try:
        return read_json(queue_entry)["staging"] or {}
    except RECORD_ERRORS:
        return {}


class InUse:
    """What a home's jobs and processes need, leaving out the jobs in `without`."""

    def __init__(self, home: Home, without: Collection[str]) -> None:
        self._home = home
        self._bulk = home.bulk
        self._listings_read: set[str] = set()
        self.jobs: set[str] = set()
        self.blobs: set[str] = set()
        self.paths: set[str] = set()  # From the home, with the folders above them.
        self.whole_kinds: dict[str, str] = {}  # Kinds of which any may be needed, and why.
        # Every job that has a queue entry, with that entry's staging.
        self.queued = {id: _staging_in(path) for id, path in queue_entries_in(home).items()}
        self._mark_jobs(without)
        self._mark_processes()

    def _keep_kinds(self, why: str, *kinds: str) -> None:
        self.whole_kinds.update(dict.fromkeys(kinds, why))

    def _keep_paths(self, *paths: object) -> None:
        """Keep each value that is a path in the home, with the folders above it."""
        for path in paths:
            if not isinstance(path, str):
                continue
            if self._bulk != self._home.path and within(path, self._bulk):
                path = self._home.scratch_link + path.removeprefix(self._bulk)
            if within(path, self._home.path):
                parts = os.path.relpath(path, self._home.path).split("/")
                for depth in range(1, len(parts) + 1):
                    self.paths.add("/".join(parts[:depth]))

    def _keep_listing(self, digest: str | None, field: str) -> list[Any]:
        """Keep a blob that names others, and return its entries unless it was read before."""
        if not digest or digest in self._listings_read:
            return []
        self._listings_read.add(digest)
        self.blobs.add(digest)
        data = read_bytes(f"{self._home.blobs}/{digest}")
        return list(json.loads(data)[field].values()) if data else []

    def _mark_jobs(self, without: Collection[str]) -> None:
        home = self._home
        if not os.path.isdir(f"{home.path}/jobs"):
            return
        for id in os.listdir(f"{home.path}/jobs"):
            if id.partition(".")[0] in without:  # ID.NODE is one host's part of the job ID.
                continue
            try:
                self._mark_job(id, home.job(id).record())
            except (Error, AttributeError, *RECORD_ERRORS):
                if os.path.lexists(home.job(id) / RECORD):
                    self.jobs.add(id)
                    why = f"job {id} cannot be read; `farside rm {id}` removes it"
                    self._keep_kinds(why, BLOBS, ENVIRONMENTS, INPUTS, IMAGES)

    def _mark_job(self, id: str, job: Record) -> None:
        self.jobs.add(id)
        folder = self._home.job(id)
        sources: list[str] = []
        for record in (job, *folder.trial_templates()):  # With the jobs that this one will make.
            self._mark_code(record.code)
            sources += record.options.get("inputs", {}).values()
        for source in sources:  # The cache of each input's digests.
            self.blobs.add(f"data-{digest_of(os.fsencode(source))}")
        self._keep_paths(*sources)

        granted = folder.progress().granted or {}
        staging = self.queued.get(id, {})
        self._mark_staged(staging, granted.get("staged", {}))
        if id in self.queued:
            self._mark_values(sources)
        if job.external and (id in self.queued or self._home.is_away(id)):
            delivery = Delivery.read(folder) or Delivery()
            self._keep_paths(*delivery.inputs.values())
            self._mark_staged({"sent": delivery.sent}, {})
        if staging and not granted:  # Only its agent knows what has been made for it.
            self._keep_kinds(f"job {id} has yet to start", *_kinds_staged_for(job, sources))

    def _mark_values(self, sources: Sequence[str]) -> None:
        """Keep the cached copies of values. A runner makes those, so no grant names them."""
        for job, path in filter(None, map(job_reference, sources)):
            if path == VALUE_PATH:
                for is_linked in (False, True):
                    self._keep_paths(cache_entry(self._home, job, path, is_linked=is_linked))

    def _mark_code(self, code: Code) -> None:
        for files in self._keep_listing(code.snapshot, "folders"):
            self.blobs.update(entry["sha256"] for entry in files.values() if "sha256" in entry)
        self.blobs.update(self._keep_listing(code.environment, "wheels"))

    def _mark_staged(self, staging: dict[str, Any], staged: dict[str, Any]) -> None:
        """Keep what the stored fields of a job's `Staging` and `Staged` name."""
        inputs = [*staged.get("inputs", {}).values(), *staged.get("linked", ())]
        self._keep_paths(*inputs, staged.get("environment"), staged.get("image"))
        self._keep_paths(staging.get("kit"))
        # An input that was sent is laid out in a folder that has its listing's digest as a name.
        laid_out = re.findall(r"/inputs/([0-9a-f]{64})/", "\n".join(inputs))
        for listing in (*staging.get("sent", {}).values(), *laid_out):
            self.blobs.update(digest for digest, _ in self._keep_listing(listing, "files"))

    def _mark_processes(self) -> None:
        """Keep the environments and runtime bundles that processes, such as warm ones, run from."""
        for path in glob.glob("/proc/[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                self._keep_paths(*os.fsdecode(read_bytes(path)).split("\0"))
        for mark in gc_lock.gc_lock_of(self._home).marks():
            if not mark.live:
                continue
            self.paths.add(f"{RUNTIME_BUNDLES}/{mark.about}")
            if mark.kind == gc_lock.AGENT and not mark.here:
                self._keep_kinds("another host may have warm interpreters", ENVIRONMENTS)
        if names_in(self._home, "cluster/idle", ".+"):
            why = "an allocation is being kept warm"
            self._keep_kinds(why, ENVIRONMENTS, RUNTIME_BUNDLES, IMAGES)
        # A runner goes on with the runtime bundle of the agent that started it.
        if self.queued:
            self._keep_kinds("a job has not ended", RUNTIME_BUNDLES)


def _kinds_staged_for(job: Record, sources: Sequence[str]) -> list[str]:
    """The kinds of thing that staging may make for a job whose inputs have these sources."""
    kinds = []
    if job.code.environment or job.code.copied or any(map(is_remote, sources)):
        kinds.append(ENVIRONMENTS)
    if sources:
        kinds.append(INPUTS)
    if job.spec.image:
        kinds.append(IMAGES)
    return kinds
