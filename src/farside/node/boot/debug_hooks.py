"""Readies a Python of a job to be looked into. The work itself is in `node/debugging`.

`sitecustomize` loads this into every Python of a job, so it imports only built-in modules until
something happens.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` imports `enum`, which is slow.
import atexit
import faulthandler
import os
import sys
import time
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

# In the attempt's folder.
EXCEPTIONS = "exceptions.jsonl"
STACKS = "stacks"
POST_MORTEM = "post-mortem"  # Empty; there if the job has `debug`.

# The signals of `node/debugging/stacks.py`. The first is ignored by default. The others are
# real-time signals from the middle of Linux's range, where no known library has any.
REPORT: int = _signal.SIGURG  # Have Python report all threads.
WAKE_AND_REPORT = 53  # The same, but it also breaks a wait for a lock.
DUMP_ALL = 54  # Have `faulthandler` dump all threads, with no need of the GIL.
DUMP_MAIN = 55

_MOST_FRAMES = 100  # Of each thread, as with `faulthandler`.


def _debugging_module(name: str) -> Any:
    """A module of `node/debugging`, whether or not this Python has farside installed.

    None if it cannot be had, as in a Python that is too old or has imported another farside.
    """
    root = __file__.rsplit("/", 4)[0]
    try:
        sys.path.insert(0, root)
        try:
            __import__("farside")
        finally:
            sys.path.remove(root)
        return __import__(f"farside.node.debugging.{name}", fromlist=["*"])
    except Exception:
        return None


def _uncaught_exception() -> BaseException | None:
    """The exception that is ending this Python, if one is."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    was_caught = trace and trace.tb_frame.f_back  # pytest and IPython set these too.
    return None if was_caught else error


def _keep_interrupt_status() -> None:
    """Have this Python end by SIGINT, as it does after an uncaught `KeyboardInterrupt`.

    Python goes by whether the last text that it ran raised one, and an import may have run another.
    """
    try:  # noqa: SIM105
        exec("raise KeyboardInterrupt")
    except KeyboardInterrupt:
        pass


def record_exit(attempt_folder: str) -> None:
    """As this Python exits, record its uncaught exception, or that it outlived another's."""
    began = time.time()
    pid = os.getpid()
    rank = os.environ.get("FARSIDE_RANK", "0")

    def at_exit() -> None:
        error = _uncaught_exception()
        if error is None and not os.access(f"{attempt_folder}/{EXCEPTIONS}", os.F_OK):
            return
        if uncaught := _debugging_module("uncaught"):
            uncaught.record(attempt_folder, error, rank, began=began, is_fork=os.getpid() != pid)
        if type(error) is KeyboardInterrupt:
            _keep_interrupt_status()

    atexit.register(at_exit)


def _places(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """The file, line and function of a frame and its callers, the innermost first."""
    places: list[tuple[str, int, str]] = []
    while frame and len(places) < _MOST_FRAMES:
        places.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return places


def _threads(main_frame: FrameType | None) -> list[tuple[str, list[tuple[str, int, str]]]]:
    """The name and the places of each thread. Only a signal's handler may call this."""
    named = getattr(sys.modules.get("threading"), "_active", {})  # Its lock may be held.
    threads = [("MainThread", _places(main_frame))]
    for ident, frame in sys._current_frames().items():
        if frame is not sys._getframe():
            threads.append((str(getattr(named.get(ident), "name", hex(ident))), _places(frame)))
    return threads


def answer_stack_signals(attempt_folder: str) -> None:
    """Have this Python, and its forks, append their stacks to a file when they are signalled."""
    path = f"{attempt_folder}/{STACKS}"
    appending = os.O_WRONLY | os.O_APPEND | os.O_CREAT

    def report(number: int, frame: FrameType | None) -> None:
        try:
            line = ascii((os.getpid(), _threads(frame)))
            with open(os.open(path, appending, 0o600), "wb", buffering=0) as file:
                file.write(f"{line}\n".encode())
        except Exception:  # The code that this interrupts must not notice.
            pass

    try:
        _signal.signal(REPORT, report)
        _signal.siginterrupt(REPORT, False)
        _signal.signal(WAKE_AND_REPORT, report)
        descriptor = os.open(path, appending, 0o600)
        faulthandler.register(DUMP_ALL, descriptor, all_threads=True)
        faulthandler.register(DUMP_MAIN, descriptor, all_threads=False)
    except (OSError, RuntimeError, ValueError):  # A full disk, an emulator or a subinterpreter.
        pass


def _redirect_subclasses(pdb_class: Any) -> None:
    """Lead a `Pdb` that another has made, as pytest and PyTorch do, to the job's user too."""
    plain_set_trace = pdb_class.set_trace
    plain_interaction = pdb_class.interaction

    def set_trace(self: Any, frame: FrameType | None = None, **options: Any) -> None:
        frame = frame or sys._getframe(1)
        remote = _debugging_module("remote_pdb")
        if remote and remote.would_read_nothing(self):
            remote.set_trace(frame, **options)
        else:
            plain_set_trace(self, frame, **options)

    def interaction(self: Any, frame: FrameType | None, failure: Any) -> None:
        is_post_mortem = frame is None and failure is not None
        remote = _debugging_module("remote_pdb") if is_post_mortem else None
        if remote and remote.would_read_nothing(self):
            remote.post_mortem(failure)
        else:
            plain_interaction(self, frame, failure)

    pdb_class.set_trace = set_trace
    pdb_class.interaction = interaction


def _redirect_pdb(pdb: Any) -> None:
    """Have pdb's ways in, and so `breakpoint()`, lead to the terminal of the job's user."""
    if not hasattr(pdb, "Pdb"):  # It is a project's own module.
        return
    plain_set_trace = pdb.set_trace
    plain_post_mortem = pdb.post_mortem

    def set_trace(**options: Any) -> None:
        if remote := _debugging_module("remote_pdb"):
            remote.set_trace(sys._getframe(1), **options)
        else:
            plain_set_trace(**options)

    def post_mortem(t: Any = None) -> None:
        if remote := _debugging_module("remote_pdb"):
            remote.post_mortem(t)
        else:
            plain_post_mortem(t)

    for function in (set_trace, post_mortem):
        function.__module__ = "pdb"
        function.__qualname__ = function.__name__
        setattr(pdb, function.__name__, function)
    _redirect_subclasses(pdb.Pdb)


class _PdbFinder:
    """Redirects pdb once it is imported, which takes too long to do in advance."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "pdb":
            return None
        spec = PathFinder.find_spec(name)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def execute_and_redirect(module: Any) -> None:
            execute(module)
            _redirect_pdb(module)

        spec.loader.exec_module = execute_and_redirect  # type: ignore[method-assign]
        return spec


def redirect_breakpoints() -> None:
    """Lead pdb to the job's user, unless this process has a terminal of its own."""
    if os.isatty(0):
        return
    if "pdb" in sys.modules:
        _redirect_pdb(sys.modules["pdb"])
    else:
        sys.meta_path.insert(0, _PdbFinder)


def wants_post_mortem() -> bool:
    """Whether this process is in a job that has `debug`."""
    attempt_folder = os.environ.get("FARSIDE_ATTEMPT_DIR")
    return bool(attempt_folder) and os.access(f"{attempt_folder}/{POST_MORTEM}", os.F_OK)


def offer_post_mortem(error: BaseException) -> None:
    """Open the debugger on an exception that is about to fail the job, if that has `debug`."""
    if wants_post_mortem() and (remote := _debugging_module("remote_pdb")):
        remote.examine_failure(error)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Notice an uncaught exception. `sys.excepthook` would not do, since libraries replace it."""
    if event == "sys.excepthook":
        _, _, error, trace = arguments
        if trace and not trace.tb_frame.f_back:
            offer_post_mortem(error)


def install() -> None:
    """Set up all the hooks, if this process is in a job."""
    attempt_folder = os.environ.get("FARSIDE_ATTEMPT_DIR")
    if not attempt_folder:
        return
    record_exit(attempt_folder)
    redirect_breakpoints()
    if sys.platform == "linux":
        answer_stack_signals(attempt_folder)
    if wants_post_mortem():
        sys.addaudithook(_on_audit_event)
