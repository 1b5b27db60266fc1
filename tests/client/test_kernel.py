"""Jobs that a real notebook kernel submits."""

import base64

import pytest
from support import wait_for

import farside

pytestmark = pytest.mark.slow

WAIT = """
import farside, os, time

def wait():
    while not os.path.exists("go"):
        time.sleep(0.01)
    return "whole"

farside.task(wait).run()
"""


@pytest.fixture
def kernel(home):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def start_waiting(client):
    """Run a cell whose job waits for a file, and return that job once the cell is following it."""
    client.execute(WAIT)
    while "farside: job" not in client.get_iopub_msg(timeout=60)["content"].get("text", ""):
        pass
    return wait_for(lambda: farside.jobs("running"))[0]


def test_a_restart_leaves_the_job_running(kernel):
    manager, client = kernel
    job = start_waiting(client)
    manager.restart_kernel()
    open("go", "w").close()
    assert job.result() == "whole"


def test_an_interrupt_cancels_the_job(kernel):
    manager, client = kernel
    job = start_waiting(client)
    manager.interrupt_kernel()
    assert job.wait(60).state == "cancelled"


def test_a_jobs_plots_are_shown(kernel):
    pytest.importorskip("matplotlib")
    cell = """
import farside
import matplotlib.pyplot as plt

def draw():
    plt.plot([1, 2])
    plt.show()
    plt.plot([2, 1])
    return 7

assert farside.task(draw).run() == 7
"""
    messages = []
    reply = kernel[1].execute_interactive(cell, output_hook=messages.append, timeout=120)
    assert reply["content"].get("traceback") is None
    shown = [each["content"]["data"] for each in messages if each["msg_type"] == "display_data"]
    assert [base64.b64decode(each["image/png"])[:4] for each in shown] == [b"\x89PNG"] * 2


def test_a_cells_change_to_a_module_reaches_the_job(kernel):
    with open("model.py", "w") as file:
        file.write("LR = float('0.001')\ndef train(): return LR")
    cells = [
        "import farside, model",
        "model.LR = 0.1",
        "assert farside.task(model.train).run() == 0.1",
    ]
    for cell in cells:
        reply = kernel[1].execute_interactive(cell, output_hook=id, timeout=120)
        assert reply["content"].get("traceback") is None
