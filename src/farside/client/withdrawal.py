"""Takes back the jobs of a submit that has failed or was interrupted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from farside.backends.api import Backend
from farside.client.console import say
from farside.client.handle import Handle, by_backend
from farside.model.backoff import backoff
from farside.model.debug_log import debug
from farside.model.errors import Error, Unreachable
from farside.model.presence import Absent
from farside.model.units import count_of
from farside.state.files import Damaged

_STOP_LIMIT = 300.0  # Seconds for which the jobs may take to stop.


def withdraw(
    handles: Sequence[Handle], *, sent: int, remove: Callable[[str], None], is_far: bool
) -> None:
    """Stop some jobs, and `remove` their records.

    Only the first `sent` of them may have reached their target. A job that its target may have,
    and that cannot be taken back, stays on record.
    """
    possibly_queued: set[str] = set()
    for backend, batch in by_backend(handles[:sent]).items():
        jobs = [handle.id for handle in batch]
        debug(f"withdrawing {count_of(len(jobs), 'job')} from {jobs[0]}: the submit failed")
        if not _take_back(backend, jobs, is_far=is_far):
            possibly_queued.update(jobs)

    for handle in handles:
        if handle.id not in possibly_queued:
            debug(f"deleting job {handle.id} from this machine: the submit failed")
            with contextlib.suppress(OSError):
                remove(handle.id)
    if possibly_queued:
        jobs_left = count_of(len(possibly_queued), "job")
        say(f"{jobs_left} may have been queued; `farside ls` will show.")


def _take_back(backend: Backend[Any], jobs: list[str], *, is_far: bool) -> bool:
    """Stop and release some jobs. False if their target may still have them."""
    try:
        backend.stop(jobs)
        if not _wait_until_gone(backend, jobs):
            return False
        for job in jobs:
            backend.release(job)
    except (Error, OSError) as problem:
        return not _leaves_outcome_unknown(problem, is_far=is_far)
    return True


def _leaves_outcome_unknown(problem: Exception, *, is_far: bool) -> bool:
    """Whether an error means that the target was not heard, and not that it refused."""
    if isinstance(problem, Unreachable):
        return True
    # Trouble with this machine's files says nothing of what another machine has.
    return is_far and isinstance(problem, (Damaged, OSError))


def _wait_until_gone(backend: Backend[Any], jobs: list[str]) -> bool:
    """Wait for jobs that were told to stop. False if one is still there after a long time."""
    for _ in backoff(first=0.02, longest=5, deadline=_STOP_LIMIT):
        if all(isinstance(presence, Absent) for presence in backend.reconcile(jobs)):
            return True
    return False
