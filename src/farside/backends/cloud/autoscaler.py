"""The machines that a home has rented for one queue: how many are needed, and what became of them.

A machine is written in the ledger before it is ordered, and one process at a time rents.
"""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from farside.backends.cloud.launch_request import BOOT, LaunchRecord, first_that_can_be, slots
from farside.backends.cloud.node.boot import FAILED
from farside.backends.cloud.node.bucket_queue import BucketQueue, Heartbeat, WorkItem
from farside.backends.cloud.node.worker import LEAST_BILLED, Lease
from farside.backends.cloud.providers.base import Instance, Order
from farside.backends.cloud.settings import CloudSettings
from farside.catalog.choice import Fit
from farside.model import clock, endings
from farside.model.errors import Shortage, Unreachable
from farside.model.presence import Waiting
from farside.model.status import Status
from farside.model.stored import from_fields, from_values, to_fields
from farside.model.units import format_duration
from farside.state.build_once import build_lock
from farside.state.files import discard, read_json_or_none, write_json
from farside.state.job_folder import FETCHED

_APPEARING = 90.0  # Seconds in which an order that got no answer may yet be met.
_LISTING = 3.0  # Seconds for which the cloud's list of machines is used again.
_MOST_IDLED = 2  # Machines that an attempt may have rented for it and not be taken by.
_listings: dict[object, tuple[float, dict[str, Instance]]] = {}
_warned: set[str] = set()  # The batches of which it was said that they met `max_machines`.


def last_lines(text: str) -> str:
    lines = [line.strip() for line in text.partition(FAILED)[0].splitlines()]
    return " | ".join([line[:200] for line in lines if line][-6:]) or "it printed nothing"


def is_gone(machine: Instance | None) -> bool:
    return not machine or machine.state in ("ended", "stopped")


def _as_ordered(launch: LaunchRecord) -> Instance:
    order = launch.order
    return Instance(order.name, order.zone, order.type, "starting", order.labels, launch.lease.born)


class Autoscaler:
    """For one look."""

    def __init__(self, terms: CloudSettings, queue: BucketQueue) -> None:
        self._terms, self._provider, self._queue = terms, terms.provider, queue
        self._folder = f"{terms.home.path}/machines/{queue.name}"
        self._began = time.monotonic()
        self._heartbeats: dict[str, Heartbeat | None] = {}

    def turn(self) -> contextlib.AbstractContextManager[object]:
        return build_lock(f"{self._folder}/turn")

    def heartbeat(self, worker: str, *, fresh: bool = False) -> Heartbeat | None:
        if fresh or worker not in self._heartbeats:
            self._heartbeats[worker] = self._queue.heartbeat(worker)
        return self._heartbeats[worker]

    def _listed(self, name: str, since: float) -> Instance | None:
        key = self._provider, self._queue.name
        if key not in _listings or _listings[key][0] < since:
            asked, machines = time.monotonic(), self._provider.machines({"queue": self._queue.name})
            _listings[key] = asked, {machine.name: machine for machine in machines}
        return _listings[key][1].get(name)

    def _seen(self, name: str) -> Instance | None:
        """Its absence is never taken from an old listing."""
        return self._listed(name, self._began - _LISTING) or self._listed(name, self._began)

    def _may_be_unlisted(self, launch: LaunchRecord) -> bool:
        return launch.accepted and 0 <= time.time() - launch.lease.born < self._provider.lists_late

    def machine(self, launch: LaunchRecord) -> Instance | None:
        seen = self._seen(launch.order.name)
        return _as_ordered(launch) if not seen and self._may_be_unlisted(launch) else seen

    def _write(self, launch: LaunchRecord) -> LaunchRecord:
        write_json(f"{self._folder}/{launch.order.name}.json", to_fields(launch))
        return launch

    def _forget(self, launch: LaunchRecord) -> None:
        discard(f"{self._folder}/{launch.order.name}.json")

    def ledger(self) -> Iterator[LaunchRecord]:
        for path in sorted(glob.glob(f"{glob.escape(self._folder)}/*.json")):
            if data := read_json_or_none(
                path
            ):  # The machine of a damaged entry still ends by itself.
                order = from_values(Order, data["order"])
                lease = from_values(Lease, data["rental"])
                yield from_fields(LaunchRecord, {**data, "order": order, "rental": lease})

    @cached_property
    def launches(self) -> list[LaunchRecord]:
        """Brought up to date. Call it in a `turn`."""
        self._heartbeats.clear()
        return [fresh for launch in self.ledger() if (fresh := self._review(launch))]

    def _review(self, launch: LaunchRecord) -> LaunchRecord | None:
        age, name = clock.since(launch.ordered), launch.order.name
        # Until then a job may ask after it.
        if launch.gone and age > launch.lease.lifetime + 86400:
            self._forget(launch)
            return None
        if launch.gone:
            return launch
        machine, heartbeat = self.machine(launch), self.heartbeat(name, fresh=True)
        if heartbeat:
            if not (heartbeat.ended or is_gone(machine)):
                return launch
            said = heartbeat.detail
        else:
            said = self._provider.console(machine) if machine else ""
            starting = age < BOOT and not is_gone(machine) if machine else age < _APPEARING
            if starting and FAILED not in said:
                return launch
        if not heartbeat.served if heartbeat else machine or launch.accepted:
            launch = self._in_vain(launch, machine, heartbeat, said)
        if machine and machine.state != "ended":
            self._provider.destroy(machine)
        return self._write(launch._replace(gone=True))

    def _in_vain(
        self, launch: LaunchRecord, machine: Instance | None, heartbeat: Heartbeat | None, said: str
    ) -> LaunchRecord:
        """With the cost of a machine that ran no job, and what went wrong."""
        least = LEAST_BILLED * launch.lease.price / 3600
        launch = launch._replace(wasted=max(least, heartbeat.cost if heartbeat else 0))
        if (heartbeat and heartbeat.ended == "preempted") or self.was_preempted(launch, machine):
            return launch
        why = ""
        if heartbeat and heartbeat.ended:
            why = "" if said else f"its worker left as {heartbeat.ended}"
        elif is_gone(machine):
            why = machine.why.rstrip(".") if machine and machine.why else "it is gone"
        elif FAILED not in said:
            why = f"it was not ready after {format_duration(BOOT)}, and was ended"
        why = "; ".join(filter(None, [why, "" if heartbeat and not said else last_lines(said)]))
        if heartbeat and heartbeat.ended != "failed":
            return launch._replace(idled=why)
        return launch._replace(failure=why)

    def wasted(self, work_item: WorkItem) -> float:
        """The cost of the machines that were rented for an attempt, and ran no job."""
        return sum(launch.wasted for launch in self.launches if launch.entry == work_item.entry)

    def was_preempted(self, launch: LaunchRecord, machine: Instance | None) -> bool:
        order = launch.order
        return (
            machine.preempted if machine else self._provider.was_preempted(order.name, order.zone)
        )

    def reap(self) -> None:
        """Give back the machines that are still starting, if nothing is left for them."""
        starting = [h for h in self.ledger() if not h.gone and not self.heartbeat(h.order.name)]
        for launch in starting if starting and not self._queue.entries() else ():
            if not self.heartbeat(launch.order.name, fresh=True):
                hidden = self._may_be_unlisted(launch) and not self._seen(launch.order.name)
                self._provider.destroy(_as_ordered(launch))
                # Else it may yet appear, and is looked for again.
                if launch.accepted and not hidden:
                    self._forget(launch)

    def _fit(self, launch: LaunchRecord, work_item: WorkItem) -> Fit | None:
        return next(
            (f for f in self._terms.fits(work_item.spec) if f.name == launch.order.type), None
        )

    def _word(self, launch: LaunchRecord) -> Heartbeat:
        return self.heartbeat(launch.order.name) or Heartbeat()

    def _room(self, launch: LaunchRecord, work_item: WorkItem) -> int:
        """For how many such jobs a machine has room now, or will once it has started."""
        heartbeat, fit = self._word(launch), self._fit(launch, work_item)
        unwilling = heartbeat.leaving or work_item.name in heartbeat.refused
        if not fit or unwilling or not launch.lease.can_see_through(work_item):
            return 0
        home = self._terms.home
        busy = sum(not os.path.exists(home.job(job) / FETCHED) for job in heartbeat.costs)
        return max(0, min(launch.slots, slots(fit, work_item.spec)) - busy)

    def _refusal(self, launch: LaunchRecord, work_item: WorkItem) -> str | None:
        """That of a machine like the one that would be rented next."""
        if not (refused := self._word(launch).refused):
            return None
        # A retry may need more.
        if launch.entry != work_item.entry and not self._fit(launch, work_item):
            return None
        alike = f"{launch.lease.job}-1" if work_item.attempt == 1 else work_item.name
        return refused.get(work_item.name) or refused.get(alike)

    def _hopeless(self, work_item: WorkItem) -> Status | None:
        """One machine that cannot start, or cannot run a job, speaks for the whole of a `map`."""
        for launch in (launch for launch in self.launches if launch.batch == work_item.batch):
            order = launch.order
            is_later = launch.lease.born > work_item.record["submitted"]
            # A retry of a failed set-up deserves a machine of its own.
            is_for_its_attempt = work_item.attempt == 1 or launch.entry.endswith(
                f"-{work_item.attempt}"
            )
            if launch.failure and is_later and is_for_its_attempt:
                why = f"Its machine, {order.name}, could not start: {launch.failure}"
                return endings.not_set_up(why)
            if refusal := self._refusal(launch, work_item):
                why = f"Its machine, a {order.type}, could not run it. {refusal}"
                return endings.not_set_up(why)
        idled = [
            launch for launch in self.launches if launch.idled and launch.entry == work_item.entry
        ]
        if len(idled) < _MOST_IDLED:
            return None
        last = max(idled, key=lambda launch: launch.lease.born).idled
        return endings.not_set_up(f"{len(idled)} machines started and did not take it: {last}")

    def _suitable(self, work_item: WorkItem, places: Mapping[str, int]) -> Iterator[LaunchRecord]:
        """The machines that an attempt can count on, its own first."""
        live = [launch for launch in self.launches if not launch.gone]
        for launch in (launch for launch in live if launch.lease.job == work_item.job):
            heartbeat = self._word(launch)
            if (
                launch.lease.is_for(work_item, heartbeat.served)
                and work_item.name not in heartbeat.refused
            ):
                yield launch
        # An attempt that has a machine coming takes a place there, and competes for no other.
        promised = [h for h in live if h.entry in places and not self._word(h).served]
        place, room = places[work_item.entry], 0
        ahead = place - len({launch.entry for launch in promised if places[launch.entry] < place})
        for launch in live:
            if (
                room := room + max(0, self._room(launch, work_item) - (launch in promised))
            ) > ahead:
                yield launch
                return

    def provide(
        self,
        work_item: WorkItem,
        places: Mapping[str, int],
        waiting: int,
        say: Callable[[str], object],
    ) -> Waiting | Status:
        """See that a machine will come for an attempt. `places` numbers the queue's entries.

        Raises `Shortage` if one is needed and none can be had.
        """
        if ending := self._hopeless(work_item):
            return ending
        while launch := next(self._suitable(work_item, places), None):
            if launch.accepted or self.heartbeat(launch.order.name):
                return self._coming(launch)
            self.launches.remove(launch)  # Its order may not have arrived.
            with contextlib.suppress(Shortage):
                return self._coming(self._launch(launch))
        most = self._terms.max_machines
        if sum(not launch.gone for launch in self.launches) >= most:
            why = f"start `farside worker` on the queue {self._queue.name}"
            why = f"the queue has its {most} (`max_machines`)" if most else why
            if most and work_item.batch not in _warned:
                _warned.add(work_item.batch)
                say(
                    f"no further machine is rented, since {why}. A job for which these have no "
                    "time left gets its own from this computer, and waits while that sleeps."
                )
            return Waiting(f"Waiting for a machine with {work_item.spec.resources}; {why}.")
        if self._queue.claimant(work_item.job, work_item.attempt) is not None:
            self._queue.drop(work_item.entry)
            return Waiting("A machine has just taken it.")
        if self.wasted(work_item):  # So that the next machine charges it to the job.
            self._queue.add(work_item)
        launch = first_that_can_be(self._terms, work_item, max(waiting, 1), self._launch, say)
        say(f"rented {launch}, {launch.bound}")
        return self._coming(launch)

    def _coming(self, launch: LaunchRecord) -> Waiting:
        if self.heartbeat(launch.order.name):
            return Waiting(f"Waiting for its machine, {launch}, to take it.")
        return Waiting(" ".join([f"Starting {launch}.", *launch.history[-3:]]))

    def _launch(self, launch: LaunchRecord) -> LaunchRecord:
        self._write(launch)
        try:
            self._provider.launch(launch.order)
        except Unreachable:  # It may exist. The same order is sent again.
            raise
        except Exception:
            self._forget(launch)
            raise
        self.launches.append(launch := self._write(launch._replace(accepted=True)))
        return launch
