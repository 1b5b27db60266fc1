"""What a cloud must do for farside to rent its machines. See docs/reference/backends.md."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from farside.backends.cloud.node.guest import Guest, PlainGuest
from farside.backends.settings import Parsers, parse_settings
from farside.model.errors import SpecError, TargetError

if TYPE_CHECKING:
    from farside.backends.cloud.providers.account import Finding, UserPolicy
    from farside.catalog.machines import Catalog

InstanceState = Literal["starting", "running", "stopped", "ended"]


class LaunchRequest(NamedTuple):
    """One machine to rent, or a group that keeps one machine.

    Only a provider that `has_groups` is sent a request that is `in_group`. Such a group has the
    request's name and labels, and each of its machines has those labels and runs the same script.
    It has at most one machine: it makes the next only once the last has ended, however that ended.
    It goes on until its `end_time`, or until `Guest.end`, `destroy` or `delete_group`.
    """

    name: str  # Unique, in lower case, and beginning with `farside-`.
    type: str
    region: str
    zone: str
    arch: str  # x86_64 or arm64.
    gpus: float
    attached: str | None  # The card to attach, where that is not part of the machine type.
    spot: bool
    disk: int  # Bytes, at least.
    lifetime: int  # Seconds. The script enforces it, unless the provider `keeps_deadline`.
    script: str  # For bash, to be run as root when the machine boots.
    labels: Mapping[str, str]  # One is `farside`.
    # Seconds since the epoch: `lifetime` after the order. A provider that `has_groups` has the
    # cloud end the machine then, and make no other. 0 in a request that 0.1.0 wrote down.
    end_time: float = 0
    max_price: float | None = None  # USD an hour for a spot machine, if it `limits_spot_price`.
    replaced: bool = False  # The cloud is to make another machine when this one has gone.
    # Seconds since the epoch. If it is set, `launch` leaves the group to wait for capacity or
    # quota. The cloud need not heed the time: a machine that comes later ends its group.
    wait_until: float | None = None
    other_zones: Sequence[str] = ()  # Of the same region, in which a group may also have its type.

    @property
    def in_group(self) -> bool:
        """Whether it asks for a group that keeps a machine. Its two reasons need the same group."""
        return self.replaced or self.wait_until is not None

    @property
    def token(self) -> str:
        """A UUID that is the same each time this request is sent."""
        identity = (
            self.name,
            self.type,
            self.region,
            self.zone,
            self.arch,
            self.gpus,
            self.attached,
            self.spot,
        )
        return str(uuid.uuid5(uuid.NAMESPACE_OID, " ".join(map(str, identity))))


class Instance(NamedTuple):
    """A machine, as the cloud lists it."""

    name: str  # As in its request. If that was `in_group`, any name by which `console` finds it.
    zone: str
    type: str
    state: InstanceState  # One that is stopped is still billed, at least for its disk.
    labels: Mapping[str, str]
    launched: float  # Seconds since the epoch.
    preempted: bool = False
    why: str = ""  # The cloud's reason for its state.
    group: str = ""  # The name of its request, if a group has made it.


class MachineGroup(NamedTuple):
    """What a cloud keeps for one request beside machines: a group, its template, or both.

    A provider may also use a group to hold the deadline of a request that is not `in_group`. That
    one must never make a second machine.
    """

    name: str  # As in its request.
    region: str
    labels: Mapping[str, str]  # As in its request.
    created: float  # Seconds since the epoch.
    active: bool  # It has a machine, or may yet make one. Not so past its end, or a lone template.
    why: str = ""  # The cloud's last reason for failing to make a machine, if it has none.


class Disk(NamedTuple):
    """A disk that farside has labelled, and that is on no machine."""

    name: str
    zone: str
    size: int


class ProvisionStep(NamedTuple):
    """One thing for `farside provision` to create."""

    title: str
    document: dict[str, Any]  # What the user is shown before agreeing.
    apply: Callable[[], object]  # It is repeated for some minutes while it raises `NotYetInEffect`.
    # What else the account lacks is known only after this, so `provision_steps` is asked again.
    leads_to_more: bool = False


class Provider(ABC):
    """A cloud's API, for one account. The methods that are not abstract suit a plain cloud.

    Every method must be safe to repeat, from any thread or process. It raises `Unreachable` if the
    cloud did not answer, and `TargetError` if it refused. An error must never pass for "gone".
    """

    title: ClassVar[str]  # The cloud's name in messages.
    # The parsers of its own settings. A job's URL keeps what they give, as text or as a list of
    # texts, so each must accept that again. None may be a credential.
    SETTINGS: ClassVar[Parsers] = {}
    login_variables: ClassVar[Sequence[str]] = ()  # The environment's, that choose an account.

    guest: ClassVar[type[Guest]] = PlainGuest  # The part that runs on the machine.
    keeps_deadline: ClassVar[bool] = False  # The cloud itself ends a machine after its `lifetime`.
    # It takes requests that are `in_group`, and ends all machines by their `end_time`. It then has
    # `groups` and `delete_group`. Unless it `keeps_deadline`, the script's timer stays too.
    has_groups: ClassVar[bool] = False
    deadline_needs_group: ClassVar[bool] = True  # Then any request may leave one to be deleted.
    has_cloud_init: ClassVar[bool] = True  # That runs the script, and holds up services for it.
    listing_delay: ClassVar[float] = 0  # Seconds for which a new machine may be missing from lists.
    spot_notice: ClassVar[float] = 30  # Seconds from its warning until it takes a machine back.
    limits_spot_price: ClassVar[bool] = False  # It never bills more than a request's `max_price`.

    has_secret_store: ClassVar[bool] = False
    secret_library: ClassVar[str | None] = None  # A package for the guest's `secret` alone.
    can_provision: ClassVar[bool] = False

    def __init__(self, location: str, settings: Mapping[str, object]) -> None:
        """Check what follows `SCHEME://` in the URL, and the settings. Connect to nothing."""
        self.location = location
        self.settings = parse_settings(f"The {self.title} target", self.SETTINGS, settings)

    @property
    def full_location(self) -> str:
        """The location with any defaults filled in, by which a later client finds the machines."""
        return self.location

    # Choosing a machine.

    @abstractmethod
    def catalog(self, cache: str) -> Catalog:
        """The machine types that the target may use, with their prices.

        It is called at each look at a job that waits. `cache` is a folder for `cached_catalog`.
        """

    def extras_price(self, region: str, *, disk: int, has_gpus: bool, spot: bool) -> float:
        """USD an hour for what a machine needs and its price leaves out: its disk, its address."""
        return 0

    def zones(self, region: str, type: str, known: Sequence[str]) -> list[str]:
        """The zones in which to try for a type, in order. `known` are those in the catalog."""
        return list(known) or [region]

    # Renting.

    def request_body(self, request: LaunchRequest) -> dict[str, Any]:
        """What `launch` would send, for `farside plan` to print. It creates nothing."""
        return request._asdict()

    @abstractmethod
    def launch(self, request: LaunchRequest) -> None:
        """Rent a machine with the request's name and labels, unless that was done already.

        After `Unreachable` it may exist, and the request is sent again. Any other error must mean
        that it does not. Raise `Shortage` to have another zone, type or region tried.

        The same holds for a group: return once the cloud has granted its first machine, and delete
        the group and its template before raising a refusal. With `wait_until`, return as soon as
        the group exists, and raise no `Shortage`. Sent again, a request makes no second group.
        """

    @abstractmethod
    def instances(self, labels: Mapping[str, str]) -> list[Instance]:
        """The machines that have the label `farside`, and all of `labels`.

        One that has ended may be left out.
        """

    @abstractmethod
    def destroy(self, instance: Instance) -> None:
        """End the machine of this name and zone, with its disk. Succeeds if there is none.

        Any group that has made it is deleted too, so that no other machine follows.
        """

    def groups(self, labels: Mapping[str, str]) -> list[MachineGroup]:
        """The groups and templates that have the label `farside`, and all of `labels`.

        There is one for each name. One of which nothing is left to delete may be left out.
        """
        return []

    def delete_group(self, name: str, region: str) -> None:  # noqa: B027
        """Delete the group of this name, with its machine, disk and template, or what is left.

        Succeeds if there is nothing. Once it returns, the group makes no further machine.
        """

    def was_preempted(self, name: str, zone: str) -> bool:
        """Whether the cloud took back a machine that it no longer lists."""
        return False

    def console(self, instance: Instance) -> str:
        """The last that a machine has printed, which tells why one never reached the bucket."""
        return ""

    # What the boot script tells a machine. Anyone who can see the machine can read it.

    @property
    def guest_settings(self) -> Mapping[str, str]:
        """What the `guest` is made with. Never a credential."""
        return {}

    def store_login(self, store: str) -> Mapping[str, str]:
        """Options for obstore, by which a machine's role reaches the store. Never a credential."""
        return {}

    # Secrets, if it `has_secret_store`.

    def put_secret(self, name: str, value: str) -> None:
        """Store a value for the guest to read. A name has letters, digits, `_` and `-`."""
        raise TargetError(f"{self.title} has no secret store.")

    def delete_secret(self, name: str) -> None:  # noqa: B027
        """Succeeds if there is none."""

    # Setting up an account.

    def default_store(self) -> str:
        """The URL of the bucket for a target that has no `store`."""
        raise TargetError(
            f"{self.title} has no default bucket; give the target a `store`, such as s3://BUCKET."
        )

    def provision_steps(self, store: str) -> list[ProvisionStep]:
        """What the account still lacks, in the order in which to make it, if it `can_provision`."""
        return []

    def check_account(self, store: str, request: LaunchRequest | None) -> list[Finding]:
        """Check the user's rights, the network and the GPU quota. It rents nothing.

        `store` may have a query. `request` is what a job with no options would send, for a dry
        run; it is None if the catalog cannot be read. `doctor` prints the `user_policy` beside a
        finding on "rights" that is not "ok".
        """
        return []

    def user_policy(self, store: str) -> UserPolicy | None:
        """The least rights with which a person can run, follow and remove jobs."""
        return None

    def check_owner(self, store: str) -> None:  # noqa: B027
        """Raise `TargetError` if the `default_store` exists and is another account's.

        Anyone can take a bucket's name, and a machine runs what it finds in the bucket as root.
        """

    # For `farside gc`.

    @property
    def regions(self) -> Sequence[str]:
        """The regions that `instances`, `groups` and `stray_disks` cover, for messages."""
        return [self.location]

    def elsewhere(self) -> Mapping[str, Provider]:
        """Providers that cover all the other regions, by the names of their places."""
        return {}

    def stray_disks(self) -> list[Disk]:
        """The disks that have the label `farside`, and that are on no machine."""
        return []

    def delete_disk(self, disk: Disk) -> None:
        """Delete one of the `stray_disks`. Succeeds if it is already gone."""
        raise TargetError(f"farside cannot delete a disk of {self.title}.")


def check_size(value: str, limit: int, setting: str) -> None:
    """Refuse a value of more than `limit` bytes, naming the setting that made it so long."""
    excess = len(value.encode()) - limit
    if excess > 0:
        raise SpecError(f"Shorten `{setting}`: it is {excess} bytes over this cloud's {limit}.")
