"""What the agent knows of one job in its queue."""

from __future__ import annotations

import math
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from farside.model.record import Call, Record
from farside.node.agent.forkserver_key import BARE_PYTHON, ForkserverKey, forkserver_key
from farside.node.agent.forkserver_pool import Forkserver
from farside.node.agent.memory_enforcement import scope_prefix
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.shares import Need, Pool
from farside.node.runner.launch import code_variables
from farside.node.script.decision import (
    job_may_start_warm,
    script_command,
    variables_allow_warm_start,
)
from farside.state.job_folder import JobFolder, Progress
from farside.state.staging_spec import Staged, Staging

KEEP_WARM = 300.0  # Seconds for which a job's forkserver stays, unless the job says otherwise.


@dataclass(eq=False, repr=False)
class QueuedJob:
    """An unfinished job: its record, part of its queue entry, and how far it has come."""

    record: Record
    folder: JobFolder
    arrived: int  # Nanoseconds since the epoch.
    pool: Pool
    parent: str | None  # The job that submitted it, or failing that one that waits for it.
    watched_by: str | None  # The job that submitted it, if that waits for it as for a plain call.
    staging: Staging | None
    request: dict[str, Any] | None  # What to ask of a cluster's scheduler.
    node: int | None  # Its number, if it is one machine's part of a job on several.
    staged: Staged | None = None
    progress: Progress = field(default_factory=Progress)
    after: set[str] = field(default_factory=set)  # The jobs that have yet to succeed.
    first_polled: float = math.inf  # When its parent first asked about it.
    runner: socket.socket | None = None  # A connection that closes when its runner is done.
    forkserver: Forkserver | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # Only while it runs.
    false_starts: int = 0  # Runners that have died before they claimed this attempt.
    released: bool = False  # Whether the scheduler that it was handed to is done with it.

    @classmethod
    def of(cls, folder: JobFolder, queue_entry: QueueEntry) -> QueuedJob:
        context = queue_entry.submit_context
        return cls(
            record=folder.record(),
            folder=folder,
            arrived=queue_entry.arrived,
            pool=queue_entry.pool,
            parent=queue_entry.parent,
            watched_by=queue_entry.parent if context.watched else None,
            staging=queue_entry.staging,
            request=queue_entry.request,
            node=context.rendezvous.node if context.rendezvous else None,
        )

    def seconds_in_queue(self) -> float:
        return max(0, time.time() - self.arrived / 1e9)

    @property
    def nodes_here(self) -> int:
        """How many of the job's nodes this machine plays."""
        return self.record.spec.node_count if self.node is None else 1

    @property
    def ready(self) -> bool:
        """Whether resources are all that it lacks."""
        is_set_up = self.staged is not None or not self.staging
        return is_set_up and not self.after

    @property
    def need(self) -> Need:
        """What its current attempt asks of this machine."""
        record = self.record
        return Need.of(record.spec, self.pool)._replace(
            resources=self.progress.resources(record.spec).times(self.nodes_here),
            parent=self.parent,
            group=record.group,
            parallel=record.parallel,
        )

    @property
    def keep_warm(self) -> float:
        """For how many seconds its forkserver is to stay."""
        seconds = self.record.spec.keep_warm
        return KEEP_WARM if seconds is None else seconds

    def forkserver_key(self, modules: list[str] | None, blobs: str) -> ForkserverKey:
        """The forkserver for a start with these modules imported, or with None for a cold one."""
        call = self.record.call
        if modules is None:
            key = ForkserverKey(BARE_PYTHON)
        elif call:
            key = self._key_for_call(call, modules, blobs)
        else:
            key = self._key_for_script(blobs) or ForkserverKey(BARE_PYTHON)
        if self.record.spec.resources.memory_limit and not self.pool.allocated:
            return key._replace(python=(*scope_prefix(), *key.python))
        return key

    def _key_for_call(self, call: Call, modules: list[str], blobs: str) -> ForkserverKey:
        """The key of a warm forkserver for a function, or of a bare one if it must start cold."""
        python = call.python
        environment = self.environment
        library_path = call.library_path or call.path
        preloads_project = call.library_path is None

        if self.staging and self.staging.runtime_bundle:
            # Another Python than the submitter's has its own libraries, and none of the project.
            if self.staging.engine or preloads_project or not self.record.code.copied:
                return ForkserverKey(BARE_PYTHON)
            assert self.staged and self.staged.python
            python = [self.staged.python, *call.python[1:]]
            python_path = filter(None, [self.staging.runtime_bundle, environment.get("PYTHONPATH")])
            environment = {**environment, "PYTHONPATH": os.pathsep.join(python_path)}
            library_path = ()

        key = forkserver_key(self.record.spec, python, environment, len(self.pool.cores))
        if key.environment is None:
            return key
        variables = key.environment
        if preloads_project:  # Then it imports frozen code, and serves only that.
            variables = variables.union(code_variables(blobs, self.record.code).items())
        return key._replace(
            environment=variables,
            library_path=tuple(library_path),
            libraries=frozenset(module.partition(".")[0] for module in modules),
            cores=self.pool.cores,
        )

    def _key_for_script(self, blobs: str) -> ForkserverKey | None:
        """The key of a warm forkserver for a command. None if it must start cold."""
        record = self.record
        command = script_command(record.command or [""])
        in_container = bool(self.staging and self.staging.engine)
        if not command or not job_may_start_warm(
            record, in_container=in_container, in_allocation=self.pool.allocated
        ):
            return None
        from farside.node.script import plan

        given = {**self.environment, **record.spec.env}
        python_path = given.get("PYTHONPATH", "")
        bundle = self.staging.runtime_bundle if self.staging else None
        staged_python = self.staged.python if self.staged else None
        python = plan.python_of(record, command, given.get("PATH", ""), staged_python)
        if not python:
            return None
        key = forkserver_key(record.spec, [python], self.environment, len(self.pool.cores))
        if key.environment is None or not variables_allow_warm_start(dict(key.environment)):
            return None
        libraries = plan.libraries_of(record, command, python_path, blobs)
        if not libraries:
            return None
        return key._replace(
            library_path=plan.library_folders(record, bundle, python_path),
            cores=self.pool.cores,
            script_imports=libraries,
        )
