"""Keeps `farside gc` and submits apart, by empty files: a home may be on NFS, or be a bucket.

Each side leaves its mark and only then looks for the other's, so at least one sees the other.
A submit then waits, and a collection makes way.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from farside.model.errors import TargetError
from farside.state.files import append, discard, read_bytes
from farside.state.home import HOST, Home
from farside.state.job_folder import RECORD

SUBMIT, COLLECTION, AGENT, RPC_SERVER = "submit", "gc", "agent", "desk"
# Seconds for which a mark counts, where its process cannot be looked for.
LASTS = {SUBMIT: 86400, COLLECTION: 600, AGENT: 7 * 86400, RPC_SERVER: 7 * 86400}
PATIENCE = 10.0  # Seconds for which a collection looks for a moment with no submit.
_ON_ITS_WAY = 5  # Seconds in which the last request of a submitter that died may still arrive.
_HERE = f"{zlib.crc32(os.fsencode(HOST)):08x}"


def _started(pid: int | str) -> str | None:
    """What tells a process from a later one of its number, on Linux. None if it is a zombie."""
    stat = read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()
    return None if stat[:1] == ["Z"] else "".join(stat[19:20])


class Mark(NamedTuple):
    kind: str
    made: str
    host: str
    pid: str
    about: str

    @property
    def name(self) -> str:
        return ".".join(self)

    @property
    def here(self) -> bool:
        return self.host == _HERE

    @property
    def live(self) -> bool:
        recent = time.time() < int(self.made) + LASTS[self.kind]
        # Those that hold others up lapse here too, since a process's number may be given again.
        if not self.here or (self.kind in (SUBMIT, COLLECTION) and not recent):
            return recent
        return self.process_lives

    @property
    def process_lives(self) -> bool:
        """For one that was made here."""
        try:
            os.kill(int(self.pid), 0)
        except (OSError, OverflowError):  # One that is another user's has only got its number.
            return False
        _, told, started = self.about.partition("_")
        return _started(self.pid) == started if told else _started(self.pid) is not None


class GcLock:
    """The marks in one place. `host` is ours only where that name cannot be another machine's."""

    def __init__(
        self,
        place: str,
        names: Callable[[], list[str]],
        add: Callable[[str], object],
        drop: Callable[[str], object],
        host: str = "any",
    ) -> None:
        self._place, self._names, self._add, self.drop, self._host = place, names, add, drop, host

    def marks(self) -> list[Mark]:
        form = rf"({'|'.join(LASTS)})\.(\d+)\.(\w+)\.([1-9]\d*)\.(\w+)"
        return [Mark(*m.groups()) for name in self._names() if (m := re.fullmatch(form, name))]

    @contextlib.contextmanager
    def marked(self, kind: str, about: str = "") -> Iterator[Mark]:
        about = about or f"{os.urandom(6).hex()}_{_started(os.getpid())}"
        mark = Mark(kind, str(int(time.time())), self._host, str(os.getpid()), about)
        self._add(mark.name)
        try:
            yield mark
        finally:
            with contextlib.suppress(OSError, TargetError):  # It will lapse.
                self.drop(mark.name)

    @contextlib.contextmanager
    def submitting(self) -> Iterator[None]:
        """Nothing is collected meanwhile, so what is found or written here stays."""
        with self.marked(SUBMIT):
            pause = 0.02
            while any(mark.kind == COLLECTION and mark.live for mark in self.marks()):
                time.sleep(pause := min(1, pause * 1.2))
            yield

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Callable[[], None]]:
        """No submit is under way meanwhile. What it gives is to be called before each deletion."""
        deadline, kinds = time.monotonic() + PATIENCE, (SUBMIT, COLLECTION)

        def check() -> None:
            if time.time() > int(own.made) + LASTS[COLLECTION] / 2:
                raise TargetError(f"Cleaning {self._place} took too long; run it again.")

        while time.monotonic() < deadline:
            with self.marked(COLLECTION) as own:
                if not any(m.kind in kinds and m != own and m.live for m in self.marks()):
                    yield check
                    return
            time.sleep(0.02 + os.urandom(1)[0] / 5000)
        raise TargetError(
            f"A submit is using {self._place}, so what jobs share was left there; try again later."
        )


def holds_of(home: Home) -> GcLock:
    folder = f"{home.path}/holds"

    def names() -> list[str]:
        return os.listdir(folder) if os.path.isdir(folder) else []

    def add(name: str) -> None:
        try:
            if name.startswith(AGENT) and not os.path.isdir(home.path):
                return  # It leaves when its home is gone, so it must not make that again.
            home.make(folder)
            append(f"{folder}/{name}", b"")
        except OSError:  # Others say better that nothing can be stored. A full disk needs its gc.
            pass

    return GcLock(home.path, names, add, lambda name: discard(f"{folder}/{name}"), _HERE)


def submitting(home: Home) -> contextlib.AbstractContextManager[None]:
    return holds_of(home).submitting()


def is_being_submitted(home: Home, job: str) -> bool:
    """Whether a job that its target does not have may yet be handed over.

    On another host, its submitter shows that it lives by touching the record.
    """
    marks = [mark for mark in holds_of(home).marks() if mark.kind == SUBMIT]
    if any(mark.here and mark.process_lives for mark in marks):
        return True
    with contextlib.suppress(OSError):
        untouched = abs(time.time() - os.path.getmtime(home.job(job) / RECORD))
        return untouched < (_ON_ITS_WAY if all(mark.here for mark in marks) else 60)
    return False


def running_from(home: Home, kind: str, root: str) -> contextlib.AbstractContextManager[object]:
    """Keep `gc` from the runtime bundle of a process that may outlast all jobs."""
    folder, name = os.path.split(root)
    return holds_of(home).marked(kind, name if folder == f"{home.path}/kits" else "")
