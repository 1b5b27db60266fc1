"""A job's place in one machine's queue. It holds the job's environment, and goes when it ends."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from farside.model.record import FORMAT, check_format
from farside.model.stored import from_fields, from_values, to_fields
from farside.node.agent.allocation import Pool
from farside.node.runner.launch import Rendezvous, SubmitContext
from farside.state.files import read_json
from farside.state.staging_spec import Staging


class QueueEntry(NamedTuple):
    arrived: int  # Nanoseconds since the epoch.
    pool: Pool
    submit_context: SubmitContext
    grace: float
    parent: str | None  # The job that submitted this one.
    staging: Staging | None = None
    request: dict[str, Any] | None = None  # What to ask of a cluster's scheduler.

    def environment(self) -> dict[str, str]:
        """On the machine that runs the job. In an allocation, it starts from that one's own."""
        given = self.submit_context.environment
        if not self.request:
            return dict(given)
        return {**os.environ, **{name: given[name] for name in self.request["secrets"]}}

    def public_environment(self) -> dict[str, str]:
        """For a scheduler, which keeps what it is given."""
        secrets = self.request["secrets"] if self.request else ()
        return {
            n: value for n, value in self.submit_context.environment.items() if n not in secrets
        }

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
        data = check_format(read_json(path), "A job's ticket")
        data["pool"] = Pool.from_json(data["pool"])
        around = from_fields(SubmitContext, data["surroundings"])
        data["surroundings"] = around._replace(
            rendezvous=around.rendezvous and from_values(Rendezvous, around.rendezvous)
        )
        data["staging"] = data.get("staging") and Staging.from_json(data["staging"])
        return from_fields(cls, data)
