"""Pauses that grow: between tries at something that fails, and between looks while waiting."""

from __future__ import annotations

import time
from collections.abc import Iterator

_GROWTH = 1.5


def backoff(*, first: float, longest: float, deadline: float) -> Iterator[None]:
    """Yield at once, and again after each pause, until `deadline` seconds after the first try."""
    yield
    end = time.monotonic() + deadline
    pause = first
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * _GROWTH, longest)
        yield


def pause_after(waited: float, *, shortest: float, longest: float, share: float = 0.02) -> float:
    """The pause before the next look, for a loop that does its own waiting.

    It grows by a `share` of the time already waited, so news is late by at most that share.
    """
    return min(longest, shortest + share * waited)
