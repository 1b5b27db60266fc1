"""Turns a finished job into the values that it returned and the exceptions that it raised."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from farside.client.handle import Handle
from farside.client.kernel import show_pictures
from farside.client.targets import needing_room
from farside.model.errors import Error, JobCancelled, JobFailed, OutOfMemory, TargetError
from farside.model.status import Reason, State, Status
from farside.state.files import json_lines
from farside.state.job_folder import FAILURE, RESULT, RESULTS, in_attempt


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a job: its traceback there, as text."""


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None

    def get(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def _failure(handle: Handle, status: Status, trace: str = "") -> JobFailed | JobCancelled:
    kind: Any = {Reason.OUT_OF_MEMORY: OutOfMemory, None: JobCancelled}.get(
        status.reason, JobFailed
    )
    message = f"Job {handle.id} ({handle.record.name}) {status.headline}. {status.message}"
    return kind(f"{message}\n\n{trace}".rstrip(), status)  # type: ignore[no-any-return]


def _exception(handle: Handle, status: Status, trace: str, pickled: bytes | None) -> BaseException:
    from farside.node.function import pickling

    try:
        error = pickled and pickling.load(io.BytesIO(pickled))
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        return _failure(handle, status, trace)
    where = f"in job {handle.id} ({handle.record.name})"
    if handle.failed_rank:
        where += f", {handle.failed_rank.lower()}"
    parts = where, trace.rstrip(), handle.hint
    cause = RemoteTraceback("\n\n".join(filter(None, parts)))
    object.__setattr__(error, "__cause__", cause)
    return error


def outcomes(handle: Handle, status: Status, calls: int = 1) -> list[Outcome]:
    """One for each of the job's calls. A failure of the job as a whole is that of every call."""
    if status.state == State.SUCCEEDED or status.reason == Reason.EXCEPTION:
        return [Outcome(0)] if handle.record.command else _stored(handle, status, calls)
    failures = json_lines(handle.read(in_attempt(status.attempt, FAILURE)))
    trace = failures[0].get("traceback", "") if failures else ""
    returned = handle.read(in_attempt(status.attempt, RESULT), size=1)
    failed = []
    for outcome in _stored(handle, status, calls) if returned else [Outcome()] * calls:
        error = _failure(handle, status, trace)
        error.value = outcome.value
        failed.append(Outcome(error=error))
    return failed


def other_ranks(handle: Handle, status: Status) -> Iterator[Any]:
    """The values of the ranks from 1 on, of a job that has succeeded."""
    if handle.record.spec.distributed:
        import zipfile

        bundle = io.BytesIO(handle.read(in_attempt(status.attempt, RESULTS)))
        with zipfile.ZipFile(bundle) as archive:
            for pickle_file in map(io.BytesIO, map(archive.read, archive.namelist())):
                stored = (
                    _stored(handle, status, 1, pickle_file) if handle.record.call else [Outcome(0)]
                )
                yield value_of(stored)


def value_of(found: list[Outcome]) -> Any:
    """A job that made several calls has a list."""
    values = [outcome.get() for outcome in found]
    return values[0] if len(values) == 1 else values


def _stored(
    handle: Handle, status: Status, calls: int, pickle_file: BinaryIO | None = None
) -> list[Outcome]:
    from farside.node.function import pickling

    name = in_attempt(status.attempt, RESULT)
    try:
        with needing_room(handle.home), pickle_file or handle.backend.open(handle.id, name) as file:
            stored = pickling.load(file)
    except TargetError:
        raise
    except FileNotFoundError as problem:
        error = Error(f"The result of job {handle.id} is missing ({problem}); was the job removed?")
        return [Outcome(error=error)] * calls
    except Exception as problem:
        error = Error(
            f"The result of job {handle.id} cannot be loaded here: {type(problem).__name__}: "
            f"{problem}. It is kept in {handle.home.job(handle.id) / name}; call "
            f"farside.job({handle.id!r}).result() from a Python that has what it needs."
        )
        error.__cause__ = problem
        return [Outcome(error=error)] * calls
    found = []
    for kind, *entry in stored:
        if kind == "returned":
            value, *pictures = entry
            found.append(Outcome(value))
        else:
            _, trace, pickled, *pictures = entry
            found.append(Outcome(error=_exception(handle, status, trace, pickled)))
        if pictures:
            show_pictures(pictures[0])
    return found
