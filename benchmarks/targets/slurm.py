"""Measurements on Slurm."""

import os
import shutil
from pathlib import Path

import farside
from benchmarks.targets.timing import edit_and_rerun, side_by_side


def slurm():
    import submitit

    peer = submitit.SlurmExecutor(folder=f"{os.environ['FARSIDE_HOME']}-submitit")
    peer.update_parameters(time=5, mem="500M")
    cold = farside.task(abs, on="slurm", memory="500M")
    theirs = lambda: peer.submit(abs, -1).result()  # noqa: E731
    base, ours = side_by_side(theirs, lambda: cold.run(-1), rounds=9)
    yield "a job on Slurm", ours, "submitit", base
    (ours,) = side_by_side(edit_and_rerun(on="slurm", memory="500M", keep_warm=3))
    yield "edit and rerun in a warm allocation", ours, "submitit", base


def array():
    """Ours counts the commands; the baseline is the number of calls."""
    log = Path("sbatch.log").resolve()
    Path("sbatch").write_text(f'#!/bin/sh\necho >>{log}\nexec {shutil.which("sbatch")} "$@"')
    Path("sbatch").chmod(0o755)
    os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"
    group = farside.task(abs, on="slurm", memory="200M").map(range(1000))
    assert list(group) == list(range(1000))
    yield "`sbatch` commands for a `map`", len(log.read_text()), "jobs", 1000
