"""How much of this machine the current process may use."""

from __future__ import annotations

import os

from farside.model.units import tidy
from farside.runner.cgroup import own_cgroup


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.sysconf("SC_NPROCESSORS_ONLN")))


def usable_cpus() -> float:
    """The usable cores, or the CPU quota of a container if that is less."""
    cgroup = own_cgroup("cpu")
    cores = len(usable_cores())
    return tidy(min(cores, (cgroup and cgroup.cpu_quota()) or cores))


def usable_memory() -> int:
    """The machine's memory, or the limit of a container if that is less."""
    cgroup = own_cgroup("memory")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, (cgroup and cgroup.memory_limit()) or physical)
