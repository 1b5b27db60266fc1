"""What a local job is known to have written in the user's own folder, and when it ran."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from farside.model.frozen import SCRIPT_SUFFIXES, is_config_or_script
from farside.node.runner.launch import Launch
from farside.node.workdir.frozen import frozen_digests
from farside.state.files import append, ctime_ns_of, json_lines, read_bytes, stamp, within
from farside.state.job_folder import (
    AGENT_EVENTS,
    OPENS,
    RUNNER_EVENTS,
    WRITES,
    JobFolder,
    brief_events,
    in_attempt,
)

# How a shell, or another language than Python, names a file that it writes.
_NAME = r"""["']?([\w./-]+)["']?"""
_WRITING = (
    rf"(?:>|\btee(?: -a)?\s|\s-o\s|--out[\w-]*[\s=])\s*{_NAME}",
    rf"\b(?:cp|mv|sed)\s.*\s{_NAME}\s*$",
    r"""\b(?:write|save|dump)[\w.]*\(.*?["']([\w./-]+)["']""",
)
_LONGEST_STATEMENT = 1000  # Characters that are searched for those.


class WriteInterval(NamedTuple):
    """When an attempt ran, in seconds by the clock of the files."""

    began: float
    ended: float

    def overlaps(self, other: WriteInterval) -> bool:
        return self.began <= other.ended and other.began <= self.ended


def append_entries(path: str, entries: Iterable[str]) -> None:
    """Add to a file in which each entry is followed by a NUL."""
    append(path, b"".join(os.fsencode(entry) + b"\0" for entry in entries))


def read_entries(path: str) -> list[str]:
    *entries, _unfinished = os.fsdecode(read_bytes(path)).split("\0")
    return entries


def note_writes(launch: Launch) -> None:
    """At an attempt's end, record the configs and scripts that it wrote in the user's folder."""
    if launch.record.command and launch.has_own_directory:
        append_entries(launch.folder / OPENS, redirects(launch))
    if not launch.record.command and not os.access(launch.folder / WRITES, os.F_OK):
        return
    logged = logged_writes(launch.folder)
    unlogged = set(_writes_in_command(launch)) - logged
    if unlogged:
        append_entries(launch.folder / WRITES, unlogged)
    configs = [path for path in logged | unlogged if is_config_or_script(path)]
    if not configs:
        return
    from farside.node.workdir.provenance import Provenance

    spans = spans_of(launch.folder)
    provenance = Provenance(launch.home)
    with provenance.updating():
        for path in configs:
            found = stamp(path)
            if found and is_within(spans, ctime_ns_of(found) / 1e9):
                provenance.note(path, launch.record.id)


def logged_writes(folder: JobFolder) -> set[str]:
    """The paths that the job's Pythons opened for writing. `sitecustomize.py` logs them."""
    return set(read_entries(folder / WRITES))


def only_appended_to(folder: JobFolder) -> set[str]:
    """The paths in a job's own directory that it is known to have opened only to append."""
    entries = read_entries(folder / OPENS)  # Each is "a" or "w", and then a path.
    appended = {entry[1:] for entry in entries if entry[0] == "a"}
    rewritten = {entry[1:] for entry in entries if entry[0] == "w"}
    return appended - rewritten


def redirects(launch: Launch) -> Iterator[str]:
    """The entries of `opens` for what the job's command does with `>>` and `>`."""
    for statement in statements_of(launch):
        for arrows, name in re.findall(rf"(>>?)\s*{_NAME}", statement):
            how = "a" if arrows == ">>" else "w"
            yield how + os.path.normpath(os.path.join(launch.record.cwd, name))


def statements_of(launch: Launch) -> list[str]:
    """The job's command and the scripts that it names, roughly split as a shell would."""
    cwd = launch.record.cwd
    text = " ".join(launch.record.command or ())
    for word in re.findall(r"[\w./-]+", text):
        digest = frozen_digests(launch).get(os.path.normpath(os.path.join(cwd, word)))
        if digest and word.endswith(SCRIPT_SUFFIXES):
            text += "\n" + read_bytes(f"{launch.blobs}/{digest}").decode(errors="replace")
    return re.split(r"[;&|\n]", text)


def _writes_in_command(launch: Launch) -> Iterator[str]:
    """The paths that the job's command, or a script that it names, is seen to write."""
    cwd = launch.record.cwd
    for statement in statements_of(launch):
        if "." not in statement:
            continue
        for form in _WRITING:
            for name in re.findall(form, statement[:_LONGEST_STATEMENT]):
                path = os.path.normpath(os.path.join(cwd, name))
                if within(path, launch.record.code.root):
                    yield path


def spans_of(folder: JobFolder) -> list[WriteInterval]:
    """When each of a job's attempts ran. One that still runs ends at infinity."""
    return [span for span in possible_spans_of(folder) if span.began]


def possible_spans_of(folder: JobFolder) -> list[WriteInterval]:
    """When each attempt may have run. One with no start on record, or a damaged one, began at 0."""
    spans = []
    for attempt in range(1, folder.progress().attempt + 1):
        events = {}
        for file in (AGENT_EVENTS, RUNNER_EVENTS):
            lines = json_lines(brief_events(read_bytes(folder / in_attempt(attempt, file))))
            events.update({event.get("event"): event for event in lines})
        began = events.get("started", {}).get("file_time", 0)
        ending = events.get("ended", {})
        ended = ending.get("file_time") or ending.get("time", math.inf)  # 0.1.0 has only `time`.
        spans.append(WriteInterval(began, ended))
    return spans


def is_within(spans: list[WriteInterval], moment: float) -> bool:
    return any(span.began <= moment <= span.ended for span in spans)
