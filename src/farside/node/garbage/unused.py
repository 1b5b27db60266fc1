"""Lists what a state folder has beside what is in use."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from farside.model.errors import Error
from farside.node.garbage.in_use import InUse
from farside.node.garbage.layout import (
    BLOBS,
    DRAFTS,
    ENVIRONMENTS,
    IMAGES,
    INDEX,
    INPUTS,
    JOB_ID,
    LAYERS,
    OWN_NAME,
    RECORDS,
    RUNTIME_BUNDLES,
    TRASH,
    TREE_CACHE,
    names_in,
)
from farside.node.garbage.sizes import file_stats
from farside.node.staging.venv import TOOL
from farside.node.workdir.provenance import WRITERS, jobs_named_in
from farside.state.cache_index import CACHE, CacheIndex
from farside.state.groups import read_group
from farside.state.home import SCRATCH_LINK, Home
from farside.state.job_folder import RECORD
from farside.state.job_index import RECORD_ERRORS, JobStore
from farside.state.segments import SEGMENTS

_WEB_INPUTS = f"{INPUTS}/web"
_BUCKET_INPUTS = f"{INPUTS}/buckets"
_BUCKET_OBJECTS = f"{_BUCKET_INPUTS}/objects"
_INPUT_FOLDERS = INPUTS, _WEB_INPUTS, f"{INPUTS}/git", _BUCKET_INPUTS


class Unused:
    """Lists what a home has beside what is in use, as paths from the home."""

    def __init__(self, home: Home, in_use: InUse) -> None:
        self._home = home
        self._in_use = in_use
        # What follows a digest's dot is its bytecode. A name that begins with a dot is a draft.
        self._blob_names = [
            name for name in names_in(home, BLOBS) if name.partition(".")[0] not in in_use.blobs
        ]

    def by_kind(self, own_bundle: str) -> dict[str, list[str]]:
        """Every kind's paths. `own_bundle` is the runtime bundle of the caller, and stays."""
        own_path = f"{RUNTIME_BUNDLES}/{own_bundle}"
        tops = ["", f"{SCRATCH_LINK}/"]  # Where the caches lie.
        images = [path for top in tops for path in self._in(top + IMAGES)]
        return {
            BLOBS: self._blobs(),
            ENVIRONMENTS: [path for top in tops for path in self._environments(top)],
            RUNTIME_BUNDLES: [path for path in self._in(RUNTIME_BUNDLES) if path != own_path],
            INPUTS: [path for top in tops for path in self._inputs(top)],
            LAYERS: self._in(LAYERS),
            IMAGES: [path for path in images if ".sif" in path or ".sqsh" in path],
            DRAFTS: self._drafts(),
            RECORDS: list(self._records()),
        }

    def _in(self, folder: str, pattern: str = OWN_NAME) -> list[str]:
        """The unused paths in one folder."""
        paths = (f"{folder}/{name}" for name in names_in(self._home, folder, pattern))
        return [path for path in paths if path not in self._in_use.paths]

    def _inodes(self, path: str) -> Iterator[int]:
        return (file.st_ino for file in file_stats(f"{self._home.path}/{path}"))

    def _blobs(self) -> list[str]:
        names = [name for name in self._blob_names if not name.startswith(".")]
        has_only_caches = all(name.startswith(TREE_CACHE) for name in names)
        if self._in_use.jobs and has_only_caches:
            return []
        return [f"{BLOBS}/{name}" for name in names]

    def _environments(self, top: str) -> list[str]:
        home = self._home.path
        folder = top + ENVIRONMENTS
        paths = [path for path in self._in(folder) if not os.path.exists(f"{home}/{path}/{TOOL}")]
        is_any_in_use = folder in self._in_use.paths
        if paths or not is_any_in_use:  # uv's cache links to all their files.
            paths += self._in(folder, r"\.cache")
        return paths

    def _inputs(self, top: str) -> list[str]:
        paths = [path for folder in _INPUT_FOLDERS for path in self._in(top + folder)]
        web = top + _WEB_INPUTS
        if web in self._in_use.paths:  # Keep its notes of what each URL gave last.
            paths = [path for path in paths if not re.fullmatch(rf"{web}/\w+\.json", path)]

        # An object from a bucket stays while an input in use has a hard link to it.
        linked: set[int] = set()
        for path in self._in_use.paths:
            if os.path.dirname(path) == top + _BUCKET_INPUTS:
                linked.update(self._inodes(path))
        for path in self._in(top + _BUCKET_OBJECTS):
            if linked.isdisjoint(self._inodes(path)):
                paths.append(path)
        return paths

    def _drafts(self) -> list[str]:
        """What was half written or half removed."""
        home = self._home
        paths = [f"{BLOBS}/{name}" for name in self._blob_names if name.startswith(".")]
        paths += self._in("tools", r"\.uv-.+\.part")
        paths += names_in(home, "", TRASH + "[0-9a-f]{12}")
        for id in names_in(home, "jobs", rf"{JOB_ID}(\.\d+)?"):
            if id not in self._in_use.queued and not os.path.lexists(home.job(id) / RECORD):
                paths.append(f"jobs/{id}")
        return paths

    def _records(self) -> Iterator[str]:
        """The files that are only about jobs that are gone, and the index if it lists any."""
        home = self._home
        jobs = self._in_use.jobs
        for name in names_in(home, "groups", rf"{JOB_ID}\.json"):
            with contextlib.suppress(Error, *RECORD_ERRORS):
                if jobs.isdisjoint(read_group(home, name.removesuffix(".json")).jobs):
                    yield f"groups/{name}"
        for folder in ("away", "watched", "held"):
            for id in names_in(home, folder, JOB_ID):
                if id not in jobs:
                    yield f"{folder}/{id}"
        for name in names_in(home, WRITERS, r"[0-9a-f]{24}\.json"):
            with contextlib.suppress(*RECORD_ERRORS):
                if jobs.isdisjoint(jobs_named_in(f"{home.path}/{WRITERS}/{name}")):
                    yield f"{WRITERS}/{name}"
        yield from self._cache_entries()
        yield from self._segments()
        if not jobs.issuperset(JobStore(home).indexed()):
            yield INDEX

    def _segments(self) -> Iterator[str]:
        """The segments to which no job has a link, or their folder if it has no other."""
        for fingerprint in names_in(self._home, SEGMENTS, "[0-9a-f]{32}"):
            folder = f"{SEGMENTS}/{fingerprint}"
            names = names_in(self._home, folder, ".+")
            paths = [f"{folder}/{name}" for name in names]
            unused = [path for path in paths if self._has_one_link(path)]
            yield from [folder] if unused == paths else unused

    def _has_one_link(self, path: str) -> bool:
        return all(file.st_nlink == 1 for file in file_stats(f"{self._home.path}/{path}"))

    def _cache_entries(self) -> Iterator[str]:
        """The cache's entries for jobs that are gone, or their folder if it has no other."""
        index = CacheIndex(self._home)
        for digest in names_in(self._home, CACHE, "[0-9a-f]{16,64}"):
            with contextlib.suppress(OSError):
                entries = index.entries(digest)
                unused = [entry for entry in entries if entry.job not in self._in_use.jobs]
                if unused == entries:
                    yield f"{CACHE}/{digest}"
                else:
                    yield from (f"{CACHE}/{digest}/{entry.number}" for entry in unused)
