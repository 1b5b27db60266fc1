"""Trying something again and again, with longer pauses, until a deadline."""

from __future__ import annotations

import time
from collections.abc import Iterator

_GROWTH = 1.5


def backoff(*, first: float, longest: float, deadline: float) -> Iterator[None]:
    """Yield at once, and again after each pause. The last time is `deadline` seconds from now."""
    end = time.monotonic() + deadline
    pause = first
    yield
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * _GROWTH, longest)
        yield
