"""The arithmetic of sweeps: which trials run, and what each may spend."""

from collections import Counter

import pytest

from farside.model.status import State, Status, Usage
from farside.tuning.ledger import Run
from farside.tuning.searches import Search, brackets


def search_of(**fields):
    defaults = {"space": {}, "metric": "loss", "minimize": True, "trials": None, "seed": 0}
    return Search(**{**defaults, **fields})


def ended_run(number, *, value=None, cost=0.0, params="{}", key=""):
    status = Status(State.SUCCEEDED, "", usage=Usage(cost=cost)).to_json()
    return Run(trial=number, job="", params=params, key=key, status=status, value=value)


def test_hyperbands_brackets_are_the_papers():
    assert [" ".join(f"{n}@{r}" for n, r in rungs) for rungs in brackets(81, 3)] == [
        "81@1 27@3 9@9 3@27 1@81",
        "34@3 11@9 3@27 1@81",
        "15@9 5@27 1@81",
        "8@27 2@81",
        "5@81",
    ]


@pytest.mark.parametrize(
    ("max_resource", "eta", "count"), [(243, 3, 6), (242, 3, 5), (1000, 10, 4), (1, 3, 1)]
)
def test_the_number_of_brackets_is_exact_at_a_power_of_eta(max_resource, eta, count):
    assert len(brackets(max_resource, eta)) == count


def test_hyperband_runs_206_trials_and_promotes_the_best():
    search = search_of(kind="hyperband", minimize=False, parallel=1, resource=("epochs", 81))
    runs = []
    while proposal := search.propose(runs):
        params = {"x": len(runs), **proposal.fixed_params}
        runs.append(ended_run(len(runs), value=params["x"], params=repr(params), key=proposal.key))
    assert Counter(run.arguments["epochs"] for run in runs) == {1: 81, 3: 61, 9: 35, 27: 19, 81: 10}
    assert len(runs) == 206
    assert runs[120].arguments == {"x": 80, "epochs": 81}


def test_the_trials_budgets_never_add_up_to_more_than_the_sweeps():
    search = search_of(kind="random", trials=100, parallel=4, budget=8)
    assert search.budgets_to_try([]) == [2, 8]
    live = [Run(trial=n, job="", params="{}", key="", budget=2) for n in range(3)]
    assert search.budgets_to_try([*live, ended_run(3, cost=0.5)]) == [1.5, 1.5]
    assert search.budgets_to_try([*live, ended_run(3, cost=1.5)]) == []
    assert search.budgets_to_try([ended_run(n, cost=1.5) for n in range(4)]) == [1.875, 2]
