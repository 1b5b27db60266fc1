"""A job's place in one machine's queue. It holds the job's environment, and goes when it ends."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from farside.model.record import FORMAT, check_format
from farside.model.stored import from_fields, from_values, to_fields
from farside.node.agent.shares import Pool
from farside.node.runner.launch import Rendezvous, SubmitContext
from farside.state.files import read_json
from farside.state.staging_spec import Staging


class QueueEntry(NamedTuple):
    """What a submitter tells the agent of a job, beyond the job's record."""

    arrived: int  # Nanoseconds since the epoch.
    pool: Pool
    submit_context: SubmitContext
    grace: float  # Seconds between asking the job to stop and killing it.
    parent: str | None  # The job that submitted this one.
    staging: Staging | None = None
    request: dict[str, Any] | None = None  # What to ask of a cluster's scheduler.

    def environment(self) -> dict[str, str]:
        """The job's variables. Call this on the machine that runs the job.

        In a cluster's allocation they are the allocation's own, with the job's secrets added.
        """
        submitted = self.submit_context.environment
        if not self.request:
            return dict(submitted)
        secrets = {name: submitted[name] for name in self.request["secrets"]}
        return {**os.environ, **secrets}

    def public_environment(self) -> dict[str, str]:
        """The job's variables less its secrets, for a scheduler, which keeps what it is given."""
        secrets = self.request["secrets"] if self.request else ()
        submitted = self.submit_context.environment
        return {name: value for name, value in submitted.items() if name not in secrets}

    def to_json(self) -> dict[str, Any]:
        context = to_fields(self.submit_context)
        return {
            "format": FORMAT,
            **to_fields(self),
            "pool": to_fields(self.pool),
            "surroundings": {name: value for name, value in context.items() if value is not None},
            "staging": self.staging.to_json() if self.staging else None,
        }

    @classmethod
    def read(cls, path: str) -> QueueEntry:
        data = check_format(read_json(path), "A job's queue entry")
        data["pool"] = Pool.from_json(data["pool"])
        context = from_fields(SubmitContext, data["surroundings"])
        if context.rendezvous:
            context = context._replace(rendezvous=from_values(Rendezvous, context.rendezvous))
        data["surroundings"] = context
        if data.get("staging"):
            data["staging"] = Staging.from_json(data["staging"])
        return from_fields(cls, data)
