"""Local jobs that run in the user's own folder: when one may, and what it wrote there."""

from __future__ import annotations

import contextlib
import math
import os
import re
import stat
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from farside.model.errors import Error
from farside.model.frozen import SCRIPT_SUFFIXES, is_config_or_script
from farside.model.patterns import Patterns
from farside.model.record import Code, Record
from farside.runner.blobs import digest_of_file
from farside.runner.copy import snapshot_files
from farside.runner.files import (
    Stamp,
    append,
    json_lines,
    read_bytes,
    settled,
    stamp,
    within,
)
from farside.runner.folder import (
    AGENT_EVENTS,
    RUNNER_EVENTS,
    WORK,
    WRITES,
    JobFolder,
    brief_events,
    in_attempt,
)
from farside.runner.launch import Launch
from farside.runner.workdir.baseline import walk
from farside.runner.workdir.manifest import Manifest, path_from
from farside.runner.workdir.provenance import Provenance
from farside.runner.workdir.scan import file_entry

# How a shell, or another language than Python, names a file that it writes.
_NAME = r"""["']?([\w./-]+)["']?"""
_WRITING = (
    rf"(?:>|\btee(?: -a)?\s|\s-o\s|--out[\w-]*[\s=])\s*{_NAME}",
    rf"\b(?:cp|mv|sed)\s.*\s{_NAME}\s*$",
    r"""\b(?:write|save|dump)[\w.]*\(.*?["']([\w./-]+)["']""",
)
_NOT_WRITTEN_BY_JOBS = (".git", ".hg", ".idea", ".vscode", ".ipynb_checkpoints", "node_modules")

_digests: dict[str, tuple[Stamp, str]] = {}  # A runner serves many jobs, of the same few projects.


class Changes(NamedTuple):
    """The frozen files that are no longer as they were at the submit."""

    edited: set[str]  # The job is to read these as they were.
    upstream: set[str]  # An earlier job wrote these, so the job is to read them as they are.


class Span(NamedTuple):
    """When an attempt ran, in seconds by the clock of the files."""

    began: float
    ended: float


def is_tool_folder(path: str) -> bool:
    """Whether a folder is an environment, or belongs to git or an editor."""
    if os.path.basename(path) in _NOT_WRITTEN_BY_JOBS:
        return True
    return os.path.exists(f"{path}/pyvenv.cfg") or os.path.exists(f"{path}/conda-meta")


@lru_cache(maxsize=8)
def _frozen_digests(root: str, snapshot: str, blobs: str) -> dict[str, str]:
    files = snapshot_files(Code(root, snapshot), blobs)
    return {
        path: entry["sha256"]
        for path, entry in files.items()
        if "sha256" in entry and within(path, root)
    }


def frozen_digests(launch: Launch) -> dict[str, str]:
    """The digests of the frozen files within the job's project, by full path."""
    code = launch.record.code
    return _frozen_digests(code.root, code.snapshot, launch.blobs)


def _digest_now(path: str) -> str | None:
    began = time.time_ns()
    found = stamp(path)
    if path in _digests and _digests[path][0] == found:
        return _digests[path][1]
    try:
        digest = digest_of_file(path)
    except OSError:
        return None
    if found and settled(found, began):
        _digests[path] = found, digest
    return digest


def changes_since_submit(launch: Launch) -> Changes:
    changes = Changes(set(), set())
    provenance = Provenance(launch.home)
    for path, digest in frozen_digests(launch).items():
        if _digest_now(path) == digest:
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
    with contextlib.suppress(Error, OSError):
        submitted = JobFolder(f"{launch.home}/jobs/{writer}").record().submitted
        return submitted <= record.submitted <= os.stat(path).st_ctime
    return False


def note_writes(launch: Launch) -> None:
    """At an attempt's end, record the configs and scripts that it wrote in the user's folder."""
    paths = logged_writes(launch.folder)
    if shown := set(_writes_in_command(launch)) - paths:
        append(launch.folder / WRITES, b"".join(os.fsencode(path) + b"\0" for path in shown))
    configs = [path for path in {*paths, *shown} if is_config_or_script(path)]
    if not configs:
        return
    spans = spans_of(launch.folder)
    provenance = Provenance(launch.home)
    with provenance.updating():
        for path in configs:
            found = stamp(path)
            if found and is_within(spans, found[0] / 1e9):
                provenance.note(path, launch.record.id)


def logged_writes(folder: JobFolder) -> set[str]:
    """The paths that the job's Pythons opened for writing. `sitecustomize.py` logs them."""
    return set(os.fsdecode(read_bytes(folder / WRITES)).split("\0")[:-1])


def _writes_in_command(launch: Launch) -> Iterator[str]:
    """The paths that the job's command, or a script that it names, is seen to write."""
    cwd = launch.record.cwd
    text = " ".join(launch.record.command or ())
    for word in re.findall(r"[\w./-]+", text):
        digest = frozen_digests(launch).get(os.path.normpath(os.path.join(cwd, word)))
        if digest and word.endswith(SCRIPT_SUFFIXES):
            text += "\n" + read_bytes(f"{launch.blobs}/{digest}").decode(errors="replace")
    for statement in re.split(r"[;&|\n]", text):
        for form in _WRITING if "." in statement else ():
            for name in re.findall(form, statement[:1000]):
                path = os.path.normpath(os.path.join(cwd, name))
                if within(path, launch.record.code.root):
                    yield path


def spans_of(folder: JobFolder) -> list[Span]:
    spans = []
    for attempt in range(1, folder.progress().attempt + 1):
        events = {}
        for file in (AGENT_EVENTS, RUNNER_EVENTS):
            lines = json_lines(brief_events(read_bytes(folder / in_attempt(attempt, file))))
            events.update({event.get("event"): event for event in lines})
        if began := events.get("started", {}).get("file_time"):
            spans.append(Span(began, events.get("ended", {}).get("time", math.inf)))
    return spans


def is_within(spans: list[Span], moment: float) -> bool:
    return any(span.began <= moment <= span.ended for span in spans)


def written_in_place(home: str, record: Record) -> Manifest:
    """The files in the user's folder that changed while a local job ran, and not by another job.

    For a job with `outputs`, those that it names are left out: its own folder has them.
    """
    if record.code.copied:
        return {}
    outputs = Patterns(record.spec.outputs)
    found = changed_in_place(home, record, Patterns(["."]), top=record.code.root)
    return {name: e for name, e in found.items() if not outputs.match(path_from(record.cwd, name))}


def changed_in_place(home: str, record: Record, wanted: Patterns, top: str) -> Manifest:
    """Of the files below `top` that match, those that the job is taken to have written."""
    folder = JobFolder(f"{home}/jobs/{record.id}")
    if not (spans := spans_of(folder)):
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
        else:
            is_own = path in own or not (path in others or path.endswith(".py"))
        if is_own:
            manifest[WORK + path] = file_entry(found)
    return manifest


def _written_by_others(home: str, job: str, spans: list[Span]) -> set[str]:
    """The paths that other local jobs are known to have written, while this one ran or waited."""
    paths: set[str] = set()
    with os.scandir(f"{home}/jobs") as listing:
        others = [JobFolder(entry.path) for entry in listing if entry.name != job]
    for other in others:
        if not os.path.exists(other / WRITES):
            continue
        with contextlib.suppress(Error, OSError, KeyError):  # It is being removed.
            for theirs in spans_of(other):
                if any(theirs.began <= own.ended and own.began <= theirs.ended for own in spans):
                    paths |= logged_writes(other)
    return paths
