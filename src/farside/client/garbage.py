"""What `farside gc` would delete: ended jobs past a limit, and then all that nothing uses."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from farside.backends.api import Garbage
from farside.backends.host import garbage as host_garbage
from farside.client.console import say
from farside.client.handle import Handle, by_backend, statuses
from farside.client.removal import (
    Removal,
    driver_of,
    is_driver,
    readable_handles,
    seconds_since_end,
    users_of,
)
from farside.client.targets import Target, named_targets
from farside.model.debug_log import debug
from farside.model.errors import Error, Unreachable
from farside.model.units import format_duration, format_size
from farside.node.garbage import collection
from farside.node.garbage.sizes import segment_sizes, size_without_segments
from farside.pack.runtime_bundle import runtime_bundle_key
from farside.state.discovered import is_discovered
from farside.state.home import Home
from farside.state.job_index import RECORD_ERRORS, JobStore

_HERE = "this machine"


class _EndedUnit(NamedTuple):
    """Ended jobs that are deleted together: a sweep, a group, or a job that is in neither."""

    age: float  # Seconds since the last of them ended.
    ids: list[str]


def _ended_units(handles: Sequence[Handle], ages: Mapping[str, float]) -> list[_EndedUnit]:
    """The units whose jobs all have an age, the oldest first."""
    drivers = {handle.id for handle in handles if is_driver(handle)}
    members: dict[str, list[str]] = {}
    for handle in handles:
        driver = driver_of(handle)
        sweep = driver if driver in drivers else None  # A trial may outlive its driver.
        unit_id = sweep or handle.record.group or handle.id
        members.setdefault(unit_id, []).append(handle.id)

    units = []
    for ids in members.values():
        if all(id in ages for id in ids):
            units.append(_EndedUnit(age=min(ages[id] for id in ids), ids=ids))
    return sorted(units, reverse=True)


def _is_needed(unit: _EndedUnit, users: Mapping[str, list[Handle]], deleted: set[str]) -> bool:
    """Whether a job outside the unit needs one of its jobs, and is not to be `deleted` itself."""
    user_ids = {user.id for id in unit.ids for user in users.get(id, ())}
    return bool(user_ids.difference(unit.ids) - deleted)


def past_limits(
    handles: Sequence[Handle],
    ages: Mapping[str, float],
    sizes: Mapping[str, int],
    *,
    max_age: float,
    max_size: float,
) -> list[str]:
    """The jobs to delete so that the rest are within both limits, the oldest first.

    Only jobs that are in `ages` may go, and none that a remaining job needs. A sweep or group goes
    whole or not at all.
    """
    units = _ended_units(handles, ages)
    users = users_of(handles)
    size_left = sum(sizes.values())
    deleted: set[str] = set()
    look_again = True
    while look_again:
        look_again = False
        for unit in units:
            if deleted.issuperset(unit.ids):
                continue
            is_past_a_limit = size_left > max_size or unit.age >= max_age
            if is_past_a_limit and not _is_needed(unit, users, deleted):
                deleted.update(unit.ids)
                size_left -= sum(sizes[id] for id in unit.ids)
                look_again = True  # An older unit may have been kept only for this one.
    return [id for unit in units for id in unit.ids if id in deleted]


def _identity(found: Garbage) -> tuple[str, str, str]:
    """What is equal for one thing that several targets have found."""
    return found.kind, found.name, found.place


def _configured_targets() -> list[Target]:
    """The targets that a config file says something about, unlike the bare built-in ones."""
    return [target for name, target in named_targets().items() if target != Target(name, name)]


class GarbageCollector:
    """One run of `farside gc`. It finds what may be deleted, and its caller deletes that.

    Beyond this machine it looks only at `targets`; with none, at the clouds that are configured.
    """

    def __init__(self, home: Home, targets: Sequence[Target], removal: Removal) -> None:
        self._home = home
        self._targets = targets
        self._removal = removal
        self._unreachable_urls: set[str] = set()
        self.failed = False  # Whether a place that had to be cleaned could not be.

    @contextlib.contextmanager
    def reporting_errors(self, *, needed: bool = True) -> Iterator[None]:
        """Report an error and go on, so that one place's trouble spares no other its cleaning.

        If the work was `needed`, the collection as a whole has then failed.
        """
        try:
            yield
        except (Error, OSError) as problem:
            say(str(problem))
            if needed:
                self.failed = True

    def find(self, age: float = math.inf, size: float = math.inf) -> list[Garbage]:
        """All that may be deleted, in the order in which to delete it.

        That includes the jobs that ended at least `age` seconds ago, and as many of the oldest as
        must go for the rest to fit in `size` bytes.
        """
        has_limit = age < math.inf or size < math.inf
        jobs = self._old_jobs(max_age=age, max_size=size) if has_limit else []
        job_ids = [job.name for job in jobs]
        found = self._billed_resources() + jobs
        own_ids = [id for id in job_ids if not self._is_discovered(id)]
        for target in self._targets:
            with self.reporting_errors():
                found.extend(target.backend(self._home).garbage(own_ids, say))
        with self.reporting_errors():
            found.extend(self._on_this_machine(job_ids))
        # Targets may share a host or a store.
        return list({_identity(each): each for each in found}.values())

    def _old_jobs(self, *, max_age: float, max_size: float) -> list[Garbage]:
        """The jobs that are past a limit. If targets are named, only theirs count."""
        handles = readable_handles(self._home, JobStore(self._home).newest())
        names = {target.name for target in self._targets}
        candidates = {
            handle.id: handle for handle in handles if not names or handle.record.target in names
        }
        ages, sizes = self._ages_and_sizes(list(candidates.values()))
        # It is given all jobs: those of other targets stay, and so does what they need.
        old_ids = past_limits(handles, ages, sizes, max_age=max_age, max_size=max_size)
        size_left = sum(sizes.values()) - sum(sizes[id] for id in old_ids)
        if size_left > max_size:
            say(f"{format_size(size_left)} of jobs stay: they have not ended, or others need them")
        return [self._as_garbage(candidates[id], ages[id], sizes[id]) for id in old_ids]

    def _ages_and_sizes(self, handles: Sequence[Handle]) -> tuple[dict[str, float], dict[str, int]]:
        """By id, the seconds since each job that is known to have ended did, and each job's bytes.

        The jobs come newest first. What one has on its target counts only if targets are named.
        """
        ages: dict[str, float] = {}
        in_segments = segment_sizes(self._home, [handle.id for handle in handles])
        sizes = {
            id: size + size_without_segments(self._home.job(id).path)
            for id, size in in_segments.items()
        }
        for backend, batch in by_backend(handles).items():
            # Each of the two gains a whole batch or nothing, so a batch with an error stays.
            with self.reporting_errors(), contextlib.suppress(*RECORD_ERRORS):
                batch_ages = {
                    handle.id: seconds_since_end(handle, status)
                    for handle, status in zip(batch, statuses(batch))
                    if status.state.final
                }
                if self._targets:
                    ids = [job.id for job in batch if not self._is_discovered(job.id)]
                    sizes_there = {id: backend.size_of(id) for id in ids}
                    for id, size in sizes_there.items():
                        if size:  # The target has the job's files, and so its segments.
                            sizes[id] += size + in_segments[id]
                ages.update(batch_ages)
        return ages, sizes

    def _as_garbage(self, job: Handle, age: float, size: int) -> Garbage:
        shown_age = format_duration(max(1, round(age)))
        about = f"{job.record.name}, ended {shown_age} ago"
        if self._is_discovered(job.id):
            about += "; only this computer's copy"
        return Garbage(
            kind="job",
            name=job.id,
            place=job.record.target,
            about=about,
            size=size,
            delete=partial(self._delete_job, job),
        )

    def _is_discovered(self, job: str) -> bool:
        return is_discovered(self._home.job(job))

    def _delete_job(self, job: Handle) -> bool:
        """Remove a job unless it has come into use, and say whether it is gone.

        A target that could not be reached for one job is not tried for the others.
        """
        store = JobStore(self._home)
        url = job.record.url
        if store.exists(job.id) and url not in self._unreachable_urls:
            try:
                if self._removal.in_use([job]):
                    debug(f"keeping job {job.id}: it has come into use")
                elif self._is_discovered(job.id):  # Its submitter may have other limits.
                    self._removal.forget(job.id)
                else:
                    self._removal.remove([job.id])
            except Unreachable:
                self._unreachable_urls.add(url)
                raise
        return not store.exists(job.id)

    def _billed_resources(self) -> list[Garbage]:
        """What costs money. Trouble with a target that was not named is no failure."""
        configured = _configured_targets()
        found: dict[tuple[str, str, str], Garbage] = {}
        for target in self._targets or configured:
            backend = target.backend(self._home)
            with self.reporting_errors(needed=bool(self._targets)):
                for resource in backend.billed_resources(say):
                    # Of the targets that find one resource, take the word of one that knows more.
                    earlier = found.get(_identity(resource))
                    if earlier is None or resource.stray or not earlier.known:
                        found[_identity(resource)] = resource
        return list(found.values())

    def _on_this_machine(self, without: Sequence[str]) -> list[Garbage]:
        """The containers and files that nothing needs, once the jobs `without` are removed."""
        runtime_bundle = runtime_bundle_key()
        survey = collection.survey(self._home, runtime_bundle, without)
        strays = host_garbage.stray_containers(self._home)
        collect = partial(collection.collect, self._home, runtime_bundle)
        return [
            *host_garbage.containers(_HERE, strays, host_garbage.remove_container),
            *host_garbage.in_home(_HERE, survey, collect, say),
        ]
