"""Machines from Google Compute Engine, and secrets in Secret Manager."""

from __future__ import annotations

import base64
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from farside.backends.cloud.node.gce_guest import GceGuest
from farside.backends.cloud.providers import gce_provision
from farside.backends.cloud.providers.base import (
    Disk,
    Instance,
    InstanceState,
    LaunchRequest,
    Provider,
    ProvisionStep,
    check_size,
)
from farside.backends.cloud.providers.google_api import (
    ALREADY_EXISTS,
    BAD_REQUEST,
    NOT_FOUND,
    SCOPES,
    GoogleApi,
)
from farside.backends.cloud.providers.translation import (
    WORKER_ROLE,
    encode_secret,
    parse_folder,
    parse_texts,
    whole_gib,
)
from farside.backends.cloud.user_data import SHUTDOWN_SCRIPT
from farside.model.errors import SpecError, Unreachable
from farside.model.text import text
from farside.model.units import GIB

if TYPE_CHECKING:
    from farside.catalog.machines import Catalog

_REGION_OR_ZONE = r"[a-z]+-[a-z]+\d+(-[a-z])?"
_METADATA_SERVER = "http://metadata.google.internal"
_LONGEST_SCRIPT = 2**18  # Bytes.
_LARGEST_SECRET = 2**16
_CONSOLE_TAIL = 2**16
_SHORTEST_RUN = 30  # Seconds.
_SECRETS = "secretmanager.projects.secrets"
_PLAIN_IMAGE = "ubuntu-os-cloud/ubuntu-2404-lts-{}"
_GPU_IMAGE = "deeplearning-platform-release/common-cu129-ubuntu-2204-nvidia-580"
_TAKES_PERSISTENT_DISK = r"(?!a3-ultra|.*metal)(custom|[a-z][123][ad]?)-"  # Else a Hyperdisk.
_CANNOT_MIGRATE = r"h\d|.*metal"  # Nor can any spot machine, or one with a GPU.
_STATES: dict[str, InstanceState] = {  # Any other is "stopped". One that has ended is not listed.
    "PENDING": "starting",
    "PROVISIONING": "starting",
    "STAGING": "starting",
    "RUNNING": "running",
}


class Gce(Provider):
    """Its location is PROJECT/REGION or PROJECT/ZONE. Its `regions` setting may name zones too."""

    title = "GCE"
    SETTINGS = {
        "regions": parse_texts,
        "catalog": parse_folder,
        "machine_image": text,
        "network": text,
        "subnet": text,
        "service_account": text,
        "endpoint": text,
        "metadata": text,
    }
    guest = GceGuest
    keeps_deadline = True
    has_cloud_init = False
    has_secret_store = True
    can_provision = True

    def __init__(self, location: str, settings: Mapping[str, object]) -> None:
        super().__init__(location, settings)
        project, _, first_place = location.partition("/")
        places = [first_place] if first_place else []
        places += self.settings.get("regions", ())
        for place in places:
            if not re.fullmatch(_REGION_OR_ZONE, place):
                raise SpecError(
                    f"{place!r} is not a place of GCE; write gce://PROJECT/us-central1-a."
                )
        self._places = places or ["us-central1"]  # The regions and zones that it may use.
        self._lists_own_regions = True  # Or else all the others.
        self.api = GoogleApi(project, self.settings.get("endpoint"))

    @property
    def regions(self) -> Sequence[str]:
        return list(dict.fromkeys(map(_region_of, self._places)))

    @property
    def full_location(self) -> str:
        return f"{self.api.project}/{self._places[0]}"

    @property
    def _service_account(self) -> str:
        name = str(self.settings.get("service_account", WORKER_ROLE))
        return name if "@" in name else f"{name}@{self.api.project}.iam.gserviceaccount.com"

    def _labelled(self, kind: str, labels: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        """farside's "instances" or "disks" that have some labels, each with its zone."""
        conditions = ["(labels.farside:*)"]
        conditions += [f'(labels.{key} = "{value}")' for key, value in labels.items()]
        for page in self.api.pages(f"compute.{kind}.aggregatedList", filter=" ".join(conditions)):
            scopes = dict(page.get("items", {}))
            for scope in page.get("unreachables", ()):
                scopes[scope] = {"warning": {"code": "UNREACHABLE"}}
            for scope, contents in scopes.items():
                zone = _last_part(scope)
                is_in_own_region = _region_of(zone) in self.regions
                if is_in_own_region != self._lists_own_regions:
                    continue
                if contents.get("warning", {}).get("code") == "UNREACHABLE":
                    raise Unreachable(f"Google cannot list the {kind} of {zone} just now.")
                for item in contents.get(kind, ()):
                    yield zone, item

    # Choosing a machine.

    def catalog(self, cache: str) -> Catalog:
        from farside.catalog import gce

        if "catalog" in self.settings:
            whole = gce.from_folder(self.regions, cache, self.settings["catalog"])
        else:
            whole = gce.from_api(self.regions, cache, self.api.client, self.api.project)
        return whole.within(self._places)

    def zones(self, region: str, type: str, known: Sequence[str]) -> list[str]:
        if region not in self._places:  # The target names only some of its zones.
            named = [place for place in self._places if _region_of(place) == region]
            return [zone for zone in named if zone in known or not known]
        zones = known or sorted(self.api.call("compute.regions.get", region=region)["zones"])
        return [_last_part(zone) for zone in zones]

    # Renting.

    def _image(self, request: LaunchRequest) -> Any:
        """Google's description of the image, which is named as PROJECT/FAMILY or by its path."""
        if "machine_image" in self.settings:
            name = self.settings["machine_image"]
        elif request.gpus:
            name = _GPU_IMAGE
        else:
            name = _PLAIN_IMAGE.format(request.arch.replace("x86_64", "amd64"))
        parts = name.rpartition("projects/")[2].split("/")
        if "images" in parts[-2:]:
            return self.api.call("compute.images.get", project=parts[0], image=parts[-1])
        return self.api.call("compute.images.getFromFamily", project=parts[0], family=parts[-1])

    def _boot_disk(self, request: LaunchRequest) -> dict[str, Any]:
        """The machine's one disk, which is never smaller than its image."""
        image = self._image(request)
        size = max(whole_gib(request.disk), int(image["diskSizeGb"]))
        kind = "pd" if re.match(_TAKES_PERSISTENT_DISK, request.type) else "hyperdisk"
        parameters = {
            "sourceImage": image["selfLink"],
            "diskSizeGb": str(size),
            "labels": dict(request.labels),
            "diskType": f"zones/{request.zone}/diskTypes/{kind}-balanced",
        }
        return {"boot": True, "autoDelete": True, "initializeParams": parameters}

    def _network_interface(self, region: str) -> dict[str, Any]:
        interface: dict[str, Any] = {"accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}
        if subnet := self.settings.get("subnet"):
            interface["subnetwork"] = _as_path(subnet, f"regions/{region}/subnetworks")
        if network := self.settings.get("network"):
            interface["network"] = _as_path(network, "global/networks")
        return interface

    def request_body(self, request: LaunchRequest) -> dict[str, Any]:
        boot_disk = self._boot_disk(request)
        check_size(request.script, _LONGEST_SCRIPT, "setup")
        metadata = {
            "startup-script": request.script,
            "shutdown-script": SHUTDOWN_SCRIPT,
            "block-project-ssh-keys": "true",
        }
        instance = {
            "name": request.name,
            "machineType": f"zones/{request.zone}/machineTypes/{request.type}",
            "guestAccelerators": _attached_cards(request),
            "labels": dict(request.labels),
            "disks": [boot_disk],
            "networkInterfaces": [self._network_interface(request.region)],
            "serviceAccounts": [{"email": self._service_account, "scopes": SCOPES}],
            "metadata": {
                "items": [{"key": key, "value": value} for key, value in metadata.items()]
            },
            "scheduling": _scheduling(request),
        }
        return {
            "project": self.api.project,
            "zone": request.zone,
            "requestId": request.token,
            "body": instance,
        }

    def launch(self, request: LaunchRequest) -> None:
        body = self.request_body(request)
        self.api.call_and_wait("compute.instances.insert", tolerate=ALREADY_EXISTS, **body)

    def instances(self, labels: Mapping[str, str]) -> list[Instance]:
        listed = self._labelled("instances", labels)
        return [self._parse_instance(zone, item) for zone, item in listed]

    def _parse_instance(self, zone: str, item: Any) -> Instance:
        state = _STATES.get(item["status"], "stopped")
        return Instance(
            name=item["name"],
            zone=zone,
            type=_last_part(item["machineType"]),
            state=state,
            labels=item["labels"],
            launched=datetime.fromisoformat(item["creationTimestamp"]).timestamp(),
            preempted=state == "stopped" and self.was_preempted(item["name"], zone),
            why=item.get("statusMessage", ""),
        )

    def destroy(self, instance: Instance) -> None:
        self.api.call_and_wait(
            "compute.instances.delete",
            tolerate=NOT_FOUND,
            zone=instance.zone,
            instance=instance.name,
        )

    def was_preempted(self, name: str, zone: str) -> bool:
        preemptions = 'operationType = "compute.instances.preempted"'
        for page in self.api.pages("compute.zoneOperations.list", zone=zone, filter=preemptions):
            for operation in page.get("items", ()):
                if operation["targetLink"].endswith(f"/{name}"):
                    return True
        return False

    def console(self, instance: Instance) -> str:
        reply = self.api.call(
            "compute.instances.getSerialPortOutput",
            tolerate=[BAD_REQUEST, NOT_FOUND],  # It is not running, or is gone.
            zone=instance.zone,
            instance=instance.name,
            start=str(-_CONSOLE_TAIL),
        )
        return str(reply.get("contents", ""))

    # What a machine is told.

    @property
    def guest_settings(self) -> Mapping[str, str]:
        settings = {
            "metadata": self.settings.get("metadata", _METADATA_SERVER),
            "project": self.api.project,
        }
        if "endpoint" in self.settings:
            settings["endpoint"] = self.settings["endpoint"]
        return settings

    # Secrets.

    def put_secret(self, name: str, value: str) -> None:
        encoded = encode_secret(value, _LARGEST_SECRET)
        payload = {"data": base64.b64encode(encoded.encode()).decode()}  # As the API takes bytes.
        self.api.call(
            f"{_SECRETS}.create",
            tolerate=[ALREADY_EXISTS],
            parent=f"projects/{self.api.project}",
            secretId=f"farside-{name}",
            body={"replication": {"automatic": {}}},
        )
        self.api.call(
            f"{_SECRETS}.addVersion", parent=self._secret_path(name), body={"payload": payload}
        )

    def delete_secret(self, name: str) -> None:
        self.api.call(f"{_SECRETS}.delete", tolerate=[NOT_FOUND], name=self._secret_path(name))

    def _secret_path(self, name: str) -> str:
        return f"projects/{self.api.project}/secrets/farside-{name}"

    # Setting up a project.

    def default_store(self) -> str:
        return f"gs://farside-{self.api.project}"

    def provision_steps(self, store: str) -> list[ProvisionStep]:
        return gce_provision.missing(self.api, self.regions[0], store, self._service_account)

    # For `farside gc`.

    def elsewhere(self) -> Mapping[str, Provider]:
        other = copy.copy(self)
        other._lists_own_regions = False
        return {"the other regions": other}

    def stray_disks(self) -> list[Disk]:
        unattached = [
            Disk(item["name"], zone, int(item["sizeGb"]) * GIB)
            for zone, item in self._labelled("disks", {})
            if not item.get("users")
        ]
        # A new machine's disk, which has that machine's name, is attached late.
        machines = {(instance.name, instance.zone) for instance in self.instances({})}
        return [disk for disk in unattached if (disk.name, disk.zone) not in machines]

    def delete_disk(self, disk: Disk) -> None:
        self.api.call_and_wait(
            "compute.disks.delete", tolerate=NOT_FOUND, zone=disk.zone, disk=disk.name
        )


def _region_of(place: str) -> str:
    return "-".join(place.split("-")[:2])


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]


def _as_path(name: str, parent: str) -> str:
    """A resource's path, from a setting that may have only its name."""
    return name if "/" in name else f"{parent}/{name}"


def _attached_cards(request: LaunchRequest) -> list[dict[str, Any]]:
    if not request.attached:
        return []
    accelerator = f"zones/{request.zone}/acceleratorTypes/{request.attached}"
    return [{"acceleratorType": accelerator, "acceleratorCount": int(request.gpus)}]


def _scheduling(request: LaunchRequest) -> dict[str, Any]:
    """How a machine ends: it is deleted at its deadline or when preempted, and never restarted."""
    cannot_migrate = request.gpus or request.spot or re.match(_CANNOT_MIGRATE, request.type)
    return {
        "provisioningModel": "SPOT" if request.spot else "STANDARD",
        "maxRunDuration": {"seconds": str(max(_SHORTEST_RUN, request.lifetime))},
        "instanceTerminationAction": "DELETE",
        "automaticRestart": False,
        "onHostMaintenance": "TERMINATE" if cannot_migrate else "MIGRATE",
    }
