"""Decides which waiting job starts next, and on which cores and cards. Pure: no clock, no I/O.

Jobs start in order of priority, then of arrival. A later job may pass a blocked one only while that
one is held up by jobs older than itself. Once those are gone, what it needs is reserved as it comes
free, so it waits for one round of younger jobs at most. Between users only arrival counts.

A job that a running job submitted takes its parent's place in the order. While a job waits for
its children it lends them its CPUs, and its memory and GPUs too if they could not start otherwise;
and only other such children's reservations hold them back.
"""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from farside.model import policy
from farside.model.resources import Resources
from farside.node.agent.allocation import (
    Need,
    Order,
    Others,
    Pool,
    Reservation,
    Share,
    fits,
    pick_cores,
    pick_gpus,
    shortages,
    unheld,
    who_holds,
)
from farside.node.gpus import Gpu

STRANGER = "a program that farside did not start"
_NOTHING = Pool(0, 0, (), ())


def _ordinal(number: int) -> str:
    endings = {} if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{endings.get(number % 10, 'th')}"


class Admission:
    def __init__(self) -> None:
        self._running: dict[str, Reservation] = {}
        self._waiting: dict[str, tuple[Order, Need]] = {}
        self._line: list[tuple[Order, str]] = []
        # Jobs with equal needs share a lane, and only its first is ever weighed.
        self._lanes: dict[Need, list[tuple[Order, str]]] = {}
        self._others = Others([], [])
        self._kept: dict[str, Reservation] = {}  # Places that ended jobs keep from other users.

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def first_for_a_shared_gpu(self) -> str | None:
        lanes = self._lanes.items()
        return next((jobs[0][1] for need, jobs in lanes if need.pool.shared and need.cards), None)

    def _order(self, arrived: int, need: Need) -> Order:
        parent = self._running.get(need.parent or "")
        return (*parent.order, arrived) if parent else (-need.priority, arrived)

    def add(self, job: str, arrived: int, need: Need) -> None:
        order = self._order(arrived, need)
        self._waiting[job] = order, need
        bisect.insort(self._line, (order, job))
        bisect.insort(self._lanes.setdefault(need, []), (order, job))

    def hold(self, job: str, arrived: int, need: Need, share: Share) -> Reservation:
        """Count a job as running, whether it has just been chosen or was found so."""
        self.remove(job)
        self._running[job] = Reservation.of(job, self._order(arrived, need), need, share)
        return self._running[job]

    def keep(self, job: str) -> None:
        """Call before `remove`, to save a running job's place for the next with its needs."""
        self._kept[job] = self._running[job]

    def give_up(self, job: str) -> None:
        del self._kept[job]

    def _place_for(self, need: Need) -> str:
        """The job that keeps one for these needs, or an empty name."""
        return next((job for job, kept in self._kept.items() if _is_for(kept, need)), "")

    def displaced_by(self, job: str) -> list[str]:
        """The kept places that a job has just taken, or needs part of."""
        new, held = self._running[job], [*self._running.values(), *self._others.holding]
        taken, cards = self._place_for(new.need), set(new.share.gpus)
        return [
            name
            for name, kept in self._kept.items()
            if name == taken
            or (not taken and (cards & {*kept.share.gpus} or not fits(kept.need, held)))
        ]

    def remove(self, job: str) -> bool:
        """True if it was running."""
        if job in self._waiting:
            order, need = self._waiting.pop(job)
            for line in (self._line, self._lanes[need]):
                del line[bisect.bisect_left(line, (order, job))]
            if not self._lanes[need]:
                del self._lanes[need]
        return self._running.pop(job, None) is not None

    def learn(self, others: Others, busy: Sequence[Gpu]) -> None:
        """What other users hold and wait for, and the cards that are in use by anyone."""
        known = {gpu.id for h in (*self._running.values(), *others.holding) for gpu in h.share.gpus}
        cards, need = tuple(gpu for gpu in busy if gpu.id not in known), Need(Resources(), _NOTHING)
        stranger = [Reservation("", (0, 0), need, 0, 0, Share((), cards), STRANGER)] * bool(cards)
        self._others = Others(others.holding + stranger, others.waiting)

    def _heads(self) -> Iterator[Reservation]:
        """The first of each lane, as if it held all that would do."""
        for (order, job), need in sorted((lane[0], need) for need, lane in self._lanes.items()):
            if not self._group_is_full(need):
                yield Reservation.of(job, order, need, Share((), need.cards))

    def contenders(self, lenders: Collection[str]) -> list[Reservation]:
        """For other users to make way for: the jobs that do not wait for our own older ones."""
        found, latest = [], 0
        for head in self._heads():
            latest = max(latest, head.order[1])  # It cannot go before those ahead of it here.
            held = self._held_against(head.need, lenders)
            if fits(head.need, [h for h in held if not h.owner and h.order < head.order]):
                found.append(head._replace(order=(0, latest)))
        return found

    def choose(self, lenders: Collection[str]) -> tuple[str, Share] | None:
        """The next job that may start. `lenders` are running jobs that wait for their children."""
        reserved: list[Reservation] = []
        theirs = sorted(self._others.waiting, key=lambda head: head.order)
        for head in heapq.merge(self._heads(), theirs, key=lambda head: head.order[1]):
            need, held, ahead = head.need, self._held_against(head.need, lenders), reserved
            place = None if head.owner else self._kept.get(self._place_for(need))
            if need.parent in lenders:  # The others may be waiting for its parent to end.
                ahead = [each for each in reserved if each.need.parent in lenders]
            elif place:
                ahead = [each for each in reserved if not each.owner]
            if fits(need, held + ahead):
                shunned = {gpu.id for each in self._running.values() for gpu in each.share.gpus}
                shunned |= {gpu.id for gpu in need.cards if place and gpu not in place.share.gpus}
                gpus = tuple(pick_gpus(need, held + ahead, shunned) or ())
                if not head.owner:
                    return head.job, Share(pick_cores(need, held), gpus)
                reserved.append(head._replace(share=Share((), gpus)))  # Its agent will start it.
            elif fits(need, [each for each in held if _is_older(each, head)]):
                reserved.append(head)
        return None

    def explain(self, job: str, lenders: Collection[str]) -> str:
        order, need = self._waiting[job]
        held = self._held_against(need, lenders)
        if self._group_is_full(need):
            cause = policy.turn_in_group(need.parallel)
        else:
            cause = " and ".join(shortages(need, held))
        ahead = sorted({head.owner for head in self._others.waiting if head.order[1] < order[1]})
        place = f"{_ordinal(bisect.bisect_left(self._line, (order, job)) + 1)} in the queue"
        place += f", after {' and '.join(ahead)}" if ahead else ""
        holders = who_holds(held) if self._others.holding else []
        return "; ".join([f"Waiting for {cause or 'earlier jobs to start'}", *holders, place]) + "."

    def load(self, pool: Pool, unready: int) -> dict[str, Any]:
        held = [*self._running.values(), *self._kept.values(), *self._others.holding]
        users = {gpu.id: each.owner or "you" for each in held for gpu in each.share.gpus}
        cpus, memory = unheld(pool, held)
        waiting = len(self._waiting) + len(self._others.waiting) + unready
        kept = [str(each.need.resources) for each in self._kept.values()]
        return {
            "kept": kept,
            "cpus": cpus,
            "memory": memory,
            "gpu_users": users,
            "waiting": waiting,
        }

    def _group_is_full(self, need: Need) -> bool:
        if need.parallel is None:
            return False
        running = sum(each.need.group == need.group for each in self._running.values())
        return not policy.free_turns(need.parallel, running)

    def _held_against(self, need: Need, lenders: Collection[str]) -> list[Reservation]:
        running, theirs = list(self._running.values()), self._others.holding
        if not lenders or need.parent not in self._running:
            return running + theirs
        busy = [holding for holding in running if holding.job not in lenders] + theirs
        idle = [holding._replace(cpus=0) for holding in running if holding.job in lenders]
        lineage = self._running[need.parent].order
        strangers = [holding for holding in idle if lineage[: len(holding.order)] != holding.order]
        for kept in (idle, strangers):
            if fits(need, kept):
                return busy + kept
        # Other waiting jobs hold what is missing. They give way only if they too are stuck.
        return busy + strangers if any(h.need.parent in lenders for h in busy) else busy


def _is_for(kept: Reservation, need: Need) -> bool:
    return all(
        getattr(kept.need, n) == getattr(need, n) for n in ("resources", "gpu_memory", "gpu_share")
    )


def _is_older(holding: Reservation, than: Reservation) -> bool:
    between_users = holding.owner or than.owner
    return holding.order[1] < than.order[1] if between_users else holding.order < than.order
