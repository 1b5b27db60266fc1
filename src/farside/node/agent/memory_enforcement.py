"""Finds out how memory limits can be held on this machine."""

from __future__ import annotations

import os
import subprocess
from functools import cache

from farside.model.units import GIB
from farside.node.agent.agent_client import connect
from farside.node.agent.forkserver_key import BARE_PYTHON
from farside.node.isolation.cgroup import delegated_cgroup, own_cgroup
from farside.node.machine import LINUX
from farside.node.runner.launch import python_command

_SCOPE = ("systemd-run", "--user", "--scope", "--quiet", "--collect", "--property=Delegate=yes")


def main() -> None:
    """The probe: exits with 0 if this process can make a limited cgroup."""
    parent = delegated_cgroup()
    trial = parent and parent.child(f"farside-probe-{os.getpid()}")
    if not trial or not trial.create(GIB):
        raise SystemExit(1)
    trial.remove()


def _probe(prefix: tuple[str, ...]) -> bool:
    try:
        probe = [*prefix, *python_command(BARE_PYTHON, __name__)]
        return subprocess.run(probe, capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@cache
def _works_directly() -> bool:
    return _probe(())


@cache
def _needs_scope() -> bool:
    own = own_cgroup("memory")
    return own is not None and own.version == 2 and not _works_directly()


def _manager_listens() -> bool:
    try:
        connection = connect(f"{os.environ['XDG_RUNTIME_DIR']}/systemd/private")
    except (KeyError, OSError):
        return False
    if connection:
        connection.close()
    return connection is not None


@cache
def _works_in_scope(manager_listens: bool) -> bool:
    """The argument keys the cache: the user's manager may stop and start while an agent lives."""
    return _probe(_SCOPE)


def scope() -> tuple[str, ...]:
    """What to put before a command so that it can make cgroups, where it otherwise could not."""
    return _SCOPE if _needs_scope() and _works_in_scope(_manager_listens()) else ()


def memory_enforcement() -> str:
    """`cgroup`, `systemd` (a cgroup in a scope of the user's), `sampling` or `none`."""
    if not LINUX:
        return "none"
    return "systemd" if scope() else "cgroup" if _works_directly() else "sampling"
