"""Which trial comes next, as a pure function of those so far."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from farside.tuning.ledger import Run, ranked
from farside.tuning.space import Space, Span

SEARCHES = ("grid", "random", "tpe", "hyperband")
FEWEST_TO_JUDGE = 5  # Trials that must have ended before a median or a share means anything.


class Rung(NamedTuple):
    trials: int
    resource: Fraction


def brackets(most: float, eta: int) -> list[list[Rung]]:
    """Algorithm 1 of Li et al., arXiv:1603.06560. In floats, log(243, 3) is less than 5."""
    top = next(s for s in itertools.count() if eta ** (s + 1) > most)
    return [
        [Rung(first // eta**i, Fraction(most) / eta ** (s - i)) for i in range(s + 1)]
        for s in range(top, -1, -1)
        for first in [math.ceil(Fraction((top + 1) * eta**s, s + 1))]
    ]


class Proposal(NamedTuple):
    key: str
    given: Mapping[str, Any] = {}  # The other parameters are to be sampled.
    after: int | None = None


@dataclass(frozen=True)
class Search:
    """What to try, and when to stop."""

    space: Space
    metric: str
    minimize: bool
    kind: str
    trials: int | None
    seed: int
    parallel: int
    resource: tuple[str, float] | None = None
    eta: int = 3
    prune: bool = False
    goal: float | None = None
    max_failures: float | None = None
    budget: float | None = None

    def _axes(self) -> list[Sequence[Any]]:
        return [
            range(int(each.low), int(each.high) + 1) if isinstance(each, Span) else each
            for each in self.space.values()
        ]

    @property
    def size(self) -> int:
        """The most trials that it runs."""
        if self.resource:
            whole = sum(
                rung.trials for each in brackets(self.resource[1], self.eta) for rung in each
            )
        else:
            whole = math.prod(map(len, self._axes())) if self.kind == "grid" else self.trials or 0
        return min(whole, self.trials or whole)

    def propose(self, runs: Sequence[Run]) -> Proposal | None:
        """None if there is no more to try, or none until a trial ends."""
        if (number := len(runs)) >= self.size:
            return None
        if self.resource:
            return next(self._hyperband({run.key: run for run in runs}, *self.resource), None)
        given, rest = dict[str, Any](), number
        for name, axis in reversed([*zip(self.space, self._axes())] if self.kind == "grid" else []):
            rest, place = divmod(rest, len(axis))
            given[name] = axis[place]
        return Proposal(str(number), given)

    def _hyperband(self, runs: Mapping[str, Run], name: str, most: float) -> Iterator[Proposal]:
        """While a bracket waits for a rung to end, the next ones go ahead."""
        for bracket, rungs in enumerate(brackets(most, self.eta)):
            below: list[Run] = []
            for level, (count, exact) in enumerate(rungs):
                amount = {name: math.floor(exact) if isinstance(most, int) else float(exact)}
                best = ranked(below, self.minimize)[:count]
                keys = [f"{bracket}.{level}.{n}" for n in range(len(best) if level else count)]
                for key, old in itertools.zip_longest(keys, best):
                    if key not in runs:
                        given = {**(old.arguments if old else {}), **amount}
                        yield Proposal(key, given, old.trial if old else None)
                below = [runs[key] for key in keys if key in runs and runs[key].status]
                if len(below) < len(keys):
                    break

    def reached_goal(self, runs: Sequence[Run]) -> bool:
        goal, values = self.goal, (run.value for run in runs if run.value is not None)
        return goal is not None and any(v <= goal if self.minimize else v >= goal for v in values)

    def fails_too_often(self, runs: Sequence[Run]) -> str | None:
        """One with no value has failed, one that was pruned has not, and others do not count."""
        ended = [run for run in runs if run.failed or run.pruned or run.value is not None]
        failed = sum(run.failed for run in ended)
        if self.max_failures is None or len(ended) < FEWEST_TO_JUDGE:
            return None
        return f"{failed} of {len(ended)}" if failed / len(ended) > self.max_failures else None

    def all_rlimits(self, runs: Sequence[Run]) -> list[float]:
        """Budgets for the next trial, with which all together cannot pass the sweep's: its share
        of what is left, and all of that. None, if it would not pay for the dearest trial so far."""
        live = [run for run in runs if not run.status]
        costs = [0, *(ending.usage.cost for run in runs if (ending := run.ending))]
        free = (self.budget or 0) - sum(costs) - sum(run.budget or 0 for run in live)
        places = max(1, min(self.parallel - len(live), self.size - len(runs)))
        share = min(free, max(free / places, 1.25 * max(costs)))
        amounts = (math.floor(amount * 1e6) / 1e6 for amount in (share, free))
        return [amount for amount in amounts if amount > max(costs)]
