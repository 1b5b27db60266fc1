"""Lets slow work report its progress."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

_INTERVAL = 0.1  # The least seconds between two lines of progress on one subject.


class Reporter:
    """Passes on what slow work has to say.

    A `note` is a line to keep. A line of `progress` replaces the one before.
    """

    def __init__(self, note: Callable[[str], object], progress: Callable[[str], object]) -> None:
        self.note = note
        self._on_progress = progress
        self._last_subject = ""
        self._last_time = -math.inf

    def progress(self, text: str) -> None:
        """Report a line of progress. This may be called freely.

        Within one subject, the part before a colon, at most ten lines a second get through.
        """
        subject = text.partition(": ")[0]
        now = time.monotonic()
        if subject != self._last_subject or now > self._last_time + _INTERVAL:
            self._last_subject = subject
            self._last_time = now
            self._on_progress(text)
