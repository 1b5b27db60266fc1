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
from typing import NamedTuple

import boto3
import pytest
from cloud_ec2 import Ec2Cloud
from cloud_gce import GceCloud
from clouds import Fault, no_hook
from renting import S3_KEYS
from support import wait_for

import farside
from farside.backends.cloud.node import rented
from farside.backends.cloud.providers.base import LaunchRequest
from farside.backends.cloud.providers.ec2 import Ec2
from farside.backends.cloud.providers.gce import Gce
from farside.model.errors import Shortage, SpecError, TargetError, Unreachable

GIB = 2**30


class Kind(NamedTuple):
    double: type
    provider: type
    machine_type: str
    region: str
    zone: str


KINDS = {
    "ec2": Kind(Ec2Cloud, Ec2, "m5.large", "us-east-1", "us-east-1a"),
    "gce": Kind(GceCloud, Gce, "n2-standard-2", "us-central1", "us-central1-a"),
}
ec2 = pytest.mark.parametrize("kind", ["ec2"])
gce = pytest.mark.parametrize("kind", ["gce"])
heavy = pytest.mark.parametrize("kind", [pytest.param("ec2", marks=pytest.mark.slow), "gce"])


class Rig:
    """A running double, and a provider for it."""

    def __init__(self, kind, cloud):
        self.kind = KINDS[kind]
        self.cloud = cloud
        self.location = cloud.url.partition("://")[2]
        self.provider = self.provider_with()

    def provider_with(self, location=None, **settings):
        return self.kind.provider(location or self.location, self.cloud.settings | settings)

    def request(self, name="farside-a", **changes):
        usual = LaunchRequest(
            name=name,
            type=self.kind.machine_type,
            region=self.kind.region,
            zone=self.kind.zone,
            arch="x86_64",
            gpus=0,
            attached=None,
            spot=False,
            disk=60 * GIB + 1,
            lifetime=3600,
            script="#!/bin/bash\n",
            labels={"farside": "job"},
        )
        return usual._replace(**changes)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def start(kind, monkeypatch):
    """`start(...)` makes a double with those arguments, and gives its `Rig`."""

    def start(*arguments, **options):
        cloud = stack.enter_context(KINDS[kind].double(*arguments, **options))
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_")):
                monkeypatch.delenv(name)
        for name, value in {**cloud.environment, **S3_KEYS, "AWS_MAX_ATTEMPTS": "1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("googleapiclient.http.random.random", lambda: 0)  # No pause to retry.
        return Rig(kind, cloud)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def rig(start):
    return start()


def failing(error, only=""):
    """A double's hook that raises for the actions that end in `only`."""

    def hook(action):
        if action.endswith(only):
            raise error

    return hook


def test_making_one_loads_no_sdk():
    program = """if True:
        import sys
        from farside.backends.cloud.providers import ec2, gce
        print(ec2.Ec2("eu-west-1", {}).full_location)
        print(gce.Gce("p", {"regions": "us-east4"}).full_location)
        assert not {"boto3", "google.auth", "googleapiclient"} & set(sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "eu-west-1\np/us-east4\n"


@pytest.mark.parametrize(
    ("provider", "location", "settings", "complaint"),
    [
        (Ec2, "us-east-1a", {}, "is not a region"),
        (Ec2, "", {"subnets": "a"}, "Did you mean 'subnet'"),
        (Gce, "p/moon", {}, "is not a place"),
    ],
)
def test_making_one_checks_its_settings(provider, location, settings, complaint):
    with pytest.raises(SpecError, match=complaint):
        provider(location, settings)


@heavy
def test_the_life_of_a_machine(rig):
    provider = rig.provider
    request = rig.request(spot=True)
    assert provider.full_location == rig.location
    assert request.zone in provider.zones(request.region, request.type, [])
    assert json.dumps(provider.request_body(request))
    assert not rig.cloud.requests

    for repeat in (request, request, request._replace(script="#!/bin/bash\ntrue")):
        provider.launch(repeat)
    [instance] = provider.instances({})
    assert (instance.name, instance.zone) == (request.name, request.zone)
    assert (instance.type, instance.labels) == (request.type, request.labels)
    assert instance.state == "running"
    assert abs(instance.launched - time.time()) < 60
    assert rig.cloud.requests[0].spot
    rig.cloud.machine(request.name).console = "é\n"
    assert provider.console(instance) == "é\n"
    assert provider.stray_disks() == []

    for _ in range(2):
        provider.destroy(instance)
    provider.launch(request)  # A late repeat does not bring it back.
    assert not rig.cloud.alive()
    assert {each.state for each in provider.instances({})} <= {"ended"}
    assert not provider.was_preempted(request.name, request.zone)
    assert not provider.stray_disks()
    assert provider.console(instance._replace(name="farside-none")) == ""


@heavy
def test_machines_are_found_by_label_in_every_region(rig, kind):
    region, zone = {"ec2": ("us-west-2", "us-west-2b"), "gce": ("us-west1", "us-west1-b")}[kind]
    provider = rig.provider_with(regions=[region])
    near = [
        rig.request(f"farside-{n}", labels={"farside": "x", "odd": str(n % 2)}) for n in range(3)
    ]
    ours = [*near, rig.request("farside-far", region=region, zone=zone)]
    theirs = rig.request("theirs", labels={})
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(provider.launch, [*ours, theirs]))
    assert sorted(each.name for each in provider.instances({})) == [each.name for each in ours]
    assert [each.name for each in provider.instances({"odd": "1"})] == ["farside-1"]
    assert len(rig.provider.instances({})) == len(near)


@pytest.mark.slow
def test_a_refusal_says_how_far_to_move_on(rig, kind, monkeypatch):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")  # A shortage must not be retried even so.
    request = rig.request()
    for refusal, scope, words in (
        ("capacity", "zone", "(?i)capacity|resou"),
        ("quota", "type", "(?i)cpu"),
    ):
        rig.cloud.refusals.clear()
        rig.cloud.refuse(refusal, zone=request.zone)
        with pytest.raises(Shortage, match=words) as caught:
            rig.provider.launch(request._replace(name=f"farside-{refusal}"))
        assert caught.value.scope == scope
    with pytest.raises(Shortage) as caught:
        rig.provider.launch(rig.request(type="huge"))
    assert caught.value.scope == {"ec2": "type", "gce": "zone"}[kind]
    # On EC2 a dry run has found the wrong type.
    assert (len(rig.cloud.requests), rig.cloud.alive()) == ({"ec2": 2, "gce": 3}[kind], [])
    rig.provider.launch(rig.request(zone=request.zone[:-1] + "b"))


@heavy
def test_a_long_script_or_a_wrong_image_is_refused_before_a_launch(rig, kind):
    too_long = "é" * {"ec2": 8193, "gce": 2**17 + 1}[kind]
    with pytest.raises(SpecError, match="`setup`"):
        rig.provider.launch(rig.request(script=too_long))
    provider = rig.provider_with(machine_image={"ec2": "ami-0", "gce": "nobody/none"}[kind])
    with pytest.raises(TargetError, match="`machine_image`"):
        provider.launch(rig.request())
    assert rig.cloud.requests == []


def test_a_lost_reply_or_an_error_is_never_taken_for_an_answer(rig, kind):
    cloud = rig.cloud
    provider = rig.provider
    cloud.after = failing(ConnectionError, {"ec2": "CreateFleet", "gce": "insert"}[kind])
    with pytest.raises(Unreachable):
        provider.launch(rig.request())
    cloud.after = no_hook
    provider.launch(rig.request())
    [instance] = provider.instances({})

    too_often = Fault(
        403,
        "RequestLimitExceeded" if kind == "ec2" else "",
        "Quota exceeded for quota metric 'Reads' and limit 'Reads per minute'",
    )
    for fault, error, words in (
        (Fault(503, "Down", "x"), Unreachable, "x"),
        (too_often, Unreachable, "per minute"),
        (Fault(403, "UnauthorizedOperation", "No permission"), TargetError, "right"),
    ):
        cloud.before = failing(fault)
        with pytest.raises(error, match=words):
            provider.instances({})
        with pytest.raises(error, match=words):
            provider.stray_disks()
        with pytest.raises(error, match=words):
            provider.destroy(instance)


def test_an_error_with_no_message_is_not_taken_for_an_empty_list():
    def time_out(service, region):
        raise TimeoutError

    provider = Ec2("us-east-1", {})
    provider.api.client = time_out
    with pytest.raises(Unreachable):
        provider.instances({})


@heavy
def test_secrets_as_the_machine_sees_them(rig):
    provider = rig.provider
    provider.launch(rig.request())
    guest = provider.guest(provider.guest_settings)
    for value in ("", "{{é}}\n", random.Random(0).randbytes(4500).hex()):
        provider.put_secret("job_1", value)
        assert guest.secret("job_1") == value
    with pytest.raises(SpecError, match="`secrets`"):
        provider.put_secret("large", random.Random(0).randbytes(2**16).hex())
    for _ in range(2):
        provider.delete_secret("job_1")
    assert guest.secret("job_1") is None


@heavy
def test_preemption_as_the_machine_and_the_client_see_it(rig):
    provider = rig.provider
    request = rig.request(spot=True)
    provider.launch(request)
    guest = provider.guest(provider.guest_settings)
    assert guest.preempted() is False
    rig.cloud.preempt(request.name, after=None)
    assert guest.preempted()
    assert rig.cloud.alive()
    rig.cloud.preempt(request.name, after=0)
    wait_for(lambda: not rig.cloud.alive())
    assert provider.was_preempted(request.name, request.zone)
    assert all(instance.preempted for instance in provider.instances({}))


def test_a_secret_is_asked_for_again_while_its_store_catches_up(monkeypatch):
    answers = [None, OSError("503"), "", None, None, None]

    def read():
        answer = answers.pop(0)
        if isinstance(answer, OSError):
            raise answer
        return answer

    monkeypatch.setattr(rented, "backoff", lambda **_: range(2))
    assert rented.read_patiently(read) == ""
    assert rented.read_patiently(read) is None
    assert answers == []


@heavy
def test_provisioning(start, kind, monkeypatch):
    monkeypatch.setattr("farside.backends.cloud.providers.ec2_fleets._TIME_TO_SHOW", 0)
    rig = start(provisioned=False)
    with pytest.raises(TargetError, match="farside provision"):
        rig.provider.launch(rig.request())
    store = rig.provider.default_store()
    assert store in ("s3://farside-123456789012-us-east-1", "gs://farside-my-project")
    for step in rig.provider.provision_steps(store):
        if step.leads_to_more:
            step.apply()
    steps = rig.provider.provision_steps(f"{store}/team")
    assert len(steps) == {"ec2": 8, "gce": 11}[kind]
    assert "/team/" in json.dumps([step.document for step in steps])
    own_role = {"ec2": {"instance_profile": "mine"}, "gce": {"service_account": "mine"}}[kind]
    own_steps = rig.provider_with(**own_role).provision_steps(store)
    assert len(own_steps) == {"ec2": 4, "gce": 8}[kind]  # What holds deadlines is still needed.
    for step in [*steps, *steps]:  # Each is safe to repeat.
        step.apply()
    assert len(rig.provider.provision_steps(f"{store}/other")) == {"ec2": 2, "gce": 1}[kind]
    assert not rig.provider.provision_steps(f"{store}/team")
    rig.provider.launch(rig.request())


@gce
def test_a_missing_login_names_the_cure(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none.json"))
    provider = rig.provider_with(endpoint=rig.cloud.endpoint.replace("http", "https"))
    with pytest.raises(TargetError, match="gcloud auth"):
        provider.instances({})


def test_a_missing_package_names_the_cure(rig, kind, monkeypatch):
    monkeypatch.setitem(sys.modules, {"ec2": "boto3", "gce": "googleapiclient"}[kind], None)
    with pytest.raises(TargetError, match=f"extra `{kind}`: pip install .*obstore"):
        rig.provider.instances({})


@ec2
@pytest.mark.slow
def test_on_ec2_only_a_loose_disk_of_farsides_is_a_stray(rig):
    provider = rig.provider
    provider.launch(rig.request())
    client = provider.api.client("ec2", "us-east-1")
    for key in ("farside", "theirs"):
        tags = [{"ResourceType": "volume", "Tags": [{"Key": key, "Value": "x"}]}]
        client.create_volume(AvailabilityZone="us-east-1b", Size=7, TagSpecifications=tags)
    [disk] = provider.stray_disks()
    assert (disk.zone, disk.size) == ("us-east-1b", 7 * GIB)
    for _ in range(2):
        provider.delete_disk(disk)
    assert not provider.stray_disks()


@gce
def test_a_gce_target_that_names_a_zone_tries_no_other(rig):
    provider = rig.provider_with("my-project/us-central1-f")
    assert provider.zones("us-central1", "any", []) == ["us-central1-f"]
    assert provider.zones("us-central1", "any", ["us-central1-a"]) == []


@gce
def test_gce_is_asked_for_the_cards_disk_and_subnet_that_suit(rig):
    provider = rig.provider_with("my-project/us-central1-f", subnet="inner")
    for changes, cards, gib, disk_type in (
        ({"type": "custom-4-4096", "gpus": 2.0, "attached": "nvidia-tesla-t4"}, [2], "100", "pd"),
        ({"type": "g2-standard-4", "gpus": 1}, [], "100", "pd"),
        ({"type": "c4a-standard-2", "arch": "arm64", "lifetime": 1}, [], "61", "hyperdisk"),
    ):
        provider.launch(rig.request(f"farside-{changes['type']}", **changes))
        body = rig.cloud.requests[-1].body
        assert [each["acceleratorCount"] for each in body["guestAccelerators"]] == cards
        disk = body["disks"][0]["initializeParams"]
        assert disk["diskSizeGb"] == gib
        assert disk["diskType"].endswith(f"/{disk_type}-balanced")
        assert body["networkInterfaces"][0]["subnetwork"] == "regions/us-central1/subnetworks/inner"


@gce
def test_on_gce_only_a_loose_disk_is_a_stray(rig):
    provider = rig.provider
    provider.launch(rig.request())
    rig.cloud.disks["us-central1-b", "left"] = {
        "name": "left",
        "zone": "zones/us-central1-b",
        "sizeGb": "7",
        "labels": {"farside": ""},
    }
    [disk] = provider.stray_disks()
    assert disk == ("left", "us-central1-b", 7 * GIB)
    for _ in range(2):
        provider.delete_disk(disk)
    assert not provider.stray_disks()


@gce
def test_a_global_quota_of_gces_closes_every_region(rig):
    rig.cloud.refuse("global quota")
    with pytest.raises(Shortage, match="GPUS_ALL_REGIONS") as caught:
        rig.provider.launch(rig.request())
    assert caught.value.scope == "all"


@gce
def test_a_zone_that_gce_cannot_list_is_not_taken_for_empty(rig):
    rig.cloud.silent.append("us-central1-c")
    with pytest.raises(Unreachable, match="us-central1-c"):
        rig.provider.instances({})


@gce
def test_on_gce_a_deadline_deletes_and_a_power_off_only_stops(rig):
    rig.provider.launch(rig.request("farside-off"))
    rig.cloud.end(rig.cloud.machine("farside-off"), "poweroff")
    rig.cloud.minute = 0.1
    rig.provider.launch(rig.request(lifetime=60))
    wait_for(lambda: rig.cloud.alive() == ["farside-off"])
    [instance] = rig.provider.instances({})
    assert (instance.state, instance.preempted) == ("stopped", False)
    assert rig.provider.console(instance) == ""


@gce
@pytest.mark.parametrize("wrong", [{"nam": "a"}, {"status": "UP"}, {"id": 1}, {"id": "one"}])
def test_the_double_holds_requests_to_the_schema(rig, wrong):
    parameters = rig.provider.request_body(rig.request())
    parameters["body"] |= wrong
    [field] = wrong
    with pytest.raises(TargetError, match=f"body.{field}"):
        rig.provider.api.call("compute.instances.insert", **parameters)
    rig.cloud.mistakes.clear()


@pytest.mark.slow
def test_machines_that_really_boot(start, kind, testbed):
    folders = [str(Path(module.__file__).parents[1]) for module in (farside, boto3)]
    mounts = [f"{folder}:{folder}:ro" for folder in folders]
    rig = start(
        testbed("IP"), boot=True, variables={"PYTHONPATH": ":".join(folders)}, mounts=mounts
    )
    provider = rig.provider
    cloud = rig.cloud

    # Each machine reads a secret, and ends itself once it has notice.
    script = f"""#!/bin/bash
shutdown -h +60
python3 -u - <<END
import time
from {provider.guest.__module__} import {provider.guest.__name__} as Guest
guest = Guest({provider.guest_settings!r})
print("It is", guest.secret("word"))
while not guest.preempted():
    time.sleep(0.1)
guest.end()
END"""
    provider.put_secret("word", "sesame")
    for name in ("farside-a", "farside-b"):
        provider.launch(rig.request(name, script=script))
    wait_for(
        lambda: all("It is sesame" in provider.console(each) for each in provider.instances({}))
    )
    cloud.preempt("farside-a", after=None)
    wait_for(lambda: cloud.alive() == ["farside-b"])
    assert cloud.machine("farside-a").ended == "user"

    # One whose script fails is still powered off at its deadline.
    cloud.minute = 0.5
    failing_script = "#!/bin/bash\nshutdown -h +1; echo failed; exit 1"
    provider.launch(rig.request("farside-c", script=failing_script))
    expected = ("farside-c", {"ec2": "ended", "gce": "stopped"}[kind])
    [last] = wait_for(
        lambda: [each for each in provider.instances({}) if (each.name, each.state) == expected]
    )
    if kind == "ec2":
        assert "InstanceInitiatedShutdown" in last.why
        assert "failed" in provider.console(last)
