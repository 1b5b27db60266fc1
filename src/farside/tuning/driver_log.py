"""The lines that a driver writes in its log."""

from __future__ import annotations

from collections.abc import Sequence

from farside.model.status import Status
from farside.model.units import count_of, format_cost
from farside.tuning.ledger import Run, costs_of, format_params


def trial_line(run: Run, metric: str) -> str:
    """A trial that has ended, with its parameters, and its value or else how it ended."""
    if run.value is not None:
        outcome = f"{metric} {run.value:.6g}"
    else:
        assert run.ending is not None
        outcome = _describe(run.ending)
    return f"trial {run.trial} ({run.job}) {format_params(run.arguments)}: {outcome}"


def _describe(ending: Status) -> str:
    """The state and the message, without saying the same twice as in "cancelled. Cancelled."."""
    only_repeats_state = ending.message.lower() == f"{ending.state}."
    if only_repeats_state:
        return ending.headline
    return f"{ending.headline}. {ending.message}"


def summary_line(runs: Sequence[Run], stop_reason: str | None) -> str:
    """How many trials ran and failed, what they cost, and why there were no more."""
    failed = [run for run in runs if run.failed]
    line = f"{count_of(len(runs), 'trial')}, {len(failed)} failed"
    if cost := sum(costs_of(runs)):
        line += f", for {format_cost(cost)}"
    if stop_reason:
        line += f"; stopped early, since {stop_reason}"
    return line
