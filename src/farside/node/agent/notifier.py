"""The helper process that delivers the word of one job's ending. See `node/agent/outbox.py`."""

from __future__ import annotations

import json
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence

from farside.model.errors import Error
from farside.model.notification import Delivery, compose
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.status import State, Status
from farside.node.agent.outbox import PendingNotification, given_up, record
from farside.node.staging.main import Stager
from farside.state.home import Home
from farside.state.job_folder import Progress
from farside.state.log_frames import NOTE, FrameReader
from farside.state.staging_spec import Staging

_PAUSES = (0, 1, 4, 15, 60, 240)  # Seconds before each try, for as long as there is time.
_KINDS = {State.SUCCEEDED: "success", State.FAILED: "failure", State.CANCELLED: "warning"}


def _end_of(log: int) -> bytes:
    frames, end = FrameReader(), b""
    while data := os.read(log, 2**20):
        pieces = (piece for stream, piece in frames.feed(data) if stream != NOTE)
        end = b"".join([end, *pieces])[-(2**16) :]
    return end


class _Complaints(logging.Handler):
    """Apprise's own words may hold part of a URL, so only the kind of trouble is kept."""

    problem = "the service could not be reached, or refused it"

    def emit(self, entry: logging.LogRecord) -> None:
        if found := re.search(r"\berror[=:] ?([45]\d\d)\b", entry.getMessage()):
            self.problem = f"the service answered {found[1]}"


def _send(url: str, title: str, body: str, kind: str) -> str | None:
    """What went wrong, if anything."""
    import apprise

    sender, log = apprise.Apprise(), logging.getLogger("apprise")
    log.addHandler(complaints := _Complaints(logging.WARNING))
    try:
        if not sender.add([url]):
            return "Apprise on the job's machine cannot use this kind of URL"
        sent = sender.notify(body, title, notify_type=kind, body_format="text")
        return None if sent else complaints.problem
    finally:
        log.removeHandler(complaints)


def deliver(
    now: list[Delivery],
    send: Callable[[int], str | None],
    pauses: Sequence[float],
    changed: Callable[[], object],
) -> None:
    """Try each pending one until it goes through, and keep `now` up to date."""
    for left, pause in zip(range(len(pauses), 0, -1), pauses):
        pending = [number for number, each in enumerate(now) if each.state == "pending"]
        time.sleep(pause * bool(pending))
        for number in pending:
            problem = send(number)
            state = "delivered" if not problem else "pending" if left > 1 else "failed"
            now[number] = Delivery(now[number].to, state, now[number].tries + 1, problem)
            changed()


def main() -> None:
    home, order = Home(sys.argv[1]), json.load(sys.stdin)
    notification, job = PendingNotification(*order["letter"]), Record.from_json(order["record"])
    ended, now = Status.from_json(order["ended"]), [Delivery(*each) for each in order["deliveries"]]

    def note() -> None:
        record(home.job(job.id), ended.attempt, now)

    def give_up(problem: str) -> None:
        now[:] = given_up(now, problem)
        note()
        os.killpg(0, signal.SIGKILL)  # Its own session, in which uv may be at work.

    signal.signal(signal.SIGALRM, lambda *_: give_up("it took too long"))
    signal.alarm(order["seconds"])
    try:
        asked = Progress(overrides=order["overrides"]).resources(job.spec)
        words = compose(job, notification.recipients["owner"], ended, asked, _end_of(order["log"]))
        staging = Staging("", notification.python, indexes=notification.indexes, uv=notification.uv)
        Stager(home, job, staging, Reporter(str, str)).provide("apprise")
        urls, kind = notification.recipients["urls"], _KINDS[ended.state]
        pauses = [pause for pause in _PAUSES if 2 * pause < order["seconds"]]
        deliver(now, lambda number: _send(urls[number][1], *words, kind), pauses, note)
    except Error as problem:
        give_up(f"Apprise is missing on the job's machine. {str(problem)[:300].rstrip('.')}")
    except Exception as problem:
        give_up(f"its sender failed with {type(problem).__name__}")
