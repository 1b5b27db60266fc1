"""Compares one more local job, and a first result, with an earlier commit's, in turns.

Usage: python -m benchmarks.against COMMIT[..LATER] [ROUNDS [MEASUREMENT...]]

With LATER it measures that commit in place of HEAD.
"""

import ast
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 15
MEASUREMENTS = ("one_more", "one_more_in_git", "one_more_large", "first_result")


def export(commit, folder):
    """Write a commit's `src` into a folder, compile it as an install would, and return its path."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder / "src"


def measure(source, measurement):
    """Take one figure in a new process, with a new state folder and an empty directory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables = {"PYTHONPATH": f"{source}:{ROOT}", "FARSIDE_HOME": f"{folder}/home"}
        command = [sys.executable, "-m", "benchmarks.measure", "farside", measurement]
        project = Path(folder, "project")
        project.mkdir()
        began = time.time()
        printed = subprocess.check_output(
            command, cwd=project, env={**os.environ, **variables}, stderr=subprocess.DEVNULL
        )
    figures = ast.literal_eval(printed.decode().rpartition("figures ")[2])
    return figures["seconds"] if "seconds" in figures else figures["ended"] - began


def main(commits, rounds=ROUNDS, *measurements):
    commit, _, later = commits.partition("..")
    with tempfile.TemporaryDirectory() as folder:
        then = export(commit, Path(folder, "then"))
        now = export(later or "HEAD", Path(folder, "now"))
        for measurement in measurements or MEASUREMENTS:
            seconds = {now: [], then: []}
            for turn in range(int(rounds)):
                # Each goes first in half of the rounds, since the second finds memory just freed.
                for source in (then, now) if turn % 2 else (now, then):
                    seconds[source].append(measure(source, measurement))
            ours = statistics.median(seconds[now])
            theirs = statistics.median(seconds[then])
            figures = f"{1000 * ours:.1f} ms | {commit}: {1000 * theirs:.1f} ms"
            print(f"{measurement} | {figures} | {ours / theirs:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
