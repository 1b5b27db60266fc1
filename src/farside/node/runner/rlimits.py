"""A process's niceness and `ulimit`s, which a job takes from its submitter."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from collections.abc import Mapping, Sequence

_KINDS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")

Rlimits = Mapping[str, Sequence[int]]  # Soft and hard limits by kind, and "nice".


def _resource_of(kind: str) -> int:
    return int(getattr(resource, f"RLIMIT_{kind}"))


def own_rlimits() -> dict[str, tuple[int, ...]]:
    """This process's limits and niceness."""
    limits = {kind: resource.getrlimit(_resource_of(kind)) for kind in _KINDS}
    return {**limits, "nice": (os.getpriority(os.PRIO_PROCESS, 0),)}


def _size(limit: int) -> float:
    """A limit as a number to compare, in which no limit is the largest."""
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _hard_limit(limits: Rlimits, kind: str) -> int:
    return limits[kind][1]


def _niceness(limits: Rlimits) -> int:
    return limits["nice"][0]


def _ceilings(limits: Rlimits) -> list[float]:
    """What a process cannot raise again: its hard limits and its priority. More is roomier."""
    hard_limits = [_size(_hard_limit(limits, kind)) for kind in _KINDS]
    return [*hard_limits, -_niceness(limits)]


def exceeds(first: Rlimits, second: Rlimits) -> bool:
    """Whether `first` is roomier in something that cannot be won back, and tighter in none."""
    pairs = list(zip(_ceilings(first), _ceilings(second)))
    return all(a >= b for a, b in pairs) and any(a > b for a, b in pairs)


def apply_rlimits(wanted: Rlimits) -> None:
    """Come as close to `wanted` as this process may."""
    current = own_rlimits()
    for kind in _KINDS:
        if tuple(wanted[kind]) == current[kind]:
            continue
        ceiling = _hard_limit(current, kind)
        soft, hard = (min(limit, ceiling, key=_size) for limit in wanted[kind])
        with contextlib.suppress(ValueError):  # macOS reports limits that it will not set.
            resource.setrlimit(_resource_of(kind), (soft, hard))
    if _niceness(wanted) != _niceness(current):
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, _niceness(wanted))
