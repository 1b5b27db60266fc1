"""The runners of a job's two nodes, as two processes that meet on the loopback address.

They need no testbed. test_nodes.py has real machines.
"""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import full_disk
import pytest
from support import write

import farside
from farside.state.files import json_lines
from farside.state.job_folder import JobFolder
from farside.state.log_frames import whole_frames

pytestmark = pytest.mark.slow

RUNNER = """
    import os, socket, sys
    from dataclasses import replace
    from farside.node.distributed import rank_launcher, rendezvous
    from farside.node.distributed.start import claim_distributed
    from farside.node.isolation.process import Isolation
    from farside.node.runner import child
    from farside.node.runner.launch import Launch, Rendezvous, SubmitContext
    from farside.node.runner.rlimits import own_rlimits
    from farside.state.job_folder import JobFolder
    from farside.state.staging_spec import Staged

    node, descriptor = map(int, sys.argv[1:3])
    folder = JobFolder(sys.argv[3])
    record = folder.record()
    record = replace(record, code=record.code._replace(copied=True))  # As on another machine.

    # The nodes meet at the test's own port, and do not see that they share a file system.
    listener = socket.socket(fileno=descriptor)
    _, port = listener.getsockname()
    rendezvous._listen = lambda job: listener
    rendezvous.ports_of = lambda job: [port]
    exists = os.path.exists
    os.path.exists = lambda path: "/roll-" not in str(path) and exists(path)

    launch = Launch(
        folder=folder,
        record=record,
        attempt=1,
        resources=record.spec.resources,
        submit_context=SubmitContext(
            environment={**os.environ, "TWO_RUNNERS": "1"},
            umask=0o022,
            rlimits=own_rlimits(),
            watched=False,
            terminals={},
            rendezvous=Rendezvous(record.id, "token", node, ["127.0.0.1"]),
        ),
        home=os.environ["FARSIDE_HOME"],
        blobs=os.environ["FARSIDE_HOME"] + "/blobs",
        cores=sorted(os.sched_getaffinity(0)),
        gpus=[],
        variables={},
        most_memory=2**30,
        grace=1,
        staging=None,
        staged=Staged(),
    )

    class Faulty(Isolation):
        def enter(self):
            raise OSError(os.environ["NODE_1_ERROR"])

    is_faulty = node == 1 and "NODE_1_ERROR" in os.environ
    if "FULL_DISK" in os.environ:
        import full_disk

        full_disk.fail_each_write_once(folder.path)
    supervisor = claim_distributed(launch, Faulty if is_faulty else Isolation)
    if supervisor.start():
        if "FULL_DISK" in os.environ:  # A new program would have room.
            os.environ.update(launch.environment)
            rank_launcher.main()
        child.execute(supervisor.isolation)
    supervisor.finish()
    """


def run_on_two_nodes(script):
    """Run a shell script to its end, and return the job folders of node 0 and node 1."""
    # A local job, in which the script does nothing, supplies the record and the snapshot.
    job = farside.command(f'test "$TWO_RUNNERS" || exit 0; {script}', nodes=2).submit()
    job.wait()
    runner = write("../runner.py", RUNNER)
    folders = [Path(f"../node-{node}/jobs/{job.id}").resolve() for node in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        runners = []
        for node, folder in enumerate(folders):
            (folder / "attempt-1").mkdir(parents=True)
            shutil.copy(f"../home/jobs/{job.id}/job.json", folder)
            command = [sys.executable, runner, str(node), str(listener.fileno()), folder]
            runners.append(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        try:
            for process in runners:
                process.wait(60)
        finally:
            for process in runners:
                process.kill()
    return folders


def ending_in(folder):
    return JobFolder(str(folder)).progress().ended


@pytest.fixture
def cramped(home, monkeypatch):
    """Have each write of the runners and the rank launchers meet a full disk once."""
    shutil.copy(full_disk.__file__, "..")
    monkeypatch.setenv("FULL_DISK", "1")


@pytest.mark.parametrize("disk", ["home", "cramped"])
def test_node_0_gets_the_output_metrics_and_files_of_both(home, request, disk):
    request.getfixturevalue(disk)
    leader, follower = run_on_two_nodes(
        """
        echo hello
        echo "{\\"node\\": $RANK}" >> "$FARSIDE_METRICS_FILE"
        echo "from $RANK" > "$FARSIDE_OUTPUT_DIR/$RANK.txt"
        """
    )
    assert ending_in(leader).state == ending_in(follower).state == "succeeded"
    log = (leader / "attempt-1/output").read_bytes()
    assert sorted(data for _, data in whole_frames(log)) == [b"[0] hello\n", b"[1] hello\n"]
    metrics = json_lines((leader / "attempt-1/metrics.jsonl").read_bytes())
    assert sorted(row["node"] for row in metrics) == [0, 1]
    assert (leader / "outputs/1.txt").read_text() == "from 1\n"
    assert not (follower / "outputs").exists()


def test_a_full_disk_does_not_hide_why_a_rank_failed(cramped):
    script = (
        'test "$RANK" = 0 && exec sleep 99; echo "Traceback (most recent call last)" >&2; exit 7'
    )
    for folder in run_on_two_nodes(script):
        assert ending_in(folder).message == "Rank 1 failed first. Exited with status 7."


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_fails_is_named_and_its_node_is_not(home, rank):
    for folder in run_on_two_nodes(f'test "$RANK" = {rank} && exit 7; exec sleep 99'):
        assert ending_in(folder).message == f"Rank {rank} failed first. Exited with status 7."


def test_a_node_whose_runner_is_killed_is_named(home):
    find_runner = "runner=$(cut -d' ' -f4 /proc/$PPID/stat)"
    leader, _ = run_on_two_nodes(
        f'{find_runner}; test "$RANK" = 1 && kill -9 $runner; exec sleep 9'
    )
    assert ending_in(leader).message.startswith("Node 1 failed first. It vanished")


def test_a_node_that_fails_is_named_whatever_its_message_says(home, monkeypatch):
    monkeypatch.setenv("NODE_1_ERROR", "the disk failed first")
    leader, _ = run_on_two_nodes("exec sleep 99")
    expected = "Node 1 failed first. Could not start: the disk failed first."
    assert ending_in(leader).message == expected
