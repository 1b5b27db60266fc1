"""What the manifest, the pod and the submitter agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from farside.backends.sync.node.artifacts import StoredArtifact
from farside.model.environment import IndexOptions
from farside.model.notification import Recipients
from farside.model.units import MIB

TOP = "/farside-pod"
HOME = f"{TOP}/home"
PARCELS = f"{TOP}/parcels"  # From farside's Secrets.
ANNOTATIONS = f"{TOP}/about/annotations"
CLAIM = f"{TOP}/claim"  # A store that is one.
STORE_LOGIN = f"{TOP}/login"

# In the pod's home.
IDLE = f"{HOME}/idle"
FETCHING = f"{HOME}/fetching"  # Touched by a client that reads.

# In an attempt's folder: the manifest of what a client is to fetch.
OFFER = "offer.json"

# Beside 0, how the pod's process exits. The Job's failure policy reads these.
FAILED = 1
AGAIN = 75
GAVE_WAY = 76  # The job's other pods did not come, so this one is to be made again.
STOPPED = 143

CANCEL = "farside/cancel-"  # With a job's id, an annotation of its pod.
CARRIED = MIB  # Of result and files, how much goes through the pod's log.


def job_name(job: str, attempt: int = 1) -> str:
    """Of the Job for the attempts from this one on; and of the first, its Secret and Service."""
    return f"farside-{job}" + f"-{attempt}" * (attempt > 1)


class Order(NamedTuple):
    """All that a pod is told of one job. It holds secrets."""

    record: dict[str, Any]
    secrets: Mapping[str, str]
    indexes: IndexOptions
    umask: int
    terminals: Mapping[str, Sequence[int]]
    grace: float
    setup: str
    gpus: tuple[str, int]  # The vendor, and how many.
    most_memory: int
    mounts: Mapping[str, str]  # Where each relative one is mounted.
    environment: str | None = None  # The folder of one that is in the image.
    sent: Mapping[str, str] = {}
    store: str | None = None
    store_login: Mapping[str, str] = {}
    stored_artifacts: Sequence[StoredArtifact] = ()
    token: str = ""  # By which the pods of a job on several nodes know each other.
    delivered: bool = False  # Whether a client will bring its files once the pod runs.
    recipients: Recipients | None = None
    volume_size: int | None = None  # If its store is a volume of its own.
