"""Jobs on several machines: two SSH hosts that share no folder, two Slurm nodes, two pods."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from far import kill_agents, squeue
from support import ROOT, kill_watcher, logged, processes_of, reaches, runner_pid, wait_for, write
from training import train

import farside

pytestmark = pytest.mark.slow
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")


def holder_of(ending):
    """The processes, in any container, that have a file open whose path has this ending."""
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link).endswith(ending):
                yield psutil.Process(int(link.parts[2]))


# Each place to run has `options` for a task, `evict` to take a node from a job, `seeing` for the
# options with which a job imports from a folder, and `running` for what is left of its jobs.


@pytest.fixture
def local(home):
    def evict(job):
        os.kill(runner_pid(job), signal.SIGTERM)

    return SimpleNamespace(options={}, evict=evict, seeing=lambda folder: {})


def seeing(folder):
    return {"env": {"PYTHONPATH": folder}, "packages": []}


@pytest.fixture
def ssh(home, servers):
    far = f"/tmp/{servers.folder.name}"

    def evict(job):
        """Node 1's runner is told to end, as when its machine shuts down."""
        holders = holder_of(f"-{job.id}.1")
        next(each for each in holders if "agent.forkserver" in str(each.cmdline())).terminate()

    on = servers.target("pair", "ssh", hosts=["host-a", "host-b"], home=far)
    yield SimpleNamespace(
        options={"on": on, "keep_warm": 0, "packages": []},
        evict=evict,
        seeing=seeing,
        running=lambda: processes_of(far),
    )
    kill_watcher(home)


@pytest.fixture
def slurm(cluster):
    def evict(job):
        (id,) = squeue("--format=%i")
        subprocess.run(["scontrol", "requeue", id], check=True)

    options = {"on": "slurm", "memory": "1G", "slurm": {"partition": "pair"}}
    return SimpleNamespace(options=options, evict=evict, seeing=lambda folder: {}, running=squeue)


@pytest.fixture
def k8s(kube, index, bucket):
    def seeing_claim(folder):
        subprocess.run(["cp", "-al", f"{folder}/.", kube.claim("libraries")], check=True)
        return {**seeing("/libraries"), "mounts": "pvc://libraries:/libraries:ro"}

    def evict(job):
        kube.evict(job, node=1)

    options = {"on": kube.target("kept", store=bucket), "memory": "1G", "packages": []}
    return SimpleNamespace(options=options, evict=evict, seeing=seeing_claim, running=kube.running)


def places(*names):
    """Run a test once with each of these fixtures as its `place`."""
    groups = {"slurm": "cluster", "k8s": "kube"}
    params = []
    for name in names:
        marks = [pytest.mark.xdist_group(groups[name])] if name in groups else []
        params.append(pytest.param(name, marks=marks))
    return pytest.mark.parametrize("place", params, indirect=True)


@pytest.fixture
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def weights():
    """The weights that one process reaches when it sees every example."""
    program = "import training; print(training.train()[0])"
    return eval(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "tests"))


@needs_torch
@pytest.mark.timeout(240)
@places("local", "ssh", "slurm", "k8s")
def test_ddp_that_is_evicted_half_way_reaches_the_weights_of_one_process(place, weights, request):
    libraries = request.getfixturevalue("libraries") if place.options else None
    options = {**place.options, **place.seeing(libraries), "nodes": 2, "retries": 1}
    job = farside.task(train, **options).submit(pause_at=10)
    wait_for(lambda: "[1] half way" in job.logs() or job.status().state.final, 150)
    assert job.status().state == "running", list(job.logs())
    wait_for(lambda: "[0] half way" in job.logs())
    if place.options.get("on") == "pair":  # A rank that is killed at once must have sent its files.
        wait_for(lambda: "checkpoints/state.pt" in job.files())
    place.evict(job)
    assert job.rank_results() == [(pytest.approx(weights, abs=1e-5), 10)] * 2
    assert job.status().attempt == 2


@places("ssh", "slurm", "k8s")
def test_results_logs_metrics_and_files_come_from_every_node(place, tmp_path):
    def work():
        job = farside.context()
        print("hello from", job.rank)
        farside.report(loss=job.rank)
        write(job.output_dir / f"kept-{job.rank}", "x" * 2**21 * job.node_rank)
        write(f"made/{job.rank}.txt", "made")
        if os.environ.get("SLURM_PROCID", str(job.rank)) != str(job.rank):
            raise ValueError("Slurm's rank differs")  # An `assert` would need pytest there.
        write("made/same.txt", str(job.node_rank))
        return job.job_id, job.node_rank, os.environ["MASTER_ADDR"], socket.gethostname()

    job = farside.task(work, nodes=2, processes=2, outputs="made/*", **place.options).submit()
    ids, nodes, masters, hosts = zip(*job.rank_results())
    assert set(ids) == {job.id}
    assert nodes == (0, 0, 1, 1)
    assert len(set(masters)) == 1
    assert len(set(hosts)) == 2
    assert sorted(job.logs()) == [f"[{n}] hello from {n}" for n in range(4)]
    assert sorted((row["rank"], row["loss"]) for row in job.metrics()) == [(n, n) for n in range(4)]
    names = [str(path.relative_to("got")) for path in job.download("got")]
    made = [f"made/{name}.txt" for name in (0, 1, 2, 3, "same")]
    assert sorted(names) == [*(f"kept-{n}" for n in range(4)), *made]
    assert os.path.getsize("got/kept-3") == 2**21
    if place.options["on"] != "slurm":  # Whose nodes write to one file, as they would by `srun`.
        assert Path("got/made/same.txt").read_text() == "0"
    wait_for(lambda: not place.running())


@places("ssh", "slurm", "k8s")
def test_a_retry_on_each_node_finds_what_every_node_wrote(place):
    def work():
        job = farside.context()
        if job.attempt > 1:
            return sorted(os.listdir("shards")), os.readlink("last")
        write(f"shards/{job.rank}", "state")
        if job.rank == 1:
            os.symlink("shards/1", "last")
            raise ConnectionError("at the first attempt")
        return None

    options = {"nodes": 2, "retries": 1, "retry_on": "exception", **place.options}
    job = farside.task(work, **options).submit()
    assert job.rank_results() == [(["0", "1"], "shards/1")] * 2
    assert job.files() == {"last": 5, "shards/0": 5, "shards/1": 5}


@places("ssh", "slurm", "k8s")
def test_a_failure_on_another_node_stops_all_and_can_be_resumed(place, user):
    def work():
        job = farside.context()
        if (job.checkpoint_dir / "0").exists():
            return sorted(os.listdir(job.checkpoint_dir))
        if job.rank == 1:
            write(job.checkpoint_dir / "1", "before failing")
            raise ZeroDivisionError("on the second")
        while not job.stopping:
            time.sleep(0.01)
        write(job.checkpoint_dir / "0", "at the signal")
        raise ConnectionError("my peer has gone")

    job = farside.task(work, nodes=2, **place.options).submit()
    with pytest.raises(ZeroDivisionError, match="on the second") as caught:
        job.result()
    assert job.status().message == "Rank 1 failed first. Raised ZeroDivisionError: on the second"
    assert "in work" in str(caught.value.__cause__)
    again = farside.job(user.farside("rerun", "-d", "--resume", job.id).stdout.strip())
    assert again.rank_results() == [["0", "1"]] * 2
    if place.options["on"] == "kept":  # And from one target to another.
        assert farside.task(work, resume_from=job).run() == ["0", "1"]
    wait_for(lambda: not place.running())


@places("ssh", "slurm", "k8s")
def test_a_node_that_is_killed_is_named_and_a_cancel_leaves_nothing(place):
    def stay():
        job = farside.context()
        with open(f"/tmp/rank-{job.job_id}-{job.attempt}-{job.rank}", "w"):
            print("attempt", job.attempt)
            time.sleep(100)

    job = farside.task(stay, nodes=2, retries=1, **place.options).submit()
    logged(job, "[1] attempt 1")
    next(holder_of(f"rank-{job.id}-1-1")).parent().parent().kill()
    wait_for(lambda: {"[0] attempt 2", "[1] attempt 2"} <= set(job.logs()), 90)
    log = job._handle.read("attempt-1/output").decode(errors="replace")
    assert "Node 1 failed first. It vanished" in log
    job.cancel()
    assert job.status().state == "cancelled"
    wait_for(lambda: not place.running())


def test_docker_plays_the_nodes_in_one_container(engines):
    def place():
        return farside.context().rank, socket.gethostname(), farside.context().memory

    job = farside.task(place, on="docker", nodes=2, memory="200M").submit()
    ranks, hosts, memory = zip(*job.rank_results())
    assert ranks == (0, 1)
    assert len(set(hosts)) == 1
    assert memory == (200 * 2**20, 200 * 2**20)


def test_a_rank_that_fails_in_a_container_is_named(engines):
    job = farside.command("exit $RANK", on="docker", processes=2).submit()
    assert job.wait().message == "Rank 1 failed first. Exited with status 1."


def test_a_total_of_gpus_is_split_unequally_over_hosts(servers, ssh):
    servers.gpus(0, 0, 0)

    def seen():
        job = farside.context()
        return job.rank, job.world_size, job.local_rank, len(job.gpus)

    task = farside.task(seen, total_gpus=5, **ssh.options)
    assert task.submit().rank_results() == [
        *((n, 5, n, 3) for n in range(3)),
        *((3 + n, 5, n, 2) for n in range(2)),
    ]
    with pytest.raises(farside.Unsatisfiable, match=r"7 GPUs in all, but .* have 6"):
        task.options(total_gpus=7).submit()
    with pytest.raises(farside.Unsatisfiable, match="3 nodes, but the target has 2 hosts"):
        task.options(total_gpus=None, nodes=3).submit()


def test_two_jobs_that_hold_half_each_both_run(servers, ssh):
    """Each host is freed in turn, so that the younger job gets one and the older the other."""
    servers.gpus(0, 0)
    far = {"home": f"/tmp/{servers.folder.name}"}
    gate = servers.folder / "gate"
    on_b = farside.command(
        f"until test -e {gate}; do sleep 0.1; done", on=servers.target("b", "ssh://host-b", **far)
    )
    blocker = reaches(on_b.options(gpus=1).submit(), "running")
    older = farside.command("echo $RANK", nodes=2, gpus=2, **ssh.options).submit()
    wait_for(lambda: "Node 1 (host-b): Waiting for 2 GPUs" in older.status().message)
    reverse = servers.target("reverse", "ssh", hosts=["host-b", "host-a"], **far)
    younger = farside.command("echo $RANK", nodes=2, gpus=1, on=reverse).submit()
    wait_for(lambda: "(host-a): Waiting for 1 GPU" in younger.status().message)
    assert [*older.logs(), *younger.logs()] == []
    gate.touch()
    assert [job.result() for job in (blocker, older, younger)] == [0, 0, 0]
    assert older.status().attempt == younger.status().attempt == 1


def test_a_host_that_cannot_take_part_ends_the_job(ssh, testbed):
    behind_a = {"list": f"{testbed('INDEX')}/"}  # host-b has no way there.
    job = farside.command(["true"], nodes=2, inputs=behind_a, **ssh.options).submit()
    status = job.wait()
    assert status.reason == "setup" and "Node 1 (host-b) could not take part" in status.message


@pytest.mark.timeout(180)
def test_at_slurms_time_limit_every_process_ends_and_the_job_is_requeued_once(slurm, cluster):
    def work():
        job = farside.context()
        saved = job.checkpoint_dir / str(job.rank)
        if saved.exists():
            return saved.read_text()
        child = subprocess.Popen(["sleep", "999"], start_new_session=True)
        print("working")
        while not job.stopping:
            time.sleep(0.01)
        return write(saved, str(child.pid))

    task = farside.task(work, nodes=2, retries=3, **slurm.options)
    job = task.options(slurm={"time": "1"}).submit()
    logged(job, "[1] working")
    (id,) = squeue("--format=%i")
    kill_agents(cluster)
    wait_for(lambda: squeue("--format=%T", f"--job={id}") == ["PENDING"])
    assert len(set(job.rank_results())) == 2
    assert job.status().attempt == 2
    assert b"it reached Slurm's time limit" in job._handle.read("attempt-1/output")
    commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert ["sleep", "999"] not in commands


def test_every_node_has_time_to_save_when_slurm_stops_the_job(slurm):
    def work():
        job = farside.context()
        if job.attempt == 1:
            print("stopping:", job.stopping)
            while not job.stopping:
                time.sleep(0.01)
            time.sleep(1)  # A slow save.
            write(job.checkpoint_dir / str(job.rank), "saved")
        return sorted(os.listdir(job.checkpoint_dir))

    job = farside.task(work, nodes=2, retries=1, **slurm.options).submit()
    wait_for(lambda: len(list(job.logs())) == 2)
    slurm.evict(job)
    assert job.result() == ["0", "1"]


def test_a_total_of_gpus_is_split_equally_on_slurm(slurm):
    task = farside.task(lambda: len(farside.context().gpus), total_gpus=6, cpus=1, **slurm.options)
    assert task.submit().rank_results() == [3] * 6
    with pytest.raises(farside.Unsatisfiable, match="5 cannot be had in equal shares"):
        task.options(total_gpus=5).submit()


@pytest.mark.timeout(180)
def test_a_pod_gives_way_while_its_fellows_cannot_be_placed(kube, home, index, bucket):
    on = kube.target("kept", store=bucket)
    blocker = reaches(farside.command(["sleep", "999"], on=on, gpus=1).submit(), "running")
    job = farside.command("echo $RANK", on=on, nodes=2, gpus=2).submit()
    wait_for(lambda: "Insufficient nvidia.com/gpu" in job.status().message)
    (service,) = kube.get("services")
    assert service["spec"]["clusterIP"] == "None"
    kill_watcher(home)
    wait_for(lambda: any(pod["status"]["phase"] == "Failed" for pod in kube.get("pods", job)), 60)
    assert (job.status().state, list(job.logs())) == ("queued", [])
    blocker.cancel()
    assert (job.result(), job.status().attempt, sorted(job.logs())) == (0, 1, ["[0] 0", "[1] 1"])
    wait_for(lambda: not kube.get("services"))


def test_a_pod_that_cannot_be_set_up_ends_the_job(kube):
    on = kube.target("picky", setup='case "$(uname -n)" in *-1) echo no >&2; exit 3; esac')
    status = farside.command(["true"], on=on, nodes=2).submit().wait()
    assert status.reason == "setup", status
    assert status.message.startswith("Node 1 could not take part. The target's `setup` lines")
    wait_for(lambda: not kube.running())


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_tensorflow_trains_with_a_parameter_server(home):
    def fit():
        import tensorflow as tf

        job = farside.context()
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster = resolver.cluster_spec()
        server = tf.distribute.Server(cluster, resolver.task_type, resolver.task_id)
        if job.role == "ps":
            server.join()
        v1 = tf.compat.v1
        own = f"/job:worker/task:{job.rank}"
        with tf.Graph().as_default():
            with v1.device(v1.train.replica_device_setter(worker_device=own, cluster=cluster)):
                slope = v1.Variable(0.0)
                steps = v1.train.get_or_create_global_step()
                x = tf.random.uniform([16])
                loss = tf.reduce_mean((slope * x - 3 * x) ** 2)
                step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, steps)
            filters = v1.ConfigProto(device_filters=["/job:ps", own])
            with v1.Session(server.target, config=filters) as session:
                if job.rank == 0:
                    session.run(v1.global_variables_initializer())
                unready = v1.report_uninitialized_variables()
                wait_for(lambda: not len(session.run(unready)))
                for _ in range(100):
                    session.run(step)
                wait_for(lambda: session.run(steps) == 200)
                return float(session.run(slope)), slope.device

    job = farside.task(fit, processes=2, parameter_servers=1).submit()
    assert job.rank_results() == [(pytest.approx(3, abs=0.01), "/job:ps/task:0")] * 2


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_jax_gathers_from_every_rank(home):
    def gather():
        import jax
        from jax.experimental.multihost_utils import process_allgather

        job = farside.context()
        jax.distributed.initialize(job.coordinator_address, job.world_size, job.rank)
        return jax.process_index(), process_allgather(jax.numpy.array(10 + job.rank)).tolist()

    job = farside.task(gather, nodes=2).submit()
    assert job.rank_results() == [(0, [10, 11]), (1, [10, 11])]


@pytest.mark.parametrize("hosts", [["host-a"], ["host-a", "host-c"]])
def test_a_damaged_project_fails_the_set_up_and_is_stored_again(home, servers, hosts):
    write("pyproject.toml", "")
    on = servers.target("far", "ssh", hosts=hosts)
    task = farside.command(["true"], on=on, nodes=len(hosts), processes=2, retries=1, packages=[])
    first = task.submit()
    assert first.result() == 0
    os.truncate(servers.far_home() / "blobs" / first._handle.record.code.snapshot, 10)

    status = task.submit().wait()
    assert (status.reason, status.attempt) == ("setup", 1)
    assert "A stored file of its project was damaged" in status.message
    assert task.run() == 0
    kill_watcher(home)
