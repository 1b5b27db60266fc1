"""What became of a job's notifications, and the sending of those that its target could not.

An attempt's *notices* are the lines of its file NOTICES, which say how each delivery stands.
"""

from __future__ import annotations

import contextlib
import os
import time

from farside.client.handle import Handle
from farside.model.errors import Error, TargetError
from farside.model.notification import Delivery, is_due
from farside.model.status import Status
from farside.node.agent.outbox import (
    LONG_TIME_LIMIT,
    SHORT_TIME_LIMIT,
    Outbox,
    deliveries,
    given_up,
)
from farside.state.files import json_lines, read_bytes, write_whole
from farside.state.home import Home
from farside.state.job_folder import FETCHED, NOTICES, OUTPUT, RECORD, in_attempt

_LONGEST_SILENCE = (
    2 * SHORT_TIME_LIMIT
)  # Seconds, after which a pod or machine is no longer sending.


def _has_pending(notices: bytes) -> bool:
    return any(delivery.state == "pending" for delivery in deliveries(notices))


def _age(notices: bytes) -> float:
    """The seconds since the last of the notices."""
    return float(time.time() - json_lines(notices)[-1]["time"])


def deliveries_of(handle: Handle, status: Status) -> list[Delivery]:
    """How the notification of each of a job's recipients stands.

    Empty unless the job has ended in a way that its `notify_on` names.
    """
    spec = handle.record.spec
    if not (spec.notify and status.state.final and is_due(spec.notify_on, status)):
        return []
    try:
        notices = _latest_notices(handle, status.attempt)
    except TargetError:
        return [Delivery(to=str(name), state="unknown") for name in spec.notify]
    recorded = deliveries(notices)
    if not recorded:
        return [Delivery(to=str(name)) for name in spec.notify]
    if _age(notices) > LONG_TIME_LIMIT:
        return given_up(recorded, "its sender was cut off")
    return recorded


def _latest_notices(handle: Handle, attempt: int) -> bytes:
    """An attempt's notices. Its target is asked unless the copy on this machine is final."""
    name = in_attempt(attempt, NOTICES)
    path = handle.home.job(handle.id) / name
    notices = read_bytes(path)
    if notices and not _has_pending(notices):
        return notices
    notices = handle.read(name)
    if notices and not _has_pending(notices) and not os.path.exists(path):
        with contextlib.suppress(OSError):  # So that its server need not be asked again.
            write_whole(path, [notices])
    return notices


def _is_left_to_watcher(home: Home, job: str) -> bool:
    """Whether a job has ended, and its pod or machine has sent all that it will."""
    folder = home.job(job)
    if not os.path.exists(folder / FETCHED):
        return False
    try:
        handle = Handle(home, folder.record())
        attempt = folder.progress().attempt
        _fetch_for_notification(handle, attempt)
        notices = read_bytes(folder / in_attempt(attempt, NOTICES))
        return not _has_pending(notices) or _age(notices) > _LONGEST_SILENCE
    except (Error, OSError):  # It is being removed.
        return False


def _fetch_for_notification(handle: Handle, attempt: int) -> None:
    """Fetch an attempt's notices, and its log if a notification may yet have to quote that.

    Reading a file fetches what only the job's store has of it.
    """
    with contextlib.suppress(TargetError):
        notices = handle.read(in_attempt(attempt, NOTICES))
        states = {delivery.state for delivery in deliveries(notices)}
        if states != {"delivered"}:
            handle.read(in_attempt(attempt, OUTPUT), size=0)


def send_overdue(home: Home, outbox: Outbox) -> None:
    """Send the watcher's notifications to those whom a pod or machine did not reach."""
    for job in outbox.jobs():
        if not os.path.exists(home.job(job) / RECORD):
            outbox.drop(job)
        elif _is_left_to_watcher(home, job):
            outbox.send_due(job)
    outbox.send_due()  # Any that had to wait for their turn.


def send_before_removal(home: Home, job: str) -> None:
    """Send any notification that the watcher has yet to, for a job that is about to be removed."""
    outbox = Outbox.of_watcher(home)
    if outbox.holds(job) and _is_left_to_watcher(home, job):
        outbox.clear(job)
