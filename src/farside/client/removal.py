"""Removes jobs: from their targets and stores, and then from this machine."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from farside.backends.api import Backend
from farside.client.console import say
from farside.client.handle import Handle, statuses
from farside.client.notifications import send_last
from farside.client.waiting import cancel_all, updates
from farside.model.attachments import job_reference
from farside.model.errors import Error, SpecError, TargetError, Unreachable
from farside.model.status import Status
from farside.model.units import count_of
from farside.node.agent.outbox import Outbox
from farside.node.garbage import queue_entries_in
from farside.state.files import discard, json_lines
from farside.state.home import Home
from farside.state.job_folder import AGENT_EVENTS, RUNNER_EVENTS, brief_events, in_attempt
from farside.state.job_index import RECORD_ERRORS, JobStore


def readable(home: Home, ids: Iterable[str]) -> list[Handle]:
    """A damaged job has no status, and a linked folder is not ours to write in. Both can go."""
    store, handles = JobStore(home), []
    for id in ids:
        with contextlib.suppress(Error, AttributeError, *RECORD_ERRORS):
            if not store.is_link(id) and (record := store.record(id)).spec:
                handles.append(Handle(home, record))
    return handles


def ended_for(handle: Handle, status: Status) -> float:
    """Seconds; negative for a job that has not ended."""
    if not status.state.final:
        return -1
    files = (handle.read(in_attempt(status.attempt, n)) for n in (AGENT_EVENTS, RUNNER_EVENTS))
    times = [event.get("time", 0) for data in files for event in json_lines(brief_events(data))]
    return float(max(0, time.time() - max([handle.record.submitted, *times])))


def is_driver(handle: Handle) -> bool:
    return handle.record.spec.labels.get("farside.sweep") == "driver"


def driver_of(handle: Handle) -> str | None:
    return handle.record.spec.labels.get("sweep")


def users_of(handles: Iterable[Handle]) -> dict[str, list[Handle]]:
    """By a job's id, those of these that could not run without it, or be run again."""
    users: dict[str, list[Handle]] = {}
    for handle in handles:
        records = [handle.record]
        with contextlib.suppress(Error, *RECORD_ERRORS):
            records += handle.home.job(handle.id).trial_templates()
        for spec in (record.spec for record in records):
            read = (job[0] for job in map(job_reference, spec.inputs.values()) if job)
            after = () if handle.final and spec is handle.record.spec else spec.after
            for id in filter(None, [*read, *after, spec.resume_from]):
                users.setdefault(id, []).append(handle)
    return users


def by_backend(handles: Iterable[Handle]) -> list[list[Handle]]:
    batches: dict[Backend[Any], list[Handle]] = {}
    for handle in handles:
        batches.setdefault(handle.backend, []).append(handle)
    return list(batches.values())


class Removal:
    """With `force` it cancels what has not ended, and forgets what cannot be reached.

    `adopt` is given a sweep's driver, and puts on record the trials that it submitted elsewhere.
    """

    def __init__(
        self,
        home: Home,
        adopt: Callable[[Handle], object],
        *,
        force: bool = False,
        wait: bool = False,
    ) -> None:
        self._home, self._adopt, self._force, self._wait = home, adopt, force, wait
        self._silent: set[Backend[Any]] = set()

    @contextlib.contextmanager
    def _reaching(self, handle: Handle) -> Iterator[None]:
        try:
            yield
        except TargetError as problem:
            if not self._force:
                kind = Unreachable if isinstance(problem, Unreachable) else TargetError
                raise kind(f"{problem} With `rm --force`, it is forgotten here.") from None
            if isinstance(problem, Unreachable):
                self._silent.add(handle.backend)
            say(f"{problem} What it has of the job stays there, and may still run.")
        except (ValueError, KeyError, TypeError) as problem:
            cause = f"The folder of job {handle.id} is damaged ({problem})."
            if not self._force:
                raise Error(f"{cause} With `rm --force`, it is forgotten here.") from None
            say(f"{cause} What its target has of it may stay there.")

    def _live(self, batch: Sequence[Handle]) -> list[Handle]:
        with self._reaching(batch[0]):
            try:
                return [h for h, status in zip(batch, statuses(batch)) if not status.state.final]
            except (ValueError, KeyError, TypeError):
                if len(batch) == 1:
                    raise
        # One of them is damaged.
        alone = batch if len(batch) > 1 and batch[0].backend not in self._silent else ()
        return [each for handle in alone for each in self._live([handle])]

    def _end(self, handles: Sequence[Handle]) -> None:
        live = [handle for batch in by_backend(handles) for handle in self._live(batch)]
        if live and self._wait:
            say(f"waiting for {count_of(len(live), 'job')} to end; Ctrl-C removes nothing")
            for _ in updates(live):
                pass
        elif live and not self._force:
            raise SpecError(
                f"Job {live[0].id} has not ended; cancel it first, or add --wait or --force."
            )
        else:
            for batch in by_backend(reversed(live)):
                try:
                    cancel_all(batch)
                except TargetError:  # One that is another host's must not spare the rest.
                    for handle in batch:
                        with contextlib.suppress(TargetError):
                            cancel_all([handle])

    def trials_of(self, handles: Sequence[Handle]) -> list[Handle]:
        """Those of the sweeps that any of these jobs drive."""
        drivers = {handle.id: handle for handle in handles if is_driver(handle)}
        for driver in (each for each in drivers.values() if each.backend not in self._silent):
            with self._reaching(driver):
                self._adopt(driver)
        others = readable(self._home, JobStore(self._home).newest() if drivers else ())
        return [each for each in reversed(others) if driver_of(each) in drivers]

    @cached_property
    def _unended(self) -> dict[str | None, Handle]:
        """As far as is known without asking any target."""
        ids = *queue_entries_in(self._home), *self._home.jobs_away()
        return {handle.id: handle for handle in readable(self._home, ids)}

    @cached_property
    def _users(self) -> dict[str, list[Handle]]:
        return users_of(self._unended.values())

    def in_use(self, handles: Sequence[Handle]) -> dict[str, list[Handle]]:
        """For each of these, any other jobs that need it and have not ended, such as its driver."""
        going, users = {handle.id for handle in handles}, dict[str, list[Handle]]()
        for handle in handles:
            found = [*self._users.get(handle.id, ()), self._unended.get(driver_of(handle))]
            users[handle.id] = [u for u in found if u and going.isdisjoint([u.id, driver_of(u)])]
        for batch in by_backend({user for found in users.values() for user in found}):
            with contextlib.suppress(TargetError, *RECORD_ERRORS):  # Then they may be running.
                statuses(batch)
        live = {id: [user for user in found if not user.final] for id, found in users.items()}
        return {id: found for id, found in live.items() if found}

    def remove(self, ids: Sequence[str]) -> list[str]:
        """Returns them with their trials. Nothing is deleted until all have ended."""
        self._end(handles := readable(self._home, ids))
        # Only now, since a driver that runs may submit more.
        self._end(trials := self.trials_of(handles))
        found = {handle.id: handle for handle in (*trials, *handles)}
        needed = {} if self._force else self.in_use(list(found.values()))
        if needed and not self._wait:
            id, (user, *_) = next(iter(needed.items()))
            raise SpecError(
                f"Job {id} is needed by {user.id}, which has not ended; add --wait or --force."
            )
        self._end(list({user for users in needed.values() for user in users}))
        # A driver goes last, so that a removal that is cut off can be repeated.
        order = sorted({*found, *ids}, key=lambda id: id in found and is_driver(found[id]))
        for id in order:
            if (handle := found.get(id)) and handle.backend not in self._silent:
                with self._reaching(handle):
                    send_last(self._home, id)
                    handle.backend.release(id)
            Outbox.of_watcher(self._home).drop(id)
            JobStore(self._home).remove(id)
            discard(self._home.away(id))
        return list(dict.fromkeys([*ids, *found]))
