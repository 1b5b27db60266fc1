"""Logs which of the user's files a cached job reads, and which folders it lists.

A job's own writes do not make it out of date, unless they change what it has read.
`sitecustomize.py` loads this file, which likewise imports nothing from farside.
"""

from __future__ import annotations

import errno
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_LOGGED = 10_000  # Paths that one Python logs. It then logs that it may have read any.
_STARTS_AFRESH = os.O_TRUNC | os.O_EXCL
_FULL_DISK_PAUSE = 0.1  # Seconds.


class ReadLog:
    """Appends to the job's `cache-reads`: a file's path, a folder's with a slash, or a star."""

    def __init__(self, job: str, root: str, work: str) -> None:
        """`root` is the project, and `work` the job's own directory. Both end in a slash."""
        self._file = f"{job}/cache-reads"
        self._root = root
        self._work = work
        self._state_folder = job.rsplit("/", 2)[0] + "/"
        self._submitted = os.stat(f"{job}/cache.json").st_mtime_ns
        self._made: set[str] = set()  # The files that it has begun afresh.
        self._appended: set[str] = set()
        self._logged: set[str] = set()

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        try:
            if event == "open":
                self._note_open(arguments[0], flags=arguments[2])
            elif event in ("os.listdir", "os.scandir"):
                self._note_listing(arguments[0])
        except Exception:  # A descriptor or Python's exit must not fail the caller.
            pass

    def _note_open(self, file: Any, flags: int) -> None:
        path = self._users_path(file)
        if not path or path.endswith((".py", ".pyc")):
            return
        if flags & _STARTS_AFRESH:
            self._made.add(path)
        elif flags & os.O_WRONLY:
            self._appended.add(path)
        elif path not in self._made and (path in self._appended or not self._is_new(file)):
            self._log(path)

    def _note_listing(self, folder: Any) -> None:
        path = self._users_path(folder)
        if path and os.path.abspath(folder) not in sys.path:  # Imports list those.
            self._log(f"{path}/")

    def _is_new(self, file: Any) -> bool:
        """Whether a file has been written since the submit, as by the job's compiled code."""
        return os.path.exists(file) and os.stat(file).st_mtime_ns > self._submitted

    def _users_path(self, file: Any) -> str | None:
        """Where a file is in the user's project, if it is."""
        path = os.path.abspath(os.fsdecode(file))
        if path.startswith(self._work):
            path = f"/{path[len(self._work) :]}"
        is_users = path.startswith(self._root) and not path.startswith(self._state_folder)
        return path if is_users and "-packages/" not in path else None

    def _log(self, entry: str) -> None:
        """Wait for room if need be. With a read left out, the cache would give a stale result."""
        if len(self._logged) >= _MOST_LOGGED:
            entry = "*"
        if entry in self._logged:
            return
        self._logged.add(entry)
        data = os.fsencode(entry) + b"\0"
        separator = b""
        while not self._append(separator + data):
            separator = b"\0"  # A part of it may have been written.
            time.sleep(_FULL_DISK_PAUSE)

    def _append(self, data: bytes) -> bool:
        """Add to the log. False if the disk is full."""
        try:
            descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            with open(descriptor, "wb") as stream:
                stream.write(data)
        except OSError as problem:
            if problem.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return False
        return True
