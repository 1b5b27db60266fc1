"""Jobs on machines that the doubles of EC2 and GCE really boot, with a real bucket."""

import json
import os
import signal
import threading
import time

import pytest
from clouds import no_hook
from support import MIB, kill_watcher, logged, wait_for, write

import farside
from farside.backends.cloud import reconciler
from farside.state.bucket import bucket_at, with_region

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("kind", ["ec2", "gce"])
LAUNCHES = ("CreateFleet", "instances.insert")


def shell(line, on, **options):
    return farside.command(line, on=on, **options)


@both
def test_a_job_finishes_and_its_machine_goes_with_the_laptop_closed(rent, kind, home, user, bucket):
    cloud = rent(kind).cloud
    write("train.py", "import os; print('done'); open('model', 'wb').write(os.urandom(3 << 20))")
    words = ["run", "-d", f"--on={kind}", "--budget=5", "--outputs=model", "train.py"]
    started = user.farside(*words)
    kill_watcher(home)
    assert "an hour, for at most " in started.stderr
    [name] = cloud.alive()
    wait_for(lambda: not cloud.alive(), 90)
    job = farside.job(started.stdout.strip())
    assert (job.result(), list(job.logs())) == (0, ["done"])
    assert job.download("got")[0].stat().st_size == 3 * MIB
    assert 0 < job.status().usage.cost < 0.01
    assert "cost $0.0" in user.farside("wait", job.id).stderr
    assert "testing" not in cloud.machine(name).script
    heartbeat = json.loads(bucket_at(with_region(bucket)).read(f"machines/{name}.json"))
    assert heartbeat["ended"] == "idle"
    assert heartbeat["cost"] > 0


def test_a_map_shares_at_most_max_machines_and_retries_there(rent, index):
    account = rent("ec2")

    def work(n):
        import socket

        import tqdm

        if n == 3 and farside.context().attempt == 1:
            raise ValueError("once")
        return n, tqdm.__name__, socket.gethostname()

    on = account.target("two", max_machines=2, setup=["export FROM_SETUP=yes"])
    results = list(farside.task(work, on=on, retries=1, retry_on="exception").map(range(8)))
    assert [result[:2] for result in results] == [(n, "tqdm") for n in range(8)]
    assert len({host for _, _, host in results}) <= len(account.cloud.machines) == 2
    first = shell("echo $FROM_SETUP > $FARSIDE_OUTPUT_DIR/a", on, keep_warm=20).submit()
    second = shell("cat before/a", on, inputs={"before": first}).submit()
    assert (second.result(), list(second.logs())) == (0, ["yes"])


def test_a_machine_takes_no_job_that_could_outlast_it(rent):
    account = rent("gce")
    assert shell("true", "gce", keep_warm=60).run() == 0
    assert shell("true", "gce", keep_warm=60, timeout="4m").run() == 0
    assert len(account.cloud.machines) == 1
    assert shell("true", "gce", timeout="3h", disk="10000G").run() == 0
    assert len(account.cloud.machines) == 2


@both
def test_a_boot_failure_reaches_the_user(rent, kind):
    account = rent(kind)
    broken = account.target("broken", setup=["echo no such driver >&2", "exit 3"])
    status = shell("true", broken).submit().wait()
    assert status.reason == "setup"
    assert "no such driver" in status.message
    wait_for(lambda: not account.cloud.alive())


@both
def test_the_deadline_holds_for_a_machine_that_is_stuck_with_no_client(rent, kind, home):
    account = rent(kind)
    account.cloud.minute = 0.5
    shell("true", account.target("stuck", setup="sleep 999"), budget=0.02).submit()
    kill_watcher(home)
    assert account.cloud.alive()
    wait_for(lambda: not account.cloud.alive(), 60)


def test_with_no_way_to_the_bucket_the_console_tells_why(rent, monkeypatch):
    cloud = rent("ec2").cloud
    monkeypatch.setenv("PIP_INDEX_URL", os.environ["PIP_INDEX_URL"] + "/nothing")
    status = shell("true", "ec2").submit().wait()
    assert (status.reason, cloud.alive()) == ("setup", [])
    assert "404" in status.message


@both
def test_a_preempted_job_hears_of_it_and_resumes(rent, kind, home):
    cloud = rent(kind).cloud

    def train():
        saved = farside.context().checkpoint_dir / "step"
        if saved.exists():
            return farside.context().attempt, saved.read_text()
        print(f"stopping: {farside.context().stopping}")
        while not farside.context().stopping:
            time.sleep(0.01)
        saved.write_text("saved at the notice")
        return None

    job = farside.task(train, on=kind, spot=True, retries=1).submit()
    logged(job, "stopping: False")
    kill_watcher(home)
    cloud.preempt(cloud.alive()[0], after=15)
    assert job.result() == (2, "saved at the notice")
    assert len(cloud.machines) == 2


def test_a_machine_that_vanishes_or_a_budget_that_runs_out_ends_the_job(rent, monkeypatch):
    cloud = rent("ec2").cloud
    job = shell("echo up; sleep 600", "ec2").submit()
    logged(job, "up")
    cloud.end(cloud.machine(cloud.alive()[0]), "user")
    assert job.wait().reason == "lost"
    assert "is gone: Client.UserInitiated" in job.status().message

    monkeypatch.setattr("farside.backends.cloud.launch_request._SHORTEST_LIFETIME", 60)
    monkeypatch.setattr("farside.backends.cloud.launch_request.lifetime", lambda *_: 600)
    task = shell("sleep 600", "ec2", timeout=None, budget=0.0004, retries=2, retry_on="timeout")
    status = task.submit().wait()
    assert status.attempt == 1
    assert status.message == "Stopped at its budget of $0.0004; raise `budget` for more."
    assert status.usage.cost <= 0.0004 or not status.usage.wall_seconds  # The boot may use it up.


@both
def test_secrets_go_through_the_clouds_store_and_are_deleted(rent, kind, monkeypatch):
    cloud = rent(kind).cloud
    actions = []
    cloud.before = actions.append
    token = os.urandom(8).hex()
    monkeypatch.setenv("TOKEN", token)
    job = farside.task(lambda: os.environ["TOKEN"][::-1], on=kind, secrets="TOKEN").submit()
    assert job.result() == token[::-1]
    assert token not in cloud.machines[0].script
    assert any(action.endswith(("DeleteParameter", "secrets.delete")) for action in actions)


def test_any_machine_can_be_a_worker_and_its_silence_loses_its_job(rent, user, bucket, monkeypatch):
    account = rent("ec2", boot=False)
    on = account.target("ours", queue="lab", max_machines=0)
    job = farside.task(lambda: 6 * 7, on=on).submit()
    assert "start `farside worker`" in job.status().message
    with user.start("-m", "farside", "worker", f"{bucket}/queues/lab") as worker:
        assert (job.result(), job.status().usage.cost) == (42, 0)
        job = shell("echo up; sleep 600", on).submit()
        logged(job, "up")
        worker.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(reconciler, "HEARTBEAT_TIMEOUT", 1)
        assert job.wait().message.endswith("fell silent.")
        worker.send_signal(signal.SIGCONT)
        worker.send_signal(signal.SIGINT)
        assert worker.wait(30) == 0
    assert account.cloud.machines == []


@pytest.mark.parametrize(
    ("kind", "first", "first_zone", "second"),
    [
        pytest.param("ec2", "us-east-1", "us-east-1a", "us-west-2", id="ec2"),
        pytest.param("gce", "us-central1", "us-central1-a", "us-west1", id="gce"),
    ],
)
def test_a_shortage_moves_on_to_the_next_zone_type_and_region(
    rent, kind, first, first_zone, second, capsys
):
    account = rent(kind, boot=False)
    cloud = account.cloud
    on = account.target("wide", regions=[second])
    cloud.refuse(zone=first_zone)
    shell("true", on).submit().cancel()
    assert [request.zone[-1] for request in cloud.requests] == ["a", "b"]
    cloud.refuse("quota", region=first)
    job = shell("true", on).submit()
    assert cloud.requests[-1].region == second
    assert "quota" in job.status().message.lower()
    assert "quota" in capsys.readouterr().err.lower()
    job.cancel()
    cloud.refuse(region=second)
    with pytest.raises(farside.TargetError, match="No machine could be had in"):
        shell("true", on).submit()
    assert (cloud.alive(), len(farside.jobs())) == ([], 2)


def test_an_account_on_the_free_plan_gets_a_free_type_however_many_are_cheaper(rent, home):
    cloud = rent("ec2", boot=False).cloud
    cloud.free_plan = True
    families = ["m5a", "m5d", "m6a", "m6i", "m7a", "m7i", "m7i-flex"]
    with (home.parent / "catalog/ec2.csv").open("a") as catalog:
        for n, family in enumerate(families, 1):
            print(f"{family}.large,us-east-1,2,8,x86_64,,,0,,,0,0.10{n},", file=catalog)
    shell("true", "ec2").submit().cancel()
    assert [request.type for request in cloud.requests] == ["m5.large", "m7i-flex.large"]
    with pytest.raises(farside.TargetError, match="Free plan"):
        shell("true", "ec2", gpus="L4").submit()


def test_of_several_targets_ones_own_is_first_if_free_and_then_the_cheapest(rent, gate):
    ec2 = rent("ec2", boot=False).cloud
    gce = rent("gce", boot=False).cloud
    task = shell("true", ["gcp", "local", "aws"], cpus=2)
    assert task.plan().target == "local"
    busy = farside.task(gate, cpus=2).submit()
    logged(busy, "at the gate")
    on_demand = task.plan()
    assert (on_demand.target, on_demand.price) == ("ec2", 0.1125)
    spot = task.options(spot=True).plan()
    assert (spot.target, spot.price) == ("gce", 0.0407)
    ec2.refuse("quota", region="us-east-1")
    task.submit()
    assert (len(ec2.alive()), len(gce.alive())) == (0, 1)


def test_what_cannot_be_safe_is_refused(rent):
    account = rent("ec2", boot=False)
    for options, complaint in [
        ({"timeout": None}, "needs `timeout` or `budget`"),
        ({"max_price": 0.01}, r"max_price \$0.01 an hour. The cheapest is m5.large"),
        ({"budget": 0.001}, "buys 32s of m5.large"),
        ({"ports": 80}, "opens no port"),
        ({"debug": True}, "no debugger can reach"),
        ({"timeout": "200d"}, "for 118 days; lower it"),
    ]:
        with pytest.raises(farside.Error, match=complaint):
            shell("true", "ec2", **options).submit()
    with pytest.raises(farside.SpecError, match=r"There is no script .*/tarin\.py"):
        farside.command(["tarin.py"], on="ec2", budget=1).submit()
    assert (account.cloud.requests, farside.jobs()) == ([], [])


def test_a_plan_shows_the_deadline_the_type_and_the_disk(rent):
    rent("ec2", boot=False)
    task = shell("true", "ec2", gpus="L4", budget=2, timeout=None, disk="100.5G")
    body = task.plan()._json()["request"]
    machine = body["CreateLaunchTemplate"]["LaunchTemplateData"]
    fleet = body["CreateFleet"]
    # $2 at $0.831 an hour, with the disk and the address.
    assert machine["UserData"].splitlines()[1].startswith("shutdown -h +144 ")
    assert fleet["ValidUntil"] > time.strftime("%FT%TZ", time.gmtime(time.time() + 140 * 60))
    assert fleet["LaunchTemplateConfigs"][0]["Overrides"][0]["InstanceType"] == "g6.xlarge"
    assert machine["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] == 75 + 101


@both
def test_a_client_killed_at_any_step_of_a_launch_leaves_no_machine(rent, kind, user, home):
    cloud = rent(kind).cloud
    steps = [("before", LAUNCHES), ("after", LAUNCHES)]
    if kind == "gce":
        steps.append(("before", "zoneOperations.wait"))
    for made, (hook, actions) in enumerate(steps, 1):
        with user.start("-m", "farside", "run", f"--on={kind}", "true") as client:

            def kill(action, actions=actions, client=client):
                if action.endswith(actions):
                    kill_watcher(home)
                    client.kill()

            setattr(cloud, hook, kill)
            assert client.wait(60) == -signal.SIGKILL
        setattr(cloud, hook, no_hook)
        # With no client at all, the machine that was ordered runs the job and goes.
        wait_for(lambda made=made: len(cloud.machines) == made and not cloud.alive(), 90)
    assert [job.wait().message for job in farside.jobs()] == ["Succeeded."] * len(steps)
    assert len(cloud.machines) == len(steps)


@both
def test_cancelling_during_a_replacement_leaves_no_machine(rent, kind, home):
    cloud = rent(kind).cloud
    job = shell("echo up; sleep 600", kind, retries=1).submit()
    logged(job, "up")
    ordering = threading.Event()
    cancelling = threading.Thread(target=job.cancel)

    def hold(action):
        if action.endswith(LAUNCHES):
            ordering.set()
            wait_for((home / f"jobs/{job.id}/cancel").exists)

    cloud.before = hold
    cloud.boot = False  # So that no new machine can end itself.
    cloud.end(cloud.machines[0], "user")
    assert ordering.wait(60)
    cancelling.start()
    cancelling.join()
    assert (job.status().state, len(cloud.machines)) == ("cancelled", 2)
    wait_for(lambda: not cloud.alive())


@both
def test_gc_finds_machines_with_the_local_state_lost(rent, kind, home, user):
    cloud = rent(kind, boot=False).cloud
    shell("true", kind).submit()
    kill_watcher(home)
    for folder in ("jobs", "away", "machines"):
        os.rename(home / folder, home.parent / f"lost-{folder}")
    [found] = [each for each in user.json("gc") if each["kind"] == "machine"]
    assert (found["name"], found["stray"]) == (cloud.alive()[0], False)
    assert "add --yes" in user.farside("gc", "--all").stderr
    assert cloud.alive()
    user.farside("gc", "--all", "--yes")
    assert cloud.alive() == []


def test_machines_lists_what_fits_in_every_cloud(rent, user):
    rent("ec2", boot=False)
    rent("gce", boot=False)
    listed = user.json("machines", "--gpus=L4", "--gpu-memory=24G")
    assert [(each["name"], each["region"], each["price"]) for each in listed] == [
        ("g2-standard-4", "us-central1", 0.7187),
        ("g6.xlarge", "us-east-1", 0.8266),
    ]
    first_row = user.farside("machines", "--on=aws", "--spot").stdout.splitlines()[1]
    assert first_row.split()[:4] == ["ec2", "m5.large", "us-east-1", "$0.0525"]


def test_provision_asks_first(rent, user):
    account = rent("gce", boot=False)
    on = account.target("new", store="gs://new")
    assert "Create" in user.farside("provision", on, status=1).stdout
    user.farside("provision", on, "--yes")
    assert user.farside("provision", on).stdout.startswith("The least role of a user")


@both
def test_a_client_killed_before_it_orders_leaves_a_job_that_the_next_look_starts(
    rent, kind, user, home
):
    cloud = rent(kind, boot=False).cloud
    image_lookups = []

    def kill(action):
        if not action.endswith(("DescribeImages", "getFromFamily")):
            return
        image_lookups.append(action)
        if len(image_lookups) == 2:  # The first is the plan's, and the second the launch's.
            kill_watcher(home)
            client.kill()

    cloud.before = kill
    with user.start("-m", "farside", "run", f"--on={kind}", "true") as client:
        assert client.wait(60) == -signal.SIGKILL
    assert cloud.machines == []
    [job] = farside.jobs()
    assert len(cloud.alive()) == 1
    job.cancel()
    assert cloud.alive() == []
