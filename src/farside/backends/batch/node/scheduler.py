"""What a batch scheduler must do for farside to run jobs through it.

See docs/reference/backends.md.
"""

from __future__ import annotations

import enum
import math
import os
import re
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

from farside.backends.api import Machine
from farside.backends.settings import parse_settings
from farside.model.debug_log import debug
from farside.model.errors import TargetError, Unreachable, Unsatisfiable
from farside.model.spec import JobSpec
from farside.model.status import Status
from farside.model.text import text
from farside.node.runner.rlimits import Rlimits, apply_rlimits
from farside.state.staging_spec import Engine

_NEVER = "(?!)"  # A pattern that matches nothing.
_LINES_SHOWN = 8  # The last of a refusal. A site may explain its rule in several.


class BatchRequest(NamedTuple):
    """What a job is to be given on each of its nodes, and the lines that ask for it."""

    place: str  # For the user, such as "partition gpu".
    cpus: int
    memory: int  # Bytes.
    most_memory: int  # The most that a retry could ask for.
    directives: Sequence[str]  # The lines at the top of the batch script.
    largest_array: int = 1  # How many jobs one submit may hold.
    details: Mapping[str, str] = {}  # Whatever else `submit` needs; its batch has them too.
    notes: Sequence[str] = ()  # Sentences for the user, at the submit.
    architecture: str = ""  # Of its nodes, as `uname -m` says it, if not the login node's.
    finds_own_gpus: bool = False  # Whether it takes its nodes' GPUs, which nothing asks for.
    has_gpus: bool = False  # Whether some node of the cluster is known to have any.


class Batch(NamedTuple):
    """One submit: a job, or an array of jobs with equal needs. Its elements count from 0."""

    name: str  # Of letters, digits, `_`, `-` and `.`. `list_jobs` must give back its end.
    command: Sequence[str]  # The batch script's path, and its arguments. Its `#!` line must count.
    folder: str  # Its working directory, in which each element's log must be `log_name`.
    size: int
    parallel: int | None  # How many of its elements may run at once.
    memory: int | None  # For a retry, in place of the script's own figure.
    most_memory: int  # As in its request.
    details: Mapping[str, str] = {}  # As in its request.


class Phase(enum.Enum):
    """What a state of the scheduler's means to farside."""

    WAITING = "waiting"
    ALLOCATED = "allocated"  # It has resources, and is starting or finishing.
    RUNNING = "running"
    PAUSED = "paused"
    CANCELLED = "cancelled"
    FAILED = "failed"  # Its batch script has failed.
    ENDED = "ended"  # In any other way.
    UNKNOWN = "unknown"  # Taken to be alive.

    @property
    def is_over(self) -> bool:
        return self in (Phase.CANCELLED, Phase.FAILED, Phase.ENDED)


class ListedJob(NamedTuple):
    """One job, or one element of an array, as the scheduler lists it."""

    id: str  # What `cancel` takes.
    name: str
    element: int
    phase: Phase
    state: str  # The scheduler's own word.
    reason: str = ""  # Why it waits.
    cure: str = ""  # If it would wait for ever, a sentence on what to change. farside then ends it.


class QueueFull(TargetError):
    """The scheduler takes no more jobs for now. The message is the name of its limit."""


class BatchScheduler(ABC):
    """A scheduler's commands. farside makes one whenever it needs one, so keep no state in it.

    It runs on the cluster, with Python 3.9 or later and no packages. A method raises `Unreachable`
    if the scheduler did not answer, and `TargetError` if it refused.
    """

    title: ClassVar[str]  # Its name in messages.
    SETTINGS: ClassVar[Sequence[str]] = ()  # The names of its own, for a target or for a job.
    path_setting: ClassVar[str] = "queue"  # The one that a URL's path gives.
    variables: ClassVar[str] = _NEVER  # Matches the names of its environment variables.
    unreachable: ClassVar[str] = _NEVER  # Found in a command's stderr when it got no answer.
    lists_ended_for: ClassVar[float] = 0  # Seconds for which it surely lists a job that has ended.
    runs_on_several_nodes: ClassVar[bool] = False
    # Found in the output of `other_nodes_prefix` when it started nothing, but may work soon.
    nodes_not_ready: ClassVar[str] = _NEVER
    # The signals by which it tells a batch script to stop, and any others that it sends one.
    stop_signals: ClassVar[Sequence[int]] = (signal.SIGTERM,)
    ignored_signals: ClassVar[Sequence[int]] = ()

    # Those of a job's submitter, which farside sets before `submit`. A scheduler may pass on the
    # limits of the command that submits, so `run` applies them.
    rlimits: Rlimits | None = None

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment

    def run(
        self,
        words: Sequence[str],
        *,
        patience: float = 20,
        failure: str = _NEVER,
        with_stderr: bool = False,
    ) -> str:
        """What one of its commands prints. `Unreachable` leaves open whether that took effect.

        `failure` is found in the stderr of a command that fails with the status 0.
        """
        program = words[0]
        debug(f"running {program}")
        try:
            reply = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                env=self.environment,
                capture_output=True,
                errors="replace",
                timeout=patience,
                preexec_fn=partial(apply_rlimits, self.rlimits) if self.rlimits else None,
            )
        except FileNotFoundError:
            raise TargetError(
                f"There is no `{program}` on the PATH; name a login node in the target's URL, or "
                "add it with the target's `setup`."
            ) from None
        except subprocess.TimeoutExpired:
            raise Unreachable(
                f"{self.title} did not answer `{program}` in {patience:g} seconds."
            ) from None
        if not reply.returncode and not re.search(failure, reply.stderr):
            return reply.stdout + reply.stderr if with_stderr else reply.stdout
        debug(f"{program} failed with status {reply.returncode}")
        output = reply.stderr.strip() or reply.stdout
        plain = re.sub(r"(?m)^\w+: (error: |fatal: )?", "", output)
        lines = [line.strip() for line in plain.splitlines() if re.search(r"\w", line)]
        message = f"`{program}` failed: {'; '.join(lines[-_LINES_SHOWN:]).rstrip('.')}."
        if re.search(self.unreachable, output):
            raise Unreachable(message)
        raise TargetError(message)

    # On the login node.

    @classmethod
    def parse_settings(cls, given: Mapping[str, object]) -> dict[str, str]:
        """Check a target's settings, or a job's. Raises `SpecError`."""
        parsers = dict.fromkeys(cls.SETTINGS, lambda value: text(str(value)))
        return parse_settings(f"A {cls.title} target", parsers, given)

    @classmethod
    def target_variables(cls, settings: Mapping[str, str]) -> dict[str, str]:
        """Variables that a target's settings add to the login's, for all of its commands."""
        return {}

    @abstractmethod
    def request(self, spec: JobSpec, settings: Mapping[str, str], grace: float) -> BatchRequest:
        """What to ask for. Raises `Unsatisfiable` if the cluster could never run the job.

        The job keeps its own `timeout`, and then needs `grace` seconds more. A time limit should
        also cover `keep_warm`, and a minute to start and to collect outputs.
        """

    @abstractmethod
    def submit(self, batch: Batch) -> Sequence[str]:
        """Submit a batch, and return its elements' ids if they are known. May raise `QueueFull`.

        The script must be given the variables in `self.environment`, which holds no secrets.
        """

    @abstractmethod
    def list_jobs(self) -> list[ListedJob]:
        """All of this user's jobs, with each element of an array by itself."""

    @abstractmethod
    def cancel(self, ids: Sequence[str]) -> None:
        """Cancel jobs, of which some may have ended."""

    @abstractmethod
    def machines(self) -> list[Machine]:
        """A row for each queue or node, for `farside targets`."""

    @classmethod
    def log_name(cls, element: int) -> str:
        """The file to which an element's stdout and stderr are both appended."""
        return f"{element}.log"

    def outside_allocation(self) -> dict[str, str]:
        """The environment, less what an enclosing allocation has set and a submit must not see."""
        return dict(self.environment)

    def cluster_name(self) -> str:
        """Tells apart clusters whose users have one home folder."""
        return ""

    def why_waiting(self, job: ListedJob, needs: str) -> str:
        """A sentence for the user, with `needs`, which describes the job's resources.

        It is called often, so it must run no command.
        """
        return f"Waiting for {needs} ({self.title} job {job.id}: {job.reason or job.state})."

    def ending(self, state: str, memory: int) -> Status | None:
        """The ending of a job that the scheduler has ended, or None if it had no hand in that.

        `state` is from `list_jobs`, `state_in_log` or `state_at_stop`, and may be empty. `memory`
        is the job's limit. Make the result with a function of `endings`.
        """
        return None

    def state_in_log(self, log: str) -> str:
        """The state in which the scheduler says, in a job's own log, that it has ended it."""
        return ""

    def container_engine(self, spec: JobSpec) -> Engine:
        """The scheduler's own way to run an `image`, on a cluster that has no Apptainer."""
        raise Unsatisfiable(
            "`image` needs Apptainer, and the cluster has none on its PATH; load it in the "
            "target's `setup`, or drop it."
        )

    def exec_prefix(self, facts: Mapping[str, str], *, terminal: bool) -> list[str]:
        """The words that run a program in an allocation, given its `allocation_facts`."""
        raise TargetError(f"farside cannot enter a job of {self.title}'s.")

    def addresses(self, facts: Mapping[str, str]) -> list[str]:
        """Those of an allocation's first node, where its host name may not lead there."""
        return []

    # In an allocation.

    @abstractmethod
    def own_id(self) -> str | None:
        """The id of the allocation that this process is in, or None outside any."""

    @abstractmethod
    def own_element(self) -> int:
        """Which element of its batch the allocation is."""

    def allocation_facts(self) -> dict[str, str]:
        """What to record with a job as it starts."""
        return {"allocation": self.own_id() or ""}

    def job_variables(self) -> dict[str, str]:
        """Variables to set for a job, over those of its allocation."""
        return {}

    def gpu_ids(self) -> list[str]:
        """The GPUs that the allocation has on this node, as their maker's variable lists them.

        It is asked only for a job with `gpus`, which fails to start if this raises `TargetError`.
        """
        name = "ROCR_VISIBLE_DEVICES" if has_amd_gpus() else "CUDA_VISIBLE_DEVICES"
        return [id for id in self.environment.get(name, "").split(",") if id]

    def state_at_stop(self) -> str:
        """Why one of `stop_signals` has just come, as a word for `ending`. The job waits for this.

        It is for a scheduler that does not say so in the job's log.
        """
        return ""

    def time_left(self) -> float:
        """Seconds until the scheduler ends the allocation, or 0 if that is not known."""
        return math.inf

    def requeue(self) -> None:  # noqa: B027
        """Queue the allocation again. Without this, the agent on the login node submits anew."""

    def other_nodes_prefix(self, count: int) -> list[str]:
        """The words that run a program once on each node but this, if `runs_on_several_nodes`."""
        raise TargetError(f"{self.title} declares several nodes, but lacks `other_nodes_prefix`.")

    def own_node(self) -> int:
        """The number, from 1, of the node on which such a program runs."""
        raise TargetError(f"{self.title} declares several nodes, but lacks `own_node`.")


def has_amd_gpus() -> bool:
    return os.path.exists("/dev/kfd") and "ROCR_VISIBLE_DEVICES" in os.environ
