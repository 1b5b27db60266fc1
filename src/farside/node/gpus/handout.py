"""A job's GPUs, and the variables that show it those. `naming.py` works them out."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from farside.node.gpus.gpu import Gpu
from farside.node.gpus.tools import Variables

if TYPE_CHECKING:
    from farside.node.gpus import nvidia

PCI_ORDER = "PCI_BUS_ID"  # Of CUDA_DEVICE_ORDER. By default CUDA counts the fastest card first.


class Handout(NamedTuple):
    """A job's GPUs."""

    granted: Sequence[Gpu] = ()  # As its queue knows them.
    ids: Sequence[str] = ()  # As the job knows them.
    cards: Sequence[nvidia.Card] = ()  # As they were before it started. Empty if that is unknown.
    problem: str = ""  # Why it could not use them, if that is certain.

    @property
    def vendor(self) -> str:
        return self.granted[0].vendor if self.granted else ""

    def variables(self, environment: Variables) -> dict[str, str]:
        """The variables that show the job these GPUs and no others."""
        variables = {"CUDA_VISIBLE_DEVICES": ""}
        if self.vendor == "nvidia":
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.ids), "CUDA_DEVICE_ORDER": PCI_ORDER}
        # Only where there is AMD hardware: some frameworks refuse to start with both kinds set.
        amd = self.ids if self.vendor == "amd" else ()
        inherited = "HIP_VISIBLE_DEVICES" in environment or "ROCR_VISIBLE_DEVICES" in environment
        if amd or inherited or os.path.exists("/dev/kfd"):
            variables["ROCR_VISIBLE_DEVICES"] = ",".join(amd)
            # HIP counts within what ROCR shows.
            variables["HIP_VISIBLE_DEVICES"] = ",".join(from_zero(len(amd))) or "-1"
        return variables


NO_GPUS = Handout()


def from_zero(count: int) -> list[str]:
    return [str(number) for number in range(count)]
