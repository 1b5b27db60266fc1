"""A sweep's only state: rows that its driver adds to its own metrics, which every target relays.

A row names a trial, and some of its fields; later rows win.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from farside.model.status import Status
from farside.model.stored import from_fields

DRIVER = {"farside.sweep": "driver"}  # Labels.
MINIMIZE, MAXIMIZE = "farside.minimize", "farside.maximize"
OF_SWEEP = "sweep"

Row = Mapping[str, Any]


@dataclass
class Run:
    """What is known of one trial. Its first row is written before its job is made."""

    trial: int
    job: str
    params: str  # As Python writes them, which unlike JSON keeps a tuple.
    key: str  # Its place in the search.
    after: int | None = None  # The trial that it continues.
    budget: float | None = None
    submitted: float = 0  # When its target was known to have it.
    placed: dict[str, Any] | None = None  # What else a client needs to follow it.
    pruned: bool = False
    status: dict[str, Any] | None = None
    value: float | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(ast.literal_eval(self.params))

    @property
    def ending(self) -> Status | None:
        return Status.from_json(self.status) if self.status else None

    @property
    def failed(self) -> bool:
        return (
            self.value is None and self.status is not None and self.status["state"] != "cancelled"
        )


def runs_of(rows: Iterable[Row]) -> list[Run]:
    merged: dict[int, dict[str, Any]] = {}
    for row in rows:
        merged.setdefault(row["trial"], {}).update(row)
    return [
        from_fields(Run, merged[number]) for number in sorted(merged) if "job" in merged[number]
    ]


def ranked(runs: Iterable[Run], minimize: bool) -> list[Run]:
    """Those that have a value, from the best on. Of equals, the earlier comes first."""
    valued = (run for run in runs if run.value is not None)
    return sorted(valued, key=lambda run: ((run.value or 0) * (1 if minimize else -1), run.trial))


def spelt(params: dict[str, Any]) -> str:
    return " ".join(
        f"{n}={v:.4g}" if isinstance(v, float) else f"{n}={v}" for n, v in params.items()
    )
