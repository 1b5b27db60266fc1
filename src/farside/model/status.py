"""How a job stands."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from farside.model.stored import from_fields

EXIT_TIMEOUT = 124
EXIT_REFUSED = 125
EXIT_OUT_OF_MEMORY = 137
EXIT_CANCELLED = 143


class _Word(str, Enum):
    """A member equals its text, and prints as it."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class State(_Word):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Reason(_Word):
    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"
    SETUP = "setup"
    LOST = "lost"


@dataclass(frozen=True)
class Usage:
    """What an attempt has used. Memory is in bytes, `gpu_utilization` from 0 to 1, cost in USD."""

    peak_memory: int = 0
    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0
    gpu_peak_memory: int | None = None
    gpu_utilization: float | None = None
    cost: float = 0.0


@dataclass(frozen=True)
class Status:
    """A job's state at one moment, with one sentence on why it waits or how it ended."""

    state: State
    message: str
    reason: Reason | None = None
    exit_code: int | None = None
    attempt: int = 1
    usage: Usage = field(default_factory=Usage)

    def to_json(self) -> dict[str, Any]:
        words = {"state": self.state.value, "reason": self.reason and self.reason.value}
        return {**vars(self), **words, "usage": dict(vars(self.usage))}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Status:
        reason = data["reason"] and Reason(data["reason"])
        usage = from_fields(Usage, data["usage"])
        state = State(data["state"])
        return cls(state, data["message"], reason, data["exit_code"], data["attempt"], usage)

    @property
    def headline(self) -> str:
        """The state, with the reason if there is one: `failed (timeout)`."""
        return f"{self.state} ({self.reason})" if self.reason else str(self.state)
