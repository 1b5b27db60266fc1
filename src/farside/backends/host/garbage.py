"""What a backend's `garbage` finds for `farside gc`: in a state folder, a store or a daemon."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from farside.backends.api import Garbage, Say
from farside.backends.sync.node.artifacts import DELIVERY_NEEDS, NEEDS, gc_lock_in
from farside.model.debug_log import debug
from farside.model.errors import TargetError
from farside.node.garbage.collection import Survey
from farside.node.garbage.in_use import queue_entries_in
from farside.node.isolation import docker_cli
from farside.state.home import Home
from farside.state.staging_spec import Engine

if TYPE_CHECKING:
    from farside.state.object_store import Store

# Deletes those of the given names that are still unused, and returns them.
Collect = Callable[[list[str]], Collection[str]]

# The objects of a store that jobs share. Nothing with another name is deleted there.
_SHARED_FOLDERS = ("blobs", "kits")
_SHARED_KEY = r"(blobs/[0-9a-f]{64}(\.zip)?|kits/[0-9a-f]{24}\.zip)"

_ENGINES = ("docker", "podman")
_CONTAINER_NAME = r"farside-(?P<job>[\w.]+)-\d+"

_DESCRIPTIONS = {
    "blobs": "of code and data that no job has",
    "environments": "that no job has, or uv's cache",
    "kits": "of another version of farside",
    "inputs": "that no job has",
    "layers": "of built images",
    "images": "that no job has",
    "drafts": "half sent or half removed",
    "records": "of jobs that are gone",
}


def _garbage_by_kind(place: str, survey: Survey, collect: Collect) -> list[Garbage]:
    """One item for each kind in a survey. Deleting the first of them deletes them all."""

    @cache
    def collect_once() -> set[str]:
        everything = [name for names in survey.names.values() for name in names]
        return set(collect(everything))

    def delete(kind: str) -> bool:
        deleted = collect_once()
        return any(name in deleted for name in survey.names[kind])

    return [
        Garbage(
            kind=kind,
            name="",
            place=place,
            about=f"{len(names)} {_DESCRIPTIONS[kind]}",
            size=survey.sizes[kind],
            delete=partial(delete, kind),
        )
        for kind, names in survey.names.items()
    ]


def in_home(place: str, found: Survey, collect: Collect, say: Say) -> list[Garbage]:
    """The garbage in the survey of a state folder. The user is told what has to stay."""
    for note in found.notes:
        say(f"{place}: {note}")
    return _garbage_by_kind(place, found, collect)


def in_store(
    store: Store, place: str, runtime_bundle: str, without: Collection[str]
) -> list[Garbage]:
    """The objects of a store that nothing needs, once the jobs `without` have been removed."""
    collector = _StoreCollector(store, place, runtime_bundle)
    return _garbage_by_kind(place, collector.survey(without), collector.collect)


class _StoreCollector:
    """Finds and deletes a store's unused objects.

    Several submitters may share a store, so the store itself says what is needed: each job there
    has a list.
    """

    def __init__(self, store: Store, place: str, runtime_bundle: str) -> None:
        self._store = store
        self._place = place
        self._runtime_bundle = runtime_bundle
        self._needs: dict[str, list[str]] = {}  # By key, the lists that have been read.

    def survey(self, without: Collection[str]) -> Survey:
        survey = Survey(names={}, sizes={}, notes=[])
        for key, size in self._unused(without).items():
            kind = key.partition("/")[0]
            survey.names.setdefault(kind, []).append(key)
            survey.sizes[kind] = survey.sizes.get(kind, 0) + size
        return survey

    def collect(self, agreed: list[str]) -> Collection[str]:
        """Delete those of the agreed objects that are still unused, and return their keys."""
        lock = gc_lock_in(self._store, self._place)
        with lock.collecting() as check_in_time:
            to_delete = self._unused(without=()).keys() & agreed
            for key in to_delete:
                check_in_time()
                debug(f"deleting {key} from {self._place}, since no job there needs it")
                self._store.delete(key)
        for mark in lock.marks():
            if not mark.live:
                lock.drop(mark.name)
        return to_delete

    def _unused(self, without: Collection[str]) -> dict[str, int]:
        """The size of each shared object that no job needs, other than the jobs `without`."""
        sizes = {}
        for folder in _SHARED_FOLDERS:
            for name, size in self._store.sizes(folder).items():
                sizes[f"{folder}/{name}"] = size

        used = {f"kits/{self._runtime_bundle}.zip"}
        for name in self._store.sizes("jobs"):
            job, _, file = name.partition("/")
            if file in (NEEDS, DELIVERY_NEEDS) and job not in without:
                used.update(self._needs_in(f"jobs/{name}"))

        return {
            key: size
            for key, size in sizes.items()
            if re.fullmatch(_SHARED_KEY, key) and key not in used
        }

    def _needs_in(self, key: str) -> list[str]:
        """The keys of the shared objects that one of a job's lists names."""
        if key not in self._needs:
            try:
                self._needs[key] = list(json.loads(self._store.read(key) or "[]"))
            except (ValueError, TypeError):
                raise TargetError(f"{key} in {self._place} is damaged; remove that job.") from None
        return self._needs[key]


class StrayContainer(NamedTuple):
    """A container whose job has ended."""

    program: str  # Its engine's.
    name: str


def stray_containers(home: Home) -> list[StrayContainer]:
    """The containers that this home's ended jobs have left."""
    if not os.path.isdir(f"{home.path}/caches"):  # It has never had a container.
        return []
    strays = {}  # By name, since both programs may lead to one engine.
    for program in _ENGINES:
        if not shutil.which(program):
            continue
        try:
            names = _container_names(program, home)
        except TargetError:  # With no daemon, nothing is running.
            continue
        # Read only after the listing, since a container is made after its job's queue entry.
        unfinished = queue_entries_in(home)
        for name in names:
            found = re.fullmatch(_CONTAINER_NAME, name)
            if found and found["job"] not in unfinished:
                strays[name] = StrayContainer(program, name)
    return list(strays.values())


def _container_names(program: str, home: Home) -> list[str]:
    """The names of all of a home's containers, running or not."""
    debug(f"running {program} ps")
    of_this_home = f"--filter=label={docker_cli.owner_label(home.path)}"
    engine = Engine(program, image="")
    reply = docker_cli.run_engine(engine, "ps", "--all", of_this_home, "--format={{.Names}}")
    return reply.stdout.split()


def remove_container(program: str, name: str) -> bool:
    """End and delete a container. Returns True, as `Garbage.delete` does for what has gone."""
    debug(f"running {program} rm for {name}, since its job has ended")
    docker_cli.remove(Engine(program, image=""), name)
    return True


def containers(
    place: str, found: Collection[StrayContainer], remove: Callable[[str, str], bool]
) -> list[Garbage]:
    """Stray containers as garbage. `remove` calls `remove_container` on their machine."""
    return [
        Garbage(
            kind="container",
            name=container.name,
            place=place,
            about="its job has ended",
            size=0,
            delete=partial(remove, container.program, container.name),
        )
        for container in found
    ]
