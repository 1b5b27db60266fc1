"""What a cloud must do to rent out machines. Every method is safe to repeat, from any process."""

import base64
import re
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Optional, Protocol

from farside.backends.settings import Parsers
from farside.model.errors import SpecError
from farside.model.text import items, text

WORKER = "farside-worker"  # The role that `farside provision` makes.


class Order(NamedTuple):
    name: str  # Unique, in lower case, and beginning with `farside-`.
    type: str
    region: str
    zone: str
    arch: str  # x86_64 or arm64.
    gpus: float
    attached: Optional[str]  # The accelerator type, where it is not part of the machine type.
    spot: bool
    disk: int  # Bytes, at least.
    lifetime: int  # Seconds. GCE enforces it; on EC2 the script must.
    script: str
    labels: Mapping[str, str]  # One is `farside`.

    @property
    def token(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, " ".join(map(str, self[:8]))))  # Name to spot.


class Instance(NamedTuple):
    name: str
    zone: str
    type: str
    state: str  # starting, running, ended, or stopped: its disk is still billed.
    labels: Mapping[str, str]
    launched: float
    preempted: bool = False
    why: str = ""


class Disk(NamedTuple):
    name: str
    zone: str
    size: int


class Step(NamedTuple):
    title: str
    document: dict[str, Any]
    apply: Callable[[], object]


class Provider(Protocol):
    """After `Unreachable` from `launch` a machine may exist. An error never means "gone".

    One that can be held to some zones also has `places`: the regions and zones that it may use.
    """

    SETTINGS: ClassVar[Parsers]
    name: str
    keeps_deadline: bool  # Whether the cloud itself ends a machine after its `lifetime`.
    has_cloud_init: bool  # Whether that runs the boot script, and holds up other services for it.
    lists_late: float  # Seconds for which a machine that was accepted may be missing from a list.

    @property
    def url(self) -> str: ...
    @property
    def regions(self) -> Sequence[str]: ...
    @property
    def facts(self) -> dict[str, str]: ...  # For `inside`; never a credential.
    def login_for(self, store: str) -> dict[str, str]: ...  # How a machine's role reaches it.
    def connect(self, api: str, region_or_version: str, /) -> Any: ...
    def zones(self, region: str, type: str, known: Sequence[str]) -> list[str]: ...
    def request(self, order: Order) -> dict[str, Any]: ...  # What `launch` sends.
    def launch(self, order: Order) -> None: ...
    def machines(self, labels: Mapping[str, str] = {}) -> list[Instance]: ...
    def elsewhere(self) -> Mapping[str, "Provider"]: ...  # By place, to list the other regions.
    def was_preempted(self, name: str, zone: str) -> bool: ...  # GCE lists no machine that ended.
    def destroy(self, machine: Instance) -> None: ...
    def console(self, machine: Instance) -> str: ...
    def stray_disks(self) -> list[Disk]: ...
    def delete_disk(self, disk: Disk) -> None: ...
    def put_secret(self, name: str, value: str) -> None: ...  # A name matches [\w-]+.
    def delete_secret(self, name: str) -> None: ...
    def default_store(self) -> str: ...
    def provisions(self, store: str) -> list[Step]: ...  # What is missing, in order.


def parsers(single: Sequence[str], lists: Sequence[str]) -> Parsers:
    return dict.fromkeys(single, text) | dict.fromkeys(lists, lambda v: [*map(text, items(v))])


def look_up(patterns: Mapping[str, str], said: str) -> str:
    return next((found for pattern, found in patterns.items() if re.search(pattern, said)), "")


def within(limit: int, setting: str, value: str) -> str:
    if (over := len(value.encode()) - limit) > 0:
        raise SpecError(f"Shorten `{setting}`: it is {over} bytes over this cloud's {limit}.")
    return value


def encode_secret(value: str, limit: int) -> str:
    """Text that the stores take: they refuse an empty value, and SSM one with `{{ }}`."""
    packed = zlib.compress(value.encode(errors="surrogateescape"))
    return within(limit, "secrets", base64.b64encode(packed).decode())
