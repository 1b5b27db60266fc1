"""The command that starts a job's other nodes from its allocation. A script stands in for srun."""

from pathlib import Path

import pytest
from support import wait_for

from farside.backends.batch.node import secondary_node
from farside.backends.slurm.node.scheduler import Slurm

NO_STEP = "srun: error: Unable to create step for job 203: "
NOT_REGISTERED = NO_STEP + "Memory required by task is not available"
DOWN = "srun: error: Unable to confirm allocation for job 203: Unable to contact slurm controller"


def output_after(refusal):
    """Keep a step going whose first try is refused, and return what its last try printed."""
    script = 'if [ -e log ]; then echo ran >>log; else echo "$0" >log; exit 1; fi'
    step = secondary_node.Step(["sh", "-c", script, refusal], "log", Slurm.nodes_not_ready)
    wait_for(lambda: not step.keep_going())
    return step.output().strip()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("refusal", [NOT_REGISTERED, DOWN])
def test_a_step_outlasts_a_restart_of_the_controller(refusal):
    assert output_after(refusal) == "ran"
    assert Path("log").read_text() == f"{refusal}\nran\n"


@pytest.mark.parametrize("error", [NO_STEP + "Invalid generic resource", "Node 1: it timed out"])
def test_any_other_failure_is_final(error):
    assert output_after(error) == error


def test_a_refusal_that_lasts_is_final(monkeypatch):
    monkeypatch.setattr(secondary_node, "_NOT_READY_PATIENCE", 0)
    assert output_after(NOT_REGISTERED) == NOT_REGISTERED
