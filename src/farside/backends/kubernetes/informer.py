"""What is known of farside's pods in a namespace: from one watch, or else by asking."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Collection, Iterable
from functools import cache

from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.manifest import JOB, OURS
from farside.model.errors import Error, Unreachable

SELECTOR = ",".join(f"{key}={value}" for key, value in OURS.items())
_LINGER = 30.0  # Seconds for which the watch outlasts its last listener, for the next job's sake.
_REMEMBERED = 300.0  # Seconds for which a deleted pod's last state is kept.


def select(api: Api, kind: str, label: str, values: Collection[str]) -> list[Json]:
    ordered = sorted(values)
    batches = (",".join(ordered[at : at + 200]) for at in range(0, len(ordered), 200))
    return [
        found
        for each in batches
        for found in api.list(kind, labelSelector=f"{label} in ({each})")[0]
    ]


class Listener:
    """The seam's `Watch`."""

    def __init__(self, pods: Pods) -> None:
        self._pods = pods
        self.changed: set[str] | None = None

    def changes(self, timeout: float) -> Collection[str] | None:
        with self._pods.news:
            self._pods.listen(self)
            self._pods.news.wait_for(lambda: self.changed != set(), timeout)
            changed, self.changed = self.changed, set()
        return changed

    def close(self) -> None:
        self._pods.leave(self)


class Pods:
    """A pod is filed under the job that it was made for. A deleted one is marked `gone`."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self.news = threading.Condition()
        self._listeners: set[Listener] = set()
        self._known: dict[str, dict[str, Json]] = {}
        self._current = False
        self._watching = False
        self._wanted_until = 0.0
        self._problem: Error | None = None
        self.guests: dict[str, set[str]] = {}  # The jobs that run in another's warm pod.

    def of(self, jobs: Collection[str]) -> dict[str, list[Json]]:
        with self.news:
            if self._current:
                return {job: list(self._known.get(job, {}).values()) for job in jobs}
        found: dict[str, list[Json]] = {job: [] for job in jobs}
        for pod in select(self._api, "pods", JOB, jobs):
            found[pod["metadata"]["labels"][JOB]].append(pod)
        return found

    def listen(self, listener: Listener) -> None:
        self._listeners.add(listener)
        if problem := self._problem:
            self._problem = None
            raise problem
        if not self._watching:
            self._watching = True
            threading.Thread(target=self._watch, name="farside-pods", daemon=True).start()

    def leave(self, listener: Listener) -> None:
        with self.news:
            self._listeners.discard(listener)
            self._wanted_until = time.monotonic() + _LINGER

    def announce(self, jobs: Iterable[str] | None) -> None:
        with self.news:
            for listener in self._listeners:
                both = jobs is not None and listener.changed is not None
                listener.changed = {*(listener.changed or ()), *(jobs or ())} if both else None
            self.news.notify_all()

    def _wanted(self) -> bool:
        with self.news:
            if not self._listeners and time.monotonic() > self._wanted_until:
                self._watching = self._current = False
                self._known = {}
            return self._watching

    def _watch(self) -> None:
        version = None
        while self._wanted():
            try:
                version = self._follow(version or self._relist())
            except Error as problem:
                with self.news:
                    version, self._current = None, False
                    if isinstance(problem, Refused) and problem.status != 410:
                        self._problem, self._watching = problem, False
                        return
                time.sleep(isinstance(problem, Unreachable))

    def _relist(self) -> str:
        pods, version = self._api.list("pods", labelSelector=SELECTOR)
        with self.news:
            self._known, self._current = {}, True
            for pod in pods:
                self._file(pod)
            self.announce(None)
        return version

    def _file(self, pod: Json) -> str:
        job = str(pod["metadata"]["labels"].get(JOB))
        pod["metadata"].pop("managedFields", None)
        self._known.setdefault(job, {})[pod["metadata"]["name"]] = pod
        return job

    def _follow(self, version: str) -> str | None:
        """Returns the version from which to go on, or None if it is too old."""
        way: Json = {"watch": True, "allowWatchBookmarks": True, "timeoutSeconds": 600}
        began = time.monotonic()
        try:
            for line in self._api.lines(
                "pods", labelSelector=SELECTOR, resourceVersion=version, **way
            ):
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return None
                version = (pod := event["object"])["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    with self.news:
                        job = self._file(
                            {**pod, "gone": event["type"] == "DELETED" and time.monotonic()}
                        )
                        self.announce([job, *self.guests.get(job, ())])
        except (Unreachable, ValueError):  # After a silence, it goes on from where it was.
            if time.monotonic() < began + 10:
                raise Unreachable("The watch broke off.") from None
        self._forget_the_gone()
        return version

    def _forget_the_gone(self) -> None:
        with self.news:
            old = time.monotonic() - _REMEMBERED
            for job, pods in list(self._known.items()):
                if all(0 < pod.get("gone", 0) < old for pod in pods.values()):
                    del self._known[job]


@cache
def _pods(api: Api, pid: int) -> Pods:
    return Pods(api)


def pods_at(api: Api) -> Pods:
    return _pods(api, os.getpid())
