"""The example plug-in, loaded through its entry point, on the testbed's Grid Engine."""

import ast
import fcntl
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from entry_points import put_on_path, write_dist_info
from far import kill_agents
from support import (
    ROOT,
    add_target,
    logged,
    processes_of,
    processes_running,
    reaches,
    wait_for,
    write,
)

import farside
import farside.plugins.batch
from farside.config.documents import read_toml
from farside.testing import Conformance, Harness

EXAMPLE = ROOT / "examples/gridengine"
MODULE = EXAMPLE / "farside_gridengine.py"
OPTIONS = {"on": "gridengine", "memory": "400M"}

pytestmark = pytest.mark.xdist_group("gridengine")


def run(*words):
    return subprocess.check_output(words, text=True)


def qstat():
    """The state of each task, by its id."""
    rows = ElementTree.fromstring(run("qstat", "-xml", "-g", "d")).iter("job_list")
    return {
        f"{row.findtext('JB_job_number')}.{row.findtext('tasks')}": row.findtext("state")
        for row in rows
    }


def shell(script, **options):
    return farside.command(["sh", "-c", script], **{**OPTIONS, **options})


def output_of(task):
    job = task.submit()
    job.result()
    return list(job.logs())


def sleeper(**options):
    """A running job that says when it is told to stop."""
    job = shell("trap 'echo stopping; exit 1' TERM; echo up; sleep 600 & wait", **options).submit()
    logged(job, "up")
    return job


@pytest.fixture(scope="session")
def site_packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site-packages")
    project = read_toml(str(EXAMPLE / "pyproject.toml"))["project"]
    write_dist_info(folder, project["name"], project["entry-points"])
    shutil.copy(MODULE, folder)
    return folder


@pytest.fixture
def installed(home, site_packages, monkeypatch):
    put_on_path(site_packages, monkeypatch)


@pytest.fixture
def grid(home, installed, testbed):
    """The whole of the cluster; it gives the folder of farside's state there."""
    with open(f"{testbed('GRIDENGINE')}/configured") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield home / "gridengine"
        if left := qstat():
            subprocess.run(["qdel", *left], capture_output=True)
            wait_for(lambda: not qstat())


@pytest.mark.slow
class TestGridEngine(Conformance):
    @pytest.fixture
    def harness(self, grid):
        return Harness(
            options=OPTIONS,
            cpus=8,
            gpus=2,
            cut_off=lambda: kill_agents(grid),
            running=lambda: [*processes_of(grid), *qstat()],
        )


# Settings.


def test_a_jobs_settings_win_over_its_targets(grid, home):
    on = add_target(home, "lab", url="gridengine", queue="main", project="lab")
    script = 'echo $QUEUE; qstat -j "$JOB_ID" | grep ^project'
    queue, project = output_of(shell(script, on=on, settings={"gridengine.queue": "short"}))
    assert (queue, project.split()) == ("short", ["project:", "lab"])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"gridengine.qeue": "short"}, "no setting 'qeue'. Did you mean 'queue'"),
        ({"gridengine.queue": "short -b y"}, "queue: 'short -b y' is not a name"),
        ({"gridengin.queue": "short"}, "no plug-in has the kind 'gridengin'"),
        ({"slurm.partition": "main"}, "slurm is built in"),
    ],
)
def test_a_wrong_setting_is_refused(installed, settings, said):
    with pytest.raises(farside.SpecError, match=said):
        shell("true", settings=settings).submit()


def test_a_targets_unknown_setting_is_refused(installed, home):
    on = add_target(home, "lab", url="gridengine", porject="lab")
    with pytest.raises(farside.SpecError, match=r"no setting 'porject'\. Did you mean 'project'"):
        shell("true", on=on).submit()


def test_what_the_cluster_could_never_run_is_refused_by_name(grid):
    cases = {
        'unknown queue "nope"': {"settings": {"gridengine.queue": "nope"}},
        'project "nope" does not exist': {"settings": {"gridengine.project": "nope"}},
        "no resource 'nope'": {"settings": {"gridengine.memory_resource": "nope"}},
        "h_rt=.*no suitable queues": {"on": "gridengine:///short", "timeout": "1h"},
        "3 GPUs": {"gpus": 3},
        "`memory`": {"memory": "900T"},
        "`priority`": {"priority": 1},
        "`nodes`": {"nodes": 2},
    }
    for said, options in cases.items():
        with pytest.raises(farside.Unsatisfiable, match=said):
            shell("true", **options).submit()
    assert qstat() == {}


# Running.


def test_a_map_is_one_array(grid):
    def ids(_):
        return os.environ["JOB_ID"], os.environ["SGE_TASK_ID"]

    task = farside.task(ids, name="1st", **OPTIONS)  # qsub takes no name that begins so.
    numbers, tasks = zip(*task.map(range(3)))
    assert len(set(numbers)) == 1
    assert tasks == ("1", "2", "3")


def test_setup_runs_in_bash_whatever_the_queues_shell(grid, home):
    on = add_target(home, "lab", url="gridengine", setup='export TASK="${SGE_TASK_ID/1/first}"')
    assert output_of(shell("echo $TASK", on=on)) == ["first"]


def test_a_retry_asks_grid_engine_for_more_memory(grid):
    def hold():
        if farside.context().attempt == 1:
            held = b"x" * 400 * 2**20
            subprocess.run(["sleep", "600"])
            return len(held)
        return subprocess.check_output(["qstat", "-j", os.environ["JOB_ID"]], text=True)

    assert "mem_free=600M" in farside.task(hold, on="gridengine", memory="300M", retries=1).run()


def test_a_warm_allocation_takes_only_jobs_that_it_has_time_for(grid):
    task = shell("echo $JOB_ID", keep_warm=60, timeout=5)
    first = output_of(task)
    [idle] = wait_for(lambda: list(grid.glob("*/idle/*")))
    ends = int(idle.name.split("_")[3])
    assert 100 < ends - idle.stat().st_mtime < 140
    assert output_of(task) == first


def test_a_job_that_is_not_told_its_gpus_fails_to_start(grid):
    status = shell("true", on="gridengine:///short", gpus=1, cpus=1).submit().wait()
    assert status.reason == "setup"
    assert "no prolog that sets CUDA_VISIBLE_DEVICES" in status.message


def test_qdel_ends_a_job_that_waits(grid):
    sleeper(cpus=8)
    running = qstat()
    job = shell("true", retries=1).submit()
    [waiting] = wait_for(lambda: qstat().keys() - running.keys())
    run("qdel", waiting)
    status = job.wait()
    assert (status.state, status.attempt) == ("failed", 1)
    assert "it was cancelled there while it waited" in status.message


def test_qdel_stops_a_job_that_runs_gently_and_for_good(grid):
    job = sleeper(retries=1)
    run("qdel", *qstat())
    status = job.wait()
    assert (status.state, status.attempt) == ("cancelled", 1)
    assert status.message == "Cancelled in Grid Engine, with qdel."
    assert list(job.logs()) == ["up", "stopping"]


def test_the_warning_of_a_suspension_does_not_end_a_job(grid):
    job = sleeper()
    [task] = qstat()
    run("qmod", "-sj", task)
    [allocation] = processes_running("allocation", grid)
    wait_for(lambda: allocation.status() == "stopped")
    run("qmod", "-usj", task)
    wait_for(lambda: allocation.status() != "stopped")
    reaches(job, "running").cancel()
    assert list(job.logs()) == ["up", "stopping"]


def test_a_queues_own_time_limit_is_a_timeout(grid, request):
    request.addfinalizer(lambda: run("qconf", "-mattr", "queue", "h_rt", "0:10:0", "short"))
    run("qconf", "-mattr", "queue", "h_rt", "0:0:4", "short")
    status = sleeper(on="gridengine:///short").wait()
    assert status.reason == "timeout"
    assert "Grid Engine's time limit" in status.message


def test_a_job_waits_for_room_at_the_limit_on_jobs(grid, request):
    usual = Path(os.environ["SGE_ROOT"], "global")
    request.addfinalizer(lambda: run("qconf", "-Mconf", usual))
    run(
        "qconf",
        "-Mconf",
        write("../global", re.sub(r"max_u_jobs.*", "max_u_jobs 1", usual.read_text())),
    )
    first = sleeper()
    second = shell("true").submit()
    wait_for(lambda: "only 1 jobs are allowed per user" in second.status().message)
    first.cancel()
    assert second.result() == 0


def test_targets_shows_each_queue(grid, user):
    sleeper(cpus=7, gpus=1)
    main, short = user.json("targets", "gridengine")
    assert (main["name"], main["cpus"], main["free_cpus"]) == ("main", 8, 1)
    assert (short["name"], short["cpus"], short["free_cpus"]) == ("short", 2, 1)
    assert [gpu["user"] for gpu in main["gpus"]] == [None, "in use"]
    assert 0 < main["free_memory"] < main["memory"]


def test_a_qmaster_that_is_down_is_unreachable(grid):
    from farside_gridengine import GridEngine

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = {**os.environ, "SGE_QMASTER_PORT": str(closed.getsockname()[1])}
        with pytest.raises(farside.plugins.batch.Unreachable):
            GridEngine(environment).list_jobs()


def test_the_plug_in_is_sent_to_a_login_node_with_python_39(grid, servers, testbed, home):
    python = f"{testbed('DIR')}/cache/python39/bin/python3"
    url = f"gridengine://{testbed('LOGIN')}/short"
    on = servers.target("far", url, home=str(home.parent / "login"), python=python)
    assert output_of(shell("echo $QUEUE", on=on)) == ["short"]
    [sent] = Path(home.parent / "login").glob("*/scheduler.py")
    assert sent.read_text() == MODULE.read_text()


def test_the_module_imports_only_public_names():
    tree = ast.parse(MODULE.read_text(), feature_version=(3, 9))
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module == "farside.plugins.batch":
            assert {alias.name for alias in node.names} <= set(farside.plugins.batch.__all__)
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module)
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names
