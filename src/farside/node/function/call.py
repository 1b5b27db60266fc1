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
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from farside.model.errors import Error
from farside.model.record import Call, Record
from farside.model.status import EXIT_REFUSED, Reason
from farside.node.boot.sitecustomize import with_real_paths
from farside.node.function import path_rewrite, pickling
from farside.node.function.fork_safety import fork_safe
from farside.state.disk_full import with_room
from farside.state.files import json_lines, write_json, write_whole
from farside.state.job_folder import ARGUMENTS, FAILURE, FUNCTION, IMPORTED, RESULT, JobFolder
from farside.state.pickle_file import PYTHON, is_foreign

Outcome = tuple[Any, ...]


def _folders() -> tuple[JobFolder, str]:
    attempt = os.environ["FARSIDE_ATTEMPT_DIR"]
    return JobFolder(os.path.dirname(attempt)), attempt


def _load(path: str, main: dict[str, Any]) -> Any:
    with open(path, "rb") as file:
        return pickling.load_in_job(file, main)


def _version_clash(folder: JobFolder) -> str | None:
    """Why this Python cannot load the job's pickles, if they hold another version's bytecode."""
    for name in (FUNCTION, ARGUMENTS):
        with open(folder / name, "rb") as file:
            headers = json_lines(file.readline())
        for header in filter(is_foreign, headers):
            return (
                f"The function comes from Python {header['python']}, and the job has Python "
                f"{PYTHON}, which cannot load it. Use an image or a `python` of the same version, "
                "or move the function into a module and import it."
            )
    return None


def define_again(main: dict[str, Any]) -> None:
    """Give a child that `multiprocessing` spawned what the job's `__main__` has."""
    folder, _ = _folders()
    for name in (FUNCTION, ARGUMENTS):
        with open(folder / name, "rb") as file:
            defines = json.loads(file.readline())["main"]
        if defines:
            _load(folder / name, main)


def call_again(main: dict[str, Any]) -> None:
    """Make the job's calls as one more rank. The job's own process stores the result."""
    folder, _ = _folders()
    call = folder.record().call
    assert call is not None
    sys.argv[:1] = call.argv[:1]
    _set_up(call)
    function = _load(folder / FUNCTION, main)
    for args, kwargs in _load(folder / ARGUMENTS, main):
        _call(function, args, kwargs)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    value = function(*args, **kwargs)
    if isinstance(value, types.CoroutineType):
        import asyncio

        return asyncio.run(value)
    return value


def _raised(error: BaseException) -> Outcome:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = with_real_paths("".join(traceback.format_exception(type(error), error, frames)))
    try:
        said = str(error).strip().partition("\n")[0][:300]
    except Exception:
        said = ""
    summary = f"{type(error).__name__}: {said}" if said else type(error).__name__
    pickled = io.BytesIO()
    try:
        pickled.writelines(pickling.dump(error).chunks())
    except Exception:
        return "raised", summary, text, None
    return "raised", summary, text, pickled.getvalue()


class _Terminated(Exception):
    """The function exited with status 0, but only because it was told to stop."""


def _is_from_sigterm(request: SystemExit) -> bool:
    """Whether the signal's handler raised it; or, as in Lightning, its class is named for that."""
    handler = signal.getsignal(signal.SIGTERM)
    handler = getattr(handler, "func", handler)  # A partial.
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    in_handler = any(frame.f_code is code for frame, _ in traceback.walk_tb(request.__traceback__))
    return in_handler or "SIGTERM" in type(request).__name__.upper()


def _outcome(function: Callable[..., Any], args: Any, kwargs: Any) -> Outcome:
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
        return _raised(error)
    if os.getpid() != pid:  # A child that the function forked has no say in the result.
        sys.exit(0)
    return "returned", value


def _with_pictures(outcome: Outcome) -> Outcome:
    figures = sys.modules.get("farside.node.function.figures")
    pictures = figures and figures.take()
    return (*outcome, pictures) if pictures else outcome


def _picklable(outcome: Outcome) -> Outcome:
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
    """For this process's result. In a distributed job, it returns only in each rank's process."""
    if not record.spec.distributed:
        return _folders()[1]
    from farside.node.distributed import rank_launcher

    return rank_launcher.split()


def _set_up(call: Call) -> None:
    """Take on the submitter's import path and logging."""
    path = path_rewrite.relocated_import_path(list(call.path))
    own = os.environ.get("FARSIDE_PATH")  # Set for any Python but the submitter's.
    sys.path[:] = dict.fromkeys([*own.split(os.pathsep), *sys.path]) if own else path
    if level := os.environ.get("FARSIDE_LOG_LEVEL"):
        import logging

        logging.basicConfig(level=level)
    elif call.logging:
        from farside.node.function.loggers import configure

        configure(call.logging)


def run(call: Call, into: str) -> int:
    """Make the job's calls, and return the status that its process should exit with."""
    folder, attempt = _folders()
    sys.argv = list(call.argv)
    _set_up(call)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    # `multiprocessing` runs this module in a spawned child, in place of the submitting script.
    main.__spec__ = ModuleSpec("farside.node.function.spawned", None)
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    before, finished = set(fork_safe(sys.modules)), time.time()

    def fail(reason: Reason, message: str, trace: str) -> None:
        from farside.node.runner.masking import Masker

        masker = Masker(folder.record().spec.secrets, os.environ)
        message, trace = (masker.mask_text(text) for text in (message, trace))
        told = {"reason": reason, "message": message, "traceback": trace, "time": finished}
        with_room(lambda: write_json(f"{into}/{FAILURE}", told))

    try:
        function, calls = (
            _load(folder / FUNCTION, vars(main)),
            _load(folder / ARGUMENTS, vars(main)),
        )
    except Exception as error:
        _, summary, trace, _ = _raised(error)
        message = f"The function or its arguments could not be loaded: {summary}"
        fail(Reason.SETUP, _version_clash(folder) or message, trace)
        return EXIT_REFUSED
    try:
        outcomes = [_with_pictures(_outcome(function, args, kwargs)) for args, kwargs in calls]
    except _Terminated:
        finished = time.time()
        fail(Reason.PREEMPTED, "SIGTERM made it exit before its function had returned.", "")
        return 128 + signal.SIGTERM
    finished = time.time()
    try:
        pickle_file = pickling.dump(outcomes)
    except Exception:
        outcomes = [_picklable(outcome) for outcome in outcomes]
        pickle_file = pickling.dump(outcomes)
    with_room(lambda: write_whole(f"{into}/{RESULT}", pickle_file.chunks()))
    if (used := set(fork_safe(sys.modules))) - before:
        with contextlib.suppress(OSError):
            write_json(f"{attempt}/{IMPORTED}", sorted(used))
    for _, summary, trace, *_ in (outcome for outcome in outcomes if outcome[0] == "raised"):
        fail(Reason.EXCEPTION, f"Raised {summary}", trace)
        return 1
    return 0


def main() -> None:
    """A cold start."""
    record = _folders()[0].record()
    assert record.call is not None
    sys.exit(run(record.call, own_folder(record)))
