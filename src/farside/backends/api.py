"""What a place that runs jobs must do. Backends report; the client decides.

A job's id is its handle: a backend labels all that it creates with the id and keeps no job in
memory, so every method is safe to repeat and works from any process.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol, Union

from farside.model.environment import Index
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec, Options
from farside.node.runner.launch import SubmitContext

if TYPE_CHECKING:
    from farside.node.workdir.manifest import Manifest
    from farside.node.workdir.stream import FilePart, FileRequest


class Offer(NamedTuple):
    """A place where a whole spec fits."""

    place: str
    price: float  # USD an hour.
    notes: tuple[str, ...] = ()  # What the user should know before relying on it.
    detail: Any = None  # The backend's own, for `plan`.
    destination: Destination = Destination()
    url: str | None = None  # By which its jobs are found again, if the target's is not enough.
    options: Options = {}  # Figures that the platform needs, and that the spec left open.
    capacity: int = 1  # How many such jobs it can run at once.
    waiting: float = 0  # Rounds of such jobs that are ahead; negative for the share that is free.
    all_at_once: bool = False  # Whether `start` wants the jobs of a `map` in one batch.
    shares_outputs: bool = True  # Whether a job here can read the outputs of another.
    needs_watcher: bool = False  # Like the backend's attribute, for these jobs alone.
    detached_notes: tuple[str, ...] = ()  # More notes, for a job that nobody stays attached to.


class Request(NamedTuple):
    """The platform's own request for a batch of jobs. It holds no secret, so it can be printed."""

    jobs: Sequence[Record]
    offer: Offer
    body: dict[str, Any]
    text: str = ""  # As the platform's own users would write it.
    document: bool = False  # Whether they would write `body` as YAML.


class SetupResources(NamedTuple):
    """What set-up needs, as paths of the machine that is given this."""

    runtime_bundle: str | None = None
    indexes: Index = ()
    uv: str | None = None
    sent: Mapping[str, str] = {}  # For each input that is a path of the submitter's, its manifest.
    progress: Callable[[str], object] | None = None  # To tell the submitter of a long transfer.
    say: Callable[[str], object] | None = None  # And of what it should keep, such as a price.


class ExecCommand(NamedTuple):
    """A program of this machine that runs a command where a job runs."""

    words: Sequence[str]
    environment: Mapping[str, str]
    cwd: str
    after_nul: bool = False  # Whether the command's own stdout begins only after a NUL.


class Machine(NamedTuple):
    """One of a target's machines, or a pool of them, as it is now."""

    name: str
    cpus: float = 0
    free_cpus: float = 0
    memory: int = 0
    free_memory: int = 0
    gpus: Sequence[tuple[str, str | None]] = ()  # Each one's model, and who uses it.
    waiting: int = 0
    problem: str | None = None


class HealthReport(NamedTuple):
    """What `farside doctor TARGET` prints, from a backend that has a method `check`."""

    facts: Mapping[str, str]
    problems: Sequence[str]
    document: Mapping[str, Any] | None = None  # To hand to an administrator.


class Garbage(NamedTuple):
    """What `farside gc` may delete, from a backend that has a method `litter(without, say)`.

    `without` are jobs that will have been removed by then. What costs money comes from a method
    `rentals(say)` instead, which is asked even if its target is not named.
    """

    kind: str
    name: str  # Empty for all of a kind in one place.
    place: str
    about: str
    size: int
    delete: Callable[[], bool]  # False if it has come into use since.
    stray: bool = True  # Whether nothing can still be using it.
    known: bool = True  # If not, another target that finds it may say more.


class Waiting(NamedTuple):
    why: str
    paused: bool = False  # Whether the platform has suspended an attempt that had begun.


class Active:
    """The platform holds resources for the job."""


class Absent:
    """The platform knows for certain that nothing of the job is waiting or running."""


Presence = Union[Waiting, Active, Absent]


class Watch(Protocol):
    def changes(self, timeout: float) -> Collection[str] | None:
        """Block until jobs may have changed, and name them. None means that any may have."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Made by `factory(home, url, settings)`, which raises `SpecError` for a wrong setting.

    One with the attribute `needs_watcher` is observed by the watcher. One with
    `takes_registry` is given that setting. One with `rents` is not the user's own. One with
    `splits_gpus` settles `total_gpus` itself; any other is asked about equal shares.
    """

    @property
    def queue(self) -> str:
        """Equal for backends whose jobs can wait for each other."""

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

    def start(
        self, request: Request, submit_context: SubmitContext, setup_resources: SetupResources
    ) -> None:
        """Hand over jobs whose folders are in the submitter's store."""

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        """Raises `TargetError` if the platform cannot be asked; that is never `Absent`.

        `waiting` says that the caller, which may itself be a job, is blocked until these end.
        """

    def watch(self) -> Watch: ...

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        """One of an attempt's own files, as of `observe` or later. Raises `FileNotFoundError`."""

    def files(self, job: str) -> Manifest:
        """All that the job has written in its own folders, as of now or of its last save."""

    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        """Stream some of those files, each whole before the next, in any order."""

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        """For a job that is running. With no command, a shell."""

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        """A command that joins its stdin and stdout to a port of a running job."""

    def stop(self, jobs: Sequence[str]) -> None:
        """Begin to end the work, and keep its record."""

    def withdraw(self, job: str) -> bool:
        """Cancel a job only if it has been given no resources yet, and say whether that was so."""

    def release(self, job: str) -> None:
        """Free all that a finished job holds. Succeeds if it is already gone."""

    def owned(self) -> list[str]:
        """The jobs that may be waiting or running here."""

    def machines(self) -> list[Machine]: ...
