"""Takes attempts from a queue in a bucket, and gives them to this machine's own queue."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from farside.backends.api import SetupResources
from farside.backends.cloud.node import metadata
from farside.backends.cloud.node.attempt import AttemptThread
from farside.backends.cloud.node.bucket_queue import BEAT, CLOSING, BucketQueue, Heartbeat, WorkItem
from farside.backends.host.shared_server import ServerBackend
from farside.model.errors import Error
from farside.node.runner.launch import ROOT
from farside.state.bucket import Bucket
from farside.state.home import Home

_LEAST_IDLE = 2.0  # Seconds.
_BETWEEN_TURNS = 30.0  # Seconds to stay after a job whose group is let go a few at a time.
LEAST_BILLED = 60.0
_SECRET_PAUSES = (1, 2, 4, 8, 15)


class Lease(NamedTuple):
    """What a rented machine is told of itself."""

    price: float
    spot: bool
    lifetime: float  # From `born`.
    disk: int
    job: str  # The one that it was rented for.
    attempt: int
    born: float = 0  # By its own clock.

    @property
    def left(self) -> float:
        """The seconds that jobs can still have."""
        return self.born + self.lifetime - CLOSING - time.time()

    def is_for(self, work_item: WorkItem, served: int) -> bool:
        """Whether its deadline was set for this attempt, when it has `served` so many.

        With no `timeout` it was set for the job's whole budget, and so for the retries too.
        """
        retries = 0 if work_item.spec.timeout else work_item.attempt - self.attempt
        return work_item.job == self.job and served <= retries

    def can_see_through(self, work_item: WorkItem) -> bool:
        spec = work_item.spec
        if (self.spot and not spec.spot) or self.price > (spec.max_price or math.inf):
            return False
        in_time = work_item.longest(self.price) + work_item.grace <= self.left
        return in_time and (spec.disk or 0) <= self.disk


class Worker:
    """With no `lease` it is anyone's machine, which costs nothing and has no deadline."""

    def __init__(
        self,
        home: Home,
        queue: BucketQueue,
        name: str,
        setup_resources: SetupResources,
        say: Callable[[str], object],
        *,
        keep_warm: float | None = None,
        lease: Lease | None = None,
        preempted: Callable[[], bool] = bool,
        secret: Callable[[str], str | None] | None = None,
    ) -> None:
        self._home, self._queue, self._name, self._setup_resources = (
            home,
            queue,
            name,
            setup_resources,
        )
        self._say, self._lease, self._preempted, self._secret = say, lease, preempted, secret
        self._keep_warm, self._patience = keep_warm, keep_warm or 0.0
        self._price = lease.price if lease else 0.0
        self._threads: list[AttemptThread] = []
        # By entry. None is one that it passes over.
        self._work_items: dict[str, WorkItem | None] = {}
        self._refused: dict[str, str] = {}
        self._begun: set[str] = set()
        self._beats, self._problem = 0, ""
        self._last_beat = -math.inf
        self._leaving: str | None = None

    def _beat(self, **news: Any) -> None:
        self._beats += 1
        costs = {thread.work_item.job: thread.cost for thread in self._threads}
        heartbeat = Heartbeat(
            self._beats, costs, self._refused, len(self._begun), cost=self._cost(), **news
        )
        self._queue.beat(self._name, heartbeat)
        self._last_beat = time.monotonic()

    def _cost(self) -> float:
        up = max(LEAST_BILLED, time.time() - self._lease.born) if self._lease else 0
        return round(up * self._price / 3600, 6)

    def _has_room(self, work_item: WorkItem) -> bool | None:
        """None if it never will."""
        lease = self._lease
        if lease and not (
            lease.is_for(work_item, len(self._begun)) or lease.can_see_through(work_item)
        ):
            return None
        # On a rented machine `disk` is the size of the whole disk, not of what is free.
        spec = replace(work_item.spec, disk=None) if lease else work_item.spec
        try:
            return ServerBackend(self._home, "worker", {}).offers(spec)[0].waiting < 0
        except Error as refusal:
            self._refused[work_item.name] = str(refusal)
            self._say(f"passing over job {work_item.job}: {refusal}")
            self._beat()
            return None

    def _take_one(self) -> bool:
        """Whether it took one. A job that must wait for room keeps those behind it waiting."""
        entries = self._queue.entries()
        self._work_items = {
            entry: self._work_items[entry] for entry in entries if entry in self._work_items
        }
        for entry in entries:
            if entry not in self._work_items:
                self._work_items[entry] = self._queue.work_item(entry)
            work_item = self._work_items[entry]
            if work_item and work_item.name in self._begun:  # A client had not yet seen our claim.
                self._queue.drop(entry)
                continue
            if not work_item or any(
                thread.work_item.job == work_item.job for thread in self._threads
            ):
                continue
            if (room := self._has_room(work_item)) is None:
                self._work_items[entry] = None
            elif not room:
                return False
            elif self._queue.claim(work_item, self._name):
                self._begin(work_item)
                return True
        return False

    def _begin(self, work_item: WorkItem) -> None:
        lease = self._lease
        # The first job also pays for the machine's start.
        start = (time.time() - lease.born) * self._price / 3600 if lease and not self._begun else 0
        work_item = work_item._replace(spent=work_item.spent + start)
        seconds = (
            min(work_item.affordable(self._price), lease.left if lease else math.inf)
            - work_item.grace
        )
        thread = AttemptThread(
            self._home, self._queue, work_item, seconds, self._setup_resources, self._secret
        )
        self._threads.append(thread)
        self._begun.add(work_item.name)
        if self._keep_warm is None:
            turns = _BETWEEN_TURNS * bool(work_item.record["parallel"])
            self._patience = max(work_item.spec.keep_warm or 0, turns)
        self._say(f"running job {work_item.job}")
        thread.start()
        self._last_beat = -math.inf  # So that it is tried again if it fails.
        self._beat()

    def leave(self, why: str) -> None:
        """Its jobs are told to stop, and it goes once they have."""
        self._leaving = self._leaving or why

    def _look_around(self) -> bool:
        """Whether it has just taken a job."""
        if self._lease and self._lease.spot and self._preempted():
            self.leave("preempted")
        if time.monotonic() > self._last_beat + BEAT:
            self._beat()
        ready = not self._leaving and all(thread.entered.is_set() for thread in self._threads)
        return ready and self._take_one()

    @contextlib.contextmanager
    def _bearing(self) -> Iterator[None]:
        """A bucket's trouble may pass. The last is kept, since it may be why we took no job."""
        try:
            yield
        except (Error, OSError) as problem:
            self._problem = str(problem)
            self._say(self._problem)

    def _may_go(self) -> bool:
        """A submitter adds its job and then reads our word, so one of us sees the other."""
        with self._bearing():
            self._beat(leaving=True)
            self._take_one()
        return not self._threads

    def _work(self) -> str:
        """Returns why it is leaving."""
        idle_since = changed = last = time.monotonic()
        look_at = 0.0
        while True:
            now, took = time.monotonic(), False
            for thread in self._threads:
                thread.cost += (now - last) * self._price / 3600 / len(self._threads)
                thread.stopping = bool(self._leaving)
            last, working = now, [thread for thread in self._threads if thread.is_alive()]
            if len(working) < len(self._threads):
                self._threads, changed, look_at, self._last_beat = working, now, 0, -math.inf
            if self._leaving and not working:
                return self._leaving
            idle_since = now if working else idle_since
            if now >= look_at:
                with self._bearing():
                    took = self._look_around()
                changed = now if took else changed
                look_at = now + min(5, 0.2 + (now - changed) / 20)
                bored = now > idle_since + max(_LEAST_IDLE, self._patience)
                if not self._threads and bored and self._may_go():
                    return "idle"
                if not self._threads and self._lease and self._lease.left < 0:
                    return "deadline"
            time.sleep(0.05)

    def serve(self) -> None:
        """Returns once it has said in the bucket why it has gone."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.leave("stopped"))
        why, detail = "failed", ""
        try:
            self._beat()
            why = self._work()
            detail = "" if self._begun else self._problem
        except Exception:
            detail = traceback.format_exc()
            raise
        finally:
            with contextlib.suppress(Error):
                self._beat(ended=why, detail=detail)


def patiently(read: Callable[[], str | None]) -> str | None:
    """A secret that was stored a moment ago may not be found yet, or its store may be busy."""
    for pause in _SECRET_PAUSES:
        with contextlib.suppress(OSError):
            if (found := read()) is not None:
                return found
        time.sleep(pause)
    return read()


def serve_rented(facts: Mapping[str, Any], uv: str) -> None:
    """Called by the boot script, which ends the machine however this returns."""
    from farside.model.progress import Reporter
    from farside.node.staging.venv import provide

    home, machine = Home(os.path.abspath("home")), metadata.KINDS[facts["cloud"]](facts["machine"])

    def secret(name: str) -> str | None:
        provide(home, machine.LIBRARY, lambda: uv, facts["indexes"], Reporter(print, str))
        return patiently(lambda: machine.secret(name))

    queue = BucketQueue(Bucket(facts["store"], facts["login"]), facts["queue"])
    lease = Lease(*facts["rental"])._replace(born=float(os.environ.pop("FARSIDE_BORN")))
    Worker(
        home,
        queue,
        facts["name"],
        SetupResources(ROOT, uv=uv),
        print,
        lease=lease,
        preempted=machine.preempted,
        secret=secret,
    ).serve()
