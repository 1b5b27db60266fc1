"""The fault campaign's scenarios, each with its target and the faults that can strike there.

Some restart daemons, so `python3 scripts/dev.py faults` runs them: see docs/internals/faults.md.
"""

import json
import os
import signal
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest
from campaign.faults import daemons, disks, kinds, machines, tmp
from campaign.faults.clock import Clock
from campaign.faults.processes import OwnProcesses
from campaign.rounds import Campaign, Stage
from campaign.scenarios import SCENARIOS, SHORT, faults_by_scenario
from campaign.witness import Witness
from far import squeue
from kube import ADMIN
from support import ROOT, add_target, containers, wait_for

ADA = 2001
SSH_PORT = 22
SLURMCTLD_PORT = 6817
API_SERVER_PORT = 6443
HELPER_IDLE = 60  # Seconds for which the pod that reads a volume stays after its last use.
LONGEST_RUN = 1.5  # Seconds.
LONGEST_SAVED_RUN = 4  # Where files are saved to a store, which is first done after a second.

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def scenarios(*names):
    return pytest.mark.parametrize("name", names)


@pytest.fixture(scope="module")
def private_tmp(request, testbed, tmp_path_factory):
    """The folder that stands for farside's in /tmp."""
    if not request.config.getoption("--faults"):
        pytest.skip("runs alone: python3 scripts/dev.py faults")
    assert os.uname().nodename == "testbed", "it must run under `testbed/testbed enter`"
    folder = tmp_path_factory.mktemp("tmp")
    tmp.make_private(folder)
    return folder


@pytest.fixture
def campaign(request, name, private_tmp, home, testbed, tmp_path):
    """A function that runs the scenario `name`, with the faults that every target gets."""
    option = request.config.getoption
    count = faults_by_scenario(option("--faults"))[name]
    if not count:
        pytest.skip("has no part in so short a campaign")
    output = ROOT / option("--faults-folder")
    clock = Clock(tmp_path / "clock")

    def run(options, roles, faults=(), leftovers=list, far_homes=(), mounts=list, **stage_options):
        """`roles` are those of the processes to kill, and `faults` are the target's own."""
        homes = [home, *far_homes]
        processes = OwnProcesses([tmp_path, *far_homes], mounts)
        damaged = set()
        all_faults = {
            **{role: partial(processes.kill, role=role) for role in ("runner", *roles)},
            "driver": partial(processes.kill_driver, home=home),
            "full disk": partial(disks.fill, disks=[each for each in homes if each.is_mount()]),
            "truncation": partial(disks.truncate, homes=homes, damaged=damaged),
            "clock": clock.jump,
            "cleaned tmp": partial(tmp.clean, private=private_tmp, claims=tmp_path / "claims"),
            **dict(faults),
        }
        stage = Stage(
            home=home,
            python=clock.python,
            options={"packages": [], **options},
            faults=all_faults,
            leftovers=lambda: [*processes.find("runner"), *leftovers()],
            damaged=damaged,
            far_homes=list(far_homes),
            **stage_options,
        )
        longest = LONGEST_SAVED_RUN if SCENARIOS[name].saves_files else LONGEST_RUN
        with Witness(testbed("IP"), longest) as witness:
            selected = kinds.select(option("--kinds"))
            rounds = Campaign(name, option("--seed"), stage, witness, selected, output)
            rounds.run(count)
        report(rounds.figures, output / f"{name}.json")

    with disks.small_disk(home):
        yield run


def report(figures, path):
    """Write a scenario's figures, and fail if it had a violation."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(vars(figures)))
    print(dict(figures.jobs))
    if figures.violations:
        pytest.fail("\n\n".join(figures.violations[:3]), pytrace=False)


@scenarios("local")
def test_this_machine(campaign):
    campaign({"on": "local", "keep_warm": 5, "packages": None}, ["agent", "forkserver"])


@scenarios("ssh", "ssh-nodes")
def test_servers(campaign, name, servers):
    hosts = ["ada@host-c"] if name == "ssh" else ["ada@host-c", "ada@host-a"]
    faults = {
        "cut": partial(daemons.cut, ports=[SSH_PORT]),
        "reboot": partial(daemons.reboot, host="host-c"),
        "cleaned server tmp": partial(tmp.clean_on_server, host="host-c", uid=ADA),
    }
    with disks.small_disk(servers.far_home(), ADA) as far_home:
        options = {"on": servers.target("far", "ssh", hosts=hosts)}
        campaign(options, ["agent", "forkserver"], faults, far_homes=[far_home], is_findable=True)


@scenarios("slurm", "slurm-warm")
def test_cluster(campaign, name, home, cluster):
    restart = partial(daemons.restart, daemon="slurmctld", ready=["squeue"])
    faults = {
        "cut": partial(daemons.cut, ports=[SLURMCTLD_PORT]),
        "slurmctld": partial(restart, by=signal.SIGTERM),
        "slurmctld crash": restart,
    }

    def leftovers():
        """A controller that crashed may forget an ending, and list as running what has no step."""
        processes = psutil.process_iter(["name"])
        steps = [process for process in processes if process.info["name"] == "slurmstepd"]
        return [*steps, *squeue("--states=PENDING,SUSPENDED,COMPLETING")]

    options = {"on": add_target(home, "far", url=f"slurm://?home={cluster}"), "memory": "400M"}
    if name == "slurm-warm":
        options["keep_warm"] = 5
    with daemons.slurm_administrator():
        campaign(
            options,
            ["agent", "forkserver", "allocation"],
            faults,
            leftovers,
            far_homes=[cluster],
            nodes_options={"slurm": {"partition": "pair"}},
            is_findable=True,
        )


@scenarios("k8s-volume", "k8s-warm", "k8s-store")
def test_namespace(campaign, name, request, kube, testbed):
    ready = [testbed("KUBECTL"), "--kubeconfig", ADMIN, "get", "--raw=/readyz"]
    faults = {
        "eviction": partial(machines.evict, kube=kube),
        "cut": partial(daemons.cut, ports=[API_SERVER_PORT]),
        "API server": partial(daemons.restart, daemon="kube-apiserver", ready=ready),
    }
    options = {"on": "k8s"}
    if name == "k8s-store":
        options["on"] = kube.target("far", store=request.getfixturevalue("bucket"))
    if name == "k8s-warm":
        options["keep_warm"] = 5
    campaign(
        options,
        ["watcher", "forkserver"],
        faults,
        partial(machines.pods_but_helpers, kube),
        mounts=partial(machines.mounts_of_pods, kube),
        is_findable=True,
    )
    if request.config.getoption("--faults") >= SHORT:
        wait_for(lambda: not kube.running(), HELPER_IDLE + 30)


@scenarios("ec2", "gce")
def test_cloud(campaign, name, rent, testbed):
    account = rent(name)
    cloud = account.cloud
    defaults = {"timeout": "10m", "keep_warm": 5, "spot": True}
    ports = [urlsplit(url).port for url in (testbed("S3"), cloud.endpoint)]
    faults = {
        "spot notice": partial(machines.preempt, cloud=cloud, with_notice=True),
        "spot loss": partial(machines.preempt, cloud=cloud, with_notice=False),
        "cut": partial(daemons.cut, ports=ports),
    }
    campaign(
        {"on": account.target("far", max_machines=1, defaults=defaults)},
        ["agent", "watcher", "forkserver"],
        faults,
        cloud.billable,
        mounts=partial(machines.mounts_of_machines, cloud),
        is_findable=True,
    )


@scenarios("podman", "docker")
def test_containers(campaign, name, engines):
    faults = {}
    if name == "docker":
        faults["dockerd"] = partial(daemons.restart, daemon="docker", ready=["docker", "version"])
    leftovers = partial(containers, name, stopped=False)
    campaign({"on": name}, ["agent", "forkserver"], faults, leftovers)
