"""Keeps the URLs of a job's `notify` until it has ended, and then starts a notifier with them.

The notifier is a process of its own (`node/agent/notifier.py`), which reads its request on stdin.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from farside.model.debug_log import debug
from farside.model.environment import IndexOptions
from farside.model.notification import Delivery, Recipients, is_due
from farside.model.stored import from_fields
from farside.node.runner.launch import python_command
from farside.state.files import discard, json_line, json_lines, read_bytes, read_json, write_json
from farside.state.home import Home
from farside.state.job_folder import NOTICES, OUTPUT, RECORD, JobFolder, in_attempt

SHORT_TIME_LIMIT = (
    75  # Seconds that a notifier may take while a pod, allocation or machine waits for it.
)
LONG_TIME_LIMIT = 600  # And while nothing waits for it.
_OVERTIME = 5  # Seconds past its limit, after which a notifier that is waited for is killed.
_REMOVAL_WAIT = 5  # Seconds for which the removal of a job waits for its notifier.
_DELEGATION_PAUSE = 0.1  # Seconds between looks at whether an agent has taken a notification.

# Notifiers at once. One that must try again stays for minutes, and is to hold up no other URL's.
_MOST_FOR_SAME_RECIPIENTS = 8
_MOST_NOTIFIERS = 24


class PendingNotification(NamedTuple):
    """The recipients, and what a notifier needs to reach them. It is a secret."""

    recipients: Recipients
    indexes: IndexOptions = ()
    uv: str | None = None  # Set where Python may lack Apprise.
    environment: Mapping[str, str] | None = None  # For proxies. None is that of its starter.
    python: str = sys.executable


def deliveries(notices: bytes) -> list[Delivery]:
    """The deliveries in a file of notices. Each line has them all, so only the last counts."""
    lines = json_lines(notices)
    if not lines:
        return []
    return [from_fields(Delivery, each) for each in lines[-1]["deliveries"]]


def record_deliveries(folder: JobFolder, attempt: int, current: list[Delivery]) -> None:
    """Add to an attempt's notices how its deliveries stand."""
    with contextlib.suppress(OSError):  # The job may have been removed.
        folder.note(attempt, NOTICES, "notice", deliveries=[each._asdict() for each in current])


def given_up(current: list[Delivery], problem: str) -> list[Delivery]:
    """The deliveries with each pending one failed: for its own problem, or else for this one."""
    final = []
    for delivery in current:
        if delivery.state == "pending":
            delivery = delivery._replace(state="failed", problem=delivery.problem or problem)
        final.append(delivery)
    return final


def record_pending(folder: JobFolder, notification: PendingNotification) -> list[Delivery]:
    """Record that a job's messages are on their way, and return all its deliveries.

    Returns none unless the job has ended as its `notify_on` asks, and a message is yet to be sent.
    """
    ended = folder.progress().ended
    if not ended or not is_due(folder.record().spec.notify_on, ended):
        return []
    recorded = deliveries(read_bytes(folder / in_attempt(ended.attempt, NOTICES)))
    known = recorded or [Delivery(label) for label, _ in notification.recipients["urls"]]
    if all(each.state == "delivered" for each in known):
        return []
    current = [
        each if each.state == "delivered" else each._replace(state="pending") for each in known
    ]
    if current != recorded:
        record_deliveries(folder, ended.attempt, current)
    return current


def _start_notifier(
    home: Home, job: str, notification: PendingNotification, seconds: int
) -> subprocess.Popen[bytes] | None:
    """Start a notifier that may take so many seconds, if any message is due. Never raises."""
    # A damaged folder must not take down an agent, or a pod that has yet to tell its ending.
    with contextlib.suppress(Exception):
        if current := record_pending(home.job(job), notification):
            debug(f"job {job}: starting its notifier")
            return _spawn_notifier(home, home.job(job), notification, current, seconds)
    return None


def _spawn_notifier(
    home: Home,
    folder: JobFolder,
    notification: PendingNotification,
    current: list[Delivery],
    seconds: int,
) -> subprocess.Popen[bytes] | None:
    """Start a notifier with all that it needs, since the job may be removed at any moment."""
    progress = folder.progress()
    assert progress.ended is not None
    output = folder / in_attempt(progress.attempt, OUTPUT)
    with open(output if os.path.exists(output) else os.devnull, "rb") as log:
        request = {
            "notification": notification._replace(environment=None),
            "record": folder.record().to_json(),
            "ended": progress.ended.to_json(),
            "overrides": progress.overrides,
            "deliveries": current,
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
            failed = given_up(current, f"no sender: {problem.strerror}")
            record_deliveries(folder, progress.attempt, failed)
            return None
        assert notifier.stdin is not None
        with contextlib.suppress(BrokenPipeError), notifier.stdin:
            notifier.stdin.write(json_line(request))
        return notifier


def send_now(home: Home, job: str, notification: PendingNotification) -> None:
    """Send a job's notification from a pod, allocation or machine that is about to go.

    Returns once delivery has been tried, and never raises.
    """
    notifier = _start_notifier(home, job, notification, SHORT_TIME_LIMIT)
    if not notifier:
        return
    try:
        notifier.wait(SHORT_TIME_LIMIT + _OVERTIME)
    except subprocess.TimeoutExpired:
        notifier.kill()
        notifier.wait()


class Outbox:
    """A folder of notifications, by job. The process that deletes one is the one to send it."""

    def __init__(self, home: Home, folder: str) -> None:
        self._home = home
        self._folder = folder
        # The jobs that wait for a notifier, and the notifiers at work, each with its recipients.
        self._due: dict[str, str] = {}
        self._notifiers: dict[subprocess.Popen[bytes], str] = {}

    @classmethod
    def of_agent(cls, home: Home, host: str | None = None) -> Outbox:
        """The outbox of this machine's agent, or of the one whose folder is `host`."""
        return cls(home, f"{host or home.host}/outbox")

    @classmethod
    def of_watcher(cls, home: Home) -> Outbox:
        """The submitter's outbox, for jobs on targets that have no agent."""
        return cls(home, f"{home.path}/outbox")

    def _path(self, job: str) -> str:
        return f"{self._folder}/{job}"

    def put(self, job: str, notification: PendingNotification) -> None:
        self._home.make(self._folder)
        write_json(self._path(job), notification._asdict())

    def jobs(self) -> list[str]:
        """The jobs that have a notification here."""
        names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
        return [name for name in names if not name.startswith(".")]

    def holds(self, job: str) -> bool:
        return os.path.exists(self._path(job))

    def drop(self, job: str) -> None:
        """Delete a job's notification without sending it."""
        discard(self._path(job))

    def clear(self, job: str) -> None:
        """Send any waiting notification of a job that is about to be removed."""
        if notifier := self._take_and_send(job):
            # So that many removals do not start theirs all at once.
            with contextlib.suppress(subprocess.TimeoutExpired):
                notifier.wait(_REMOVAL_WAIT)
        self.drop(job)

    def send_due(self, *jobs: str) -> None:
        """Start the notifiers of these jobs and of earlier ones, a few at a time.

        Call it again while the outbox is `busy`.
        """
        for job in jobs:
            if notification := self._read(job):
                self._due[job] = str(notification.recipients)
        self._notifiers = {
            notifier: recipients
            for notifier, recipients in self._notifiers.items()
            if notifier.poll() is None
        }
        if self._due:
            self._start_due()

    def _start_due(self) -> None:
        at_work = Counter(self._notifiers.values())
        for job, recipients in list(self._due.items()):
            if len(self._notifiers) >= _MOST_NOTIFIERS:
                return
            if at_work[recipients] >= _MOST_FOR_SAME_RECIPIENTS:
                continue
            del self._due[job]
            if notifier := self._take_and_send(job):
                self._notifiers[notifier] = recipients
                at_work[recipients] += 1

    @property
    def busy(self) -> bool:
        """Whether a notifier has yet to be started. One that has been needs nobody."""
        return bool(self._due)

    def send_or_delegate(self, job: str, patience: float) -> None:
        """Send a job's notification from its allocation, unless an agent takes it in time.

        The agent has the first chance, since its machine is better connected.
        """
        from farside.model.backoff import backoff

        for _ in backoff(first=_DELEGATION_PAUSE, longest=_DELEGATION_PAUSE, deadline=patience):
            if job not in self.jobs():
                break
        if notification := self._take(job):
            send_now(self._home, job, notification)

    def _read(self, job: str) -> PendingNotification | None:
        with contextlib.suppress(OSError, ValueError, TypeError):  # Another has taken it.
            return from_fields(PendingNotification, read_json(self._path(job)))
        return None

    def _take(self, job: str) -> PendingNotification | None:
        """Delete a job's notification and return it, if the job has ended or has been removed."""
        notification = self._read(job)
        if not notification:
            return None
        folder = self._home.job(job)
        with contextlib.suppress(Exception):  # Another was first, or the job is damaged.
            if folder.progress().ended or not os.path.exists(folder / RECORD):
                os.unlink(self._path(job))
                return notification
        return None

    def _take_and_send(self, job: str) -> subprocess.Popen[bytes] | None:
        """Take a job's notification, and return the notifier that was started for it, if any."""
        notification = self._take(job)
        if not notification:
            return None
        return _start_notifier(self._home, job, notification, LONG_TIME_LIMIT)
