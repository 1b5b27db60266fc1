"""Ordinary programs give the same values, files and ranks in a job as in a plain run.

Each folder of `programs/` is a project whose `main.py` knows nothing of farside. It prints
`result: VALUE`, and in each of its ranks `rank N of M`.
"""

import re
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest
from programs.contents import contents_of
from support import BLAS_SETTINGS, ROOT, add_target, git

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SOURCES = ROOT / "tests/programs"
SECONDS = 400


@dataclass(frozen=True)
class Program:
    """A project, and how its user starts it."""

    folder: str
    needs: str  # The modules that must be installed.
    launcher: str = "python"
    arguments: str = ""
    ranks: int = 0  # How many say `rank N of M`.
    processes: int = 0  # The option that a function needs in place of a launcher.
    has_run: bool = False  # The project has the files of an earlier plain run.


TORCHRUN = "torchrun --standalone --nproc-per-node=2"
# accelerate starts several processes on one machine only with --multi_gpu, even for CPUs.
ACCELERATE = "accelerate launch --multi_gpu --num_processes=2 --main_process_port={port}"
TRAINER = "torch transformers accelerate"
HYDRA = "hydra hydra_plugins.hydra_colorlog"

PROGRAMS = {
    "torch_loader": Program("torch_loader", "torch tensorboard"),
    "torch_export": Program("torch_export", "torch"),
    "torch_spawn": Program("torch_spawn", "torch", ranks=2),
    "torch_torchrun": Program("torch_torchrun", "torch", TORCHRUN, ranks=2, processes=2),
    "lightning_single": Program("lightning_single", "lightning", ranks=1),
    "lightning_again": Program("lightning_single", "lightning", ranks=1, has_run=True),
    "lightning_spawn": Program("lightning_spawn", "lightning", ranks=2),
    "lightning_ddp": Program("lightning_ddp", "lightning", ranks=2, processes=2),
    "hf_trainer": Program("hf_trainer", TRAINER, ranks=1),
    "hf_torchrun": Program("hf_trainer", TRAINER, TORCHRUN, ranks=2, processes=2),
    "hf_custom": Program("hf_custom", "torch transformers"),
    "hf_accelerate": Program("hf_accelerate", "accelerate", ACCELERATE, ranks=2, processes=2),
    "hydra_app": Program("hydra_app", HYDRA, arguments="model=power size=3"),
    "hydra_multirun": Program("hydra_app", HYDRA, arguments="--multirun model=line,power"),
    "hydra_schema": Program("hydra_schema", "hydra", arguments="width=5"),
    "hydra_structured": Program("hydra_structured", "hydra"),
    "sklearn_search": Program("sklearn_search", "sklearn"),
    "joblib_cache": Program("joblib_cache", "joblib numpy"),
    "optuna_study": Program("optuna_study", "optuna pandas"),
    "optuna_again": Program("optuna_study", "optuna pandas", has_run=True),
    "optuna_sklearn": Program("optuna_sklearn", "optuna sklearn pandas"),
    "pandas_report": Program("pandas_report", "pandas pyarrow matplotlib", arguments="--title=May"),
    "pandas_pool": Program("pandas_pool", "pandas jinja2"),
    "jax_devices": Program("jax_devices", "jax"),
    "jax_fit": Program("jax_fit", "jax"),
    "jax_pytree": Program("jax_pytree", "jax"),
    "loguru_pool": Program("loguru_pool", "loguru tqdm"),
}

# The programs that `python` runs, and that begin by importing a tested library.
START_WARM = {
    *("torch_loader", "torch_export", "torch_spawn", "lightning_spawn", "hf_trainer", "hf_custom"),
    *("sklearn_search", "joblib_cache", "pandas_pool"),
}
# Only a fork of a forkserver has thousands of frozen objects. Its id tells one from another.
SAY_START = """
if __name__ == "__main__":
    import gc, psutil
    is_warm = gc.get_freeze_count() > 10_000
    print("start:", f"from {psutil.Process().parent().ppid()}" if is_warm else "cold")
"""


@dataclass(frozen=True)
class Transport:
    """How a program becomes a job."""

    function: bool
    options: dict = field(default_factory=dict)
    runs: int = 1
    checks_start: bool = False  # The script also says how it was started.


# With `outputs`, a local job gets a directory of its own, and another job's files come home.
WAYS = {
    "script-local": Transport(function=False, options={"preload": False}),
    "script-warm": Transport(function=False, runs=2, checks_start=True),
    "script-outputs": Transport(function=False, options={"outputs": "*"}),
    "function-cold": Transport(function=True, options={"preload": False}),
    "function-warm": Transport(function=True, runs=2),
    "script-slurm": Transport(function=False, options={"on": "slurm", "outputs": "*"}),
    "function-slurm": Transport(function=True, options={"on": "slurm", "outputs": "*"}),
    "script-docker": Transport(function=False, options={"on": "docker", "outputs": "*"}),
    "function-docker": Transport(function=True, options={"on": "docker", "outputs": "*"}),
}


@dataclass(frozen=True)
class Outcome:
    """What a run printed and wrote."""

    results: list
    ranks: list
    files: dict
    starts: list


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def command_of(program):
    launcher = program.launcher.format(port=free_port())
    return [*launcher.split(), "main.py", *program.arguments.split()]


def copy_project(program, project):
    """Make `project` a git work tree that is as the program's user has it."""
    shutil.rmtree(project, ignore_errors=True)
    shutil.copytree(SOURCES / program.folder, project, ignore=shutil.ignore_patterns("__pycache__"))
    git("init", "--quiet", cwd=project)
    if program.has_run:
        run(command_of(program), project)


def submit_main(project, options):
    """Edit the script as its user would, so that its last call of `main` runs as a job."""
    script = project / "main.py"
    before, _, after = script.read_text().rpartition("main(")
    guard = 'if __name__ == "__main__":\n'
    task = f"import farside\ntask = farside.task(main, **{options!r})\n"
    before = before.replace(guard, task + guard)
    script.write_text(f"{before}task.run({after}")


def run(words, project):
    given = contents_of(project)
    done = subprocess.run(
        words,
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    print(f"$ {' '.join(words)}\n{done.stdout}\n{done.stderr}")
    assert done.returncode == 0, done.stderr[-3000:]
    files = contents_of(project)
    assert given.keys() <= files.keys()
    return Outcome(
        results=re.findall(r"result: (.*)", done.stdout),
        ranks=sorted(re.findall(r"rank \d+ of \d+", done.stdout)),
        files={name: files[name] for name in files if files[name] != given.get(name)},
        starts=re.findall(r"start: (.*)", done.stdout),
    )


def run_as_job(program, way, project):
    copy_project(program, project)
    if way.checks_start:
        script = project / "main.py"
        script.write_text(script.read_text() + SAY_START)
    if not way.function:
        flags = [f"--{name}={value}" for name, value in way.options.items()]
        return run([sys.executable, "-m", "farside", "run", *flags, *command_of(program)], project)
    options = dict(way.options)
    if program.processes:
        options["processes"] = program.processes
    submit_main(project, options)
    return run([sys.executable, "main.py", *program.arguments.split()], project)


@pytest.fixture(scope="session")
def plain_outcomes():
    return {}


@pytest.fixture
def program(name, home, monkeypatch):
    for module in PROGRAMS[name].needs.split():
        package = module.partition(".")[0]
        if not find_spec(package) or not find_spec(module):
            pytest.skip(f"needs {module}: python3 scripts/dev.py programs")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return PROGRAMS[name]


@pytest.fixture
def plain(name, program, plain_outcomes, tmp_path):
    """The outcome of the program without farside. Each worker of pytest runs that once."""
    if name not in plain_outcomes:
        project = tmp_path / "plain" / "project"
        copy_project(program, project)
        plain_outcomes[name] = run(command_of(program), project)
    outcome = plain_outcomes[name]
    assert outcome.results
    assert set(outcome.ranks) == {f"rank {n} of {program.ranks}" for n in range(program.ranks)}
    return outcome


@pytest.fixture
def has_slurm(testbed):
    """Skips before the plain run, which is made before the cluster is locked."""
    testbed("APPTAINER")


def compare(program, way, plain):
    """Check each run as a job against the plain one, and return how they said that they started."""
    project = Path.cwd() / "project"
    starts = set()
    for _ in range(way.runs):
        job = run_as_job(program, way, project)
        starts.update(job.starts)
        assert job.ranks == plain.ranks
        assert job.results == plain.results
        assert sorted(job.files) == sorted(plain.files)
        for path, content in plain.files.items():
            assert job.files[path] == content, path
    return starts


def ways_on(target):
    names = [name for name, way in WAYS.items() if way.options.get("on", "local") == target]
    return pytest.mark.parametrize("way", [pytest.param(WAYS[name], id=name) for name in names])


every_program = pytest.mark.parametrize("name", PROGRAMS)


@ways_on("local")
@every_program
def test_here(name, program, plain, way):
    starts = compare(program, way, plain)
    if way.checks_start:
        (start,) = starts  # Warm runs are forks of one forkserver.
        assert (start != "cold") == (name in START_WARM)


@ways_on("slurm")
@every_program
def test_on_slurm(has_slurm, program, plain, cluster, way, home):
    add_target(home, "slurm", defaults={"env": BLAS_SETTINGS})
    compare(program, way, plain)


@ways_on("docker")
@every_program
def test_in_a_built_environment(engines, testbed, program, plain, way, home, monkeypatch):
    add_target(home, "docker", defaults={"env": BLAS_SETTINGS})
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.delenv("PIP_FIND_LINKS")
    monkeypatch.setenv("PIP_INDEX_URL", testbed("PROGRAMS_INDEX"))
    compare(program, way, plain)
