import os
import signal

import pytest
from far import kill_agents, squeue
from support import agent_pid, containers, fake_nvidia, kill_watcher, processes_of, runner_pid

from farside.testing import Conformance, Harness


def on_this_machine(options, running, **more):
    cards = fake_nvidia("NVIDIA L4", "NVIDIA L4")
    cut_off = lambda: os.kill(agent_pid(), signal.SIGKILL)  # noqa: E731
    gpus = 0 if options["on"] == "podman" else len(cards)  # The testbed's has no device files.
    return Harness(options=options, cpus=2, gpus=gpus, cut_off=cut_off, running=running, **more)


class TestLocal(Conformance):
    @pytest.fixture(params=["warm", "cold"])
    def harness(self, request, home):
        options = {"on": "local", "preload": request.param == "warm"}
        return on_this_machine(options, lambda: processes_of(home))


class TestContainers(Conformance):
    @pytest.fixture(params=["docker", "podman"])
    def harness(self, request, home, engines):
        engine = request.param
        return on_this_machine(
            {"on": engine},
            lambda: processes_of(home) + containers(engine),
            signal_runner=lambda job, number: os.kill(runner_pid(job), number),
        )


class TestSsh(Conformance):
    @pytest.fixture(params=["ada@host-a", "bob@host-b"])
    def harness(self, request, servers):
        far = servers.far_home(request.param.partition("@")[0])
        servers.gpus(0, 0)
        return Harness(
            options={"on": servers.target("far", f"ssh://{request.param}")},
            cpus=2,
            gpus=2,
            cut_off=lambda: (kill_agents(far), servers.cut()),
            running=lambda: processes_of(far),
        )


class TestSlurm(Conformance):
    @pytest.fixture
    def harness(self, cluster):
        return Harness(
            options={"on": "slurm", "memory": "400M"},
            cpus=8,
            gpus=4,
            cut_off=lambda: kill_agents(cluster),
            running=lambda: processes_of(cluster) + squeue(),
        )


class TestKubernetes(Conformance):
    """With no store, so each job has a volume."""

    @pytest.fixture
    def store(self):
        return {}

    @pytest.fixture
    def harness(self, home, kube, index, store):
        return Harness(
            options={"on": kube.target("far", **store)},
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
