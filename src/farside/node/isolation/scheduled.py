"""The isolation of an attempt in a pod or an allocation."""

from __future__ import annotations

from farside.model import endings
from farside.model.status import Status
from farside.node.isolation.cgroup import own_cgroup
from farside.node.isolation.process import Isolation
from farside.node.runner.launch import Launch


class Scheduled(Isolation):
    """Leaves the job in the cgroup that a scheduler made.

    Where that sets no memory limit, sampling does.
    """

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._outer_cgroup = own_cgroup("memory")
        self._kills_before = self._memory_kills()

    def _memory_kills(self) -> int:
        return self._outer_cgroup.kills() if self._outer_cgroup else 0

    def open(self) -> dict[str, object]:
        return {}

    def past_limit(self, held: int) -> bool:
        return super().past_limit(held) or self._memory_kills() > self._kills_before

    @property
    def kernel_enforced(self) -> bool:
        """Whether the kernel has killed for memory, which alone shows that it holds a limit."""
        return self.past_limit(0)

    @property
    def memory(self) -> int:
        """The figure to report if the job runs out of memory: its limit, or else its request."""
        return self.limit or self.launch.resources.memory or 0

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        if self.kernel_enforced:
            return code, endings.out_of_memory(self.memory, self.memory)
        return code, None
