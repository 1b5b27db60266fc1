"""How a job stands: its state, the reason for a failure, and what it has used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from farside.model.stored import from_fields

# The exit statuses of endings for which the job's own process gives none.
EXIT_TIMEOUT = 124
EXIT_REFUSED = 125  # Also that of a job that was lost, and of the command's own errors.
EXIT_OUT_OF_MEMORY = 137
EXIT_CANCELLED = 143


class _TextEnum(str, Enum):
    """An enum whose members equal their text, and print as it."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class State(_TextEnum):
    """Where a job is in its life."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        """Whether a job in this state has ended."""
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Reason(_TextEnum):
    """Why a job failed."""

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
    """What an attempt has used.

    - `peak_memory` is in bytes, and so is `gpu_peak_memory`, which is that of the fullest card.
    - `gpu_utilization` runs from 0 to 1.
    - `cost` is in USD, and is that of all attempts.
    - `gpus` counts the cards that were sampled.
    - `unused_gpus` counts those that the job never used, if it ran long enough to tell.
    - `gpu_library` is one that the job loaded, if it asked for no GPU where it could have had one.

    >>> usage = farside.command("sleep 0.2").submit().wait().usage
    >>> usage.wall_seconds > usage.cpu_seconds
    True
    """

    peak_memory: int = 0
    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0
    gpu_peak_memory: int | None = None
    gpu_utilization: float | None = None
    cost: float = 0.0
    gpus: int = 0
    unused_gpus: int = 0
    gpu_library: str = ""


def usage_in_event(usage: Usage) -> dict[str, Any]:
    """A usage as an event has it. Format 1's readers refuse a `usage` with the later fields."""
    fields = dict(vars(usage))
    gpu_use = {name: fields.pop(name) for name in ("gpus", "unused_gpus", "gpu_library")}
    return {"usage": fields, "gpu_use": gpu_use}


def usage_from(data: Mapping[str, Any]) -> Usage:
    """The usage in an event, or in the JSON of a status."""
    return from_fields(Usage, {**data["usage"], **data.get("gpu_use", {})})


@dataclass(frozen=True)
class Status:
    """A job's state at one moment, with one sentence on why it waits or how it ended.

    - `state` is `queued`, `starting`, `running`, `succeeded`, `failed` or `cancelled`.
    - `reason` is None unless the job failed. The reasons are in docs/reference/failures.md.
    - `attempt` counts from 1, and `usage` is that of the latest attempt.
    - `stale_seconds` is the age of a last known state, if the target did not answer.
    - `failed_step` is the id of the earlier step whose failure cancelled this job.

    >>> status = farside.command("exit 3").submit().wait()
    >>> status.state, status.reason, status.exit_code, status.attempt
    ('failed', 'exit', 3, 1)
    """

    state: State
    message: str
    reason: Reason | None = None
    exit_code: int | None = None
    attempt: int = 1
    usage: Usage = field(default_factory=Usage)
    stale_seconds: float | None = None
    failed_step: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Its fields as they are stored, which is only ever done while it is fresh."""
        fields = dict(vars(self))
        fields.pop("stale_seconds", None)
        if not self.failed_step:
            fields.pop("failed_step", None)
        return {
            **fields,
            "state": self.state.value,
            "reason": self.reason.value if self.reason else None,
            "usage": dict(vars(self.usage)),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Status:
        return cls(
            state=State(data["state"]),
            message=data["message"],
            reason=Reason(data["reason"]) if data["reason"] else None,
            exit_code=data["exit_code"],
            attempt=data["attempt"],
            usage=usage_from(data),
            failed_step=data.get("failed_step"),
        )

    @property
    def headline(self) -> str:
        """The state, with the reason if there is one: `failed (timeout)`."""
        return f"{self.state} ({self.reason})" if self.reason else str(self.state)


def status_in_event(status: Status) -> dict[str, Any]:
    """A status as it is written in a job's folder, which an earlier release may be following."""
    return {**status.to_json(), **usage_in_event(status.usage)}
