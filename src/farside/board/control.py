"""The board: one detached TensorBoard for each home and host, and the jobs that it shows.

Its process holds a lock for as long as it lives, so a recorded process id is believed only then.
`boardroom.py` is that process.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from typing import IO, Any

from farside.model.errors import Error, SpecError, missing_extra
from farside.node.agent.agent_client import detach
from farside.node.runner.launch import python_command
from farside.state.files import append, discard, private, read_bytes, remove_tree, vacancy
from farside.state.home import Home
from farside.state.job_index import JobStore

_PATIENCE = 120.0  # Seconds. TensorBoard imports TensorFlow, where that is installed.


class Board:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.folder = f"{home.path}/boards/{home.name}"
        self.runs = f"{self.folder}/runs"
        self.facts = f"{self.folder}/board.json"
        self._marks = f"{self.folder}/jobs"
        self._log = f"{home.path}/board.log"

    def jobs(self) -> set[str]:
        """Those that it is to show, less any that were removed."""
        with contextlib.suppress(FileNotFoundError):
            return set(filter(JobStore(self.home).exists, os.listdir(self._marks)))
        return set()

    def show(self, jobs: Iterable[str], port: int | None = None) -> str:
        """Add jobs to the board, which starts if need be, and return its address."""
        if not find_spec("tensorboard"):
            raise SpecError(missing_extra("board", "Starting TensorBoard"))
        with self.turn():
            with vacancy(f"{self.home.lock}.board") as lock:
                if lock:
                    remove_tree(self.folder)  # What a killed one left.
                    self._mark(jobs)
                    self._start(lock, port)
            if not (address := self._known("address")):
                remove_tree(self.folder)
                said = read_bytes(self._log).decode(errors="replace").strip().rpartition("\n")[2]
                raise Error(f"TensorBoard did not start: {said.rstrip('.')}. See {self._log}.")
            if port and not address.endswith(f":{port}/"):
                cure = "leave out --port, or end it with `farside board --stop`"
                raise SpecError(f"TensorBoard is already at {address}; {cure}.")
            self._mark(jobs)
            return str(address)

    def address(self) -> str | None:
        with self.turn():
            return self._known("address") or None

    def drop(self, jobs: Iterable[str]) -> None:
        for job in jobs:
            discard(f"{self._marks}/{job}")

    def stop(self) -> bool:
        """End it and delete its copies. False if it was not running."""
        with self.turn():
            if pid := self._known("pid"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)  # It has nothing to save.
                self._wait(lambda: False)
            remove_tree(self.folder)
            return bool(pid)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keep others from starting or ending it."""
        with open(f"{self.home.lock}.boarding", "ab", opener=private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _mark(self, jobs: Iterable[str]) -> None:
        self.home.make(self._marks)
        for job in jobs:
            append(f"{self._marks}/{job}", b"")

    def _start(self, lock: IO[bytes], port: int | None) -> None:
        given = str(lock.fileno()), json.dumps(port), self.home.path
        words = python_command([sys.executable], "farside.board.process", *given)
        with open(self._log, "wb", opener=private) as log:
            detach(words, log, [lock.fileno()], None)

    def _known(self, fact: str) -> Any:
        return self._wait(lambda: json.loads(read_bytes(self.facts) or "{}").get(fact))

    def _wait(self, condition: Callable[[], Any]) -> Any:
        """The first true value of `condition()` while its process lives, or None once none does."""
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with vacancy(f"{self.home.lock}.board") as lock:
                if lock:
                    return None
            if value := condition():
                return value
            time.sleep(0.02)
        raise Error(f"TensorBoard does not answer; see {self._log}, and `farside board --stop`.")
