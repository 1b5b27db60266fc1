from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score


class Objective:
    def __init__(self, seed):
        self.seed = seed
        self.wine = load_wine(as_frame=True)

    def __call__(self, trial):
        depth = trial.suggest_int("depth", 1, 4)
        model = RandomForestClassifier(5, max_depth=depth, random_state=self.seed)
        return cross_val_score(model, self.wine.data, self.wine.target, cv=2, n_jobs=2).mean()
