"""One stored job together with the backend that has it: all reading of a job goes through here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from farside.backends.api import Backend
from farside.client.status import status_of
from farside.client.targets import Target, needing_room
from farside.model import debug_log, endings
from farside.model.errors import SpecError, Unreachable
from farside.model.presence import Absent, Presence, Waiting
from farside.model.record import Record
from farside.model.resources import Resources
from farside.model.status import Status
from farside.node.distributed.rank_env import is_torchrun
from farside.state.files import Damaged
from farside.state.gc_lock import is_being_submitted
from farside.state.home import Home
from farside.state.job_folder import OUTPUT, Progress, in_attempt, read_progress
from farside.state.log_frames import FrameReader, RankFilter

_CHUNK = 2**20


@cache
def backend_at(home: Home, url: str) -> Backend[Any]:
    """Reading a job does not depend on its target's name still being configured."""
    return Target(url, url).backend(home)


class Handle:
    def __init__(self, home: Home, record: Record) -> None:
        self.home = home
        self.record = record
        self.id = record.id
        self.backend = backend_at(home, record.url)
        self.final: Status | None = None
        self.unfetched = False  # Whether `run` failed to bring its outputs home.
        self.hint: str | None = None  # On a failure, from what this machine knows.
        self._progress = Progress()
        self._last_logged = ""

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        try:
            with needing_room(self.home), self.backend.open(self.id, name, offset) as file:
                return file.read(size)
        except FileNotFoundError:
            return b""

    def status(self) -> Status:
        return statuses([self])[0]

    def judge(self, presence: Presence) -> Status:
        self._progress = read_progress(self.read)
        if isinstance(presence, Absent) and self._progress == Progress():
            if is_being_submitted(self.home, self.id):
                presence = Waiting("Being submitted.")
            else:  # Its submit may have finished since it was looked for.
                (presence,) = self.backend.observe([self.id])
                self._progress = read_progress(self.read)
        status = status_of(self._progress, presence)
        if status.state.final and self._progress.missing:
            from farside.client.hints import hint

            with contextlib.suppress(OSError):  # Its snapshot may have been cleared away.
                self.hint = hint(self.home, self.record, self._progress.missing)
            if self.hint:
                status = replace(status, message=f"{status.message.rstrip('.')}. {self.hint}")
        if debug_log.is_on() and status.message != self._last_logged:
            self._last_logged = status.message
            debug_log.debug(f"job {self.id} is {status.headline}, in attempt {status.attempt}")
        if status.state.final:
            self.final = status
            if self.record.spec.notify:
                from farside.client.watcher import remind

                remind(self.home, self.id)
        return status

    @property
    def resources(self) -> Resources:
        """Those of the attempt last seen, which a retry may have raised."""
        return self._progress.resources(self.record.spec)

    @property
    def is_log_cut(self) -> bool:
        """Whether the job was seen to end with a log that lacks some of its output."""
        return self._progress.is_log_cut

    @property
    def failed_rank(self) -> str:
        """The title of the rank that was seen to fail first, such as `Rank 2`; else empty."""
        return self._progress.failed_rank


def statuses(handles: Sequence[Handle], *, waiting: bool = False) -> list[Status]:
    """The status of each job, once its backend has caught up with it. Each is asked once."""
    unsettled: dict[Backend[Any], list[Handle]] = {}
    for handle in handles:
        if handle.final is None:
            unsettled.setdefault(handle.backend, []).append(handle)
    found: dict[Handle, Status] = {}
    for backend, batch in unsettled.items():
        with needing_room(batch[0].home):
            found.update(zip(batch, _judged(backend, batch, waiting)))
    return [handle.final or found[handle] for handle in handles]


def _judged(backend: Backend[Any], batch: list[Handle], waiting: bool) -> list[Status]:
    try:
        seen = backend.reconcile([handle.id for handle in batch], waiting=waiting)
        return [handle.judge(presence) for handle, presence in zip(batch, seen)]
    except Damaged as problem:
        if len(batch) > 1:  # One damaged job hides no other.
            return [_judged(backend, [handle], waiting)[0] for handle in batch]
        (handle,) = batch
        handle.final = endings.lost(
            f"It cannot be followed, since {problem}; `farside rm --force {handle.id}` forgets it."
        )
        return [handle.final]


class Tail:
    """A place in a job's output, across its attempts; with `rank`, in that rank's lines."""

    def __init__(self, handle: Handle, rank: int | None = None) -> None:
        spec, self._filter = handle.record.spec, None
        gpus = max((ask.count or 128 for ask in spec.resources.gpus), default=0)
        each = 1 if is_torchrun(handle.record.command or ()) else spec.workers(gpus)
        most = spec.servers + spec.node_count * each
        if rank is not None and rank not in range(most):
            raise SpecError(
                f"Job {handle.id} has no rank {rank!r}. It has at most {most}; they count from 0, "
                "and each torchrun is one."
            )
        if rank is not None and most > 1:
            self._filter = RankFilter(rank)
        self._handle = handle
        self._attempt = 1
        self._offset = 0
        self._frames = FrameReader()

    def read(self, status: Status) -> Iterator[tuple[int, bytes]]:
        """The pieces of each stream written since the last read, and by the time of `status`."""
        while True:
            try:
                data = self._handle.read(in_attempt(self._attempt, OUTPUT), self._offset, _CHUNK)
            except Unreachable:
                if status.state.final:
                    raise
                return  # The next read goes on from here.
            self._offset += len(data)
            pieces = self._frames.feed(data)
            yield from self._filter.of(pieces) if self._filter else pieces
            if len(data) < _CHUNK:
                if self._attempt >= status.attempt:
                    return
                self._attempt, self._offset, self._frames = self._attempt + 1, 0, FrameReader()
