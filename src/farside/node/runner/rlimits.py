"""A process's niceness and `ulimit`s, which a job takes from its submitter."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from collections.abc import Mapping, Sequence

_KINDS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")

Rlimits = Mapping[str, Sequence[int]]  # Soft and hard limits by kind, and "nice".


def own_rlimits() -> dict[str, tuple[int, ...]]:
    limits = {kind: resource.getrlimit(getattr(resource, f"RLIMIT_{kind}")) for kind in _KINDS}
    return {**limits, "nice": (os.getpriority(os.PRIO_PROCESS, 0),)}


def _size(limit: int) -> float:
    return math.inf if limit == resource.RLIM_INFINITY else limit


def exceeds(first: Rlimits, second: Rlimits) -> bool:
    """Whether `first` is roomier in something that cannot be won back, and tighter in none."""
    pairs = [(_size(first[kind][1]), _size(second[kind][1])) for kind in _KINDS]
    pairs.append((-first["nice"][0], -second["nice"][0]))
    return all(a >= b for a, b in pairs) and any(a > b for a, b in pairs)


def take_on(wanted: Rlimits) -> None:
    """Come as close to `wanted` as this process may."""
    has = own_rlimits()
    for kind in (kind for kind in _KINDS if tuple(wanted[kind]) != has[kind]):
        soft, hard = (min(limit, has[kind][1], key=_size) for limit in wanted[kind])
        with contextlib.suppress(ValueError):  # macOS reports limits that it will not set.
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (soft, hard))
    if wanted["nice"][0] != has["nice"][0]:
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, wanted["nice"][0])
