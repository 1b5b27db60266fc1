"""`Executor`: jobs behind the interface of `concurrent.futures`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from farside.client.console import Relay
from farside.client.gpu_warnings import GpuWarnings
from farside.client.group_items import Member, item_text, naming_item, recorded_params
from farside.client.handle import Handle, Tail
from farside.client.job import Job
from farside.client.payload import Arguments
from farside.client.results import Outcome, outcomes
from farside.client.task import Task, check_positive, task
from farside.client.waiting import Tracker, cancel_all
from farside.model.errors import SpecError
from farside.model.spec import parse_options
from farside.model.status import State, Status
from farside.node.function.initializer import Initialized, InitializerFailed
from farside.state.job_index import new_id

P = ParamSpec("P")
T = TypeVar("T")

_POLL_TIMEOUT = 0.05  # Seconds. A job that is submitted meanwhile is not looked at any sooner.


class JobFuture(Future[T]):
    """The future of one `job`. It is pending while that is queued."""

    def __init__(self, handle: Handle, indexes: range | None = None) -> None:
        """That of a chunk of `map` has the `indexes` of its items, and gives their outcomes."""
        super().__init__()
        self.job: Job[T] = Job(handle)
        self._handle = handle
        self._indexes = indexes
        self._lock = threading.Lock()
        self._begun = False

    def begin(self) -> bool:
        """Leave the pending state, once. False if the future was cancelled."""
        with self._lock:
            if not self._begun:
                self._begun = True
                self.set_running_or_notify_cancel()
        return not self.cancelled()

    def cancel(self) -> bool:
        """Cancel the job if it has not started, and say whether the future is cancelled."""
        is_pending = not (self.done() or self.running())
        is_own = not self._handle.hit_at  # One that the cache has found is another submit's.
        if is_pending and is_own and self._handle.backend.withdraw(self._handle.id):
            return self.mark_cancelled()
        self.begin()
        return self.cancelled()

    def mark_cancelled(self) -> bool:
        """Cancel the future of a job that has been cancelled. False if it had begun."""
        if not super().cancel():
            return False
        self.begin()  # Only this wakes those who wait for it.
        return True

    def read_outcomes(self, ending: Status) -> list[Outcome]:
        """The outcome of each of the job's calls."""
        return outcomes(self._handle, ending, len(self._indexes) if self._indexes else 1)

    def set_outcomes(self, found: list[Outcome]) -> None:
        if self._indexes:
            named: Any = _naming_items(Member(self._handle, self._indexes), found)
            self.set_result(named)
        elif found[0].error is None:
            self.set_result(found[0].value)
        else:
            self.set_exception(found[0].error)

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix('>')}, job {self.job.id} ({self.job.name})>"


def _naming_items(member: Member, found: list[Outcome]) -> list[Outcome]:
    """The outcomes of a chunk of `Executor.map`, with errors that name their items."""
    named = []
    for index, outcome in zip(member.indexes, found):
        if outcome.error is not None:
            call = item_text(member, recorded_params(member, index))
            outcome = naming_item(outcome.error, f"Item {index} of the map", call, member)
        named.append(outcome)
    return named


def call_each(function: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    """Call a function with each of a chunk's arguments. The stored jobs of 0.1.0 name this."""
    return [function(*args) for args in chunk]


class _ChunkSubmitter(concurrent.futures.Executor):
    """Submits the chunks of one `map`, for the standard `map` to time, buffer and cancel."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._submitted = 0  # Items.

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        (chunk,) = args
        indexes = range(self._submitted, self._submitted + len(chunk))
        self._submitted = indexes.stop
        return self._executor._submit(fn, [(item, {}) for item in chunk], indexes)


def _chunks_of(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def _values_in(chunks: Any) -> Iterator[Any]:
    """The values in a generator of lists of outcomes. None is held once it has been given."""
    with contextlib.closing(chunks):  # That cancels the jobs which have not started.
        for chunk in chunks:
            chunk.reverse()
            while chunk:
                yield chunk.pop().get()


def _broken_by(cause: BaseException) -> BaseException:
    """The error that a process pool gives once its initializer has failed."""
    from concurrent.futures.process import BrokenProcessPool

    error = BrokenProcessPool(f"{cause} The executor starts no more jobs.")
    error.__cause__ = cause
    return error


class Executor(concurrent.futures.Executor):
    """Runs each call as a job with these options, at most `max_workers` at once.

    It works with `wait`, `as_completed` and asyncio's `run_in_executor`. A job's output is shown
    when it ends. Ctrl-C inside a `with` block cancels the executor's jobs. As with the standard
    executors, the program does not exit while futures are pending.

    Each job first calls `initializer(*initargs)`. If that raises, no more jobs start, and their
    futures and later submits raise `BrokenProcessPool`.

    >>> with farside.Executor(max_workers=2, cpus=1) as executor:
    ...     executor.submit(pow, 2, 3).result()
    ...     list(executor.map(abs, [-1, -2]))
    8
    [1, 2]
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        if isinstance(max_workers, int) and max_workers < 1:
            raise SpecError("max_workers must be greater than 0, or None for no limit.")
        check_positive("max_workers", max_workers)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {type(initializer).__name__}.")
        self._max_workers = max_workers
        self._initializer = initializer
        self._initargs = tuple(initargs)
        self._options = parse_options(options)
        self._group = new_id()
        self._lock = threading.RLock()
        # By job, until that has ended. With the cache, several calls may get one job.
        self._futures: dict[str, list[JobFuture[Any]]] = {}
        self._futures_lock = threading.Lock()  # Unlike the other, it is not held during a submit.
        self._tracker = Tracker()
        self._thread: threading.Thread | None = None  # It runs while there are such futures.
        self._is_shut_down = False
        self._broken: BaseException | None = None  # The failure of the initializer.
        self._gpu_warnings = GpuWarnings()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        """Queue a job for one call, and return its future. Raises what `Task.submit` raises.

        The future's `job` is its `Job`. The future can be cancelled until that job starts.
        """
        return self._submit(fn, [(args, kwargs)])

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[T]:
        """The results of a call for each item, in order. An error names its item.

        A job makes `chunksize` calls, which share the cost of the initializer.
        """
        check_positive("chunksize", chunksize)
        if chunksize > 1 and not callable(task(fn)._work):
            raise SpecError("chunksize: only calls of a function can share a job.")
        chunks = _chunks_of(zip(*iterables), chunksize)
        return _values_in(_ChunkSubmitter(self).map(fn, chunks, timeout=timeout, **more))

    def _submit(
        self, fn: Callable[..., Any], calls: list[Arguments], indexes: range | None = None
    ) -> JobFuture[Any]:
        """Submit one job that makes some calls, and follow it."""
        fn_task = self._task_of(fn)
        with self._lock:
            self._check_open()
            handle = fn_task._start(*calls, group=self._group, parallel=self._max_workers)
            future: JobFuture[Any] = JobFuture(handle, indexes)
            with self._futures_lock:
                self._futures.setdefault(handle.id, []).append(future)
                self._tracker.add(handle)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._collect, name="farside-executor", daemon=False
                )
                self._thread.start()
        return future

    def _task_of(self, fn: Callable[..., Any]) -> Task[..., Any]:
        fn_task = task(fn, **self._options)
        if self._initializer is None:
            return fn_task
        if not callable(fn_task._work):
            raise SpecError("initializer: a command runs no function; give it `env` instead.")
        return Task(Initialized(fn_task._work, self._initializer, self._initargs), fn_task._options)

    def _check_open(self) -> None:
        if self._broken:
            raise _broken_by(self._broken)
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        main_thread = threading.main_thread()
        is_exiting = threading.current_thread() is main_thread and not main_thread.is_alive()
        if is_exiting:  # Nothing would wait for the job.
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    def _unfinished(self) -> list[JobFuture[Any]]:
        with self._futures_lock:
            return [future for futures in self._futures.values() for future in futures]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and with `wait` return once every future is done.

        With `cancel_futures` it first cancels the jobs that have not started.
        """
        with self._lock:
            self._is_shut_down = True
            futures = self._unfinished()
            thread = self._thread
        if cancel_futures:
            for future in reversed(futures):  # From the back, so that none moves up and starts.
                future.cancel()
        if wait and thread and thread is not threading.current_thread():
            thread.join()

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is KeyboardInterrupt:  # A pool's workers would have got the same Ctrl-C.
            handles = [future._handle for future in self._unfinished()]
            cancel_all(handles)
            if any(handle.hit_at for handle in handles):  # Those go on, and are not waited for.
                self._abandon(KeyboardInterrupt())
        self.shutdown()

    def _collect(self) -> None:
        """In the executor's thread: update the futures until no job is left."""
        while True:
            try:
                for handle, status in self._tracker.poll(_POLL_TIMEOUT):
                    self._update(handle, status)
            except BaseException as problem:  # The jobs go on, but nobody may wait here for ever.
                self._abandon(problem)
            if not len(self._tracker):
                with self._lock:
                    if not len(self._tracker):  # A submit may have held the lock.
                        self._tracker.close()
                        self._thread = None
                        return

    def _update(self, handle: Handle, status: Status) -> None:
        """Bring a job's futures up to date. The output of a job that has ended is shown first."""
        futures = list(self._futures.get(handle.id, ()))
        if status.state == State.QUEUED or not futures:
            return
        if not status.state.final:
            for future in futures:
                future.begin()
            return
        with contextlib.suppress(OSError, ValueError):  # Our own streams may be closed.
            Relay(tracebacks=False).write(Tail(handle).read(status))
            self._gpu_warnings.give(handle, status)
        for future in futures:
            self._finish(future, status)
        with self._futures_lock:  # Only now, so that `_abandon` finds them if that has failed.
            latecomers = self._futures.pop(handle.id)[len(futures) :]
            if latecomers:
                self._futures[handle.id] = latecomers
                self._tracker.add(handle)

    def _finish(self, future: JobFuture[Any], ending: Status) -> None:
        """Give the future of a job that has ended its result."""
        if ending.state == State.CANCELLED:
            future.mark_cancelled()
        if not future.begin() or future.done():
            return
        found = future.read_outcomes(ending)
        error = found[0].error
        if isinstance(error, InitializerFailed):
            self._break(error)
            future.set_exception(_broken_by(error))
        else:
            future.set_outcomes(found)

    def _break(self, failure: BaseException) -> None:
        """After the initializer has failed, start no more jobs. Those that have begun go on."""
        import logging

        with self._lock:
            if self._broken:
                return
            logger = logging.getLogger("concurrent.futures")  # Where the standard executors say so.
            logger.critical("Exception in initializer:", exc_info=failure)
            self._broken = failure
        for future in reversed(self._unfinished()):  # From the back, so that none starts.
            handle = future._handle
            is_pending = not (future.done() or future.running())
            if is_pending and handle.backend.withdraw(handle.id) and future.begin():
                future.set_exception(_broken_by(failure))

    def _abandon(self, problem: BaseException) -> None:
        """Stop following the present jobs, and fail their futures with an error of our own."""
        with self._lock:
            self._tracker.close()
            self._tracker = Tracker()
            futures = self._unfinished()
            self._futures = {}
        for future in futures:
            if future.begin() and not future.done():
                future.set_exception(problem)
