"""Finds out how memory limits can be held on this machine."""

from __future__ import annotations

import os
import subprocess
from functools import cache

from farside.agent.link import BARE_PYTHON
from farside.model.units import GIB
from farside.runner.cgroup import nursery, own_cgroup
from farside.runner.launch import python_command
from farside.runner.processes import LINUX

_SCOPE = ("systemd-run", "--user", "--scope", "--quiet", "--collect", "--property=Delegate=yes")


def main() -> None:
    """The probe: exits with 0 if this process can make a limited cgroup."""
    parent = nursery()
    trial = parent and parent.child(f"farside-probe-{os.getpid()}")
    if not trial or not trial.create(GIB):
        raise SystemExit(1)
    trial.remove()


@cache
def _works(prefix: tuple[str, ...]) -> bool:
    try:
        probe = [*prefix, *python_command(BARE_PYTHON, __name__)]
        return subprocess.run(probe, capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@cache
def scope() -> tuple[str, ...]:
    """What to put before a command so that it can make cgroups, where it otherwise could not."""
    own = own_cgroup("memory")
    return _SCOPE if own and own.version == 2 and not _works(()) and _works(_SCOPE) else ()


def memory_enforcement() -> str:
    """`cgroup`, `systemd` (a cgroup in a scope of the user's), `sampling` or `none`."""
    if not LINUX:
        return "none"
    return "systemd" if scope() else "cgroup" if _works(()) else "sampling"
