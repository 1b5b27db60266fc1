"""A full disk is often so only for a while, and what a job has to keep is worth the wait."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def is_full(problem: BaseException) -> bool:
    return isinstance(problem, OSError) and problem.errno in (errno.ENOSPC, errno.EDQUOT)


def with_room(write: Callable[[], T], patience: float = 3600) -> T:
    """Repeat a write for as long as the disk is full, up to so many seconds."""
    began = time.monotonic()
    while True:
        try:
            return write()
        except OSError as problem:
            if not is_full(problem) or (waited := time.monotonic() - began) > patience:
                raise
        time.sleep(min(0.1 + waited / 10, 10))


def log_exception() -> None:
    """A log on a full disk must not keep an error from being handled."""
    import traceback

    with contextlib.suppress(OSError):
        traceback.print_exc()
