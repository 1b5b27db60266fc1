"""Keeps `farside gc` and submits apart, by empty files: a home may be on NFS, or be a bucket.

Each side leaves its mark and only then looks for the other's, so at least one sees the other.
A submit then waits, and a collection makes way.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from farside.model.backoff import backoff
from farside.model.errors import TargetError
from farside.state.files import append, discard, read_bytes
from farside.state.home import HOST, Home
from farside.state.job_folder import RECORD

# The kinds of mark.
SUBMIT = "submit"
COLLECTION = "gc"
AGENT = "agent"
RPC_SERVER = "desk"
_BLOCKING_KINDS = (SUBMIT, COLLECTION)  # The others only keep a runtime bundle from deletion.

_DAY = 86400
# Seconds for which a mark counts, where its process cannot be looked for.
_LIFETIMES = {SUBMIT: _DAY, COLLECTION: 600, AGENT: 7 * _DAY, RPC_SERVER: 7 * _DAY}
_MARK_NAME = rf"({'|'.join(_LIFETIMES)})\.(\d+)\.(\w+)\.([1-9]\d*)\.(\w+)"

PATIENCE = 10.0  # Seconds for which a collection looks for a moment with no submit.
_SHORTEST_PAUSE = 0.02  # Seconds between two looks at the marks.
_LONGEST_PAUSE = 1

_IN_FLIGHT = 5  # Seconds in which the last request of a submitter that died may still arrive.
_TOUCH_LIMIT = 60  # Seconds within which a live submitter on another host touches its record.

_THIS_HOST = f"{zlib.crc32(os.fsencode(HOST)):08x}"
# The fields of /proc/PID/stat, counted from the one after the command's name.
_STATE_FIELD = 0
_START_TIME_FIELD = 19


def _start_time(pid: int | str) -> str | None:
    """A process's start time, which tells it from a later process of the same number.

    It is None for a zombie, and empty where /proc does not give it, as on any system but Linux.
    """
    _, _, after_name = read_bytes(f"/proc/{pid}/stat").rpartition(b")")
    fields = after_name.decode().split()
    if fields and fields[_STATE_FIELD] == "Z":
        return None
    if len(fields) <= _START_TIME_FIELD:
        return ""
    return fields[_START_TIME_FIELD]


class Mark(NamedTuple):
    """An empty file that says that a process is at work. Its name is these fields."""

    kind: str
    made: str  # In seconds since the epoch.
    host: str
    pid: str
    about: str  # A runtime bundle's name, or else RANDOM_START with the process's start time.

    @property
    def name(self) -> str:
        return ".".join(self)

    @property
    def here(self) -> bool:
        """Whether it was made on this host."""
        return self.host == _THIS_HOST

    @property
    def live(self) -> bool:
        """Whether it still counts."""
        is_recent = time.time() < int(self.made) + _LIFETIMES[self.kind]
        if not self.here:
            return is_recent
        # Those that hold others up lapse here too, since a process's number may be given again.
        if self.kind in _BLOCKING_KINDS and not is_recent:
            return False
        return self.process_lives

    @property
    def process_lives(self) -> bool:
        """Whether the process that made it still runs. Ask only of a mark that was made here."""
        try:
            os.kill(int(self.pid), 0)
        except (OSError, OverflowError):  # One that is another user's has only got its number.
            return False
        _, separator, recorded_start = self.about.partition("_")
        start = _start_time(self.pid)
        if separator:
            return start == recorded_start
        return start is not None


class GcLock:
    """The marks in one state folder or store, which `place` names in messages.

    `names`, `add` and `drop` list, create and delete the marks' files. `host` is this host's only
    where that name cannot be another machine's.
    """

    def __init__(
        self,
        place: str,
        names: Callable[[], list[str]],
        add: Callable[[str], object],
        drop: Callable[[str], object],
        host: str = "any",
    ) -> None:
        self._place = place
        self._names = names
        self._add = add
        self.drop = drop
        self._host = host

    def marks(self) -> list[Mark]:
        """All the marks, live or not."""
        matches = (re.fullmatch(_MARK_NAME, name) for name in self._names())
        return [Mark._make(match.groups()) for match in matches if match]

    @contextlib.contextmanager
    def marked(self, kind: str, about: str = "") -> Iterator[Mark]:
        """Leave a mark of this process for as long as the block runs."""
        pid = os.getpid()
        if not about:
            about = f"{os.urandom(6).hex()}_{_start_time(pid)}"
        now = int(time.time())
        mark = Mark(kind=kind, made=str(now), host=self._host, pid=str(pid), about=about)
        self._add(mark.name)
        try:
            yield mark
        finally:
            with contextlib.suppress(OSError, TargetError):  # It will lapse.
                self.drop(mark.name)

    @contextlib.contextmanager
    def submitting(self) -> Iterator[None]:
        """Wait for any collection, and keep others off, so that what is found or written stays."""
        with self.marked(SUBMIT):
            # There is no deadline, since a collection's mark lapses by itself.
            for _ in backoff(first=_SHORTEST_PAUSE, longest=_LONGEST_PAUSE, deadline=math.inf):
                if not any(mark.kind == COLLECTION and mark.live for mark in self.marks()):
                    break
            yield

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Callable[[], None]]:
        """Find a moment with no submit or other collection, and keep those off during the block.

        Yields a check to call before each deletion. It raises well before the mark lapses.
        """
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with self.marked(COLLECTION) as own:
                if not self._is_blocked(own):
                    yield partial(self._check_in_time, own)
                    return
            jitter = os.urandom(1)[0] / 5000  # Up to 0.05 s, so that two collections part.
            time.sleep(_SHORTEST_PAUSE + jitter)
        raise TargetError(
            f"A submit is using {self._place}, so what jobs share was left there; try again later."
        )

    def _is_blocked(self, own: Mark) -> bool:
        """Whether a submit, or a collection other than the one that made `own`, is under way."""
        others = (mark for mark in self.marks() if mark != own)
        return any(mark.kind in _BLOCKING_KINDS and mark.live for mark in others)

    def _check_in_time(self, own: Mark) -> None:
        if time.time() > int(own.made) + _LIFETIMES[COLLECTION] / 2:
            raise TargetError(f"Cleaning {self._place} took too long; run it again.")


def gc_lock_of(home: Home) -> GcLock:
    """The lock of a state folder, whose marks are in `holds/`."""
    folder = f"{home.path}/holds"

    def names() -> list[str]:
        return os.listdir(folder) if os.path.isdir(folder) else []

    def add(name: str) -> None:
        try:
            if name.startswith(AGENT) and not os.path.isdir(home.path):
                return  # An agent leaves when its home is gone, so it must not make that again.
            home.make(folder)
            append(f"{folder}/{name}", b"")
        except OSError:  # Others say better that nothing can be stored. A full disk needs its gc.
            pass

    def drop(name: str) -> None:
        discard(f"{folder}/{name}")

    return GcLock(home.path, names, add, drop, host=_THIS_HOST)


def submitting(home: Home) -> contextlib.AbstractContextManager[None]:
    """Keep `gc` from a state folder for as long as the block runs."""
    return gc_lock_of(home).submitting()


def is_being_submitted(home: Home, job: str) -> bool:
    """Whether a job that its target does not have may yet be handed over.

    On another host, its submitter shows that it lives by touching the record.
    """
    submits = [mark for mark in gc_lock_of(home).marks() if mark.kind == SUBMIT]
    if any(mark.here and mark.process_lives for mark in submits):
        return True
    try:
        since_touched = abs(time.time() - os.path.getmtime(home.job(job) / RECORD))
    except OSError:
        return False
    if all(mark.here for mark in submits):  # So its submitter is dead.
        return since_touched < _IN_FLIGHT
    return since_touched < _TOUCH_LIMIT


def running_from(home: Home, kind: str, root: str) -> contextlib.AbstractContextManager[object]:
    """Keep `gc` from the runtime bundle of a process that may outlast all jobs.

    `root` is the folder from which the process imported farside, which may be no bundle.
    """
    folder, name = os.path.split(root)
    bundle = name if folder == f"{home.path}/kits" else ""
    return gc_lock_of(home).marked(kind, about=bundle)
