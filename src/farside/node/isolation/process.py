"""What holds an attempt's processes to its limits. This is the plain kind: a tree of our own."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from farside.model import endings
from farside.model.status import Status, Usage
from farside.node.isolation.cgroup import Cgroup, nursery
from farside.node.machine import LINUX
from farside.node.runner import processes
from farside.node.runner.launch import Launch
from farside.node.runner.rlimits import take_on
from farside.node.runner.usage import Meter


class Isolation:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.limit = launch.held.memory_limit
        self.meter = Meter(launch.gpus, launch.submit_context.environment)
        self._cgroup: Cgroup | None = None

    def open(self) -> dict[str, object]:
        """Returns what whoever finds its runner dead needs to clear it away."""
        if self.limit and (parent := nursery()):
            cgroup = parent.child(self.launch.label)
            self._cgroup = cgroup if cgroup.create(self.limit) else None
        return {"cgroup": self._cgroup and self._cgroup._asdict()}

    def enter(self) -> None:
        """In the job's process."""
        if self._cgroup:
            self._cgroup.enter()
        if LINUX:
            os.sched_setaffinity(0, self.launch.cores)
        take_on(self.launch.submit_context.rlimits)
        os.chdir(self.launch.workdir)

    def program(self) -> tuple[list[str], dict[str, str]]:
        """What the job's process executes, and with which variables."""
        return self.launch.command(), self.launch.environment

    def exec_command(
        self, command: Sequence[str], *, terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        """The same for another process, which is to run `command` or a shell beside the job."""
        environment = self.launch.environment
        return list(command or [environment.get("SHELL", "sh")]), environment

    def address(self, port: int) -> tuple[str, int]:
        """Where this machine reaches one of the job's ports."""
        return "localhost", port

    def signal(self, leader: int, *numbers: int) -> bool:
        """Signal all of the job. False if it cannot be reached yet."""
        pids = [process.pid for process in processes.descendants()] if LINUX else [-leader]
        for number in numbers:
            processes.send(pids, number)
        return True

    @property
    def sampling_interval(self) -> float:
        return 0.05 if self.limit and not self._cgroup else 0.25

    def past_limit(self, held: int) -> bool:
        if self._cgroup:
            return self._cgroup.kills() > 0
        return bool(self.limit and held > self.limit)

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        """Once all is gone: the job's exit code, and an ending that only the isolation can know."""
        if not self._cgroup or not self.limit:
            return code, None
        full = self._cgroup.kills()
        self._cgroup.remove()
        return code, endings.out_of_memory(self.limit, self.limit) if full else None

    @property
    def kernel_held(self) -> bool:
        return self._cgroup is not None

    def usage(self, out_of_memory: bool) -> Usage:
        usage = self.meter.usage()
        if not self.limit or not self.kernel_held:
            return usage
        # Any more than the limit was shared with a warm interpreter.
        peak = self.limit if out_of_memory else min(usage.peak_memory, self.limit)
        return replace(usage, peak_memory=peak)
