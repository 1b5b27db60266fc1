"""A job's place in one machine's queue. It holds the job's environment, and goes when it ends."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from farside.model.record import FORMAT, check_format
from farside.model.stored import from_fields, from_values
from farside.node.agent.allocation import Pool
from farside.node.runner.launch import Muster, Surroundings
from farside.state.files import read_json
from farside.state.staging_spec import Staging


class Ticket(NamedTuple):
    arrived: int  # Nanoseconds since the epoch.
    pool: Pool
    surroundings: Surroundings
    grace: float
    parent: str | None  # The job that submitted this one.
    staging: Staging | None = None
    request: dict[str, Any] | None = None  # What to ask of a cluster's scheduler.

    def environment(self) -> dict[str, str]:
        """On the machine that runs the job. In an allocation, it starts from that one's own."""
        given = self.surroundings.environment
        if not self.request:
            return dict(given)
        own = dict(os.environ)
        if "SLURM_JOB_NAME" in own:
            # Under any other name, Lightning takes Slurm's one task for all the ranks that there
            # are to be, and names its folders after Slurm's job.
            own["SLURM_JOB_NAME"] = "interactive"
        return {**own, **{name: given[name] for name in self.request["secrets"]}}

    def public_environment(self) -> dict[str, str]:
        """For a scheduler, which keeps what it is given."""
        secrets = self.request["secrets"] if self.request else ()
        return {n: value for n, value in self.surroundings.environment.items() if n not in secrets}

    def to_json(self) -> dict[str, Any]:
        around = {n: value for n, value in self.surroundings._asdict().items() if value is not None}
        parts = {"pool": self.pool._asdict(), "surroundings": around}
        staging = self.staging and self.staging.to_json()
        return {"format": FORMAT, **self._asdict(), **parts, "staging": staging}

    @classmethod
    def read(cls, path: str) -> Ticket:
        data = check_format(read_json(path), "A job's ticket")
        data["pool"] = Pool.from_json(data["pool"])
        around = from_fields(Surroundings, data["surroundings"])
        data["surroundings"] = around._replace(
            muster=around.muster and from_values(Muster, around.muster)
        )
        data["staging"] = data.get("staging") and Staging.from_json(data["staging"])
        return from_fields(cls, data)
