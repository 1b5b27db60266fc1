"""How many machines are rented, and what a worker takes. No machine boots: tests speak for it."""

import errno
import json
import math
import os
import threading
import time

import pytest
from clouds import Fault
from support import wait_for

import farside
from farside.backends.api import SetupResources, ignore
from farside.backends.cloud import fleet
from farside.backends.cloud.node import worker
from farside.backends.cloud.node.bucket_queue import BucketQueue, Heartbeat
from farside.backends.cloud.node.lease import Lease
from farside.backends.cloud.node.worker import Worker
from farside.backends.cloud.reconciler import CloudReconciler
from farside.backends.sync.replica import Replica
from farside.model.presence import Waiting
from farside.state.bucket import Bucket, bucket_at, with_region
from farside.state.home import Home

TIB = 2**40


@pytest.fixture(autouse=True)
def unwatched(monkeypatch):
    """Only the test looks at its jobs, and each look lists the machines anew."""
    monkeypatch.setattr("farside.client.watcher.watch_jobs", lambda *_: None)
    monkeypatch.setattr(fleet, "_LISTING_LASTS", 0)


@pytest.fixture
def account(rent):
    account = rent("gce", boot=False)
    account.target("lab", queue="lab")
    return account


@pytest.fixture
def queue(bucket):
    return BucketQueue(bucket_at(with_region(bucket)), "lab")


def true(on="lab", **options):
    return farside.command("true", on=on, **options)


def work_items(queue):
    return [queue.work_item(entry) for entry in queue.entries()]


@pytest.mark.parametrize("bound", [{"budget": 5, "timeout": None}, {"timeout": "5m"}])
def test_jobs_that_each_fill_a_machine_rent_one_each(account, bound):
    jobs = []
    for count in (1, 2, 3):
        jobs.append(true(gpus="L4", **bound).submit())
        assert all(job.status().message.startswith("Starting") for job in jobs)
        assert len(account.cloud.machines) == count


def test_observing_a_job_that_may_go_changes_nothing_and_reconciling_it_rents(
    account, queue, bucket, home, user
):
    cloud = account.cloud
    first = true(account.target("ours", queue="ours", max_machines=0)).submit()
    second = true(after=first).submit()
    user.farside("worker", "ours", "--keep-warm=0")
    backend = second._handle.backend
    stored = queue.store.sizes("jobs")
    calls = []
    cloud.before = calls.append

    [presence] = backend.observe([second.id])
    assert Home(str(home)).job(first.id).progress().ended.state == "succeeded"
    assert isinstance(presence, Waiting)
    assert (queue.entries(), cloud.machines, calls) == ([], [], [])
    assert queue.store.sizes("jobs") == stored

    backend.reconcile([second.id])
    assert [work_item.job for work_item in work_items(queue)] == [second.id]
    assert len(cloud.alive()) == 1


def test_machines_that_take_no_job_are_charged_to_it_and_end_it(account, queue):
    job = true(budget=5).submit()
    machines = account.cloud.machines
    idle = Heartbeat(ended="idle", detail="Access is denied.", cost=0.25)
    queue.beat(machines[0].name, idle)
    assert job.status().state == "queued"
    assert [work_item.spent for work_item in work_items(queue)] == [0.25]
    queue.beat(machines[1].name, idle)
    status = job.status()
    assert (status.reason, status.usage.cost, len(machines)) == ("setup", 0.5, 2)
    assert status.message.endswith("did not take it: Access is denied.")
    assert account.cloud.alive() == []


def test_a_machine_that_another_farside_rents_for_a_job_can_fetch_that_farside(
    account, queue, monkeypatch
):
    job = true().submit()
    machines = account.cloud.machines
    queue.beat(machines[0].name, Heartbeat(ended="preempted"))
    monkeypatch.setattr("farside.backends.cloud.launch_request.runtime_bundle_key", lambda: "next")
    assert job.status().message.startswith("Starting")
    assert "kits/next.zip" in machines[1].script
    assert "next.zip" in queue.store.sizes("kits")


def test_one_refusal_ends_a_whole_map(account, queue):
    on = account.target("one", queue="lab", max_machines=1)
    farside.task(abs, on=on).map(range(4))
    [machine] = account.cloud.machines
    refused = {work_items(queue)[0].name: "No GPU."}
    queue.beat(machine.name, Heartbeat(ended="idle", refused=refused))
    assert [job.status().message.endswith("No GPU.") for job in farside.jobs()] == [True] * 4
    assert account.cloud.machines == [machine]


def test_a_submit_says_when_max_machines_leaves_its_job_to_this_computer(account, capsys):
    task = true(account.target("one", max_machines=1), gpus="L4")
    task.submit()
    assert "sleeps" not in capsys.readouterr().err
    task.submit()
    stderr = capsys.readouterr().err
    assert "`max_machines`" in stderr
    assert "waits while that sleeps" in stderr


def test_a_quota_closes_one_type_and_not_its_region(account):
    account.cloud.refuse("quota", type="n2-standard-2")
    true().submit()
    assert [each.type for each in account.cloud.requests] == ["n2-standard-2", "n2-standard-4"]


def test_a_machine_that_ends_as_it_starts_gives_the_clouds_reason(rent):
    cloud = rent("ec2", boot=False).cloud
    job = true("ec2").submit()
    cloud.end(cloud.machines[0], "volume")
    assert "could not start: Client.VolumeLimitExceeded" in job.status().message
    assert cloud.alive() == []


def test_a_machine_that_is_not_ready_in_time_is_ended(rent, monkeypatch):
    cloud = rent("ec2", boot=False).cloud
    job = true("ec2").submit()
    monkeypatch.setattr(fleet, "BOOT_LIMIT", 0)
    assert "it was not ready after" in job.status().message
    assert cloud.alive() == []


def test_a_machine_that_could_not_start_is_retried_if_that_is_asked(rent):
    cloud = rent("ec2", boot=False).cloud
    job = true("ec2", retries=1, retry_on="setup").submit()
    cloud.end(cloud.machines[0], "volume")
    wait_for(lambda: job.status().attempt == 2 and len(cloud.machines) == 2)
    cloud.end(cloud.machines[1], "volume")
    assert (job.wait().reason, job.status().attempt) == ("setup", 2)


def test_a_machine_that_could_not_start_does_not_end_a_later_job(rent):
    cloud = rent("ec2", boot=False).cloud
    job = true("ec2").submit()
    cloud.end(cloud.machines[0], "volume")
    assert job.status().reason == "setup"
    assert true("ec2").submit().status().message.startswith("Starting")


def test_a_machine_that_ec2_does_not_list_yet_is_not_taken_for_gone(rent, queue):
    account = rent("ec2", boot=False)
    cloud = account.cloud
    on = account.target("lab", queue="lab")
    cloud.lagging = True
    true(on).submit().cancel()
    job = true(on).submit()
    [machine] = cloud.machines
    [work_item] = work_items(queue)
    queue.beat(machine.name, Heartbeat())
    queue.claim(work_item, machine.name)
    assert job.status().state == "starting"
    cloud.lagging = False
    cloud.end(machine, "user")
    assert job.status().reason == "lost"


def test_a_claim_that_is_refused_with_no_winner_leaves_the_entry(account, queue, monkeypatch):
    true().submit()
    [work_item] = work_items(queue)
    with monkeypatch.context() as patch:
        patch.setattr(queue.store, "create", lambda *_: False)  # As for S3's 409.
        assert queue.claim(work_item, "first") is False
        assert queue.entries() == [work_item.entry]
    assert queue.claim(work_item, "first") is True
    assert queue.claim(work_item, "second") is False
    assert queue.entries() == []


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "far"), [("ec2", "us-west-2"), ("gce", "us-west1")])
def test_gc_finds_a_machine_in_a_region_that_only_its_job_named(rent, kind, far, user):
    cloud = rent(kind, boot=False).cloud
    cloud.refuse(region=cloud.url.rpartition("/")[2])
    true(kind, **{kind: {"regions": [far]}}).submit()
    assert [machine.region for machine in cloud.machines] == [far]
    user.farside("gc", "--all", "--yes")
    assert cloud.alive() == []


@pytest.fixture
def index_with_a_token(account, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", os.environ["PIP_INDEX_URL"] + "/?token=sesame")


@pytest.mark.usefixtures("index_with_a_token")
def test_an_index_with_a_token_is_a_secret_and_is_stored_before_the_job_can_go(
    account, queue, home
):
    cloud = account.cloud
    sent_early = []

    def look(action):
        if action.endswith("addVersion"):
            sent_early.extend(home.glob("jobs/*/errand.json"))

    cloud.before = look
    job = true().submit()
    assert "sesame" not in cloud.machines[0].script + json.dumps(work_items(queue))
    assert f"farside-{job.id}" in cloud.things
    assert sent_early == []


@pytest.mark.usefixtures("index_with_a_token")
def test_a_secret_that_was_half_stored_is_deleted(account):
    def deny(action):
        if action.endswith("addVersion"):
            raise Fault(403, "denied", "No permission")

    cloud = account.cloud
    cloud.before = deny
    things = set(cloud.things)
    with pytest.raises(farside.TargetError, match="No permission"):
        true().submit()
    assert set(cloud.things) == things


def test_what_a_machine_may_lack_is_said_before_it_is_rented(account, bucket):
    def notes(**options):
        return " ".join(true(**options).plan()._json()["notes"])

    lacking_nothing = notes(inputs={"own": f"{bucket}/data"}, image="python")
    assert lacking_nothing.startswith("The machine would be rented for at most ")
    assert "reads s3://other with its own role" in notes(inputs={"data": "s3://other/data"})
    assert "no login" in notes(image="1.dkr.ecr.us-east-1.amazonaws.com/train")
    assert "paths of the rented machine" in notes(mounts="/data")


def test_a_zone_is_offered_only_the_types_that_it_has(account):
    on = account.target("zone", url=f"{account.cloud.url}-b")
    assert true(on).plan()._json()["request"]["zone"] == "us-central1-b"
    with pytest.raises(farside.Unsatisfiable, match="No GCE machine in us-central1-b fits"):
        true(on, gpus="L4").plan()


def test_a_cancel_on_a_full_disk_says_so_and_takes_effect_later(account, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = true().submit()
    with monkeypatch.context() as patched:
        patched.setattr("farside.state.job_folder.append_lines", full)
        with pytest.raises(farside.TargetError, match="is full; `farside gc` may make room"):
            job.cancel()
    assert job.status().state == "cancelled"
    assert not account.cloud.alive()


def test_a_map_that_is_damaged_as_it_is_submitted_is_taken_back(account, home, monkeypatch):
    submit = CloudReconciler.submit

    def damage_first(self, jobs):
        (home / "jobs" / jobs[0] / "job.json").write_text("{")
        submit(self, jobs)

    monkeypatch.setattr(CloudReconciler, "submit", damage_first)
    with pytest.raises(farside.Error, match=r"job\.json cannot be read"):
        true().map([1, 2])
    assert [job.status().state for job in farside.jobs()] == ["cancelled"]
    assert not account.cloud.alive()


def test_a_write_to_a_missing_bucket_names_the_cure(bucket):
    store = Bucket(with_region(bucket))

    class Missing:  # The testbed's server makes a bucket that is written to.
        def put(self, *_):
            raise FileNotFoundError

    store._store = Missing()
    with pytest.raises(farside.TargetError, match=r"does not exist.*farside provision"):
        store.put("name", b"")
    with pytest.raises(FileNotFoundError):
        store.put("name", "no-such-file")


def test_a_job_that_a_worker_has_just_taken_is_not_withdrawn(account, queue, monkeypatch):
    job = true().submit()
    claim = BucketQueue.claim

    def overtaken(self, work_item, worker):
        claim(self, work_item, "a-worker")
        return claim(self, work_item, worker)

    monkeypatch.setattr(BucketQueue, "claim", overtaken)
    assert not job._handle.backend.withdraw(job.id)
    assert not queue.cancelled(job.id, 1)


def test_a_job_that_one_client_withdraws_has_the_same_ending_for_another(account, monkeypatch):
    first = true().submit()
    second = true(after=first).submit()
    first.cancel()

    def die(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Replica, "end", die)
        second.status()
    assert first.id in second.wait().message


def test_a_cancel_reaches_its_worker_though_the_machines_cannot_be_listed(
    account, queue, monkeypatch
):
    job = true().submit()
    (work_item,) = work_items(queue)
    assert queue.claim(work_item, "a-worker")

    def refuse(*_):
        raise farside.TargetError("No listing now.")

    with monkeypatch.context() as patch:
        patch.setattr(fleet.Fleet, "heartbeat", refuse)
        with pytest.raises(farside.TargetError, match="No listing"):
            job.cancel()
    assert queue.cancelled(job.id, 1)
    queue.beat("a-worker", Heartbeat(ended="stopped"))
    assert job.wait().state == "cancelled"


def test_a_job_may_be_cancelled_while_another_thread_looks_at_it(account, monkeypatch):
    looked_at = true().submit()
    cancelled = true().submit()
    backend = looked_at._handle.backend
    backend.reconcile([cancelled.id])
    backend._looks[cancelled.id] = backend._looks[cancelled.id]._replace(next=math.inf)
    backend._looks.pop(looked_at.id, None)
    reconcile = CloudReconciler.reconcile

    def meanwhile(self, jobs):
        backend._looks.pop(cancelled.id)  # As the first step of `stop` does.
        return reconcile(self, jobs)

    with monkeypatch.context() as patch:
        patch.setattr(CloudReconciler, "reconcile", meanwhile)
        assert len(backend.reconcile([looked_at.id, cancelled.id], waiting=True)) == 2


# A worker in this process, whose attempts only call a function.


@pytest.fixture
def serve(queue, home, monkeypatch):
    """`serve(work, lease)` calls `work` with each work item taken. It gives the last heartbeat."""

    def serve(work, lease=None):
        class AttemptThread(threading.Thread):
            def __init__(self, home, queue, work_item, **_):
                super().__init__(target=work, args=[work_item])
                self.work_item = work_item
                self.cost = 0
                self.entered = threading.Event()
                self.entered.set()

        monkeypatch.setattr(worker, "AttemptThread", AttemptThread)
        monkeypatch.setattr(worker, "_LEAST_IDLE", 0)
        monkeypatch.setattr(worker.signal, "signal", lambda *_: None)
        Worker(Home(str(home)), queue, "worker", SetupResources(), ignore, lease=lease).serve()
        return queue.heartbeat("worker")

    return serve


def lease_for(job, disk=TIB):
    return Lease(
        price=0.1, spot=False, lifetime=3600, disk=disk, job=job.id, attempt=1, born=time.time()
    )


def slow_down(*_):
    raise farside.TargetError("Slow down.")


def test_a_machine_runs_a_job_that_asks_for_all_of_its_disk_and_none_that_needs_more(
    account, serve
):
    true(disk=32 * TIB).submit()
    smaller = true(disk=16 * TIB).submit()
    assert len(account.cloud.machines) == 1
    ran = []
    serve(lambda work_item: ran.append(work_item.job), lease_for(smaller, disk=16 * TIB))
    assert ran == [smaller.id]


def test_a_machine_that_only_a_budget_bounds_takes_each_retry_once(account, queue, serve):
    job = true(budget=0.1, timeout=None).submit()
    ran = []

    def work(work_item):
        ran.append(work_item.attempt)
        queue.add(work_item)  # As a client does that has not yet seen the claim.
        if work_item.attempt == 1:
            queue.add(work_item._replace(attempt=2))

    serve(work, lease_for(job))
    assert (ran, queue.entries()) == ([1, 2], [])


def test_a_worker_that_can_claim_nothing_says_why(account, queue, serve, monkeypatch):
    true().submit()
    monkeypatch.setattr(queue, "claim", slow_down)
    assert serve(lambda work_item: None).detail == "Slow down."
    assert len(work_items(queue)) == 1


def test_a_worker_that_takes_a_job_as_it_leaves_stays_for_it_though_its_heartbeats_fail(
    account, queue, serve, monkeypatch
):
    true().submit()
    [work_item] = work_items(queue)
    queue.drop(work_item.entry)
    beat = queue.beat
    failures = []

    def falter(name, heartbeat):
        if heartbeat.leaving and not heartbeat.served:
            queue.add(work_item)
        if heartbeat.costs and not heartbeat.ended and len(failures) < 2:
            failures.append(heartbeat)
            slow_down()
        beat(name, heartbeat)

    monkeypatch.setattr(queue, "beat", falter)
    last = serve(lambda _: wait_for(lambda: len(failures) == 2))
    assert (last.ended, last.served, last.costs) == ("idle", 1, {})
