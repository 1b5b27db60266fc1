"""Waits out a full disk. That often passes, and what a job has to keep is worth the wait."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable
from typing import TypeVar

from farside.model.backoff import pause_after

T = TypeVar("T")


_SHORTEST_PAUSE = 0.1  # Seconds.
_LONGEST_PAUSE = 10


def is_full(problem: BaseException) -> bool:
    """Whether an error says that a disk or a quota is full."""
    return isinstance(problem, OSError) and problem.errno in (errno.ENOSPC, errno.EDQUOT)


def retry_while_full(write: Callable[[], T], patience: float = 3600) -> T:
    """Repeat a write for as long as the disk is full, up to so many seconds."""
    began = time.monotonic()
    while True:
        try:
            return write()
        except OSError as problem:
            waited = time.monotonic() - began
            if not is_full(problem) or waited > patience:
                raise
        time.sleep(pause_after(waited, shortest=_SHORTEST_PAUSE, longest=_LONGEST_PAUSE, share=0.1))


def log_exception() -> None:
    """Print the current traceback. A log on a full disk must not keep the error unhandled."""
    import traceback

    with contextlib.suppress(OSError):
        traceback.print_exc()
