"""GCE and the services around it. Every request is held to Google's discovery documents."""

import functools
import json
import re
import time
import uuid
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from clouds import Cloud, require
from googleapiclient.discovery_cache import get_static_doc

IMAGE_GIB = {"ubuntu-os-cloud": 10, "deeplearning-platform-release": 100}  # By project.
JSON_TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}
REFUSALS = {
    "capacity": (503, "ZONE_RESOURCE_POOL_EXHAUSTED", "The zone does not have enough resources."),
    "quota": (403, "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded.  Limit: 0.0 in the region."),
    "global quota": (403, "QUOTA_EXCEEDED", "Quota 'GPUS_ALL_REGIONS' exceeded.  Limit: 0.0."),
}
APIS_AT_THE_ROOT = ("secretmanager", "iam", "cloudresourcemanager")  # Their paths begin with /v1.
NAMING_FIELDS = ("secretId", "accountId", "roleId", "bucket", "resource", "name", "parent")
PAGE_SIZE = 2


class Route(NamedTuple):
    method: dict  # Its part of the discovery document.
    pattern: re.Pattern  # Of its path.
    document: dict


def methods_of(resource):
    yield from resource.get("methods", {}).values()
    for child in resource.get("resources", {}).values():
        yield from methods_of(child)


def path_pattern(method, root):
    """A method's path as a pattern, with a named group for each of its parameters."""

    def group(match):
        has_slashes, name = match.groups()
        inner = method["parameters"][name].get("pattern", "") if has_slashes else "[^/]+"
        inner = inner.strip("^$").replace("[^/]", "[^/:]")
        return f"(?P<{name}>{inner})"

    return re.compile(re.sub(r"\{(\+?)(\w+)\}", group, root + method["path"]))


@functools.cache
def routes(api):
    document = json.loads(get_static_doc(api, "v1"))
    root = "/" + document["servicePath"]
    return [Route(method, path_pattern(method, root), document) for method in methods_of(document)]


def find_route(http_method, path):
    first_part = path.split("/")[1]
    apis = APIS_AT_THE_ROOT if first_part == "v1" else [first_part]
    for api in apis:
        for route in routes(api):
            if route.method["httpMethod"] == http_method and route.pattern.fullmatch(path):
                return route
    raise AssertionError(f"there is no {http_method} {path}")


def check(value, schema, schemas, at):
    """Hold a value to its schema. `at` names it in the error."""
    schema = schemas.get(schema.get("$ref"), schema)
    assert type(value) is JSON_TYPES[schema["type"]], f"{at} is not of the type {schema['type']}"
    assert value in schema.get("enum", [value]), f"{at} cannot be {value!r}"
    if isinstance(value, str):
        usual = r"-?\d+" if "int" in schema.get("format", "") else "(?s).*"
        assert re.fullmatch(schema.get("pattern", usual), value), f"{at} cannot be {value!r}"
    elif isinstance(value, list):
        for item in value:
            check(item, schema["items"], schemas, f"{at}[]")
    elif isinstance(value, dict):
        for key in value:
            inner = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
            assert inner, f"{at}.{key} is unknown"
            check(value[key], inner, schemas, f"{at}.{key}")


def passes(item, condition):
    """Whether an item meets one condition of a filter: `KEY:*` or `KEY = "VALUE"`."""
    parsed = re.fullmatch(r'(labels\.)?([\w-]+)(?::\*| = "(.*)")', condition)
    is_label, key, wanted = parsed.groups()
    fields = item["labels"] if is_label else item
    return fields.get(key) is not None and wanted in (None, fields[key])


def page_of(items, given):
    for condition in given["filter"].strip("()").split(") ("):
        items = [item for item in items if passes(item, condition)]
    start = int(given.get("pageToken", 0))
    end = start + PAGE_SIZE
    return {"items": items[start:end], "nextPageToken": str(end) if items[end:] else ""}


class GceCloud(Cloud):
    """Lists come two to a page. `things` has all but machines; `silent` zones cannot be listed."""

    url = "gce://my-project/us-central1"
    metadata_path = "/computeMetadata/"

    def open(self):
        self.things = {"farside-worker": {}} if self.provisioned else {}
        self.operations = {}
        self.disks = {}  # By zone and name.
        self.silent = []

    def action(self, request):
        """The id of a request's method. It also checks its parameters, and sets them as `given`."""
        url = urlsplit(request.path)
        path = unquote(url.path)
        route = find_route(request.command, path)
        given = route.pattern.fullmatch(path).groupdict() | dict(parse_qsl(url.query))
        request.given = given
        known = route.document["parameters"] | route.method["parameters"]
        required = [key for key in known if known[key].get("required")]
        for key in {*given, *required}:
            value = given[key] if known[key]["type"] == "string" else json.loads(given[key])
            check(value, known[key], {}, key)
        if request.body:
            given["body"] = json.loads(request.body)
            check(given["body"], route.method["request"], route.document["schemas"], "body")
        return route.method["id"]

    def error(self, request, status, code, message):
        return status, {}, json.dumps({"error": {"code": status, "message": message}})

    def answer(self, action, request):
        api, _, method = action.partition(".")
        handle = self.compute if api == "compute" else self.other
        return 200, {}, json.dumps(handle(method, request.given))

    # Compute Engine.

    def live_machines(self):
        """By zone and name."""
        return {(each.zone, each.name): each for each in self.machines if not each.ended}

    def compute(self, action, given):
        kind, verb = action.split(".")
        if kind == "regions":
            return {"zones": [f"zones/{given['region']}-{letter}" for letter in "cab"]}
        if kind == "images":
            link = f"projects/{given['project']}/global/images/{given.get('image', 'newest')}"
            require(given["project"] in IMAGE_GIB, "notFound", f"'{link}' was not found", 404)
            return {"selfLink": link, "diskSizeGb": str(IMAGE_GIB[given["project"]])}
        if verb == "insert":
            return self.launch(given)
        if verb == "aggregatedList":
            return self.list_by_zone(kind, given)
        zone = given["zone"]
        if kind == "zoneOperations":
            here = {name: each for name, each in self.operations.items() if each["zone"] == zone}
            return here[given["operation"]] if verb == "wait" else page_of(here.values(), given)
        if action == "disks.delete":
            disk = self.disks.pop((zone, given["disk"]), None)
            require(disk, "notFound", "The disk was not found", 404)
            return self.operation("delete", zone, given["disk"])
        machine = self.live_machines().get((zone, given["instance"]))
        require(machine, "notFound", "The instance was not found", 404)
        if action == "instances.delete":
            self.end(machine, "user")
            return self.operation("delete", zone, machine.name)
        assert action == "instances.getSerialPortOutput", action
        require(machine.instance["status"] == "RUNNING", "resourceNotReady", "It is not ready")
        return {"contents": self.console(machine)}

    def list_by_zone(self, kind, given):
        if kind == "disks":
            items = self.disks.values()
        else:
            items = [machine.instance for machine in self.live_machines().values()]
        page = page_of(items, given)
        zones = {f"zones/{zone}": {"warning": {"code": "UNREACHABLE"}} for zone in self.silent}
        for item in page["items"]:
            zones.setdefault(item["zone"], {}).setdefault(kind, []).append(item)
        return page | {"items": zones}

    def operation(self, kind, zone, target, id=None, refusal=None):
        """Record an operation as finished, and return it as still running."""
        name = f"operation-{id or uuid.uuid4()}"
        operation = {
            "name": name,
            "zone": zone,
            "operationType": kind,
            "targetLink": f"zones/{zone}/instances/{target}",
        }
        self.operations[name] = {**operation, "status": "DONE"}
        if refusal:
            status, code, message = REFUSALS[refusal]
            errors = {"errors": [{"code": code, "message": message}]}
            self.operations[name] |= {"httpErrorStatusCode": status, "error": errors}
        return {**operation, "status": "RUNNING"}

    def launch(self, given):
        body = given["body"]
        zone = given["zone"]
        request_id = uuid.UUID(given["requestId"])
        metadata = {item["key"]: item["value"] for item in body["metadata"]["items"]}
        machine, refusal = self.ordered(
            name=body["name"],
            region=zone.rpartition("-")[0],
            zone=zone,
            type=body["machineType"].rpartition("/")[2],
            spot=body["scheduling"]["provisioningModel"] == "SPOT",
            script=metadata["startup-script"],
            shutdown_script=metadata.get("shutdown-script"),
            body=body,
        )
        if first := self.operations.get(f"operation-{request_id}"):
            return first
        self.check_launch(machine)
        is_new = (zone, machine.name) not in self.live_machines()
        require(is_new, "alreadyExists", f"'{machine.name}' already exists", 409)
        if not refusal:
            self.create(machine)
        return self.operation("insert", zone, machine.name, request_id, refusal)

    def check_launch(self, machine):
        """Refuse what GCE would, and fail for what it would take at the user's cost."""

        def valid(field, condition):
            require(condition, "invalid", f"Invalid value for field 'resource.{field}'.")

        body = machine.body
        scheduling = body["scheduling"]
        [disk] = body["disks"]
        new_disk = disk["initializeParams"]
        has_gpu = body.get("guestAccelerators") or re.match(r"a\d|g[24]", machine.type)
        labels = [f"{key}={value}" for key, value in (body["labels"] | new_disk["labels"]).items()]
        image_project = new_disk["sourceImage"].split("/")[1]
        account = body["serviceAccounts"][0]["email"].split("@")[0]

        type_path = rf"zones/{machine.zone}/\w+/(custom|\w\d)"
        valid("machineType", re.match(type_path, body["machineType"]))
        if machine.spot or has_gpu:
            valid("onHostMaintenance", scheduling["onHostMaintenance"] == "TERMINATE")
        if machine.spot:
            valid("automaticRestart", not scheduling.get("automaticRestart", True))
        valid("maxRunDuration", 30 <= int(scheduling["maxRunDuration"]["seconds"]) <= 120 * 86400)
        valid("metadata", len(machine.script.encode()) <= 2**18)
        valid("diskSizeGb", int(new_disk["diskSizeGb"]) >= IMAGE_GIB[image_project])
        if re.match(r"[a-z]4", machine.type):
            valid("diskType", "hyperdisk" in new_disk["diskType"])
        for label in labels:
            valid("labels", re.fullmatch(r"[a-z][-_a-z\d]{,62}=[-_a-z\d]{,63}", label))
        valid("serviceAccounts", account in self.things)
        assert scheduling["instanceTerminationAction"] == "DELETE", "it would stay"
        assert disk["autoDelete"], "its disk would stay"

    def create(self, machine):
        """Start a machine, with its disk and its deadline."""
        body = machine.body
        zone_path = f"zones/{machine.zone}"
        now = time.strftime("%FT%T+00:00", time.gmtime())
        machine.instance = {
            **body,
            "zone": zone_path,
            "status": "RUNNING",
            "creationTimestamp": now,
        }
        new_disk = body["disks"][0]["initializeParams"]
        self.disks[machine.zone, machine.name] = {
            "name": machine.name,
            "zone": zone_path,
            "labels": new_disk["labels"],
            "sizeGb": new_disk["diskSizeGb"],
            "users": [machine.name],
        }
        self.start(machine)
        minutes = int(body["scheduling"]["maxRunDuration"]["seconds"]) / 60
        self.later(minutes * self.minute, self.end, machine, "deadline")

    def ended(self, machine, why):
        if why == "poweroff":
            machine.instance["status"] = "TERMINATED"
        elif why == "user" or machine.instance["status"] == "RUNNING":  # A stop ends the deadline.
            machine.ended = why
            del self.disks[machine.zone, machine.name]
            if why == "preempted":
                self.operation("compute.instances.preempted", machine.zone, machine.name)

    def metadata(self, machine, request):
        require(request.headers["Metadata-Flavor"] == "Google", "forbidden", "No flavor.", 403)
        token = {"access_token": "testing", "expires_in": 3600, "token_type": "Bearer"}
        answers = {
            "name": machine.name,
            "zone": f"projects/1234/zones/{machine.zone}",
            "preempted": "TRUE" if machine.noticed else "FALSE",
            "service-accounts/default/token": json.dumps(token),
        }
        path = urlsplit(request.path).path
        return answers.get(path.removeprefix("/computeMetadata/v1/instance/"))

    # Secrets, accounts, roles, buckets and policies, all in `things` by their short names.

    def other(self, action, given):
        if action == "projects.get":
            return {"projectNumber": "1234"}
        verb = action.rpartition(".")[2]
        body = given.get("body", {})
        key = short_name(body | given)
        if verb in ("create", "insert"):
            require(key not in self.things, "alreadyExists", f"{key} already exists", 409)
            self.things[key] = body
            return body
        is_the_project = "resource" in given
        require(key in self.things or is_the_project, "notFound", f"{key} was not found", 404)
        if verb.endswith("IamPolicy"):
            return self.policy(verb, key, body)
        if verb == "delete":
            return self.things.pop(key)
        if body:  # A secret's new version.
            self.things[key] = body
        if verb == "access":
            require("payload" in self.things[key], "notFound", "No version", 404)
        return self.things[key] or {"name": key}

    def policy(self, verb, key, body):
        policy = self.things.setdefault(f"policy of {key}", {"etag": "AAAA"})
        if verb == "setIamPolicy":
            new = body.get("policy", body)
            assert (new["etag"], new["version"]) == (policy["etag"], 3), "this could undo a change"
            policy.update(new, etag=uuid.uuid4().hex)
        return policy


def short_name(fields):
    """The last part of the name of the thing that a request is about."""
    path = next((fields[key] for key in NAMING_FIELDS if fields.get(key)), "")
    last_part = path.removesuffix("/versions/latest").rpartition("/")[2]
    return last_part.partition("@")[0]
