"""What a whole new kind of target is written with."""

from farside.backends.api import (
    Backend,
    Capabilities,
    ExecCommand,
    Garbage,
    HealthReport,
    Machine,
    Offer,
    Request,
    SetupResources,
    Watch,
)
from farside.model.presence import Absent, Active, Presence, Waiting
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec
from farside.node.runner.launch import SubmitContext
from farside.state.home import Home

__all__ = [
    "Absent",
    "Active",
    "Backend",
    "Capabilities",
    "Destination",
    "ExecCommand",
    "Garbage",
    "HealthReport",
    "Home",
    "JobSpec",
    "Machine",
    "Offer",
    "Presence",
    "Record",
    "Request",
    "SetupResources",
    "SubmitContext",
    "Waiting",
    "Watch",
]
