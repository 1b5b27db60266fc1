"""The job's process of a distributed job: it forks one machine's ranks, and watches them.

It marks their lines, and when one fails it stops the rest and says which failed first. It speaks
with its runner through files: either of them may raise `stopping`.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import selectors
import signal
import sys
import time
from dataclasses import replace

from farside.model import endings
from farside.model.status import EXIT_CANCELLED, Reason, Status
from farside.node.distributed.rank_env import Seat
from farside.node.runner import child, processes
from farside.node.runner.supervisor import fork
from farside.node.workdir.open_files import note_open_files
from farside.state.files import append, json_lines, read_bytes, read_json, write_json
from farside.state.job_folder import BLAME, DONE, FAILURE, RANKS, RESULT, SEATS, STOPPING, JobFolder
from farside.state.log_frames import STDERR, STDOUT, marked, whole_lines

_TICK = 0.05
_SETTLE = 1.0  # Seconds for a rank that is on its way out to get there by itself.
_BURST = 10.0  # Seconds within which tracebacks, and an exit after them, are one failure.
_TRACEBACK = b"Traceback (most recent call last)"
_LAST_WORDS = r"(?m)^(?:\[rank\d+\]: )?([\w.]*(?<!ChildFailed)(?:Error|Exception)\b.{0,300})"


class _Rank:
    def __init__(self, seat: Seat, attempt: str, calls: bool) -> None:
        self.seat, self._calls = seat, calls
        self.folder = f"{attempt}/{RANKS}/{seat.rank}"
        os.makedirs(self.folder, exist_ok=True)
        self.pipes = {STDOUT: os.pipe(), STDERR: os.pipe()}
        self.pid = 0
        self.code: int | None = None
        self.ended = math.inf
        self.stopped = False  # Whether it was told to end before it did.
        self._unfinished = dict.fromkeys(self.pipes, b"")
        self._stderr = b""  # From the start of its latest tracebacks.
        self._first_trace = self._last_trace = -math.inf

    def relay(self, stream: int, data: bytes) -> None:
        """No `data` is the stream's end."""
        rest = self._unfinished[stream] + data
        lines, self._unfinished[stream] = whole_lines(rest, last=not data)
        if stream == STDERR:
            self._remember(lines)
        if self.seat.title:
            lines = marked(lines, self.seat.rank)
        target = (sys.stdout if stream == STDOUT else sys.stderr).buffer
        target.write(lines)
        target.flush()

    def _remember(self, lines: bytes) -> None:
        if _TRACEBACK in lines:
            if time.time() > self._last_trace + _BURST:
                start = lines.rfind(b"\n", 0, lines.index(_TRACEBACK)) + 1
                self._first_trace, self._stderr, lines = time.time(), b"", lines[start:]
            self._last_trace = time.time()
        self._stderr = (self._stderr + lines)[-(2**15) :]

    def failure(self) -> tuple[float, Status, str] | None:
        """When it began to fail, how, and its traceback. A function may fail and not exit."""
        for told in json_lines(read_bytes(f"{self.folder}/{FAILURE}")):
            ending = endings.as_told(Reason(told["reason"]), told["message"])
            return told.get("time", 0), ending, told.get("traceback", "")
        code, returned = self.code, not self._calls or os.path.exists(f"{self.folder}/{RESULT}")
        if code is None or self.stopped or (not code and (returned or self.seat.serves)):
            return None
        if code < 0:  # Its peers notice that as soon as we do.
            return self.ended - _SETTLE, endings.signalled(-code, self._stderr), ""
        ending = endings.exited(code)
        if self.ended > self._last_trace + _BURST:
            return self.ended, ending, ""
        trace = self._stderr.decode(errors="replace")
        for words in re.findall(_LAST_WORDS, trace)[-1:]:
            ending = replace(ending, message=f"{ending.message[:-1]}, after {words}")
        return self._first_trace, ending, trace


class _Foreman:
    def __init__(self, attempt: str) -> None:
        self._attempt, self.plan = attempt, read_json(f"{attempt}/{SEATS}")
        self._ranks: list[_Rank] = []
        self._signalled = False
        self._terminate_at = self._kill_at = math.inf

    def split(self) -> _Rank | None:
        """Returns a rank in its own process, and None in this one."""
        held = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            for seat in self.plan["seats"]:
                self._ranks.append(rank := _Rank(Seat(*seat), self._attempt, not self.command))
                rank.pid = fork()
                if not rank.pid:
                    return self._become(rank)
                for _, theirs in rank.pipes.values():
                    os.close(theirs)
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
            return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)

    @property
    def command(self) -> list[str]:
        return list(self.plan["command"])

    def _become(self, rank: _Rank) -> _Rank:
        processes.die_with_parent()
        for stream, (_, theirs) in rank.pipes.items():
            os.dup2(theirs, stream)
            os.close(theirs)
        for ours, _ in (pipe for each in self._ranks for pipe in each.pipes.values()):
            os.close(ours)
        undo = json.loads(os.environ.get("FARSIDE_OUTER", "{}"))  # See `outer_environment`.
        for name, value in rank.seat.variables.items():
            undo[name] = value, undo[name][1] if name in undo else os.environ.get(name)
        os.environ.update(rank.seat.variables, FARSIDE_OUTER=json.dumps(undo))
        return rank

    def _reap(self) -> None:
        for rank in (rank for rank in self._ranks if rank.code is None):
            pid, status = os.waitpid(rank.pid, os.WNOHANG)
            if pid:
                rank.code, rank.ended = os.waitstatus_to_exitcode(status), time.time()
                rank.stopped = self._signalled

    def _signal(self, number: int) -> None:
        self._signalled = True
        folder = JobFolder(os.path.dirname(os.environ["FARSIDE_CHECKPOINT_DIR"]))
        note_open_files(folder, self._attempt)
        alive = [rank.pid for rank in self._ranks if rank.code is None]
        processes.send({*alive, *(process.pid for process in processes.descendants())}, number)

    def _act(self) -> bool:
        """Whether to go on."""
        now, stopping = time.monotonic(), f"{self._attempt}/{STOPPING}"
        failed = any(rank.failure() for rank in self._ranks)
        done = all(rank.code is not None for rank in self._ranks if not rank.seat.serves)
        if failed or (done and self.plan["alone"]):
            append(stopping, b"")
        elif done:
            append(f"{self._attempt}/{DONE}", b"")
        if self._kill_at == math.inf and (self._signalled or os.path.exists(stopping)):
            self._terminate_at = now + _SETTLE * (not done)
            self._kill_at = self._terminate_at + self.plan["grace"]
        if self._kill_at < math.inf and all(rank.code is not None for rank in self._ranks):
            return False
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        elif now >= self._terminate_at and not self._signalled:
            self._signal(signal.SIGTERM)
        return True

    def watch(self) -> int:
        """Returns what this process should exit with."""
        selector, due = selectors.DefaultSelector(), 0.0
        for rank in self._ranks:
            for stream, (ours, _) in rank.pipes.items():
                selector.register(ours, selectors.EVENT_READ, (rank, stream))

        def pump(seconds: float) -> bool:
            nonlocal due
            for key, _ in (ready := selector.select(seconds)):
                key.data[0].relay(key.data[1], data := os.read(key.fd, 2**16))
                if not data:
                    selector.unregister(key.fd)
                    due = 0
            return bool(ready)

        while True:
            if (now := time.monotonic()) >= due:
                self._reap()
                if not self._act():
                    break
                leaving = not selector.get_map() and any(r.code is None for r in self._ranks)
                due = now + (0.005 if leaving else _TICK)
            pump(due - now)
        for _ in range(64):  # A child that still holds a pipe cannot prolong this.
            if not pump(0):
                break
        for key in selector.get_map().values():
            key.data[0].relay(key.data[1], b"")
        return self._conclude()

    def _conclude(self) -> int:
        failures = [(*failure, rank) for rank in self._ranks if (failure := rank.failure())]
        for when, ending, trace, rank in sorted(failures, key=lambda failure: failure[0])[:1]:
            if rank.seat.title:
                ending = replace(
                    ending, message=f"{rank.seat.title} failed first. {ending.message}"
                )
            blame = {"status": ending.to_json(), "rank": rank.seat.rank, "traceback": trace}
            with contextlib.suppress(OSError):
                write_json(f"{self._attempt}/{BLAME}", {**blame, "time": when})
        workers = [rank for rank in self._ranks if not rank.seat.serves]
        if any((rank.code or 0) < 0 for rank in workers):
            return EXIT_CANCELLED  # The runner then knows that files may be half written.
        return int(bool(failures) or any(rank.code for rank in workers))


def split() -> str:
    """Returns only in the process of a rank of a function, with the folder for its result."""
    foreman = _Foreman(os.environ["FARSIDE_ATTEMPT_DIR"])
    if not (rank := foreman.split()):
        os._exit(foreman.watch())
    if foreman.command:
        child.become(foreman.command, dict(os.environ), f"{rank.folder}/{FAILURE}")
    return rank.folder


def main() -> None:
    split()
