"""Trains a random forest on scikit-learn's handwritten digits. It runs the same with no job."""

import pickle

from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import farside


def fit(trees: int) -> RandomForestClassifier:
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    model = RandomForestClassifier(n_jobs=-1, warm_start=True, random_state=0)
    for size in range(trees // 4, trees + 1, trees // 4):
        accuracy = model.set_params(n_estimators=size).fit(x, y).score(x_test, y_test)
        print(f"{size} trees: accuracy {accuracy:.3f}")
        farside.report(step=size, accuracy=accuracy)
    return model


if __name__ == "__main__":
    (farside.context().output_dir / "model.pkl").write_bytes(pickle.dumps(fit(200)))
