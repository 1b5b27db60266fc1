"""What farside does differently when its caller is a notebook's kernel."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from typing import Any

_RESTART = 1.0  # Seconds from Jupyter's interrupt to its request to shut down, at the most.


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def is_in_kernel() -> bool:
    return _shell() is not None


def is_shutting_down() -> bool:
    """Whether an interrupt is the one that Jupyter sends before it restarts or ends the kernel."""
    if not (shell := _shell()):
        return False
    deadline = time.monotonic() + _RESTART
    while not shell.exit_now and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(shell.exit_now)


def show_pictures(pictures: Iterable[bytes]) -> None:
    """Put PNGs in the current cell's output."""
    if shell := _shell():
        for picture in pictures:
            shell.display_pub.publish({"image/png": picture, "text/plain": "<Figure>"})
