"""A PyTorch script that knows nothing of farside is killed half way, and resumes on each target."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from support import ROOT, runner_pid, write
from targets import ENTERABLE

import farside

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")

pytestmark = [pytest.mark.slow, needs_torch]

SCRIPT = ROOT / "tests/ordinary_training.py"
CONFIG = {"seed": 0, "epochs": 6, "batch_size": 8, "learning_rate": 0.05}
HALF_WAY = 3


class Target(NamedTuple):
    """The options that run the script on a target, and the way in which a job dies there."""

    options: dict
    kill: Callable


def make_project(folder, config):
    shutil.copy(SCRIPT, folder / "train.py")
    write(folder / "config.json", json.dumps(config))
    write(folder / "pyproject.toml", "")


def load_weights(path):
    import torch

    return {name: tensor.tolist() for name, tensor in torch.load(path).items()}


@pytest.fixture(scope="session")
def unbroken_weights(tmp_path_factory):
    """The weights from a plain `python train.py` that nothing interrupts."""
    folder = tmp_path_factory.mktemp("unbroken")
    make_project(folder, CONFIG)
    subprocess.run([sys.executable, "train.py"], cwd=folder, check=True)
    return load_weights(folder / "model.pt")


@pytest.fixture
def torch_folder(request):
    """A folder with this Python's PyTorch, which the testbed's machines can read."""
    return request.getfixturevalue("libraries")


def importing_from(folder):
    """Build the options with which a job finds PyTorch in `folder`, and installs nothing."""
    return {"env": {"PYTHONPATH": folder}, "packages": []}


def kill_local_runner(job):
    os.kill(runner_pid(job), signal.SIGKILL)


def kill_remote_runner(job):
    """Kill the parent of the job's script.

    The id that the runner recorded belongs to another PID namespace, so it is no use here.
    """
    runners = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        command = process.info["cmdline"] or []
        variables = process.info["environ"] or {}
        if "train.py" in command and variables.get("FARSIDE_JOB_ID") == job.id:
            runners.append(process.parent())
    (runner,) = runners
    runner.kill()


@pytest.fixture
def local(home):
    return Target({"on": "local"}, kill_local_runner)


@pytest.fixture
def docker(engines, torch_folder):
    mounts = [f"{torch_folder}:/libraries:ro"]
    options = {"on": "docker", "mounts": mounts, **importing_from("/libraries")}
    return Target(options, kill_local_runner)


@pytest.fixture
def ssh(servers, torch_folder):
    """PyTorch is reached by a link: farside would send a PYTHONPATH folder that exists here."""
    server = servers.target("server", "ssh://host-a")
    mounts = [f"{torch_folder}:libraries"]
    options = {"on": server, "mounts": mounts, **importing_from("libraries")}
    return Target(options, kill_remote_runner)


@pytest.fixture
def slurm(cluster):
    return Target({"on": "slurm"}, kill_remote_runner)


@pytest.fixture
def k8s(kube, torch_folder):
    """A target with no store. The claim that is made here holds only PyTorch."""
    claim_folder = kube.claim("libraries")
    subprocess.run(["cp", "-al", f"{torch_folder}/.", claim_folder], check=True)
    mounts = ["pvc://libraries:/libraries:ro"]
    options = {"on": "k8s", "mounts": mounts, **importing_from("/libraries")}
    return Target(options, kube.evict)


@pytest.fixture
def ec2(rent, torch_folder):
    cloud = rent("ec2").cloud
    cloud.mounts.append(f"{torch_folder}:/libraries:ro")

    def preempt(job):
        (machine,) = cloud.alive()
        cloud.preempt(machine, after=120)  # EC2 gives two minutes' notice.

    options = {"on": "ec2", "spot": True, **importing_from("/libraries")}
    return Target(options, preempt)


@pytest.fixture(params=[*ENTERABLE, "ec2"])
def target(request):
    return request.getfixturevalue(request.param)


def next_line(process, prefix):
    """Read a process's output as far as the next line that starts with `prefix`, and return it."""
    for line in process.stdout:
        print(line, end="")  # pytest shows it if the test fails.
        if line.startswith(prefix):
            return line.strip()
    pytest.fail(f"the output ended with no line that starts with {prefix!r}")


def test_a_killed_script_resumes_to_the_weights_of_an_unbroken_run(unbroken_weights, target, user):
    make_project(Path.cwd(), {**CONFIG, "hang_at_epoch": HALF_WAY})
    options = {"outputs": "model.pt", "retries": 1, "memory": "1G", **target.options}
    job_file = write("job.yaml", json.dumps(options))
    command = ["-m", "farside", "run", "--file", job_file, "python", "train.py"]

    with user.start(*command, stderr=subprocess.STDOUT) as run:
        assert next_line(run, "starting at") == "starting at epoch 0"
        assert next_line(run, "hanging at") == f"hanging at epoch {HALF_WAY}"
        (job,) = farside.jobs()
        target.kill(job)
        assert next_line(run, "starting at") == f"starting at epoch {HALF_WAY}"
        rest_of_output = run.stdout.read()

    assert run.returncode == 0, rest_of_output
    assert load_weights("model.pt") == unbroken_weights
    assert job.status().attempt == 2
