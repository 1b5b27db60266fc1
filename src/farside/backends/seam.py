"""What a place that runs jobs must do. Backends report; the client decides.

A job's id is its handle: a backend labels all that it creates with the id and keeps no job in
memory, so every method is safe to repeat and works from any process.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

from farside.model.record import Destination, Record
from farside.model.spec import JobSpec
from farside.runner.launch import Surroundings


class Offer(NamedTuple):
    """A place where a whole spec fits."""

    place: str
    price: float  # USD an hour.
    notes: tuple[str, ...] = ()  # What the user should know before relying on it.
    detail: Any = None  # The backend's own, for `plan`.
    destination: Destination = Destination()


class Request(NamedTuple):
    """The platform's own request for a batch of jobs. It holds no secret, so it can be printed."""

    jobs: Sequence[Record]
    offer: Offer
    body: dict[str, Any]
    text: str = ""  # As the platform's own users would write it.


class File(NamedTuple):
    size: int
    executable: bool


class Visit(NamedTuple):
    """A program of this machine that runs a command where a job runs."""

    words: Sequence[str]
    environment: Mapping[str, str]
    cwd: str


class Waiting(NamedTuple):
    why: str


class Active:
    """The platform holds resources for the job."""


class Absent:
    """The platform knows for certain that nothing of the job is waiting or running."""


Presence = Waiting | Active | Absent


class Watch(Protocol):
    def changes(self, timeout: float) -> Collection[str] | None:
        """Block until jobs may have changed, and name them. None means that any may have."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Made by `factory(home, url, settings)`, which raises `SpecError` for a wrong setting."""

    def offers(self, spec: JobSpec) -> list[Offer]:
        """Where the spec fits, best first. Raises `Unsatisfiable` or `SpecError` if nowhere."""

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        """A hint that a job is being packed: begin what is slow, do not wait, and do not fail.

        `python` is the caller's, for a function. What is begun must end by itself if no job comes.
        """

    def plan(self, jobs: Sequence[Record], offer: Offer) -> Request:
        """Pure: creates nothing."""

    def start(self, request: Request, surroundings: Surroundings) -> None:
        """Hand over jobs whose folders are in the submitter's store."""

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        """Raises `TargetError` if the platform cannot be asked; that is never `Absent`.

        `waiting` says that the caller, which may itself be a job, is blocked until these end.
        """

    def watch(self) -> Watch: ...

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        """A file of the job's folder as it is now. Raises `FileNotFoundError`."""

    def files(self, job: str, folder: str) -> dict[str, File]:
        """The files below one of the job's folders, by their paths from it."""

    def visit(self, job: str, command: Sequence[str], *, terminal: bool) -> Visit:
        """For a job that is running. With no command, a shell."""

    def stop(self, jobs: Sequence[str]) -> None:
        """Begin to end the work, and keep its record."""

    def withdraw(self, job: str) -> bool:
        """Cancel a job only if it has been given no resources yet, and say whether that was so."""

    def release(self, job: str) -> None:
        """Free all that a finished job holds. Succeeds if it is already gone."""

    def owned(self) -> list[str]:
        """The jobs that are waiting or running here."""

    def describe(self) -> dict[str, Any]:
        """Facts for `farside doctor`."""
