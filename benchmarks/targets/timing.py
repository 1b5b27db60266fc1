"""What the measurements of all targets share."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import farside

WARM_UP_ROUNDS = 2


def side_by_side(*calls, rounds=15, period=0):
    """The median time of each, taken in turns after two to warm up.

    Where a target works in ticks of `period` seconds, a call that follows another always meets the
    same point of a tick. So the rounds start at points that are spread evenly over one.
    """
    times = [[] for _ in calls]
    for number in range(rounds + WARM_UP_ROUNDS):
        for call, taken in zip(calls, times):
            time.sleep(period * (number % rounds) / rounds)
            began = time.perf_counter()
            call()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[WARM_UP_ROUNDS:]) for taken in times]


def runs(*words):
    return lambda: subprocess.run(words, check=True, capture_output=True)


def edit_and_rerun(**options):
    Path("pyproject.toml").touch()
    task, edits = farside.task(lambda: __import__("model").EDIT, **options), itertools.count()
    sys.path.insert(0, os.getcwd())

    def rerun():
        Path("model.py").write_text(f"EDIT = {(edit := next(edits))}")
        assert task.run() == edit

    return rerun
