"""A controller that has crashed says wrong things, and two agents may each act on them.

A crash loses a job only by chance, so stand-ins for Slurm's commands say what it would then.
"""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from far import squeue, stand_in, stand_in_for_submits
from support import logged, processes_running, wait_for

import farside
from farside.state.home import Home


@pytest.fixture
def listings(cluster):
    """Has squeue's listings pass through a sed script. Gives the process that asked for each."""
    log = Path("../listings").resolve()
    log.touch()

    def set_up(script=""):
        is_listing = 'case "$*" in *--states=all*) ;; *) exec $real "$@";; esac'
        stand_in("squeue", f'{is_listing}\necho $PPID >>{log}\n$real "$@" | sed "{script}"')
        return lambda: [int(pid) for pid in log.read_text().split()]

    return set_up


def until_opened(gate):
    script = f"echo attempt $FARSIDE_ATTEMPT; until [ -e {gate} ]; do sleep 0.1; done"
    job = farside.command(script, on="slurm", memory="200M", retries=1).submit()
    logged(job, "attempt 1")
    return job


@pytest.mark.parametrize("script", ["d", "s/|RUNNING|/|PENDING|/"], ids=["missing", "pending"])
def test_a_job_that_slurm_has_forgotten_is_not_retried_while_it_runs(listings, script):
    askers = listings(script)
    stand_in("scancel", "exit 0")
    gate = Path("../open").resolve()
    job = until_opened(gate)
    so_far = len(askers())
    wait_for(lambda: job.status() and len(askers()) >= so_far + 4, 120)
    assert job.status().attempt == 1
    gate.touch()
    assert (job.result(), job.status().attempt, list(job.logs())) == (0, 1, ["attempt 1"])


def test_a_forgotten_job_is_retried_once_it_falls_silent(cluster, listings):
    listings("d")
    gate = Path("../open").resolve()
    job = until_opened(gate)
    (native_id,) = squeue("--format=%i")
    for process in processes_running("node.agent.forkserver", cluster):  # Its runner is one.
        process.kill()
    wait_for(lambda: native_id not in squeue("--format=%i"))
    gate.touch()
    assert (job.result(), list(job.logs())) == (0, ["attempt 1", "attempt 2"])


def test_an_allocation_that_starts_twice_leaves_the_job_to_the_first(cluster, listings):
    askers = listings()
    gate = Path("../open").resolve()
    job = until_opened(gate)
    (batch,) = cluster.glob("cluster/batches/*")
    subprocess.run(["sbatch", "--output=/dev/null", batch / "script", batch.name], check=True)
    wait_for(lambda: squeue("--format=%T") == ["RUNNING", "RUNNING"])
    so_far = len(askers())
    wait_for(lambda: job.status() and len(askers()) >= so_far + 2, 120)
    assert job.status().attempt == 1
    gate.touch()
    assert (job.result(), list(job.logs())) == (0, ["attempt 1"])
    assert wait_for(lambda: not squeue())


def test_an_agent_follows_the_submit_with_which_another_has_replaced_its_own(cluster, listings):
    askers = listings()
    refused = Path("../refused").resolve()
    stand_in_for_submits(
        f'[ -e {refused} ] && exec $real "$@"\n'
        f"touch {refused}; echo Unable to contact slurm controller >&2; exit 1"
    )
    job = farside.command("true", on="slurm", memory="200M", slurm={"hold": True}).submit()
    wait_for(refused.exists)
    (first,) = processes_running("agent.boot", cluster)
    first.send_signal(signal.SIGSTOP)
    try:
        os.unlink(Home(str(cluster)).lock)
        os.unlink(Home(str(cluster)).agent_socket)
        (native_id,) = wait_for(lambda: job.status() and squeue("--format=%i"), 120)
    finally:
        first.send_signal(signal.SIGCONT)
    so_far = askers().count(first.pid)
    wait_for(lambda: askers().count(first.pid) >= so_far + 2, 120)
    assert squeue("--format=%i") == [native_id]
    subprocess.run(["scontrol", "release", native_id], check=True)
    assert (job.wait().state, job.status().attempt) == ("succeeded", 1)
