"""A trial that its driver is following, and the value that its metrics give it."""

from __future__ import annotations

import math
from typing import Any

from farside.client.handle import Handle
from farside.model.record import Record
from farside.node.distributed.rank_env import is_torchrun
from farside.state.files import json_lines
from farside.state.job_folder import METRICS, in_attempt
from farside.tuning.ledger import Run
from farside.tuning.scoring import as_number

_MOST_NAMES_LISTED = 10


def _has_ranks(record: Record) -> bool:
    return record.spec.distributed or is_torchrun(record.command or ())


class LiveTrial:
    """A submitted trial whose ending is not yet in the ledger. Each report of it is read once."""

    def __init__(self, run: Run, handle: Handle, metric: str) -> None:
        self.run = run
        self.handle = handle
        self._metric = metric
        self._reported_names: set[str] = set()
        # How far its metrics have been read.
        self._attempt = 1
        self._offset = 0

    def read_metrics(self, last_attempt: int) -> None:
        """Add the metric's new values to the run's curve. Of several ranks, only rank 0 counts."""
        has_ranks = _has_ranks(self.handle.record)  # Else a `rank` is the user's own figure.
        for attempt in range(self._attempt, last_attempt + 1):
            for report in json_lines(self._read_new_lines(attempt)):
                is_of_other_rank = has_ranks and report.get("rank")
                if not is_of_other_rank:
                    self._add(report)

    def _read_new_lines(self, attempt: int) -> bytes:
        offset = self._offset if attempt == self._attempt else 0
        data = self.handle.read(in_attempt(attempt, METRICS), offset)
        if not self.handle.final:  # The last line may be half written.
            data = data[: data.rfind(b"\n") + 1]
        self._attempt = attempt
        self._offset = offset + len(data)
        return data

    def _add(self, report: dict[str, Any]) -> None:
        """Add one report to the curve. One with no `step` of its own follows the last."""
        self._reported_names.update(report)
        if self._metric not in report:
            return
        curve = self.run.curve
        value = as_number(report[self._metric])
        step = report.get("step")
        if not isinstance(step, int) or step < 0:
            last_step = curve[-1][0] if curve else -1
            step = last_step + 1
        curve.append((step, math.nan if value is None else value))

    def value(self) -> float | None:
        """The metric's last value so far. None if it has none, or if that is not finite."""
        if not self.run.curve:
            return None
        _, last_value = self.run.curve[-1]
        return last_value if math.isfinite(last_value) else None

    def why_no_value(self) -> str:
        """Why `value` is None, as part of a sentence."""
        if self.run.curve:
            return f"its last {self._metric} is not one finite number"
        reason = f"it neither reported nor returned {self._metric}"
        if other_names := ", ".join(sorted(self._reported_names)[:_MOST_NAMES_LISTED]):
            reason += f", only {other_names}"
        return reason
