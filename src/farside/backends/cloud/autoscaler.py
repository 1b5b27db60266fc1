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

from farside.backends.api import Waiting
from farside.backends.cloud.launch_request import BOOT, Hire, first_that_can_be, slots
from farside.backends.cloud.node.boot import FAILED
from farside.backends.cloud.node.bucket_queue import Errand, Pulse, Queue
from farside.backends.cloud.node.worker import LEAST_BILLED, Rental
from farside.backends.cloud.providers.base import Order, Rented
from farside.backends.cloud.settings import Terms
from farside.catalog.choice import Fit
from farside.model import clock, endings
from farside.model.errors import Shortage, Unreachable
from farside.model.status import Status
from farside.model.stored import from_fields, from_values
from farside.model.units import format_duration
from farside.state.build_once import alone_at
from farside.state.files import discard, recall, write_json
from farside.state.job_folder import FETCHED

_APPEARING = 90.0  # Seconds in which an order that got no answer may yet be met.
_LISTING = 3.0  # Seconds for which the cloud's list of machines is used again.
_MOST_IDLED = 2  # Machines that an attempt may have rented for it and not be taken by.
_listings: dict[object, tuple[float, dict[str, Rented]]] = {}
_warned: set[str] = set()  # The batches of which it was said that they met `max_machines`.


def last_lines(text: str) -> str:
    lines = [line.strip() for line in text.partition(FAILED)[0].splitlines()]
    return " | ".join([line[:200] for line in lines if line][-6:]) or "it printed nothing"


def is_gone(machine: Rented | None) -> bool:
    return not machine or machine.state in ("ended", "stopped")


def _as_ordered(hire: Hire) -> Rented:
    order = hire.order
    return Rented(order.name, order.zone, order.type, "starting", order.labels, hire.rental.born)


class Fleet:
    """For one look."""

    def __init__(self, terms: Terms, queue: Queue) -> None:
        self._terms, self._provider, self._queue = terms, terms.provider, queue
        self._folder = f"{terms.home.path}/machines/{queue.name}"
        self._began = time.monotonic()
        self._pulses: dict[str, Pulse | None] = {}

    def turn(self) -> contextlib.AbstractContextManager[object]:
        return alone_at(f"{self._folder}/turn")

    def pulse(self, worker: str, *, fresh: bool = False) -> Pulse | None:
        if fresh or worker not in self._pulses:
            self._pulses[worker] = self._queue.pulse(worker)
        return self._pulses[worker]

    def _listed(self, name: str, since: float) -> Rented | None:
        key = self._provider, self._queue.name
        if key not in _listings or _listings[key][0] < since:
            asked, machines = time.monotonic(), self._provider.machines({"queue": self._queue.name})
            _listings[key] = asked, {machine.name: machine for machine in machines}
        return _listings[key][1].get(name)

    def _seen(self, name: str) -> Rented | None:
        """Its absence is never taken from an old listing."""
        return self._listed(name, self._began - _LISTING) or self._listed(name, self._began)

    def _may_be_unlisted(self, hire: Hire) -> bool:
        return hire.accepted and 0 <= time.time() - hire.rental.born < self._provider.lists_late

    def machine(self, hire: Hire) -> Rented | None:
        seen = self._seen(hire.order.name)
        return _as_ordered(hire) if not seen and self._may_be_unlisted(hire) else seen

    def _write(self, hire: Hire) -> Hire:
        write_json(f"{self._folder}/{hire.order.name}.json", hire._asdict())
        return hire

    def _forget(self, hire: Hire) -> None:
        discard(f"{self._folder}/{hire.order.name}.json")

    def ledger(self) -> Iterator[Hire]:
        for path in sorted(glob.glob(f"{glob.escape(self._folder)}/*.json")):
            if data := recall(path):  # The machine of a damaged entry still ends by itself.
                order = from_values(Order, data["order"])
                rental = from_values(Rental, data["rental"])
                yield from_fields(Hire, {**data, "order": order, "rental": rental})

    @cached_property
    def hires(self) -> list[Hire]:
        """Brought up to date. Call it in a `turn`."""
        self._pulses.clear()
        return [fresh for hire in self.ledger() if (fresh := self._review(hire))]

    def _review(self, hire: Hire) -> Hire | None:
        age, name = clock.since(hire.ordered), hire.order.name
        if hire.gone and age > hire.rental.lifetime + 86400:  # Until then a job may ask after it.
            self._forget(hire)
            return None
        if hire.gone:
            return hire
        machine, pulse = self.machine(hire), self.pulse(name, fresh=True)
        if pulse:
            if not (pulse.ended or is_gone(machine)):
                return hire
            said = pulse.detail
        else:
            said = self._provider.console(machine) if machine else ""
            starting = age < BOOT and not is_gone(machine) if machine else age < _APPEARING
            if starting and FAILED not in said:
                return hire
        if not pulse.served if pulse else machine or hire.accepted:
            hire = self._in_vain(hire, machine, pulse, said)
        if machine and machine.state != "ended":
            self._provider.destroy(machine)
        return self._write(hire._replace(gone=True))

    def _in_vain(self, hire: Hire, machine: Rented | None, pulse: Pulse | None, said: str) -> Hire:
        """With the cost of a machine that ran no job, and what went wrong."""
        least = LEAST_BILLED * hire.rental.price / 3600
        hire = hire._replace(wasted=max(least, pulse.cost if pulse else 0))
        if (pulse and pulse.ended == "preempted") or self.was_preempted(hire, machine):
            return hire
        why = ""
        if pulse and pulse.ended:
            why = "" if said else f"its worker left as {pulse.ended}"
        elif is_gone(machine):
            why = machine.why.rstrip(".") if machine and machine.why else "it is gone"
        elif FAILED not in said:
            why = f"it was not ready after {format_duration(BOOT)}, and was ended"
        why = "; ".join(filter(None, [why, "" if pulse and not said else last_lines(said)]))
        if pulse and pulse.ended != "failed":
            return hire._replace(idled=why)
        return hire._replace(failure=why)

    def wasted(self, errand: Errand) -> float:
        """The cost of the machines that were rented for an attempt, and ran no job."""
        return sum(hire.wasted for hire in self.hires if hire.entry == errand.entry)

    def was_preempted(self, hire: Hire, machine: Rented | None) -> bool:
        order = hire.order
        return (
            machine.preempted if machine else self._provider.was_preempted(order.name, order.zone)
        )

    def reap(self) -> None:
        """Give back the machines that are still starting, if nothing is left for them."""
        starting = [h for h in self.ledger() if not h.gone and not self.pulse(h.order.name)]
        for hire in starting if starting and not self._queue.entries() else ():
            if not self.pulse(hire.order.name, fresh=True):
                hidden = self._may_be_unlisted(hire) and not self._seen(hire.order.name)
                self._provider.destroy(_as_ordered(hire))
                if hire.accepted and not hidden:  # Else it may yet appear, and is looked for again.
                    self._forget(hire)

    def _fit(self, hire: Hire, errand: Errand) -> Fit | None:
        return next((f for f in self._terms.fits(errand.spec) if f.name == hire.order.type), None)

    def _word(self, hire: Hire) -> Pulse:
        return self.pulse(hire.order.name) or Pulse()

    def _room(self, hire: Hire, errand: Errand) -> int:
        """For how many such jobs a machine has room now, or will once it has started."""
        pulse, fit = self._word(hire), self._fit(hire, errand)
        unwilling = pulse.leaving or errand.name in pulse.refused
        if not fit or unwilling or not hire.rental.can_see_through(errand):
            return 0
        home = self._terms.home
        busy = sum(not os.path.exists(home.job(job) / FETCHED) for job in pulse.costs)
        return max(0, min(hire.slots, slots(fit, errand.spec)) - busy)

    def _refusal(self, hire: Hire, errand: Errand) -> str | None:
        """That of a machine like the one that would be rented next."""
        if not (refused := self._word(hire).refused):
            return None
        if hire.entry != errand.entry and not self._fit(hire, errand):  # A retry may need more.
            return None
        alike = f"{hire.rental.job}-1" if errand.attempt == 1 else errand.name
        return refused.get(errand.name) or refused.get(alike)

    def _hopeless(self, errand: Errand) -> Status | None:
        """One machine that cannot start, or cannot run a job, speaks for the whole of a `map`."""
        for hire in (hire for hire in self.hires if hire.batch == errand.batch):
            order = hire.order
            is_later = hire.rental.born > errand.record["submitted"]
            # A retry of a failed set-up deserves a machine of its own.
            is_for_its_attempt = errand.attempt == 1 or hire.entry.endswith(f"-{errand.attempt}")
            if hire.failure and is_later and is_for_its_attempt:
                why = f"Its machine, {order.name}, could not start: {hire.failure}"
                return endings.not_set_up(why)
            if refusal := self._refusal(hire, errand):
                why = f"Its machine, a {order.type}, could not run it. {refusal}"
                return endings.not_set_up(why)
        idled = [hire for hire in self.hires if hire.idled and hire.entry == errand.entry]
        if len(idled) < _MOST_IDLED:
            return None
        last = max(idled, key=lambda hire: hire.rental.born).idled
        return endings.not_set_up(f"{len(idled)} machines started and did not take it: {last}")

    def _suitable(self, errand: Errand, places: Mapping[str, int]) -> Iterator[Hire]:
        """The machines that an attempt can count on, its own first."""
        live = [hire for hire in self.hires if not hire.gone]
        for hire in (hire for hire in live if hire.rental.job == errand.job):
            pulse = self._word(hire)
            if hire.rental.is_for(errand, pulse.served) and errand.name not in pulse.refused:
                yield hire
        # An attempt that has a machine coming takes a place there, and competes for no other.
        promised = [h for h in live if h.entry in places and not self._word(h).served]
        place, room = places[errand.entry], 0
        ahead = place - len({hire.entry for hire in promised if places[hire.entry] < place})
        for hire in live:
            if (room := room + max(0, self._room(hire, errand) - (hire in promised))) > ahead:
                yield hire
                return

    def provide(
        self, errand: Errand, places: Mapping[str, int], waiting: int, say: Callable[[str], object]
    ) -> Waiting | Status:
        """See that a machine will come for an attempt. `places` numbers the queue's entries.

        Raises `Shortage` if one is needed and none can be had.
        """
        if ending := self._hopeless(errand):
            return ending
        while hire := next(self._suitable(errand, places), None):
            if hire.accepted or self.pulse(hire.order.name):
                return self._coming(hire)
            self.hires.remove(hire)  # Its order may not have arrived.
            with contextlib.suppress(Shortage):
                return self._coming(self._launch(hire))
        most = self._terms.max_machines
        if sum(not hire.gone for hire in self.hires) >= most:
            why = f"start `farside worker` on the queue {self._queue.name}"
            why = f"the queue has its {most} (`max_machines`)" if most else why
            if most and errand.batch not in _warned:
                _warned.add(errand.batch)
                say(
                    f"no further machine is rented, since {why}. A job for which these have no "
                    "time left gets its own from this computer, and waits while that sleeps."
                )
            return Waiting(f"Waiting for a machine with {errand.spec.resources}; {why}.")
        if self._queue.claimant(errand.job, errand.attempt) is not None:
            self._queue.drop(errand.entry)
            return Waiting("A machine has just taken it.")
        if self.wasted(errand):  # So that the next machine charges it to the job.
            self._queue.add(errand)
        hire = first_that_can_be(self._terms, errand, max(waiting, 1), self._launch, say)
        say(f"rented {hire}, {hire.bound}")
        return self._coming(hire)

    def _coming(self, hire: Hire) -> Waiting:
        if self.pulse(hire.order.name):
            return Waiting(f"Waiting for its machine, {hire}, to take it.")
        return Waiting(" ".join([f"Starting {hire}.", *hire.history[-3:]]))

    def _launch(self, hire: Hire) -> Hire:
        self._write(hire)
        try:
            self._provider.launch(hire.order)
        except Unreachable:  # It may exist. The same order is sent again.
            raise
        except Exception:
            self._forget(hire)
            raise
        self.hires.append(hire := self._write(hire._replace(accepted=True)))
        return hire
