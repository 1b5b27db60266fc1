"""How slow work tells of itself."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

_INTERVAL = 0.1


class Reporter:
    """A `note` is a line to keep. `progress` replaces the one before, and may be called freely."""

    def __init__(self, note: Callable[[str], object], progress: Callable[[str], object]) -> None:
        self.note = note
        self._progress = progress
        self._last = "", -math.inf

    def progress(self, text: str) -> None:
        """Within one subject, the part before a colon, at most ten a second get through."""
        subject, now = text.partition(": ")[0], time.monotonic()
        if subject != self._last[0] or now > self._last[1] + _INTERVAL:
            self._last = subject, now
            self._progress(text)
