"""One stored job together with the backend that has it: all reading of a job goes through here."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from farside.backends.api import Backend
from farside.client.last_known import LastKnown
from farside.client.status import status_of
from farside.client.targets import Target, full_disk_as_unreachable
from farside.model import debug_log, endings
from farside.model.errors import SpecError, Unreachable
from farside.model.presence import Absent, Presence, Waiting
from farside.model.record import Record
from farside.model.resources import Resources
from farside.model.status import State, Status
from farside.state.files import Damaged
from farside.state.gc_lock import is_being_submitted
from farside.state.home import Home
from farside.state.job_folder import FETCHED, OUTPUT, Progress, in_attempt, read_progress
from farside.state.log_frames import NOTES, FrameReader, RankFilter

_CHUNK = 2**20  # Bytes of a log that are read at once.
_MOST_GPUS = 128  # That a node may have, for a job that asks for all of them.


@cache
def backend_at(home: Home, url: str) -> Backend[Any]:
    """This process's one backend for a URL.

    It is made from the URL alone, so that a job can be read once its target's name is no longer
    configured.
    """
    return Target(name=url, url=url).backend(home)


class Handle:
    """A job's record and backend, and what was last seen of the job."""

    def __init__(self, home: Home, record: Record) -> None:
        self.home = home
        self.record = record
        self.id = record.id
        self.backend = backend_at(home, record.url)
        self.final: Status | None = None  # Its ending, once that has been seen.
        self.unfetched = False  # Whether `run` failed to bring its outputs home.
        self.hint: str | None = None  # On a failure, from what this machine knows.
        self.last_known = LastKnown(home, record)
        self.is_stale = False  # Whether the last listing had to make do with that.
        self.hit_at = 0.0  # When a submit found it in the cache, if that is how it was had.
        self._progress = Progress()
        self._last_logged = ""  # Its last line in the debug log.

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        """Bytes of one of an attempt's own files. A file that is not there has none."""
        try:
            with (
                full_disk_as_unreachable(self.home),
                self.backend.open(self.id, name, offset) as file,
            ):
                return file.read(size)
        except FileNotFoundError:
            return b""

    def status(self) -> Status:
        return statuses([self])[0]

    def refresh(self, presence: Presence) -> Status:
        """Read the job's events, and return its status given what its backend has just said."""
        self._progress = read_progress(self.read)
        has_no_trace = isinstance(presence, Absent) and self._progress == Progress()
        if has_no_trace:
            presence = self._look_again()
        status = status_of(self._progress, presence)
        if status.state.final and self._progress.missing:
            status = self._with_hint(status)
        if self.record.spec.after:
            status = self._in_chain(status)
        if debug_log.is_on():
            self._log_state(status, presence)
        if self._is_worth_remembering(status):
            self.last_known.note(status)
        if status.state.final:
            self.final = status
            if self.record.spec.notify:
                from farside.client.watcher import send_leftover_notification

                send_leftover_notification(self.home, self.id)
        return status

    def _in_chain(self, status: Status) -> Status:
        """Keep the job's chain going, and add to its status any trouble with its delivery."""
        from farside.client import held
        from farside.client.watcher import resume_deliveries

        if status.state == State.QUEUED:  # It may be a job further up that is held.
            resume_deliveries(self.home, self.record.spec.secrets)
            if self.record.external and (trouble := held.trouble_of(self.home, self.id)):
                return replace(status, message=f"{status.message} {trouble}")
        elif self.record.external and status.state.final:
            held.unhold(self.home, self.id)
        return status

    def _is_worth_remembering(self, status: Status) -> bool:
        """Whether a status could not be had again without the job's target."""
        if self.backend.capabilities.is_this_machine:
            return False
        return not status.state.final or not os.path.exists(self.home.job(self.id) / FETCHED)

    def learn_from(self, other: Handle) -> None:
        """Take over what another handle of the same job has just seen."""
        self.final = other.final
        self.hint = other.hint
        self._progress = other._progress

    def _look_again(self) -> Presence:
        """The presence of a job that has no events, and that its backend did not know."""
        if is_being_submitted(self.home, self.id):
            return Waiting("Being submitted.")
        # Its submit may have finished since it was looked for.
        (presence,) = self.backend.observe([self.id])
        self._progress = read_progress(self.read)
        return presence

    def _log_state(self, status: Status, presence: Presence) -> None:
        """Log a change. An ending's message is left out, since it may have the job's own words."""
        line = f"job {self.id}, attempt {status.attempt}: {status.headline}"
        if previous := self._progress.previous:
            line += f", with {self.resources}, as a retry of one that {previous.headline}"
        if isinstance(presence, Waiting):
            line += f". {presence.why}"
        if line != self._last_logged:
            self._last_logged = line
            debug_log.debug(line)

    def _with_hint(self, status: Status) -> Status:
        """A failure's status, with any hint at why the job did not find a file or a module."""
        from farside.client.hints import hint

        with contextlib.suppress(OSError):  # Its snapshot may have been cleared away.
            self.hint = hint(self.home, self.record, self._progress.missing)
        if not self.hint:
            return status
        return replace(status, message=f"{status.message.rstrip('.')}. {self.hint}")

    @property
    def progress(self) -> Progress:
        """The events of the attempt last seen."""
        return self._progress

    @property
    def resources(self) -> Resources:
        """The resources of the attempt last seen, which a retry may have raised."""
        return self._progress.resources(self.record.spec)

    @property
    def is_log_cut(self) -> bool:
        """Whether the job was seen to end with a log that lacks some of its output."""
        return self._progress.is_log_cut

    @property
    def awaits_debugger(self) -> bool:
        """Whether the job was last seen stopped in the debugger, with nobody attached."""
        return self._progress.pause.awaits_debugger

    @property
    def failed_rank(self) -> str:
        """The title of the rank that was seen to fail first, such as `Rank 2`; else empty."""
        return self._progress.failed_rank


def by_backend(handles: Iterable[Handle]) -> dict[Backend[Any], list[Handle]]:
    """Some jobs in a batch for each backend, in their order."""
    batches: dict[Backend[Any], list[Handle]] = {}
    for handle in handles:
        batches.setdefault(handle.backend, []).append(handle)
    return batches


def statuses(handles: Sequence[Handle], *, waiting: bool = False) -> list[Status]:
    """The status of each job, once its backend has caught up with it. Each is asked once.

    `waiting` says that the caller is blocked until these jobs end.
    """
    unended = [handle for handle in handles if handle.final is None]
    found: dict[Handle, Status] = {}
    for backend, batch in by_backend(unended).items():
        with full_disk_as_unreachable(batch[0].home):
            found.update(zip(batch, _ask_backend(backend, batch, waiting=waiting)))
    return [handle.final or found[handle] for handle in handles]


def _ask_backend(backend: Backend[Any], batch: list[Handle], *, waiting: bool) -> list[Status]:
    """The statuses of one backend's jobs. One whose files are damaged counts as lost."""
    try:
        presences = backend.reconcile([handle.id for handle in batch], waiting=waiting)
        return [handle.refresh(presence) for handle, presence in zip(batch, presences)]
    except Damaged as problem:
        if len(batch) > 1:  # One damaged job hides no other.
            return [_ask_backend(backend, [handle], waiting=waiting)[0] for handle in batch]
        (handle,) = batch
        handle.final = endings.lost(
            f"It cannot be followed, since {problem}; `farside rm --force {handle.id}` forgets it."
        )
        return [handle.final]


def _most_ranks(record: Record) -> int:
    """How many ranks a job can have. The true number may depend on its machines' GPUs."""
    from farside.node.distributed.rank_env import is_torchrun

    spec = record.spec
    if is_torchrun(record.command or ()):
        workers_per_node = 1
    else:
        gpus = max((request.count or _MOST_GPUS for request in spec.resources.gpus), default=0)
        workers_per_node = spec.workers(gpus)
    return spec.servers + spec.node_count * workers_per_node


def _rank_filter(handle: Handle, rank: int) -> RankFilter | None:
    """The filter for one rank's lines. A job of one process has no marks, and needs none."""
    most = _most_ranks(handle.record)
    if rank not in range(most):
        raise SpecError(
            f"Job {handle.id} has no rank {rank!r}. It has at most {most}; they count from 0, "
            "and each torchrun is one."
        )
    return RankFilter(rank) if most > 1 else None


class Tail:
    """A reader of a job's output that keeps its place, across the job's attempts.

    With `rank` it gives that rank's lines alone.
    """

    def __init__(self, handle: Handle, rank: int | None = None) -> None:
        self._handle = handle
        self._rank = rank
        self._last_to_print = 0  # The latest attempt of which a read has given any output.
        self._seek(attempt=1, offset=0)

    def _seek(self, attempt: int, offset: int) -> None:
        """Go to a place at which a frame begins."""
        self._filter = None if self._rank is None else _rank_filter(self._handle, self._rank)
        self._attempt = attempt
        self._offset = offset
        self._frames = FrameReader()

    def read(self, status: Status) -> Iterator[tuple[int, bytes]]:
        """The pieces of each stream written since the last read, and by the time of `status`."""
        try:
            yield from self._read_on(status)
        except Unreachable:  # The next read goes on from here.
            if status.state.final:
                raise

    def is_still_queued(self, status: Status) -> bool:
        """Whether a status says that the job waits, and no output has since shown that it runs."""
        return status.state == State.QUEUED and self._last_to_print < status.attempt

    def _read_on(self, status: Status) -> Iterator[tuple[int, bytes]]:
        while True:
            data = self._handle.read(in_attempt(self._attempt, OUTPUT), self._offset, _CHUNK)
            self._offset += len(data)
            pieces = self._frames.feed(data)
            if self._filter:
                pieces = self._filter.of(pieces)
            for stream, piece in pieces:
                if stream not in NOTES:
                    self._last_to_print = self._attempt
                yield stream, piece

            is_at_end_of_file = len(data) < _CHUNK
            if is_at_end_of_file:
                if self._attempt >= status.attempt:
                    return
                self._go_to_next_attempt()

    def _go_to_next_attempt(self) -> None:
        self._attempt += 1
        self._offset = 0
        self._frames = FrameReader()
