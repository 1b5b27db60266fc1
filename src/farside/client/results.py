"""Turns a finished job into the values that it returned and the exceptions that it raised."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from farside.client.handle import Handle
from farside.client.kernel import show_pictures
from farside.client.targets import full_disk_as_unreachable
from farside.model.errors import Error, JobCancelled, JobFailed, OutOfMemory, TargetError
from farside.model.status import Reason, State, Status
from farside.state.files import json_lines
from farside.state.job_folder import FAILURE, FINISHED_CALLS, RESULT, RESULTS, in_attempt
from farside.state.pickle_file import ReturnedPath


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a job: its traceback there, as text."""


class Outcome(NamedTuple):
    """How one call came out: with a value, or with an error."""

    value: Any = None
    error: BaseException | None = None

    def get(self) -> Any:
        """Return the value, or raise the error."""
        if self.error is not None:
            raise self.error
        return self.value


def outcomes(handle: Handle, status: Status, calls: int = 1) -> list[Outcome]:
    """The outcome of each of a job's calls. A command that has succeeded has the value 0.

    A failure of the job as a whole is that of every call that had not ended.
    """
    ran_its_calls = status.state == State.SUCCEEDED or status.reason == Reason.EXCEPTION
    if not ran_its_calls:
        return _outcomes_of_failed_job(handle, status, calls)
    if handle.record.command:
        return [Outcome(value=0)]
    return _stored_outcomes(handle, status, calls)


def value_of(call_outcomes: list[Outcome]) -> Any:
    """A job's value, which is a list if it made several calls. Raises the first call's error."""
    values = [outcome.get() for outcome in call_outcomes]
    return values[0] if len(values) == 1 else values


def other_ranks(handle: Handle, status: Status) -> Iterator[Any]:
    """The values of the ranks from 1 on, of a job that has succeeded."""
    if not handle.record.spec.distributed:
        return
    import zipfile

    zipped = io.BytesIO(handle.read(in_attempt(status.attempt, RESULTS)))
    try:
        with zipfile.ZipFile(zipped) as archive:
            results = [archive.read(name) for name in archive.namelist()]
    except zipfile.BadZipFile as problem:
        raise Error(
            f"The results of the other ranks of job {handle.id} are missing or damaged. "
            "`result()` has rank 0's; run the job again for the others."
        ) from problem
    for result in results:
        if handle.record.call:
            pickle_file = io.BytesIO(result)
            yield value_of(_stored_outcomes(handle, status, calls=1, pickle_file=pickle_file))
        else:
            yield 0


def _outcomes_of_failed_job(handle: Handle, status: Status, calls: int) -> list[Outcome]:
    """The job's failure for each call. If the call had returned, the error has that as `value`."""
    failures = json_lines(handle.read(in_attempt(status.attempt, FAILURE)))
    traceback = failures[0].get("traceback", "") if failures else ""
    has_result = bool(handle.read(in_attempt(status.attempt, RESULT), size=1))
    if has_result:
        values = [outcome.value for outcome in _stored_outcomes(handle, status, calls)]
    else:
        values = [None] * calls

    failed = []
    for value in values:
        error = _job_error(handle, status, traceback)
        error.value = value
        failed.append(Outcome(error=error))
    if has_result or calls == 1:
        return failed
    finished = _finished_calls(handle, status)
    return [finished.get(position, failure) for position, failure in enumerate(failed)]


def _finished_calls(handle: Handle, status: Status) -> dict[int, Outcome]:
    """The outcomes that a chunk had stored when its process ended, by their calls' positions."""
    from farside.node.function.finished_calls import parts_of

    stored = io.BytesIO(handle.read(in_attempt(status.attempt, FINISHED_CALLS)))
    found: dict[int, Outcome] = {}
    for first, part in parts_of(stored):
        found.update(enumerate(_stored_outcomes(handle, status, calls=1, pickle_file=part), first))
    return found


def _job_error(handle: Handle, status: Status, traceback: str) -> JobFailed | JobCancelled:
    """farside's own error for a job that has not succeeded."""
    summary = f"Job {handle.id} ({handle.record.name}) {status.headline}. {status.message}"
    message = f"{summary}\n\n{traceback}".rstrip()
    if status.reason is None:
        return JobCancelled(message, status)
    if status.reason == Reason.OUT_OF_MEMORY:
        return OutOfMemory(message, status)
    return JobFailed(message, status)


def _stored_outcomes(
    handle: Handle, status: Status, calls: int, pickle_file: BinaryIO | None = None
) -> list[Outcome]:
    """The outcomes in a job's result, or in another `pickle_file` of the job's.

    If that cannot be loaded, each call has an error that says why.
    """
    from farside.node.function import unpickling

    name = in_attempt(status.attempt, RESULT)
    try:
        with full_disk_as_unreachable(handle.home):
            file = pickle_file or handle.backend.open(handle.id, name)
            with file:
                entries = unpickling.load(file, partial(_locate, handle), script=_script_of(handle))
    except TargetError:
        raise
    except FileNotFoundError as problem:
        error = Error(f"The result of job {handle.id} is missing ({problem}); was the job removed?")
        return [Outcome(error=error)] * calls
    except (Exception, SystemExit) as problem:
        error = Error(
            f"The result of job {handle.id} cannot be loaded here: {type(problem).__name__}: "
            f"{problem}. It is kept in {handle.home.job(handle.id) / name}; call "
            f"farside.job({handle.id!r}).result() from a Python that has what it needs."
        )
        error.__cause__ = problem
        return [Outcome(error=error)] * calls
    return [_outcome_in(handle, status, entry) for entry in entries]


def _locate(handle: Handle, paths: dict[str, ReturnedPath]) -> dict[str, str]:
    from farside.client.returned_files import locate

    return locate(handle, paths)


def _script_of(handle: Handle) -> dict[str, Any] | None:
    """This script's namespace, if an earlier run of it may have submitted the job for this one."""
    call = handle.record.call
    is_this_scripts = call and call.argv[:1] == sys.argv[:1]
    return (
        dict(vars(sys.modules["__main__"]))
        if handle.record.spec.cache and is_this_scripts
        else None
    )


def _outcome_in(handle: Handle, status: Status, entry: Sequence[Any]) -> Outcome:
    """The outcome in one entry of a result, whose figures are shown if this is a notebook.

    `node/function/call.py` describes the entries.
    """
    if entry[0] == "returned":
        _, value, *rest = entry
        outcome = Outcome(value=value)
    else:
        _, _summary, traceback, pickled, *rest = entry
        outcome = Outcome(error=_raised_error(handle, status, traceback, pickled))
    if rest:
        show_pictures(rest[0])
    return outcome


def _raised_error(
    handle: Handle, status: Status, traceback: str, pickled: bytes | None
) -> BaseException:
    """The exception that a call raised, or farside's own if that one cannot be loaded here."""
    error = _load_exception(pickled) if pickled else None
    if error is None:
        return _job_error(handle, status, traceback)
    where = f"in job {handle.id} ({handle.record.name})"
    if handle.failed_rank:
        where += f", {handle.failed_rank.lower()}"
    paragraphs = [text for text in (where, traceback.rstrip(), handle.hint) if text]
    # Its class may forbid assignment, as a frozen dataclass does.
    object.__setattr__(error, "__cause__", RemoteTraceback("\n\n".join(paragraphs)))
    return error


def _load_exception(pickled: bytes) -> BaseException | None:
    from farside.node.function import unpickling

    try:
        loaded = unpickling.load(io.BytesIO(pickled))
    except Exception:
        return None
    return loaded if isinstance(loaded, BaseException) else None
