"""Calls a job's function, in the job's own process, and stores how each call came out.

The result is a list with an entry for each call: `("returned", value)`, or
`("raised", summary, traceback, pickled exception or None)`. If the call drew figures for a
notebook, a list of PNGs follows in its entry.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from farside.model.credentials import Secrets
from farside.model.errors import Error
from farside.model.record import Call, Record
from farside.model.status import EXIT_REFUSED, Reason
from farside.node.boot.debug_hooks import offer_post_mortem
from farside.node.boot.sitecustomize import with_real_paths
from farside.node.function import path_rewrite, pickling, unpickling
from farside.node.function.fork_safety import fork_safe
from farside.node.function.returned import note_returned
from farside.state.disk_full import retry_while_full
from farside.state.files import discard, json_lines, write_json, write_whole
from farside.state.job_folder import (
    ARGUMENTS,
    FAILURE,
    FINISHED_CALLS,
    FUNCTION,
    IMPORTED,
    RESULT,
    JobFolder,
)
from farside.state.pickle_file import PYTHON, is_foreign, paged_in

# An entry of the result. It is a plain tuple, so that its pickle names no class.
Outcome = tuple[Any, ...]


def _attempt_folder() -> str:
    return os.environ["FARSIDE_ATTEMPT_DIR"]


def _job_folder() -> JobFolder:
    return JobFolder(os.path.dirname(_attempt_folder()))


def _load(path: str, main: dict[str, Any]) -> Any:
    with open(path, "rb") as file:
        return unpickling.load_in_job(file, main)


def _version_clash(folder: JobFolder) -> str | None:
    """Why this Python cannot load the job's pickles, if they hold another version's bytecode."""
    for name in (FUNCTION, ARGUMENTS):
        with open(folder / name, "rb") as file:
            headers = json_lines(file.readline())
        if headers and is_foreign(headers[0]):
            return (
                f"The function comes from Python {headers[0]['python']}, and the job has Python "
                f"{PYTHON}, which cannot load it. Use an image or a `python` of the same version, "
                "or move the function into a module and import it."
            )
    return None


def define_again(main: dict[str, Any]) -> None:
    """Give a child that `multiprocessing` spawned what the job's `__main__` has."""
    folder = _job_folder()
    for name in (FUNCTION, ARGUMENTS):
        with open(folder / name, "rb") as file:
            has_definitions = json.loads(file.readline())["main"]
        if has_definitions:
            _load(folder / name, main)


def call_again(main: dict[str, Any]) -> None:
    """Make the job's calls as one more rank. The job's own process stores the result."""
    folder = _job_folder()
    call = folder.record().call
    assert call is not None
    sys.argv[:1] = call.argv[:1]
    _set_up(call)
    function = _load(folder / FUNCTION, main)
    for args, kwargs in _load(folder / ARGUMENTS, main):
        _call(function, args, kwargs)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function, and run it to its end if it is a coroutine function."""
    value = function(*args, **kwargs)
    if isinstance(value, types.CoroutineType):
        import asyncio

        return asyncio.run(value)
    return value


def _traceback_of(error: BaseException) -> str:
    """An exception's traceback as the user should see it, without this module's frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    return with_real_paths("".join(lines))


def _summary_of(error: BaseException, secret_names: Sequence[str]) -> str:
    """An exception in one line, as a script's is given. Secrets are masked before it is cut."""
    from farside.node.debugging.uncaught import summary_of
    from farside.node.runner.masking import Masker

    return summary_of(error, Masker(secret_names, os.environ))


def _pickle_of(error: BaseException) -> bytes | None:
    """An exception as a pickle file, or None if it cannot be pickled."""
    pickled = io.BytesIO()
    try:
        pickled.writelines(pickling.dump(error).chunks())
    except Exception:
        return None
    return pickled.getvalue()


def _raised(error: BaseException, secret_names: Sequence[str] = ()) -> Outcome:
    """The outcome of a call that raised an exception."""
    trace = _traceback_of(error)
    return "raised", _summary_of(error, secret_names), trace, _pickle_of(error)


class _Terminated(Exception):
    """The function exited with status 0, but only because it was told to stop."""


def _is_from_sigterm(request: SystemExit) -> bool:
    """Whether SIGTERM's handler raised an exit; or, as in Lightning, its class is so named."""
    handler = signal.getsignal(signal.SIGTERM)
    handler = getattr(handler, "func", handler)  # A partial.
    code = getattr(handler, "__code__", None)
    if not code:  # An object that can be called.
        code = getattr(type(handler).__call__, "__code__", None)
    in_handler = any(frame.f_code is code for frame, _ in traceback.walk_tb(request.__traceback__))
    return in_handler or "SIGTERM" in type(request).__name__.upper()


def _outcome(
    function: Callable[..., Any], args: Any, kwargs: Any, secret_names: Sequence[str]
) -> Outcome:
    """Make one call. An exit with a status other than 0 ends the process, as in a plain run."""
    pid = os.getpid()
    try:
        value = _call(function, args, kwargs)
    except SystemExit as request:
        if request.code or os.getpid() != pid:
            raise
        if _is_from_sigterm(request):
            raise _Terminated from None
        value = None
    except BaseException as error:
        if os.getpid() != pid:
            raise
        # First, so that nothing done in the debugger changes it.
        outcome = _raised(error, secret_names)
        offer_post_mortem(error)
        return outcome
    if os.getpid() != pid:  # A child that the function forked has no say in the result.
        sys.exit(0)
    return "returned", value


def _with_pictures(outcome: Outcome) -> Outcome:
    """Add to an outcome the figures that the call drew for a notebook, if any."""
    figures = sys.modules.get("farside.node.function.figures")
    if not figures:
        return outcome
    pictures = figures.take()
    return (*outcome, pictures) if pictures else outcome


def _outcomes(
    function: Callable[..., Any], calls: Sequence[Any], record: Record, into: str, began: float
) -> list[Outcome]:
    """Make the calls. All but the last are stored as they end, in case this process dies."""
    finished_calls = None
    if len(calls) > 1 and not record.spec.distributed:
        from farside.node.function.finished_calls import FinishedCalls

        finished_calls = FinishedCalls(f"{into}/{FINISHED_CALLS}", began)
    outcomes: list[Outcome] = []
    for args, kwargs in calls:
        if outcomes and finished_calls:
            finished_calls.catch_up(outcomes)
        outcomes.append(_with_pictures(_outcome(function, args, kwargs, record.spec.secrets)))
    return outcomes


def _picklable(outcome: Outcome) -> Outcome:
    """The same outcome if it can be pickled, and else an error that says what cannot."""
    try:
        pickling.dump(outcome)
    except Exception as problem:
        from farside.node.function.unpicklable import culprit

        holder = culprit([("`result`", outcome[1])]) or "its result"
        message = (
            f"The function returned, but {holder} cannot be pickled ({problem}). "
            "Return plain data, or write it to context().output_dir."
        )
        return _raised(Error(message))
    return outcome


def own_folder(record: Record) -> str:
    """The folder for this process's result.

    In a distributed job, this forks the ranks, and returns only in each rank's process.
    """
    if not record.spec.distributed:
        return _attempt_folder()
    from farside.node.distributed import rank_launcher

    return rank_launcher.fork_ranks()


def _set_up(call: Call) -> None:
    """Take on the submitter's import path and logging."""
    submitters_path = path_rewrite.relocated_import_path(list(call.path))
    jobs_path = os.environ.get("FARSIDE_PATH")  # Set for any Python but the submitter's.
    if jobs_path:
        sys.path[:] = dict.fromkeys([*jobs_path.split(os.pathsep), *sys.path])
    else:
        sys.path[:] = submitters_path
    if level := os.environ.get("FARSIDE_LOG_LEVEL"):
        import logging

        logging.basicConfig(level=level)
    elif call.logging:
        from farside.node.function.loggers import configure

        configure(call.logging)


def _replace_main() -> types.ModuleType:
    """Give this process an empty `__main__`, for the definitions of the submitting script."""
    main = types.ModuleType("__main__")
    sys.modules["__main__"] = main
    # `multiprocessing` runs this module in a spawned child, in place of the submitting script.
    main.__spec__ = ModuleSpec("farside.node.function.spawned", None)
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    return main


def _pickled(outcomes: list[Outcome]) -> tuple[list[Outcome], pickling.Pickler]:
    """Pickle some outcomes, and return them too: any that cannot be pickled becomes an error."""
    try:
        return outcomes, pickling.dump_result(outcomes)
    except Exception:
        outcomes = [_picklable(outcome) for outcome in outcomes]
        return outcomes, pickling.dump_result(outcomes)


def _keep_files(pickler: pickling.Pickler, record: Record, own_files: str, began: float) -> None:
    """Keep the files of the paths in a result, and list those paths in its header."""
    from farside.node.function.returned_files import Keeper

    if kept := Keeper(record, own_files, began).keep(pickler.paths):
        pickler.pickle_file.facts["paths"] = {text: path._asdict() for text, path in kept.items()}


def _note_imports(attempt_folder: str, preloaded: set[str]) -> None:
    """Record the fork-safe libraries in use, if the next warm start could have more of them."""
    imported = set(fork_safe(sys.modules))
    if imported - preloaded:
        with contextlib.suppress(OSError):
            write_json(f"{attempt_folder}/{IMPORTED}", sorted(imported))


def run(record: Record, into: str) -> int:
    """Make the job's calls, and return the status that its process should exit with.

    The result, and any failure, are written in the folder `into`.
    """
    call = record.call
    assert call is not None
    # Read first, since the function may change its environment.
    folder = _job_folder()
    attempt_folder = _attempt_folder()
    own_files = os.path.dirname(os.environ["FARSIDE_OUTPUT_DIR"])
    is_retry = os.environ["FARSIDE_ATTEMPT"] != "1"
    secrets = Secrets([os.environ.get(name, "") for name in record.spec.secrets], os.environ)
    gives_the_value = os.environ.get("FARSIDE_RANK", "0") == "0"
    sys.argv = list(call.argv)
    _set_up(call)
    main = _replace_main()
    preloaded = set(fork_safe(sys.modules))
    began = time.time()

    def fail(reason: Reason, message: str, trace: str, at: float) -> None:
        from farside.node.runner.masking import Masker

        masker = Masker(record.spec.secrets, os.environ)
        failure = {
            "reason": reason,
            "message": masker.mask_text(message),
            "traceback": masker.mask_text(trace),
            "time": at,
        }
        retry_while_full(lambda: write_json(f"{into}/{FAILURE}", failure))

    try:
        function = _load(folder / FUNCTION, vars(main))
        calls = _load(folder / ARGUMENTS, vars(main))
    except Exception as error:
        trace = _traceback_of(error)
        summary = _summary_of(error, record.spec.secrets)
        message = f"The function or its arguments could not be loaded: {summary}"
        if isinstance(error, unpickling.UnloadableValue):
            message = str(error)
        fail(Reason.SETUP, _version_clash(folder) or message, trace, at=began)
        return EXIT_REFUSED

    written_since = record.submitted if is_retry else began  # An earlier attempt's files count.
    try:
        outcomes = _outcomes(function, calls, record, into, written_since)
    except _Terminated:
        message = "SIGTERM made it exit before its function had returned."
        fail(Reason.PREEMPTED, message, trace="", at=time.time())
        return 128 + signal.SIGTERM
    finished = time.time()

    outcomes, pickler = _pickled(outcomes)
    if pickler.paths and gives_the_value:
        _keep_files(pickler, record, own_files, written_since)
    chunks = pickler.pickle_file.chunks()
    retry_while_full(lambda: write_whole(f"{into}/{RESULT}", paged_in(chunks)))
    if len(calls) > 1:
        discard(f"{into}/{FINISHED_CALLS}")
    _note_imports(attempt_folder, preloaded)
    for kind, *details in outcomes:
        if kind == "raised":
            summary, trace = details[:2]
            fail(Reason.EXCEPTION, f"Raised {summary}", trace, at=finished)
            return 1
    if gives_the_value:
        note_returned(attempt_folder, [outcome[1] for outcome in outcomes], secrets)
    return 0


def main() -> None:
    """Run the job's function in a new interpreter, which is a cold start."""
    record = _job_folder().record()
    sys.exit(run(record, own_folder(record)))
