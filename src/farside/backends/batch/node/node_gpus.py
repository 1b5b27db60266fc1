"""The GPUs of a node whose scheduler does not hand them out."""

from __future__ import annotations

import os
from collections.abc import Sequence

from farside.model.errors import TargetError
from farside.model.resources import GpuRequest
from farside.node.gpus import Gpu
from farside.node.gpus.discovery import find_gpus


def own_gpus(requests: Sequence[GpuRequest]) -> list[Gpu]:
    """This node's cards for the first request that they meet. Raises `TargetError` if none is."""
    cards = find_gpus(os.environ)
    for request in requests:
        suitable = [card for card in cards if request.matches(card.vendor, card.model)]
        if len(suitable) >= (request.count or 1):
            return suitable[: request.count]
    wanted = " or ".join(request.describe() for request in requests)
    found = ", ".join(card.model for card in cards) or "none"
    raise TargetError(
        f"The job asks for {wanted}, and its node {os.uname().nodename} has {found}; name a "
        "partition or queue whose nodes have them."
    )
