"""Whether this machine can give a job its `mounts`."""

from __future__ import annotations

import os

from farside.model.attachments import Mount
from farside.model.errors import SpecError, Unsatisfiable
from farside.model.spec import JobSpec


def check_mounts(spec: JobSpec) -> None:
    for source, _, _ in map(Mount.of, spec.mounts.items()):
        if not os.path.exists(source):
            raise SpecError(f"mounts: there is nothing at {source} on the target.")


def check_links(spec: JobSpec) -> None:
    """Without a container, a mount is a link in the job's copy."""
    check_mounts(spec)
    for source, target, read_only in map(Mount.of, spec.mounts.items()):
        if read_only or (target != source and os.path.isabs(target)):
            raise Unsatisfiable(
                f"mounts: with no `image`, {source} can only be linked into the job's directory, "
                "and not read-only; write SOURCE or SOURCE:NAME."
            )
