"""The isolation of an attempt in a pod or an allocation."""

from __future__ import annotations

from farside.model import endings
from farside.model.status import Status
from farside.node.isolation.cgroup import own_cgroup
from farside.node.isolation.process import Isolation
from farside.node.runner.launch import Launch


class Scheduled(Isolation):
    """In a cgroup that a scheduler made. Where that sets no memory limit, sampling does."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._theirs = own_cgroup("memory")
        self._kills = self._theirs.kills() if self._theirs else 0

    def open(self) -> dict[str, object]:
        return {}

    def past_limit(self, held: int) -> bool:
        return super().past_limit(held) or bool(self._theirs and self._theirs.kills() > self._kills)

    @property
    def kernel_held(self) -> bool:
        return self.past_limit(0)

    @property
    def memory(self) -> int:
        return self.limit or self.launch.resources.memory or 0

    def close(self, code: int, stderr_tail: bytes) -> tuple[int, Status | None]:
        return code, endings.out_of_memory(self.memory, self.memory) if self.kernel_held else None
