"""Optuna's part: sampling, pruning, and a study that its own tools can open."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from farside.state.files import discard
from farside.tuning.ledger import Run
from farside.tuning.searches import FEWEST_TO_JUDGE, Proposal, Search
from farside.tuning.space import Span

JOURNAL = "study.log"


def _label(value: Any) -> Any:
    """Optuna's choices are scalars."""
    return value if value is None or isinstance(value, (int, float, str)) else repr(value)


def _labeller(values: Span | Sequence[Any]) -> Callable[[Any], Any]:
    """Optuna would take 1, 1.0 and True for one choice."""
    merges = len(set(map(_label, values))) < len(set(map(repr, values)))
    return repr if merges and not isinstance(values, Span) else _label


def _distribution(values: Span | Sequence[Any]) -> BaseDistribution:
    if not isinstance(values, Span):
        return CategoricalDistribution(list(map(_labeller(values), values)))
    if values.kind == "integers":
        return IntDistribution(int(values.low), int(values.high))
    return FloatDistribution(values.low, values.high, log=values.kind == "loguniform")


class Study:
    """Each driver makes it anew from the ledger, so a kill cannot leave the two at odds."""

    def __init__(self, search: Search, name: str, folder: str, runs: Sequence[Run]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        for path in (f"{folder}/{JOURNAL}", f"{folder}/{JOURNAL}.lock"):
            discard(path)
        self._search = search
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(f"{folder}/{JOURNAL}")),
            study_name=name,
            direction="minimize" if search.minimize else "maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=FEWEST_TO_JUDGE),
        )
        self._distributions = {name: _distribution(each) for name, each in search.space.items()}
        self._labels = {name: _labeller(each) for name, each in search.space.items()}
        self._open: dict[int, optuna.Trial] = {}
        self._steps: dict[int, set[int]] = {}
        for run in runs:
            self.ask(Proposal(run.key, run.arguments), run.job)
            if run.status:
                self.tell(run)

    def ask(self, proposal: Proposal, job: str) -> dict[str, Any]:
        """The next trial's parameters. What is drawn depends on its key, not on its turn."""
        space, given = self._search.space, proposal.given
        seed = random.Random(f"{self._search.seed} {proposal.key}").getrandbits(32)
        self._study.sampler = (
            optuna.samplers.TPESampler(seed=seed, constant_liar=True)
            if self._search.kind == "tpe"
            else optuna.samplers.RandomSampler(seed=seed)
        )
        further = {name: value for name, value in given.items() if name not in space}
        fixed = {name: self._labels[name](given[name]) for name in space if name in given}
        self._study.enqueue_trial(fixed, {"job": job, **further})
        trial = self._study.ask(self._distributions)
        self._open[trial.number] = trial
        return {**self._values(trial.params), **given}

    def _values(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: drawn[name]
            if isinstance(values, Span)
            else next(value for value in values if self._labels[name](value) == drawn[name])
            for name, values in self._search.space.items()
        }

    def _report(self, run: Run) -> bool:
        """Whether there was a new step."""
        known = self._steps.setdefault(run.trial, set())
        new = {step: value for step, value in run.curve if step not in known}
        for step, value in new.items():
            self._open[run.trial].report(value, step)
        known.update(new)
        return bool(new)

    def lags(self, run: Run) -> bool:
        """Whether its best so far is worse than the median of finished trials at its step."""
        return self._report(run) and self._open[run.trial].should_prune()

    def tell(self, run: Run) -> None:
        self._report(run)
        without = TrialState.PRUNED if run.pruned else TrialState.FAIL
        state = without if run.value is None else TrialState.COMPLETE
        self._study.tell(self._open.pop(run.trial), run.value, state)
        del self._steps[run.trial]
