"""Keeps the URLs of a job's `notify` until it has ended, and then starts a notifier with them.

The notifier is a process of its own (`node/agent/notifier.py`), which is given its order on stdin.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from farside.model.environment import IndexOptions
from farside.model.notification import Delivery, Recipients, is_due
from farside.model.stored import from_fields
from farside.node.runner.launch import python_command
from farside.state.files import discard, json_line, json_lines, read_bytes, read_json, write_json
from farside.state.home import Home
from farside.state.job_folder import NOTICES, OUTPUT, RECORD, JobFolder, in_attempt

HURRY = 75  # Seconds that a notifier may take while a pod, allocation or machine waits for it.
LEISURE = 600
# Notifiers at once. One that must try again stays for minutes, and is to hold up no other URL's.
_FOR_THE_SAME, _IN_ALL = 8, 24


class PendingNotification(NamedTuple):
    """The recipients, and what a notifier needs to reach them. It is a secret."""

    recipients: Recipients
    indexes: IndexOptions = ()
    uv: str | None = None  # Set where Python may lack Apprise.
    environment: Mapping[str, str] | None = None  # For proxies. None is that of its starter.
    python: str = sys.executable


def deliveries(notices: bytes) -> list[Delivery]:
    """Each line of that file has them all, so only the last counts."""
    return [
        from_fields(Delivery, each)
        for last in json_lines(notices)[-1:]
        for each in last["deliveries"]
    ]


def record(folder: JobFolder, attempt: int, now: list[Delivery]) -> None:
    with contextlib.suppress(OSError):  # The job may have been removed.
        folder.note(attempt, NOTICES, "notice", deliveries=[each._asdict() for each in now])


def announce(folder: JobFolder, notification: PendingNotification) -> list[Delivery]:
    """Record that a job's messages are on their way. There are none unless it has so ended."""
    ended = folder.progress().ended
    if not ended or not is_due(folder.record().spec.notify_on, ended):
        return []
    earlier = deliveries(read_bytes(folder / in_attempt(ended.attempt, NOTICES)))
    known = earlier or [Delivery(label) for label, _ in notification.recipients["urls"]]
    now = [each if each.state == "delivered" else each._replace(state="pending") for each in known]
    if all(each.state == "delivered" for each in now):
        return []
    if now != earlier:
        record(folder, ended.attempt, now)
    return now


def _start(
    home: Home, job: str, notification: PendingNotification, seconds: int
) -> subprocess.Popen[bytes] | None:
    """The notifier is given all that it needs, since the job may be removed at any moment."""
    # A damaged folder must not take down an agent, or a pod that has yet to tell its ending.
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        if not (pending := announce(folder := home.job(job), notification)):
            return None
        progress = folder.progress()
        assert progress.ended is not None
        path = folder / in_attempt(progress.attempt, OUTPUT)
        log = stack.enter_context(open(path if os.path.exists(path) else os.devnull, "rb"))
        order = {
            "letter": notification._replace(environment=None),
            "record": folder.record().to_json(),
            "ended": progress.ended.to_json(),
            "overrides": progress.overrides,
            "deliveries": pending,
            "log": log.fileno(),
            "seconds": seconds,
        }
        try:
            notifier = subprocess.Popen(
                python_command([notification.python], "farside.node.agent.notifier", home.path),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # A library may print a URL.
                stderr=subprocess.DEVNULL,
                pass_fds=[log.fileno()],
                cwd="/",
                env=notification.environment,
                start_new_session=True,
            )
        except OSError as problem:
            record(folder, progress.attempt, given_up(pending, f"no sender: {problem.strerror}"))
            return None
        assert notifier.stdin is not None
        with contextlib.suppress(BrokenPipeError), notifier.stdin:
            notifier.stdin.write(json_line(order))
        return notifier
    return None


def given_up(now: list[Delivery], problem: str) -> list[Delivery]:
    return [
        each._replace(state="failed", problem=each.problem or problem)
        if each.state == "pending"
        else each
        for each in now
    ]


def send_now(home: Home, job: str, notification: PendingNotification) -> None:
    """For a place that is about to go. Returns once delivery has been tried, and never raises."""
    if notifier := _start(home, job, notification, HURRY):
        try:
            notifier.wait(HURRY + 5)
        except subprocess.TimeoutExpired:
            notifier.kill()
            notifier.wait()


class Outbox:
    """A folder of notifications, by job. The process that deletes one is the one to send it."""

    def __init__(self, home: Home, folder: str) -> None:
        self._home, self._folder = home, folder
        self._due: dict[str, str] = {}  # By job, whom it is for.
        self._notifiers: dict[subprocess.Popen[bytes], str] = {}

    @classmethod
    def of_agent(cls, home: Home, host: str | None = None) -> Outbox:
        return cls(home, f"{host or home.host}/outbox")

    @classmethod
    def of_watcher(cls, home: Home) -> Outbox:
        return cls(home, f"{home.path}/outbox")

    def put(self, job: str, notification: PendingNotification) -> None:
        self._home.make(self._folder)
        write_json(f"{self._folder}/{job}", notification._asdict())

    def jobs(self) -> list[str]:
        names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
        return [name for name in names if not name.startswith(".")]

    def holds(self, job: str) -> bool:
        return os.path.exists(f"{self._folder}/{job}")

    def drop(self, job: str) -> None:
        discard(f"{self._folder}/{job}")

    def clear(self, job: str) -> None:
        """Send any waiting notification of a job that is about to be removed."""
        if (notification := self._take(job)) and (
            notifier := _start(self._home, job, notification, LEISURE)
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                notifier.wait(5)  # So that many removals do not start theirs all at once.
        self.drop(job)

    def _read(self, job: str) -> PendingNotification | None:
        with contextlib.suppress(OSError, ValueError, TypeError):  # Another has taken it.
            return from_fields(PendingNotification, read_json(f"{self._folder}/{job}"))
        return None

    def _take(self, job: str) -> PendingNotification | None:
        """It stays while the job is on record and has not ended."""
        folder = self._home.job(job)
        if notification := self._read(job):
            with contextlib.suppress(Exception):  # Another was first, or the job is damaged.
                if folder.progress().ended or not os.path.exists(folder / RECORD):
                    os.unlink(f"{self._folder}/{job}")
                    return notification
        return None

    def post(self, *jobs: str) -> None:
        """Start the notifiers that are due, a few at a time. Call it again while `busy`."""
        self._due.update({job: str(e.recipients) for job in jobs if (e := self._read(job))})
        self._notifiers = {each: to for each, to in self._notifiers.items() if each.poll() is None}
        at_work = Counter(self._notifiers.values())
        for job, to in list(self._due.items()):
            if at_work[to] < _FOR_THE_SAME and len(self._notifiers) < _IN_ALL:
                del self._due[job]
                notification = self._take(job)
                if notifier := notification and _start(self._home, job, notification, LEISURE):
                    self._notifiers[notifier] = to
                    at_work[to] += 1

    @property
    def busy(self) -> bool:
        """A notifier that has been started needs nobody."""
        return bool(self._due)

    def send_or_delegate(self, job: str, patience: float) -> None:
        """In an allocation: leave it to the agent, whose machine is better connected, or else
        send it from here."""
        deadline = time.monotonic() + patience
        while job in self.jobs() and time.monotonic() < deadline:
            time.sleep(0.1)
        if notification := self._take(job):
            send_now(self._home, job, notification)
