"""What `farside gc` would delete: ended jobs past a limit, and then all that nothing uses."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial

from farside.backends.api import Garbage
from farside.backends.host import garbage as host_garbage
from farside.client.console import say
from farside.client.handle import Handle, statuses
from farside.client.removal import (
    Removal,
    by_backend,
    driver_of,
    ended_for,
    is_driver,
    readable,
    users_of,
)
from farside.client.targets import Target, named_targets
from farside.model.errors import Error, Unreachable
from farside.model.units import format_duration, format_size
from farside.node import garbage
from farside.pack.runtime_bundle import runtime_bundle_key
from farside.state.home import Home
from farside.state.job_index import RECORD_ERRORS, JobStore

_HERE = "this machine"


def past_limits(
    handles: Sequence[Handle],
    ages: dict[str, float],
    sizes: dict[str, int],
    age: float,
    size: float,
) -> list[str]:
    """Of those that have `ages`, the oldest first. A sweep or group goes whole or not at all."""
    drivers = {handle.id for handle in handles if is_driver(handle)}
    units: dict[str | None, list[str]] = {}
    for handle in handles:
        sweep = driver_of(handle) if driver_of(handle) in drivers else None
        units.setdefault(sweep or handle.record.group or handle.id, []).append(handle.id)
    ended = (ids for ids in units.values() if all(id in ages for id in ids))
    left = sorted(((min(ages[id] for id in ids), ids) for ids in ended), reverse=True)
    users, total, doomed = users_of(handles), sum(sizes.values()), set[str]()
    while True:  # A job's turn may come only once those that need it have gone.
        before = len(doomed)
        for seconds, ids in (unit for unit in left if unit[1][0] not in doomed):
            others = {user.id for id in ids for user in users.get(id, ())}.difference(ids)
            if others <= doomed and (total > size or seconds >= age):
                doomed.update(ids)
                total -= sum(sizes[id] for id in ids)
        if len(doomed) == before:
            return [id for _, ids in left for id in ids if id in doomed]


class Collection:
    """Only `targets` are looked at beyond this machine, and the clouds that are configured."""

    def __init__(self, home: Home, targets: Sequence[Target], removal: Removal) -> None:
        self._home, self._targets, self._removal = home, targets, removal
        self.failed = False

    @contextlib.contextmanager
    def trying(self, *, needed: bool = True) -> Iterator[None]:
        """One place's trouble keeps no other from being cleaned."""
        try:
            yield
        except (Error, OSError) as problem:
            say(str(problem))
            self.failed |= needed

    def _jobs(self, age: float, size: float) -> list[Garbage]:
        home, names = self._home, {target.name for target in self._targets}
        handles = readable(home, JobStore(home).newest())
        theirs = {h.id: h for h in handles if not names or h.record.target in names}
        ages, sizes = dict[str, float](), {id: garbage.size_of(home.job(id).path) for id in theirs}
        for batch in by_backend(theirs.values()):
            with self.trying(), contextlib.suppress(*RECORD_ERRORS):
                seen = [(h, ended_for(h, status)) for h, status in zip(batch, statuses(batch))]
                if names:
                    sizes.update({h.id: sizes[h.id] + h.backend.size_of(h.id) for h in batch})
                ages.update({handle.id: seconds for handle, seconds in seen if seconds >= 0})
        # Those of other targets stay, and so does what they need.
        doomed = past_limits(handles, ages, sizes, age, size)
        if (rest := sum(sizes.values()) - sum(sizes[id] for id in doomed)) > size:
            say(f"{format_size(rest)} of jobs stay: they have not ended, or others need them")

        silent: set[str] = set()

        def delete(id: str) -> bool:
            try:
                there = JobStore(home).exists(id) and theirs[id].record.url not in silent
                if there and not self._removal.in_use([theirs[id]]):
                    self._removal.remove([id])
            except Unreachable:
                silent.add(theirs[id].record.url)
                raise
            return not JobStore(home).exists(id)

        return [
            Garbage("job", id, job.target, about, sizes[id], partial(delete, id))
            for id in doomed
            for job in [theirs[id].record]
            for about in [f"{job.name}, ended {format_duration(max(1, round(ages[id])))} ago"]
        ]

    def _here(self, without: Sequence[str]) -> list[Garbage]:
        home, runtime_bundle = self._home, runtime_bundle_key()
        found = garbage.survey(home, runtime_bundle, without)
        return [
            *host_garbage.containers(
                _HERE, host_garbage.stray_containers(home), host_garbage.remove_container
            ),
            *host_garbage.in_home(
                _HERE, found, partial(garbage.collect, home, runtime_bundle), say
            ),
        ]

    def _rented(self) -> list[Garbage]:
        configured = [target for n, target in named_targets().items() if target != Target(n, n)]
        found: dict[object, Garbage] = {}
        for target in self._targets or configured:
            backend = target.backend(self._home)
            with self.trying(needed=bool(self._targets)):
                for each in backend.billed_resources(say):
                    if each[:3] not in found or each.stray or not found[each[:3]].known:
                        found[each[:3]] = each
        return list(found.values())

    def find(self, age: float = math.inf, size: float = math.inf) -> list[Garbage]:
        """In the order in which to delete them."""
        jobs = self._jobs(age, size) if min(age, size) < math.inf else []
        found, without = self._rented() + jobs, [job.name for job in jobs]
        for target in self._targets:
            with self.trying():
                found.extend(target.backend(self._home).garbage(without, say))
        with self.trying():
            found += self._here(without)
        # Targets may share a host or a store.
        return list({each[:3]: each for each in found}.values())
