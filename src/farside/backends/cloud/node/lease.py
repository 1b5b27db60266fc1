"""The terms on which a machine is rented, and which jobs it may take under them."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from farside.backends.cloud.node.bucket_queue import WorkItem

CLOSING_TIME = 120.0  # Seconds before a machine's deadline that are kept for storing and leaving.
LEAST_BILLED = 60.0  # Seconds that a cloud charges for, however soon a machine ends.


class Lease(NamedTuple):
    """A rented machine's price and deadline. The machine and its submitter both have it."""

    price: float  # USD an hour.
    spot: bool
    lifetime: float  # Seconds from `born`.
    disk: int
    job: str  # The one that it was rented for.
    attempt: int
    born: float = 0  # When it was ordered or, on the machine itself, when it booted.

    @property
    def time_left(self) -> float:
        """The seconds that jobs can still have."""
        return self.born + self.lifetime - CLOSING_TIME - time.time()

    def cost_of(self, seconds: float) -> float:
        return seconds * self.price / 3600

    def is_for(self, work_item: WorkItem, served: int) -> bool:
        """Whether its deadline was set for this attempt, when it has `served` so many.

        With no `timeout` it was set for the job's whole budget, and so for the retries too.
        """
        retries = 0 if work_item.spec.timeout else work_item.attempt - self.attempt
        return work_item.job == self.job and served <= retries

    def can_finish(self, work_item: WorkItem) -> bool:
        """Whether it suits an attempt that it was not rented for, and will outlast that."""
        spec = work_item.spec
        if self.spot and not spec.spot:
            return False
        if self.price > (spec.max_price or math.inf):
            return False
        if (spec.disk or 0) > self.disk:
            return False
        return work_item.longest_run(self.price) + work_item.grace <= self.time_left
