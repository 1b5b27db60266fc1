"""The helper process that delivers one job's notification. See `node/agent/outbox.py`."""

from __future__ import annotations

import json
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from farside.model.errors import Error
from farside.model.notification import Delivery, compose
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.status import State, Status
from farside.node.agent.outbox import PendingNotification, given_up, record_deliveries
from farside.node.staging.main import Stager
from farside.state.home import Home
from farside.state.job_folder import Progress
from farside.state.log_frames import NOTES, FrameReader
from farside.state.staging_spec import Staging

_PAUSES = (0, 1, 4, 15, 60, 240)  # Seconds before each try, for as long as there is time.
_APPRISE_TYPES = {State.SUCCEEDED: "success", State.FAILED: "failure", State.CANCELLED: "warning"}
_READ_SIZE = 2**20
_OUTPUT_KEPT = 2**16  # Bytes.
_LONGEST_PROBLEM = 300  # Characters.


def _ignore(line: str) -> None:
    """Drop a line of set-up's progress, which nobody is there to read."""


def _end_of_output(log: int) -> bytes:
    """The end of what a job printed, without farside's own notes. `log` is a descriptor."""
    frames = FrameReader()
    end = b""
    while data := os.read(log, _READ_SIZE):
        pieces = (piece for stream, piece in frames.feed(data) if stream not in NOTES)
        end = b"".join([end, *pieces])[-_OUTPUT_KEPT:]
    return end


class _ProblemRecorder(logging.Handler):
    """Keeps the kind of trouble that Apprise logs. Apprise's own words may hold part of a URL."""

    problem = "the service could not be reached, or refused it"

    def emit(self, entry: logging.LogRecord) -> None:
        if found := re.search(r"\berror[=:] ?([45]\d\d)\b", entry.getMessage()):
            self.problem = f"the service answered {found[1]}"


def _send(url: str, title: str, body: str, notify_type: str) -> str | None:
    """Send one message. Returns what went wrong, if anything."""
    import apprise

    sender = apprise.Apprise()
    recorder = _ProblemRecorder(logging.WARNING)
    logger = logging.getLogger("apprise")
    logger.addHandler(recorder)
    try:
        if not sender.add([url]):
            return "Apprise on the job's machine cannot use this kind of URL"
        is_sent = sender.notify(body, title, notify_type=notify_type, body_format="text")
        return None if is_sent else recorder.problem
    finally:
        logger.removeHandler(recorder)


def _after_try(delivery: Delivery, problem: str | None, *, is_last: bool) -> Delivery:
    """How a delivery stands after one more try."""
    if not problem:
        state = "delivered"
    elif is_last:
        state = "failed"
    else:
        state = "pending"
    return Delivery(to=delivery.to, state=state, tries=delivery.tries + 1, problem=problem)


def deliver(
    deliveries: list[Delivery],
    send: Callable[[int], str | None],
    pauses: Sequence[float],
    on_change: Callable[[], object],
) -> None:
    """Try each pending delivery after each pause, until it goes through, and update the list.

    `send` is given a delivery's index, and returns what went wrong, if anything.
    """
    for tries, pause in enumerate(pauses, start=1):
        pending = [index for index, each in enumerate(deliveries) if each.state == "pending"]
        if not pending:
            return
        time.sleep(pause)
        for index in pending:
            problem = send(index)
            deliveries[index] = _after_try(deliveries[index], problem, is_last=tries == len(pauses))
            on_change()


class _Notifier:
    """One job's deliveries, as the request that `outbox.py` sent describes them."""

    def __init__(self, home: Home, request: dict[str, Any]) -> None:
        self._home = home
        self._notification = PendingNotification(*request["notification"])
        self._job = Record.from_json(request["record"])
        self._ended = Status.from_json(request["ended"])
        self._deliveries = [Delivery(*each) for each in request["deliveries"]]
        self._overrides = request["overrides"]
        self._log = request["log"]
        self.time_limit: int = request["seconds"]

    def deliver_all(self) -> None:
        recipients = self._notification.recipients
        resources = Progress(overrides=self._overrides).resources(self._job.spec)
        output = _end_of_output(self._log)
        title, body = compose(self._job, recipients["owner"], self._ended, resources, output)
        self._provide_apprise()
        notify_type = _APPRISE_TYPES[self._ended.state]

        def send(index: int) -> str | None:
            _, url = recipients["urls"][index]
            return _send(url, title, body, notify_type)

        pauses = [pause for pause in _PAUSES if pause < self.time_limit / 2]
        deliver(self._deliveries, send, pauses, on_change=self._record)

    def give_up(self, problem: str) -> None:
        """Record the pending deliveries as failed, and end this process."""
        self._deliveries = given_up(self._deliveries, problem)
        self._record()
        os.killpg(0, signal.SIGKILL)  # Its own session, in which uv may be at work.

    def _provide_apprise(self) -> None:
        """Make Apprise importable, from an environment of its own if this Python lacks it."""
        staging = Staging(
            key="",
            helper=self._notification.python,
            indexes=self._notification.indexes,
            uv=self._notification.uv,
        )
        Stager(self._home, self._job, staging, Reporter(_ignore, _ignore)).provide("apprise")

    def _record(self) -> None:
        record_deliveries(self._home.job(self._job.id), self._ended.attempt, self._deliveries)


def main() -> None:
    """Carry out the request on stdin within its time limit. The argument is the home."""
    notifier = _Notifier(Home(sys.argv[1]), json.load(sys.stdin))
    signal.signal(signal.SIGALRM, lambda *_: notifier.give_up("it took too long"))
    signal.alarm(notifier.time_limit)
    try:
        notifier.deliver_all()
    except Error as problem:
        cause = str(problem)[:_LONGEST_PROBLEM].rstrip(".")
        notifier.give_up(f"Apprise is missing on the job's machine. {cause}")
    except Exception as problem:
        notifier.give_up(f"its sender failed with {type(problem).__name__}")
