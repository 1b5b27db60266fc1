"""`Executor`: jobs behind the interface of `concurrent.futures`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from farside.client.console import Relay
from farside.client.function_payload import title_of
from farside.client.handle import Handle, Tail
from farside.client.results import Outcome, outcomes
from farside.client.task import Task, positive, task
from farside.client.waiting import Tracker, cancel_all
from farside.model.spec import parse_options
from farside.model.status import State, Status
from farside.state.job_index import new_id

P = ParamSpec("P")
T = TypeVar("T")


class _JobFuture(Future[T]):
    def __init__(self, handle: Handle) -> None:
        super().__init__()
        self._handle = handle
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
        """Like any future, only while the job has not started."""
        if self.done() or self.running() or not self._handle.backend.withdraw(self._handle.id):
            return not self.begin()
        return self.mark_cancelled()

    def mark_cancelled(self) -> bool:
        return super().cancel() and not self.begin()


def _each(function: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [function(*args) for args in chunk]


class Executor(concurrent.futures.Executor):
    """Runs each call as a job with these options, at most `max_workers` at once.

    A job's output is shown when it ends. As with the standard executors, the program does not exit
    while futures are pending.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        positive("max_workers", max_workers)
        self._max_workers = max_workers
        self._options = parse_options(options)
        self._group = new_id()
        self._lock = threading.RLock()
        self._futures: dict[str, _JobFuture[Any]] = {}
        self._tracker = Tracker()
        self._thread: threading.Thread | None = None
        self._shut = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        made = task(fn, **self._options)
        with self._lock:
            if self._shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            handle = made._start((args, kwargs), group=self._group, parallel=self._max_workers)
            future = self._futures[handle.id] = _JobFuture[T](handle)
            self._tracker.add(handle)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._collect, name="farside-executor", daemon=False
                )
                self._thread.start()
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[T]:
        positive("chunksize", chunksize)
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **more)
        calls, made = list(zip(*iterables)), task(fn, **self._options)
        chunks = (calls[start : start + chunksize] for start in range(0, len(calls), chunksize))
        each = Task(
            functools.partial(_each, getattr(fn, "_work", fn)),
            {"name": title_of(fn), **made._options},
        )
        results = super().map(each, chunks, timeout=timeout, **more)
        return (value for chunk in results for value in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._shut = True
            futures, thread = list(self._futures.values()), self._thread
        if cancel_futures:
            for future in reversed(futures):  # From the back, so that none moves up and starts.
                future.cancel()
        if wait and thread and thread is not threading.current_thread():
            thread.join()

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is KeyboardInterrupt:  # A pool's workers would have got the same Ctrl-C.
            cancel_all([future._handle for future in list(self._futures.values())])
        self.shutdown()

    def _collect(self) -> None:
        while True:
            try:
                for handle, status in self._tracker.poll(0.05):
                    self._update(handle, status)
            except Exception as problem:  # The jobs go on, but nobody may wait here for ever.
                self._abandon(problem)
            if not len(self._tracker):
                with self._lock:
                    if not len(self._tracker):
                        self._tracker.close()
                        self._thread = None
                        return

    def _update(self, handle: Handle, status: Status) -> None:
        if not status.state.final:
            if status.state != State.QUEUED:
                self._futures[handle.id].begin()
            return
        future = self._futures[handle.id]
        with contextlib.suppress(OSError, ValueError):  # Our own streams may be closed.
            Relay(tracebacks=False).write(Tail(handle).read(status))
        if status.state == State.CANCELLED:
            future.mark_cancelled()
        if future.begin():
            _settle(future, outcomes(handle, status)[0])
        del self._futures[handle.id]

    def _abandon(self, problem: Exception) -> None:
        with self._lock:
            self._tracker.close()
            futures, self._futures, self._tracker = self._futures, {}, Tracker()
        for future in futures.values():
            if future.begin() and not future.done():
                future.set_exception(problem)


def _settle(future: Future[Any], outcome: Outcome) -> None:
    if outcome.error is None:
        future.set_result(outcome.value)
    else:
        future.set_exception(outcome.error)
