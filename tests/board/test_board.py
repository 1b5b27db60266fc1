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

    file = io.BytesIO()
    writer = RecordWriter(file)
    for step, loss in enumerate(losses):
        summary = {"value": [{"tag": "loss", "simple_value": loss}]}
        writer.write(Event(wall_time=1, step=step, summary=summary).SerializeToString())
    return file.getvalue()


def training(folder="$FARSIDE_OUTPUT_DIR/train", **options):
    """Submit a job that writes a loss of 4 and half of a 2; then the other half; then a 1."""
    data = events(4, 2, 1)
    event_size = len(events(4))
    first_cut = event_size + 20
    second_cut = -event_size - 2
    pieces = [data[:first_cut], data[first_cut:second_cut], data[second_cut:]]
    command = ["python3", write("writer.py", WRITER), folder, *(piece.hex() for piece in pieces)]
    return farside.command(command, **{"name": "fit", **options}).submit()


def query_board(address, route, **query):
    """The answer of a route of TensorBoard's HTTP API."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{address}data/{route}?{urllib.parse.urlencode(query)}") as answer:
            return json.load(answer)
    except urllib.error.HTTPError:  # It has not seen that run yet.
        return []


def wait_for_losses(address, run, losses):
    def shown():
        rows = query_board(address, "plugin/scalars/scalars", run=run, tag="loss")
        return [value for _wall_time, _step, value in rows]

    wait_for(lambda: shown() == losses, 90)


def process_of(board):
    info = json.loads(Path(board.info_file).read_text())
    return psutil.Process(info["pid"])


def listening_addresses(processes):
    return {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }


@pytest.fixture
def board(home):
    board = Board(current_home())
    yield board
    board.stop()


@pytest.fixture
def follows(board, user):
    """A check that the board shows each loss of a `training` job as soon as that is written."""

    def follows(job, folder="train"):
        address = user.farside("board", "--port", "0", job.id).stdout.strip()
        run = f"fit-{job.id}/{folder}"
        wait_for_losses(address, run, [4])
        reaches(job, "running")
        user.farside("exec", job.id, "touch", "go-1")
        wait_for_losses(address, run, [4, 2])
        assert job.status().state == "running"
        user.farside("exec", job.id, "touch", "go-2", status=None)  # It may end with the job.
        wait_for_losses(address, run, [4, 2, 1])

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
    # Two commands at once start one board.
    first = training()
    second = training("$FARSIDE_CHECKPOINT_DIR", name="../a b")
    second_run = f"_a_b-{second.id}/checkpoint"
    with user.start("-m", "farside", "board", "--port", "0", first.id) as other:
        address = user.farside("board", "--port", "0", second.id).stdout.strip()
        assert other.communicate()[0] == f"{address}\n"
    wait_for_losses(address, f"fit-{first.id}/train", [4])
    wait_for_losses(address, second_run, [4])

    # Later commands find that one.
    assert user.farside("board").stdout == f"{address}\n"
    silent = farside.command(["true"]).submit()
    silent.cancel()
    assert "has no event files\n" in user.farside("board", silent.id).stderr
    assert "already at" in user.farside("board", "--port", "1", "fit", status=125).stderr

    # It listens on this machine only.
    process = process_of(board)
    family = [process, *process.children(recursive=True)]
    assert listening_addresses(family) <= {"127.0.0.1", "::1"}

    # One job is taken off, and then the board ends without ending the other.
    assert "goes on" in user.farside("board", "--stop", "fit").stderr
    wait_for(lambda: query_board(address, "runs") == [second_run])
    assert "has ended" in user.farside("board", "--stop").stderr
    wait_for(lambda: not any(alive(member.pid) for member in family))
    assert not os.path.exists(board.folder)
    assert second.status().state == "running"


@pytest.mark.slow
def test_a_port_that_is_taken_is_refused(board, user):
    job = farside.command(["true"]).submit()
    job.wait()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        stderr = user.farside("board", "--port", port, job.id, status=125).stderr
    assert "already in use; choose another with --port" in stderr
    assert not os.path.exists(board.folder)


def test_only_new_bytes_are_copied(home):
    job = training()
    copy = Path("../run/train/events.out.tfevents.1.host").absolute()
    logged(job, "wrote 0")
    write(home / "jobs" / job.id / "outputs/weights.pt", "large")
    catch_up(job._handle, os.path.abspath("../run"))

    # If the first bytes were copied again, they would replace these.
    marker = b"x" * copy.stat().st_size
    copy.write_bytes(marker)
    write("go-1", "")
    write("go-2", "")
    job.wait()
    catch_up(job._handle, os.path.abspath("../run"))

    assert copy.read_bytes() == marker + events(4, 2, 1)[len(marker) :]
    assert os.listdir("../run") == ["train"]


def test_stop_spares_a_process_that_has_taken_the_recorded_id(board, user):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        write(board.info_file, json.dumps({"pid": stranger.pid, "address": "old"}))
        assert "not running" in user.farside("board", status=125).stderr
        assert "was not running" in user.farside("board", "--stop").stderr
    assert stranger.returncode == 0


def test_a_missing_extra_names_its_install_command(board, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(farside.SpecError, match="pip install 'tensorboard>="):
        board.show([])
