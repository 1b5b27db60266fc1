"""Memory cgroups, version 1 or 2, made only beneath the one that this process is in."""

from __future__ import annotations

import contextlib
import os
import re
from functools import cache
from typing import NamedTuple

from farside.state.files import read_bytes


class Cgroup(NamedTuple):
    path: str
    version: int

    def read(self, name: str) -> str:
        try:
            return read_bytes(f"{self.path}/{name}").decode()
        except OSError:  # It is being removed.
            return ""

    def write(self, name: str, value: object) -> None:
        descriptor = os.open(f"{self.path}/{name}", os.O_WRONLY)
        try:
            os.write(descriptor, str(value).encode())
        finally:
            os.close(descriptor)

    def child(self, name: str) -> Cgroup:
        return Cgroup(f"{self.path}/{name}", self.version)

    @property
    def _limit_file(self) -> str:
        return "memory.max" if self.version == 2 else "memory.limit_in_bytes"

    def create(self, limit: int) -> bool:
        """Make this cgroup with a limit that swap does not stretch. False if that is refused."""
        swap = ("memory.swap.max", 0) if self.version == 2 else ("memory.swappiness", 0)
        try:
            os.mkdir(self.path)
            self.write(self._limit_file, limit)
            with contextlib.suppress(FileNotFoundError):  # The kernel may not account for swap.
                self.write(*swap)
                self.write("memory.memsw.limit_in_bytes", limit)
        except OSError:
            self.remove()
            return False
        return True

    def enter(self) -> None:
        self.write("cgroup.procs", 0)

    def pids(self) -> list[int]:
        return [int(pid) for pid in self.read("cgroup.procs").split()]

    def kills(self) -> int:
        """How many of its processes were killed for memory."""
        events = self.read("memory.events" if self.version == 2 else "memory.oom_control")
        return sum(map(int, re.findall(r"^oom_kill (\d+)", events, re.MULTILINE)))

    def memory_held(self) -> int:
        """What cannot be dropped: no page cache."""
        keys = "anon|shmem" if self.version == 2 else "total_rss|total_shmem"
        return sum(map(int, re.findall(rf"^(?:{keys}) (\d+)", self.read("memory.stat"), re.M)))

    def cpu_seconds(self) -> float:
        if self.version == 1:
            return int(self.read("cpuacct.usage") or 0) / 1e9
        return sum(map(int, re.findall(r"usage_usec (\d+)", self.read("cpu.stat")))) / 1e6

    def remove(self) -> None:
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def lineage(self) -> list[Cgroup]:
        """This cgroup and those above it, whose limits also apply."""
        if not os.path.exists(f"{self.path}/cgroup.procs"):
            return []
        return [self, *Cgroup(os.path.dirname(self.path), self.version).lineage()]

    def memory_limit(self) -> int | None:
        limits = (group.read(self._limit_file).strip() for group in self.lineage())
        return min((int(limit) for limit in limits if limit.isdigit()), default=None)

    def cpu_quota(self) -> float | None:
        names = ["cpu.max"] if self.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        pairs = (" ".join(map(group.read, names)).split() for group in self.lineage())
        return min((int(p[0]) / int(p[1]) for p in pairs if p and p[0].isdigit()), default=None)


def own_cgroup(controller: str) -> Cgroup | None:
    """The cgroup in which `controller` governs this process."""
    paths = {}
    for line in os.fsdecode(read_bytes("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    version = 1 if controller in paths else 2
    path = paths.get(controller if version == 1 else "", "")
    for line in os.fsdecode(read_bytes("/proc/self/mountinfo")).splitlines():
        words = line.split(" ")
        root, mount, kind, options = words[3].rstrip("/"), words[4], words[-3], words[-1]
        v1 = kind == "cgroup" and controller in options.split(",")
        if (
            path
            and (v1 if version == 1 else kind == "cgroup2")
            and f"{path}/".startswith(root + "/")
        ):
            return Cgroup(os.path.normpath(mount + path[len(root) :]), version)
    return None


def cgroup_named(word: str, controller: str) -> Cgroup | None:
    """The cgroup with a container's id in its name, wherever its engine put it."""
    version = 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1
    for folder, names, _ in os.walk("/sys/fs/cgroup/" + controller * (version == 1)):
        for name in names:
            if word in name and "conmon" not in name:  # That is Podman's monitor.
                return Cgroup(os.path.join(folder, name), version)
    return None


@cache
def nursery() -> Cgroup | None:
    """The cgroup beneath which this process can make limited ones, if there is any.

    Version 2 lets a cgroup hold processes or limited children, not both. So a process that is
    alone in its cgroup, as in a scope that systemd delegated, first steps down into a leaf.
    """
    own = own_cgroup("memory")
    if own is None or not os.access(own.path, os.W_OK):
        return None
    if own.version == 2 and "memory" not in own.read("cgroup.subtree_control").split():
        if own.pids() != [os.getpid()] or "memory" not in own.read("cgroup.controllers").split():
            return None
        try:
            os.mkdir(own.child("runners").path)
            own.child("runners").enter()
            own.write("cgroup.subtree_control", "+memory")
        except OSError:
            return None
    return own
