"""Everything that a runner is given for one attempt, and the job's environment that follows."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import farside
from farside.model.attachments import RESUMED, input_variable
from farside.model.notification import Recipients
from farside.model.record import Code, Record
from farside.model.resources import Resources
from farside.model.spec import JobSpec
from farside.model.stored import MODULES_IN_FORMAT_1
from farside.node.runner.rlimits import Rlimits
from farside.state.files import within
from farside.state.job_folder import (
    CHECKPOINT,
    HOME,
    METRICS,
    OUTPUTS,
    WORK,
    JobFolder,
    in_attempt,
)
from farside.state.staging_spec import Staged, Staging

if TYPE_CHECKING:
    from farside.node.runner.project_copy import Copy

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(farside.__file__)))

_CPU_COUNT_VARIABLES = (
    "PYTHON_CPU_COUNT",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


def python_command(
    python: Sequence[str], module: str, *arguments: str, root: str = ROOT
) -> list[str]:
    """A command that calls `main` of a module of this very farside, installed there or not."""
    program = (
        "import gc, sys; gc.disable(); sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; "
        f"import farside; del sys.path[0]; from {module} import main; gc.enable(); main()"
    )
    return [*python, "-c", program, root, *arguments]


def cpus_seen(resources: Resources, cores: int) -> float | None:
    """The job's CPU limit. The upper end of a range may be more than the machine has."""
    return resources.cpu_limit and min(resources.cpu_limit, max(resources.cpus or 0, cores))


def startup_variables(spec: JobSpec, cores: int) -> dict[str, str]:
    """The variables that Python and its libraries read as they start. `env` and `secrets` win."""
    variables = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if limit := cpus_seen(spec.resources, cores):
        variables.update(dict.fromkeys(_CPU_COUNT_VARIABLES, str(math.ceil(limit))))
    if (many := spec.workers(next((ask.count or 1 for ask in spec.resources.gpus), 0))) > 1:
        share = max(1, math.ceil(limit or cores) // many)
        variables.update(dict.fromkeys(_CPU_COUNT_VARIABLES[1:], str(share)))
    unset = {name: value for name, value in variables.items() if name not in spec.secrets}
    return {**unset, **spec.env}


def code_variables(blobs: str, code: Code) -> dict[str, str]:
    return {"FARSIDE_CODE": f"{blobs}/{code.snapshot}", "FARSIDE_CODE_ROOT": code.root}


def outer_environment() -> dict[str, str]:
    """This process's environment, less whatever farside changed if this process is in a job."""
    merged = os.environ.copy()
    for name, (ours, outer) in json.loads(merged.pop("FARSIDE_OUTER", "{}")).items():
        if merged.get(name) == ours:  # Otherwise the job has set it itself since.
            del merged[name]
            merged.update({} if outer is None else {name: outer})
    return merged


class Rendezvous(NamedTuple):
    """How one node of a job on several machines finds the others. It is a secret."""

    job: str
    token: str
    node: int = 0
    hosts: Sequence[str] = ()  # Names or addresses, of which one leads to node 0.


class SubmitContext(NamedTuple):
    """What a job inherits from the process that submitted it."""

    environment: Mapping[str, str]
    umask: int
    rlimits: Rlimits
    watched: bool  # Whether its submitter waits for it as for a plain call.
    terminals: Mapping[str, Sequence[int]]  # Columns and rows, for "stdout" and "stderr".
    rendezvous: Rendezvous | None = None
    recipients: Recipients | None = None  # Of `notify`. No queue entry has them, so no job does.

    def nodes_here(self, spec: JobSpec) -> int:
        return 1 if self.rendezvous else spec.node_count


def _joined(*paths: str | None) -> str:
    return os.pathsep.join(filter(None, paths))


@dataclass(frozen=True, eq=False, repr=False)
class Launch:
    folder: JobFolder
    record: Record
    attempt: int
    resources: Resources
    submit_context: SubmitContext
    home: str
    blobs: str  # The folder that holds the frozen code.
    cores: Sequence[int]
    gpus: Sequence[str]
    variables: Mapping[str, str]  # From the scheduler, such as those that hide other GPUs.
    most_memory: int  # All that the machine can give.
    grace: float
    staging: Staging | None
    staged: Staged
    shared: str | None = None  # Node 0's job folder, if another node can reach that.
    parent: str | None = None  # The job that submitted this one.

    @property
    def kept(self) -> JobFolder:
        """The folder that has the job's working directory, outputs and checkpoint."""
        return JobFolder(self.shared) if self.shared else self.folder

    @property
    def job_id(self) -> str:
        return (
            self.submit_context.rendezvous.job if self.submit_context.rendezvous else self.record.id
        )

    @property
    def nodes_here(self) -> int:
        return self.submit_context.nodes_here(self.record.spec)

    @cached_property
    def held(self) -> Resources:
        """`resources` and `most_memory` are one node's; this is for all that are here."""
        return self.resources.times(self.nodes_here)

    def file(self, name: str) -> str:
        return self.folder / in_attempt(self.attempt, name)

    @property
    def label(self) -> str:
        return f"farside-{self.record.id}-{self.attempt}"

    @property
    def leads(self) -> bool:
        """Whether this is the job's only machine, or its node 0."""
        return not (self.submit_context.rendezvous and self.submit_context.rendezvous.node)

    @cached_property
    def work(self) -> str:
        """The folder of the job's own directory, which has each file under its full path."""
        in_format_1 = self.file("copy")  # That of an attempt that 0.1.0 began.
        return in_format_1 if os.path.isdir(in_format_1) else self.kept / WORK

    @cached_property
    def has_own_directory(self) -> bool:
        """False for a local job that runs in place. Ask only after `choose_directory`."""
        return self.record.code.copied or os.path.isdir(self.work)

    @cached_property
    def copy(self) -> Copy:
        from farside.node.runner.project_copy import Copy

        return Copy(self.record.code, self.blobs, self.work, int(self.record.submitted) - 1)

    @property
    def workdir(self) -> str:
        """The job's working directory, as its runner reaches it."""
        return self.work + self.record.cwd if self.has_own_directory else self.record.cwd

    @property
    def contained(self) -> bool:
        return bool(self.staging and self.staging.engine)

    def view(self, path: str) -> str:
        """Where the job itself finds a path of its project."""
        if self.contained or not self.has_own_directory:
            return path
        code = self.record.code
        is_own = code.copied or within(path, code.root) or within(path, self.record.cwd)
        return self.work + path if is_own else path

    def place(self, name: str) -> str:
        """The full path of an input's or a mount's name."""
        return os.path.normpath(os.path.join(self.record.cwd, name))

    @property
    def inputs(self) -> dict[str, str]:
        """Where the job finds each input."""
        return {name: self.view(self.place(name)) for name in self.staged.inputs if name != RESUMED}

    @property
    def _runtime_bundle(self) -> str | None:
        return self.staging and self.staging.runtime_bundle

    def _module(self, name: str) -> str:
        """What the job's own copy of farside calls a module."""
        is_format_1 = self._runtime_bundle and not os.path.isdir(
            f"{self._runtime_bundle}/farside/node"
        )
        return MODULES_IN_FORMAT_1.get(name, name) if is_format_1 else name

    @property
    def _inherited(self) -> Mapping[str, str]:
        """A container has none of the variables around it but the secrets."""
        outer = self.submit_context.environment
        if not self.contained:
            return outer
        user = outer.get("USER") or outer.get("LOGNAME") or "farside"
        own = {"HOME": self.file(HOME), "USER": user, "LOGNAME": user}
        return {**self.staged.variables, **own, **{n: outer[n] for n in self.record.spec.secrets}}

    @cached_property
    def environment(self) -> dict[str, str]:
        outer, spec, code = self._inherited, self.record.spec, self.record.code
        cores = len(self.cores)
        ours = {**startup_variables(spec, cores), **self.variables}
        given = {**outer, **ours}
        boot = os.path.join(
            self._runtime_bundle or ROOT, *self._module("farside.node.boot").split(".")
        )
        imported = (
            [self._runtime_bundle, *map(self.view, code.path)] if self._runtime_bundle else []
        )
        moved = [self.work, *self.copy.tops] if code.copied and not self.contained else None
        if self.staged.python and os.path.isabs(self.staged.python):
            ours["PATH"] = _joined(os.path.dirname(self.staged.python), given.get("PATH"))
        ours.update(
            {input_variable(name): path for name, path in self.inputs.items()},
            PYTHONPATH=_joined(boot, *imported, given.get("PYTHONPATH")),
            PWD=self.view(self.record.cwd),
            FARSIDE_PATH=_joined(*imported),
            FARSIDE_COPY=json.dumps(moved) if moved else "",
            FARSIDE_JOB_ID=self.job_id,
            FARSIDE_ATTEMPT=str(self.attempt),
            FARSIDE_CPUS=str(cpus_seen(self.resources, cores) or cores),
            FARSIDE_MEMORY=str(self.resources.memory_limit or self.most_memory),
            FARSIDE_GPUS=",".join(self.gpus),
            FARSIDE_RANK="0",
            FARSIDE_WORLD_SIZE="1",
            FARSIDE_NODE_RANK="0",
            FARSIDE_NODES="1",
            FARSIDE_LOCAL_RANK="0",
            FARSIDE_ROLE="worker",
            FARSIDE_COORDINATOR="",
            FARSIDE_INPUTS=json.dumps(self.inputs),
            FARSIDE_OUTPUT_DIR=self.kept / OUTPUTS,
            FARSIDE_CHECKPOINT_DIR=self.kept / CHECKPOINT,
            FARSIDE_METRICS_FILE=self.file(METRICS),
            FARSIDE_MAX_LOG_SIZE=str(spec.max_log_size),
            FARSIDE_ATTEMPT_DIR=self.file("").rstrip("/"),
        )
        if code.copied:
            return {**outer, **ours, "FARSIDE_SCOPE": f"+{self.label}"}
        ours.update(code_variables(self.blobs, code))
        ours["FARSIDE_WORK"] = self.work if self.has_own_directory else ""
        # A job that submits jobs hands them what it was given itself, not its own confinement.
        undo = {name: (ours[name], spec.env.get(name, outer.get(name))) for name in ours}
        undo = {name: pair for name, pair in undo.items() if pair[0] != pair[1]}
        return {**outer, **ours, "FARSIDE_OUTER": json.dumps(undo)}

    def command(self) -> list[str]:
        """What to execute."""
        if self.record.command and self.record.spec.distributed:
            python = self.staged.python or ("python3" if self.contained else sys.executable)
            foreman = self._module("farside.node.distributed.rank_launcher")
            return python_command([python, "-I", "-S"], foreman, root=self._runtime_bundle or ROOT)
        return self.own_command()

    def own_command(self) -> list[str]:
        """The job's command, or a fresh Python that calls its function."""
        record, python = self.record, self.staged.python
        if record.call:
            own, *flags = record.call.python
            call = self._module("farside.node.function.call")
            return python_command([python or own, *flags], call, root=self._runtime_bundle or ROOT)
        program, *words = record.command or ()
        if words[:1] == ["-m"]:
            words[1:2] = map(self._module, words[1:2])
        if program == record.code.python and self._runtime_bundle:
            program = python or "python3"
        if not self.has_own_directory:
            return [program, *words]
        # A script that was named by its full path is the job's own, as is a local job's config.
        named = [program, *words]
        if record.code.copied:
            named = [program, *(word for word in words if word.endswith((".py", ".sh", ".ipynb")))]
        moved = {word: self.view(word) for word in named if self.copy.has(word)}
        return [moved.get(word, word) for word in (program, *words)]
