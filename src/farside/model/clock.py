"""Moments that can be stored, and whose age does not change when the time of day is set."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache
from typing import Any


@cache
def _boot_id() -> str | None:
    """Linux's name for this boot of this machine, or None where there is none."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return None


def moment() -> Sequence[Any]:
    """The present, in a form that JSON can store and `since` can read."""
    return time.time(), time.monotonic(), _boot_id()


def since(then: Sequence[Any]) -> float:
    """The seconds that have passed since a `moment`.

    Across a restart, or from another machine, only the time of day can tell.
    """
    time_of_day, monotonic_time, boot_id = then
    if boot_id and boot_id == _boot_id():
        return float(time.monotonic() - monotonic_time)
    return float(time.time() - time_of_day)
