"""EC2: a moto server, behind a front that is strict where moto is lax."""

import base64
import contextlib
import json
import logging
import os
import re
from html import escape
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from clouds import Cloud, Fault, require
from moto.ec2.models.instance_types import INSTANCE_TYPES
from moto.server import ThreadedMotoServer


class Image(NamedTuple):
    arch: str
    root_device: str
    gib: int


IMAGES = {
    "ami-00000000000000000": Image("x86_64", "/dev/xvda", 30),
    "ami-00000000000000001": Image("arm64", "/dev/xvda", 30),
    "ami-10000000000000000": Image("x86_64", "/dev/sda1", 75),
    "ami-10000000000000001": Image("arm64", "/dev/sda1", 75),
}
PLAIN = "/aws/service/ecs/optimized-ami/amazon-linux-2023"
WITH_DRIVER = "/aws/service/deeplearning/ami"
IMAGE_PARAMETERS = {  # By the pattern of a parameter's name.
    f"{PLAIN}/recommended/image_id": "ami-00000000000000000",
    f"{PLAIN}/arm64/recommended/image_id": "ami-00000000000000001",
    f"{WITH_DRIVER}/x86_64/base-oss-nvidia-driver-gpu-.*/latest/ami-id": "ami-10000000000000000",
    f"{WITH_DRIVER}/arm64/base-oss-nvidia-driver-gpu-.*/latest/ami-id": "ami-10000000000000001",
}
REASONS = {
    "user": "Client.UserInitiatedShutdown",
    "poweroff": "Client.InstanceInitiatedShutdown",
    "volume": "Client.VolumeLimitExceeded",
    "preempted": "Server.SpotInstanceTermination",
}
REFUSALS = {
    "capacity": (500, "InsufficientInstanceCapacity", "We do not have sufficient capacity."),
    "quota": (
        400,
        "VcpuLimitExceeded",
        "You have requested more than your current vCPU limit of 0.",
    ),
}
ROLE_KEYS = {
    "AccessKeyId": "testing",
    "SecretAccessKey": "testing",
    "Token": "",  # The testbed's S3 needs none.
    "Code": "Success",
    "Expiration": "2100-01-01T00:00:00Z",
}


class Launched(NamedTuple):
    """A launch that was met, to answer its repeats with."""

    form: dict
    reply: tuple
    machine: object


def xml(**fields):
    return "".join(f"<{key}>{value}</{key}>" for key, value in fields.items())


def xml_reply(**fields):
    return 200, {}, xml(Response=xml(**fields))


def name_tag(form):
    for key, value in form.items():
        if value == "Name":
            return form[key.removesuffix("Key") + "Value"]
    return ""


def find_image(id):
    require(id in IMAGES, "InvalidAMIID.NotFound", f"The image id '[{id}]' does not exist")
    return IMAGES[id]


class Ec2Cloud(Cloud):
    """One at a time in a process, since moto's state is global. Buckets are the testbed's."""

    url = "ec2://us-east-1"
    metadata_path = "/latest/"
    lagging = False  # Whether lists leave out the machines, as they may the newest.

    def open(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        self.stack.callback(moto.stop)
        self.moto = moto.get_host_and_port()
        self.launched = {}  # By zone and token.
        self.settings["storage_endpoint"] = os.environ["TESTBED_S3"] if self.boot else self.endpoint
        self.forward("POST", "/moto-api/reset", b"", {})
        if self.provisioned:
            self.query("iam", "CreateInstanceProfile", InstanceProfileName="farside-worker")

    def forward(self, method, path, body, headers):
        """moto's reply to a request."""
        with contextlib.closing(HTTPConnection(*self.moto)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            kept = {
                name: value
                for name, value in reply.getheaders()
                if re.match("(?i)x-amz|content-type", name)
            }
            return reply.status, kept, reply.read().decode()

    def query(self, service, action, region="us-east-1", **form):
        """moto's reply to an action of the double's own."""
        scope = f"AWS4-HMAC-SHA256 Credential=testing/20200101/{region}/{service}/aws4_request"
        headers = {"Authorization": scope, "Content-Type": "application/x-www-form-urlencoded"}
        return self.forward("POST", "/", urlencode({"Action": action, **form}), headers)

    def action(self, request):
        """The name of a request's action. It also sets its `region`, `service` and `form`."""
        request.region, request.service = request.headers["Authorization"].split("/")[2:4]
        if target := request.headers["X-Amz-Target"]:
            request.form = json.loads(request.body)
            return target.rpartition(".")[2]
        request.form = dict(parse_qsl(request.body.decode()))
        return request.form.get("Action", request.command)

    def error(self, request, status, code, message):
        if request.headers["X-Amz-Target"]:
            return status, {}, json.dumps({"__type": code, "message": message})
        error = xml(Error=xml(Code=code, Message=escape(message)))
        if getattr(request, "service", "") == "ec2":
            error = xml(Errors=error)
        return status, {}, xml(Response=error)

    def answer(self, action, request):
        return self.own_answer(action, request) or self.answer_of_moto(request)

    def own_answer(self, action, request):
        """None for a request that is left to moto."""
        form = request.form
        by_id = {machine.id: machine for machine in self.machines}
        if action == "RunInstances":
            return self.launch(request.region, form)
        if action == "GetParameter":
            for pattern, image_id in IMAGE_PARAMETERS.items():
                if re.fullmatch(pattern, form["Name"]):
                    return 200, {}, json.dumps({"Parameter": {"Value": image_id}})
        if action == "PutParameter":
            limit = 4096 if form["Tier"] == "Standard" else 8192
            is_valid = len(form["Value"]) <= limit and "{{" not in form["Value"]
            require(is_valid, "ValidationException", "A wrong value.")
        if action == "DescribeImages":
            image = find_image(form["ImageId.1"])
            device = xml(deviceName=image.root_device, ebs=xml(volumeSize=image.gib))
            item = xml(
                architecture=image.arch,
                rootDeviceName=image.root_device,
                blockDeviceMapping=xml(item=device),
            )
            return xml_reply(imagesSet=xml(item=item))
        if action == "DescribeInstances" and self.lagging:
            return xml_reply(reservationSet="")
        if action == "DescribeRegions":  # moto has dozens, and is slow to open each.
            items = [xml(item=xml(regionName=name)) for name in ("us-east-1", "us-west-2")]
            return xml_reply(regionInfo="".join(items))
        if action == "GetConsoleOutput":
            output = self.console(by_id[form["InstanceId"]]).encode()[-65536:]
            return xml_reply(output=base64.b64encode(output).decode())
        if action == "TerminateInstances":
            ids = by_id.keys() & form.values()
            for id in ids:
                self.end(by_id[id], "user")
            if ids:
                return xml_reply()
        return None

    def answer_of_moto(self, request):
        """moto's reply, with the double's own reasons for the machines that have ended."""
        headers = {
            name: value for name, value in request.headers.items() if name not in ("Host", "Expect")
        }
        status, headers, body = self.forward(request.command, request.path, request.body, headers)
        body = re.sub(r"(?s)<stateReason>.*?</stateReason>|<stateReason ?/>", "", body)
        for machine in self.machines:
            if machine.ended:
                code = REASONS[machine.ended]
                id = xml(instanceId=machine.id)
                body = body.replace(id, id + xml(stateReason=xml(code=code, message=code)))
        return status, headers, body

    def launch(self, region, form):
        machine, refusal = self.ordered(
            name=name_tag(form),
            region=region,
            zone=form["Placement.AvailabilityZone"],
            type=form["InstanceType"],
            spot="spot" in form.values(),
            script=base64.b64decode(form["UserData"]).decode(),
            body=form,
        )
        token = (machine.zone, form["ClientToken"])
        if first := self.launched.get(token):
            require(first.form == form, "IdempotentParameterMismatch", "The arguments differ.")
            is_alive = not first.machine.ended
            require(is_alive, "IdempotentInstanceTerminated", "Its instance was terminated.")
            return first.reply
        self.check_launch(machine, form)
        if refusal:
            raise Fault(*REFUSALS[refusal])
        reply = self.query("ec2", "RunInstances", region, **form)
        status, _, body = reply
        if status == 200:
            machine.id = re.findall(r">(i-\w+)<", body)[0]
            self.launched[token] = Launched(form, reply, machine)
            self.start(machine)
        return reply

    def check_launch(self, machine, form):
        """Refuse what EC2 would, and fail for what it would take at the user's cost."""

        def valid(condition, message):
            require(condition, "InvalidParameterValue", message)

        image = find_image(form["ImageId"])
        profile = form["IamInstanceProfile.Name"]
        profile_status, _, _ = self.query("iam", "GetInstanceProfile", InstanceProfileName=profile)
        processor = INSTANCE_TYPES.get(machine.type, {}).get("ProcessorInfo", {})
        architectures = processor.get("SupportedArchitectures")
        disk_gib = int(form["BlockDeviceMapping.1.Ebs.VolumeSize"])
        valid(len(machine.script.encode()) <= 16384, "The user data is too long.")
        valid(len(form["ClientToken"]) <= 64, "The token is too long.")
        valid(architectures, f"Invalid value '{machine.type}' for InstanceType.")
        valid(image.arch in architectures, "The architecture of the type does not match the AMI's.")
        valid(disk_gib >= image.gib, "The volume is too small.")
        valid(
            profile_status == 200,
            f"Value ({profile}) is invalid. Invalid IAM Instance Profile name",
        )
        device = form["BlockDeviceMapping.1.DeviceName"]
        assert device == image.root_device, "this would add a second disk"
        assert form["InstanceInitiatedShutdownBehavior"] == "terminate", "it would only stop"

    def ended(self, machine, why):
        self.query("ec2", "TerminateInstances", machine.region, **{"InstanceId.1": machine.id})
        machine.ended = why

    def metadata(self, machine, request):
        if (request.command, request.path) == ("PUT", "/latest/api/token"):
            require(request.headers["X-aws-ec2-metadata-token-ttl-seconds"], "NoTtl", "")
            return machine.id
        require(request.headers["X-aws-ec2-metadata-token"] == machine.id, "NoToken", "", 401)
        answers = {
            "iam/security-credentials/": "farside-worker",
            "iam/security-credentials/farside-worker": json.dumps(ROLE_KEYS),
        }
        if machine.noticed:
            answers["spot/instance-action"] = '{"action": "terminate"}'
        return answers.get(request.path.removeprefix("/latest/meta-data/"))
