"""Which trial comes next, and what it may spend, as a pure function of the trials so far."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from farside.tuning.ledger import Run, costs_of, ranked
from farside.tuning.space import Space, Span

SEARCHES = ("grid", "random", "tpe", "hyperband")
FEWEST_TO_JUDGE = 5  # Trials that must have ended before a median or a share means anything.

_COST_HEADROOM = 1.25  # If it can, a trial is given this many times the cost of the dearest so far.
_MICRODOLLARS = 1e6  # In a dollar. A trial's budget is rounded down to whole ones.


class Rung(NamedTuple):
    """One round of a hyperband bracket: how many trials it has, and the resource of each."""

    trials: int
    resource: Fraction


def brackets(max_resource: float, eta: int) -> list[list[Rung]]:
    """The rungs of each of hyperband's brackets, by Algorithm 1 of Li et al., arXiv:1603.06560.

    `s` and `s_max` are the paper's. The arithmetic is exact, since in floats log(243, 3) is less
    than 5.
    """
    s_max = 0
    while eta ** (s_max + 1) <= max_resource:
        s_max += 1

    all_brackets = []
    for s in range(s_max, -1, -1):  # The bracket's number of promotions.
        first_trials = math.ceil(Fraction((s_max + 1) * eta**s, s + 1))
        rungs = []
        for level in range(s + 1):
            trials = first_trials // eta**level
            resource = Fraction(max_resource) / eta ** (s - level)
            rungs.append(Rung(trials, resource))
        all_brackets.append(rungs)
    return all_brackets


class Proposal(NamedTuple):
    """What a search has settled about its next trial."""

    key: str  # Its place in the search.
    fixed_params: Mapping[str, Any] = {}  # The other parameters are to be sampled.
    after: int | None = None  # The trial that it continues.


class FailureCount(NamedTuple):
    """How many trials have failed, out of those that count."""

    failed: int
    out_of: int


@dataclass(frozen=True)
class Search:
    """What to try, and when to stop. Most fields are the keywords of `sweep`."""

    space: Space
    metric: str
    minimize: bool
    kind: str  # One of SEARCHES.
    trials: int | None
    seed: int
    parallel: int
    resource: tuple[str, float] | None = None  # Hyperband's: a parameter, and its greatest value.
    eta: int = 3
    prune: bool = False
    goal: float | None = None
    max_failures: float | None = None
    budget: float | None = None  # For all trials together. None on a target that costs nothing.

    @property
    def max_trials(self) -> int:
        """The most trials that it runs."""
        if self.resource:
            _, max_resource = self.resource
            rungs = itertools.chain.from_iterable(brackets(max_resource, self.eta))
            whole_search = sum(rung.trials for rung in rungs)
        elif self.kind == "grid":
            whole_search = math.prod(len(axis) for axis in self._grid_axes().values())
        else:
            return self.trials or 0
        return min(whole_search, self.trials) if self.trials else whole_search

    def propose(self, runs: Sequence[Run]) -> Proposal | None:
        """The next trial. None if there is no more to try, or none until a trial ends."""
        number = len(runs)
        if number >= self.max_trials:
            return None
        if self.resource:
            return next(self._hyperband_proposals(runs), None)
        if self.kind == "grid":
            return Proposal(key=str(number), fixed_params=self._grid_point(number))
        return Proposal(key=str(number))

    def _grid_axes(self) -> dict[str, Sequence[Any]]:
        """All the values of each parameter. A grid's only spans are of whole numbers."""
        axes: dict[str, Sequence[Any]] = {}
        for name, values in self.space.items():
            if isinstance(values, Span):
                axes[name] = range(int(values.low), int(values.high) + 1)
            else:
                axes[name] = values
        return axes

    def _grid_point(self, number: int) -> dict[str, Any]:
        """The parameters of a grid's trial. The last parameter varies fastest."""
        params = {}
        rest = number
        for name, axis in reversed(self._grid_axes().items()):
            rest, index = divmod(rest, len(axis))
            params[name] = axis[index]
        return params

    def _hyperband_proposals(self, runs: Sequence[Run]) -> Iterator[Proposal]:
        """The trials that could start now. While a bracket waits, the next ones go ahead."""
        assert self.resource
        name, max_resource = self.resource
        runs_by_key = {run.key: run for run in runs}
        for bracket, rungs in enumerate(brackets(max_resource, self.eta)):
            ended: list[Run] = []  # In the rung below.
            for level, rung in enumerate(rungs):
                amount = _rounded_like(max_resource, rung.resource)
                promoted = ranked(ended, self.minimize)[: rung.trials]
                count = rung.trials if level == 0 else len(promoted)
                keys = [f"{bracket}.{level}.{place}" for place in range(count)]
                for key, predecessor in itertools.zip_longest(keys, promoted):
                    if key not in runs_by_key:
                        yield _hyperband_proposal(key, {name: amount}, predecessor)

                drawn = [runs_by_key[key] for key in keys if key in runs_by_key]
                ended = [run for run in drawn if run.status]
                if len(ended) < len(keys):
                    break  # The next rung waits for the whole of this one.

    def reached_goal(self, runs: Sequence[Run]) -> bool:
        goal = self.goal
        if goal is None:
            return False
        values = (run.value for run in runs if run.value is not None)
        if self.minimize:
            return any(value <= goal for value in values)
        return any(value >= goal for value in values)

    def excess_failures(self, runs: Sequence[Run]) -> FailureCount | None:
        """The count of failed trials, if their share is above `max_failures`.

        One with no value has failed, one that was pruned has not, and others that were cancelled
        or have not ended do not count.
        """
        if self.max_failures is None:
            return None
        counted = [run for run in runs if run.failed or run.pruned or run.value is not None]
        if len(counted) < FEWEST_TO_JUDGE:
            return None
        failed = [run for run in counted if run.failed]
        if len(failed) / len(counted) > self.max_failures:
            return FailureCount(failed=len(failed), out_of=len(counted))
        return None

    def budgets_to_try(self, runs: Sequence[Run]) -> list[float]:
        """Budgets for the next trial, with which all trials together cannot pass the sweep's.

        The first is its share of what is neither spent nor promised. The second is all of that,
        in case the share starts no machine. One that would not pay for the dearest trial so far is
        left out.
        """
        live = [run for run in runs if not run.status]
        costs = costs_of(runs)
        promised = sum(run.budget or 0 for run in live)
        available = (self.budget or 0) - sum(costs) - promised
        dearest = max([0, *costs])

        free_places = self.parallel - len(live)
        trials_to_come = self.max_trials - len(runs)
        sharers = max(1, min(free_places, trials_to_come))
        share = max(available / sharers, _COST_HEADROOM * dearest)
        share = min(share, available)

        budgets = [_round_down(share), _round_down(available)]
        return [budget for budget in budgets if budget > dearest]


def _rounded_like(max_resource: float, resource: Fraction) -> float:
    """A rung's resource as a trial gets it: rounded down to an int, if the user gave an int."""
    return math.floor(resource) if isinstance(max_resource, int) else float(resource)


def _hyperband_proposal(key: str, resource: dict[str, float], predecessor: Run | None) -> Proposal:
    """A trial with that resource, and with the other parameters of any predecessor."""
    if predecessor is None:
        return Proposal(key=key, fixed_params=resource)
    params = {**predecessor.arguments, **resource}
    return Proposal(key=key, fixed_params=params, after=predecessor.trial)


def _round_down(dollars: float) -> float:
    return math.floor(dollars * _MICRODOLLARS) / _MICRODOLLARS
