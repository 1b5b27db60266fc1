"""Finds the files that a job is writing, and notes those that it was writing when it was killed."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from farside.node.runner.processes import all_pids, read_proc
from farside.node.workdir.manifest import AREAS, area_of, is_log
from farside.state.files import append, discard, json_line, json_lines, read_bytes
from farside.state.job_folder import TORN, WORK, JobFolder


class Kill(NamedTuple):
    """How an attempt was killed."""

    time_ns: int
    out_of_memory: bool
    open_files: list[str]
    lost_its_runner: bool  # So that nobody saw which files were open.


def open_for_writing(folder: JobFolder) -> dict[str, bool]:
    """By the name of each such file of a job's folder, whether it is only appended to."""
    top = os.path.realpath(folder.files)
    found: dict[str, bool] = {}
    for pid in all_pids():
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:  # It has ended, or is another user's.
            continue
        for descriptor in descriptors:
            name = _name_of(f"/proc/{pid}/fd/{descriptor}", top)
            if not name:
                continue
            flags = _open_flags(pid, descriptor)
            if flags & os.O_ACCMODE != os.O_RDONLY:
                appends = bool(flags & os.O_APPEND)
                found[name] = appends and found.get(name, True)
    return found


def paths_being_written() -> set[str]:
    """The paths that any of this user's processes has open for writing. Empty off Linux."""
    paths = set()
    for pid in all_pids():
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    path = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                    if path.startswith("/") and _open_flags(pid, descriptor) & os.O_ACCMODE:
                        paths.add(path)
    return paths


def _open_flags(pid: int, descriptor: str) -> int:
    """The flags with which a process opened a file. One that it has closed counts as only read."""
    flags = re.search(rb"flags:\s*(\d+)", read_proc(pid, f"fdinfo/{descriptor}"))
    return int(flags[1], 8) if flags else os.O_RDONLY


def _name_of(descriptor: str, top: str) -> str | None:
    """The name of an open file, if it is one of those of the job folder `top`."""
    with contextlib.suppress(OSError):
        path = os.readlink(descriptor)
        if path.startswith(f"{top}/"):
            name = path[len(top) + 1 :]
            return name if area_of(name) in AREAS else None
        # A container has the working directory at the project's own path.
        own = f"{top}/{WORK}{path}"
        if path.startswith("/") and os.path.samefile(own, descriptor):
            is_through_link = os.path.realpath(own) != own  # As a local job's leads to anyone's.
            return None if is_through_link else WORK + path
    return None


def note_open_files(folder: JobFolder, attempt: str) -> None:
    """Record the files that a job is writing, before a signal that may kill it.

    `attempt` is the attempt's folder.
    """
    with contextlib.suppress(OSError):
        writing = open_for_writing(folder)
        names = [name for name, appends in writing.items() if not appends and not is_log(name)]
        if names:
            append(f"{attempt}/{TORN}", json_line({"open": sorted(names)}))


def note_ending(attempt: str, *, killed: bool, out_of_memory: bool) -> list[str]:
    """Record whether a job was killed, and return the files that it may have left half written."""
    with contextlib.suppress(OSError):
        if killed or out_of_memory:
            append(f"{attempt}/{TORN}", json_line({"time": time.time_ns(), "full": out_of_memory}))
        else:
            discard(f"{attempt}/{TORN}")
    kill = read_kill(attempt)
    return kill.open_files if kill else []


def note_lost_runner(attempt: str) -> None:
    """Record that a job has died with its runner, which could not say what it was writing."""
    with contextlib.suppress(OSError):
        append(f"{attempt}/{TORN}", json_line({"time": time.time_ns(), "lost": True}))


def read_kill(attempt: str) -> Kill | None:
    """How the attempt with this folder was killed. None for one that ended by itself."""
    notes = json_lines(read_bytes(f"{attempt}/{TORN}"))
    if not notes:
        return None
    return Kill(
        time_ns=notes[-1].get("time") or time.time_ns(),
        out_of_memory=notes[-1].get("full", False),
        open_files=sorted({name for note in notes for name in note.get("open", ())}),
        lost_its_runner=notes[-1].get("lost", False),
    )
