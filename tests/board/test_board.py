"""A real TensorBoard, asked through its own HTTP API about jobs that are still running."""

import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest
from support import alive, logged, reaches, wait_for, write

import farside
from farside.board.control import Board
from farside.board.event_files import catch_up
from farside.client.targets import current_home

# The job adds a piece to an event file each time that the test makes a file in its directory.
WRITER = """
    import os, pathlib, sys, time
    folder, *pieces = sys.argv[1:]
    path = pathlib.Path(os.path.expandvars(folder), "events.out.tfevents.1.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    for number, piece in enumerate(pieces):
        while number and not os.path.exists(f"go-{number}"):
            time.sleep(0.01)
        with path.open("ab") as file:
            file.write(bytes.fromhex(piece))
        print("wrote", number, flush=True)
"""


def events(*losses):
    """The bytes of an event file, as TensorBoard's own writer makes them."""
    import io

    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(file := io.BytesIO())
    for step, loss in enumerate(losses):
        summary = {"value": [{"tag": "loss", "simple_value": loss}]}
        writer.write(Event(wall_time=1, step=step, summary=summary).SerializeToString())
    return file.getvalue()


def training(folder="$FARSIDE_OUTPUT_DIR/train", **options):
    """It writes a loss of 4 and half of a 2; then the other half; then a 1, and ends."""
    data, size = events(4, 2, 1), len(events(4))
    pieces = data[: size + 20], data[size + 20 : -size - 2], data[-size - 2 :]
    command = ["python3", write("writer.py", WRITER), folder, *(piece.hex() for piece in pieces)]
    return farside.command(command, **{"name": "fit", **options}).submit()


def ask(address, route, **query):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{address}data/{route}?{urllib.parse.urlencode(query)}") as answer:
            return json.load(answer)
    except urllib.error.HTTPError:  # It has not seen that run yet.
        return []


def shows(address, run, losses):
    scalars = "plugin/scalars/scalars"
    wait_for(lambda: [row[2] for row in ask(address, scalars, run=run, tag="loss")] == losses, 90)


def process_of(board):
    return psutil.Process(json.loads(Path(board.facts).read_text())["pid"])


@pytest.fixture
def board(home):
    yield (board := Board(current_home()))
    board.stop()


@pytest.fixture
def follows(board, user):
    def follows(job, folder="train"):
        address = user.farside("board", "--port", "0", job.id).stdout.strip()
        shows(address, run := f"fit-{job.id}/{folder}", [4])
        reaches(job, "running")
        user.farside("exec", job.id, "touch", "go-1")
        shows(address, run, [4, 2])
        assert job.status().state == "running"
        user.farside("exec", job.id, "touch", "go-2", status=None)  # It may end with the job.
        shows(address, run, [4, 2, 1])

    return follows


@pytest.mark.slow
def test_the_scalars_of_a_running_job_over_ssh(servers, follows, board, user):
    job = training("runs/a", on=servers.target("far", "ssh://host-a"), packages=[])
    follows(job, "runs/a")
    process = process_of(board)
    user.farside("rm", "--force", job.id)  # It was the last.
    wait_for(lambda: not alive(process.pid))
    assert not os.path.exists(board.folder)


@pytest.mark.slow
def test_event_files_that_a_local_job_writes_in_place(follows):
    follows(training("runs/a"), "runs/a")


@pytest.mark.slow
def test_the_scalars_of_a_running_job_on_kubernetes(kube, follows):
    follows(training(on="k8s", packages=[]))


@pytest.mark.slow
def test_a_sweep_stands_for_its_trials(board, user):
    sweep = farside.sweep(lambda x: x, {"x": [1, 2]}, minimize="loss")
    sweep.wait()
    user.farside("board", "--port", "0", sweep.id)
    assert board.jobs() == {trial.job.id for trial in sweep.trials}


@pytest.mark.slow
def test_jobs_come_and_go_on_one_board(board, user):
    first, second = training(), training("$FARSIDE_CHECKPOINT_DIR", name="../a b")
    with user.start("-m", "farside", "board", "--port", "0", first.id) as other:
        address = user.farside("board", "--port", "0", second.id).stdout.strip()
        assert other.communicate()[0] == f"{address}\n"
    shows(address, f"fit-{first.id}/train", [4])
    shows(address, kept := f"_a_b-{second.id}/checkpoint", [4])
    assert user.farside("board").stdout == f"{address}\n"
    (silent := farside.command(["true"]).submit()).cancel()
    assert "has no event files\n" in user.farside("board", silent.id).stderr
    assert "already at" in user.farside("board", "--port", "1", "fit", status=125).stderr

    family = [process := process_of(board), *process.children(recursive=True)]
    listening = [c for each in family for c in each.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}

    assert "goes on" in user.farside("board", "--stop", "fit").stderr
    wait_for(lambda: ask(address, "runs") == [kept])
    assert "has ended" in user.farside("board", "--stop").stderr
    wait_for(lambda: not any(alive(each.pid) for each in family))
    assert not os.path.exists(board.folder) and second.status().state == "running"


@pytest.mark.slow
def test_a_port_that_is_taken(board, user):
    (job := farside.command(["true"]).submit()).wait()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        said = user.farside("board", "--port", port, job.id, status=125).stderr
    assert "already in use; choose another with --port" in said
    assert not os.path.exists(board.folder)


def test_only_new_bytes_are_copied(home):
    job, copy = training(), Path("../run/train/events.out.tfevents.1.host").absolute()
    logged(job, "wrote 0")
    write(home / "jobs" / job.id / "outputs/weights.pt", "large")
    catch_up(job._handle, os.path.abspath("../run"))
    copy.write_bytes(mine := b"x" * copy.stat().st_size)
    write("go-1", ""), write("go-2", ""), job.wait()
    catch_up(job._handle, os.path.abspath("../run"))
    assert copy.read_bytes() == mine + events(4, 2, 1)[len(mine) :]
    assert os.listdir("../run") == ["train"]


def test_stop_spares_a_process_that_has_taken_the_recorded_id(board, user):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        write(board.facts, json.dumps({"pid": stranger.pid, "address": "old"}))
        assert "not running" in user.farside("board", status=125).stderr
        assert "was not running" in user.farside("board", "--stop").stderr
    assert stranger.returncode == 0


def test_a_missing_extra_names_its_install_command(board, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(farside.SpecError, match=r"pip install 'farside\[board\]'"):
        board.show([])
