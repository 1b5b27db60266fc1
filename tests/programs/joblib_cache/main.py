"""Caches a function's results on disk, and computes them in joblib's pool of processes."""

import numpy as np
from joblib import Memory, Parallel, delayed

memory = Memory("cache", verbose=0)


@memory.cache
def moment(order):
    return float(np.mean(np.arange(10) ** order))


def column_sum(table, column):
    return float(table[:, column].sum()), type(table).__name__


def main():
    moments = Parallel(n_jobs=2)(delayed(moment)(order) for order in range(3))
    cached = [moment.check_call_in_cache(order) for order in range(4)]
    table = np.random.default_rng(0).random((100_000, 2))  # Large enough to be shared as a file.
    sums = Parallel(n_jobs=2)(delayed(column_sum)(table, column) for column in range(2))
    return moments, cached, sums


if __name__ == "__main__":
    print(f"result: {main()}")
