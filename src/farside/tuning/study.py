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


def _as_scalar(value: Any) -> Any:
    """A value as one of Optuna's choices, which are scalars."""
    if value is None or isinstance(value, (int, float, str)):
        return value
    return repr(value)


def _encoder_for(values: Span | Sequence[Any]) -> Callable[[Any], Any]:
    """The function that gives what Optuna knows each of a parameter's values by."""
    if isinstance(values, Span):
        return _as_scalar
    distinct_choices = {repr(value) for value in values}
    distinct_scalars = {_as_scalar(value) for value in values}
    if len(distinct_scalars) < len(distinct_choices):  # It would take 1, 1.0 and True for one.
        return repr
    return _as_scalar


def _distribution(values: Span | Sequence[Any]) -> BaseDistribution:
    if not isinstance(values, Span):
        encode = _encoder_for(values)
        return CategoricalDistribution([encode(value) for value in values])
    if values.kind == "integers":
        return IntDistribution(int(values.low), int(values.high))
    return FloatDistribution(values.low, values.high, log=values.kind == "loguniform")


class Study:
    """A sweep's Optuna study, whose trials have the same numbers as the sweep's.

    Each driver makes it anew from the ledger, so a kill cannot leave the two at odds.
    """

    def __init__(self, search: Search, name: str, folder: str, runs: Sequence[Run]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        journal = f"{folder}/{JOURNAL}"
        discard(journal)
        discard(f"{journal}.lock")
        self._search = search
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(journal)),
            study_name=name,
            direction="minimize" if search.minimize else "maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=FEWEST_TO_JUDGE),
        )
        self._distributions = {name: _distribution(each) for name, each in search.space.items()}
        self._encoders = {name: _encoder_for(each) for name, each in search.space.items()}
        # Both by number, for the trials whose ending it has not been told.
        self._open_trials: dict[int, optuna.Trial] = {}
        self._reported_steps: dict[int, set[int]] = {}

        for run in runs:
            self.ask(Proposal(key=run.key, fixed_params=run.arguments), run.job)
            if run.status:
                self.tell(run)

    def ask(self, proposal: Proposal, job: str) -> dict[str, Any]:
        """Open the next trial, and return its parameters."""
        space = self._search.space
        fixed = proposal.fixed_params
        self._study.sampler = self._sampler_for(proposal.key)
        in_space = {name: self._encoders[name](fixed[name]) for name in space if name in fixed}
        # Hyperband's resource is a parameter of the trial, but not of the study.
        outside_space = {name: value for name, value in fixed.items() if name not in space}
        self._study.enqueue_trial(in_space, user_attrs={"job": job, **outside_space})
        trial = self._study.ask(self._distributions)
        self._open_trials[trial.number] = trial
        return {**self._decode(trial.params), **fixed}

    def _sampler_for(self, key: str) -> optuna.samplers.BaseSampler:
        """A sampler for one trial, so that what is drawn depends on its key and not on its turn."""
        seed = random.Random(f"{self._search.seed} {key}").getrandbits(32)
        if self._search.kind == "tpe":
            return optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        return optuna.samplers.RandomSampler(seed=seed)

    def _decode(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """The user's values for those that Optuna has drawn."""
        params = {}
        for name, values in self._search.space.items():
            if isinstance(values, Span):
                params[name] = drawn[name]
            else:
                encode = self._encoders[name]
                params[name] = next(value for value in values if encode(value) == drawn[name])
        return params

    def _report_new_steps(self, run: Run) -> bool:
        """Give Optuna the new steps of a trial's curve. Returns whether there were any."""
        reported = self._reported_steps.setdefault(run.trial, set())
        new = {step: value for step, value in run.curve if step not in reported}
        for step, value in new.items():
            self._open_trials[run.trial].report(value, step)
        reported.update(new)
        return bool(new)

    def should_prune(self, run: Run) -> bool:
        """Whether a trial's best so far is worse than the median of finished trials at its step.

        It is judged only when it has reached a new step.
        """
        has_new_steps = self._report_new_steps(run)
        return has_new_steps and self._open_trials[run.trial].should_prune()

    def tell(self, run: Run) -> None:
        """Close a trial that has ended, with its value if it has one."""
        self._report_new_steps(run)
        if run.value is not None:
            state = TrialState.COMPLETE
        elif run.pruned:
            state = TrialState.PRUNED
        else:
            state = TrialState.FAIL
        self._study.tell(self._open_trials.pop(run.trial), run.value, state)
        del self._reported_steps[run.trial]
