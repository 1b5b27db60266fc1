"""What a submitter should know of a job before a machine is paid for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from farside.backends import reconcile
from farside.model.spec import JobSpec

_PRIVATE_REGISTRY = r"[\w.-]*(\.dkr[.-]ecr[\w.-]+|docker\.pkg\.dev|gcr\.io)/"


def detached_notes_on(spec: JobSpec) -> Iterator[str]:
    if spec.after:
        yield reconcile.NOTE
    if spec.retries:
        yield (
            "A retry that needs a new machine, as when its own is lost or has too little time "
            "left, gets it from this computer, and waits while that sleeps."
        )


def notes_on(spec: JobSpec, store: str) -> Iterator[str]:
    inside = f"{store.partition('?')[0]}/"
    for source in spec.inputs.values():
        if source.startswith(("s3://", "gs://")) and not f"{source}/".startswith(inside):
            yield (
                f"The machine reads {'/'.join(source.split('/')[:3])} with its own role, which "
                "`farside provision` lets read only the store. Unless the input is public, give "
                "the role that right."
            )
    if spec.image and re.match(_PRIVATE_REGISTRY, spec.image):
        yield (
            f"The machine has no login for {spec.image.partition('/')[0]}. Unless the image is "
            "public, let its role pull from there, and log in with the target's `setup`."
        )
    if spec.mounts:
        yield (
            "`mounts` are paths of the rented machine, which its image or the target's `setup` "
            "must make. To send files from here, use `inputs`."
        )
