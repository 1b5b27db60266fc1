"""Distributed jobs, as several processes of this machine. test_nodes.py has several machines."""

import json
import os
import signal
import socket
import sys
import time
from importlib.util import find_spec

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import alive, fake_nvidia, logged, reaches, wait_for, write

import farside
from farside.model.gpu_split import unequal_shares
from farside.state.log_frames import RankFilter, marked

pytestmark = pytest.mark.slow


def environment_and_context():
    return dict(os.environ), farside.context()


@pytest.mark.parametrize("preload", [True, False])
def test_each_rank_is_told_its_place_in_every_frameworks_words(home, preload):
    job = farside.task(environment_and_context, nodes=2, processes=2, preload=preload).submit()
    environments, contexts = zip(*job.rank_results())
    assert job.result()[1].rank == 0
    names = "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    digits = ["".join(each[name] for name in names) for each in environments]
    assert digits == ["00042", "11042", "20142", "31142"]
    places = [(c.rank, c.local_rank, c.node_rank, c.world_size, c.nodes) for c in contexts]
    assert places == [(0, 0, 0, 4, 2), (1, 1, 0, 4, 2), (2, 0, 1, 4, 2), (3, 1, 1, 4, 2)]
    (master,) = {f"{each['MASTER_ADDR']}:{each['MASTER_PORT']}" for each in environments}
    assert {c.coordinator_address for c in contexts} == {master}
    configs = [json.loads(each["TF_CONFIG"]) for each in environments]
    assert [each["task"] for each in configs] == [{"type": "worker", "index": n} for n in range(4)]
    assert len({master, *configs[3]["cluster"]["worker"]}) == 5
    half_the_cores = len(os.sched_getaffinity(0)) // 2
    assert {each["OMP_NUM_THREADS"] for each in environments} == {str(half_the_cores)}


def test_a_plain_job_has_one_rank(home):
    def has_rank_variable():
        print("hello")
        return "RANK" in os.environ

    job = farside.task(has_rank_variable).submit()
    assert job.rank_results() == [False]
    assert list(job.logs(rank=0)) == ["hello"]
    with pytest.raises(farside.SpecError, match="no rank 1"):
        list(job.logs(rank=1))


def test_a_job_that_a_rank_submits_is_no_rank(home):
    def outer():
        environment, job = farside.task(environment_and_context).run()
        return "MASTER_PORT" in environment, job.rank, job.world_size

    assert farside.task(outer, processes=2).submit().rank_results() == [(False, 0, 1)] * 2


def test_torchrun_is_started_once_on_each_node(home):
    write("torchrun", "#!/bin/sh\necho $PET_NODE_RANK $PET_NNODES $PET_NPROC_PER_NODE").chmod(0o755)
    job = farside.command("cd . && ./torchrun train.py", nodes=2, processes=3).submit()
    assert sorted(job.logs(follow=True)) == ["[0] 0 2 3", "[1] 1 2 3"]


def test_two_jobs_never_share_a_port(home, gate):
    def listen():
        with socket.create_server(("", int(os.environ["MASTER_PORT"]))):
            return gate(os.environ["MASTER_PORT"])

    jobs = [farside.task(listen, nodes=1).submit() for _ in range(2)]
    assert [logged(job, "gate") for job in jobs] == ["at the gate"] * 2
    gate.open()
    assert len({job.result() for job in jobs}) == 2


def gpus_seen():
    return farside.context().gpus, os.environ["CUDA_VISIBLE_DEVICES"]


def test_nodes_share_out_this_machines_gpus(home):
    fake_nvidia(*["NVIDIA L4"] * 4)
    job = farside.task(gpus_seen, nodes=2, gpus=2, processes="gpu").submit()
    halves = [["0", "1"], ["0", "1"], ["2", "3"], ["2", "3"]]
    assert job.rank_results() == [(half, ",".join(half)) for half in halves]


def test_a_total_of_gpus_has_a_rank_for_each(home):
    fake_nvidia(*["NVIDIA L4"] * 4)
    job = farside.task(gpus_seen, total_gpus=3, gpus="L4").submit()
    assert len(job.rank_results()) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nodes": 3, "cpus": 1}, farside.Unsatisfiable, "3 CPUs for its 3 nodes"),
        ({"total_gpus": 2}, farside.Unsatisfiable, "total_gpus: 2 cannot be had.*no GPU"),
        ({"total_gpus": 2, "nodes": 2}, farside.SpecError, "leave out `nodes`"),
        ({"processes": "gpu"}, farside.SpecError, "needs `gpus`"),
        ({"nodes": 0}, farside.SpecError, "from 1 to 500"),
        ({"nodes": 100, "processes": 100}, farside.Unsatisfiable, "at most 256"),
    ],
)
def test_what_cannot_be_placed_is_refused(home, options, error, message):
    with pytest.raises(error, match=message):
        farside.task(print, **options).submit()


POOL = [(count, 0) for count in (4, 4, 4, 3, 3, 2, 2, 2, 2, 1, 1, 1)]


@pytest.mark.parametrize(("total", "split"), [(5, [3, 2]), (9, [4, 3, 2]), (13, [4, 4, 3, 2])])
def test_a_total_is_split_over_whole_machines(total, split):
    assert list(unequal_shares(total, POOL).values()) == split


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(0, 8), st.floats(0, 3)), max_size=9))
def test_a_total_is_taken_exactly_from_the_fewest_machines(total, machines):
    shares = unequal_shares(total, machines)
    sizes = sorted((gpus for gpus, _ in machines), reverse=True)
    if sum(sizes) < total:
        assert shares is None
    else:
        assert sum(shares.values()) == total
        assert all(0 < count <= machines[number][0] for number, count in shares.items())
        assert sum(sizes[: len(shares) - 1]) < total


def test_parameter_servers_have_no_gpu_and_end_with_the_workers(home):
    fake_nvidia(*["NVIDIA L4"] * 3)

    def serve_or_work():
        job = farside.context()
        config = json.loads(os.environ["TF_CONFIG"])
        if job.role == "ps":
            facts = config["task"], os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()
            write(job.output_dir / "new" / str(job.rank), json.dumps(facts)).rename(f"ps{job.rank}")
            time.sleep(100)
        wait_for(lambda: len([name for name in os.listdir() if name.startswith("ps")]) == 3)
        return len(set(config["cluster"]["ps"]) - set(config["cluster"]["worker"]))

    job = farside.task(serve_or_work, nodes=3, gpus=1, parameter_servers="auto").submit()
    assert job.rank_results(timeout=30) == [3, 3, 3]
    for index in range(3):
        with open(f"ps{3 + index}") as file:
            task, gpus, pid = json.load(file)
        assert (task, gpus, alive(pid)) == ({"type": "ps", "index": index}, "", False)


def test_the_rank_that_failed_first_is_named_and_the_group_is_retried(home):
    def fail_in_turn():
        job = farside.context()
        if job.rank == 2:
            raise KeyError(f"attempt {job.attempt}")
        if job.rank == 0:
            while not job.stopping:
                time.sleep(0.01)
        else:
            time.sleep(100)
        raise OSError("my peer has gone")

    job = farside.task(fail_in_turn, processes=3, retries=1, retry_on="exception").submit()
    with pytest.raises(KeyError, match="attempt 2") as caught:
        job.result(timeout=30)
    assert job.status().message == "Rank 2 failed first. Raised KeyError: 'attempt 2'"
    assert "rank 2" in str(caught.value.__cause__) and "fail_in_turn" in str(caught.value.__cause__)
    assert "KeyError: 'attempt 1'" in list(job.logs(rank=2))


@pytest.mark.parametrize(
    ("dying", "reason", "code", "words"),
    [
        ("raise ValueError('no')", "exit", 1, "Exited with status 1, after ValueError: no"),
        ("sys.exit(7)", "exit", 7, "Exited with status 7."),
        ("os.kill(os.getpid(), 9)", "signal", 137, "Killed by SIGKILL"),
    ],
)
def test_a_commands_first_failure_is_its_ending(home, dying, reason, code, words):
    write("rank.py", f"import os, sys, time\nif os.environ['RANK'] == '1': {dying}\ntime.sleep(99)")
    job = farside.command([sys.executable, "rank.py"], nodes=2).submit()
    with pytest.raises(farside.JobFailed, match=f"Rank 1 failed first. {words}") as caught:
        job.result(timeout=30)
    assert (job.status().reason, job.status().exit_code) == (reason, code)
    assert ("Traceback" in str(caught.value)) == ("raise" in dying)


def test_a_program_that_is_missing_is_said_once(home):
    status = farside.command(["no-such-program"], processes=2).submit().wait()
    assert status.reason == "setup" and status.message.count("not found") == 1


def test_logs_are_marked_by_rank(user):
    script = 'printf "a$RANK\\n[0] b$RANK\\nc$RANK"; echo "e$RANK" >&2'
    done = user.farside("run", "-q", "--name=two", "--processes=2", "sh", "-c", script)
    lines = [f"[{n}] {text}{n}" for n in "01" for text in ("a", "[0] b", "c")]
    assert sorted(done.stdout.splitlines()) == sorted(lines)
    one = user.farside("logs", "--rank=1", "two")
    assert (one.stdout, one.stderr) == ("a1\n[0] b1\nc1\n", "e1\n")
    assert farside.job("two").rank_results() == [0, 0]


@given(st.lists(st.tuples(st.sampled_from([1, 11]), st.text("a[1] \r\n"))), st.integers(1, 9))
def test_a_ranks_lines_come_back_as_they_were(writes, step):
    lines = [(rank, f"{text}\n".encode()) for rank, text in writes]
    log = b"".join(marked(data, rank) for rank, data in lines)
    pieces = RankFilter(1).of((1, log[at : at + step]) for at in range(0, len(log), step))
    expected = b"".join(data for rank, data in lines if rank == 1)
    assert b"".join(data for _, data in pieces) == expected


def test_a_cancel_ends_every_rank(home):
    def stay():
        print(os.getpid(), "is here")
        signal.signal(signal.SIGTERM, signal.SIG_IGN if farside.context().rank else signal.SIG_DFL)
        farside.report(step=1)
        time.sleep(100)

    job = reaches(farside.task(stay, processes=2).submit(), "running")
    wait_for(lambda: len(job.metrics()) == 2)
    job.cancel()
    assert job.status().state == "cancelled"
    assert sorted(row["rank"] for row in job.metrics()) == [0, 1]
    assert not any(alive(int(line.split()[1])) for line in job.logs())


def test_a_timeout_ends_every_rank(home):
    job = farside.command(["sleep", "99"], nodes=2, timeout=0.2).submit()
    assert job.wait().reason == "timeout"


def test_rerun_resumes_from_a_copy_of_the_checkpoint(user):
    count = 'echo x >> "$FARSIDE_CHECKPOINT_DIR/n"; wc -l < "$FARSIDE_CHECKPOINT_DIR/n"'
    first = farside.command(count).submit()
    first.wait()
    for _ in range(2):
        assert user.farside("rerun", "--resume", first.id).stdout.strip() == "2"
    assert user.farside("rerun", first.id).stdout.strip() == "1"


def test_rerun_refuses_to_resume_a_job_with_no_checkpoint(user):
    job = farside.command(["true"]).submit()
    job.wait()
    assert "no checkpoint" in user.farside("rerun", "--resume", job.id, status=125).stderr


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_a_bare_torchrun_needs_no_flags(user):
    write(
        "train.py",
        """
        import torch, torch.distributed as dist, farside
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(farside.context().rank))
        print(f"{dist.get_rank()} of {dist.get_world_size()}: {total}\\n", end="")
        dist.destroy_process_group()
        """,
    )
    stdout = user.farside("run", "--nodes=2", "--processes=2", "torchrun", "train.py").stdout
    assert sorted(stdout.splitlines()) == [f"[{n // 2}] {n} of 4: 6" for n in range(4)]


def test_damaged_results_of_the_other_ranks_are_explained(home):
    job = farside.task(abs, processes=2).submit(-1)
    assert job.rank_results() == [1, 1]
    os.truncate(home / "jobs" / job.id / "attempt-1/results", 0)
    with pytest.raises(farside.Error, match="missing or damaged"):
        job.rank_results()
    assert job.result() == 1
