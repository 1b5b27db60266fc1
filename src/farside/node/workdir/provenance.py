"""Remembers which job last wrote a file in the user's own folders.

That tells a job's work from the user's edit: only an edit must be guarded from a later job, or
hidden from one that was submitted before it.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from typing import Any

from farside.state.files import open_private, read_json_or_none, stamp, write_json

WRITERS = "writers"  # In the state folder: a file for each of the user's folders.


class Provenance:
    """The notes on which job wrote each file.

    It reads each folder's notes once, so use a new one to see what others have noted since.
    """

    def __init__(self, home: str) -> None:
        self._top = f"{home}/{WRITERS}"
        self._notes: dict[str, dict[str, Any]] = {}
        self._changed: set[str] = set()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Keep other jobs and clients from placing files, and store the new notes at the end."""
        os.makedirs(self._top, 0o700, exist_ok=True)
        with open(f"{self._top}/lock", "ab", opener=open_private) as lock:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            self._notes.clear()
            try:
                yield
            finally:
                self._store()

    def writer_of(self, path: str) -> str | None:
        """The job that wrote a file, if nothing has changed the file since."""
        folder, _, name = path.rpartition("/")
        note = self._notes_on(folder).get(name)
        if note is None or tuple(note["stamp"]) != stamp(path):
            return None
        return str(note["job"])

    def note(self, path: str, job: str) -> None:
        """Record that a job wrote a file as it now is. Call it within `updating`."""
        folder, _, name = path.rpartition("/")
        if found := stamp(path):
            self._notes_on(folder)[name] = {"job": job, "stamp": found}
            self._changed.add(folder)

    def _file_for(self, folder: str) -> str:
        key = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:24]
        return f"{self._top}/{key}.json"

    def _notes_on(self, folder: str) -> dict[str, Any]:
        if folder not in self._notes:
            self._notes[folder] = read_json_or_none(self._file_for(folder)) or {}
        return self._notes[folder]

    def _store(self) -> None:
        while self._changed:
            folder = self._changed.pop()
            with contextlib.suppress(OSError):  # With no note, a file counts as the user's own.
                write_json(self._file_for(folder), self._notes[folder])


def jobs_named_in(path: str) -> set[str]:
    """The jobs that one file of notes speaks of."""
    return {note["job"] for note in (read_json_or_none(path) or {}).values()}
