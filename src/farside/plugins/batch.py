"""What a batch scheduler is written with. It needs only the standard library."""

from farside.backends.api import Machine
from farside.backends.batch.node.scheduler import (
    Batch,
    BatchRequest,
    BatchScheduler,
    ListedJob,
    Phase,
    QueueFull,
)
from farside.model import endings
from farside.model.errors import SpecError, TargetError, Unreachable, Unsatisfiable
from farside.model.policy import default_cpus, default_memory
from farside.model.spec import JobSpec
from farside.model.status import Status

__all__ = [
    "Batch",
    "BatchRequest",
    "BatchScheduler",
    "JobSpec",
    "ListedJob",
    "Machine",
    "Phase",
    "QueueFull",
    "SpecError",
    "Status",
    "TargetError",
    "Unreachable",
    "Unsatisfiable",
    "default_cpus",
    "default_memory",
    "endings",
]
