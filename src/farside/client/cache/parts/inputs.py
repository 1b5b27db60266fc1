"""The parts of the work that are its `inputs` and `mounts`, each by its contents."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from farside.backends import registry
from farside.client.cache.parts.digests import CannotTell, Part, digest
from farside.model.attachments import Mount, is_remote, job_reference
from farside.model.errors import Error
from farside.state.cache_index import step_id
from farside.state.disk_full import is_full
from farside.state.groups import has_group, read_group
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.client.settled_options import SettledOptions


def input_parts(settled: SettledOptions) -> Iterator[Part]:
    for name, source in settled.spec.inputs.items():
        yield f"input {name}", digest(_identity(settled.home, name, source))


def mounted_paths(settled: SettledOptions) -> set[str]:
    """The sources of a job's mounts. Raises `CannotTell` for one that only its target can read."""
    sources = {Mount.of(entry).source for entry in settled.spec.mounts.items()}
    for source in sorted(sources):
        kind = registry.backend_class(settled.target.url)
        is_here = kind and kind.capabilities.is_this_machine and os.path.isabs(source)
        if not is_here:
            raise CannotTell(
                f"what the mount {source} has on {settled.target.name} cannot be seen from here; "
                "give that data in `inputs`"
            )
    return set(map(os.path.normpath, sources))


def _identity(home: Home, name: str, source: str) -> object:
    """Plain data that changes whenever what a source gives does."""
    if job_and_path := job_reference(source):
        id, path = job_and_path
        # The same jobs make a new group each time.
        jobs = read_group(home, id).jobs if has_group(home, id) else [id]
        return [step_id(home, job) for job in jobs], path
    if is_remote(source):
        return _remote_version(name, source)
    from farside.node.staging.inputs.local import describe

    try:
        listing, _ = describe(home, source, progress=lambda _: None)
    except OSError as problem:
        if is_full(problem):  # The state folder has no room for the input's listing.
            raise
        raise CannotTell(f"the input {name} cannot be read ({problem.strerror})") from None
    return listing


def _remote_version(name: str, source: str) -> object:
    from farside.node.staging.inputs.fetch import version_of

    try:
        version = version_of(source)
    except (Error, ImportError, OSError, ValueError):  # Its text may quote a signed URL.
        raise CannotTell(f"the source of the input {name} did not answer this machine") from None
    if version is None:
        raise CannotTell(
            f"the server of the input {name} tells no version of it; add #sha256=… to its URL"
        )
    return version
