"""A queue of attempts in a bucket, as submitters and workers both use it.

See docs/internals/storage.md.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from farside.backends.sync.node.artifacts import NEEDS, StoredArtifact
from farside.model.environment import IndexOptions
from farside.model.notification import Recipients
from farside.model.policy import queue_timeout
from farside.model.record import FORMAT, check_format
from farside.model.spec import JobSpec, Options, spec_of
from farside.model.status import Status
from farside.model.stored import from_fields, from_values, to_fields
from farside.state.bucket import Bucket
from farside.state.files import json_line, read_json
from farside.state.job_folder import in_attempt

HEARTBEAT_INTERVAL = 15.0  # Seconds.
HEARTBEAT_TIMEOUT = 600.0  # Seconds without one, after which the worker is given up.
MOST_MEMORY = 2**45  # For a retry, which may have another machine.
WITHDRAWN = ""  # In place of a worker's name: the submitter claimed the attempt, to cancel it.

_HIGHEST_PRIORITY = 10**9


class WorkItem(NamedTuple):
    """One attempt that waits for a worker. It holds no secret."""

    record: dict[str, Any]  # The job's `Record`, as JSON.
    stored_artifacts: Sequence[StoredArtifact]
    sent: Mapping[str, str]  # As in `SetupResources`.
    indexes: IndexOptions  # Those that need no login.
    secret: str | None  # The name of its `JobSecrets` in the cloud's secret store.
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
        """The job's group, or else the job."""
        return str(self.record["group"] or self.job)

    @property
    def spec(self) -> JobSpec:
        return spec_of({**self.record["options"], **self.overrides})

    @property
    def entry(self) -> str:
        """Its name in the queue. Entries sort in the order in which they are to be taken."""
        rank = _HIGHEST_PRIORITY - self.spec.priority
        return f"{rank:010}-{self.record['submitted']:017.6f}-{self.name}"

    def next(self, overrides: Options, *, spent: float) -> WorkItem:
        """The attempt after this one."""
        return self._replace(attempt=self.attempt + 1, overrides=overrides, spent=spent)

    def start_by(self) -> float | None:
        """When its `queue_timeout` runs out, in seconds since the epoch. None if it has none."""
        limit = queue_timeout(self.spec, self.attempt)
        return self.record["submitted"] + limit if limit else None

    @property
    def is_overdue(self) -> bool:
        """Whether it is too late to start it."""
        return time.time() > (self.start_by() or math.inf)

    def affordable_seconds(self, price: float) -> float:
        """For how long the rest of its budget would pay, at this price an hour."""
        budget = self.spec.budget
        if not (budget and price):
            return math.inf
        return max(0, budget - self.spent) / price * 3600

    def longest_run(self, price: float) -> float:
        """The most seconds that it may run for, on a machine of this price."""
        return min(self.spec.timeout or math.inf, self.affordable_seconds(price) - self.grace)

    def to_bytes(self) -> bytes:
        return json_line({"format": FORMAT, **to_fields(self)})

    @classmethod
    def from_bytes(cls, data: bytes) -> WorkItem:
        return from_fields(cls, check_format(json.loads(data), "A job in the queue"))

    @classmethod
    def read(cls, path: str) -> WorkItem:
        return from_fields(cls, check_format(read_json(path), "A job for the queue"))


class JobSecrets(NamedTuple):
    """What a job needs and a bucket must not hold. The cloud's secret store has it, as a list."""

    variables: Mapping[str, str]
    indexes: IndexOptions  # All of the submitter's, with their logins.
    recipients: Recipients | None = None  # Of `notify`.

    def to_text(self) -> str:
        values: list[object] = [self.variables, self.indexes]
        if self.recipients:
            values.append(self.recipients)
        return json.dumps(values)

    @classmethod
    def from_text(cls, text: str) -> JobSecrets:
        return from_values(cls, json.loads(text))


class Heartbeat(NamedTuple):
    """A worker's report on itself. Writing it shows that all its jobs are still looked after."""

    beat: int = 0  # Counts its heartbeats.
    costs: Mapping[str, float] = {}  # Of each job that it has, over all the job's attempts.
    refused: Mapping[str, str] = {}  # The attempts that it can never run, and why.
    served: int = 0  # How many attempts it has taken.
    ended: str | None = None  # Why it has gone: idle, deadline, preempted, stopped or failed.
    detail: str = ""  # Its last error, if it failed or took no job.
    cost: float = 0  # Of the machine itself.
    leaving: bool = False  # It looks at the queue once more, and no new job should count on it.
    # The next three are a group's, whose machines carry on each other's `beat` and `served`.
    boots: int = 0  # How many of its machines have become its worker.
    booted: float = 0  # When the last of those booted, by its own clock.
    awaits_machine: bool = False  # That one was preempted, and has left the work to the next.
    written: float = 0  # When this was, by its own clock.


class Ruling(NamedTuple):
    """The ending that a client or a group gives an attempt for which no worker stored one."""

    ending: Status
    was_placed: bool
    cost: float


def _key_in_attempt(job: str, attempt: int, name: str) -> str:
    return f"jobs/{job}/{in_attempt(attempt, name)}"


class BucketQueue:
    """A queue's entries, and the bucket's claims, requests to cancel and heartbeats."""

    def __init__(self, store: Bucket, name: str) -> None:
        self.store = store
        self.name = name
        self._folder = f"queues/{name}"

    def entries(self) -> list[str]:
        return sorted(self.store.sizes(self._folder))

    def add(self, work_item: WorkItem) -> None:
        self.store.put(f"{self._folder}/{work_item.entry}", work_item.to_bytes())

    def work_item(self, entry: str) -> WorkItem | None:
        data = self.store.read(f"{self._folder}/{entry}")
        return WorkItem.from_bytes(data) if data else None

    def drop(self, entry: str) -> None:
        self.store.delete(f"{self._folder}/{entry}")

    def claim(self, work_item: WorkItem, worker: str) -> bool:
        """Take an attempt for a worker. False if another was first.

        The entry goes only after the claim is there, so an attempt always has one of the two.
        """
        key = _key_in_attempt(work_item.job, work_item.attempt, "claim")
        is_created = self.store.create(key, json_line(worker))
        # It is still ours if the request was repeated. S3 may also refuse it with no winner yet.
        winner = worker if is_created else self.claimant(work_item.job, work_item.attempt)
        if winner is not None:
            self.drop(work_item.entry)
        return winner == worker

    def claimant(self, job: str, attempt: int) -> str | None:
        """The worker that has claimed an attempt, `WITHDRAWN`, or None."""
        data = self.store.read(_key_in_attempt(job, attempt, "claim"))
        return str(json.loads(data)) if data else None

    def cancel(self, job: str, attempt: int) -> None:
        """Ask an attempt's worker to stop it.

        The write is conditional, since each look repeats it and Google takes one a second.
        """
        self.store.create(_key_in_attempt(job, attempt, "cancel"), b"\n")

    def cancelled(self, job: str, attempt: int) -> bool:
        return self.store.read(_key_in_attempt(job, attempt, "cancel")) is not None

    def rule(self, job: str, attempt: int, ruling: Ruling) -> Ruling:
        """Store a ruling on an attempt, and return the one that stands: the first."""
        data = json_line({**ruling._asdict(), "ending": ruling.ending.to_json()})
        if self.store.create(_key_in_attempt(job, attempt, "ruling"), data):
            return ruling
        return self.ruling(job, attempt) or ruling

    def ruling(self, job: str, attempt: int) -> Ruling | None:
        data = self.store.read(_key_in_attempt(job, attempt, "ruling"))
        if not data:
            return None
        fields = json.loads(data)
        return from_fields(Ruling, {**fields, "ending": Status.from_json(fields["ending"])})

    def has_job(self, job: str) -> bool:
        """False once a job that was submitted has been removed."""
        return self.store.read(f"jobs/{job}/{NEEDS}") is not None

    def note_taken(self, group: str, work_item: WorkItem) -> None:
        """Keep an attempt that a group is about to claim, for its next machine to find."""
        self.store.put(f"machines/{group}/{work_item.name}", work_item.to_bytes())

    def taken(self, group: str) -> list[WorkItem]:
        names = sorted(self.store.sizes(f"machines/{group}"))
        stored = (self.store.read(f"machines/{group}/{name}") for name in names)
        return [WorkItem.from_bytes(data) for data in stored if data]

    def drop_taken(self, group: str, work_item: WorkItem) -> None:
        self.store.delete(f"machines/{group}/{work_item.name}")

    def forget_group(self, group: str) -> None:
        self.store.remove(f"machines/{group}")

    def beat(self, worker: str, heartbeat: Heartbeat) -> None:
        self.store.put(f"machines/{worker}.json", json_line(heartbeat._asdict()))

    def heartbeat(self, worker: str) -> Heartbeat | None:
        data = self.store.read(f"machines/{worker}.json")
        fields = json.loads(data) if data else None
        return from_fields(Heartbeat, fields) if fields else None
