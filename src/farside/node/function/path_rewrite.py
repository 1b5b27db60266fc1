"""Points a function's paths into the project at the job's own directory, where it has one."""

from __future__ import annotations

import json
import linecache
import os
from functools import cache
from typing import Any, NamedTuple

from farside.state.files import within

# The submitter's text for each path among the function's arguments and globals, by the job's.
_originals: dict[str, str] = {}


class _CopyLocation(NamedTuple):
    """Where the job's copy of its project lies."""

    prefix: str  # What to put before a path. Empty if there is no need.
    tops: list[str]  # The folders for which that holds.


@cache
def _copy_location() -> _CopyLocation:
    text = os.environ.get("FARSIDE_COPY")
    if not text:
        return _CopyLocation(prefix="", tops=[])
    prefix, *tops = json.loads(text)
    return _CopyLocation(prefix, tops)


def _local_work() -> str:
    """What to put before a path, if this is a local job with a directory of its own."""
    return os.environ.get("FARSIDE_WORK", "")


def is_moved() -> bool:
    """Whether the job finds its project's files at other paths than the submitter does."""
    return bool(_copy_location().prefix or _local_work())


def relocated(path: str, *, folders: bool = True) -> str:
    """Where the job finds a path of the submitter's.

    A local job can reach the real one, and so only its own files are moved: those that are frozen,
    those that `outputs` names and, with `folders`, the folders that hold them.
    """
    if work := _local_work():
        return work + path if _is_local_jobs_own(work, path, folders) else path
    prefix, tops = _copy_location()
    is_in_project = any(within(path, top) for top in tops)
    if not is_in_project or within(path, prefix):
        return path
    # The folder may hold more than the project, as a home does, and that may be here too.
    is_only_outside_copy = not os.path.lexists(prefix + path) and os.path.exists(path)
    return path if is_only_outside_copy else prefix + path


def _is_local_jobs_own(work: str, path: str, folders: bool) -> bool:
    """Whether a local job is to use what its directory `work` has for a path, not the user's."""
    from farside.model.patterns import Patterns
    from farside.state.job_folder import JobFolder

    if "\0" in path or not within(path, os.environ["FARSIDE_CODE_ROOT"]) or within(path, work):
        return False
    record = JobFolder(os.path.dirname(work)).record()
    outputs = Patterns(record.spec.outputs)
    if within(path, record.cwd) and outputs.match(os.path.relpath(path, record.cwd)):
        return True
    is_link = not within(os.path.realpath(work + path), os.path.realpath(work))
    exists = os.path.exists if folders else os.path.isfile
    return exists(work + path) and not is_link


def relocated_path(*parts: str) -> os.PathLike[str]:
    """Stands in for `PosixPath` as a job's pickle is loaded."""
    from pathlib import Path

    original = os.path.join(*parts) if parts else "."
    path = relocated(original, folders=False)
    _originals[path] = original
    return Path(path)


def callers_path(path: str) -> str:
    """What a path that the job returns is called where the job was submitted."""
    prefix = _copy_location().prefix
    if prefix and within(path, prefix):
        return path.removeprefix(prefix) or "/"
    return _originals.get(path, path)


def relocated_import_path(entries: list[str]) -> list[str]:
    """The submitter's `sys.path`, moved into a local job's own directory if it has one."""
    if not _local_work():
        return entries
    return [relocated(entry) for entry in entries]


def cache_source(filename: str, lines: list[str]) -> None:
    """Have tracebacks show these lines for a file, whatever is on the disk."""
    size = 0
    mtime = None  # With none, `linecache` never checks the entry against the file.
    linecache.cache[filename] = (size, mtime, lines, filename)


def relocate_globals(main: dict[str, Any]) -> None:
    """Relocate `__file__`, and what a script worked out from it. Tracebacks still find its text."""
    script = main.get("__file__")
    if isinstance(script, str) and relocated(script) != script:
        cache_source(script, linecache.getlines(relocated(script)))
    for name, value in list(main.items()):
        if type(value) is str:
            main[name] = relocated(value)
        elif _local_work() and type(value).__name__ == "PosixPath":
            main[name] = type(value)(relocated(str(value)))
