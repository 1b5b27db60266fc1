"""Reads what `logbook.py` wrote in a pod's log, into the replicas of the pod's jobs.

A line is safe to take twice, and says where it belongs. What rotation has taken is fetched from
the pod while that runs, or else from the store.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import json
import os
import re
import threading
import time
from collections.abc import Callable
from functools import partial

from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.diagnosis import age_of, is_cut_off, is_over, state_of
from farside.backends.kubernetes.exec_channel import ExecTransport
from farside.backends.kubernetes.informer import pods_at
from farside.backends.kubernetes.manifest import main_container
from farside.backends.kubernetes.node.contract import HOME, OFFER
from farside.backends.kubernetes.node.rpc_handler import PodRpcHandler
from farside.backends.rpc.client import RpcClient, rpc_client_at
from farside.backends.sync.node.summary import Summary
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import RpcSource
from farside.model.errors import Error, TargetError
from farside.node.workdir.archive import Archive
from farside.state.files import Damaged, discard, json_lines, read_bytes, write_json
from farside.state.home import Home, runtime_folder
from farside.state.job_folder import METRICS, OUTPUT, RECORD, SUMMARY, in_attempt
from farside.state.job_index import is_id
from farside.state.log_frames import frame

_MOST_FOLLOWED = 32
_PATIENCE = 120.0  # Seconds after a pod's end, for a node that does not give its log.


def rpc_in(api: Api, pod: Json) -> RpcClient:
    way = pod["metadata"]["name"], main_container(pod)["command"][0]
    return rpc_client_at(ExecTransport(f"the pod {way[0]}", api, lambda: way), HOME)


def source_in(api: Api, pod: Json, job: str) -> RpcSource:
    """A job's own folder, in a pod that is running."""
    return RpcSource(partial(rpc_in, api, pod), PodRpcHandler, job, patient=False)


def whole_second(stamp: bytes) -> str:
    """A line's time is in its node's zone, which need not be UTC."""
    return re.sub(r"\.\d+", "", stamp.decode())


class LogReader:
    """Of one pod. Its place in the log is remembered on this host, to spare the next process."""

    _all: dict[tuple[int, str, str], LogReader] = {}

    def __init__(self, home: Home, api: Api, pod: Json, replica: Callable[[str], Replica]) -> None:
        self._home, self._api, self._pod, self._replica = home, api, pod, replica
        self._memory = f"{runtime_folder()}/{home.name}.{pod['metadata']['uid']}"
        self._number, self._since = json.loads(read_bytes(self._memory) or "[0, null]")
        self._lock = threading.Lock()
        self._following: threading.Thread | None = None
        self._wanted_until = self._due = 0.0
        self._misses, self._caught_up = 0, dict[str, int]()
        self._drained = False
        self._refusal: TargetError | None = None

    @classmethod
    def of(cls, home: Home, api: Api, pod: Json, replica: Callable[[str], Replica]) -> LogReader:
        key = os.getpid(), home.path, pod["metadata"]["uid"]
        reader = cls._all.get(key) or cls._all.setdefault(key, cls(home, api, pod, replica))
        reader._pod = pod
        return reader

    def forget(self) -> None:
        self._drained, self._wanted_until = True, 0
        discard(self._memory)
        self._all.pop((os.getpid(), self._home.path, self._pod["metadata"]["uid"]), None)

    @property
    def _followed(self) -> bool:
        return self._following is not None and self._following.is_alive()

    def catch_up(self, job: str, *, follow: bool) -> bool:
        """With `follow` it keeps up, and no longer waits. Beyond so many pods, they take turns.

        False if the log of a pod that has ended cannot be read yet.
        """
        now, refusal, self._refusal = time.monotonic(), self._refusal, None
        if refusal:
            raise refusal
        age = age_of(self._pod, self._api.now())
        if is_over(self._pod) or self._pod.get("gone"):
            if not self._drained:
                if not self._read() and age < _PATIENCE and not self._pod.get("gone"):
                    return False
                self._take_last_words()
                self._drained = True
            return True
        if is_cut_off(self._pod):
            return True
        self._wanted_until = now + 60 if follow else self._wanted_until
        if not self._followed:
            others = [
                each
                for each in self._all.values()
                if each._wanted_until > now and not each._drained
            ]
            if follow and sum(each._followed for each in others) < _MOST_FOLLOWED:
                self._following = threading.Thread(target=self._follow, daemon=True)
                self._following.start()
            elif not follow or now > self._due:
                self._due = now + len(others) / 20
                self._read()
        if not self._number and age > 5:  # Its log has just been rotated.
            self._misses = 1
        if self._caught_up.get(job, 0) < (misses := self._misses):
            with contextlib.suppress(TargetError, FileNotFoundError):
                for told in json_lines(source_in(self._api, self._pod, job).read(SUMMARY)):
                    self._take({**told, "job": job})
            self._caught_up[job] = misses
        return True

    def _follow(self) -> None:
        """A stream also ends when it is idle, or rotated. The next look starts another."""
        try:
            self._read(follow=True)
        except Refused as refusal:
            self._refusal = refusal
        except (Error, OSError):
            pass

    def _read(self, *, follow: bool | None = None) -> bool:
        """False if the pod's node does not answer."""
        path, saved = f"pods/{self._pod['metadata']['name']}/log", time.monotonic()
        way: Json = {
            "container": "job",
            "timestamps": True,
            "follow": follow,
            "sinceTime": self._since,
        }
        try:
            for line in self._api.lines(path, **way):
                stamp, _, text = line.partition(b" ")
                with self._lock:
                    for said in json_lines(text):
                        if isinstance(number := said.get("n"), int) and number > self._number:
                            self._take(said)
                            self._misses += number > self._number + 1
                            self._number, self._since = number, whole_second(stamp)
                if time.monotonic() > saved + 2:
                    saved = self._save()
                    if follow and saved > self._wanted_until:
                        break
        except Refused as refusal:
            if refusal.status not in (400, 404, 500):  # It has not started, or has gone.
                raise
            return refusal.status != 500
        finally:
            self._save()
        return True

    def _save(self) -> float:
        if self._number and not (self._drained or is_over(self._pod)):
            write_json(self._memory, [self._number, self._since])
        return time.monotonic()

    def _take_last_words(self) -> None:
        said = (state_of(self._pod, "job", "terminated") or {}).get("message", "")
        for told in json_lines(said.encode()):
            if "n" not in told and "events" in told:
                self._take(told)

    def _take(self, said: Json) -> None:
        job, attempt = said["job"], int(said["attempt"])
        if not is_id(job) or not os.path.exists(self._home.job(job) / RECORD):
            return
        try:
            replica = self._replica(job)
        except Damaged:  # The pod's other jobs can still be followed.
            return
        if replica.is_fetched:
            return
        live = None if is_over(self._pod) else source_in(self._api, self._pod, job)
        if "stream" in said:
            data = frame(said["stream"], _bytes(said["text"]))
            replica.add(attempt, OUTPUT, said["at"], data, live)
        elif "metrics" in said:
            replica.add(attempt, METRICS, said["at"], _bytes(said["metrics"]), live)
        elif "file" in said:
            replica.keep(said["file"], base64.b64decode(said["data"]))
        else:
            summary = Summary.from_json(said)
            if live and summary.offer:
                self._take_offer(job, summary, live)
            replica.apply_summary(summary, live)
            pods_at(self._api).announce([job])

    def _take_offer(self, job: str, summary: Summary, live: RpcSource) -> None:
        """After any failure, the pod offers it again."""
        try:
            self._replica(job).take_offer(summary, _offered(live, summary.attempt), live)
            rpc_in(self._api, self._pod).handler(PodRpcHandler).confirm_transfer(job, {})
        except TargetError:
            pass
        except OSError as problem:
            if problem.errno in (errno.ENOSPC, errno.EDQUOT):
                self._refusal = TargetError(
                    f"{self._home.path} has no room for the files of job {job}, which wait in its "
                    f"pod. Make room, then run `farside wait {job}`."
                )


def _offered(live: RpcSource, attempt: int) -> Archive:
    try:
        return Archive.from_json("", json.loads(live.read(in_attempt(attempt, OFFER))))
    except FileNotFoundError:  # A pod of format 1 offers all that it has.
        return Archive("", live.manifest(attempt), "/")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
