"""How much of this machine the current process may use."""

from __future__ import annotations

import math
import os
import sys
from functools import cache

from farside.model.units import tidy
from farside.runner.cgroup import own_cgroup

LINUX = sys.platform == "linux"


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.sysconf("SC_NPROCESSORS_ONLN")))


@cache
def _cpu_quota() -> float:
    cgroup = own_cgroup("cpu")
    return (cgroup and cgroup.cpu_quota()) or math.inf


def usable_cpus() -> float:
    """The usable cores, or the CPU quota of a container if that is less."""
    return tidy(min(len(usable_cores()), _cpu_quota()))


@cache
def usable_memory() -> int:
    """The machine's memory, or the limit of a container if that is less."""
    cgroup = own_cgroup("memory")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, (cgroup and cgroup.memory_limit()) or physical)
