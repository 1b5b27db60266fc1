"""The debug log: a line for each call to a platform, and for each decision.

A line names what was asked and of whom. It never has a request's body, a variable's value or a
job's arguments, since those may be secrets.

This is not `logging`, since a script that sets the root logger to DEBUG must print what it would
without farside.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable

_REPEAT_AFTER = 10.0  # Seconds.
_MOST_REMEMBERED = 1000

_listeners: list[Callable[[str], object]] = []
_printed_at: dict[str, float] = {}


def is_on() -> bool:
    return bool(_listeners)


def debug(message: str) -> None:
    for listener in _listeners:
        listener(message)


def listen(listener: Callable[[str], object]) -> None:
    if listener not in _listeners:
        _listeners.append(listener)


def print_to_stderr() -> None:
    listen(_print)


def _print(message: str) -> None:
    """Print a line, unless it is that of a poll which was shown a moment ago."""
    now = time.time()
    if now - _printed_at.get(message, 0) < _REPEAT_AFTER:
        return
    if len(_printed_at) > _MOST_REMEMBERED:
        _printed_at.clear()
    _printed_at[message] = now
    clock = f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03}"
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It may be closed.
        sys.stderr.write(f"farside debug {clock} {text}\n")


if os.environ.get("FARSIDE_DEBUG", "").lower() not in ("", "0", "false", "no", "off"):
    print_to_stderr()
