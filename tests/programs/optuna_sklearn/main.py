"""Tunes a forest from the project's own package, with settings from a file beside it."""

import optuna
from forest.scoring import Objective
from forest.settings import load


def main():
    settings = load()
    sampler = optuna.samplers.RandomSampler(seed=settings["seed"])
    study = optuna.create_study(sampler=sampler, direction="maximize")
    study.optimize(Objective(settings["seed"]), n_trials=settings["trials"])
    return study.best_params, study.best_value


if __name__ == "__main__":
    print(f"result: {main()}")
