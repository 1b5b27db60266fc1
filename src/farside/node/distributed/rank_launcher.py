"""The job's process of a distributed job: it forks one machine's ranks, and watches them.

It marks their lines, and when one fails it stops the rest and says which failed first. It speaks
with its runner through files: either of them may make `stopping`.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import selectors
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from farside.model import endings
from farside.model.status import EXIT_CANCELLED, Reason, Status
from farside.node.debugging.uncaught import exception_behind
from farside.node.distributed.rank_env import RankSpec
from farside.node.runner import child, processes
from farside.node.runner.masking import Masker
from farside.node.runner.processes import fork
from farside.node.workdir.open_files import note_open_files
from farside.state.disk_full import retry_while_full
from farside.state.files import append, read_json, read_json_or_none, write_json
from farside.state.job_folder import (
    BLAME,
    DONE,
    FAILURE,
    RANK_PIDS,
    RANK_PLAN,
    RANKS,
    RESULT,
    STOPPING,
    JobFolder,
)
from farside.state.log_frames import STDERR, STDOUT, marked, whole_lines

_TICK = 0.05  # Seconds between two checks of the ranks.
_EXITING_TICK = 0.005  # The same, once all have closed their streams and so are about to exit.
_SETTLE = 1.0  # Seconds for a rank that is on its way out to get there by itself.
_BURST = 10.0  # Seconds within which tracebacks, and an exit after them, are one failure.
_CHUNK = 2**16
_MOST_FINAL_READS = 64
_STDERR_KEPT = 2**15  # Bytes.
_TRACEBACK = b"Traceback (most recent call last)"


class _RankFailure(NamedTuple):
    """How a rank failed, and when that began."""

    spec: RankSpec
    began: float
    ending: Status
    traceback: str = ""


class _Rank:
    """The process of one rank, as the launcher sees it."""

    def __init__(self, spec: RankSpec, attempt_folder: str, *, is_function: bool) -> None:
        self.spec = spec
        self._attempt_folder = attempt_folder
        self.folder = f"{attempt_folder}/{RANKS}/{spec.rank}"
        retry_while_full(lambda: os.makedirs(self.folder, exist_ok=True))
        self.read_ends: dict[int, int] = {}  # Of its pipes, by stream.
        self.write_ends: dict[int, int] = {}
        for stream in (STDOUT, STDERR):
            self.read_ends[stream], self.write_ends[stream] = os.pipe()
        self.pid = 0
        self.exit_code: int | None = None
        self.ended_at = math.inf
        self.was_stopped = False  # Whether it was told to end before it did.
        self._is_function = is_function
        self._unfinished = {STDOUT: b"", STDERR: b""}
        self._stderr = b""  # From the start of its latest burst of tracebacks.
        self._burst_began = -math.inf
        self._last_traceback_at = -math.inf

    @property
    def is_running(self) -> bool:
        return self.exit_code is None

    def relay(self, stream: int, data: bytes) -> None:
        """Print the lines that `data` completes, with their marks. Empty is the stream's end."""
        pending = self._unfinished[stream] + data
        lines, self._unfinished[stream] = whole_lines(pending, last=not data)
        if stream == STDERR:
            self._remember_stderr(lines)
        if self.spec.title:
            lines = marked(lines, self.spec.rank)
        target = sys.stdout if stream == STDOUT else sys.stderr
        target.buffer.write(lines)
        target.buffer.flush()

    def _remember_stderr(self, lines: bytes) -> None:
        if _TRACEBACK in lines:
            now = time.time()
            if now > self._last_traceback_at + _BURST:
                line_start = lines.rfind(b"\n", 0, lines.index(_TRACEBACK)) + 1
                lines = lines[line_start:]
                self._stderr = b""
                self._burst_began = now
            self._last_traceback_at = now
        self._stderr = (self._stderr + lines)[-_STDERR_KEPT:]

    def failure(self) -> _RankFailure | None:
        """How it has failed, if it has. A function may fail and not exit."""
        reported = read_json_or_none(f"{self.folder}/{FAILURE}")
        if reported is not None:
            return _RankFailure(
                self.spec,
                began=reported.get("time", 0),
                ending=endings.reported_failure(Reason(reported["reason"]), reported["message"]),
                traceback=reported.get("traceback", ""),
            )
        code = self.exit_code
        if code is None or self.was_stopped:
            return None
        if code == 0 and not self._owes_result():
            return None
        if code < 0:
            began = self.ended_at - _SETTLE  # Its peers notice that as soon as we do.
            return _RankFailure(self.spec, began, endings.signalled(-code, self._stderr))
        return self._failure_by_exit(code)

    def _owes_result(self) -> bool:
        """Whether it is a worker whose function has not returned."""
        if not self._is_function or self.spec.is_server:
            return False
        return not os.path.exists(f"{self.folder}/{RESULT}")

    def _failure_by_exit(self, code: int) -> _RankFailure:
        """The failure of a rank that exited, with the tracebacks that it printed just before."""
        ending = endings.exited(code, exception_behind(code, self._attempt_folder, self.spec.rank))
        if self.ended_at > self._last_traceback_at + _BURST:
            return _RankFailure(self.spec, self.ended_at, ending)
        traceback = self._stderr.decode(errors="replace")
        return _RankFailure(self.spec, self._burst_began, ending, traceback)


def _set_variables(variables: Mapping[str, str]) -> None:
    """Set a rank's variables, and note for `outer_environment` what they replace."""
    changes = json.loads(os.environ.get("FARSIDE_OUTER", "{}"))
    for name, value in variables.items():
        if name in changes:
            _, outer = changes[name]
        else:
            outer = os.environ.get(name)
        changes[name] = value, outer
    os.environ.update(variables, FARSIDE_OUTER=json.dumps(changes))


class _RankLauncher:
    """Carries out the plan that the runner has left in the attempt's folder."""

    def __init__(self, attempt_folder: str) -> None:
        plan = read_json(f"{attempt_folder}/{RANK_PLAN}")
        self.command: list[str] = plan["command"]  # Empty for a function.
        self._specs = [RankSpec(*values) for values in plan["seats"]]
        self._grace: float = plan["grace"]
        self._is_only_machine: bool = plan["alone"]
        self._attempt_folder = attempt_folder
        self._ranks: list[_Rank] = []
        self._is_signalled = False  # Whether the ranks were told to end, from here or outside.
        self._terminate_at = math.inf
        self._kill_at = math.inf
        self._next_check = 0.0

    def fork_ranks(self) -> _Rank | None:
        """Fork every rank. Returns a rank in its own process, and None in this one."""
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            for spec in self._specs:
                rank = _Rank(spec, self._attempt_folder, is_function=not self.command)
                self._ranks.append(rank)
                rank.pid = fork()
                if rank.pid == 0:
                    self._become(rank)
                    return rank
                for write_end in rank.write_ends.values():
                    os.close(write_end)
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._record_pids()
            return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)

    def _record_pids(self) -> None:
        """Note which process is which rank, for the job's stacks."""
        ranks = {rank.pid: rank.spec.title for rank in self._ranks}
        pids = {"launcher": os.getpid(), "ranks": ranks}
        with contextlib.suppress(OSError):
            write_json(f"{self._attempt_folder}/{RANK_PIDS}", pids)

    def _on_sigterm(self, number: int, frame: object) -> None:
        self._is_signalled = True

    def _become(self, rank: _Rank) -> None:
        """Give this new process a rank's streams and variables."""
        processes.die_with_parent()
        for stream, write_end in rank.write_ends.items():
            os.dup2(write_end, stream)
            os.close(write_end)
        for each in self._ranks:
            for read_end in each.read_ends.values():
                os.close(read_end)
        _set_variables(rank.spec.variables)

    def _running(self) -> list[_Rank]:
        return [rank for rank in self._ranks if rank.is_running]

    def _workers(self) -> list[_Rank]:
        return [rank for rank in self._ranks if not rank.spec.is_server]

    def watch(self) -> int:
        """Relay the ranks' output until the end, and return what this process should exit with."""
        selector = selectors.DefaultSelector()
        for rank in self._ranks:
            for stream, read_end in rank.read_ends.items():
                selector.register(read_end, selectors.EVENT_READ, (rank, stream))
        while True:
            now = time.monotonic()
            if now >= self._next_check:
                self._reap()
                self._check_for_the_end()
                if self._is_stopping and not self._running():
                    break
                self._send_due_signal()
                is_exiting = not selector.get_map() and self._running()
                self._next_check = now + (_EXITING_TICK if is_exiting else _TICK)
            self._relay(selector, timeout=self._next_check - now)
        self._relay_the_rest(selector)
        return self._conclude()

    def _relay(self, selector: selectors.BaseSelector, timeout: float) -> bool:
        """Read once from each stream that becomes ready in time. False if none did."""
        ready = selector.select(timeout)
        for key, _ in ready:
            rank, stream = key.data
            data = os.read(key.fd, _CHUNK)
            rank.relay(stream, data)
            if not data:
                selector.unregister(key.fd)
                self._next_check = 0.0  # Its rank has probably ended.
        return bool(ready)

    def _relay_the_rest(self, selector: selectors.BaseSelector) -> None:
        for _ in range(_MOST_FINAL_READS):  # A child that still holds a pipe cannot prolong this.
            if not self._relay(selector, timeout=0):
                break
        for key in selector.get_map().values():
            rank, stream = key.data
            rank.relay(stream, b"")

    def _reap(self) -> None:
        for rank in self._running():
            pid, status = os.waitpid(rank.pid, os.WNOHANG)
            if pid:
                rank.exit_code = os.waitstatus_to_exitcode(status)
                rank.ended_at = time.time()
                rank.was_stopped = self._is_signalled

    @property
    def _is_stopping(self) -> bool:
        return self._kill_at < math.inf

    def _check_for_the_end(self) -> None:
        """Let the runner know of a failure or of the workers' end, and plan the stop when due."""
        now = time.monotonic()
        stopping_file = f"{self._attempt_folder}/{STOPPING}"
        has_failed = any(rank.failure() for rank in self._ranks)
        is_done = not any(worker.is_running for worker in self._workers())
        if has_failed or (is_done and self._is_only_machine):
            retry_while_full(lambda: append(stopping_file, b""))
        elif is_done:  # The parameter servers stay for the workers of other machines.
            retry_while_full(lambda: append(f"{self._attempt_folder}/{DONE}", b""))
        if not self._is_stopping and (self._is_signalled or os.path.exists(stopping_file)):
            self._terminate_at = now if is_done else now + _SETTLE
            self._kill_at = self._terminate_at + self._grace

    def _send_due_signal(self) -> None:
        now = time.monotonic()
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        elif now >= self._terminate_at and not self._is_signalled:
            self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        """Signal every rank that still runs, and all else below this process."""
        self._is_signalled = True
        job_folder = JobFolder(os.path.dirname(os.environ["FARSIDE_CHECKPOINT_DIR"]))
        note_open_files(job_folder, self._attempt_folder)
        pids = {rank.pid for rank in self._running()}
        pids.update(process.pid for process in processes.descendants())
        processes.send_signal(pids, number)

    def _conclude(self) -> int:
        """Record which rank failed first, if any did, and return this process's exit code."""
        failures = list(filter(None, (rank.failure() for rank in self._ranks)))
        if failures:
            self._record_blame(min(failures, key=lambda failure: failure.began))
        codes = [worker.exit_code or 0 for worker in self._workers()]
        if any(code < 0 for code in codes):
            return EXIT_CANCELLED  # The runner then knows that files may be half written.
        return 1 if failures or any(codes) else 0

    def _record_blame(self, failure: _RankFailure) -> None:
        ending = failure.ending
        if failure.spec.title:
            ending = replace(ending, message=f"{failure.spec.title} failed first. {ending.message}")
        secrets = JobFolder(os.path.dirname(self._attempt_folder)).record().spec.secrets
        blame = {
            "status": ending.to_json(),
            "rank": failure.spec.rank,
            "traceback": Masker(secrets, os.environ).mask_text(failure.traceback),
            "time": failure.began,
        }
        with contextlib.suppress(OSError):
            retry_while_full(lambda: write_json(f"{self._attempt_folder}/{BLAME}", blame))


def fork_ranks() -> str:
    """Fork this machine's ranks, and watch them until this process exits.

    Returns only in the process of a rank of a function, with the folder for its result.
    """
    launcher = _RankLauncher(os.environ["FARSIDE_ATTEMPT_DIR"])
    rank = launcher.fork_ranks()
    if rank is None:
        os._exit(launcher.watch())
    if launcher.command:
        child.become(launcher.command, dict(os.environ), f"{rank.folder}/{FAILURE}")
    return rank.folder


def main() -> None:
    fork_ranks()
