"""Machines from Amazon EC2, and secrets in its Parameter Store."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

from farside.backends.cloud.providers import base, ec2_provision
from farside.backends.cloud.providers.base import Disk, Instance, Order, look_up
from farside.backends.settings import parse_settings
from farside.model.errors import Shortage, SpecError, TargetError, Unreachable, missing_extra
from farside.model.units import GIB

_REGION, _GONE = re.compile(r"[a-z]+(?:-[a-z]+)+-[0-9]+"), r"[\w.]+NotFound"
_FACTS, _OWN = ("endpoint", "metadata"), ("machine_image", "instance_profile", "storage_endpoint")
_LISTS, _TAGGED = ("regions", "subnet", "security_group"), ("instance", "volume")
_DOCKER = "/aws/service/ecs/optimized-ami/amazon-linux-2023/{}recommended/image_id"
_NVIDIA = "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
_STATES = {"pending": "starting", "running": "running", "stop": "stopped", "": "ended"}
_PASSING = r"^\w*(Connect|Timeout|HTTP|SSL|Stream|Read)| (RequestLimit|Throttl|TooMany)"
_SHORTAGES = {
    r"^(Insufficient|Unfulfillable|Unsupported:|SpotMaxPrice)|No default subnet": "zone",
    r"^Invalid.*InstanceType|eligible for Free Tier": "type",
    r"^((Vcpu|Instance)Limit|MaxSpotInstanceCount)": "type",  # Families have their own quotas.
    r"^(VolumeLimit|PendingVerification)": "region",
}
_CURES = {
    r"(?i)instance ?profile": "Run `farside provision` and wait 10s, or set `instance_profile`.",
    r"Unauth|Denied|NotPermitted": "Ask for that right; `farside provision` gives only machines'.",
    r"VPCId|Subnet|InvalidGroup": "Set `subnet` and `security_group` to ones of this region.",
    r"AMI|ParameterNotFound": "Set `machine_image` to an image of this region.",
    r"(?i)auth|token|credentials": "Sign in, as with `aws configure` or `aws sso login`.",
}


class Ec2:
    SETTINGS: ClassVar = base.parsers((*_OWN, *_FACTS), _LISTS)
    name, provisions = "ec2", ec2_provision.missing
    keeps_deadline, has_cloud_init, lists_late = False, True, 300.0

    def __init__(self, location: str, settings: Mapping[str, object]) -> None:
        self._set = parse_settings("An ec2 target", self.SETTINGS, settings)
        self._named = [*filter(None, [location]), *self._set.get("regions", ())]
        for region in (region for region in self._named if not _REGION.fullmatch(region)):
            raise SpecError(f"{region!r} is not a region of EC2; write it like ec2://us-east-1.")
        self.profile: str = self._set.get("instance_profile", base.WORKER)
        self.connect = cache(self._new)

    @cached_property
    def regions(self) -> Sequence[str]:
        return list(dict.fromkeys(self._named)) or [_session().region_name or "us-east-1"]

    @cached_property
    def url(self) -> str:
        return f"ec2://{self.regions[0]}"

    @cached_property
    def facts(self) -> dict[str, str]:
        given = {key: self._set[key] for key in _FACTS if key in self._set}
        return {"metadata": "http://169.254.169.254", "region": self.regions[0], **given}

    def login_for(self, store: str) -> dict[str, str]:
        return {"metadata_endpoint": self.facts["metadata"]} if store.startswith("s3:") else {}

    def _new(self, service: str, region: str) -> Any:
        url = self._set.get("storage_endpoint" if service == "s3" else "endpoint")
        client = _session().client(service, region, endpoint_url=url)  # Threads share no session.
        client.meta.events.register_first("needs-retry.ec2.RunInstances", _raise_shortage)
        return client

    def call(self, action: str, place: str, fine: str = "$", /, **parameters: Any) -> Any:
        """The whole reply to `service:Action`, or {} for an error whose code matches `fine`."""
        service, method = re.sub(r"\B([A-Z])", r"_\1", action).lower().split(":")
        try:
            client = self.connect(service, _REGION.findall(place)[0])
            if client.can_paginate(method):
                return client.get_paginator(method).paginate(**parameters).build_full_result()
            return getattr(client, method)(**parameters)
        except TargetError:
            raise
        except Exception as error:  # boto3's errors have no other parent in common.
            reply = getattr(error, "response", None) or {}
            if re.match(fine, said := _said(reply) or str(error)):
                return {}
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status >= 500 or re.search(_PASSING, f"{type(error).__name__} {said}"):
                raise Unreachable(f"AWS did not answer {action} in {place} ({said}).") from error
            raise TargetError(f"AWS refused {action} ({said}). {look_up(_CURES, said)}") from error

    def _find(self, kind: str, place: str, filters: Mapping[str, str], **more: str) -> Any:
        wanted = [{"Name": name, "Values": values.split(",")} for name, values in filters.items()]
        found = self.call(f"ec2:Describe{kind}", place, Filters=wanted, MaxResults=500, **more)
        return found.get(kind) or [i for r in found.get("Reservations", ()) for i in r["Instances"]]

    def _subnets(self, region: str) -> dict[str, str]:
        found = self._find("Subnets", region, {"subnet-id": ",".join(self._set["subnet"])})
        return {subnet["AvailabilityZone"]: subnet["SubnetId"] for subnet in found}

    def zones(self, region: str, type: str, known: Sequence[str]) -> list[str]:
        asked, by = {"instance-type": type}, {"LocationType": "availability-zone"}
        offers = () if known else self._find("InstanceTypeOfferings", region, asked, **by)
        known = known or sorted(offer["Location"] for offer in offers)
        allowed = self._subnets(region) if "subnet" in self._set else known
        return [zone for zone in known if zone in allowed]

    def request(self, order: Order) -> dict[str, Any]:
        plain = _DOCKER.format("arm64/" * (order.arch == "arm64"))
        name = self._set.get("machine_image", _NVIDIA.format(order.arch) if order.gpus else plain)
        if not name.startswith("ami-"):
            name = self.call("ssm:GetParameter", order.region, Name=name)["Parameter"]["Value"]
        images = self.call("ec2:DescribeImages", order.region, ImageIds=[name])["Images"]
        if not images or images[0]["Architecture"] != order.arch:
            raise TargetError(f"{name} is no {order.arch} image; change `machine_image`.")
        root, devices = images[0]["RootDeviceName"], images[0]["BlockDeviceMappings"]
        own = [device["Ebs"]["VolumeSize"] for device in devices if device["DeviceName"] == root]
        disk = {"VolumeType": "gp3", "VolumeSize": max([-(-order.disk // GIB), *own])}
        disk |= {"Encrypted": True, "DeleteOnTermination": True}
        tags = [{"Key": k, "Value": v} for k, v in {**order.labels, "Name": order.name}.items()]
        once = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request = {
            "ClientToken": order.token,
            "InstanceType": order.type,
            "Placement": {"AvailabilityZone": order.zone},
            "SubnetId": "subnet" in self._set and self._subnets(order.region)[order.zone],
            "SecurityGroupIds": self._set.get("security_group"),
            "InstanceMarketOptions": order.spot and {"MarketType": "spot", "SpotOptions": once},
            "BlockDeviceMappings": [{"DeviceName": root, "Ebs": disk}],
            "IamInstanceProfile": {"Arn" if ":" in self.profile else "Name": self.profile},
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 2},
            "TagSpecifications": [{"ResourceType": r, "Tags": tags} for r in _TAGGED],
            "UserData": base.within(16384, "setup", order.script),
        }
        return dict({k: v for k, v in request.items() if v}, ImageId=name, MinCount=1, MaxCount=1)

    def launch(self, order: Order) -> None:
        # These say that the order was met: before its image or script changed, or long ago.
        met = "Idempotent(ParameterMismatch|InstanceTerminated)"
        self.call("ec2:RunInstances", order.region, met, **self.request(order))

    def machines(self, labels: Mapping[str, str] = {}) -> list[Instance]:
        wanted = {"tag-key": "farside", **{f"tag:{key}": value for key, value in labels.items()}}
        return [_rented(i) for r in self.regions for i in self._find("Instances", r, wanted)]

    def elsewhere(self) -> Mapping[str, base.Provider]:
        enabled = self.call("ec2:DescribeRegions", self.regions[0])["Regions"]
        others = sorted({each["RegionName"] for each in enabled} - {*self.regions})
        return {region: Ec2(region, {**self._set, "regions": ()}) for region in others}

    def _ids(self, machine: Instance) -> list[str]:
        wanted = {"tag-key": "farside", "tag:Name": machine.name, "availability-zone": machine.zone}
        return [found["InstanceId"] for found in self._find("Instances", machine.zone, wanted)]

    def was_preempted(self, name: str, zone: str) -> bool:
        return any(machine.preempted for machine in self.machines({"Name": name}))

    def destroy(self, machine: Instance) -> None:
        if ids := self._ids(machine):
            self.call("ec2:TerminateInstances", machine.zone, _GONE, InstanceIds=ids)

    def console(self, machine: Instance) -> str:
        asked = "ec2:GetConsoleOutput", machine.zone, f"{_GONE}|Unsupported"  # Xen has no Latest.
        ways = ({"InstanceId": id, "Latest": n} for id in self._ids(machine) for n in (True, False))
        return next(filter(None, (self.call(*asked, **way).get("Output") for way in ways)), "")

    def stray_disks(self) -> list[Disk]:
        wanted = {"tag-key": "farside", "status": "available"}
        found = (volume for r in self.regions for volume in self._find("Volumes", r, wanted))
        return [Disk(v["VolumeId"], v["AvailabilityZone"], v["Size"] * GIB) for v in found]

    def delete_disk(self, disk: Disk) -> None:
        self.call("ec2:DeleteVolume", disk.zone, _GONE, VolumeId=disk.name)

    def put_secret(self, name: str, value: str) -> None:
        secret = {"Name": f"/farside/{name}", "Value": base.encode_secret(value, 8192)}
        how = {"Type": "SecureString", "Tier": "Intelligent-Tiering"}  # Free up to 4 KiB.
        self.call("ssm:PutParameter", self.regions[0], Overwrite=True, **secret, **how)

    def delete_secret(self, name: str) -> None:
        self.call("ssm:DeleteParameter", self.regions[0], _GONE, Name=f"/farside/{name}")

    def default_store(self) -> str:
        account = self.call("sts:GetCallerIdentity", self.regions[0])["Account"]
        return f"s3://farside-{account}-{self.regions[0]}"


def _session() -> Any:
    try:
        import boto3

        return boto3.Session()
    except ImportError as error:
        raise TargetError(missing_extra("ec2", "An ec2 target")) from error
    except Exception as error:
        raise TargetError(f"{error}. Check AWS_PROFILE and ~/.aws/config.") from error


def _rented(instance: Any) -> Instance:
    labels = {tag["Key"]: tag["Value"] for tag in instance["Tags"]}
    name, zone = labels.pop("Name", ""), instance["Placement"]["AvailabilityZone"]
    kind, state = instance["InstanceType"], look_up(_STATES, instance["State"]["Name"])
    at, why = instance["LaunchTime"].timestamp(), instance.get("StateReason", {}).get("Message", "")
    return Instance(name, zone, kind, state, labels, at, why.startswith("Server.SpotInstance"), why)


def _said(reply: Any) -> str:
    return ": ".join(filter(None, map(reply.get("Error", {}).get, ("Code", "Message")))).rstrip(".")


def _raise_shortage(response: Any, **_: object) -> None:
    """Runs before boto3's retries, which would take a full zone for a server's fault."""
    if response and (scope := look_up(_SHORTAGES, said := _said(response[1]))):
        cure = " Ask for more in Service Quotas." * ("Exceeded" in said)
        raise Shortage(f"EC2 refused the machine ({said}).{cure}", scope)
