"""A job's status, as a pure function of its events and of what its platform says."""

from __future__ import annotations

from dataclasses import replace

from farside.model import endings
from farside.model.presence import Absent, Active, Presence, Waiting
from farside.model.status import State, Status
from farside.state.job_folder import Progress

_UNKNOWN = "Its target knows nothing of it, and no ending was recorded."


def status_of(progress: Progress, presence: Presence) -> Status:
    """`presence` must have been observed before `progress` was read."""
    # A job that is over but still holds its share has not ended yet for those who wait.
    if progress.ended and not isinstance(presence, Active):
        return progress.ended
    if isinstance(presence, Absent):
        begun = progress.granted or progress.previous
        ending = endings.lost(_UNKNOWN) if begun else endings.not_handed_over()
        return endings.of_attempt(ending, progress.attempt, progress.usage)
    if progress.started and not (isinstance(presence, Waiting) and presence.code == "paused"):
        running = f"Running on {progress.started['host']}. {progress.losses}"
        status = Status(State.RUNNING, running.strip())
    elif isinstance(presence, Waiting):
        status = Status(State.QUEUED, presence.why)
    else:
        status = Status(State.STARTING, "Starting.")
    if before := progress.previous:
        status = replace(
            status, message=f"Attempt {before.attempt} {before.headline}. {status.message}"
        )
    return endings.of_attempt(status, progress.attempt, progress.usage)
