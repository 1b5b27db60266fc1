"""`farside doctor TARGET --run`."""

import getpass
import json
import signal
import socket
from datetime import datetime

import pytest
from cloud_gce import end_time_of
from far import squeue
from support import add_target, containers, processes_of, wait_for

import farside

pytestmark = pytest.mark.slow

CHECKS = (
    "start",
    "cancel",
    "function",
    "files",
    "retry",
    "CPU limit",
    "memory limit",
    "time limit",
    "cleaning",
)
ALL_PASSED = {**dict.fromkeys(CHECKS, "passed"), "GPU": "skipped"}


def outcomes(user, *words, status=0):
    report = json.loads(user.farside("doctor", "--run", "--json", *words, status=status).stdout)
    assert report["passed"] == (status == 0)
    return {check["name"]: check["outcome"] for check in report["checks"]}


def test_this_machine_passes_and_nothing_is_left(user, home, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    assert outcomes(user) == ALL_PASSED
    assert farside.jobs() == []
    assert list(scratch.glob("farside-doctor-*")) == []
    assert list((tmp_path / "work").iterdir()) == []


def test_a_targets_defaults_do_not_change_what_a_check_means(user, home):
    defaults = {"gpus": 8, "retries": 3, "nodes": 2, "inputs": "absent", "notify": "UNSET_URL"}
    add_target(home, "lab", url="local", defaults=defaults)
    assert outcomes(user, "lab") == ALL_PASSED


def test_a_failure_is_explained_but_the_report_names_nothing_private(user, home, tmp_path):
    python = tmp_path / "bin" / "secret-project-python"
    python.write_text("#!/bin/sh\nexit 1\n")
    python.chmod(0o755)
    add_target(home, "secret-target", url="local", python=str(python))

    done = user.farside("doctor", "--run", "secret-target", status=125)

    assert str(python) in done.stderr
    assert "start         FAILED" in done.stdout
    assert "files         skipped  no job can start" in done.stdout
    for private in ("secret", "/", getpass.getuser(), socket.gethostname()):
        assert private not in done.stdout
    assert farside.jobs() == []


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGTERM"])
def test_an_interruption_removes_the_jobs(user, home, name):
    blocker = farside.command(["sleep", "600"], cpus=2).submit()
    with user.start("-m", "farside", "doctor", "--run") as doctor:
        for line in doctor.stderr:
            if "Waiting for" in line:
                break
        doctor.send_signal(signal.Signals[name])
        assert doctor.wait() == 130
    assert farside.jobs() == [blocker]


def test_a_job_that_gets_no_place_fails_the_check(user, home):
    farside.command(["sleep", "600"], cpus=2).submit()
    done = user.farside("doctor", "--run", "--queue-timeout", "1s", status=125)
    assert "FAILED   the job was not given a place in time" in done.stdout


def test_a_jobs_option_needs_run(user):
    done = user.farside("doctor", "--gpus", "1", status=125)
    assert "--gpus is for the jobs of --run" in done.stderr


def test_a_gpu_that_was_asked_for_must_be_there(user):
    done = user.farside("doctor", "--run", "--gpus", "H100", status=125)
    assert "H100" in done.stderr
    assert farside.jobs() == []


def test_docker_passes(user, home, engines):
    assert outcomes(user, "docker") == ALL_PASSED
    assert containers() == []


def test_a_server_passes(user, servers):
    assert outcomes(user, servers.target("far", "ssh://ada@host-a")) == ALL_PASSED
    assert list(servers.far_home().glob("jobs/*")) == []


def test_slurm_passes(user, cluster):
    assert outcomes(user, "slurm", "--gpus", "0") == ALL_PASSED
    wait_for(lambda: not squeue())


def test_a_gpu_that_has_no_driver_fails_on_slurm(user, cluster):
    assert outcomes(user, "slurm", status=125) == {**ALL_PASSED, "GPU": "failed"}


def test_kubernetes_passes(user, home, kube, index):
    assert outcomes(user, kube.target("far"), "--gpus", "0") == ALL_PASSED
    wait_for(lambda: not kube.running() and not processes_of(home))


def test_a_cloud_shows_the_most_that_it_can_cost_and_asks(user, rent):
    account = rent("ec2", boot=False)
    done = user.farside("doctor", "--run", "ec2", status=125)
    # Half an hour for each attempt: nine at $0.1125 an hour, and one with a GPU at $0.8266.
    assert "these 9 jobs rent machines for at most $0.92" in done.stderr
    assert "add --yes" in done.stderr
    assert account.cloud.machines == []
    assert farside.jobs() == []


def longest_life_of(machine):
    """The seconds from a GCE machine's creation to its deadline."""
    created = datetime.fromisoformat(machine.instance["creationTimestamp"]).timestamp()
    return end_time_of(machine.body["scheduling"]) - created


def test_a_cloud_passes_on_machines_whose_deadlines_hold_the_cost(user, rent):
    account = rent("gce")
    assert outcomes(user, "gce", "--gpus", "0", "--yes") == ALL_PASSED
    wait_for(lambda: not account.cloud.alive())
    assert 0 < sum(map(longest_life_of, account.cloud.machines)) <= 9 * 1800
