"""This farside opens the state folder of every release, with all other machines out of reach."""

import os
import socket
import sys

import pytest
from kept import HOST, PROJECT, PYTHON, STATES, cli, outputs, printed, restore, seen
from support import write

import farside

ON_A_SERVER = "ssh", "slurm", "ec2", "gce"  # Their outputs stay there, or in the store.
FAR = *ON_A_SERVER, "kubernetes"
UNFINISHED = "waiting", "interrupted"


@pytest.fixture(params=sorted(os.listdir(STATES)))
def expected(request, home, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    for tool in ("ssh", "docker", "podman", "sbatch"):
        write(home.parent / "bin" / tool, "#!/bin/sh\nexit 255\n").chmod(0o755)
    return restore(STATES / request.param, home)


def known(now, then):
    """`now`, less the fields that have been added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: known(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(known, now, then))
    return now


def test_every_job_reads_as_it_did(expected, home):
    for id, then in expected["jobs"].items():
        job = farside.job(id)
        now = seen(job, with_outputs=job.name not in ON_A_SERVER)
        if job.name in ON_A_SERVER:
            with pytest.raises(farside.TargetError):
                outputs(job)
            del then["outputs"]
        assert known(now, then) == then
        assert now.get("outputs") == then.get("outputs")
        assert job.status().message in cli("show", id)
    for id, results in expected["groups"].items():
        assert repr(list(farside.group(id))) == results
    assert cli("logs", "command").startswith("hello\n")

    everything = [*expected["unfinished"], *expected["jobs"]]
    for _ in "with its index", "without":
        assert [each["id"] for each in printed("ls", "--all")] == everything
        (home / "index.jsonl").unlink()
    assert len(cli("ls", "--all").splitlines()) == 1 + len(everything)

    plan = printed("plan", "--file", str(home / "job.yaml"))
    assert plan["options"] == printed("show", "command")["options"]

    cli("rm", *(job.id for job in farside.jobs() if job.name not in (*FAR, *UNFINISHED)))
    cli("rm", "--force", *(job.id for job in farside.jobs()))
    assert not os.listdir(home / "jobs")


def move_here(home):
    for file in (*home.glob("jobs/*/job.json"), *home.glob("hosts/*/queue/*")):
        text = file.read_text().replace(PYTHON, sys.executable).replace(PROJECT, os.getcwd())
        file.write_text(text)
    for folder in home.glob(f"hosts/{HOST}"):
        folder.rename(folder.with_name(socket.gethostname()))


@pytest.mark.slow
def test_kept_jobs_go_on_and_run_again_after_a_collection(expected, home):
    move_here(home)
    cli("gc", "--yes")
    waiting, interrupted = map(farside.job, UNFINISHED)
    assert waiting.result()["loss"] == 0.125
    assert (interrupted.status().reason, list(interrupted.logs())) == ("lost", ["up"])
    assert cli("rerun", "--resume", "retried") == "attempt 1\n"
    assert farside.job("retried").result() == 7
