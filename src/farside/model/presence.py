"""What a platform says of a job: that it waits, that it holds resources, or that it has neither."""

from __future__ import annotations

from typing import Literal, NamedTuple, Union

# The kinds of waiting that code tells apart:
# - "submitting": the job is being set up or handed on, and would stop there if its agent did.
# - "other-nodes": its first node has room, and waits for the others.
# - "paused": the platform has suspended an attempt that had begun.
WaitCode = Literal["submitting", "other-nodes", "paused"]


class Waiting(NamedTuple):
    """The job has no resources yet. `why` is a sentence for the user, which no code reads."""

    why: str
    code: WaitCode | None = None


class Active:
    """The platform holds resources for the job."""


class Absent:
    """The platform knows for certain that nothing of the job is waiting or running."""


Presence = Union[Waiting, Active, Absent]
