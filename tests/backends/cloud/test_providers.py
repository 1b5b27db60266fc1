"""The providers of EC2 and GCE, through their SDKs, against the doubles."""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest
from cloud_ec2 import Ec2Cloud
from cloud_gce import GceCloud
from clouds import Fault
from support import wait_for

import farside
from farside.backends.cloud.node import worker
from farside.backends.cloud.node.metadata import Ec2Machine, GceMachine
from farside.backends.cloud.providers.base import Order
from farside.backends.cloud.providers.ec2 import Ec2
from farside.backends.cloud.providers.gce import Gce
from farside.model.errors import Shortage, SpecError, TargetError, Unreachable

GIB = 2**30
KINDS = {
    "ec2": (Ec2Cloud, Ec2, Ec2Machine, "m5.large", "us-east-1", "us-east-1a"),
    "gce": (GceCloud, Gce, GceMachine, "n2-standard-2", "us-central1", "us-central1-a"),
}
ec2 = pytest.mark.parametrize("kind", ["ec2"])
gce = pytest.mark.parametrize("kind", ["gce"])
heavy = pytest.mark.parametrize("kind", [pytest.param("ec2", marks=pytest.mark.slow), "gce"])


class Rig:
    def __init__(self, kind, cloud):
        self.cloud, (_, self.make, self.inside, *self.place) = cloud, KINDS[kind]
        self.provider = self.having()

    def having(self, location=None, **settings):
        location = self.cloud.url[6:] if location is None else location
        return self.make(location, self.cloud.settings | settings)

    def order(self, name="farside-a", **changes):
        usual = "x86_64", 0, None, False, 60 * GIB + 1, 3600, "#!/bin/bash\n", {"farside": "job"}
        return Order(name, *self.place, *usual)._replace(**changes)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def start(kind, monkeypatch):
    def start(*ip, **options):
        cloud = stack.enter_context(KINDS[kind][0](*ip, **options))
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing")
        for pair in (cloud.environment | keys | {"AWS_MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(*pair)
        monkeypatch.setattr("googleapiclient.http.random.random", lambda: 0)  # No pause to retry.
        return Rig(kind, cloud)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def rig(start):
    return start()


def failing(error, only=""):
    def hook(action):
        if action.endswith(only):
            raise error

    return hook


def test_making_one_checks_its_settings_and_loads_no_sdk():
    program = """if True:
        import sys
        from farside.backends.cloud.node import metadata
        from farside.backends.cloud.providers import ec2, gce
        print(ec2.Ec2("eu-west-1", {}).url, gce.Gce("p", {"regions": "us-east4"}).url)
        assert not {"boto3", "google.auth", "googleapiclient"} & set(sys.modules)"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said == "ec2://eu-west-1 gce://p/us-east4\n"
    for make, *given in (Ec2, "us-east-1a", {}), (Ec2, "", {"subnets": "a"}), (Gce, "p/moon", {}):
        with pytest.raises(SpecError, match=r"is not a|Did you mean 'subnet'"):
            make(*given)


@heavy
def test_the_life_of_a_machine(rig):
    provider, order = rig.provider, rig.order(spot=True)
    assert provider.url == rig.cloud.url
    assert order.zone in provider.zones(order.region, order.type, [])
    assert json.dumps(provider.request(order)) and not rig.cloud.requests
    for repeat in (order, order, order._replace(script="#!/bin/bash\ntrue")):
        provider.launch(repeat)
    (machine,) = provider.machines()
    assert machine[:5] == (order.name, order.zone, order.type, "running", order.labels)
    assert abs(machine.launched - time.time()) < 60 and rig.cloud.requests[0].spot
    rig.cloud.machine(order.name).console = "é\n"
    assert (provider.console(machine), provider.stray_disks()) == ("é\n", [])
    for _ in range(2):
        provider.destroy(machine)
    provider.launch(order)  # A late repeat does not bring it back.
    assert not rig.cloud.alive() and {m.state for m in provider.machines()} <= {"ended"}
    assert not provider.was_preempted(order.name, order.zone) and not provider.stray_disks()
    assert provider.console(machine._replace(name="farside-none")) == ""


@heavy
def test_machines_are_found_by_label_in_every_region(rig, kind):
    region, zone = {"ec2": ("us-west-2", "us-west-2b"), "gce": ("us-west1", "us-west1-b")}[kind]
    provider = rig.having(regions=[region])
    orders = [
        rig.order(f"farside-{n}", labels={"farside": "x", "odd": str(n % 2)}) for n in range(3)
    ]
    orders += [rig.order("farside-far", region=region, zone=zone), rig.order("theirs", labels={})]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(provider.launch, orders))
    assert sorted(m.name for m in provider.machines()) == [order.name for order in orders[:4]]
    assert [m.name for m in provider.machines({"odd": "1"})] == ["farside-1"]
    assert len(rig.provider.machines()) == 3


@pytest.mark.slow
def test_a_refusal_says_how_far_to_move_on(rig, kind, monkeypatch):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    order = rig.order()
    for refusal, scope, words in (
        ("capacity", "zone", "(?i)capacity|resou"),
        ("quota", "type", "(?i)cpu"),
    ):
        rig.cloud.refusals.clear()
        rig.cloud.refuse(refusal, zone=order.zone)
        with pytest.raises(Shortage, match=words) as caught:
            rig.provider.launch(order._replace(name=f"farside-{refusal}"))
        assert caught.value.scope == scope
    with pytest.raises(Shortage) as caught:
        rig.provider.launch(rig.order(type="huge"))
    assert caught.value.scope == {"ec2": "type", "gce": "zone"}[kind]
    with pytest.raises(SpecError, match="`setup`"):
        rig.provider.launch(rig.order(script="é" * {"ec2": 8193, "gce": 2**17 + 1}[kind]))
    with pytest.raises(TargetError, match="`machine_image`"):
        rig.having(machine_image={"ec2": "ami-0", "gce": "nobody/none"}[kind]).launch(order)
    assert (len(rig.cloud.requests), rig.cloud.alive()) == (3, [])
    rig.provider.launch(rig.order(zone=order.zone[:-1] + "b"))


def test_a_lost_reply_or_an_error_is_never_taken_for_an_answer(rig, kind):
    cloud, provider = rig.cloud, rig.provider
    cloud.after = failing(ConnectionError, {"ec2": "RunInstances", "gce": "insert"}[kind])
    with pytest.raises(Unreachable):
        provider.launch(rig.order())
    cloud.after = lambda action: None
    provider.launch(rig.order())
    (machine,) = provider.machines()
    denied = Fault(403, "UnauthorizedOperation", "No permission")
    hasty = "Quota exceeded for quota metric 'Reads' and limit 'Reads per minute'"
    for fault, error, words in (
        (Fault(503, "Down", "x"), Unreachable, "x"),
        (Fault(403, "RequestLimitExceeded" * (kind == "ec2"), hasty), Unreachable, "per minute"),
        (denied, TargetError, "right"),
    ):
        cloud.before = failing(fault)
        for ask in provider.machines, provider.stray_disks, lambda: provider.destroy(machine):
            with pytest.raises(error, match=words):
                ask()


@heavy
def test_preemption_and_secrets_as_the_machine_sees_them(rig):
    provider, order = rig.provider, rig.order(spot=True)
    provider.launch(order)
    inside = rig.inside(provider.facts)
    for value in "", "{{é}}\n", random.Random(0).randbytes(4500).hex():
        provider.put_secret("job_1", value)
        assert inside.secret("job_1") == value
    with pytest.raises(SpecError, match="`secrets`"):
        provider.put_secret("large", random.Random(0).randbytes(2**16).hex())
    for _ in range(2):
        provider.delete_secret("job_1")
    assert (inside.secret("job_1"), inside.preempted()) == (None, False)
    rig.cloud.preempt(order.name, after=None)
    assert inside.preempted() and rig.cloud.alive()
    rig.cloud.preempt(order.name, after=0)
    wait_for(lambda: not rig.cloud.alive())
    assert provider.was_preempted(order.name, order.zone)
    assert all(machine.preempted for machine in provider.machines())


def test_a_secret_is_asked_for_again_while_its_store_catches_up(monkeypatch):
    def read():
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return answer

    monkeypatch.setattr(worker, "_SECRET_PAUSES", (0, 0))
    answers = [None, OSError("503"), "", None, None, None]
    assert (worker.patiently(read), worker.patiently(read), answers) == ("", None, [])


@heavy
def test_provisioning(start, kind):
    rig = start(provisioned=False)
    with pytest.raises(TargetError, match="farside provision"):
        rig.provider.launch(rig.order())
    store = rig.provider.default_store()
    assert store in ("s3://farside-123456789012-us-east-1", "gs://farside-my-project")
    steps = rig.provider.provisions(f"{store}/team")
    assert len(steps) == 5 and "/team/" in json.dumps([step.document for step in steps])
    own = rig.having(**{{"ec2": "instance_profile", "gce": "service_account"}[kind]: "mine"})
    assert len(own.provisions(store)) == 1
    for step in steps * 2:
        step.apply()
    assert len(rig.provider.provisions(f"{store}/other")) == 1
    assert not rig.provider.provisions(f"{store}/team")
    rig.provider.launch(rig.order())


@gce
def test_a_missing_login_or_package_names_the_cure(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none.json"))
    with pytest.raises(TargetError, match="gcloud auth"):
        rig.having(endpoint=rig.cloud.endpoint.replace("http", "https")).machines()
    amazon = Ec2("us-east-1", rig.cloud.settings)
    for module, provider in ("googleapiclient", rig.provider), ("boto3", amazon):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(TargetError, match=rf"farside\[{provider.name}\]"):
            provider.machines()


@ec2
@pytest.mark.slow
def test_what_ec2_is_asked(rig):
    client = rig.provider.connect("ec2", "us-east-1")
    for changes, root, size in (
        ({}, "/dev/xvda", 61),
        ({"type": "m7g.large", "arch": "arm64", "disk": 1}, "/dev/xvda", 30),
        ({"type": "g6.xlarge", "gpus": 1}, "/dev/sda1", 75),
    ):
        request = rig.provider.request(order := rig.order(**changes))
        disk = {"VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
        assert request["BlockDeviceMappings"] == [
            {"DeviceName": root, "Ebs": disk | {"VolumeSize": size}}
        ]
        assert request["MetadataOptions"]["HttpTokens"] == "required"
        rig.provider.launch(order)
    ours = [{"Name": "tag:farside", "Values": ["job"]}]
    assert len(client.describe_volumes(Filters=ours)["Volumes"]) == len(rig.cloud.alive()) == 3
    subnet = client.describe_subnets()["Subnets"][1]
    group = client.create_security_group(GroupName="g", Description="g")["GroupId"]
    provider = rig.having(subnet=subnet["SubnetId"], security_group=group)
    (zone,) = provider.zones("us-east-1", "m5.large", [])
    provider.launch(rig.order("farside-b", zone=zone))
    assert {subnet["SubnetId"], group} < set(rig.cloud.requests[-1].body.values())
    for key in "farside", "theirs":
        tags = [{"ResourceType": "volume", "Tags": [{"Key": key, "Value": "x"}]}]
        client.create_volume(AvailabilityZone=zone, Size=7, TagSpecifications=tags)
    (disk,) = provider.stray_disks()
    provider.delete_disk(disk), provider.delete_disk(disk)
    assert disk[1:] == (zone, 7 * GIB) and not provider.stray_disks()


@gce
def test_what_gce_is_asked(rig):
    provider = rig.having("my-project/us-central1-f", subnet="inner")
    assert provider.zones("us-central1", "any", []) == ["us-central1-f"]
    assert provider.zones("us-central1", "any", ["us-central1-a"]) == []
    for changes, cards, disk in (
        ({"type": "custom-4-4096", "gpus": 2.0, "attached": "nvidia-tesla-t4"}, [2], "100 pd"),
        ({"type": "g2-standard-4", "gpus": 1}, [], "100 pd"),
        ({"type": "c4a-standard-2", "arch": "arm64", "lifetime": 1}, [], "61 hyperdisk"),
    ):
        provider.launch(rig.order(f"farside-{changes['type']}", **changes))
        body = rig.cloud.requests[-1].body
        assert [each["acceleratorCount"] for each in body["guestAccelerators"]] == cards
        made = body["disks"][0]["initializeParams"]
        assert f"{made['diskSizeGb']} {made['diskType'].split('/')[-1]}" == f"{disk}-balanced"
        assert body["networkInterfaces"][0]["subnetwork"] == "regions/us-central1/subnetworks/inner"
    loose = {
        "name": "left",
        "zone": "zones/us-central1-b",
        "sizeGb": "7",
        "labels": {"farside": ""},
    }
    rig.cloud.disks["us-central1-b", "left"] = loose
    (disk,) = provider.stray_disks()
    provider.delete_disk(disk), provider.delete_disk(disk)
    assert disk == ("left", "us-central1-b", 7 * GIB) and not provider.stray_disks()
    rig.cloud.refuse("global quota")
    with pytest.raises(Shortage, match="GPUS_ALL_REGIONS") as caught:
        provider.launch(rig.order())
    assert caught.value.scope == "all"
    rig.cloud.silent.append("us-central1-c")
    with pytest.raises(Unreachable, match="us-central1-c"):
        provider.machines()


@gce
def test_on_gce_a_deadline_deletes_and_a_power_off_only_stops(rig):
    rig.provider.launch(rig.order("farside-off"))
    rig.cloud.end(rig.cloud.machine("farside-off"), "poweroff")
    rig.cloud.minute = 0.1
    rig.provider.launch(rig.order(lifetime=60))
    wait_for(lambda: rig.cloud.alive() == ["farside-off"])
    (machine,) = rig.provider.machines()
    assert (machine.state, machine.preempted, rig.provider.console(machine)) == (
        "stopped",
        False,
        "",
    )


@gce
@pytest.mark.parametrize("wrong", [{"nam": "a"}, {"status": "UP"}, {"id": 1}, {"id": "one"}])
def test_the_double_holds_requests_to_the_schema(rig, wrong):
    request = rig.provider.request(rig.order())
    request["body"] |= wrong
    with pytest.raises(TargetError, match=f"body.{next(iter(wrong))}"):
        rig.provider.call("compute.instances.insert", **request)
    rig.cloud.mistakes.clear()


@pytest.mark.slow
def test_machines_that_really_boot(start, kind, testbed):
    folders = [Path(module.__file__).parents[1] for module in (farside, boto3)]
    path, mounts = ":".join(map(str, folders)), [f"{each}:{each}:ro" for each in folders]
    rig = start(testbed("IP"), boot=True, variables={"PYTHONPATH": path}, mounts=mounts)
    provider, cloud = rig.provider, rig.cloud
    script = f"""#!/bin/bash
shutdown -h +60
python3 -u - <<END
import time
from farside.backends.cloud.node.metadata import {rig.inside.__name__} as Machine
machine = Machine({provider.facts!r})
print("It is", machine.secret("word"))
while not machine.preempted():
    time.sleep(0.1)
machine.end()
END"""
    provider.put_secret("word", "sesame")
    for name in "farside-a", "farside-b":
        provider.launch(rig.order(name, script=script))
    wait_for(lambda: all("It is sesame" in provider.console(m) for m in provider.machines()), 60)
    cloud.preempt("farside-a", after=None)
    wait_for(lambda: cloud.alive() == ["farside-b"])
    assert cloud.machine("farside-a").ended == {"ec2": "poweroff", "gce": "user"}[kind]
    cloud.minute = 0.5
    provider.launch(
        rig.order("farside-c", script="#!/bin/bash\nshutdown -h +1; echo failed; exit 1")
    )
    state = {"ec2": "ended", "gce": "stopped"}[kind]
    (last,) = wait_for(
        lambda: [m for m in provider.machines() if (m.name, m.state) == ("farside-c", state)]
    )
    if kind == "ec2":
        assert "InstanceInitiatedShutdown" in last.why and "failed" in provider.console(last)
