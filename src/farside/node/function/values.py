"""Loads the values of the jobs among a function's arguments, in that function's process."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

from farside.model.attachments import VALUE_INPUTS, job_reference
from farside.node.function import path_rewrite, unpickling
from farside.state.disk_full import retry_while_full
from farside.state.job_folder import RETURNED, VALUES, JobFolder
from farside.state.pickle_file import ReturnedPath


def load(
    steps: Sequence[tuple[str, str]], is_group: bool, main: dict[str, Any] | None = None
) -> Any:
    """What `result` gives for a job, or the list that a group gives. A step is an id and a name.

    The unpickler supplies `main`, the namespace of this job's `__main__`.
    """
    values = [value for job, name in steps for value in _values_of(job, name, main)]
    return values if is_group or len(values) != 1 else values[0]


def _values_of(job: str, name: str, main: dict[str, Any] | None) -> list[Any]:
    """The value of each of a job's calls."""
    own_files = os.path.dirname(os.environ["FARSIDE_OUTPUT_DIR"])
    result = f"{own_files}/{VALUES}/{job}"
    try:
        with open(result, "rb") as file:
            locate = functools.partial(_locate, result)
            entries = unpickling.load(file, locate, script=main, in_job=True)
    except Exception as problem:
        raise unpickling.UnloadableValue(_explain(_source_of(job), name, problem)) from problem
    return [value for _, value, *_ in entries]


def _locate(result: str, paths: dict[str, ReturnedPath]) -> dict[str, str]:
    """Where this job finds the paths in a value. Their files lie beside what `result` leads to."""
    folder = f"{os.path.dirname(os.readlink(result))}/{RETURNED}"
    found = {}
    for text, path in paths.items():
        own = path_rewrite.relocated(text, folders=False)
        if not path.is_written and os.path.exists(own):
            found[text] = own
            continue
        found[text] = f"{folder}/{path.name}"
        if path.is_folder:  # An empty one has not travelled.
            retry_while_full(functools.partial(os.makedirs, found[text], exist_ok=True))
    return found


def _source_of(job: str) -> str:
    """The job whose value this one was given for another's. After a rerun the two differ."""
    record = JobFolder(os.path.dirname(os.environ["FARSIDE_ATTEMPT_DIR"])).record()
    reference = job_reference(record.spec.inputs.get(f"{VALUE_INPUTS}/{job}", ""))
    return reference[0] if reference else job


def _explain(job: str, name: str, problem: Exception) -> str:
    cure = f"Give this job the packages and the Python that {name} has, or return plain data."
    if isinstance(problem, ModuleNotFoundError):
        cure = f"Add what provides {problem.name} to this job's `packages`, or return plain data."
    cause = f"{type(problem).__name__}: {problem}".rstrip(".")
    return f"The value of job {job} ({name}) cannot be loaded here: {cause}. {cure}"
