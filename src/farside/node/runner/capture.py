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
_TAIL_SIZE = 2**16  # Bytes at the end of stderr that are kept to explain an ending.
_MOST_DRAINED = 64 * _CHUNK  # Bytes that are read from a stream once the job is gone.


def _open_terminal(size: Sequence[int]) -> tuple[int, int]:
    """The reading and the writing end of a new terminal with so many columns and rows."""
    read_end, write_end = os.openpty()
    tty.setraw(write_end)  # Otherwise every newline would gain a carriage return.
    columns, rows = size
    fcntl.ioctl(write_end, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    return read_end, write_end


class Capture:
    """A pipe for each stream, or a terminal where the submitter watches through one."""

    def __init__(self, log: Log, terminals: Mapping[str, Sequence[int]]) -> None:
        self._log = log
        self._write_ends: dict[int, int] = {}  # By stream.
        self._read_ends: list[int] = []
        self.streams: dict[int, int] = {}  # Those that have not ended, by their reading end.
        self.stderr_tail = b""
        self.masker: Masker | None = None
        for stream, name in ((STDOUT, "stdout"), (STDERR, "stderr")):
            if name in terminals:
                read_end, write_end = _open_terminal(terminals[name])
            else:
                read_end, write_end = os.pipe()
            os.set_blocking(read_end, False)
            self._read_ends.append(read_end)
            self.streams[read_end] = stream
            self._write_ends[stream] = write_end

    def attach(self) -> None:
        """Make these the stdout and stderr of this process, which is the job's."""
        for stream, write_end in self._write_ends.items():
            os.dup2(write_end, stream)
        self.detach()
        self._close_read_ends()

    def detach(self) -> None:
        """Close the writing ends, which the runner leaves to the job."""
        for write_end in self._write_ends.values():
            os.close(write_end)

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
        masked = self.masker.feed(stream, data) if self.masker else data
        self._store(stream, masked)
        return len(data)

    def _store(self, stream: int, data: bytes) -> None:
        if stream == STDERR:
            self.stderr_tail = (self.stderr_tail + data)[-_TAIL_SIZE:]
        if data:
            self.write(stream, data)

    def drain(self) -> None:
        """Store the rest, once the job is gone. Another holder of a pipe cannot prolong this."""
        for descriptor in list(self.streams):
            drained = 0
            while drained < _MOST_DRAINED:
                size = self.pump(descriptor)
                if not size:
                    break
                drained += size
        if self.masker:
            for stream in (STDOUT, STDERR):
                self._store(stream, self.masker.rest(stream))
        self._close_read_ends()

    def _close_read_ends(self) -> None:
        for read_end in self._read_ends:
            os.close(read_end)

    def write(self, stream: int, data: bytes) -> None:
        """Add bytes to the log as they are, with no masking."""
        for framed in frames(stream, data):
            self._log.keep(framed)
