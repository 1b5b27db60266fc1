"""Measures what a job's processes use."""

from __future__ import annotations

import os
import re
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from farside.model.status import Usage
from farside.node.isolation.cgroup import Cgroup, cgroup_named
from farside.node.machine import LINUX
from farside.node.runner.gpu_usage import gpu_watch_for
from farside.node.runner.processes import Descendants, read_proc

if TYPE_CHECKING:
    from farside.node.runner.launch import Launch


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


def _is_srun(pid: int) -> bool:
    """Whether a process is Slurm's srun, whose tasks are not below it."""
    try:
        return os.readlink(f"/proc/{pid}/exe").endswith("/srun")
    except OSError:
        return False


class Meter:
    """Counts memory that cannot be dropped, once: no page cache, no shared page twice.

    It gives no figures for a job whose work it cannot see, since they would lead to wrong advice.
    """

    def __init__(self, launch: Launch) -> None:
        self._began = time.monotonic()
        self._ended: float | None = None
        self._family = Descendants()
        self._peak = 0
        self._largest_resident = 0  # The kernel's own high-water mark of any one process.
        self._mapped_files = 0
        self._ended_cpu = 0.0
        self._live_cpu = 0.0
        self._pids: list[int] = []  # The job's processes at the last sample.
        self._gpu_watch = gpu_watch_for(launch)
        self._is_in_allocation = "SLURM_JOB_ID" in os.environ
        self._has_unseen_tasks = False

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def stop(self) -> None:
        """Stop the clock, since clearing up after the job is not its time."""
        self._ended = self.elapsed()

    def sample(self) -> int:
        """Look at the job, and return the memory that it holds now."""
        not_the_jobs = self._gpu_watch.own_pids
        members = [member for member in self._family.members() if member.pid not in not_the_jobs]
        self._pids = [member.pid for member in members]
        if self._is_in_allocation and not self._has_unseen_tasks:
            self._has_unseen_tasks = any(map(_is_srun, self._pids))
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
        """Look at the job's use of GPUs, if that is due. It does not wait for the driver."""
        self._gpu_watch.look(self.elapsed(), self._pids)

    def latest_gpu_figures(self) -> dict[str, float]:
        return self._gpu_watch.latest()

    def stop_sampling_gpus(self) -> None:
        self._gpu_watch.stop()

    def count_ended(self, pid: int, usage: resource.struct_rusage) -> None:
        """Take note of a child that the runner has reaped."""
        if pid in self._gpu_watch.own_pids:
            self._gpu_watch.note_ended(pid)
        else:
            self._add_usage(usage)

    def _add_usage(self, usage: resource.struct_rusage) -> None:
        self._ended_cpu += usage.ru_utime + usage.ru_stime
        self._live_cpu = 0.0
        largest = usage.ru_maxrss * (1024 if LINUX else 1)
        self._largest_resident = max(self._largest_resident, largest)

    def usage(self) -> Usage:
        wall_seconds = round(self._ended or self.elapsed(), 4)
        if self._has_unseen_tasks:
            return Usage(wall_seconds=wall_seconds)
        usage = Usage(
            # The kernel's mark catches a spike between samples, but includes mapped files.
            peak_memory=max(self._peak, self._largest_resident - self._mapped_files),
            cpu_seconds=round(self._ended_cpu + self._live_cpu, 4),
            wall_seconds=wall_seconds,
        )
        return self._gpu_watch.added_to(usage)


class CgroupMeter(Meter):
    """Measures a container, whose processes are not ours. One in a VM shows no figures."""

    def __init__(self, launch: Launch, container: Callable[[], str]) -> None:
        super().__init__(launch)
        self._container = container
        self._cgroups: dict[str, Cgroup | None] = {}
        self._looks = 100
        self._kills_around: int | None = None  # As of the last sample that found it running.

    def sample(self) -> int:
        if not self._cgroups.get("cpuacct") and self._looks and (id := self._container()):
            self._looks -= 1
            if memory := cgroup_named(id, "memory"):
                self._cgroups = {"memory": memory, "cpuacct": cgroup_named(id, "cpuacct")}
        memory = self._cgroups.get("memory")
        cpu = self._cgroups.get("cpuacct")
        kills_around = self._kills_in_parent()
        self._pids = memory.pids() if memory else []
        if self._pids:
            self._kills_around = kills_around
        held = memory.memory_held() if memory else 0
        self._peak = max(self._peak, held)
        self._live_cpu = max(self._live_cpu, cpu.cpu_seconds() if cpu else 0)
        return held

    def killed_for_memory(self) -> bool:
        memory = self._cgroups.get("memory")
        return memory is not None and memory.kills() > 0

    def went_with_a_kill_for_memory(self) -> bool:
        """Whether the parent cgroup counts a kill for memory since the container last ran.

        A container's cgroup goes with it, but under cgroup v2 its parent keeps the count.
        """
        return self._kills_around is not None and self._kills_in_parent() > self._kills_around

    def _kills_in_parent(self) -> int:
        memory = self._cgroups.get("memory")
        return memory._replace(path=os.path.dirname(memory.path)).kills() if memory else 0

    def _add_usage(self, usage: resource.struct_rusage) -> None:
        """Count nothing: that was the engine's command, not the job."""


def mean(usage: Usage, nodes: int) -> Usage:
    """One node's part, of several that are measured together on one machine."""
    return replace(
        usage, peak_memory=usage.peak_memory // nodes, cpu_seconds=usage.cpu_seconds / nodes
    )
