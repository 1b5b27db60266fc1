"""Spreads the jobs of one submit over the machines that their target offers."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from farside.client.placement import Placement


class JobDestination(NamedTuple):
    """Where one job goes. Both fields are stored in its record."""

    url: str
    parallel: int | None  # That machine's share of the group's `parallel`.


def spread(placement: Placement, count: int, parallel: int | None) -> Iterator[JobDestination]:
    """For each of `count` jobs in turn, the offer that would reach it soonest."""
    offers = placement.offers
    if parallel and count > 1:
        offers = offers[:parallel]
    elif parallel:
        # Each machine counts only its own jobs, so a group that grows must keep to one.
        offers = [min(offers, key=placement.url_of)]

    # A heap of the rounds of jobs that are ahead at each offer. The best offer is first already.
    backlogs = [(offer.waiting, index) for index, offer in enumerate(offers)]
    for _ in range(count):
        rounds_ahead, index = backlogs[0]
        offer = offers[index]
        heapq.heapreplace(backlogs, (rounds_ahead + 1 / offer.capacity, index))
        share = _share_of(parallel, index, len(offers)) if parallel else None
        yield JobDestination(url=placement.url_of(offer), parallel=share)


def _share_of(total: int, index: int, parts: int) -> int:
    """One of the nearly equal parts of a whole number. The first parts take the remainder."""
    share, remainder = divmod(total, parts)
    return share + 1 if index < remainder else share
