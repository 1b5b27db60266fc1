"""A real training from a script, the command line and a notebook in a real kernel."""

import pickle
import shutil

import nbclient
import nbformat
import pytest
from nbformat.v4 import new_code_cell
from sklearn.datasets import load_digits
from support import ROOT

import farside


@pytest.fixture(autouse=True)
def examples(home):
    shutil.copytree(ROOT / "examples", "examples")


@pytest.mark.slow
def test_from_a_script(user):
    done = user.run("examples/train.py")
    assert "200 trees: accuracy 0.9" in done.stdout
    assert done.stdout.endswith("[0 1 2 3 4]\n")
    assert "succeeded: time " in done.stderr and " MiB of 512 MiB" in done.stderr


@pytest.mark.slow
def test_from_the_command_line(user):
    assert "200 trees" in user.farside("run", "-f", "examples/job.yaml").stdout
    with open(user.farside("get", "digits").stdout.strip(), "rb") as file:
        assert pickle.load(file).score(*load_digits(return_X_y=True)) > 0.95
    assert [row["step"] for row in farside.job("digits").metrics()] == [50, 100, 150, 200]


CELLS = """
import enum, multiprocessing

class Level(enum.IntEnum):
    HIGH = 2

def square(x):
    return x * x

def work(level):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return level, pool.apply(square, [level])

level, squared = farside.task(work).run(Level.HIGH)
print(level is Level.HIGH, squared)
---
def fail():
    raise ValueError("<b>from a cell</b>")

job = farside.task(fail, name="<script>").submit()
try:
    job.result()
except ValueError as error:
    print(error.__cause__)
job
"""


@pytest.mark.slow
def test_from_a_notebook(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read("examples/notebook.ipynb", as_version=4)
    notebook.cells += map(new_code_cell, CELLS.split("---"))
    nbclient.NotebookClient(notebook, timeout=100).execute()
    _, run, submit, kinds, failure = (c.outputs for c in notebook.cells if c.cell_type == "code")

    def text(outputs, stream):
        return "".join(output.text for output in outputs if output.get("name") == stream)

    assert "Settings(trees=30, depth=8) on 2 CPUs: accuracy 0." in text(run, "stdout")
    assert " MiB of 512 MiB" in text(run, "stderr")
    assert run[-1].data["text/plain"].startswith("array([0, 1, 2, 3, 4")
    card = submit[-1].data["text/html"]
    assert all(part in card for part in ("train", "succeeded", "2 CPUs", "peak memory"))
    assert text(kinds, "stdout") == "True 4\n"
    assert 'raise ValueError("<b>from a cell</b>")' in text(failure, "stdout")
    card = failure[-1].data["text/html"]
    assert "&lt;script&gt;" in card and "<script>" not in card and "<b>from" not in card
