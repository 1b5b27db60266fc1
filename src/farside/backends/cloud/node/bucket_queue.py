"""A queue of attempts in a bucket, as submitters and workers both use it. See docs/storage.md."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from farside.backends.sync.node.artifacts import StoredArtifact
from farside.model.environment import IndexOptions
from farside.model.record import FORMAT, check_format
from farside.model.spec import JobSpec, Options, spec_of
from farside.model.stored import from_fields, to_fields
from farside.state.bucket import Bucket
from farside.state.files import json_line, read_json
from farside.state.job_folder import in_attempt

BEAT = 15.0  # Seconds between renewals of a worker's lease.
LEASE = 600.0  # Seconds without one, after which the worker is given up.
CLOSING = 120.0  # Seconds before a machine's deadline that are kept for storing and leaving.
MOST_MEMORY = 2**45  # For a retry, which may have another machine.
WITHDRAWN = ""  # In place of a worker's name: the submitter claimed the attempt, to cancel it.


class WorkItem(NamedTuple):
    """One attempt that waits for a worker. It holds no secret."""

    record: dict[str, Any]
    stored_artifacts: Sequence[StoredArtifact]
    sent: Mapping[str, str]
    indexes: IndexOptions
    secret: str | None  # The name of its entry in the cloud's secret store.
    umask: int
    terminals: Mapping[str, Sequence[int]]
    grace: float
    attempt: int = 1
    overrides: Options = {}
    spent: float = 0  # USD, by the attempts before.

    @property
    def job(self) -> str:
        return str(self.record["id"])

    @property
    def name(self) -> str:
        return f"{self.job}-{self.attempt}"

    @property
    def batch(self) -> str:
        return str(self.record["group"] or self.job)

    @property
    def spec(self) -> JobSpec:
        return spec_of({**self.record["options"], **self.overrides})

    @property
    def entry(self) -> str:
        """Entries sort in the order in which they are to be taken."""
        return f"{10**9 - self.spec.priority:010}-{self.record['submitted']:017.6f}-{self.name}"

    def affordable(self, price: float) -> float:
        """For how many seconds its budget would pay."""
        budget = self.spec.budget
        return max(0, budget - self.spent) / price * 3600 if budget and price else float("inf")

    def longest(self, price: float) -> float:
        """The most that it may run for, on a machine of this price."""
        return min(self.spec.timeout or float("inf"), self.affordable(price) - self.grace)

    def to_bytes(self) -> bytes:
        return json_line({"format": FORMAT, **to_fields(self)})

    @classmethod
    def from_bytes(cls, data: bytes) -> WorkItem:
        return from_fields(cls, check_format(json.loads(data), "A job in the queue"))

    @classmethod
    def read(cls, path: str) -> WorkItem:
        return from_fields(cls, check_format(read_json(path), "A job for the queue"))


class Heartbeat(NamedTuple):
    """A worker's word on itself. Writing it renews the lease on all its jobs."""

    beat: int = 0
    costs: Mapping[str, float] = {}  # Of each job that it has, over all the job's attempts.
    refused: Mapping[str, str] = {}  # The attempts that it can never run, and why.
    served: int = 0
    ended: str | None = None  # Why it has gone: idle, deadline, preempted, stopped or failed.
    detail: str = ""
    cost: float = 0  # Of the machine itself.
    leaving: bool = False  # It looks at the queue once more, and no new job should count on it.


class BucketQueue:
    def __init__(self, store: Bucket, name: str) -> None:
        self.store, self.name = store, name

    def entries(self) -> list[str]:
        return sorted(self.store.sizes(f"queues/{self.name}"))

    def add(self, work_item: WorkItem) -> None:
        self.store.put(f"queues/{self.name}/{work_item.entry}", work_item.to_bytes())

    def work_item(self, entry: str) -> WorkItem | None:
        data = self.store.read(f"queues/{self.name}/{entry}")
        return WorkItem.from_bytes(data) if data else None

    def drop(self, entry: str) -> None:
        self.store.delete(f"queues/{self.name}/{entry}")

    def claim(self, work_item: WorkItem, worker: str) -> bool:
        """The entry goes only after the claim is there, so an attempt always has one of the two."""
        name = f"jobs/{work_item.job}/{in_attempt(work_item.attempt, 'claim')}"
        made = self.store.create(name, json_line(worker))
        # It is still ours if the request was repeated. S3 may also refuse it with no winner yet.
        winner = worker if made else self.claimant(work_item.job, work_item.attempt)
        if winner is not None:
            self.drop(work_item.entry)
        return winner == worker

    def claimant(self, job: str, attempt: int) -> str | None:
        data = self.store.read(f"jobs/{job}/{in_attempt(attempt, 'claim')}")
        return str(json.loads(data)) if data else None

    def cancel(self, job: str, attempt: int) -> None:
        """Each look repeats it, and Google takes one write of an object a second."""
        self.store.create(f"jobs/{job}/{in_attempt(attempt, 'cancel')}", b"\n")

    def cancelled(self, job: str, attempt: int) -> bool:
        return self.store.read(f"jobs/{job}/{in_attempt(attempt, 'cancel')}") is not None

    def beat(self, worker: str, heartbeat: Heartbeat) -> None:
        self.store.put(f"machines/{worker}.json", json_line(heartbeat._asdict()))

    def heartbeat(self, worker: str) -> Heartbeat | None:
        data = json.loads(self.store.read(f"machines/{worker}.json") or "null")
        return data and from_fields(Heartbeat, data)
