"""The runner: it starts one attempt, watches it to its end, and records how that went."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from farside.model import endings
from farside.model.errors import Error
from farside.model.policy import retry_with
from farside.model.spec import Options
from farside.model.status import EXIT_CANCELLED, Reason, State, Status
from farside.model.units import format_size
from farside.node.isolation.process import Isolation
from farside.node.machine import LINUX
from farside.node.runner import child, processes
from farside.node.runner.capture import Capture
from farside.node.runner.log_limit import Log, trim_metrics
from farside.node.runner.masking import Masker
from farside.node.runner.usage import mean
from farside.node.workdir.manifest import shown_name
from farside.node.workdir.open_files import note_ending, note_open_files
from farside.node.workdir.write_log import note_writes
from farside.state.disk_full import with_room
from farside.state.files import append, recall, sync
from farside.state.job_folder import (
    CHECKPOINT,
    FAILURE,
    METRICS,
    OUTPUT,
    OUTPUTS,
    RESULT,
    RUNNER_EVENTS,
    STOPPING,
)
from farside.state.log_frames import TRACEBACK
from farside.state.staging_spec import left_out_of

_SETTLE = 0.25  # Seconds for the job's leftover processes to finish by themselves.
_LINGERING = 3.0  # Seconds that a process may take to exit before that is worth a word.
_WORTH_SYNCING = 10.0  # Seconds of work from which a result is flushed to the disk.
_BATCH = 0.002  # Seconds to let a busy printer fill its pipe, rather than wake for every line.


def fork() -> int:
    with warnings.catch_warnings():
        # Python counts the idle native threads of libraries that are known to handle a fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


class Supervisor:
    """Call `start` once the attempt is claimed; then, in the parent, `finish`."""

    def __init__(self, isolation: Isolation) -> None:
        self.isolation = isolation
        self._launch = launch = isolation.launch
        self._log = Log(launch.file(OUTPUT), launch.record.spec.max_log_size)
        self._capture = self._new_capture(launch.submit_context.terminals)
        if masker := Masker(launch.record.spec.secrets, launch.submit_context.environment):
            self._capture.masker = masker
        self._meter = isolation.meter
        self._pid = 0
        self._exit_code: int | None = None
        self._verdict: Status | None = None  # Why we ended the job, if we did.
        self._terminate_at = self._kill_at = math.inf
        self._next_sample = 0.02
        self._next_report = 1.0
        self._failure: dict[str, str] | None = None
        self._function_ended = math.inf
        self._owes_result = bool(launch.record.call)
        self.readers: dict[int, Callable[[], object]] = {}  # Others' descriptors to attend to.

    def _new_capture(self, terminals: Mapping[str, Sequence[int]]) -> Capture:
        return Capture(self._log, terminals)

    def start(self, **facts: object) -> bool:
        """Fork the job's process, ready for its work, and return True in that process alone."""
        launch = self._launch
        for name in (OUTPUTS, CHECKPOINT):
            with_room(partial(launch.folder.make, name))
        processes.adopt_orphans()
        facts["file_time"] = os.path.getmtime(launch.file(RUNNER_EVENTS))
        with_room(
            partial(self._note, "started", runner=os.getpid(), **self.isolation.open(), **facts)
        )
        self._pid = fork()
        if not self._pid:
            child.enter(self.isolation, self._capture)
        return not self._pid

    def finish(self) -> bool:
        """Return when every process of the job is gone: True if no attempt is to follow."""
        self._capture.detach()
        with self._hearing_signals():
            while self._reap():
                self._act()
                self._wait()
            self._capture.drain()
            return self._record_end()

    def _record_end(self) -> bool:
        self._meter.stop()
        status, launch = self._conclude(), self._launch
        self._log.add_last_words()
        with contextlib.suppress(OSError):
            with_room(self._log.flush, patience=5)
        if losses := self._losses():
            status = replace(status, message=f"{status.message.rstrip('.')}. {losses}")
        status, retry = self._decide(status)
        if retry is not None:
            more = replace(launch.resources, memory=retry.get("memory"), max_memory=None)
            limit = more.memory_limit if status.reason == Reason.OUT_OF_MEMORY else None
            self._log.note(
                f"Attempt {launch.attempt} failed. {status.message.rstrip('.')}. Trying again"
                + (f" with {format_size(limit)}." if limit else ".")
            )
        self._close_files(status, is_final=retry is None)
        last_words = self._capture.stderr_tail.decode(errors="replace")
        last_words += "\n" + (self._failure or {}).get("traceback", "")
        missing = []
        if launch.staging and status.reason:  # By the paths that the submitter knows.
            missing = endings.not_found(last_words.replace(launch.work, ""))
        costly = status.usage.wall_seconds > _WORTH_SYNCING
        if costly:
            sync(launch.file(RESULT))
        with_room(partial(launch.folder.end, RUNNER_EVENTS, status, retry, missing=missing))
        if costly:
            sync(launch.file(RUNNER_EVENTS))
        return retry is None

    def _close_files(self, status: Status, *, is_final: bool) -> None:
        """Call before the ending is recorded, since jobs that run `after` this one start then."""
        launch = self._launch
        if not launch.record.code.copied:
            with contextlib.suppress(Error, OSError):
                note_writes(launch)
        if is_final and launch.has_own_directory and launch.leads:
            from farside.node.workdir.ending import close_directory

            succeeded = status.state == State.SUCCEEDED
            for remark in close_directory(launch.home, launch.folder, succeeded=succeeded):
                self._log.note(remark)

    def _trim_metrics(self) -> list[str]:
        return trim_metrics(self._launch.file(METRICS), self._launch.record.spec.max_log_size)

    def _losses(self) -> str:
        losses = [*self._log.losses, *self._trim_metrics()]
        missing = left_out_of(self._launch.staged.environment)
        if missing and self._launch.leads:  # Another node's ending becomes part of node 0's.
            losses.append(
                f"Its environment lacks {', '.join(missing)}, which could not be installed."
            )
        return " ".join(losses)

    def _decide(self, status: Status) -> tuple[Status, Options | None]:
        """The ending to record, and what the next attempt overrides if there is one."""
        launch = self._launch
        return status, retry_with(launch.record.spec, launch.resources, status, launch.most_memory)

    def check_cancelled(self) -> None:
        if self._launch.folder.cancelled():
            self._stop(endings.cancelled(), self._launch.grace)

    def _note(self, event: str, **facts: object) -> None:
        self._launch.folder.note(self._launch.attempt, RUNNER_EVENTS, event, **facts)

    @contextlib.contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)

        def on_signal() -> None:
            if signal.SIGTERM in os.read(woken, 4096):
                self.check_cancelled()
                self._stop(endings.preempted(), self._launch.grace)

        self.readers[woken] = on_signal
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        before = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGCHLD, signal.SIGTERM)}
        yield
        for number, handler in before.items():  # The next job will inherit these.
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        os.close(woken)
        os.close(wake)

    def _reap(self) -> bool:
        """Collect the dead, and say whether anything lives. As a subreaper we would know."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                if not LINUX:
                    processes.send([-self._pid], signal.SIGKILL)
                return False
            if not pid:
                return True
            self._meter.count_ended(usage)
            if pid == self._pid:
                self._exit_code = os.waitstatus_to_exitcode(status)
                if self._kill_at == math.inf:
                    self._terminate_at = self._meter.elapsed() + _SETTLE
                    self._kill_at = self._terminate_at + self._launch.grace

    def _stop(self, verdict: Status, grace: float) -> None:
        """End the job for a reason of ours. The first reason stands, unless the work is done."""
        now = self._meter.elapsed()
        if self._verdict is None and self._exit_code is None:
            self._verdict = verdict
            self._terminate_at = now if grace else math.inf
            with contextlib.suppress(OSError):
                append(self._launch.file(STOPPING), b"")
        self._kill_at = min(self._kill_at, now + grace)

    def _act(self) -> None:
        """Do whatever has come due."""
        timeout = self._launch.record.spec.timeout
        if timeout and self._meter.elapsed() >= timeout:
            self._stop(endings.timed_out(timeout), self._launch.grace)
        if self._meter.elapsed() >= self._next_sample:
            self._sample()
        now = self._meter.elapsed()
        if self._exit_code is None and now >= min(self._kill_at, self._terminate_at):
            note_open_files(self._launch.kept, self._launch.file(""))
        if now >= self._kill_at:
            self.isolation.signal(self._pid, signal.SIGKILL)
            self._kill_at = now + 0.02  # Again, for any that forked meanwhile.
        elif now >= self._terminate_at:
            # A stopped process must run to handle it.
            reached = self.isolation.signal(self._pid, signal.SIGTERM, signal.SIGCONT)
            self._terminate_at = math.inf if reached else now + 0.1

    def _sample(self) -> None:
        began = self._meter.elapsed()
        held = self._meter.sample()
        if (limit := self.isolation.limit) and self.isolation.past_limit(held):
            self._stop(endings.out_of_memory(limit, max(held, limit)), grace=0)
        now, longest = self._meter.elapsed(), self.isolation.sampling_interval
        # Often while the job is young, and never for more than a twentieth of the time.
        self._next_sample = now + max(min(0.02 + now / 20, longest), min(20 * (now - began), 2))
        self.check_cancelled()
        self._notice_lingering(now)
        self._trim_metrics()
        self._meter.sample_gpus()
        with contextlib.suppress(OSError):
            self._log.flush()
        if now >= self._next_report:
            self._next_report = now + min(max(1, now / 10), 60)
            with contextlib.suppress(OSError):  # A full disk is no reason to end the job.
                many = self._launch.nodes_here
                usage = vars(mean(self._meter.usage(), many))
                self._note("usage", usage=usage, memory=held // many, losses=self._losses())

    def _function_is_over(self) -> bool:
        """Also puts its traceback, if it has one, in the log."""
        if self._failure is None:
            self._failure = recall(self._launch.file(FAILURE))
            if self._failure and (trace := self._failure.get("traceback")):
                self._log_traceback(trace.encode(errors="backslashreplace"))
        return self._failure is not None or os.path.exists(self._launch.file(RESULT))

    def _log_traceback(self, trace: bytes) -> None:
        self._capture.write(TRACEBACK, trace)

    def _notice_lingering(self, now: float) -> None:
        if self._function_ended == math.inf and now > 1 and self._function_is_over():
            self._function_ended = now
        elif now > self._function_ended + _LINGERING > 0 and self._exit_code is None:
            self._function_ended = -math.inf
            self._function_is_over()
            how = self._failure["message"] if self._failure else "The function has returned"
            self._log.note(f"{how}, but a thread or process that it started is still running.")

    def _wait(self) -> None:
        now, timeout = self._meter.elapsed(), self._launch.record.spec.timeout or 0
        due = [self._next_sample, self._terminate_at, self._kill_at]
        pause = min([*due, timeout] if timeout > now else due) - now
        ready, _, _ = select.select([*self._capture.streams, *self.readers], [], [], max(0, pause))
        sizes = [self._capture.pump(fd) for fd in ready if fd in self._capture.streams]
        for descriptor in ready:
            if descriptor in self.readers:
                self.readers[descriptor]()
        if len(sizes) == len(ready) and 0 < sum(sizes) < 2048 and now > 0.05:
            time.sleep(_BATCH)

    def _conclude(self) -> Status:
        over, tail, limit = (
            self._function_is_over(),
            self._capture.stderr_tail,
            self.isolation.limit,
        )
        code, ending = self.isolation.close(self._exit_code or 0, tail)
        if ending and ending.reason == Reason.SETUP and self._failure:
            ending = None  # The job's own process knows better why it did not start.
        # Whoever stopped it from outside may have told the isolation more.
        vague = self._verdict is None or self._verdict.reason == Reason.PREEMPTED
        ending = (ending or self._verdict) if vague else self._verdict
        full = ending is not None and ending.reason == Reason.OUT_OF_MEMORY
        killed = code < 0 or code == EXIT_CANCELLED
        if torn := note_ending(self._launch.file(""), killed=killed, out_of_memory=full):
            names = ", ".join(shown_name(self._launch.record.cwd, name) for name in torn[:3])
            self._log.note(f"It was killed while it wrote {names}, so that may be incomplete.")
        usage = self.isolation.usage(out_of_memory=full)
        if limit and full:
            ending = endings.out_of_memory(limit, usage.peak_memory)
        if ending is None and self._failure and code:
            ending = endings.as_told(Reason(self._failure["reason"]), self._failure["message"])
        elif ending is None and not code and (over or not self._owes_result):
            ending = endings.succeeded()
        else:
            ending = ending or (
                endings.signalled(-code, tail) if code < 0 else endings.exited(code)
            )
            if over:
                ending = endings.after_the_function(ending, (self._failure or {}).get("message"))
        return endings.of_attempt(ending, self._launch.attempt, usage)
