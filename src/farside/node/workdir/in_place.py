"""Finds the files that a local job wrote straight into the user's own folder."""

from __future__ import annotations

import contextlib
import os
import stat

from farside.model.errors import Error
from farside.model.patterns import Patterns
from farside.model.record import Record
from farside.node.workdir.baseline import walk
from farside.node.workdir.manifest import Manifest, path_from
from farside.node.workdir.provenance import Provenance
from farside.node.workdir.scan import file_entry
from farside.node.workdir.write_log import (
    WriteInterval,
    is_within,
    logged_writes,
    possible_spans_of,
    spans_of,
)
from farside.state.job_folder import WORK, WRITES, JobFolder

_NOT_WRITTEN_BY_JOBS = (".git", ".hg", ".idea", ".vscode", ".ipynb_checkpoints", "node_modules")


def is_tool_folder(path: str) -> bool:
    """Whether a folder is an environment, or belongs to git or an editor."""
    if os.path.basename(path) in _NOT_WRITTEN_BY_JOBS:
        return True
    return os.path.exists(f"{path}/pyvenv.cfg") or os.path.exists(f"{path}/conda-meta")


def written_in_place(home: str, record: Record) -> Manifest:
    """The files in the user's folder that changed while a local job ran, and not by another job.

    For a job with `outputs`, those that it names are left out: its own folder has them.
    """
    if record.code.copied:
        return {}
    outputs = Patterns(record.spec.outputs)
    changed = changed_in_place(home, record, Patterns(["."]), top=record.code.root)
    return {
        name: entry
        for name, entry in changed.items()
        if not outputs.match(path_from(record.cwd, name))
    }


def changed_in_place(home: str, record: Record, wanted: Patterns, top: str) -> Manifest:
    """Of the files below `top` that match, those that the job is taken to have written."""
    folder = JobFolder(f"{home}/jobs/{record.id}")
    spans = spans_of(folder)
    if not spans:
        return {}

    def skip(entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir(follow_symlinks=False):
            return False
        if not wanted.may_match_below(entry.path[len(top) + 1 :]):
            return True
        return entry.path == home or is_tool_folder(entry.path)

    changed = {
        top + path: found
        for path, found in walk(top, skip)
        if stat.S_ISREG(found.st_mode)
        and is_within(spans, found.st_ctime)
        and wanted.match(path[1:])
    }
    if not changed:
        return {}
    own = logged_writes(folder)
    others = _written_by_others(home, record.id, spans)
    provenance = Provenance(home)
    manifest = {}
    for path, found in changed.items():
        writer = provenance.writer_of(path)
        if writer:
            is_own = writer == record.id
        elif path in own:
            is_own = True
        else:  # A change to code is more likely the user's edit.
            is_own = path not in others and not path.endswith(".py")
        if is_own:
            manifest[WORK + path] = file_entry(found)
    return manifest


def _written_by_others(home: str, job: str, spans: list[WriteInterval]) -> set[str]:
    """The paths that other local jobs are known to have written, while this one ran or waited."""
    paths: set[str] = set()
    with os.scandir(f"{home}/jobs") as listing:
        others = [JobFolder(entry.path) for entry in listing if entry.name != job]
    for other in others:
        if not os.path.exists(other / WRITES):
            continue
        with contextlib.suppress(Error, OSError, KeyError):  # It is being removed.
            for theirs in possible_spans_of(other):
                if any(theirs.overlaps(own) for own in spans):
                    paths |= logged_writes(other)
    return paths
