"""Points a function's paths into the project at the job's own directory, where it has one."""

from __future__ import annotations

import json
import linecache
import os
from functools import cache
from typing import Any

from farside.state.files import within

_originals: dict[str, str] = {}  # Of the paths among the function's arguments and globals.


@cache
def _copy() -> tuple[str, list[str]]:
    """What to put before a path of a copied project, and the folders for which that holds."""
    prefix, *tops = json.loads(os.environ.get("FARSIDE_COPY") or '[""]')
    return prefix, tops


def _local_work() -> str:
    """What to put before a path, if this is a local job with a directory of its own."""
    return os.environ.get("FARSIDE_WORK", "")


def is_moved() -> bool:
    return bool(_copy()[0] or _local_work())


def relocated(path: str, *, folders: bool = True) -> str:
    """Where the job finds a path of the submitter's.

    A local job can reach the real one, and so only its own files are moved: those that are frozen,
    those that `outputs` names and, with `folders`, the folders that hold them.
    """
    if work := _local_work():
        return work + path if _is_local_jobs_own(work, path, folders) else path
    prefix, tops = _copy()
    inside = any(within(path, top) for top in tops) and not within(path, prefix)
    # The folder may hold more than the project, as a home does, and that may be here too.
    ours = inside and (os.path.lexists(prefix + path) or not os.path.exists(path))
    return prefix + path if ours else path


def _is_local_jobs_own(work: str, path: str, folders: bool) -> bool:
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
    from pathlib import Path

    original = os.path.join(*parts or ["."])
    path = relocated(original, folders=False)
    _originals[path] = original
    return Path(path)


def callers_path(path: str) -> str:
    """What a path that the job returns is called where the job was submitted."""
    prefix, _ = _copy()
    if prefix and within(path, prefix):
        return path.removeprefix(prefix) or "/"
    return _originals.get(path, path)


def relocated_import_path(entries: list[str]) -> list[str]:
    return [relocated(entry) for entry in entries] if _local_work() else entries


def relocate_globals(main: dict[str, Any]) -> None:
    """`__file__`, and what a script worked out from it. Tracebacks still find the script's text."""
    if isinstance(script := main.get("__file__"), str) and relocated(script) != script:
        linecache.cache[script] = (0, None, linecache.getlines(relocated(script)), script)
    for name, value in list(main.items()):
        if type(value) is str:
            main[name] = relocated(value)
        elif _local_work() and type(value).__name__ == "PosixPath":
            main[name] = type(value)(relocated(str(value)))
