"""The guides to frameworks, sweeps and pipelines, followed as they are written."""

import collections
import os
import pickle
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import cards
import pytest
from far import squeue
from guides import follow, lead_to_testbed
from support import wait_for, write

import farside

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# The cards are imitated, so PyTorch finds none and the scripts take their paths for CPUs.
# Slurm's nodes claim more CPUs than the machine may have, so each rank keeps to one thread.
IMITATED_CARDS = """
    [targets.local]
    cpus = 4
    defaults = { env = { FARSIDE_GPU_CHECK = "0" } }

    [targets.slurm]
    url = "slurm"
    partition = "pair"
    defaults = { memory = "2G", env = { FARSIDE_GPU_CHECK = "0", OMP_NUM_THREADS = "1" } }
    """


def needs(*modules):
    is_missing = not all(map(find_spec, modules))
    reason = f"needs {', '.join(modules)}: python3 scripts/dev.py programs"
    return pytest.mark.skipif(is_missing, reason=reason)


@pytest.fixture
def two_cards(home):
    cards.install(cards.Host((cards.Card(), cards.Card())))
    write(home / "config.toml", IMITATED_CARDS)


def plain_output(command):
    return subprocess.check_output(command.split(), text=True)


def preempt_once_it_has_saved():
    job = farside.job("long")
    wait_for(lambda: any("epoch 1: " in line for line in job.logs()), 150)
    (slurm_id,) = squeue("--format=%i")
    subprocess.run(["scontrol", "requeue", slurm_id], check=True)
    wait_for(lambda: squeue("--format=%T") == ["PENDING"], 60)
    # Slurm would hold it for two minutes.
    subprocess.run(["scontrol", "update", f"JobId={slurm_id}", "StartTime=now"], check=True)


@needs("torch", "lightning")
def test_the_guide_to_pytorch(two_cards, cluster):
    import torch

    follow("guides/pytorch.md", preempt=preempt_once_it_has_saved)

    long = farside.job("long")
    assert long.status().attempt == 2
    log = "\n".join(long.logs())
    _, resumed_after = map(int, re.findall(r"start after epoch (\d+)", log))
    assert 0 < resumed_after < 100
    epochs = resumed_after + 1
    unbroken = plain_output(
        f"torchrun --standalone --nproc-per-node 4 train.py --out plain --epochs {epochs}"
    )
    assert unbroken.splitlines()[-1] in log.rpartition("start after")[2]
    assert torch.load("runs/long/checkpoint.pt")["epoch"] == 100

    assert torch.load("runs/fit-nodes/last.ckpt")["global_step"] == 12
    resumed = farside.job("fit.py").rerun(resume=True)
    assert resumed.result() == 0
    assert "Restored all states" in "\n".join(resumed.logs())


@needs("torch", "transformers", "accelerate")
def test_the_guide_to_hugging_face(two_cards, request, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    lead_to_testbed(request, "ssh://gpu1")
    printed = follow("guides/hugging-face.md")

    assert "hf_Replace" not in printed
    weights = {
        Path(folder, "model.safetensors").read_bytes()
        for folder in ("tiny", "runs/bert/final", "runs/loop")
    }
    assert len(weights) == 3

    os.unlink("runs/bert/checkpoint-12/trainer_state.json")  # As if that save was cut off.
    again = "torchrun finetune.py --model tiny --out runs/bert"
    job = farside.command(again.split(), processes=2).submit()
    assert job.result() == 0
    assert "2 ranks start from runs/bert/checkpoint-8" in "\n".join(job.logs())


@needs("hydra", "sklearn")
def test_the_guide_to_hydra(cluster):
    follow("guides/hydra.md")

    on_slurm = [job for job in farside.jobs() if job.target == "slurm"]
    assert sorted(job.params["seed"] for job in on_slurm) == [1, 2]
    assert all(job.result() > 0.95 for job in on_slurm)
    assert {job._handle.record.spec.retries for job in on_slurm} == {2}
    assert pickle.loads(Path("runs/seeds/1/model.pkl").read_bytes()).C == 10


@needs("optuna", "sklearn")
def test_the_guide_to_sweeps(home):
    import optuna

    printed = follow("guides/sweeps.md")

    assert "[0] accuracy 0.939" in printed
    assert "[1] accuracy 0.976" in printed
    values = [trial.value for trial in farside.Sweep(farside.job("svm").id).trials]
    assert len(values) == 4
    assert f"best: {max(values):.3f} " in printed
    study = optuna.load_study(study_name="svm", storage="sqlite:///svm.db")
    in_study = {trial.params["C"]: trial.value for trial in study.trials}
    assert len(in_study) == 4
    assert in_study == {job.params["C"]: job.result() for job in farside.jobs(name="evaluate")}


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    write(path, text.replace(old, new))


def steps_run():
    return collections.Counter(job.name for job in farside.jobs())


@needs("sklearn")
def test_the_guide_to_pipelines(user):
    import joblib

    follow("guides/pipelines.md", change_line=lambda line: None)
    assert steps_run() == {"prepare": 1, "train": 3, "pick": 2}
    assert joblib.load("best.joblib").C == 1

    edit("steps.py", "max(", "min(")
    assert "C=0.01 is best" in user.run("pipeline.py", "0.1", "1", "0.01").stdout
    assert steps_run() == {"prepare": 1, "train": 3, "pick": 3}
    assert joblib.load("best.joblib").C == 0.01


@needs("sklearn")
def test_the_guide_to_pipelines_with_a_server(request, servers, user):
    import joblib

    def change_line(line):
        (old,) = re.findall(r"(?m)^train = .*\n", Path("pipeline.py").read_text())
        edit("pipeline.py", old, line)

    lead_to_testbed(request, "ssh://gpu1")
    servers.gpus(0)
    follow("guides/pipelines.md", change_line=change_line)

    assert "C=10.0 is best" in user.run("pipeline.py", "10").stdout
    assert farside.job("train").target == "ssh://gpu1"
    assert joblib.load("best.joblib").C == 10

    failed = user.run("pipeline.py", "-1", status=1)
    assert f"train ({farside.job('train').id})" in failed.stderr
