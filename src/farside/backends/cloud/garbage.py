"""Finds the machines and disks that carry farside's labels, by asking the cloud alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from farside.backends.api import Litter
from farside.backends.cloud.launch_request import BOOT
from farside.backends.cloud.node.bucket_queue import Queue
from farside.backends.cloud.providers.base import Provider, Rented
from farside.backends.cloud.settings import Terms
from farside.model.errors import TargetError
from farside.model.units import format_size
from farside.state.bucket import bucket_at, located

T = TypeVar("T")


def _state(terms: Terms, machine: Rented) -> tuple[str, bool | None]:
    """In words, and whether it is a stray."""
    if machine.state == "stopped":
        return "stopped, and its disk is billed", True
    if time.time() > float(machine.labels.get("deadline", "inf")) + BOOT:
        return "past its deadline", True
    try:
        pulse = Queue(bucket_at(located(terms.store_url)), "").pulse(machine.name)
    except TargetError:
        pulse = None
    if not pulse:  # It may also be a colleague's, with another bucket.
        young = time.time() < machine.launched + BOOT
        return "starting" if young else "not known in this target's store", None
    if pulse.ended:
        return f"its worker has left ({pulse.ended})", True
    return f"running {', '.join(pulse.costs)}" if pulse.costs else "idle", False


def _deleted(delete: Callable[[T], None], thing: T) -> bool:
    delete(thing)
    return True


def _listed(terms: Terms, provider: Provider) -> Iterator[Litter]:
    for machine in (machine for machine in provider.machines() if machine.state != "ended"):
        state, stray = _state(terms, machine)
        about, delete = f"{machine.type}, {state}", partial(_deleted, provider.destroy, machine)
        known = stray is not None
        yield Litter("machine", machine.name, machine.zone, about, 0, delete, bool(stray), known)
    for disk in provider.stray_disks():
        about = f"{format_size(disk.size)}, on no machine"
        delete = partial(_deleted, provider.delete_disk, disk)
        yield Litter("disk", disk.name, disk.zone, about, 0, delete)


def labelled(terms: Terms, say: Callable[[str], object]) -> Iterator[Litter]:
    """A job may name regions of its own. An account's policy may close some of them to us."""

    def search(place: str, provider: Provider) -> list[Litter]:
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
