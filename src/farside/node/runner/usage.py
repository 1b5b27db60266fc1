"""Measures what a job's processes use."""

from __future__ import annotations

import re
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from farside.model.errors import TargetError
from farside.model.status import Usage
from farside.model.units import MIB
from farside.node.gpus import nvidia_figures
from farside.node.isolation.cgroup import Cgroup, cgroup_named
from farside.node.machine import LINUX
from farside.node.runner.processes import Descendants, read_proc

# In seconds.
_GPU_INTERVAL = 5.0
_GPU_FIRST_LOOK = 1.0
_GPU_PATIENCE = 2.0


def _sizes(pid: int, name: str) -> dict[bytes, int]:
    """The sizes in one of a process's files in /proc, in bytes."""
    lines = re.findall(rb"^(\w+):\s+(\d+) kB", read_proc(pid, name), re.MULTILINE)
    return {key: int(size) * 1024 for key, size in lines}


def _proportional(pid: int, resident: int) -> int:
    """A process's memory, with each page that it shares divided among the sharers."""
    sizes = _sizes(pid, "smaps_rollup")
    if b"Pss_Anon" in sizes:
        return sizes[b"Pss_Anon"] + sizes[b"Pss_Shmem"]
    return min(resident, sizes.get(b"Pss", 0))  # Before Linux 5.3 there is only the total.


class Meter:
    """Counts memory that cannot be dropped, once: no page cache, no shared page twice."""

    def __init__(self, gpus: Sequence[str], environment: Mapping[str, str]) -> None:
        self._began = time.monotonic()
        self._ended: float | None = None
        self._family = Descendants()
        self._peak = 0
        self._largest_resident = 0  # The kernel's own high-water mark of any one process.
        self._mapped_files = 0
        self._ended_cpu = 0.0
        self._live_cpu = 0.0
        self._gpus = [gpu for gpu in gpus if gpu.startswith("GPU-")]
        self._environment = environment
        self._next_gpu_look = _GPU_FIRST_LOOK
        self._gpu_peak: int | None = None
        self._gpu_busy: list[float] = []

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def stop(self) -> None:
        """Stop the clock, since clearing up after the job is not its time."""
        self._ended = self.elapsed()

    def sample(self) -> int:
        """Look at the job, and return the memory that it holds now."""
        members = self._family.members()
        self._live_cpu = sum(member.cpu_seconds for member in members)
        resident = {}
        for member in members:
            sizes = _sizes(member.pid, "status")
            resident[member.pid] = sizes.get(b"RssAnon", 0) + sizes.get(b"RssShmem", 0)
            self._mapped_files = max(self._mapped_files, sizes.get(b"RssFile", 0))
        held = sum(resident.values())
        if len(resident) > 1 and held > self._peak:
            # Costly, so done only when the plain sum, which is never less, would be a record.
            shares = {pid: _proportional(pid, size) for pid, size in resident.items()}
            # The share of a process that left meanwhile may have passed to one read after it.
            held = sum(size for pid, size in shares.items() if b"RssAnon" in _sizes(pid, "status"))
            held = max(held, *resident.values())
        self._peak = max(self._peak, held)
        return min(held, self._peak)

    def sample_gpus(self) -> None:
        """Ask nvidia-smi about the job's cards, if that is due. A failure costs one sample."""
        if not self._gpus or self.elapsed() < self._next_gpu_look:
            return
        self._next_gpu_look = self.elapsed() + _GPU_INTERVAL
        query = "--query-gpu=uuid,memory.used,utilization.gpu"
        try:
            figures = nvidia_figures(query, self._environment, patience=_GPU_PATIENCE)
        except TargetError:
            return
        rows = [figures[id] for id in self._gpus if len(figures.get(id, ())) == 2]
        if not rows:
            return
        mebibytes, percentages = zip(*rows)
        self._gpu_peak = max(self._gpu_peak or 0, max(mebibytes) * MIB)
        self._gpu_busy.append(sum(percentages) / len(percentages) / 100)

    def count_ended(self, usage: resource.struct_rusage) -> None:
        self._ended_cpu += usage.ru_utime + usage.ru_stime
        self._live_cpu = 0.0
        largest = usage.ru_maxrss * (1024 if LINUX else 1)
        self._largest_resident = max(self._largest_resident, largest)

    def usage(self) -> Usage:
        busy = self._gpu_busy
        return Usage(
            # The kernel's mark catches a spike between samples, but includes mapped files.
            peak_memory=max(self._peak, self._largest_resident - self._mapped_files),
            cpu_seconds=round(self._ended_cpu + self._live_cpu, 4),
            wall_seconds=round(self._ended or self.elapsed(), 4),
            gpu_peak_memory=self._gpu_peak,
            gpu_utilization=round(sum(busy) / len(busy), 3) if busy else None,
        )


class CgroupMeter(Meter):
    """Measures a container, whose processes are not ours. One in a VM shows no figures."""

    def __init__(
        self, gpus: Sequence[str], environment: Mapping[str, str], container: Callable[[], str]
    ) -> None:
        super().__init__(gpus, environment)
        self._container = container
        self._cgroups: dict[str, Cgroup | None] = {}
        self._looks = 100

    def sample(self) -> int:
        if not self._cgroups.get("cpuacct") and self._looks and (id := self._container()):
            self._looks -= 1
            if memory := cgroup_named(id, "memory"):
                self._cgroups = {"memory": memory, "cpuacct": cgroup_named(id, "cpuacct")}
        memory = self._cgroups.get("memory")
        cpu = self._cgroups.get("cpuacct")
        held = memory.memory_held() if memory else 0
        self._peak = max(self._peak, held)
        self._live_cpu = max(self._live_cpu, cpu.cpu_seconds() if cpu else 0)
        return held

    def killed_for_memory(self) -> bool:
        memory = self._cgroups.get("memory")
        return memory is not None and memory.kills() > 0

    def count_ended(self, usage: resource.struct_rusage) -> None:
        """Count nothing: that was the engine's command, not the job."""


def mean(usage: Usage, nodes: int) -> Usage:
    """One node's part, of several that are measured together on one machine."""
    return replace(
        usage, peak_memory=usage.peak_memory // nodes, cpu_seconds=usage.cpu_seconds / nodes
    )
