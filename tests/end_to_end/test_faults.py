"""The fault campaign on each backend.

It restarts daemons, so it runs alone: see docs/internals/faults.md.
"""

import os
from functools import partial
from signal import SIGTERM
from urllib.parse import urlsplit

import psutil
import pytest
from campaign import faults
from campaign.rounds import Campaign
from campaign.witness import Witness
from far import squeue
from kube import ADMIN
from support import containers

# Each backend's part of all the faults.
SHARES = {
    "local": 35,
    "podman": 5,
    "ssh": 20,
    "slurm": 12,
    "k8s": 10,
    "ec2": 4,
    "gce": 4,
    "docker": 10,
}
ADA = 2001

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


@pytest.fixture
def campaign(request, home, testbed, tmp_path):
    """`campaign(name, options, faults, ...)` runs it, with the faults that every backend gets."""
    if not (total := request.config.getoption("--faults")):
        pytest.skip("runs alone: python3 scripts/dev.py faults")
    assert os.uname().nodename == "testbed", "it must run under `testbed/testbed enter`"
    clock, damaged, seed = faults.Clock(tmp_path / "clock"), [], request.config.getoption("--seed")

    def run(name, options, own, running=list, far_homes=()):
        disks = [folder for folder in (home, *far_homes) if folder.is_mount()]
        common = {
            "runner": partial(faults.kill, role="runner"),
            "full disk": partial(faults.fill, disks=disks),
            "clock": clock.jump,
            "truncation": partial(faults.truncate, homes=[home, *far_homes], damaged=damaged),
        }
        kinds = {**common, **own}
        options = {"packages": None if name == "local" else [], **options}

        def left():
            return [*faults.serving("runner"), *running()]

        with Witness(testbed("IP")) as witness:
            made = Campaign(name, seed, witness, clock.python, options, kinds, left, damaged)
            made.run(-(-total * SHARES[name] // sum(SHARES.values())))
        print(f"\n| {name} | {made.row()} |")
        if made.violations:
            print(*made.violations[:3], sep="\n\n", flush=True)  # The next backend takes minutes.
            pytest.fail(made.violations[0], pytrace=False)

    with faults.small_disk(home):
        yield run


AGENT = {"agent": partial(faults.kill, role="agent")}
WATCHER = {"watcher": partial(faults.kill, role="watcher")}


def test_local(campaign):
    campaign("local", {"on": "local", "keep_warm": 5}, AGENT)


def test_podman(campaign, engines):
    campaign("podman", {"on": "podman"}, AGENT, partial(containers, "podman", stopped=False))


def test_ssh(campaign, servers):
    own = {
        "cut": lambda chance: faults.cut(chance, 22),
        "reboot": partial(faults.reboot, host="host-c"),
    }
    with faults.small_disk(servers.far_home(), ADA) as far:
        options = {"on": servers.target("far", "ssh://ada@host-c")}
        campaign("ssh", options, {**AGENT, **own}, far_homes=[far])


def test_slurm(campaign, cluster):
    own = {
        "cut": lambda chance: faults.cut(chance, 6817),
        "slurmctld": lambda chance: faults.restart(chance, "slurmctld", "squeue", by=SIGTERM),
        "slurmctld crash": lambda chance: faults.restart(chance, "slurmctld", "squeue"),
    }

    def left():
        """A controller that crashed may forget an ending, and list as running what has no step."""
        steps = (
            each for each in psutil.process_iter(["name"]) if each.info["name"] == "slurmstepd"
        )
        return [*steps, *squeue("--states=PENDING,SUSPENDED,COMPLETING")]

    with faults.slurm_administrator():
        campaign("slurm", {"on": "slurm", "memory": "400M"}, {**AGENT, **own}, left, [cluster])


def test_kubernetes(campaign, kube, testbed):
    ready = testbed("KUBECTL"), "--kubeconfig", ADMIN, "get", "--raw=/readyz"
    own = {
        "cut": lambda chance: faults.cut(chance, 6443),
        "API server": lambda chance: faults.restart(chance, "kube-apiserver", *ready),
    }
    campaign("k8s", {"on": "k8s"}, {**WATCHER, **own}, kube.running)


@pytest.mark.parametrize("kind", ["ec2", "gce"])
def test_clouds(campaign, rent, testbed, kind):
    account = rent(kind)
    target = account.target("far", max_machines=1, defaults={"timeout": "10m", "keep_warm": 5})
    ports = [urlsplit(url).port for url in (testbed("S3"), account.cloud.endpoint)]
    own = {**AGENT, **WATCHER, "cut": lambda chance: faults.cut(chance, *ports)}
    campaign(kind, {"on": target}, own, account.cloud.alive)


def test_docker(campaign, engines):
    own = {"dockerd": lambda chance: faults.restart(chance, "docker", "docker", "version")}
    campaign("docker", {"on": "docker"}, {**AGENT, **own}, partial(containers, stopped=False))
