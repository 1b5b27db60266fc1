"""Runs a training as a job, and uses the model that comes back."""

from digits import fit
from sklearn.datasets import load_digits

import farside

model = farside.task(fit, cpus=2, memory="512MiB").run(trees=200)
print("The first five digits are", model.predict(load_digits().data[:5]))
