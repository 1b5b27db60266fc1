"""The runner: it starts one attempt, watches it to its end, and records how that went."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from farside.model import endings
from farside.model.pause import Pause
from farside.model.policy import retry_with
from farside.model.spec import Options
from farside.model.status import Reason, Status, usage_in_event
from farside.node.debugging.service import DebugService
from farside.node.isolation.process import Isolation
from farside.node.machine import LINUX
from farside.node.runner import child, closing, processes
from farside.node.runner.capture import Capture
from farside.node.runner.facts import note_packages, place_of
from farside.node.runner.function_watch import FunctionWatch
from farside.node.runner.heartbeat import report_pause
from farside.node.runner.last_values import LastValuesKeeper
from farside.node.runner.log_limit import Log, trim_metrics
from farside.node.runner.masking import Masker
from farside.node.runner.signal_pipe import signal_pipe
from farside.node.runner.usage import mean
from farside.node.workdir.open_files import note_open_files
from farside.state.disk_full import retry_while_full
from farside.state.files import append
from farside.state.job_folder import CHECKPOINT, METRICS, OUTPUT, OUTPUTS, RUNNER_EVENTS, STOPPING
from farside.state.log_frames import TRACEBACK
from farside.state.staging_spec import left_out_of

# Times are in seconds, and moments are counted from the start of the attempt.
_SETTLE = 0.25  # For the job's leftover processes to finish by themselves.
_TERMINATE_AGAIN = 0.1  # After a SIGTERM that could not reach the job yet.
_KILL_AGAIN = 0.02  # After a SIGKILL, for any process that forked meanwhile.
_LOG_PATIENCE = 5  # For a full disk to take the end of the log.
_METRICS_TURN = 0.02  # For reading new metrics, at each sample.
_LAST_METRICS_TURN = 1.0  # And at the end.
_SHORTEST_SAMPLE_PAUSE = 0.02
_LONGEST_SAMPLE_PAUSE = 2
_BATCH = 0.002  # To let a busy printer fill its pipe, rather than wake for every line.
_BATCH_FROM = 0.05  # The moment from which that is done.

_SMALL_READ = 2048  # Bytes. Fewer than this are worth waiting for more.
_ENDED_BY_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)  # The latter is a shell's way.


def _sample_pause(age: float, cost: float, usual: float) -> float:
    """The seconds until a job's next sample, given how long the last one took.

    It is short while the job is young, and sampling takes no more than a twentieth of the time.
    """
    for_age = min(_SHORTEST_SAMPLE_PAUSE + age / 20, usual)
    for_cost = min(20 * cost, _LONGEST_SAMPLE_PAUSE)
    return max(for_age, for_cost)


class Supervisor:
    """Runs one attempt. Call `start` once that is claimed; then, in the parent, `finish`."""

    def __init__(self, isolation: Isolation) -> None:
        launch = isolation.launch
        self.isolation = isolation
        self.readers: dict[int, Callable[[], object]] = {}  # Others' descriptors to attend to.
        self._launch = launch
        self._log = Log(launch.file(OUTPUT), launch.record.spec.max_log_size)
        self._capture = self._new_capture(launch.submit_context.terminals)
        if masker := Masker(launch.record.spec.secrets, launch.submit_context.environment):
            self._capture.masker = masker
        self._last_values = LastValuesKeeper(launch)
        self._capture.interleaver.is_relayed = launch.in_container
        self._meter = isolation.meter
        self._debugging = DebugService(isolation, self._log, self._capture)
        self._reported_pause = Pause()
        self._pid = 0
        self._exit_code: int | None = None
        self._verdict: Status | None = None  # Why we ended the job, if we did.
        self._got_sigterm = False  # This runner, and not its job.
        self._terminate_at = math.inf
        self._kill_at = math.inf
        self._next_sample = _SHORTEST_SAMPLE_PAUSE
        self._next_report = report_pause(age=0)
        self._function = FunctionWatch(launch, self._log_traceback)
        self._has_noted_lingering = False
        self._owes_result = bool(launch.record.call)
        # These two are recorded with the ending. A distributed job may have them from another node.
        self._is_log_cut = False
        self._failed_rank = ""

    def _new_capture(self, terminals: Mapping[str, Sequence[int]]) -> Capture:
        return Capture(self._log, terminals)

    def start(self, **facts: object) -> bool:
        """Fork the job's process, ready for its work, and return True in that process alone."""
        launch = self._launch
        for name in (OUTPUTS, CHECKPOINT):
            retry_while_full(partial(launch.folder.make, name))
        retry_while_full(self._debugging.prepare)
        processes.adopt_orphans()
        facts["file_time"] = os.path.getmtime(launch.file(RUNNER_EVENTS))
        facts.update(place_of(launch))
        isolation_facts = self.isolation.open()
        retry_while_full(
            partial(self._note, "started", runner=os.getpid(), **isolation_facts, **facts)
        )
        self._pid = processes.fork()
        in_job = self._pid == 0
        if in_job:
            self._enter_job()
        return in_job

    def _enter_job(self) -> None:
        child.enter(self.isolation, self._capture)

    def finish(self) -> bool:
        """Return when every process of the job is gone: True if no attempt is to follow."""
        self._capture.detach()
        with signal_pipe(signal.SIGCHLD, signal.SIGTERM) as signals:
            self.readers[signals] = partial(self._read_signals, signals)
            self._debugging.listen(self.readers)
            note_packages(self._launch)  # While the job starts, so that it need not wait.
            while self._reap():
                self._do_what_is_due()
                self._wait()
            self._notice_stop_of_all(signals)
            self._debugging.close()
            self._capture.drain()
            return self._record_end()

    def check_cancelled(self) -> None:
        """Begin to stop the job if it has been cancelled."""
        if self._launch.folder.cancelled():
            self._stop(endings.cancelled(), self._launch.grace)

    def _note(self, event: str, **facts: object) -> None:
        self._launch.folder.note(self._launch.attempt, RUNNER_EVENTS, event, **facts)

    # While the job runs.

    def _read_signals(self, signals: int) -> None:
        """Stop the job on SIGTERM. SIGCHLD only had to wake `_wait`."""
        if signal.SIGTERM in os.read(signals, 4096):
            self._got_sigterm = True
            self.check_cancelled()
            self._stop(endings.preempted(), self._launch.grace)

    def _notice_stop_of_all(self, signals: int) -> None:
        """Count a job that SIGTERM has ended as preempted, if this runner gets one too.

        At a logout or a shutdown systemd signals every process, and the job may be the first.
        """
        if self._verdict or self._exit_code not in _ENDED_BY_SIGTERM:
            return
        while not self._got_sigterm and select.select([signals], [], [], _SETTLE)[0]:
            self._read_signals(signals)
        if self._got_sigterm:
            is_cancelled = self._launch.folder.cancelled()
            self._verdict = endings.cancelled() if is_cancelled else endings.preempted()

    def _reap(self) -> bool:
        """Collect the dead, and say whether anything lives. As a subreaper we would know."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                if not LINUX:
                    processes.send_signal([-self._pid], signal.SIGKILL)
                return False
            if not pid:
                return True
            self._meter.count_ended(pid, usage)
            if pid == self._pid:
                self._meter.stop_sampling_gpus()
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

    def _explain_timeout(self, timeout: float) -> Status:
        return self._debugging.explain_timeout(timeout)

    def _do_what_is_due(self) -> None:
        timeout = self._launch.record.spec.timeout
        is_ending = self._verdict is not None or self._exit_code is not None
        if timeout and self._meter.elapsed() >= timeout and not is_ending:
            self._stop(self._explain_timeout(timeout), self._launch.grace)
        if self._meter.elapsed() >= self._next_sample:
            self._sample()
        now = self._meter.elapsed()
        is_signal_due = now >= min(self._kill_at, self._terminate_at)
        if is_signal_due and self._exit_code is None:
            note_open_files(self._launch.kept, self._launch.file(""))
        if now >= self._kill_at:
            self.isolation.signal(self._pid, signal.SIGKILL)
            self._kill_at = now + _KILL_AGAIN
        elif now >= self._terminate_at:
            # A stopped process must run to handle it.
            reached = self.isolation.signal(self._pid, signal.SIGTERM, signal.SIGCONT)
            self._terminate_at = math.inf if reached else now + _TERMINATE_AGAIN

    def _sample(self) -> None:
        """Measure the job and hold it to its limits, and do the other periodic chores."""
        began = self._meter.elapsed()
        held = self._meter.sample()
        limit = self.isolation.limit
        if limit and self.isolation.past_limit(held):
            self._stop(endings.out_of_memory(limit, max(held, limit)), grace=0)
        now = self._meter.elapsed()
        pause = _sample_pause(age=now, cost=now - began, usual=self.isolation.sampling_interval)
        self._next_sample = now + pause
        self.check_cancelled()
        self._notice_lingering(now)
        self._trim_metrics()
        self._last_values.catch_up(_METRICS_TURN)
        self._meter.sample_gpus()
        with contextlib.suppress(OSError):
            self._log.flush()
        self._debugging.activity.look()
        if now >= self._next_report or self._debugging.pause != self._reported_pause:
            self._report_usage(now, held)

    def _report_usage(self, now: float, held: int) -> None:
        """Record one node's usage so far."""
        self._next_report = now + report_pause(age=now)
        with contextlib.suppress(OSError):  # A full disk is no reason to end the job.
            nodes = self._launch.nodes_here
            usage = mean(self._meter.usage(), nodes)
            self._reported_pause = self._debugging.pause
            self._note(
                "usage",
                **usage_in_event(usage),
                memory=held // nodes,
                losses=self._losses(),
                pause=self._reported_pause._asdict(),
                **self._meter.latest_gpu_figures(),
            )

    def _log_traceback(self, traceback: bytes) -> None:
        self._capture.write(TRACEBACK, traceback)

    def _notice_lingering(self, now: float) -> None:
        """Say once in the log if the job's process stays on after its function has ended.

        One that stays on after a failure of its setup is stopped instead.
        """
        is_lingering = self._function.ended_a_while_ago(now) and self._exit_code is None
        if not is_lingering or self._has_noted_lingering:
            return
        self._has_noted_lingering = True
        self._function.is_over()  # Its failure may have been written after its result.
        if failure := self._function.setup_failure():
            self._stop(failure, self._launch.grace)
            return
        how = self._function.failure.get("message", "The function has returned")
        self._log.note(f"{how}, but a thread or process that it started is still running.")

    def _wait(self) -> None:
        """Sleep until something is due or a descriptor is ready, and read those that are."""
        now = self._meter.elapsed()
        wake_at = min(self._next_sample, self._terminate_at, self._kill_at)
        timeout = self._launch.record.spec.timeout
        if timeout and timeout > now:
            wake_at = min(wake_at, timeout)
        streams = self._capture.streams
        ready, _, _ = select.select([*streams, *self.readers], [], [], max(0, wake_at - now))
        with_output = [descriptor for descriptor in ready if descriptor in streams]
        size = self._capture.pump() if with_output else 0
        for descriptor in ready:
            if descriptor in self.readers:
                self.readers[descriptor]()
        was_only_output = len(with_output) == len(ready)
        if was_only_output and 0 < size < _SMALL_READ and now > _BATCH_FROM:
            time.sleep(_BATCH)

    # Once the job is gone.

    def _record_end(self) -> bool:
        """Record how the attempt ended, and return True if no attempt is to follow."""
        launch = self._launch
        self._meter.stop()
        status = self._conclude()
        self._log.write_tail()
        with contextlib.suppress(OSError):
            retry_while_full(self._log.flush, patience=_LOG_PATIENCE)
        if self._log.is_cut:
            self._is_log_cut = True
        if losses := self._losses():
            status = replace(status, message=f"{status.message.rstrip('.')}. {losses}")
        self._last_values.catch_up(_LAST_METRICS_TURN)
        status, retry = self._decide(status)
        if retry is not None:
            closing.log_retry(launch, self._log, status, retry)
        closing.close_files(launch, self._log, status, is_final=retry is None)
        traceback = self._function.failure.get("traceback", "")
        closing.record_ending(
            launch,
            self._log,
            status,
            retry,
            missing=closing.not_found(launch, status, self._capture.stderr_tail, traceback),
            log_cut=self._is_log_cut,
            failed_rank=self._failed_rank,
        )
        return retry is None

    def _conclude(self) -> Status:
        """Close the isolation, and work out how the attempt ended."""
        is_function_over = self._function.is_over()
        code, from_isolation = self.isolation.close(self._exit_code or 0, self._capture.stderr_tail)
        imposed = self._imposed_ending(from_isolation)
        out_of_memory = imposed is not None and imposed.reason == Reason.OUT_OF_MEMORY
        closing.note_torn_files(self._launch, self._log, code, out_of_memory=out_of_memory)
        usage = self.isolation.usage(out_of_memory=out_of_memory)
        if out_of_memory and self.isolation.limit:
            imposed = self.isolation.out_of_memory(usage.peak_memory)
        ending = self._ending(code, imposed, is_function_over=is_function_over)
        return endings.of_attempt(ending, self._launch.attempt, usage)

    def _imposed_ending(self, from_isolation: Status | None) -> Status | None:
        """The ending that this runner or the isolation gave the job, if either did."""
        if from_isolation is None:
            return self._verdict
        # The job's own process knows better why it did not start.
        if from_isolation.reason == Reason.SETUP and self._function.failure:
            return self._verdict
        # Whoever stopped it from outside may have told the isolation more.
        if self._verdict is None or self._verdict.reason == Reason.PREEMPTED:
            return from_isolation
        return self._verdict

    def _ending(self, code: int, imposed: Status | None, *, is_function_over: bool) -> Status:
        """The ending of a job whose process exited with `code`, which is negative for a signal."""
        failure = self._function.failure
        setup_failure = self._function.setup_failure()
        if setup_failure and imposed in (None, setup_failure):
            return setup_failure
        if imposed is not None:
            ending = imposed
        elif code and failure:
            return endings.reported_failure(Reason(failure["reason"]), failure["message"])
        elif code == 0 and (is_function_over or not self._owes_result):
            return endings.succeeded()
        elif code < 0:
            ending = endings.signalled(-code, self._capture.stderr_tail)
        else:
            ending = endings.exited(code, self._exception_behind(code))
        if is_function_over:
            return endings.after_the_function(ending, failure.get("message", ""))
        return ending

    def _exception_behind(self, code: int) -> str:
        """The uncaught exception for which the job's command exited, if any."""
        if not self._launch.record.command:
            return ""
        from farside.node.debugging.uncaught import exception_behind

        return exception_behind(code, self._launch.file(""))

    def _trim_metrics(self) -> list[str]:
        return trim_metrics(self._launch.file(METRICS), self._launch.record.spec.max_log_size)

    def _losses(self) -> str:
        """Sentences on what the job's log, metrics and environment lack."""
        losses = [*self._log.losses, *self._trim_metrics()]
        missing = left_out_of(self._launch.staged.environment)
        if missing and self._launch.is_leader:  # Another node's ending becomes part of node 0's.
            losses.append(
                f"Its environment lacks {', '.join(missing)}, which could not be installed."
            )
        return " ".join(losses)

    def _decide(self, status: Status) -> tuple[Status, Options | None]:
        """The ending to record, and what the next attempt overrides if there is one."""
        launch = self._launch
        return status, retry_with(launch.record.spec, launch.resources, status, launch.most_memory)
