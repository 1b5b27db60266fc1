"""Finds the machines and disks that carry farside's labels, by asking the cloud alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from farside.backends.api import Garbage
from farside.backends.cloud.launch_request import BOOT
from farside.backends.cloud.node.bucket_queue import BucketQueue
from farside.backends.cloud.providers.base import Instance, Provider
from farside.backends.cloud.settings import CloudSettings
from farside.model.errors import TargetError
from farside.model.units import format_size
from farside.state.bucket import bucket_at, with_region

T = TypeVar("T")


def _state(terms: CloudSettings, machine: Instance) -> tuple[str, bool | None]:
    """In words, and whether it is a stray."""
    if machine.state == "stopped":
        return "stopped, and its disk is billed", True
    if time.time() > float(machine.labels.get("deadline", "inf")) + BOOT:
        return "past its deadline", True
    try:
        heartbeat = BucketQueue(bucket_at(with_region(terms.store_url)), "").heartbeat(machine.name)
    except TargetError:
        heartbeat = None
    if not heartbeat:  # It may also be a colleague's, with another bucket.
        young = time.time() < machine.launched + BOOT
        return "starting" if young else "not known in this target's store", None
    if heartbeat.ended:
        return f"its worker has left ({heartbeat.ended})", True
    return f"running {', '.join(heartbeat.costs)}" if heartbeat.costs else "idle", False


def _deleted(delete: Callable[[T], None], thing: T) -> bool:
    delete(thing)
    return True


def _listed(terms: CloudSettings, provider: Provider) -> Iterator[Garbage]:
    for machine in (machine for machine in provider.machines() if machine.state != "ended"):
        state, stray = _state(terms, machine)
        about, delete = f"{machine.type}, {state}", partial(_deleted, provider.destroy, machine)
        known = stray is not None
        yield Garbage("machine", machine.name, machine.zone, about, 0, delete, bool(stray), known)
    for disk in provider.stray_disks():
        about = f"{format_size(disk.size)}, on no machine"
        delete = partial(_deleted, provider.delete_disk, disk)
        yield Garbage("disk", disk.name, disk.zone, about, 0, delete)


def labelled(terms: CloudSettings, say: Callable[[str], object]) -> Iterator[Garbage]:
    """A job may name regions of its own. An account's policy may close some of them to us."""

    def search(place: str, provider: Provider) -> list[Garbage]:
        try:
            return list(_listed(terms, provider))
        except TargetError as problem:
            say(f"{place} could not be searched: {problem}")
            return []

    yield from _listed(terms, terms.provider)
    try:
        others = terms.provider.elsewhere()
    except TargetError as problem:
        say(f"only {', '.join(terms.provider.regions)} could be searched: {problem}")
        return
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(search, others, others.values()):
            yield from found
