"""What a submitter should know of a job before a machine is paid for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from farside.backends.api import WATCHER_NOTE
from farside.backends.cloud.launch_request import is_replaced
from farside.backends.cloud.providers.base import Provider
from farside.backends.cloud.settings import CloudSettings
from farside.model.spec import JobSpec

_PRIVATE_REGISTRY = r"[\w.-]*(\.dkr[.-]ecr[\w.-]+|docker\.pkg\.dev|gcr\.io)/"


def detached_notes_on(spec: JobSpec, provider: Provider) -> Iterator[str]:
    """What of a job would wait while this computer sleeps."""
    if spec.after:
        yield WATCHER_NOTE
    if is_replaced(spec, 1, provider):
        yield (
            "The cloud replaces a preempted machine by itself. A retry that needs a larger one, or "
            "whose machine has hung, gets it from this computer, and waits while that sleeps."
        )
    elif spec.retries:
        yield (
            "A retry that needs a new machine, as when its own is lost or has too little time "
            "left, gets it from this computer, and waits while that sleeps."
        )


def notes_on(spec: JobSpec, settings: CloudSettings) -> Iterator[str]:
    """What a job needs that its machine may lack, which would show only once that is rented."""
    role = "its own role"
    if settings.provider.can_provision:
        role += ", which `farside provision` lets read only the store"
    for source in spec.inputs.values():
        is_in_bucket = source.startswith(("s3://", "gs://"))
        is_in_store = f"{source}/".startswith(f"{settings.bare_store_url}/")
        if is_in_bucket and not is_in_store:
            bucket_url = "/".join(source.split("/")[:3])
            yield (
                f"The machine reads {bucket_url} with {role}. Unless the input is public, give "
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
