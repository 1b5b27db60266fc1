"""Slurm's states, reasons and last words, in farside's."""

from __future__ import annotations

import re

from farside.model import endings
from farside.model.status import Status

# A job is REVOKED once a sibling in a federation runs it.
HOLDING = ("RUNNING", "CONFIGURING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING", "REVOKED")
_HELD = ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")
WAITING = ("PENDING", "REQUEUE_FED", "EXPEDITING", *_HELD)
PAUSED = ("SUSPENDED", "STOPPED")
OVER = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
)

_REASONS = {
    "None|Resources": "{needs} to come free",
    "Priority": "{needs}, behind jobs with a higher priority",
    "JobArrayTaskLimit": "its turn in its group",
    "BeginTime": "the time at which it may begin",
    "Dependency": "another of the cluster's jobs",
    "Licenses": "licences to come free",
    "|".join([".*([Hh]eld|JobHold).*", *_HELD]): "someone to release it with `scontrol release`",
    "ReqNodeNotAvail.*|NodeDown|Nodes required.*|Reservation": "nodes that are down or reserved",
    "Partition(Down|Inactive)": "its partition to open",
    "Partition.*|.*Per(Job|Node|Limit).*|Invalid.*|BadConstraints|QOSMin.*|.*NotAllowed": (
        "what will not come: it breaks a limit"
    ),
    "DependencyNeverSatisfied": "what will not come: a job that it depends on has failed",
    "(QOS|Assoc).*|Max.*PerAccount": "your other jobs to end, as the cluster's limits demand",
}
_TO_GO_ON = "Waiting for Slurm to let it go on"
NEARLY_OUT_OF_TIME = "farside is stopping the job ahead of its time limit."
CANCELLED_EARLY = (
    "Cancelled in Slurm before it began: with scancel, or by a node that could not launch it."
)
_LAST_WORDS = {
    NEARLY_OUT_OF_TIME: "NEARLY_OUT_OF_TIME",
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION|DUE TO JOB REQUEUE": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    r"oom[-_]kill": "OUT_OF_MEMORY",
    r"\*\*\* JOB \d+ .* CANCELLED AT": "CANCELLED",
}


def why_waiting(id: str, state: str, reason: str, needs: str) -> str:
    reason = reason if state == "PENDING" else state
    cause = next((words for each, words in _REASONS.items() if re.fullmatch(each, reason)), "Slurm")
    return f"Waiting for {cause.format(needs=needs)} (Slurm job {id}: {reason})."


def why_paused(id: str, state: str) -> str:
    return f"{_TO_GO_ON} (Slurm job {id}: {state})."


def is_paused(presence: object) -> bool:
    return isinstance(presence, str) and presence.startswith(_TO_GO_ON)


def state_in(log: str) -> str:
    """How Slurm says, in a job's own log, that it ended it. This needs no accounting."""
    return next((state for pattern, state in _LAST_WORDS.items() if re.search(pattern, log)), "")


def ending(state: str, memory: int) -> Status | None:
    """None if Slurm had no hand in it."""
    time = "Stopped at Slurm's time limit; set `timeout` higher, or choose a partition with more."
    return {
        "TIMEOUT": endings.out_of_time(time),
        "DEADLINE": endings.out_of_time("Slurm could not run it before its deadline."),
        "PREEMPTED": endings.preempted("Slurm gave its place to another job"),
        "NEARLY_OUT_OF_TIME": endings.preempted("it reached Slurm's time limit"),
        "NODE_FAIL": endings.lost("Its node failed."),
        "BOOT_FAIL": endings.lost("Its node did not start."),
        "OUT_OF_MEMORY": endings.out_of_memory(memory, memory),
        "CANCELLED": endings.cancelled("Cancelled in Slurm, with scancel."),
    }.get(state)
