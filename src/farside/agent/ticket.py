"""A job's place in one machine's queue. It holds the job's environment, and goes when it ends."""

from __future__ import annotations

from typing import Any, NamedTuple

from farside.agent.admission import Pool
from farside.agent.gpus import Gpu
from farside.model.record import FORMAT, check_format
from farside.runner.files import read_json
from farside.runner.launch import Surroundings
from farside.runner.stage import Staging


class Ticket(NamedTuple):
    arrived: int  # Nanoseconds since the epoch.
    pool: Pool
    surroundings: Surroundings
    grace: float
    parent: str | None  # The job that submitted this one.
    staging: Staging | None = None

    def to_json(self) -> dict[str, Any]:
        parts = {"pool": self.pool._asdict(), "surroundings": self.surroundings._asdict()}
        staging = self.staging and self.staging.to_json()
        return {"format": FORMAT, **self._asdict(), **parts, "staging": staging}

    @classmethod
    def read(cls, path: str) -> Ticket:
        data = check_format(read_json(path), "A job's ticket")
        pool = data["pool"]
        gpus = tuple(Gpu(*gpu) for gpu in pool["gpus"])
        data["pool"] = Pool(pool["cpus"], pool["memory"], tuple(pool["cores"]), gpus)
        data["surroundings"] = Surroundings(**data["surroundings"])
        data["staging"] = data.get("staging") and Staging.from_json(data["staging"])
        return cls(**data)
