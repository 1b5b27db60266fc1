"""GCE and the services around it. Every request is held to Google's discovery documents."""

import functools
import json
import re
import time
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

from clouds import Cloud, require
from googleapiclient.discovery_cache import get_static_doc

IMAGES = {"ubuntu-os-cloud": 10, "deeplearning-platform-release": 100}  # Their GiB.
KINDS = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}
REFUSALS = {
    "capacity": (503, "ZONE_RESOURCE_POOL_EXHAUSTED", "The zone does not have enough resources."),
    "quota": (403, "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded.  Limit: 0.0 in the region."),
    "global quota": (403, "QUOTA_EXCEEDED", "Quota 'GPUS_ALL_REGIONS' exceeded.  Limit: 0.0."),
}


@functools.cache
def routes(api):
    def methods(resource):
        yield from resource.get("methods", {}).values()
        for child in resource.get("resources", {}).values():
            yield from methods(child)

    def pattern(method):
        def group(match):
            inner = method["parameters"][match[2]].get("pattern", "") if match[1] else "[^/]+"
            return f"(?P<{match[2]}>{inner.strip('^$').replace('[^/]', '[^/:]')})"

        return re.compile(re.sub(r"\{(\+?)(\w+)\}", group, root + method["path"]))

    root = "/" + (document := json.loads(get_static_doc(api, "v1")))["servicePath"]
    return [(method, pattern(method), document) for method in methods(document)]


def check(value, schema, schemas, at):
    schema = schemas.get(schema.get("$ref"), schema)
    assert type(value) is KINDS[schema["type"]], f"{at} is not of the type {schema['type']}"
    assert value in schema.get("enum", [value]), f"{at} cannot be {value!r}"
    if isinstance(value, str):
        usual = r"-?\d+" if "int" in schema.get("format", "") else "(?s).*"
        assert re.fullmatch(schema.get("pattern", usual), value), f"{at} cannot be {value!r}"
    for item in value if isinstance(value, list) else ():
        check(item, schema["items"], schemas, f"{at}[]")
    for key in value if isinstance(value, dict) else ():
        inner = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
        assert inner, f"{at}.{key} is unknown"
        check(value[key], inner, schemas, f"{at}.{key}")


class GceCloud(Cloud):
    """Lists come two to a page. `things` has all but machines; `silent` zones cannot be listed."""

    url = "gce://my-project/us-central1"

    def open(self):
        self.things = {"farside-worker": {}} if self.provisioned else {}
        self.operations, self.disks, self.silent = {}, {}, []

    def action(self, request):
        url = urlsplit(request.path)
        path, query, first = unquote(url.path), dict(parse_qsl(url.query)), url.path.split("/")[1]
        apis = ("secretmanager", "iam", "cloudresourcemanager") if first == "v1" else [first]
        near = (r for api in apis for r in routes(api) if r[0]["httpMethod"] == request.command)
        method, pattern, document = next(route for route in near if route[1].fullmatch(path))
        given = request.given = pattern.fullmatch(path).groupdict() | query
        known = document["parameters"] | method["parameters"]
        for key in {*given, *(key for key in known if known[key].get("required"))}:
            value = given[key] if known[key]["type"] == "string" else json.loads(given[key])
            check(value, known[key], {}, key)
        if request.body:
            given["body"] = json.loads(request.body)
            check(given["body"], method["request"], document["schemas"], "body")
        return method["id"]

    def error(self, request, status, code, message):
        return status, {}, json.dumps({"error": {"code": status, "message": message}})

    def answer(self, action, request):
        handle = self.compute if action.startswith("compute.") else self.other
        return 200, {}, json.dumps(handle(action.partition(".")[2], request.given))

    def compute(self, action, given):
        live = {(m.zone, m.name): m for m in self.machines if not m.ended}
        place = given.get("zone"), given.get("instance", given.get("disk"))
        kind, verb = action.split(".")
        if kind == "regions":
            return {"zones": [f"zones/{given['region']}-{notification}" for notification in "cab"]}
        if kind == "images":
            link = f"projects/{given['project']}/global/images/{given.get('image', 'newest')}"
            require(given["project"] in IMAGES, "notFound", f"'{link}' was not found", 404)
            return {"selfLink": link, "diskSizeGb": str(IMAGES[given["project"]])}
        if verb == "insert":
            return self.launch(given, live)
        if kind == "zoneOperations":
            ours = {k: o for k, o in self.operations.items() if o["zone"] == given["zone"]}
            return ours[given["operation"]] if verb == "wait" else self.page(ours.values(), given)
        if verb == "aggregatedList":
            every = self.disks.values() if kind == "disks" else [m.instance for m in live.values()]
            zones = {f"zones/{z}": {"warning": {"code": "UNREACHABLE"}} for z in self.silent}
            for item in (page := self.page(every, given))["items"]:
                zones.setdefault(item["zone"], {}).setdefault(kind, []).append(item)
            return page | {"items": zones}
        if action == "disks.delete":
            require(self.disks.pop(place, None), "notFound", "The disk was not found", 404)
            return self.operation("delete", *place)
        require(machine := live.get(place), "notFound", "The instance was not found", 404)
        if action == "instances.delete":
            self.end(machine, "user")
            return self.operation("delete", *place)
        assert action == "instances.getSerialPortOutput", action
        require(machine.instance["status"] == "RUNNING", "resourceNotReady", "It is not ready")
        return {"contents": self.console(machine)}

    def page(self, items, given):
        for term in given["filter"].strip("()").split(") ("):
            label, key, value = re.fullmatch(r'(labels\.)?([\w-]+)(?::\*| = "(.*)")', term).groups()
            seen = ((item, (item["labels"] if label else item).get(key)) for item in items)
            items = [item for item, has in seen if has is not None and value in (None, has)]
        end = int(given.get("pageToken", 0)) + 2
        return {"items": items[end - 2 : end], "nextPageToken": str(end) if items[end:] else ""}

    def operation(self, kind, zone, name, id=None, refusal=None):
        """It is kept as finished, and given as still running."""
        id, target = f"operation-{id or uuid.uuid4()}", f"zones/{zone}/instances/{name}"
        running = {"name": id, "zone": zone, "operationType": kind, "targetLink": target}
        self.operations[id] = {**running, "status": "DONE"}
        if refusal:
            status, code, message = REFUSALS[refusal]
            errors = {"errors": [{"code": code, "message": message}]}
            self.operations[id] |= {"httpErrorStatusCode": status, "error": errors}
        return {**running, "status": "RUNNING"}

    def launch(self, given, live):
        body, zone, id = given["body"], given["zone"], uuid.UUID(given["requestId"])
        name, plan, (disk,) = body["name"], body["scheduling"], body["disks"]
        told = {item["key"]: item["value"] for item in body["metadata"]["items"]}
        script, farewell = told["startup-script"], told.get("shutdown-script")
        type, spot = body["machineType"].rpartition("/")[2], plan["provisioningModel"] == "SPOT"
        facts = {"name": name, "region": zone[:-2], "zone": zone, "type": type, "spot": spot}
        machine, refusal = self.ordered(**facts, script=script, farewell=farewell, body=body)
        if first := self.operations.get(f"operation-{id}"):
            return first
        start, seconds = disk["initializeParams"], int(plan["maxRunDuration"]["seconds"])
        fixed = spot or body.get("guestAccelerators") or re.match(r"a\d|g[24]", type)
        pairs = [f"{key}={value}" for key, value in (body["labels"] | start["labels"]).items()]
        for field, fine in {
            "machineType": re.match(rf"zones/{zone}/\w+/(custom|\w\d)", body["machineType"]),
            "onHostMaintenance": not fixed or plan["onHostMaintenance"] == "TERMINATE",
            "automaticRestart": not (spot and plan.get("automaticRestart", True)),
            "maxRunDuration": 30 <= seconds <= 120 * 86400,
            "metadata": len(script.encode()) <= 2**18,
            "diskSizeGb": int(start["diskSizeGb"]) >= IMAGES[start["sourceImage"].split("/")[1]],
            "diskType": not re.match(r"[a-z]4", type) or "hyperdisk" in start["diskType"],
            "labels": all(re.fullmatch(r"[a-z][-_a-z\d]{,62}=[-_a-z\d]{,63}", p) for p in pairs),
            "serviceAccounts": body["serviceAccounts"][0]["email"].split("@")[0] in self.things,
        }.items():
            require(fine, "invalid", f"Invalid value for field 'resource.{field}'.")
        assert plan["instanceTerminationAction"] == "DELETE" and disk["autoDelete"], "it would stay"
        require((zone, name) not in live, "alreadyExists", f"'{name}' already exists", 409)
        if not refusal:
            now, place = time.strftime("%FT%T+00:00", time.gmtime()), {"zone": f"zones/{zone}"}
            machine.instance = body | place | {"status": "RUNNING", "creationTimestamp": now}
            more = {"labels": start["labels"], "sizeGb": start["diskSizeGb"], "users": [name]}
            self.disks[zone, name] = place | more | {"name": name}
            self.start(machine)
            self.later(seconds * self.minute / 60, self.end, machine, "deadline")
        return self.operation("insert", zone, name, id, refusal)

    def ended(self, machine, why):
        if why == "poweroff":
            machine.instance["status"] = "TERMINATED"
        elif why == "user" or machine.instance["status"] == "RUNNING":  # A stop ends the deadline.
            machine.ended = why
            del self.disks[machine.zone, machine.name]
            if why == "preempted":
                self.operation("compute.instances.preempted", machine.zone, machine.name)

    def other(self, action, given):
        body, verb = given.get("body", {}), action.rpartition(".")[2]
        named = ("secretId", "accountId", "roleId", "bucket", "resource", "name", "parent")
        path = next(filter(None, map((body | given).get, named)), "")
        key = path.removesuffix("/versions/latest").rpartition("/")[2].partition("@")[0]
        if action == "projects.get":
            return {"projectNumber": "1234"}
        if verb in ("create", "insert"):
            require(key not in self.things, "alreadyExists", f"{key} already exists", 409)
            return self.things.setdefault(key, body)
        require(key in self.things or "resource" in given, "notFound", f"{key} was not found", 404)
        if verb.endswith("IamPolicy"):
            old = self.things.setdefault(f"policy of {key}", {"etag": "AAAA"})
            if verb == "setIamPolicy":
                new = body.get("policy", body)
                assert (new["etag"], new["version"]) == (old["etag"], 3), "this could undo a change"
                old.update(new, etag=uuid.uuid4().hex)
            return old
        self.things[key] = body or self.things[key]
        require(verb != "access" or "payload" in self.things[key], "notFound", "No version", 404)
        return self.things.pop(key) if verb == "delete" else self.things[key] or {"name": key}

    def metadata(self, machine, request):
        require(request.headers["Metadata-Flavor"] == "Google", "forbidden", "No flavor.", 403)
        token = {"access_token": "testing", "expires_in": 3600, "token_type": "Bearer"}
        return {
            "name": machine.name,
            "zone": f"projects/1234/zones/{machine.zone}",
            "preempted": str(machine.noticed).upper(),
            "service-accounts/default/token": json.dumps(token),
        }.get(urlsplit(request.path).path.removeprefix("/computeMetadata/v1/instance/"))
