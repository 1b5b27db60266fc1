"""Whether a failed attempt is followed by another, and with what."""

from __future__ import annotations

from farside.model.resources import Resources, spell_range
from farside.model.spec import JobSpec, Options
from farside.model.status import Reason, Status


def retry_with(spec: JobSpec, had: Resources, ended: Status, most_memory: int) -> Options | None:
    """The options that the next attempt overrides, or None if this one was the last.

    Out of memory doubles the limit, up to `most_memory`; once there, trying again is pointless.
    """
    if ended.reason not in spec.retry_on or ended.attempt > spec.retries:
        return None
    if had.memory is None:
        return {}
    request, limit = had.memory, had.max_memory
    if ended.reason == Reason.OUT_OF_MEMORY and had.memory_limit:
        if had.memory_limit >= most_memory:
            return None
        request, limit = min(2 * request, most_memory), min(2 * had.memory_limit, most_memory)
    return {"memory": spell_range(request, limit)}
