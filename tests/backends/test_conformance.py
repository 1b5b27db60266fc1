import os
import signal

import pytest
from far import kill_agents, squeue
from support import (
    agent_pid,
    containers,
    fake_nvidia,
    kill_watcher,
    processes_of,
    runner_pid,
    write,
)

from farside.testing import Conformance, Harness


def on_this_machine(options, running, **more):
    cards = fake_nvidia("NVIDIA L4", "NVIDIA L4")
    cut_off = lambda: os.kill(agent_pid(), signal.SIGKILL)  # noqa: E731
    gpus = 0 if options["on"] == "podman" else len(cards)  # The testbed's has no device files.
    return Harness(options=options, cpus=2, gpus=gpus, cut_off=cut_off, running=running, **more)


SCRIPT = """
import gc, inspect, os, sys
import numpy
import edited

was_forked = gc.get_freeze_count() > 10_000
print(was_forked, edited.ANSWER, __name__, *sys.argv, len(inspect.stack()))
assert sys.path[0] == os.getcwd() == os.path.dirname(__file__)
assert os.environ["PYTHONPATH"].count("/node/boot") == 1
sys.exit(3)
"""


class WarmAndCold(Conformance):
    """For a target with warm starts. Its `harness` passes `preload` on."""

    @pytest.fixture(params=["warm", "cold"])
    def preload(self, request):
        return request.param == "warm"

    def test_13_a_script_starts_warm_with_its_next_edit(self, target, preload, request):
        if "host-b" in request.node.name:
            pytest.skip("host-b has no route to the index")
        if target.options["on"] != "local":
            request.getfixturevalue("index")
        write("pyproject.toml", "")
        write("main.py", SCRIPT)
        task = target.command(["main.py"], keep_warm=5)
        for answer in ("first", "second"):
            write("edited.py", f"ANSWER = {answer!r}")
            job = task.submit("word")
            assert job.wait().exit_code == 3, list(job.logs())
            assert list(job.logs()) == [f"{preload} {answer} __main__ main.py word 1"]


class TestLocal(WarmAndCold):
    @pytest.fixture
    def harness(self, home, preload):
        return on_this_machine({"on": "local", "preload": preload}, lambda: processes_of(home))


class TestContainers(Conformance):
    @pytest.fixture(params=["docker", "podman"])
    def harness(self, request, home, engines):
        engine = request.param
        return on_this_machine(
            {"on": engine},
            lambda: processes_of(home) + containers(engine),
            signal_runner=lambda job, number: os.kill(runner_pid(job), number),
        )


class TestSsh(WarmAndCold):
    @pytest.fixture(params=["ada@host-a", "bob@host-b"])
    def harness(self, request, servers, preload):
        far = servers.far_home(request.param.partition("@")[0])
        servers.gpus(0, 0)
        return Harness(
            options={"on": servers.target("far", f"ssh://{request.param}"), "preload": preload},
            cpus=2,
            gpus=2,
            cut_off=lambda: (kill_agents(far), servers.cut()),
            running=lambda: processes_of(far),
        )


class TestSlurm(WarmAndCold):
    @pytest.fixture
    def harness(self, cluster, preload):
        return Harness(
            options={"on": "slurm", "memory": "400M", "preload": preload},
            cpus=8,
            gpus=4,
            cut_off=lambda: kill_agents(cluster),
            running=lambda: processes_of(cluster) + squeue(),
        )


class TestKubernetes(WarmAndCold):
    """With no store, so each job has a volume."""

    @pytest.fixture
    def store(self):
        return {}

    @pytest.fixture
    def harness(self, home, kube, index, store, preload):
        return Harness(
            options={"on": kube.target("far", **store), "preload": preload},
            cpus=2,
            gpus=4,
            cut_off=lambda: kill_watcher(home),
            running=lambda: processes_of(home) + kube.running(),
        )


class TestKubernetesWithAStore(TestKubernetes):
    @pytest.fixture
    def store(self, bucket):
        return {"store": bucket}


class TestClouds(Conformance):
    @pytest.fixture(params=["ec2", "gce"])
    def harness(self, request, home, rent):
        account = rent(request.param)
        warm = {"timeout": "5m", "keep_warm": 10}
        return Harness(
            options={"on": account.target("far", max_machines=1, queue="one", defaults=warm)},
            cpus=2,
            cut_off=lambda: kill_watcher(home),
            running=lambda: processes_of(home) + account.cloud.alive(),
        )
