"""`farside rm` and `farside gc`: what goes, what stays, and what goes on working beside them."""

import concurrent.futures
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import MIB, containers, kill_watcher, logged, wait_for, wheel, write

import farside
from farside.backends.api import ignore
from farside.backends.host.garbage import in_store
from farside.backends.host.shared_server import ServerBackend
from farside.backends.rpc.client import RpcClient
from farside.backends.rpc.node.codec import HandlerSpec
from farside.backends.rpc.node.server import RpcServer
from farside.backends.sync.node.artifacts import ArtifactUploader, gc_lock_in
from farside.cli.commands import root
from farside.node.garbage import collection
from farside.state import gc_lock
from farside.state.home import Home
from farside.state.job_index import JobStore
from farside.state.object_store import FolderStore
from farside.tuning.ledger import DRIVER_LABELS

KEY = "0" * 24


def cli(*words, status=0):
    """Run a farside command in this process, which is quicker."""
    result = CliRunner().invoke(root, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def gc(*words):
    """Run `farside gc`, and return the kinds of garbage that it deleted."""
    found = json.loads(cli("gc", "-y", "--json", *words).stdout)
    return {each["kind"] for each in found if each["deleted"]}


def ended_job(command="true", **options):
    job = farside.command(command, **options).submit()
    job.wait()
    return job


def remaining_ids():
    return {job.id for job in farside.jobs()}


def tree(folder):
    """All that is below a folder, with the contents of each file."""
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def is_in_a_blob(home, text):
    return any(text.encode() in blob.read_bytes() for blob in home.glob("blobs/*"))


def edit_record(home, job, **fields):
    path = home / "jobs" / job.id / "job.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def backdate(home, job, days):
    """Make a job look as if it had run so many days ago."""
    edit_record(home, job, submitted=time.time() - days * 86400)
    for name in ("agent.jsonl", "runner.jsonl"):
        path = home / "jobs" / job.id / "attempt-1" / name
        events = [json.loads(line) for line in path.read_text().splitlines()]
        lines = (json.dumps({**event, "time": event["time"] - days * 86400}) for event in events)
        path.write_text("\n".join(lines) + "\n")


def test_rm_with_an_empty_or_repeated_filter_removes_nothing(home):
    job = ended_job(name="a", labels={"k": "v"})
    cli("rm", status=125)
    for word in ("--name=", "--labels=", "--labels=,", "--group=", "--older-than=", "--force", ""):
        cli("rm", word, status=125)
    assert "give it once" in cli("rm", "--name=a", "--name=b", status=125).stderr
    assert remaining_ids() == {job.id}


def test_rm_takes_the_jobs_that_match_its_filters(home):
    old = ended_job(name="a")
    bad = ended_job("false", name="a")
    tagged = ended_job(labels={"k": "v"})
    backdate(home, old, 3)
    assert cli("rm", "--name=a", "--dry-run").stdout.split() == [old.id, "a", bad.id, "a"]
    assert "no jobs match" in cli("rm", tagged.id, "--name=a").stderr
    assert remaining_ids() == {old.id, bad.id, tagged.id}
    for words, job in (("--older-than=2d", old), ("--state=failed", bad), ("--labels=k=v", tagged)):
        assert json.loads(cli("rm", words, "--json").stdout) == [job.id]
    assert list(home.glob("jobs/*")) == []


def test_rm_waits_for_a_driver_and_takes_its_trials(home, user, gate):
    driver = farside.task(gate, labels=DRIVER_LABELS).submit()
    other = ended_job(labels={"sweep": "00000000"})
    with user.start("-m", "farside", "rm", "--wait", driver.id) as removing:
        assert "waiting for 1 job" in removing.stderr.readline()
        ended_job(labels={"sweep": driver.id})
        assert driver.status().state in ("starting", "running")
        gate.open()
        assert removing.wait() == 0
    assert remaining_ids() == {other.id}


def test_rm_spares_what_an_unended_job_needs(home, user, gate):
    source = ended_job()
    loose = ended_job()
    driver = farside.task(gate, labels=DRIVER_LABELS, inputs={"x": source}).submit()
    trial = ended_job(labels={"sweep": driver.id})
    again = farside.job(cli("rerun", "-d", trial.id).stdout.strip())
    for job in (source, trial):
        assert f"is needed by {driver.id}" in cli("rm", job.id, status=125).stderr
    assert "keeping 2 jobs" in cli("rm", "--state=succeeded", source.id, trial.id, loose.id).stderr
    with user.start("-m", "farside", "rm", "--wait", source.id) as removing:
        assert "waiting for 1 job" in removing.stderr.readline()
        gate.open()
        assert removing.wait() == 0
    cli("rm", driver.id)
    assert remaining_ids() == {again.id}


def test_gc_leaves_a_users_own_files(home):
    names = "inputs/a.csv", "inputs/web/a", "environments/torch/a", "images/torch.sif", "blobs/a"
    more = "kits/a", "layers/a", "tools/a.part", "jobs/20240101/a", "jobs/training/a", "watched/a"
    files = [write(home / name, "mine") for name in (*names, *more)]
    assert gc() == set()
    assert all(file.exists() for file in files)


def test_a_group_goes_whole_and_a_job_that_came_into_use_stays(home, gate, monkeypatch):
    group = farside.command("true").map("ab")
    source = ended_job()
    assert list(group) == [0, 0]
    for job in (group.jobs[0], source):
        backdate(home, job, 2)
    reader = farside.task(gate, inputs={"x": source})
    monkeypatch.setattr("farside.cli.cleaning.confirm", lambda *_: reader.submit())
    assert "has come into use" in cli("gc", "--older-than=1d").stderr
    assert remaining_ids() > {source.id, *(job.id for job in group.jobs)}


def test_rm_and_gc_are_not_led_outside_the_state_folder(home, tmp_path):
    outside = write(tmp_path / "outside/job.json", "{}").parent
    write(outside / "deep/file", "mine")
    linking, linked, lying, sound = (ended_job() for _ in range(4))
    (home / "jobs" / linking.id / "out").symlink_to(outside)
    shutil.move(home / "jobs" / linked.id, outside / "moved")
    (home / "jobs" / linked.id).symlink_to(outside / "moved")
    edit_record(home, lying, id="../../../../outside/deep/file")
    write(
        home / "groups/0000000a.json",
        '{"format": 1, "id": "x", "jobs": ["..", "", "../../outside"], "calls": [],'
        ' "return_exceptions": false}',
    )
    for name in ("layers", "jobs/0000000b", "blobs/" + "0" * 64, "trash-" + "0" * 12):
        (home / name).symlink_to(outside / "deep")
    before = tree(outside)
    for odd in ("..", ".", "../../outside", f"{sound.id}/..", sound.id[:-1]):
        cli("rm", "--force", odd, status=125)
        with pytest.raises(farside.Error, match="not a job's id"):
            RpcServer(Home(str(home))).remove(HandlerSpec.of(ServerBackend), odd)
    cli("rm", linking.id, linked.id, lying.id, "0000000a")
    assert {"blobs", "drafts"} <= gc()
    assert tree(outside) == before
    assert os.listdir(home / "jobs") == [sound.id]


def test_a_store_is_not_left_by_a_link_or_a_longer_name(tmp_path):
    store = FolderStore(str(tmp_path / "store"))
    outside = write(tmp_path / "outside/a", "mine").parent
    for name in ("jobs/0000000a/x", "jobs/0000000a.1/x"):
        store.put(name, b"x")
    (tmp_path / "store/jobs/0000000a/link").symlink_to(outside)
    (tmp_path / "store/blobs").symlink_to(outside)
    for odd in ("jobs/", "jobs/..", "jobs/../../outside", "blobs/a"):
        with pytest.raises(farside.TargetError, match="leads out"):
            store.remove(odd)
    store.remove("jobs/0000000a")
    assert list(store.sizes("jobs")) == ["0000000a.1/x"]
    assert os.listdir(outside) == ["a"]


def test_gc_shows_first_and_keeps_what_jobs_have(home):
    write("pyproject.toml", "")
    write("a.py", "print('first')")
    first = ended_job([sys.executable, "a.py"])
    write("a.py", "print('second')")
    second = ended_job([sys.executable, "a.py"])
    assert gc() == set()
    group = farside.task(abs).map([1])
    assert list(group) == [1]
    cli("rm", second.id, *(job.id for job in group.jobs))
    for name in ("blobs/.{}.part", "layers/{}/b", "kits/{}/c", "inputs/git/{}/e"):
        write(home / name.format(KEY), "x" * 100)
    shown = cli("gc")
    assert "add --yes" in shown.stderr
    assert "blobs" in shown.stdout
    cli("gc", "--dry-run", "--yes")
    assert is_in_a_blob(home, "second")
    assert gc() == {"blobs", "drafts", "layers", "kits", "inputs", "records"}
    assert not is_in_a_blob(home, "second")
    assert list(home.glob("groups/*")) == []
    assert JobStore(Home(str(home))).indexed() == [first.id]
    assert gc() == set()
    # This process remembers having stored the second version.
    assert list(ended_job([sys.executable, "a.py"]).logs()) == ["second"]
    again = farside.job(cli("rerun", "-d", first.id).stdout.strip())
    assert list(again.logs(follow=True)) == ["first"]


def test_limits_take_the_oldest_and_spare_what_is_needed(home, gate):
    fill = "head -c 2000000 /dev/zero > $FARSIDE_OUTPUT_DIR/x"
    source, oldest, older, new = (ended_job(fill) for _ in range(4))
    reader = ended_job(inputs={"x": source})
    running = farside.task(gate, labels=DRIVER_LABELS).submit()
    logged(running, "at the gate")
    trial = ended_job(labels={"sweep": running.id})
    for days, job in enumerate((older, oldest, source, trial), 1):
        backdate(home, job, days)
    assert "job" not in gc()
    gc("--older-than=36h")
    assert remaining_ids() == {job.id for job in (source, older, new, reader, running, trial)}
    gc("--max-size=5M")
    assert remaining_ids() == {job.id for job in (source, new, reader, running, trial)}
    gc("--older-than=0")
    assert remaining_ids() == {running.id, trial.id}
    gate.open()
    assert running.wait().state == "succeeded"


def test_a_job_that_cannot_be_read_keeps_all_blobs(home):
    write("a.py", "print('kept')")
    job = ended_job([sys.executable, "a.py"])
    edit_record(home, job, format=99)
    assert f"job {job.id} cannot be read" in cli("gc", "-y", "--older-than=0").stderr
    assert is_in_a_blob(home, "kept")


def test_gc_makes_way_for_a_submit_that_has_no_record_yet(home, monkeypatch):
    write("a.py", "print('safe')")
    add = JobStore.add
    refusals = []

    def collecting_first(*arguments):
        refusals.append(cli("gc", "--yes", status=125).stderr)
        add(*arguments)

    monkeypatch.setattr(gc_lock, "PATIENCE", 0.1)
    monkeypatch.setattr(JobStore, "add", collecting_first)
    assert list(ended_job([sys.executable, "a.py"]).logs()) == ["safe"]
    assert "A submit is using" in refusals[0]


def test_a_submit_waits_for_gc_and_what_it_took_up_stays(home):
    write("a.py", "print('again')")
    cli("rm", ended_job([sys.executable, "a.py"]).id)
    ours = Home(str(home))
    shown = collection.survey(ours, "").names["blobs"]
    marks = gc_lock.gc_lock_of(ours)
    with concurrent.futures.ThreadPoolExecutor() as threads, marks.collecting():
        job = threads.submit(ended_job, [sys.executable, "a.py"])
        wait_for(lambda: any(mark.kind == gc_lock.SUBMIT for mark in marks.marks()))
        assert remaining_ids() == set()
        for mark in marks.marks():
            if mark.kind == gc_lock.COLLECTION:
                marks.drop(mark.name)
        job.result()
    assert collection.collect(ours, "", shown) == []


def test_the_mark_of_a_killed_submit_holds_nothing_up(home, user):
    write(home / "layers" / KEY, "x")
    user.script(
        """
        import os
        from farside.state.gc_lock import submitting
        from farside.client.targets import current_home

        with submitting(current_home()):
            os._exit(0)
        """
    )
    assert len(os.listdir(home / "holds")) == 1
    assert gc() == {"layers"}
    assert os.listdir(home / "holds") == []


def test_a_store_keeps_what_any_users_job_needs(tmp_path, monkeypatch):
    store = FolderStore(str(tmp_path / "store"))
    store.put("blobs/not-ours.txt", b"x")
    monkeypatch.setattr(gc_lock, "PATIENCE", 0.1)
    for job in ("0000000a", "0000000b"):
        with gc_lock_in(store).submitting():
            uploader = ArtifactUploader(store, ignore)
            stored_artifacts = uploader.upload({job: str(write(tmp_path / job, job))})
            with pytest.raises(farside.TargetError, match="A submit is using"):
                in_store(store, "it", "", ())[0].delete()
            uploader.record_needs(job, stored_artifacts)
    assert in_store(store, "it", "", ()) == []
    store.remove("jobs/0000000a")
    assert in_store(store, "it", "", ())[0].delete()
    assert {f"blobs/{n}" for n in store.sizes("blobs")} == {
        stored_artifacts[0][0],
        "blobs/not-ours.txt",
    }


@pytest.mark.slow
def test_an_environment_stays_for_a_queued_job_and_is_built_again(home, gate):
    wheel("../wheels", "spice", "2.0")
    look = farside.task(lambda: __import__("spice").VERSION, packages="spice")

    def built():
        return list(home.glob("environments/*/pyvenv.cfg"))

    logged(farside.task(gate, cpus=2).submit(), "at the gate")
    queued = look.submit()
    wait_for(built)
    assert "environments" not in gc()
    gate.open()
    assert queued.result() == "2.0"
    assert "environments" not in gc()
    cli("rm", queued.id)
    assert "environments" in gc()
    assert built() == []
    assert look.run() == "2.0"


@pytest.mark.slow
def test_a_sweep_that_is_run_again_keeps_what_its_trials_will_need(home, gate):
    wheel("../wheels", "spice", "2.0")
    source = ended_job("touch $FARSIDE_OUTPUT_DIR/n")
    write("model.py", "import farside, spice; farside.report(loss=len(farside.context().inputs))")
    options = {"packages": "spice", "inputs": {"x": source}, "minimize": "loss"}
    logged(farside.task(gate, cpus=2).submit(), "at the gate")
    first = farside.sweep(farside.command(["python", "model.py"]), {"a": [1]}, **options)
    again = farside.Sweep(cli("rerun", "-d", first.id).stdout.strip())
    cli("rm", "--force", first.id)
    gc("--older-than=0")
    gate.open()
    assert again.wait().state == "succeeded"
    assert again.best.value == 1


@pytest.mark.slow
def test_rm_takes_the_trials_that_a_driver_submitted_on_a_server(servers, index):
    on = servers.target("far", "ssh://host-a")
    sweep = farside.sweep(lambda x: x, {"x": [1]}, minimize="loss", on=on, driver="target")
    assert sweep.wait().state == "succeeded"
    assert remaining_ids() == {sweep.id}
    cli("rm", sweep.id)
    assert remaining_ids() == set()
    assert list(servers.far_home().glob("jobs/*")) == []


@pytest.mark.slow
def test_submits_and_collections_side_by_side(home, user):
    loop = """
        import os, sys
        from farside.state.home import Home
        from farside.node.garbage.collection import collect, survey

        home = Home(os.environ["FARSIDE_HOME"])
        print(flush=True)
        while not os.path.exists("stop"):
            collect(home, "", sum(survey(home, "").names.values(), []))
        """
    with user.start(write("../loop.py", loop)) as collector:
        collector.stdout.readline()
        for number in range(12):
            write("a.py", f"print({number % 2})")
            job = ended_job([sys.executable, "a.py"])
            assert list(job.logs()) == [str(number % 2)]
            cli("rm", job.id)
        write("stop", "")
        assert collector.wait() == 0, collector.stderr.read()
    assert (home / "collected").exists()


def submits_again_after_a_collection(on, far, **options):
    write("pyproject.toml", "")
    write("../data", "the data")
    tops = "jobs", "blobs", "inputs", "environments"
    write("a.py", "print(open('data').read())")
    task = farside.command(["python", "a.py"], on=on, inputs={"data": "../data"}, **options)
    first = task.submit()
    assert first.result() == 0
    assert gc(on) & {"environments", "inputs"} == set()
    assert farside.job(cli("rerun", "-d", first.id).stdout.strip()).result() == 0
    assert {"job", "blobs", "inputs"} <= gc(on, "--older-than=0")
    assert [p for top in tops for p in far.glob(f"{top}/*")] == []
    assert list(task.submit().logs(follow=True)) == ["the data"]


@pytest.mark.slow
def test_a_server_is_cleaned_beside_uploads_and_warm_interpreters(servers, monkeypatch):
    on = servers.target("far", "ssh://host-a")
    send = RpcClient._call
    marks_at_start = []
    submits_again_after_a_collection(on, servers.far_home())

    def looking(self, call, **options):
        if call.method == "start":
            marks = servers.far_home().glob("holds/*")
            marks_at_start.extend(path.name.split(".")[0] for path in marks)
        return send(self, call, **options)

    monkeypatch.setattr(RpcClient, "_call", looking)
    warm = farside.task(lambda: os.path.isdir(sys.prefix) and sys.prefix, on=on, keep_warm=100)
    environment = warm.run()
    assert gc_lock.SUBMIT in marks_at_start
    assert "job" in gc(on, "--older-than=0")
    assert os.path.isdir(environment)
    assert warm.run() == environment


@pytest.mark.slow
def test_a_cluster_is_cleaned(cluster):
    submits_again_after_a_collection("slurm", cluster, memory="200M")


@pytest.mark.slow
def test_rm_takes_the_parts_of_a_job_on_several_hosts(servers):
    on = servers.target("pair", "ssh", hosts=["ada@host-a", "bob@host-b"])
    job = ended_job(on=on, nodes=2)
    assert (servers.far_home("bob") / f"jobs/{job.id}.1").is_dir()
    cli("rm", job.id)
    assert [p for user in ("ada", "bob") for p in servers.far_home(user).glob("jobs/*")] == []


@pytest.mark.slow
def test_only_this_homes_stray_containers_go(home, engines):
    from farside.model.record import DEFAULT_IMAGE
    from farside.node.isolation.docker_cli import owner_label

    job = farside.command("echo up; sleep 600", on="docker", image=DEFAULT_IMAGE).submit()
    logged(job, "up")
    running = ["docker", "ps", "--format={{.Names}}", f"--filter=label={owner_label(str(home))}"]
    assert subprocess.check_output(running, text=True).split() == containers()
    ours, theirs = (f"farside-{os.urandom(4).hex()}-1" for _ in range(2))
    try:
        for name, owner in ((ours, str(home)), (theirs, f"{home}2")):
            words = [f"--name={name}", f"--label={owner_label(owner)}", DEFAULT_IMAGE, "true"]
            subprocess.run(["docker", "create", *words], check=True, capture_output=True)
        assert "container" in gc()
        names = subprocess.check_output(["docker", "ps", "-a", "--format={{.Names}}"], text=True)
        assert ours not in names
        assert theirs in names
        assert job.status().state == "running"
    finally:
        subprocess.run(["docker", "rm", ours, theirs], capture_output=True)


@pytest.mark.slow
def test_a_claim_is_cleaned_through_one_pod(kube, home):
    folder = kube.claim("work") / "farside"
    on = kube.target("kept", store="pvc://work/farside", fs_group=True)
    Path("../data").write_bytes(os.urandom(4 * MIB))
    jobs = [farside.command("true", on=on, inputs={"d": "../data"}).submit() for _ in range(2)]
    assert [job.result() for job in jobs] == [0, 0]
    lost = farside.command("true", on="k8s").submit()
    kill_watcher(home)
    shutil.rmtree(home / "jobs" / lost.id)
    theirs = kube.get("jobs", lost)[0]["spec"]["template"]["spec"]
    labels = {"farside/job": "0000000a", "farside/home": "another"}
    spec = {"suspend": True, "template": {"spec": theirs}}
    kube.apply(kube.thing("Job", "theirs", labels, apiVersion="batch/v1", spec=spec))
    assert "Job" in gc(on)
    assert len(list(folder.glob("blobs/*"))) == 2
    cli("rm", "--state=succeeded")
    gc(on)
    assert [path for top in ("jobs", "blobs") for path in folder.glob(f"{top}/*")] == []
    names = sorted(job["metadata"]["name"][:13] for job in kube.get("jobs"))
    assert names == ["farside-claim", "theirs"]


@pytest.mark.slow
def test_a_bucket_is_cleaned_and_its_neighbours_stay(rent, bucket, home):
    import boto3

    account = rent("ec2", boot=False)
    objects = boto3.resource("s3").Bucket(bucket.removeprefix("s3://"))
    on = account.target("mine", store=f"{bucket}/a")
    job = farside.command("true", on=on).submit()
    others = {f"ab/blobs/{'0' * 64}", f"ab/jobs/{job.id}/x", f"a/jobs/{job.id}0/x"}
    for key in (*others, f"a/kits/{'0' * 24}.zip"):
        objects.put_object(Key=key, Body=b"x")

    def keys():
        return {each.key for each in objects.objects.all()}

    before = keys()
    gc(on)
    assert before - keys() == {f"a/kits/{'0' * 24}.zip"}
    cli("rm", "--force", job.id)
    gc(on)
    assert {key for key in keys() if "/jobs/" in key or "/blobs/" in key} == others


def test_the_far_side_collects_on_python_39(request, home):
    python = request.config.getoption("--python39")
    if not python:
        pytest.skip("no --python39 was given")
    write(home / "layers" / KEY, "x")
    program = """if True:
        import sys
        from farside.backends.rpc.node.server import Home, RpcServer

        server = RpcServer(Home(sys.argv[1]))
        print(*server.collect(server.survey(())[0].names["layers"]))
        """
    environment = {"PYTHONPATH": str(Path(farside.__file__).parent.parent)}
    output = subprocess.check_output([python, "-Bc", program, home], env=environment, text=True)
    assert output == f"layers/{KEY}\n"
