"""Every run records what it was, on every target, and `ls` and `show` tell it."""

import fcntl
import importlib.metadata
import math
import os
import pty
import struct
import subprocess
import sys
import termios
from pathlib import Path

import click
import pytest
from support import git, wheel, write

import farside
from farside.backends.sync.registration import Registration
from farside.client.run_facts import facts_of
from farside.state.job_folder import RESULT, in_attempt

pytestmark = pytest.mark.slow


def facts(job):
    job.wait()
    return facts_of(job._handle)


def check_a_run_on(target, user, **options):
    """Run a function from a repository, check what all targets record, and return its `show`."""

    def train(lr, shape=(3, 4)):
        return {"loss": lr * 2, "model": object(), "commit": os.environ["FARSIDE_GIT_COMMIT"]}

    git("init", "-qb", "main")
    git("commit", "-qm", "work", "--allow-empty")
    commit = git("rev-parse", "HEAD").strip()
    tiny = wheel(Path("../wheels"), "tiny", "1.2")
    job = farside.task(train, on=target, packages=[str(tiny)], **options).submit(0.1)
    assert job.wait().state == "succeeded"

    shown = user.json("show", job.id)
    assert shown["params"] == {"lr": 0.1, "shape": [3, 4]}
    assert shown["git"] == {"commit": commit, "branch": "main", "dirty": False}
    assert shown["entries"] == {"loss": 0.2, "commit": commit}
    assert shown["value"].startswith("{'loss': 0.2, 'model': <object>")
    assert shown["packages"]["tiny"] == "1.2"
    assert shown["place"]["folder"].endswith(os.getcwd())
    return shown


def test_a_local_run_is_recorded(user):
    shown = check_a_run_on("local", user)
    assert shown["packages"]["pytest"] == pytest.__version__  # From the Python below its own.
    assert shown["image"] is None


def test_a_run_in_docker_has_its_image_and_that_images_packages(engines, user):
    shown = check_a_run_on("docker", user)
    name = shown["image"].partition(" ")[0]
    inspect = ["docker", "image", "inspect", "--format={{.Id}}", name]
    assert shown["image"] == f"{name} ({subprocess.check_output(inspect, text=True).strip()})"
    assert shown["place"]["container"] == f"farside-{shown['id']}-1"

    program = "import importlib.metadata as m; print(*(d.version for d in m.distributions()))"
    job = farside.command(["python3", "-I", "-c", program], on="docker").submit()
    assert sorted(facts(job).packages.values()) == sorted(next(job.logs(), "").split())


def test_a_run_on_a_server_is_shown_once_that_is_out_of_reach(servers, user):
    shown = check_a_run_on(servers.target("far", "ssh://ada@host-a"), user)
    assert shown["place"]["host"] == "host-a"
    with servers.unreachable("host-a"):
        assert user.json("show", shown["id"]) == shown


def test_a_run_on_slurm_has_its_slurm_id(cluster, user):
    shown = check_a_run_on("slurm", user, memory="400M")
    known = subprocess.check_output(["scontrol", "show", "job", shown["place"]["slurm"]], text=True)
    assert str(cluster) in known


def test_a_run_on_kubernetes_has_its_pod_node_and_image(kube, index, user):
    shown = check_a_run_on(kube.target("far"), user)
    assert shown["place"]["pod"].startswith(f"farside-{shown['id']}-")
    assert shown["place"]["machine"]
    assert "(sha256:" in shown["image"]


def test_a_run_in_a_cloud_has_its_machine(rent, user):
    rent("ec2")
    shown = check_a_run_on("ec2", user)
    assert shown["place"]["machine"].startswith("farside-")


def test_params_are_the_same_in_any_process(home):
    job = farside.task(lambda lr, betas=(0.9, [1]), top=math.inf: 0).submit(math.nan)
    params = farside.job(job.id).params
    assert math.isnan(params.pop("lr"))
    assert params == {"betas": (0.9, [1]), "top": math.inf}
    assert farside.jobs(params={"lr": math.nan, "betas": (0.9, [1])}) == [job]


def test_each_job_of_a_map_has_its_own_params(home):
    group = farside.task(lambda x: x).map([1, 2, 3], chunksize=2)
    assert [job.params for job in group.jobs] == [{"x": [1, 2]}, {"x": 3}]
    assert [facts(job).value for job in group.jobs] == ["[1, 2]", "3"]


def test_a_sweep_has_its_space_and_each_trial_its_values(user):
    def train(lr, depth, epochs=3):
        return lr

    space = {"lr": farside.uniform(0, 1), "depth": [2]}
    sweep = farside.sweep(train, space, minimize="loss", search="random", trials=1)
    sweep.wait()
    (trial,) = sweep.trials
    assert trial.job.params == {**trial.params, "epochs": 3}
    shown = user.json("show", sweep.id)
    assert shown["params"] == {"lr": "uniform(0.0, 1.0)", "depth": [2]}
    assert shown["function"].endswith(".train")


def test_a_commands_trial_has_its_values_and_the_fixed_flags(home):
    write("train.py", "")
    train = farside.command("python train.py --rate {lr} --epochs 3")
    sweep = farside.sweep(train, {"lr": [0.1], "batch-size": [8]}, minimize="loss")
    sweep.wait()
    assert sweep.trials[0].job.params == {"lr": 0.1, "batch_size": 8, "epochs": 3}


def test_a_job_of_several_ranks_has_the_value_of_rank_0(home):
    job = farside.task(lambda: {"rank": farside.context().rank}, processes=2).submit()
    assert facts(job).entries == {"rank": 0}


def test_a_failed_job_has_packages_and_no_value(home):
    found = facts(farside.task(lambda: 1 / 0).submit())
    assert (found.value, found.entries) == (None, {})
    assert found.packages["click"] == importlib.metadata.version("click")


def test_a_command_has_the_packages_that_its_python_has_at_the_time(home, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "../other"], check=True)
    monkeypatch.setenv("PATH", f"{os.path.abspath('../other/bin')}:{os.defpath}")
    command = farside.command("python -c pass")
    assert facts(command.submit()).packages == {}
    (site,) = Path("../other").glob("lib/*/site-packages")
    (site / "Late_Comer-2.0.dist-info").mkdir()
    assert facts(command.submit()).packages == {"late-comer": "2.0"}


def test_show_loads_no_pickle(home, user):
    job = farside.task(lambda lr: {"loss": 0.5}).submit(0.1)
    job.wait()
    for name in ("function", "arguments", in_attempt(1, RESULT)):
        (home / "jobs" / job.id / name).unlink()
    rows = [line.split(maxsplit=1) for line in user.farside("show", job.id).stdout.splitlines()]
    assert ["parameters", "lr=0.1"] in rows
    assert ["returned", "{'loss': 0.5}"] in rows
    assert ["installed", f"{len(facts(job).packages)} packages; --json lists them"] in rows


def test_no_secret_is_shown_in_arguments_or_in_a_value(user, monkeypatch):
    def log_in(phrase, api_key):
        return {"said": os.environ.pop("PHRASE"), "api_key": api_key}

    monkeypatch.setenv("PHRASE", "open sesame")
    function = farside.task(log_in, secrets=["PHRASE"]).submit("open sesame", "hunter2")
    words = ["true", "--phrase", "open sesame", "--api-key=hunter2"]
    command = farside.command(words, secrets=["PHRASE"]).submit()
    assert function.params == command.params == {"phrase": "***", "api_key": "***"}
    assert facts(function).entries == {"said": "***", "api_key": "***"}
    for words in (["ls"], ["ls", "--json"], ["show", function.id], ["show", command.id]):
        printed = user.farside(*words).stdout
        assert "***" in printed
        assert "sesame" not in printed
        assert "hunter2" not in printed


def test_ls_fits_a_terminal_and_keeps_the_arguments_that_differ(user):
    def train(dataset="imagenet-21k", optimizer="adamw", epochs=90, lr=0.0):
        pass

    for lr in (0.1, 0.2):
        farside.task(train).run(lr=lr)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    user.farside("ls", stdout=theirs, env=environment)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as screen:
        lines = click.unstyle(screen.read(4096).decode()).splitlines()
    assert max(map(len, lines)) <= 80
    assert "train(lr=0.2, …)" in lines[1]
    assert "train(lr=0.1, …)" in lines[2]
    assert " local " in lines[1]


def test_a_card_shows_the_call_as_text(home):
    job = farside.task(lambda tag: 0, name="train").submit("a<b")
    assert "train(tag=&#x27;a&lt;b&#x27;)" in job._repr_html_()


@pytest.mark.slow
def test_a_secret_in_a_shells_line_is_not_shown(user, monkeypatch):
    monkeypatch.setenv("WORD", "open-sesame")
    job = farside.command("true login open-sesame; true", secrets=["WORD"]).submit()
    job.wait()
    assert user.json("show", job.id)["command"][-1] == "true login ***; true"
    assert "open-sesame" not in Registration.of(job._handle.record, "ada").to_text()
