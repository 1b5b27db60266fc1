"""Carries a job's stdout and stderr into its output file."""

from __future__ import annotations

import fcntl
import os
import struct
import termios
import tty
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from farside.node.runner.log_limit import Log
from farside.state.log_frames import STDERR, STDOUT, frames

if TYPE_CHECKING:
    from farside.node.runner.masking import Masker

_CHUNK = 2**16


def _open_terminal(size: Sequence[int]) -> tuple[int, int]:
    ours, theirs = os.openpty()
    tty.setraw(theirs)  # Otherwise every newline would gain a carriage return.
    columns, rows = size
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    return ours, theirs


class Capture:
    """A pipe for each stream, or a terminal where the submitter watches through one."""

    def __init__(self, log: Log, terminals: Mapping[str, Sequence[int]]) -> None:
        self._log = log
        self._theirs: dict[int, int] = {}
        self._ours: list[int] = []
        self.streams: dict[int, int] = {}  # By the descriptor that we read.
        self.stderr_tail = b""
        self.masker: Masker | None = None
        for stream, name in ((STDOUT, "stdout"), (STDERR, "stderr")):
            ours, theirs = _open_terminal(terminals[name]) if name in terminals else os.pipe()
            os.set_blocking(ours, False)
            self._ours.append(ours)
            self.streams[ours] = stream
            self._theirs[stream] = theirs

    def attach(self) -> None:
        """In the job's process: make these its stdout and stderr."""
        for stream, theirs in self._theirs.items():
            os.dup2(theirs, stream)
        self.detach()
        self._close_ours()

    def detach(self) -> None:
        """In the runner: leave the writing ends to the job."""
        for theirs in self._theirs.values():
            os.close(theirs)

    def pump(self, descriptor: int) -> int:
        """Store what is waiting, and return how many bytes that was."""
        try:
            data = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal reports its end as an error.
            data = b""
        if not data:
            del self.streams[descriptor]
            return 0
        stream = self.streams[descriptor]
        self._store(stream, self.masker.feed(stream, data) if self.masker else data)
        return len(data)

    def _store(self, stream: int, data: bytes) -> None:
        if stream == STDERR:
            self.stderr_tail = (self.stderr_tail + data)[-_CHUNK:]
        if data:
            self.write(stream, data)

    def drain(self) -> None:
        """Store the rest, once the job is gone. A stranger that holds a pipe cannot prolong it."""
        for descriptor in list(self.streams):
            budget = 64 * _CHUNK
            while budget > 0 and (size := self.pump(descriptor)):
                budget -= size
        if self.masker:
            for stream in (STDOUT, STDERR):
                self._store(stream, self.masker.rest(stream))
        self._close_ours()

    def _close_ours(self) -> None:
        for ours in self._ours:
            os.close(ours)

    def write(self, stream: int, data: bytes) -> None:
        for framed in frames(stream, data):
            self._log.keep(framed)
