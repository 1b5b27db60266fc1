"""What the agent knows of one job in its queue."""

from __future__ import annotations

import math
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from farside.model.record import Record
from farside.node.agent.allocation import Need, Pool
from farside.node.agent.forkserver_key import ForkserverKey, forkserver_key
from farside.node.agent.forkserver_pool import Forkserver
from farside.node.agent.memory_enforcement import scope
from farside.node.agent.queue_entry import QueueEntry
from farside.node.runner.launch import code_variables
from farside.state.job_folder import JobFolder, Progress
from farside.state.staging_spec import Staged, Staging

KEEP_WARM = 300.0


@dataclass(eq=False, repr=False)
class QueuedJob:
    record: Record
    folder: JobFolder
    arrived: int
    pool: Pool
    parent: str | None  # The job that submitted it, or failing that one that waits for it.
    watched_by: str | None
    staging: Staging | None
    request: dict[str, Any] | None
    node: int | None  # Its number, if it is one machine's part of a job on several.
    staged: Staged | None = None
    progress: Progress = field(default_factory=Progress)
    after: set[str] = field(default_factory=set)  # The jobs that have yet to succeed.
    first_polled: float = math.inf  # By its parent.
    runner: socket.socket | None = None
    forkserver: Forkserver | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # Only while it runs.
    false_starts: int = 0
    released: bool = False  # Whether the scheduler that it was handed to is done with it.

    @classmethod
    def of(cls, folder: JobFolder, queue_entry: QueueEntry) -> QueuedJob:
        watcher = queue_entry.parent if queue_entry.submit_context.watched else None
        arrived, pool, parent = queue_entry.arrived, queue_entry.pool, queue_entry.parent
        node = (
            queue_entry.submit_context.rendezvous.node
            if queue_entry.submit_context.rendezvous
            else None
        )
        facts = arrived, pool, parent, watcher, queue_entry.staging, queue_entry.request, node
        return cls(folder.record(), folder, *facts)

    @property
    def nodes_here(self) -> int:
        return self.record.spec.node_count if self.node is None else 1

    @property
    def ready(self) -> bool:
        """Whether resources are all that it lacks."""
        return not self.after and (self.staged is not None or not self.staging)

    @property
    def need(self) -> Need:
        record = self.record
        return Need.of(record.spec, self.pool)._replace(
            resources=self.progress.resources(record.spec).times(self.nodes_here),
            parent=self.parent,
            group=record.group,
            parallel=record.parallel,
        )

    def forkserver_key(self, modules: list[str] | None, blobs: str) -> ForkserverKey:
        """The forkserver for a start with these modules imported, or with None for a cold one."""
        spec, call = self.record.spec, None if modules is None else self.record.call
        python, environment = call and call.python, self.environment
        if call and self.staging and self.staging.runtime_bundle:
            # Another Python than the submitter's has its own libraries, and none of the project.
            if self.staging.engine or call.library_path is None or not self.record.code.copied:
                return self.forkserver_key(None, blobs)
            assert self.staged and self.staged.python
            python = [self.staged.python, *call.python[1:]]
            environment = {**environment, "PYTHONPATH": self.staging.runtime_bundle}
            call = call._replace(path=(), library_path=())
        made = forkserver_key(spec, python, environment, len(self.pool.cores))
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
        limited = spec.resources.memory_limit and not self.pool.allocated
        return made._replace(python=(*scope(), *made.python)) if limited else made

    @property
    def keep_warm(self) -> float:
        keep = self.record.spec.keep_warm
        return KEEP_WARM if keep is None else keep
