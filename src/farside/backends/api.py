"""What a place that runs jobs must do, and what it may do.

A job's id is its handle: a backend labels all that it creates with the id, so every method is safe
to repeat and works from any process. What a backend keeps in memory is only a cache.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from farside.model.environment import IndexOptions
from farside.model.errors import TargetError
from farside.model.presence import Presence
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec, Options
from farside.node.runner.launch import SubmitContext
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.node.workdir.manifest import Manifest
    from farside.node.workdir.stream import FilePart, FileRequest
    from farside.state.delivery import Delivery

Detail = TypeVar("Detail")  # What a backend has worked out for an offer, and needs to start it.
Say = Callable[[str], object]  # Shows the user a sentence.

# What the user of a target that `needs_watcher` should know.
WATCHER_NOTE = (
    "A job with `after` or `parallel` is let go by this computer, and waits while that sleeps."
)


def ignore(message: str) -> None:
    """A `Say` for when nobody is listening."""


class Capabilities(NamedTuple):
    """How a kind of target differs from the others, as far as shared code must know."""

    is_this_machine: bool = False  # Its jobs' folders are the submitter's own.
    needs_watcher: bool = False  # It has no agent, so its jobs move on only in `reconcile`.
    rents: bool = False  # Its machines cost money, so the user's own are tried first.
    splits_gpus: bool = False  # It settles `total_gpus`; any other is asked about equal shares.
    takes_registry: bool = False  # It is given the target's `registry` as a setting.
    # By the name of another target, the settings to take from that one unless it has its own.
    inherits: Mapping[str, Sequence[str]] = {}
    sweep_driver: str | None = None  # The stored key of the class that runs a driver there.
    takes_deliveries: bool = False  # It holds a job with `external` dependencies until `deliver`.
    explains_holds: bool = False  # Its `start` says whether a held job needs this computer.


@dataclass(frozen=True, eq=False, repr=False)
class Offer(Generic[Detail]):
    """A place where a whole spec fits."""

    place: str
    detail: Detail
    price: float = 0.0  # USD an hour.
    notes: tuple[str, ...] = ()  # What the user should know before relying on it.
    detached_notes: tuple[str, ...] = ()  # More notes, for a job that nobody stays attached to.
    destination: Destination = field(default_factory=Destination)
    url: str | None = None  # By which its jobs are found again, if the target's is not enough.
    options: Options = field(default_factory=dict)  # Figures that the spec left open.
    capacity: int = 1  # How many such jobs it can run at once.
    waiting: float = 0  # Rounds of such jobs that are ahead; negative for the share that is free.
    all_at_once: bool = False  # Whether `start` wants the jobs of a `map` in one batch.
    shares_outputs: bool = True  # Whether a job here can read the outputs of another.
    needs_watcher: bool = False  # Like the capability, for these jobs alone.
    has_gpus: bool = False  # Whether it is known to have some, if not on the job's own machine.
    image_id: str | None = None  # What the job's image is there, if that has been pulled or built.


@dataclass(frozen=True, eq=False, repr=False)
class Request(Generic[Detail]):
    """The platform's own request for a batch of jobs. It holds no secret, so it can be printed."""

    jobs: Sequence[Record]
    offer: Offer[Detail]
    body: dict[str, Any]
    text: str = ""  # As the platform's own users would write it.
    document: bool = False  # Whether they would write `body` as YAML.


class SetupResources(NamedTuple):
    """What set-up needs, as paths of the machine that is given this."""

    runtime_bundle: str | None = None
    indexes: IndexOptions = ()
    uv: str | None = None
    sent: Mapping[str, str] = {}  # For each input that is a path of the submitter's, its manifest.
    progress: Say | None = None  # To tell the submitter of a long transfer.
    say: Say | None = None  # And of what it should keep, such as a price.
    has_other_targets: bool = False  # The submitter tries the next after a `Shortage`.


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
    """What `farside doctor TARGET` prints."""

    facts: Mapping[str, str]
    problems: Sequence[str]
    document: Mapping[str, Any] | None = None  # To hand to an administrator.
    is_json: bool = False  # The platform takes the document as JSON, and not as YAML.


class Garbage(NamedTuple):
    """Something that `farside gc` may delete."""

    kind: str
    name: str  # Empty for all of a kind in one place.
    place: str
    about: str
    size: int
    delete: Callable[[], bool]  # False if it has come into use since.
    stray: bool = True  # Whether nothing can still be using it.
    known: bool = True  # If not, another target that finds it may say more.
    spared: bool = False  # It may be a colleague's, so even `--all` leaves it.


class FoundJob(NamedTuple):
    """One of the user's jobs on a target. For one that is known here, the id is enough."""

    id: str
    record: Mapping[str, Any] | None = None  # Its `Record` as JSON, just as the target has it.
    url: str = ""  # By which this computer reaches it. No part may be taken from the target.
    files: Mapping[str, bytes] = {}  # What the backend keeps in the job's folder here, by name.
    needs_watcher: bool = False  # Whether this computer should see its end soon.


class Watch(Protocol):
    """News of which jobs have changed."""

    def changes(self, timeout: float) -> Collection[str] | None:
        """Block until jobs may have changed, and name them. None means that any may have."""

    def close(self) -> None: ...


class Backend(ABC, Generic[Detail]):
    """A kind of target. The methods that are not abstract have a default that suits most."""

    capabilities: ClassVar[Capabilities] = Capabilities()

    @abstractmethod
    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        """Check the settings, and connect to nothing. Raises `SpecError` for a wrong one."""

    @property
    @abstractmethod
    def queue(self) -> str:
        """A name that is equal for backends whose jobs can wait for each other."""

    # Submitting.

    @abstractmethod
    def offers(self, spec: JobSpec) -> list[Offer[Detail]]:
        """Where the spec fits, best first. Raises `Unsatisfiable` or `SpecError` if nowhere."""

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        """Begin what is slow, while a job is being packed. Do not wait, and do not fail.

        `python` is the caller's, for a function. What is begun must end by itself if no job comes.
        """

    @abstractmethod
    def plan(self, jobs: Sequence[Record], offer: Offer[Detail]) -> Request[Detail]:
        """The request for some jobs. It creates nothing."""

    @abstractmethod
    def start(
        self,
        request: Request[Detail],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        """Hand over jobs whose folders are in the submitter's store."""

    def deliver(self, jobs: Sequence[str], delivery: Delivery) -> None:
        """Give held jobs what their `external` dependencies have left, and stop holding them.

        With an `ending` they end so, and never run. Raises `TargetError` if a later try may work.
        """
        raise TargetError("This kind of target cannot wait for a job that is on another.")

    # Following.

    @abstractmethod
    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        """How each job stands. It starts, stops, rents and deletes nothing on the platform.

        Raises `TargetError` if the platform cannot be asked; that is never `Absent`.
        `waiting` says that the caller, which may itself be a job, is blocked until these end.
        """

    def reconcile(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        """Do for the jobs what is due and no agent does, and then say how each stands."""
        return self.observe(jobs, waiting=waiting)

    @abstractmethod
    def watch(self) -> Watch: ...

    @abstractmethod
    def owned(self) -> list[str]:
        """The jobs that may be waiting or running here."""

    def discover(self, known: Collection[str], say: Say) -> Iterable[FoundJob]:
        """The user's own jobs on the target, whichever computer submitted them.

        Those in `known` are on record here; yield them first, since that shows the target to be
        answering. `say` is for a job that has to be passed over. Nothing may ever be started for a
        job that was found in this way.
        """
        if not self.capabilities.is_this_machine:
            say("This kind of target cannot be searched for the jobs of other computers.")
        return ()

    # Reading.

    @abstractmethod
    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        """One of an attempt's own files, as of `observe` or later. Raises `FileNotFoundError`."""

    @abstractmethod
    def files(self, job: str) -> Manifest:
        """All that the job has written in its own folders, as of now or of its last save."""

    @abstractmethod
    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        """Stream some of those files, each whole before the next, in any order."""

    # Entering a job that is running.

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        """The program that runs a command beside a job. With no command, it runs a shell."""
        raise TargetError(f"Job {job} cannot be entered on its target.")

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        """A command that joins its stdin and stdout to a port of a job."""
        raise TargetError(f"The ports of job {job} cannot be reached on its target.")

    # Ending.

    @abstractmethod
    def stop(self, jobs: Sequence[str]) -> None:
        """Begin to end the work, and keep its record."""

    @abstractmethod
    def withdraw(self, job: str) -> bool:
        """Cancel a job only if it has been given no resources yet, and say whether that was so."""

    @abstractmethod
    def release(self, job: str) -> None:
        """Free all that a finished job holds. Succeeds if it is already gone."""

    # The target as a whole.

    @abstractmethod
    def machines(self) -> list[Machine]: ...

    def check(self) -> HealthReport:
        """What works, and what the user must mend."""
        machines = self.machines()
        facts = {"machines": ", ".join(machine.name for machine in machines)}
        return HealthReport(facts, [machine.problem for machine in machines if machine.problem])

    def size_of(self, job: str) -> int:
        """The bytes that a job takes up on the target, beside its folder on this machine."""
        return 0

    def garbage(self, without: Collection[str], say: Say) -> Iterable[Garbage]:
        """What nothing needs, once the jobs `without` have been removed."""
        return ()

    def billed_resources(self, say: Say) -> Iterable[Garbage]:
        """What costs money while it exists. `gc` asks even if the target is not named."""
        return ()
