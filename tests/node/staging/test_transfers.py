"""Inputs on their way to a job, and outputs on their way home."""

import functools
import http.server
import os
import threading
from pathlib import Path

import nbformat
import pytest
from support import git, logged, write

import farside
from farside.model.spec import parse_options


@pytest.fixture(params=["local", "docker"])
def on(request, home):
    if request.param == "docker":
        request.getfixturevalue("engines")
    return request.param


@pytest.fixture
def web(home):
    write("../served/weights.bin", "from the web")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="../served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("data/", {"data": "data/"}),
        (["/mnt/sets/cifar", "w=s3://b/k=1"], {"cifar": "/mnt/sets/cifar", "w": "s3://b/k=1"}),
        ("https://h/a/m.pt?sig=1", {"m.pt": "https://h/a/m.pt?sig=1"}),
        ("git+ssh://git@h/a/repo.git@v/1", {"repo": "git+ssh://git@h/a/repo.git@v/1"}),
        ("job:train/best.pt", {"best.pt": "job:train/best.pt"}),
    ],
)
def test_an_input_is_named_after_its_source(given, expected):
    assert parse_options({"inputs": given}) == {"inputs": expected}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("ftp://h/x", "ftp:// cannot be fetched"),
        ("https://me:hunter2@h/x", "put its password in ~/.netrc"),
        ({"/etc": "."}, "cannot be a name"),
        ({"../../out": "."}, "lies outside"),
        ({"a": ".", "a/b": "."}, "overlap"),
        ("job:x/../job.json", "must stay inside"),
        ("absent", "there is no file or folder"),
    ],
)
def test_a_wrong_input_is_refused(home, given, message):
    with pytest.raises(farside.SpecError, match=message) as refusal:
        farside.command("true", inputs=given).submit()
    assert "hunter2" not in str(refusal.value)


def test_inputs_of_every_kind_are_there_before_the_work(on, web):
    write("../sets/a.txt", "from a folder")
    write("../repository/b.txt", "from git")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "b"]):
        git(*words, cwd="../repository")
    earlier = farside.command("printf 'from a job' >$FARSIDE_OUTPUT_DIR/c.txt").submit()
    inputs = {
        "my set": "../sets",
        "weights": f"{web}/weights.bin",
        "code": f"git+file://{os.path.realpath('../repository')}",
        "earlier": earlier,
    }

    def read():
        found = farside.context().inputs
        paths = found["my set"] / "a.txt", found["code"] / "b.txt", found["earlier"] / "c.txt"
        return [path.read_text() for path in (*paths, Path(os.environ["FARSIDE_INPUT_WEIGHTS"]))]

    texts = farside.task(read, on=on, inputs=inputs).run()
    assert texts == ["from a folder", "from git", "from a job", "from the web"]


def test_an_input_that_cannot_be_had_ends_the_job_as_setup(web):
    status = farside.command("true", inputs={"w": f"{web}/absent"}).submit().wait()
    assert status.reason == "setup"
    assert status.message.startswith("The input 'w' could not be fetched.")
    assert "404" in status.message


def test_an_input_takes_the_place_of_a_link_without_following_it(engines):
    git("init", "-q")
    write("../big/train", "real")
    os.symlink(os.path.realpath("../big"), "data")
    write("../other/x", "given")
    task = farside.command("cat data/train/x; touch data/train/y", on="docker")
    job = task.options(inputs={"data/train": "../other"}).submit()
    job.wait()
    assert "given" in list(job.logs())
    assert (Path("../big/train").read_text(), os.listdir("../other")) == ("real", ["x"])


def test_run_brings_outputs_home_after_a_failure_too(on, user):
    write("pyproject.toml", "")
    write("config.csv", "settings")
    script = "mkdir r; cp -p config.csv r/; echo m >$FARSIDE_OUTPUT_DIR/model.pt; exit 2"
    done = user.farside("run", "--on", on, "--outputs", "**/*.csv", "sh", "-c", script, status=2)
    assert Path("r/config.csv").read_text() == "settings"
    assert Path("outputs/model.pt").read_text() == "m\n"
    assert "fetched" in done.stderr
    assert {"model.pt", "r/config.csv"} <= {
        str(path.relative_to("again")) for path in farside.jobs()[0].download("again")
    }


def test_a_download_stays_inside_its_folder(home):
    job = farside.command("cd $FARSIDE_OUTPUT_DIR; mkdir sub; touch sub/x").submit()
    job.wait()
    Path("../outside").mkdir()
    os.symlink("../outside", "sub")
    with pytest.raises(farside.Error, match="would land outside"):
        job.download()
    assert os.listdir("../outside") == []


def test_a_link_in_a_container_does_not_fetch_this_machines_files(engines):
    secret = write("../secret", "private").resolve()
    script = f"ln -s {secret} a; cd $FARSIDE_OUTPUT_DIR; ln -s {secret} b; echo >c; ln -s c d"
    job = farside.command(script, on="docker", outputs="a").submit()
    job.wait()
    assert [path.name for path in job.download("got")] == ["c", "d"]


@pytest.mark.slow
def test_a_notebook_comes_back_executed(on, request, user):
    if on == "docker":
        request.getfixturevalue("index")
    write("book/helper.py", "ANSWER = 42")
    sources = ["import helper, tqdm\nprint('working')", "%time 1\nhelper.ANSWER", "1 / 0", "3"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    original = write("book/analysis.ipynb", nbformat.writes(notebook)).read_text()
    done = user.farside("run", "--on", on, "book/analysis.ipynb", status=1)
    assert done.stdout.startswith("working\n")
    assert "Cell 3 raised ZeroDivisionError: division by zero" in done.stderr
    cells = nbformat.read("outputs/analysis.ipynb", 4).cells
    assert cells[1].outputs[-1].data["text/plain"] == "42"
    assert (cells[2].outputs[0].ename, cells[3].outputs) == ("ZeroDivisionError", [])
    assert Path("book/analysis.ipynb").read_text() == original


def test_neither_of_two_outputs_with_one_name_is_lost(on):
    script = "echo here >r.txt; echo there >$FARSIDE_OUTPUT_DIR/r.txt"
    job = farside.command(script, on=on, outputs="*.txt").submit()
    job.wait()
    assert job.download("got")[0].read_text() == "there\n"
    assert "here\n" in {path.read_text() for path in Path("..").rglob("r.txt")}


def test_links_within_an_input_hold_in_a_container(engines):
    write("../hub/blobs/abc", "weights")
    Path("../hub/snapshot").mkdir()
    os.symlink("../blobs/abc", "../hub/snapshot/model.bin")
    inputs = [os.path.realpath("../hub/snapshot"), str(write("ck/epoch=3.pt", "!"))]
    job = farside.command("cat snapshot/model.bin ck/*", on="docker", inputs=inputs).submit()
    assert (job.result(), list(job.logs())) == (0, ["weights!"])


@pytest.mark.slow
def test_a_notebook_that_is_stopped_ends_quietly(user, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # With it, the kernel leaves its descriptors alone.
    sources = ["import os; os.system('echo once')", "print('up'); __import__('time').sleep(600)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    job = farside.command([write("a.ipynb", nbformat.writes(notebook))]).submit()
    logged(job, "up")
    job.cancel()
    assert list(job.logs()) == ["once", "up"]
    assert nbformat.read(job.download("got")[0], 4).cells[0].execution_count == 1
