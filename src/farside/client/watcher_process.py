"""The watcher's process: a client that waits for some jobs, and leaves when they have ended."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from farside.client.watcher import marks_folder, watch_jobs
from farside.node.agent.outbox import Outbox
from farside.state.disk_full import log_exception
from farside.state.files import discard
from farside.state.home import Home
from farside.state.job_folder import FETCHED, RECORD

_HEAD_START = 2.0  # Seconds. A short job is over, and seen to be, before anything is imported.


def _watched(home: Home) -> set[str]:
    """The jobs that are on record and not known to have ended, or whose notification waits."""
    jobs = set(os.listdir(marks_folder(home)) if os.path.isdir(marks_folder(home)) else ())
    for job in list(jobs):
        if os.path.exists(home.job(job) / FETCHED) or not os.path.exists(home.job(job) / RECORD):
            discard(f"{marks_folder(home)}/{job}")
            jobs.remove(job)
    return jobs.union(Outbox.of_watcher(home).jobs())


def _watch(home: Home) -> None:
    from farside.client.handle import Handle
    from farside.client.notifications import follow_up
    from farside.client.waiting import Tracker
    from farside.state.job_index import JobStore

    trackers, known, resting = dict[str, Tracker](), set[str](), dict[str, float]()
    outbox = Outbox.of_watcher(home)
    while jobs := _watched(home):
        for job in jobs - known:
            with contextlib.suppress(Exception):  # It has been removed.
                handle = Handle(home, JobStore(home).record(job))
                trackers.setdefault(handle.record.url, Tracker()).add(handle)
                known.add(job)
        began = time.monotonic()
        for url, tracker in list(trackers.items()):
            try:  # One target's trouble holds up no other.
                if len(tracker) and resting.get(url, 0) < began:
                    for handle, status in tracker.poll(0.2):
                        if status.state.final:
                            discard(f"{marks_folder(home)}/{handle.id}")
            except Exception:
                log_exception()
                tracker.doubt()
                resting[url] = began + 20
        follow_up(home, outbox)
        time.sleep(max(0, began + 0.5 - time.monotonic()))


def main() -> None:
    lock, home = int(sys.argv[1]), Home(sys.argv[2])
    deadline = time.monotonic() + _HEAD_START
    while time.monotonic() < deadline and _watched(home):
        time.sleep(0.25)
    if _watched(home):
        _watch(home)
    os.close(lock)
    if jobs := _watched(home):  # One came as the lock was being given up.
        watch_jobs(home, list(jobs), os.environ)
    os._exit(0)
