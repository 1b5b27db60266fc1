"""What became of a job's notifications, and the sending of those that its target could not."""

from __future__ import annotations

import contextlib
import os
import time
from functools import partial

from farside.client.handle import Handle
from farside.model.errors import Error, TargetError
from farside.model.notification import Delivery, is_due
from farside.model.status import Status
from farside.node.agent.outbox import HURRY, LEISURE, Outbox, deliveries, given_up
from farside.state.files import json_lines, read_bytes, write_whole
from farside.state.home import Home
from farside.state.job_folder import FETCHED, NOTICES, OUTPUT, RECORD, in_attempt


def _under_way(notices: bytes) -> bool:
    return any(each.state == "pending" for each in deliveries(notices))


def _age(notices: bytes) -> float:
    return float(time.time() - json_lines(notices)[-1]["time"])


def delivered(handle: Handle, status: Status) -> list[Delivery]:
    """Empty unless the job has ended in a way that its `notify_on` names."""
    spec = handle.record.spec
    if not (spec.notify and status.state.final and is_due(spec.notify_on, status)):
        return []
    name = in_attempt(status.attempt, NOTICES)
    notices = read_bytes(path := handle.home.job(handle.id) / name)
    if not notices or _under_way(notices):
        try:
            notices = handle.read(name)
        except TargetError:
            return [Delivery(str(to), "unknown") for to in spec.notify]
        if notices and not _under_way(notices) and not os.path.exists(path):
            with contextlib.suppress(OSError):  # So that its server need not be asked again.
                write_whole(path, [notices])
    found = deliveries(notices)
    if found and _age(notices) > LEISURE:
        return given_up(found, "its sender was cut off")
    return found or [Delivery(str(to)) for to in spec.notify]


def _left_to_us(home: Home, job: str) -> bool:
    """Whether it has ended, and its pod or machine has done what it will."""
    if os.path.exists((folder := home.job(job)) / FETCHED):
        with contextlib.suppress(Error, OSError):  # It is being removed.
            handle = Handle(home, folder.record())
            at = partial(in_attempt, folder.progress().attempt)
            with contextlib.suppress(TargetError):  # These fetch what only its store has.
                states = {each.state for each in deliveries(handle.read(at(NOTICES)))}
                if states != {"delivered"}:
                    handle.read(at(OUTPUT), size=0)
            notices = read_bytes(folder / at(NOTICES))
            return not _under_way(notices) or _age(notices) > 2 * HURRY
    return False


def follow_up(home: Home, outbox: Outbox) -> None:
    """In the watcher. Its notification goes to those whom a pod or machine did not reach."""
    for job in outbox.jobs():
        if not os.path.exists(home.job(job) / RECORD):
            outbox.drop(job)
        elif _left_to_us(home, job):
            outbox.post(job)
    outbox.post()


def send_last(home: Home, job: str) -> None:
    """Do what the watcher has yet to do for a job that is about to be removed."""
    if (outbox := Outbox.of_watcher(home)).holds(job) and _left_to_us(home, job):
        outbox.clear(job)
