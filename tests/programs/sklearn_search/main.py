"""Searches a pipeline's parameters in two processes, and saves the best one with joblib."""

import joblib
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer


class Center(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.mean_ = X.mean(axis=0)
        return self

    def transform(self, X):
        return X - self.mean_


def logarithm(X):
    return np.log1p(X)


def share_right(truth, predicted):
    return np.mean(truth == predicted)


def main():
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(FunctionTransformer(logarithm), Center(), LogisticRegression())
    grid = {"logisticregression__C": [0.1, 1, 10]}
    search = GridSearchCV(pipeline, grid, scoring=make_scorer(share_right), cv=3, n_jobs=2)
    search.fit(X, y)
    joblib.dump(search.best_estimator_, "model.joblib")
    model = joblib.load("model.joblib")
    np.savetxt("predictions.csv", model.predict_proba(X), fmt="%.8f", delimiter=",")
    return search.best_params_, search.best_score_, isinstance(model[1], Center)


if __name__ == "__main__":
    print(f"result: {main()}")
