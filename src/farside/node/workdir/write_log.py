"""What a local job is known to have written in the user's own folder, and when it ran."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from farside.model.frozen import SCRIPT_SUFFIXES, is_config_or_script
from farside.node.runner.launch import Launch
from farside.node.workdir.frozen import frozen_digests
from farside.state.files import append, json_lines, read_bytes, stamp, within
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


class Span(NamedTuple):
    """When an attempt ran, in seconds by the clock of the files."""

    began: float
    ended: float


def note_writes(launch: Launch) -> None:
    """At an attempt's end, record the configs and scripts that it wrote in the user's folder."""
    if launch.record.command and launch.has_own_directory:
        append(launch.folder / OPENS, b"".join(os.fsencode(e) + b"\0" for e in _redirects(launch)))
    if not launch.record.command and not os.access(launch.folder / WRITES, os.F_OK):
        return
    paths = logged_writes(launch.folder)
    if shown := set(_writes_in_command(launch)) - paths:
        append(launch.folder / WRITES, b"".join(os.fsencode(path) + b"\0" for path in shown))
    configs = [path for path in {*paths, *shown} if is_config_or_script(path)]
    if not configs:
        return
    from farside.node.workdir.provenance import Provenance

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


def only_appended_to(folder: JobFolder) -> set[str]:
    """The paths in a job's own directory that it is known to have opened only to append."""
    entries = os.fsdecode(read_bytes(folder / OPENS)).split("\0")[:-1]
    appended = {entry[1:] for entry in entries if entry[0] == "a"}
    return appended - {entry[1:] for entry in entries if entry[0] == "w"}


def _redirects(launch: Launch) -> Iterator[str]:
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
