"""Compares a local job's frozen files with the user's own, as they are now.

Every local job comes this way, so it imports little: what a runner has loaded slows each fork.
"""

from __future__ import annotations

import contextlib
import os
import time
from functools import lru_cache
from typing import NamedTuple

from farside.model.errors import Error
from farside.node.runner.launch import Launch
from farside.state.files import Stamp, is_settled, read_bytes, read_json, size_of, stamp, within
from farside.state.job_folder import JobFolder

# By path, the stamp at which a file was seen to have a digest. A runner serves many jobs.
_verified: dict[str, tuple[Stamp, str]] = {}


class Changes(NamedTuple):
    """The frozen files that are no longer as they were at the submit."""

    edited: set[str]  # The job is to read these as they were.
    upstream: set[str]  # An earlier job wrote these, so the job is to read them as they are.


@lru_cache(maxsize=8)
def _frozen_digests(root: str, manifest: str) -> dict[str, str]:
    digests = {}
    for folder, entries in read_json(manifest)["folders"].items():
        place = os.path.normpath(os.path.join(root, folder))
        for name, entry in entries.items():
            if "sha256" in entry and within(place, root):
                digests[os.path.join(place, name)] = entry["sha256"]
    return digests


def frozen_digests(launch: Launch) -> dict[str, str]:
    """The digests of the frozen files within the job's project, by full path."""
    code = launch.record.code
    return _frozen_digests(code.root, f"{launch.blobs}/{code.snapshot}")


def _is_as_frozen(path: str, digest: str, blobs: str) -> bool:
    """Whether a file has the contents of the blob with this digest."""
    began = time.time_ns()
    found = stamp(path)
    if _verified.get(path) == (found, digest):
        return True
    blob = stamp(f"{blobs}/{digest}")
    if not found or not blob or size_of(found) != size_of(blob):
        return False
    try:
        is_same = read_bytes(path) == read_bytes(f"{blobs}/{digest}")
    except OSError:
        return False
    if is_same and is_settled(found, began):
        _verified[path] = (found, digest)
    return is_same


def changes_since_submit(launch: Launch) -> Changes:
    digests = frozen_digests(launch)
    changed = [path for path in digests if not _is_as_frozen(path, digests[path], launch.blobs)]
    changes = Changes(edited=set(), upstream=set())
    if not changed:
        return changes
    from farside.node.workdir.provenance import Provenance
    from farside.state.digests import digest_of_file

    provenance = Provenance(launch.home)
    for path in changed:
        with contextlib.suppress(OSError):
            if digest_of_file(path) == digests[path]:  # It is the frozen copy that is damaged.
                continue
        writer = None if path.endswith(".py") else provenance.writer_of(path)
        if writer and _is_upstream(launch, writer, path):
            changes.upstream.add(path)
        else:
            changes.edited.add(path)
    return changes


def _is_upstream(launch: Launch, writer: str, path: str) -> bool:
    """Whether plain runs, in the order of their submits, would have shown the job this write."""
    record = launch.record
    if writer == record.id or writer in record.spec.after:
        return True
    if writer == launch.parent:  # It may write a config for each job that it submits.
        return False
    if _resumes_from(launch, writer):
        return True
    with contextlib.suppress(Error, OSError):
        writer_submitted = JobFolder(f"{launch.home}/jobs/{writer}").record().submitted
        written = os.stat(path).st_ctime
        return writer_submitted <= record.submitted <= written
    return False


def _resumes_from(launch: Launch, job: str) -> bool:
    """Whether the job resumes from another, directly or through jobs between them."""
    resumed = launch.record.spec.resume_from
    with contextlib.suppress(Error, OSError):
        while resumed:
            if resumed == job:
                return True
            resumed = JobFolder(f"{launch.home}/jobs/{resumed}").record().spec.resume_from
    return False
