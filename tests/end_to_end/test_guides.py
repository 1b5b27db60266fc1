"""The tutorial and the guides, each followed as it is written."""

import contextlib
import io
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import nbformat
import numpy as np
import pexpect
import pytest
from guides import check_shown, follow, lead_to_testbed
from jupyter_client.manager import start_new_kernel
from support import logged

import farside

pytestmark = pytest.mark.slow

SERVER = "ssh://gpu1"
CLUSTER = "slurm://login"
ESCAPE_CODE = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")

# The tutorial's long run leaves a reader a minute. This one waits for its preemption instead.
SHORT_RUN = {"300": "9", "time.sleep(0.2)": "time.sleep(200 if epoch == 5 else 0)"}


@pytest.fixture
def server(request):
    lead_to_testbed(request, SERVER)


@pytest.fixture
def login(request, cluster):
    lead_to_testbed(request, CLUSTER)


@pytest.mark.parametrize(
    ("on", "length"), [(SERVER, "short"), ("local", "short"), (SERVER, "whole")]
)
@pytest.mark.timeout(600)  # The whole tutorial trains for 300 epochs, and the check does so again.
def test_the_tutorial(on, length, request):
    lead_to_testbed(request, on)
    changes = {f"server={SERVER}": f"server={on}", **(SHORT_RUN if length == "short" else {})}

    def first_checkpoint():
        logged(farside.job("long"), "epoch 5")

    follow("learn/tutorial.md", changes, first_checkpoint=first_checkpoint)

    job = farside.job("long")
    assert (job.target, job.status().attempt) == (on, 2)

    resumed = np.load("tutorial/runs/lr-0.02/model.npy")
    epochs = job.params["epochs"]
    script = Path("tutorial/train.py").read_text()
    Path("train.py").write_text(re.sub(r"time\.sleep.*", "", script))
    subprocess.run([sys.executable, "train.py", "--lr=0.02", f"--epochs={epochs}"], check=True)
    assert resumed.tolist() == np.load("runs/lr-0.02/model.npy").tolist()


def test_the_guide_to_an_existing_script(server, home):
    follow("guides/existing-script.md")
    assert np.load("models/fit.npy") == pytest.approx([1, 0, 0], abs=1e-9)
    stored = [path.read_bytes() for path in (home / "jobs").rglob("*") if path.is_file()]
    assert stored and not any(b"not-a-real-token" in content for content in stored)


@contextlib.contextmanager
def on_a_terminal(session):
    """Run the command of a `console` block on a terminal, and then compare what that has shown."""
    command, shown = session.removeprefix("$ ").split("\n", 1)
    environment = {**os.environ, "TERM": "xterm"}
    with pexpect.spawn(command, env=environment, encoding="utf-8", timeout=200) as terminal:
        terminal.logfile_read = screen = io.StringIO()
        yield terminal
        terminal.expect(pexpect.EOF)
    check_shown(command, shown, ESCAPE_CODE.sub("", screen.getvalue()))


def type_into_pdb(session):
    with on_a_terminal(session) as terminal:
        for line in re.findall(r"(?m)^\(Pdb\) (.*)", session):
            terminal.expect_exact("(Pdb) ")
            terminal.sendline(line)


def test_the_guide_to_debugging(server):
    def hanging():
        logged(farside.job("hang.py"), "training")

    follow("guides/debugging.md", terminal=type_into_pdb, hanging=hanging)
    endings = [(job.name, job.status().reason or job.status().state) for job in farside.jobs()]
    assert endings[::-1] == [
        ("train.py", "exit"),
        ("train.py", "exit"),
        ("evaluate.py", "succeeded"),
        ("hang.py", "cancelled"),
        ("big.py", "out_of_memory"),
    ]


class Kernel:
    """A real kernel, and what its latest cell has shown."""

    def __init__(self):
        self.manager, self.client = start_new_kernel()

    def run(self, cell):
        self.shown = ""
        reply = self.client.execute_interactive(cell, output_hook=self._show, timeout=200)
        assert reply["content"]["status"] == "ok", reply["content"]

    def restart_and_run(self, cell):
        self.manager.restart_kernel()
        self.client.wait_for_ready(60)
        self.run(cell)

    def check_output(self, shown):
        check_shown("the cell", shown, self.shown)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def _show(self, message):
        content = message["content"]
        self.shown += content.get("text") or content.get("data", {}).get("text/plain", "")


def open_jupyter(session):
    """Load the page at the address that is printed, and press Ctrl-C."""
    with on_a_terminal(session) as terminal:
        terminal.expect(r"(http://127\.0\.0\.1:\S+)\s")
        with urllib.request.urlopen(terminal.match[1]) as page:
            assert b"JupyterLab" in page.read()
        terminal.sendintr()


@pytest.mark.timeout(600)  # The server installs three environments.
def test_the_guide_to_notebooks(server):
    notebook = nbformat.v4.new_notebook()

    def add_cell(source, *tags):
        notebook.cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": list(tags)}))
        nbformat.write(notebook, "analysis.ipynb")

    with contextlib.closing(Kernel()) as kernel:
        follow(
            "guides/notebooks.md",
            cell=kernel.run,
            cell_after_restart=kernel.restart_and_run,
            output=kernel.check_output,
            parameters_cell=lambda source: add_cell(source, "parameters"),
            last_cell=add_cell,
            jupyter=open_jupyter,
        )

    executed = nbformat.read("outputs/analysis.ipynb", 4)
    assert executed.cells[-1].outputs[0].text == "coefficients: 6\n"
    assert "matched no file" not in "".join(farside.job("jupyter").logs())
    assert not nbformat.read("analysis.ipynb", 4).cells[-1].outputs
    assert {(job.target, job.status().state) for job in farside.jobs()} == {(SERVER, "succeeded")}


def test_the_guide_from_submitit(login):
    follow("guides/from-submitit.md")
    jobs = farside.jobs()
    assert sorted(job.params["lr"] for job in jobs) == [0.01, 0.02, 0.05, 0.1]
    assert {job.target for job in jobs} == {CLUSTER}


def test_the_guide_from_sbatch(login):
    follow("guides/from-sbatch.md")
    estimates = [float(path.read_text()) for path in Path("seeds").glob("*/results/*.txt")]
    assert len(set(estimates)) == 3
    assert estimates == pytest.approx([np.pi] * 3, abs=0.02)
