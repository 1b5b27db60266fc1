"""What a backend's `garbage` finds for `farside gc`: in a state folder, a store or a daemon."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

from farside.backends.api import Garbage
from farside.backends.sync.node.artifacts import NEEDS, gc_lock_in
from farside.model.errors import TargetError
from farside.node.garbage import Survey, queue_entries_in
from farside.node.isolation import docker_cli
from farside.state.home import Home
from farside.state.staging_spec import Engine

if TYPE_CHECKING:
    from farside.state.object_store import Store

Say = Callable[[str], object]

_SHARED = r"(blobs/[0-9a-f]{64}(\.zip)?|kits/[0-9a-f]{24}\.zip)"
_ABOUT = {
    "blobs": "of code and data that no job has",
    "environments": "that no job has, or uv's cache",
    "kits": "of another version of farside",
    "inputs": "that no job has",
    "layers": "of built images",
    "images": "that no job has",
    "drafts": "half sent or half removed",
    "records": "of jobs that are gone",
}


def _heaps(
    place: str, found: Survey, collect: Callable[[list[str]], Collection[str]]
) -> Iterator[Garbage]:
    """One for each kind. All of a place's go together, with the first that is deleted."""
    gone = cache(lambda: set(collect([name for names in found.names.values() for name in names])))

    def delete(kind: str) -> bool:
        return not gone().isdisjoint(found.names[kind])

    for kind, names in found.names.items():
        about = f"{len(names)} {_ABOUT[kind]}"
        yield Garbage(kind, "", place, about, found.sizes[kind], partial(delete, kind))


def in_home(
    place: str, found: Survey, collect: Callable[[list[str]], Collection[str]], say: Say
) -> list[Garbage]:
    for note in found.notes:
        say(f"{place}: {note}")
    return list(_heaps(place, found, collect))


def in_store(
    store: Store, place: str, runtime_bundle: str, without: Collection[str]
) -> list[Garbage]:
    """It may be shared, so the store itself says what is needed: each job there has a list."""

    @cache
    def needs(name: str) -> list[str]:
        try:
            return list(json.loads(store.read(f"jobs/{name}") or "[]"))
        except (ValueError, TypeError):
            raise TargetError(f"jobs/{name} in {place} is damaged; remove that job.") from None

    def unused(without: Collection[str]) -> dict[str, int]:
        there = {f"{top}/{n}": s for top in ("blobs", "kits") for n, s in store.sizes(top).items()}
        lists = (name for name in store.sizes("jobs") if name.partition("/")[2] == NEEDS)
        used = {key for n in lists if n.partition("/")[0] not in without for key in needs(n)}
        used.add(f"kits/{runtime_bundle}.zip")
        return {n: size for n, size in there.items() if re.fullmatch(_SHARED, n) and n not in used}

    def collect(agreed: list[str]) -> Collection[str]:
        marks = gc_lock_in(store, place)
        with marks.collecting() as check:
            for name in (doomed := unused(()).keys() & agreed):
                check()
                store.delete(name)
        for mark in (mark for mark in marks.marks() if not mark.live):
            marks.drop(mark.name)
        return doomed

    found = Survey({}, {}, [])
    for name, size in unused(without).items():
        found.names.setdefault(kind := name.partition("/")[0], []).append(name)
        found.sizes[kind] = found.sizes.get(kind, 0) + size
    return list(_heaps(place, found, collect))


def stray_containers(home: Home) -> list[tuple[str, str]]:
    """Those of this home's jobs that have ended, each with its engine's program."""
    if not os.path.isdir(f"{home.path}/caches"):  # It has never had one.
        return []
    found = []
    for program in filter(shutil.which, ("docker", "podman")):
        label = f"--filter=label={docker_cli.owner_label(home.path)}"
        try:
            reply = docker_cli.run_engine(
                Engine(program, ""), "ps", "--all", label, "--format={{.Names}}"
            )
        except TargetError:  # With no daemon, nothing is running.
            continue
        unended = queue_entries_in(
            home
        )  # Only now, since a container is made after its queue entry.
        for name in reply.stdout.split():
            job = re.fullmatch(r"farside-([\w.]+)-\d+", name)
            if job and job[1] not in unended:
                found.append((program, name))
    return list({name: (program, name) for program, name in found}.values())


def remove_container(program: str, name: str) -> bool:
    docker_cli.remove(Engine(program, ""), name)
    return True


def containers(
    place: str, found: Collection[tuple[str, str]], remove: Callable[[str, str], bool]
) -> list[Garbage]:
    return [
        Garbage("container", name, place, "its job has ended", 0, partial(remove, program, name))
        for program, name in found
    ]
