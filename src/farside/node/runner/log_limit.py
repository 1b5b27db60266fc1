"""Keeps an attempt's output and metrics within `max_log_size`, while the job goes on."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque

from farside.model.limits import LAST_WORDS
from farside.model.units import format_size
from farside.state.files import length_of, private
from farside.state.log_frames import CUT_SHORT, note

_BACKLOG = 2**24
_CURE = "raise `max_log_size` to keep more"


class Log:
    """The output file. Past its limit the latest frames wait here, and are added at the end."""

    def __init__(self, path: str, limit: int) -> None:
        self._path, self._limit = path, limit
        self._lock = threading.RLock()  # Other nodes' frames come in threads.
        self._last: deque[bytes] = deque()
        self._unwritten = bytearray()
        self._written = self._held = self._dropped = self._unkept = 0
        self._problem: OSError | None = None

    def keep(self, framed: bytes) -> None:
        with self._lock:
            if not self._last and self._written + len(framed) <= self._limit:
                self._written += len(framed)
                self._append(framed)
                return
            if not self._last:
                self.note(
                    f"The log has reached {format_size(self._limit)}. The job goes on, and the "
                    f"last {format_size(LAST_WORDS)} of the rest follows when it ends; {_CURE}."
                )
            self._last.append(framed)
            self._held += len(framed)
            while self._held > LAST_WORDS and len(self._last) > 1:
                self._held -= (size := len(self._last.popleft()))
                self._dropped += size

    def note(self, sentence: str) -> None:
        self._append(note(sentence))

    def _append(self, framed: bytes) -> None:
        """What the disk does not take waits here, up to a point."""
        with self._lock, contextlib.suppress(OSError):
            if len(self._unwritten) > _BACKLOG:
                self._unkept += len(framed)
            else:
                self._unwritten += framed
            self.flush()

    def flush(self) -> None:
        """Raises `OSError` if some is still unwritten."""
        with self._lock:
            try:
                while self._unwritten:
                    with open(self._path, "ab", buffering=0, opener=private) as file:
                        del self._unwritten[: file.write(self._unwritten)]
            except OSError as problem:
                self._problem = problem
                raise

    def add_last_words(self) -> None:
        """Once the job has printed all."""
        if self._dropped:
            self.note(f"About {format_size(self._dropped)} of output is left out here.")
        if self._last:
            self._append(b"".join(self._last))

    @property
    def losses(self) -> list[str]:
        """Sentences for the job's message."""
        if missing := self._unkept + len(self._unwritten):
            return [f"{CUT_SHORT}: {self._problem}; it lacks about {format_size(missing)}."]
        lost = f"about {format_size(self._dropped)} after its beginning"
        return [f"{CUT_SHORT}: it lacks {lost}; {_CURE}."] if self._dropped else []


def trim_metrics(path: str, limit: int) -> list[str]:
    """`report` stops by itself, but a program that writes to the file can only be cut back.

    Returns sentences for the job's message.
    """
    if (size := length_of(path)) > limit + LAST_WORDS:
        with contextlib.suppress(OSError):
            os.truncate(path, limit + LAST_WORDS)
    lost = f"Its metrics reached {format_size(limit)}, and later ones were dropped; {_CURE}."
    return [lost] if size >= limit else []
