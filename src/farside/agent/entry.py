"""What the agent knows of one job in its queue."""

from __future__ import annotations

import math
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from farside.agent.admission import Need, Pool
from farside.agent.enforcement import scope
from farside.agent.interpreters import Interpreter
from farside.agent.recipes import Recipe, recipe
from farside.model.record import Record
from farside.runner.folder import JobFolder, Progress
from farside.runner.launch import code_variables
from farside.runner.stage import Staged, Staging

KEEP_WARM = 300.0


@dataclass(eq=False, repr=False)
class Entry:
    record: Record
    folder: JobFolder
    arrived: int
    pool: Pool
    parent: str | None  # The job that submitted it, or failing that one that waits for it.
    watched_by: str | None
    staging: Staging | None
    staged: Staged | None = None
    progress: Progress = field(default_factory=Progress)
    after: set[str] = field(default_factory=set)  # The jobs that have yet to succeed.
    first_polled: float = math.inf  # By its parent.
    runner: socket.socket | None = None
    interpreter: Interpreter | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # Only while it runs.
    false_starts: int = 0

    @property
    def ready(self) -> bool:
        """Whether resources are all that it lacks."""
        return not self.after and (self.staged is not None or not self.staging)

    @property
    def need(self) -> Need:
        resources = self.progress.resources(self.record.spec)
        return Need(resources, self.pool, self.parent, self.record.group, self.record.parallel)

    def recipe(self, modules: list[str] | None, blobs: str) -> Recipe:
        """The interpreter for a start with these modules imported, or with None for a cold one."""
        cold = modules is None or (self.staging and self.staging.kit)
        spec, call = self.record.spec, None if cold else self.record.call
        made = recipe(spec, call and call.python, self.environment, len(self.pool.cores))
        if call and made.warm:
            libraries = frozenset(module.partition(".")[0] for module in modules or ())
            made = made._replace(
                library_path=tuple(call.library_path or call.path),
                libraries=libraries,
                cores=self.pool.cores,
            )
            if call.library_path is None:  # Then it imports frozen code, and serves only that.
                frozen = code_variables(blobs, self.record.code).items()
                made = made._replace(environment=frozenset(frozen).union(made.environment or ()))
        return (
            made._replace(python=(*scope(), *made.python)) if spec.resources.memory_limit else made
        )

    @property
    def keep_warm(self) -> float:
        keep = self.record.spec.keep_warm
        return KEEP_WARM if keep is None else keep
