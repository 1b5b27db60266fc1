"""Starts and stops the board, and chooses the jobs that it shows.

The board is one detached TensorBoard for each home and host, whose code is in `process.py`. That
process holds a lock for as long as it lives, so a recorded process id is believed only then.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import IO, Any

from farside.model.errors import Error, SpecError, missing_extra
from farside.node.agent.agent_client import detach
from farside.node.runner.launch import python_command
from farside.state.files import append, discard, lock_if_free, open_private, read_bytes, remove_tree
from farside.state.home import Home
from farside.state.job_index import JobStore

_TIMEOUT = 120.0  # Seconds. TensorBoard imports TensorFlow, where that is installed.
_POLL_INTERVAL = 0.02


class Board:
    """The board of one home on this host, whether or not its process is running."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.folder = f"{home.path}/boards/{home.name}"
        self.runs_folder = f"{self.folder}/runs"  # The event files that TensorBoard reads.
        self.info_file = f"{self.folder}/board.json"  # The process's `pid`, and then its `address`.
        self._jobs_folder = f"{self.folder}/jobs"  # An empty file for each job to show.
        self._log_file = f"{home.path}/board.log"

    def jobs(self) -> set[str]:
        """The ids of the jobs to show, less any that were removed."""
        store = JobStore(self.home)
        try:
            return {job for job in os.listdir(self._jobs_folder) if store.exists(job)}
        except FileNotFoundError:
            return set()

    def show(self, jobs: Iterable[str], port: int | None = None) -> str:
        """Add jobs to the board, which starts if need be, and return its address."""
        if not find_spec("tensorboard"):
            raise SpecError(missing_extra("board", "Starting TensorBoard"))
        with self.locked():
            self._start_unless_running(jobs, port)
            address = self._wait_for_info("address")
            if not address:
                remove_tree(self.folder)
                cause = self._last_log_line().rstrip(".")
                raise Error(f"TensorBoard did not start: {cause}. See {self._log_file}.")
            if port and not address.endswith(f":{port}/"):
                cure = "leave out --port, or end it with `farside board --stop`"
                raise SpecError(f"TensorBoard is already at {address}; {cure}.")
            self._add(jobs)
            return str(address)

    def address(self) -> str | None:
        """The board's URL, or None if it is not running."""
        with self.locked():
            return self._wait_for_info("address") or None

    def drop(self, jobs: Iterable[str]) -> None:
        """Take jobs off the board. One that is not on it is passed over."""
        for job in jobs:
            discard(f"{self._jobs_folder}/{job}")

    def stop(self) -> bool:
        """End the board's process and delete its copies. False if it was not running."""
        with self.locked():
            pid = self._wait_for_info("pid")
            if pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)  # It has nothing to save.
                self._wait_for_exit()
            remove_tree(self.folder)
            return bool(pid)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep others from starting or ending the board."""
        with open(f"{self.home.lock}.boarding", "ab", opener=open_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @property
    def _process_lock(self) -> str:
        """The path of the lock that the board's process holds for as long as it lives."""
        return f"{self.home.lock}.board"

    def _add(self, jobs: Iterable[str]) -> None:
        self.home.make(self._jobs_folder)
        for job in jobs:
            append(f"{self._jobs_folder}/{job}", b"")

    def _start_unless_running(self, jobs: Iterable[str], port: int | None) -> None:
        with lock_if_free(self._process_lock) as lock:
            if not lock:
                return
            remove_tree(self.folder)  # What a killed process left.
            self._add(jobs)  # A process that finds no jobs leaves at once.
            self._start(lock, port)

    def _start(self, lock: IO[bytes], port: int | None) -> None:
        """Start the board's process, and hand it the lock that it holds for life."""
        arguments = [str(lock.fileno()), json.dumps(port), self.home.path]
        command = python_command([sys.executable], "farside.board.process", *arguments)
        with open(self._log_file, "wb", opener=open_private) as log:
            detach(command, log, [lock.fileno()], None)

    def _last_log_line(self) -> str:
        log = read_bytes(self._log_file).decode(errors="replace")
        return log.strip().rpartition("\n")[2]

    def _is_running(self) -> bool:
        with lock_if_free(self._process_lock) as lock:
            return not lock

    def _wait_for_info(self, key: str) -> Any:
        """Wait for the process to put a value in `info_file`. None as soon as no process lives."""
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            if not self._is_running():
                return None
            info = json.loads(read_bytes(self.info_file) or "{}")
            if value := info.get(key):
                return value
            time.sleep(_POLL_INTERVAL)
        raise self._timeout_error()

    def _wait_for_exit(self) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            if not self._is_running():
                return
            time.sleep(_POLL_INTERVAL)
        raise self._timeout_error()

    def _timeout_error(self) -> Error:
        return Error(
            f"TensorBoard does not answer; see {self._log_file}, and `farside board --stop`."
        )
