"""Minimises a function with pruning, and continues the study from its SQLite storage."""

import optuna

STORAGE = "sqlite:///study.db"


def objective(trial):
    x = trial.suggest_float("x", -5, 5)
    shape = trial.suggest_categorical("shape", ["square", "absolute"])
    loss = (x - 2) ** 2 if shape == "square" else abs(x - 2)
    for step in range(2):
        trial.report(loss + 1 / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def main():
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=4)
    study = optuna.create_study(
        study_name="bowl", storage=STORAGE, sampler=sampler, load_if_exists=True
    )
    study.optimize(objective, n_trials=6)

    study = optuna.load_study(study_name="bowl", storage=STORAGE, sampler=sampler)
    study.optimize(objective, n_trials=4)
    table = study.trials_dataframe(attrs=("number", "value", "params", "state"))
    table.to_csv("trials.csv", index=False)
    return study.best_params, study.best_value, len(study.trials)


if __name__ == "__main__":
    print(f"result: {main()}")
