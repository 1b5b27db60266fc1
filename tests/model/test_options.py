"""Options as keywords, flags, job files and target defaults."""

import pytest
from support import write

import farside
from farside.config.job_file import read_job_file
from farside.model.spec import OPTIONS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": 2}, "no option 'cpu'. Did you mean 'cpus'"),
        ({"mem": 2}, "Did you mean 'memory'"),
        ({"ram": 2}, "Did you mean 'memory'"),
        ({"mem_gb": 2}, "Did you mean 'memory'"),
        ({"account": "lab"}, "Did you mean 'slurm'"),
        ({"GPUS": 2}, "Did you mean 'gpus'"),
        ({"cpus": 0}, "cpus: 0 must be more than zero"),
        ({"cpus": True}, "cpus: True is not a number of CPUs"),
        ({"cpus": "4..2"}, "limit below its request"),
        ({"memory": "lots"}, "memory: 'lots' is not a size; write it like 512MiB"),
        ({"memory": "512k"}, "less than 1 MiB"),
        ({"gpus": 1.5}, "not a GPU request"),
        ({"gpus": -1}, "not a GPU request"),
        ({"timeout": "1:30"}, "ambiguous; write 1h30m or 1m30s"),
        ({"timeout": "2 fortnights"}, "not a duration"),
        ({"retries": -1}, "whole number"),
        ({"retry_on": ["exeption"]}, "Did you mean 'exception'"),
        ({"env": ["DEBUG"]}, "NAME=VALUE"),
        ({"env": {"A": None}}, "A must be a number, or text"),
        ({"outputs": ["../*.pt"]}, "inside the job's working directory"),
        ({"name": "a\x1b[2J"}, "control character"),
    ],
)
def test_a_wrong_option_names_the_cause_and_the_cure(options, message):
    with pytest.raises(farside.SpecError, match=message) as caught:
        farside.task(print, **options)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("secrets", [{"TOKEN": "hunter2"}, ["TOKEN=hunter2"]])
def test_a_secret_given_by_value_is_refused_and_not_repeated(secrets):
    with pytest.raises(farside.SpecError, match="only the names") as caught:
        farside.task(print, secrets=secrets)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "locla"}, "no target 'locla'. Did you mean 'local'"),
        ({"on": "gpu1"}, "no target 'gpu1'.* write ssh://gpu1"),
        ({"secrets": ["NOT_SET_ANYWHERE"]}, "NOT_SET_ANYWHERE is not set here"),
        ({"workdir": "missing"}, "workdir: there is no folder"),
        ({"after": ["nothing"]}, "No job .* 'nothing'"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "Ask for some with `gpus`"),
        ({"preload": ["no_such_module"]}, "no module 'no_such_module'"),
    ],
)
def test_what_depends_on_the_machine_is_refused_at_submit(home, options, message):
    with pytest.raises(farside.SpecError, match=message):
        farside.task(print, **options).submit()
    assert farside.jobs() == []


def test_keywords_flags_and_keys_are_one_definition(user, monkeypatch):
    monkeypatch.setenv("TOKEN", "x")
    earlier = farside.command(["true"]).submit()
    texts = {
        "on": "local",
        "cpus": "500m..2",
        "memory": "1.5 GB",
        "gpus": "0",
        "timeout": "1h30m",
        "retries": "2",
        "retry_on": "exit,signal",
        "env": "A=b=c",
        "secrets": "TOKEN",
        "outputs": "*.pt",
        "workdir": "/",
        "name": "010",
        "labels": "team=vision",
        "after": earlier.id,
        "debug_wait": "1m",
        "keep_warm": "0",
        "preload": "false",
        "queue_timeout": "5m",
        "priority": "-1",
        "max_price": "$1.50",
        "budget": "20",
        "packages": "numpy>=1,<9",
        "inputs": "data=/tmp",
        "ports": "80",
        "max_project_size": "1G",
        "max_kept_size": "3G",
        "max_log_size": "2G",
        "env_file": "/dev/null",
        "docker": "network=host",
        "slurm": "qos=low",
        "ec2": "subnet=subnet-1",
        "gce": "network=lab",
        "kubernetes": "priority_class=low",
        "disk": "1M",
        "nodes": "1",
        "processes": "2",
        "parameter_servers": "auto",
        "notify_on": "failed",
    }
    not_planned_here = {
        "cache",
        "connections",
        "debug",
        "gpu_memory",
        "gpu_share",
        "image",
        "mounts",
        "notify",
        "resume_from",
        "settings",
        "shm",
        "spot",  # A switch takes no text.
        "total_gpus",
        "tpus",
    }
    assert texts.keys() | not_planned_here == OPTIONS.keys()
    flags = [f"--{name.replace('_', '-')}={text}" for name, text in texts.items()]
    keys = [f"{name}: '{text}'\n" for name, text in texts.items()]
    write("job.yaml", "command: [ls]\n" + "".join(keys))

    from_flags = user.json("plan", *flags, "ls")
    assert from_flags == user.json("plan", "-f", "job.yaml")
    from_keywords = farside.command(["ls"], **texts).plan()
    assert user.farside("plan", *flags, "ls").stdout == f"{from_keywords}\n"
    assert from_flags["options"]["timeout"] == 5400
    assert from_flags["resources"]["memory"] == 3 * 2**29


def test_options_returns_a_new_task(home):
    first = farside.task(print, cpus=1, memory=1, env={"A": 1})
    second = first.options(cpus=2, memory=None, env={"B": 2})
    assert first.plan().resources == farside.Resources(1, 1)
    assert second.plan().resources == farside.Resources(2)
    assert "A=1, B=2" in str(second.plan())


def test_a_tasks_options_cannot_be_assigned():
    task = farside.task(print, cpus=1)
    with pytest.raises(AttributeError):
        task.cpus = 4


def test_a_plan_creates_nothing(home):
    plan = farside.task(print, cpus=2).plan("x")
    assert plan.target == "local"
    assert plan.price == 0
    assert [path.name for path in home.iterdir()] == ["config.toml"]


JOB = """\
# Trains a model.
on: local
command: [python, train.py, --lr, 1e-5, 010, no, 1:30]
env:
  VERSION: 1.10
  FLAG: true
  EMPTY:
memory:
"""


@pytest.mark.parametrize(
    "data",
    [
        JOB.encode(),
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"---\n{JOB}\n\n".encode(),
    ],
)
def test_a_job_file_keeps_what_was_typed(tmp_path, data):
    (tmp_path / "job.yaml").write_bytes(data)
    assert read_job_file(tmp_path / "job.yaml") == (
        ["python", "train.py", "--lr", "1e-5", "010", "no", "1:30"],
        {"on": ("local",), "env": {"VERSION": "1.10", "FLAG": "true", "EMPTY": ""}, "memory": None},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: ls\n\nmemroy: 4G", "line 3: There is no option 'memroy'. Did you mean 'memory'"),
        ("Command: ls", "line 1: .* Did you mean 'command'"),
        ("command: ls\nmemory: 512", "line 2: memory: '512' is ambiguous"),
        ("command: ls\ntimeout: 1:30", "line 2: timeout: '1:30' is ambiguous"),
        ("cpus: 1\ncommand: ls\ncpus: 2", "line 3: cpus is already given on line 1"),
        ("env:\n\tA: b", "line 2: .* spaces, not tabs"),
        ("command: [echo, {a: b}]", "line 1: An item of command must be plain text"),
        ("command: [ls\ncpus: 1", "line 2"),
        ("- ls", "line 1: A job file is a list of `key: value` lines"),
        ("# nothing", "is empty"),
        ("command: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_job_file_names_its_line(tmp_path, text, message):
    with pytest.raises(farside.SpecError, match=f"job.yaml.*{message}"):
        read_job_file(write(tmp_path / "job.yaml", text))


def test_flags_win_over_a_job_file_whose_workdir_is_beside_it(user):
    path = write("sub/job.yaml", "command: echo $A$B; pwd\nworkdir: .\nenv: {A: a, B: b}")
    stdout = user.farside("run", "-f", path, "--env", "B=flag").stdout
    assert stdout == f"aflag\n{path.parent.absolute()}\n"


@pytest.fixture
def small_target(home):
    """The project's target `small`, which has one CPU and gives a job 1 GiB by default."""
    write(
        "pyproject.toml",
        '[tool.farside.targets.small]\nurl = "local"\ncpus = 1\ndefaults.memory = 1',
    )


def test_a_named_target_gives_its_defaults(small_target):
    assert farside.task(print, on="small").plan().resources.memory == 2**30


def test_a_target_that_is_too_small_is_passed_over(small_target):
    assert farside.task(print, on=["small", "local"], cpus=2).plan().target == "local"


def test_farside_on_chooses_a_target_with_its_settings(small_target, monkeypatch):
    monkeypatch.setenv("FARSIDE_ON", "small")
    with pytest.raises(farside.Unsatisfiable, match=r"2 CPUs, but .* can use 1 CPU"):
        farside.task(print, cpus=2).plan()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[targets.local]\n# cpu\ncpu = 2", "line 3: .* no setting 'cpu'. Did you mean 'cpus'"),
        (
            "[targets.local]\nmemory = 4\n[targets.b]\nurl = 'local'\nmemory = 512",
            "line 5: .*ambiguous",
        ),
        ("[targets.local.defaults]\n\ntimout = 2", "line 3: .* Did you mean 'timeout'"),
        ("[target.local]", "line 1: .* Did you mean 'targets'"),
        ("[targets.local]\nmemory = 4G", "cannot be read: .*line 2"),
    ],
)
def test_a_wrong_config_names_its_line(home, text, message):
    write(home / "config.toml", text)
    with pytest.raises(farside.SpecError, match=f"config.toml.*{message}"):
        farside.task(print).plan()
