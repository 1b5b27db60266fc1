"""Whether this machine can give a job its `mounts`."""

from __future__ import annotations

import os

from farside.model.attachments import Mount
from farside.model.errors import SpecError, Unsatisfiable
from farside.model.spec import JobSpec


def check_mounts(spec: JobSpec) -> None:
    """Refuse a mount whose source is not on this machine."""
    for mount in map(Mount.of, spec.mounts.items()):
        if not os.path.exists(mount.source):
            raise SpecError(f"mounts: there is nothing at {mount.source} on the target.")


def check_links(spec: JobSpec) -> None:
    """Check the mounts of a job with no container, where each is a link in the job's copy."""
    check_mounts(spec)
    for mount in map(Mount.of, spec.mounts.items()):
        is_at_another_path = mount.target != mount.source and os.path.isabs(mount.target)
        if mount.read_only or is_at_another_path:
            raise Unsatisfiable(
                f"mounts: with no `image`, {mount.source} can only be linked into the job's "
                "directory, and not read-only; write SOURCE or SOURCE:NAME."
            )
