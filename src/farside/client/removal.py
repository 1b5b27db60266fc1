"""Removes jobs: from their targets and stores, and then from this machine."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from farside.backends.api import Backend
from farside.client.console import say
from farside.client.handle import Handle, by_backend, statuses
from farside.client.notifications import send_before_removal
from farside.client.waiting import cancel_all, wait_for_all
from farside.model.attachments import job_reference
from farside.model.debug_log import debug
from farside.model.errors import Error, SpecError, TargetError, Unreachable
from farside.model.spec import JobSpec
from farside.model.status import Status
from farside.model.units import count_of
from farside.node.agent.outbox import Outbox
from farside.node.garbage.in_use import queue_entries_in
from farside.state.files import discard, json_lines
from farside.state.home import Home
from farside.state.job_folder import (
    AGENT_EVENTS,
    IS_ARGUMENT,
    RUNNER_EVENTS,
    brief_events,
    in_attempt,
)
from farside.state.job_index import RECORD_ERRORS, JobStore

_DAMAGE_ERRORS = (ValueError, KeyError, TypeError)  # What a damaged file of a job leads to.
_FORCE_ADVICE = "With `rm --force`, it is forgotten here."


def readable_handles(home: Home, ids: Iterable[str]) -> list[Handle]:
    """The handles of some jobs, less those that are damaged or whose folder is a link.

    A damaged job has no status, and a linked folder is not ours to write in. Both can be removed.
    """
    store = JobStore(home)
    handles = []
    for id in ids:
        with contextlib.suppress(Error, AttributeError, *RECORD_ERRORS):
            if store.is_link(id):
                continue
            record = store.record(id)
            _ = record.spec  # Raises if its options are damaged.
            handles.append(Handle(home, record))
    return handles


def seconds_since_end(handle: Handle, status: Status) -> float:
    """The seconds since a job's last event. Negative for a job that has not ended."""
    if not status.state.final:
        return -1
    times = [handle.record.submitted]
    for file in (AGENT_EVENTS, RUNNER_EVENTS):
        events = json_lines(brief_events(handle.read(in_attempt(status.attempt, file))))
        times += [event.get("time", 0) for event in events]
    return float(max(0, time.time() - max(times)))


def is_driver(handle: Handle) -> bool:
    """Whether a job is the driver of a sweep."""
    return handle.record.spec.labels.get("farside.sweep") == "driver"


def driver_of(handle: Handle) -> str | None:
    """The id of the driver whose trial a job is, if it is one."""
    return handle.record.spec.labels.get("sweep")


def _jobs_named_by(spec: JobSpec, *, is_done_waiting: bool) -> list[str]:
    """The jobs that a spec reads from, resumes from, or has yet to wait for."""
    ids: list[str | None] = []
    for source in spec.inputs.values():
        if reference := job_reference(source):
            job, _ = reference
            ids.append(job)
    if not is_done_waiting:
        ids += spec.after
    ids.append(spec.resume_from)
    return [id for id in ids if id]


def _jobs_needed_by(handle: Handle) -> list[str]:
    """The jobs that one names, itself or in the templates of the trials that it would make."""
    templates = []
    with contextlib.suppress(Error, *RECORD_ERRORS):
        templates = handle.home.job(handle.id).trial_templates()
    # A rerun waits again only if a failure further up has kept the job from running.
    is_done_waiting = handle.final is not None and not handle.final.failed_step
    ids = _jobs_named_by(handle.record.spec, is_done_waiting=is_done_waiting)
    for template in templates:
        ids += _jobs_named_by(template.spec, is_done_waiting=False)
    return ids


def users_of(handles: Iterable[Handle]) -> dict[str, list[Handle]]:
    """By a job's id, those of these jobs that could not run without it, or be run again."""
    users: dict[str, list[Handle]] = {}
    for handle in handles:
        for id in _jobs_needed_by(handle):
            users.setdefault(id, []).append(handle)
    return users


def _cancel_where_possible(batch: Sequence[Handle]) -> None:
    """Cancel the jobs of one backend, and pass over those that it refuses to."""
    try:
        cancel_all(batch)
    except TargetError:  # One that is another host's must not spare the rest.
        for handle in batch:
            with contextlib.suppress(TargetError):
                cancel_all([handle])


class Removal:
    """Removes jobs. By default it refuses one that has not ended, or that such a job needs.

    With `wait` it waits for those. With `force` it cancels what has not ended, and forgets what
    cannot be reached. `adopt` is given a sweep's driver, and puts on record the trials that it
    submitted elsewhere.
    """

    def __init__(
        self,
        home: Home,
        adopt: Callable[[Handle], object],
        *,
        force: bool = False,
        wait: bool = False,
    ) -> None:
        self._home = home
        self._adopt = adopt
        self._force = force
        self._wait = wait
        self._unreachable: set[Backend[Any]] = set()  # With `force`, those not to ask again.

    def remove(self, ids: Sequence[str]) -> list[str]:
        """Remove some jobs with the trials of any sweeps among them, and return the ids of all.

        Nothing is deleted until all have ended.
        """
        named = readable_handles(self._home, ids)
        self._ensure_ended(named)
        trials = self.trials_of(named)  # Only now, since a driver that runs may submit more.
        self._ensure_ended(trials)
        handles = {handle.id: handle for handle in (*trials, *named)}
        if not self._force:
            self._ensure_unused(list(handles.values()))

        # A driver goes last, so that a removal that is cut off can be repeated.
        all_ids = list(dict.fromkeys([*ids, *handles]))
        drivers = {id for id, handle in handles.items() if is_driver(handle)}
        stranded = self._taking_values_of(handles)
        for id in sorted(all_ids, key=lambda id: id in drivers):
            if id in handles:
                self._release(handles[id])
            self._delete_here(id)
        if stranded:
            others = f" and {count_of(len(stranded) - 1, 'other')}" if stranded[1:] else ""
            say(
                f"Job {stranded[0].id} ({stranded[0].record.name}){others} can no longer be run "
                "again, since a removed job's value is among the arguments."
            )
        return all_ids

    def _taking_values_of(self, ids: Collection[str]) -> list[Handle]:
        """The other jobs that have any of these among their arguments, and no copy of its value."""
        arguments = {id for id in ids if os.path.exists(self._home.job(id) / IS_ARGUMENT)}
        if not arguments:
            return []
        others = (id for id in JobStore(self._home).newest() if id not in ids)
        users = users_of(readable_handles(self._home, others))
        return list({user.id: user for id in arguments for user in users.get(id, ())}.values())

    def forget(self, id: str) -> None:
        """Delete this computer's copy of a job, and leave what its target has."""
        self._delete_here(id)

    def trials_of(self, handles: Sequence[Handle]) -> list[Handle]:
        """The trials of the sweeps that any of these jobs drive, the oldest first."""
        drivers = {handle.id: handle for handle in handles if is_driver(handle)}
        if not drivers:
            return []
        for driver in drivers.values():
            if driver.backend not in self._unreachable:
                with self._asking_target_of(driver):
                    self._adopt(driver)
        newest_first = readable_handles(self._home, JobStore(self._home).newest())
        return [handle for handle in reversed(newest_first) if driver_of(handle) in drivers]

    def in_use(self, handles: Sequence[Handle]) -> dict[str, list[Handle]]:
        """By id, for those of these jobs that have any, the unended jobs that need them.

        A trial is needed by its driver. These jobs and their trials do not count as users.
        """
        removed_ids = {handle.id for handle in handles}
        possible_users = {
            handle.id: self._possible_users(handle, removed_ids) for handle in handles
        }
        to_ask_about = {user for users in possible_users.values() for user in users}
        for batch in by_backend(to_ask_about).values():
            with contextlib.suppress(TargetError, *RECORD_ERRORS):  # Then they may be running.
                statuses(batch)  # This sets `final` for those that have ended.

        live_users = {}
        for id, users in possible_users.items():
            if unended := [user for user in users if not user.final]:
                live_users[id] = unended
        return live_users

    def _possible_users(self, handle: Handle, removed_ids: set[str]) -> list[Handle]:
        """The jobs that need one and may not have ended, less those that are removed too."""
        users = list(self._users_by_job.get(handle.id, ()))
        driver = driver_of(handle)
        if driver and driver in self._possibly_unended:
            users.append(self._possibly_unended[driver])
        return [
            user
            for user in users
            if user.id not in removed_ids and driver_of(user) not in removed_ids
        ]

    @cached_property
    def _possibly_unended(self) -> dict[str, Handle]:
        """By id, the jobs that have not ended as far as is known without asking any target."""
        ids = [*queue_entries_in(self._home), *self._home.jobs_away()]
        return {handle.id: handle for handle in readable_handles(self._home, ids)}

    @cached_property
    def _users_by_job(self) -> dict[str, list[Handle]]:
        return users_of(self._possibly_unended.values())

    def _ensure_unused(self, handles: Sequence[Handle]) -> None:
        """Wait for the unended jobs that need these, or else refuse if there are any."""
        users_by_job = self.in_use(handles)
        if users_by_job and not self._wait:
            id, users = next(iter(users_by_job.items()))
            raise SpecError(
                f"Job {id} is needed by {users[0].id}, which has not ended; add --wait or --force."
            )
        all_users = {user for users in users_by_job.values() for user in users}
        self._ensure_ended(list(all_users))

    def _ensure_ended(self, handles: Sequence[Handle]) -> None:
        """Wait for those that have not ended, or cancel them, or else refuse if there are any."""
        unended = []
        for batch in by_backend(handles).values():
            unended += self._unended_in(batch)
        if not unended:
            return
        if self._wait:
            say(f"waiting for {count_of(len(unended), 'job')} to end; Ctrl-C removes nothing")
            wait_for_all(unended)
        elif self._force:
            debug(f"cancelling {count_of(len(unended), 'job')} for a forced removal")
            for batch in by_backend(reversed(unended)).values():
                _cancel_where_possible(batch)
        else:
            raise SpecError(
                f"Job {unended[0].id} has not ended; cancel it first, or add --wait or --force."
            )

    def _unended_in(self, batch: Sequence[Handle]) -> list[Handle]:
        """Those of one backend's jobs that have not ended.

        With `force`, a job whose status cannot be had is left out.
        """
        with self._asking_target_of(batch[0]):
            try:
                return [
                    handle
                    for handle, status in zip(batch, statuses(batch))
                    if not status.state.final
                ]
            except _DAMAGE_ERRORS:
                if len(batch) == 1:
                    raise

        # The question failed. If that may be the fault of one job, ask about each by itself.
        if len(batch) == 1 or batch[0].backend in self._unreachable:
            return []
        unended = []
        for handle in batch:
            unended += self._unended_in([handle])
        return unended

    def _release(self, handle: Handle) -> None:
        """Free what a job holds on its target, once any notification of it has been sent."""
        if handle.backend in self._unreachable:
            return
        debug(f"releasing job {handle.id} on {handle.record.target}")
        with self._asking_target_of(handle):
            send_before_removal(self._home, handle.id)
            handle.backend.release(handle.id)

    def _delete_here(self, id: str) -> None:
        debug(f"deleting job {id} from this machine")
        Outbox.of_watcher(self._home).drop(id)
        JobStore(self._home).remove(id)
        discard(self._home.away(id))

    @contextlib.contextmanager
    def _asking_target_of(self, handle: Handle) -> Iterator[None]:
        """Handle trouble with a job's target or folder: go on with `force`, and else suggest it."""
        try:
            yield
        except TargetError as problem:
            is_unreachable = isinstance(problem, Unreachable)
            if not self._force:
                error_class = Unreachable if is_unreachable else TargetError
                raise error_class(f"{problem} {_FORCE_ADVICE}") from None
            if is_unreachable:
                self._unreachable.add(handle.backend)
            say(f"{problem} What it has of the job stays there, and may still run.")
        except _DAMAGE_ERRORS as problem:
            cause = f"The folder of job {handle.id} is damaged ({problem})."
            if not self._force:
                raise Error(f"{cause} {_FORCE_ADVICE}") from None
            say(f"{cause} What its target has of it may stay there.")
