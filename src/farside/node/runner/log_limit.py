"""Keeps an attempt's output and metrics within `max_log_size`, while the job goes on."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque

from farside.model.limits import LOG_TAIL
from farside.model.units import format_size
from farside.state.files import length_of, open_private
from farside.state.log_frames import note

_MOST_UNWRITTEN = 2**24  # Bytes that may wait for a disk that does not take them.
_ADVICE = "raise `max_log_size` to keep more"


class Log:
    """The output file. Past its limit the latest frames wait here, and are added at the end."""

    def __init__(self, path: str, limit: int) -> None:
        self._path = path
        self._limit = limit
        self._lock = threading.RLock()  # Other nodes' frames come in threads.
        self._head_size = 0  # Bytes of the frames that came within the limit.
        self._tail: deque[bytes] = deque()  # The latest frames past the limit.
        self._tail_size = 0
        self._dropped_for_limit = 0  # Bytes between the head and the tail.
        self._unwritten = bytearray()
        self._dropped_for_disk = 0  # Bytes that came while too many were unwritten.
        self._write_error: OSError | None = None

    def keep(self, framed: bytes) -> None:
        """Add a frame to the file, or to the tail once the limit is reached."""
        with self._lock:
            if not self._tail and self._head_size + len(framed) <= self._limit:
                self._head_size += len(framed)
                self._append(framed)
            else:
                self._add_to_tail(framed)

    def _add_to_tail(self, framed: bytes) -> None:
        if not self._tail:
            self.note(
                f"The log has reached {format_size(self._limit)}. The job goes on, and the "
                f"last {format_size(LOG_TAIL)} of the rest follows when it ends; {_ADVICE}."
            )
        self._tail.append(framed)
        self._tail_size += len(framed)
        while self._tail_size > LOG_TAIL and len(self._tail) > 1:
            oldest = self._tail.popleft()
            self._tail_size -= len(oldest)
            self._dropped_for_limit += len(oldest)

    def note(self, sentence: str, *, is_urgent: bool = False) -> None:
        """Add a line of farside's own, to which the limit does not apply."""
        self._append(note(sentence, is_urgent=is_urgent))

    def _append(self, framed: bytes) -> None:
        """Write to the file. What the disk does not take waits here, up to a point."""
        with self._lock, contextlib.suppress(OSError):
            if len(self._unwritten) > _MOST_UNWRITTEN:
                self._dropped_for_disk += len(framed)
            else:
                self._unwritten += framed
            self.flush()

    def flush(self) -> None:
        """Write what is waiting. Raises `OSError` if some is still unwritten."""
        with self._lock:
            try:
                while self._unwritten:
                    with open(self._path, "ab", buffering=0, opener=open_private) as file:
                        written = file.write(self._unwritten)
                        del self._unwritten[:written]
            except OSError as problem:
                self._write_error = problem
                raise

    def write_tail(self) -> None:
        """Write the tail. Call it once the job has printed all."""
        if self._dropped_for_limit:
            self.note(f"About {format_size(self._dropped_for_limit)} of output is left out here.")
        if self._tail:
            self._append(b"".join(self._tail))

    @property
    def is_cut(self) -> bool:
        """Whether the file lacks anything."""
        return bool(self._dropped_for_disk or self._unwritten or self._dropped_for_limit)

    @property
    def losses(self) -> list[str]:
        """What the file lacks, as sentences for the job's message."""
        not_on_disk = self._dropped_for_disk + len(self._unwritten)
        if not_on_disk:
            size = format_size(not_on_disk)
            return [f"Its log was cut short: {self._write_error}; it lacks about {size}."]
        if self._dropped_for_limit:
            size = format_size(self._dropped_for_limit)
            return [f"Its log was cut short: it lacks about {size} after its beginning; {_ADVICE}."]
        return []


def trim_metrics(path: str, limit: int) -> list[str]:
    """Cut back a metrics file that is past its limit, and return sentences for the job's message.

    `report` stops by itself, but a program that writes to the file can only be cut back.
    """
    size = length_of(path)
    if size < limit:
        return []
    if size > limit + LOG_TAIL:
        with contextlib.suppress(OSError):
            os.truncate(path, limit + LOG_TAIL)
    return [f"Its metrics reached {format_size(limit)}, and later ones were dropped; {_ADVICE}."]
