"""Machines from Google Compute Engine, and secrets in Secret Manager."""

import base64
import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from typing import Any, ClassVar

from farside.backends.cloud.providers import base, gce_provision
from farside.backends.cloud.providers.base import Disk, Instance, Order, look_up
from farside.backends.cloud.user_data import SHUTDOWN_SCRIPT
from farside.backends.settings import parse_settings
from farside.model.errors import Shortage, SpecError, TargetError, Unreachable, missing_extra
from farside.model.units import GIB

_FACTS, _SCOPES = ("endpoint", "metadata"), ["https://www.googleapis.com/auth/cloud-platform"]
_SECRETS, _OWN = "secretmanager.projects.secrets", ("network", "subnet", "service_account")
_ANYWHERE: Any = {"replication": {"automatic": {}}}
_SILENT = {"warning": {"code": "UNREACHABLE"}}
_NVIDIA = "deeplearning-platform-release/common-cu129-ubuntu-2204-nvidia-580"
_DISKS = {r"^(?!a3-ultra|.*metal)(custom|[a-z][123][ad]?)-": "pd", "": "hyperdisk"}
_STATES = {"^(PENDING|PROVISIONING|STAGING)$": "starting", "RUNNING": "running", "": "stopped"}
_PASSING = (  # A quota of requests is refused with a 403, like a missing right.
    r"(?i)rate.?(limit|exceeded)|limit '[^']* per (minute|\d* ?second)|not.ready|"
    r"setIamPolicy .*does not exist"
)
_SHORTAGES = {
    r"_ALL_REGIONS": "all",
    r"IP_SPACE_EXHAUSTED": "region",
    r"QUOTA_EXCEEDED|Quota '\w+' exceeded": "type",  # Each family and card has its own.
    r"POOL_EXHAUSTED|UNSUPPORTED_OPERATION|resource.machineType|acceleratorTypes/": "zone",
}
_CURES = {
    r"(?i)service.?account": "Run `farside provision`, or set `service_account`.",
    r"(?i)run.?duration": "GCE's longest deadline is 120 days; lower `timeout` or `budget`.",
    r"/images/": "Set `machine_image` to one that exists, as PROJECT/FAMILY.",
    r"(?i)network": "Set `network` or `subnet` to one of this region.",
    r"(?i)permission": "Ask for that right; `farside provision` gives only machines'.",
}


class Gce:
    SETTINGS: ClassVar = base.parsers(("machine_image", *_OWN, *_FACTS), ["regions"])
    name, provisions = "gce", gce_provision.missing
    keeps_deadline, has_cloud_init, lists_late = True, False, 0.0

    def __init__(self, location: str, settings: Mapping[str, object]) -> None:
        self._set = parse_settings("A gce target", self.SETTINGS, settings)
        self._project, _, first = location.partition("/")
        self.places = [*filter(None, [first]), *self._set.get("regions", ())] or ["us-central1"]
        for place in (p for p in self.places if not re.fullmatch(r"[a-z]+-[a-z]+\d+(-[a-z])?", p)):
            raise SpecError(f"{place!r} is not a place of GCE; write gce://PROJECT/us-central1-a.")
        self.regions: Sequence[str] = list(dict.fromkeys(map(_region, self.places)))
        self.connect, self._part = cache(self._new), cache(self._descend)
        self._at_home = True  # Whether it lists its `regions`, or all the others.

    @cached_property
    def _login(self) -> Any:
        try:
            import google.auth.credentials
            import googleapiclient  # noqa: F401

            if self._set.get("endpoint", "").startswith("http:"):  # No token travels in the clear.
                return google.auth.credentials.AnonymousCredentials(), None  # type: ignore
            return google.auth.default(_SCOPES)
        except ImportError as error:
            raise TargetError(missing_extra("gce", "A gce target")) from error
        except google.auth.exceptions.GoogleAuthError as error:
            raise _error("to sign you in", 401, str(error)) from error

    @property
    def project(self) -> str:
        if not (project := self._project or self._login[1]):
            raise SpecError("Google's credentials name no project; write gce://PROJECT.")
        return str(project)

    @property
    def account(self) -> str:
        name = str(self._set.get("service_account", base.WORKER))
        return name if "@" in name else f"{name}@{self.project}.iam.gserviceaccount.com"

    @cached_property
    def url(self) -> str:
        return f"gce://{self.project}/{self.places[0]}"

    @cached_property
    def facts(self) -> dict[str, str]:
        given = {key: self._set[key] for key in _FACTS if key in self._set}
        return {"metadata": "http://metadata.google.internal", "project": self.project, **given}

    def login_for(self, store: str) -> dict[str, str]:
        return {}

    def _new(self, api: str, version: str) -> Any:
        credentials = self._login[0]
        from google_auth_httplib2 import AuthorizedHttp
        from googleapiclient import discovery, discovery_cache, http
        from httplib2 import Http

        def request(_: object, *words: Any, **more: Any) -> Any:  # Threads cannot share an Http.
            return http.HttpRequest(AuthorizedHttp(credentials, Http(timeout=140)), *words, **more)

        document = json.loads(discovery_cache.get_static_doc(api, version))
        document["rootUrl"] = self._set.get("endpoint", document["rootUrl"]).rstrip("/") + "/"
        return discovery.build_from_document(document, http=Http(), requestBuilder=request)

    def _descend(self, *at: str) -> Any:  # Each part takes 0.1s to build.
        return getattr(self._part(*at[:-1]), at[-1])() if at[1:] else self.connect(*at, "v1")

    def call(self, method: str, /, *fine: int, **parameters: Any) -> Any:
        """The reply to a method such as `compute.disks.get`, or {} for a status in `fine`."""
        path, _, verb = method.rpartition(".")
        usual = {"project": self.project} if path.startswith("compute.") else {}
        request = getattr(self._part(*path.split(".")), verb)(**usual | parameters)
        try:
            return request.execute(num_retries=2)
        except Exception as error:  # The libraries' errors have no other parent in common.
            status = getattr(error, "status_code", 401 if "Refresh" in repr(error) else 503)
            if status not in fine:
                raise _error(method, status, str(getattr(error, "reason", error))) from error
            return {}

    def _pages(self, method: str, **parameters: str) -> Iterator[Any]:
        yield (page := self.call(method, **parameters))
        while token := page.get("nextPageToken"):
            yield (page := self.call(method, pageToken=token, **parameters))

    def _ours(self, kind: str, labels: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        terms = ["(labels.farside:*)", *(f'(labels.{k} = "{v}")' for k, v in labels.items())]
        for page in self._pages(f"compute.{kind}.aggregatedList", filter=" ".join(terms)):
            silent = dict.fromkeys(page.get("unreachables", ()), _SILENT)
            for scope, found in {**page.get("items", {}), **silent}.items():
                if (_region(zone := scope.rpartition("/")[2]) in self.regions) != self._at_home:
                    continue
                if found.get("warning", {}).get("code") == "UNREACHABLE":
                    raise Unreachable(f"Google cannot list the {kind} of {zone} just now.")
                yield from ((zone, item) for item in found.get(kind, ()))

    def _finish(self, method: str, fine: int, zone: str, **parameters: Any) -> None:
        found = self.call(method, fine, zone=zone, **parameters)
        try:
            while found and found["status"] != "DONE":
                found = self.call("compute.zoneOperations.wait", zone=zone, operation=found["name"])
        except TargetError as error:  # Whatever the cause, the operation goes on.
            raise Unreachable(str(error)) from error
        if "error" in found and (status := found.get("httpErrorStatusCode", 400)) != fine:
            said = (f"{each['code']}: {each.get('message')}" for each in found["error"]["errors"])
            raise _error(method, status, " ".join(said))

    def zones(self, region: str, type: str, known: Sequence[str]) -> list[str]:
        named = [place for place in self.places if _region(place) == region]
        if region not in named:
            return [zone for zone in named if zone in known or not known]
        found = known or sorted(self.call("compute.regions.get", region=region)["zones"])
        return [zone.rpartition("/")[2] for zone in found]

    def request(self, order: Order) -> dict[str, Any]:
        plain = "ubuntu-os-cloud/ubuntu-2404-lts-" + order.arch.replace("x86_64", "amd64")
        name = self._set.get("machine_image", _NVIDIA if order.gpus else plain)
        words, labels = name.rpartition("projects/")[2].split("/"), dict(order.labels)
        verb, key = ("get", "image") if "images" in words[-2:] else ("getFromFamily", "family")
        image = self.call(f"compute.images.{verb}", project=words[0], **{key: words[-1]})
        zone, size = f"zones/{order.zone}", max(-(-order.disk // GIB), int(image["diskSizeGb"]))
        disk = {"sourceImage": image["selfLink"], "diskSizeGb": str(size), "labels": labels}
        disk["diskType"] = f"{zone}/diskTypes/{look_up(_DISKS, order.type)}-balanced"
        fixed = order.gpus or order.spot or re.match(r"h\d|.*metal", order.type)
        ending: dict[str, Any] = {"maxRunDuration": {"seconds": str(max(30, order.lifetime))}}
        ending |= {"instanceTerminationAction": "DELETE", "automaticRestart": False}
        ending["onHostMaintenance"] = "TERMINATE" if fixed else "MIGRATE"
        interface: dict[str, Any] = {"accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}
        homes = {"subnetwork": f"regions/{order.region}", "network": "global"}
        named = {"subnetwork": self._set.get("subnet"), "network": self._set.get("network")}
        interface |= {k: v if "/" in v else f"{homes[k]}/{k}s/{v}" for k, v in named.items() if v}
        kind = f"{zone}/acceleratorTypes/{order.attached}"
        cards = {"acceleratorType": kind, "acceleratorCount": int(order.gpus)}
        metadata = {"startup-script": base.within(2**18, "setup", order.script)}
        metadata |= {"shutdown-script": SHUTDOWN_SCRIPT, "block-project-ssh-keys": "true"}
        body = {
            "name": order.name,
            "machineType": f"{zone}/machineTypes/{order.type}",
            "guestAccelerators": [cards] if order.attached else [],
            "labels": labels,
            "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
            "networkInterfaces": [interface],
            "serviceAccounts": [{"email": self.account, "scopes": _SCOPES}],
            "metadata": {
                "items": [{"key": key, "value": value} for key, value in metadata.items()]
            },
            "scheduling": {"provisioningModel": "SPOT" if order.spot else "STANDARD", **ending},
        }
        return {"project": self.project, "zone": order.zone, "requestId": order.token, "body": body}

    def launch(self, order: Order) -> None:
        self._finish("compute.instances.insert", 409, **self.request(order))

    def machines(self, labels: Mapping[str, str] = {}) -> list[Instance]:
        return [self._rented(*found) for found in self._ours("instances", labels)]

    def elsewhere(self) -> Mapping[str, base.Provider]:
        other = copy.copy(self)
        other._at_home = False
        return {"the other regions": other}

    def _rented(self, zone: str, found: Any) -> Instance:
        name, state = found["name"], look_up(_STATES, found["status"])
        kind, at = found["machineType"], datetime.fromisoformat(found["creationTimestamp"])
        end = state == "stopped" and self.was_preempted(name, zone), found.get("statusMessage", "")
        return Instance(
            name, zone, kind.split("/")[-1], state, found["labels"], at.timestamp(), *end
        )

    def was_preempted(self, name: str, zone: str) -> bool:
        wanted = 'operationType = "compute.instances.preempted"'
        pages = self._pages("compute.zoneOperations.list", zone=zone, filter=wanted)
        return any(o["targetLink"].endswith(f"/{name}") for p in pages for o in p.get("items", ()))

    def destroy(self, machine: Instance) -> None:
        self._finish("compute.instances.delete", 404, machine.zone, instance=machine.name)

    def console(self, machine: Instance) -> str:
        asked = {"zone": machine.zone, "instance": machine.name, "start": "-65536"}
        found = self.call("compute.instances.getSerialPortOutput", 400, 404, **asked)
        return str(found.get("contents", ""))

    def stray_disks(self) -> list[Disk]:
        loose = [(d["name"], z, d) for z, d in self._ours("disks", {}) if not d.get("users")]
        taken = {machine[:2] for machine in self.machines()}  # A new one's disk is attached late.
        return [Disk(n, z, int(d["sizeGb"]) * GIB) for n, z, d in loose if (n, z) not in taken]

    def delete_disk(self, disk: Disk) -> None:
        self._finish("compute.disks.delete", 404, disk.zone, disk=disk.name)

    def put_secret(self, name: str, value: str) -> None:
        data = {"data": base64.b64encode(base.encode_secret(value, 2**16).encode()).decode()}
        parent, id = f"projects/{self.project}", f"farside-{name}"
        self.call(f"{_SECRETS}.create", 409, parent=parent, secretId=id, body=_ANYWHERE)
        self.call(f"{_SECRETS}.addVersion", parent=f"{parent}/secrets/{id}", body={"payload": data})

    def delete_secret(self, name: str) -> None:
        self.call(f"{_SECRETS}.delete", 404, name=f"projects/{self.project}/secrets/farside-{name}")

    def default_store(self) -> str:
        return f"gs://farside-{self.project}"


def _region(place: str) -> str:
    return "-".join(place.split("-")[:2])


def _error(what: str, status: int, said: str) -> TargetError:
    if what == "compute.instances.insert" and (scope := look_up(_SHORTAGES, said)):
        cure = " Ask for more under IAM & Admin, Quotas." * ("Quota" in said)
        return Shortage(f"GCE refused the machine ({said.rstrip('.')}).{cure}", scope)
    if status == 429 or status >= 500 or re.search(_PASSING, f"{what} {said}"):
        return Unreachable(f"Google cannot do {what} now ({said}). Try again in a minute.")
    cure = "Run `gcloud auth application-default login`." * (status == 401)
    return TargetError(f"Google refused {what} ({said}). {cure or look_up(_CURES, said)}")
