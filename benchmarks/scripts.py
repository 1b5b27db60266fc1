"""Times `farside run` of a script that has run before, beside `python` on the same script.

The figures are the last line of stdout.
"""

import sys
from pathlib import Path

from benchmarks.targets.timing import runs, side_by_side

ROUNDS = 9
SCRIPTS = {
    "scikit-learn": """\
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

features, labels = load_iris(return_X_y=True)
assert LogisticRegression(max_iter=1000).fit(features, labels).score(features, labels) > 0.9
""",
    "PyTorch": """\
import torch
from torch import nn

model = nn.Linear(8, 1)
model(torch.randn(64, 8)).square().mean().backward()
assert model.weight.grad.abs().sum() > 0
""",
}


def measure():
    command = Path(sys.executable).with_name("farside")
    figures = {}
    for library, text in SCRIPTS.items():
        Path("script.py").write_text(text)
        plain, ours = side_by_side(
            runs(sys.executable, "script.py"), runs(command, "run", "script.py"), rounds=ROUNDS
        )
        figures[library] = {"plain": plain, "farside": ours}
    return {"by library": figures}


if __name__ == "__main__":
    print("\nfigures", measure(), flush=True)
