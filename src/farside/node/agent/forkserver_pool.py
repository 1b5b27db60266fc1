"""The agent's warm forkservers: their runners, and how long each is kept."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Mapping, Sequence

from farside.model.record import Record
from farside.node.agent.forkserver_key import ForkserverKey
from farside.node.agent.forkserver_process import Spawned
from farside.state.files import json_line
from farside.state.home import Home

MOST = 4
_SPARE_RUNNERS = 2


def _send(control: socket.socket, order: object, handed: socket.socket | None = None) -> None:
    body = json_line(order)
    descriptors = [handed.fileno()] if handed else []
    with contextlib.suppress(ConnectionError):  # What was handed closes, and the agent sees that.
        socket.send_fds(control, [len(body).to_bytes(4, "big") + body], descriptors)


class Forkserver:
    def __init__(self, process: Spawned, forkserver_key: ForkserverKey) -> None:
        self.process = process
        self.forkserver_key = forkserver_key
        self.expires = 0.0
        self.said = b""
        self._loaded: set[str] | None = None
        self._idle: list[socket.socket] = []
        self._busy: dict[str, socket.socket] = {}
        self._control = socket.socket(fileno=process.control)
        self.output = open(process.output, "rb", buffering=0)  # noqa: SIM115
        os.set_blocking(self.output.fileno(), False)

    def load(self, modules: Sequence[str]) -> None:
        """Have it import those of `modules` that it has not, for the runners that it forks next."""
        if self.forkserver_key.warm and (
            self._loaded is None or not self._loaded.issuperset(modules)
        ):
            self._loaded = {*(self._loaded or ()), *modules}
            self._dismiss_runners()
            path, cores = self.forkserver_key.library_path, self.forkserver_key.cores
            _send(self._control, {"path": path, "cores": cores, "modules": modules})

    def run(self, job: str, grant: Mapping[str, object], listener: socket.socket) -> None:
        """Give an attempt to an idle runner, or a new one, which takes over the listener."""
        if self._idle:
            runner = self._idle.pop()
        else:
            runner, theirs = socket.socketpair()
            with theirs:
                _send(self._control, {}, theirs)
        self._busy[job] = runner
        _send(runner, {"job": job, "grant": grant, "warm": self.forkserver_key.warm}, listener)

    def take_back(self, job: str, *, reuse: bool) -> None:
        if (runner := self._busy.pop(job, None)) and reuse:
            self._idle.append(runner)
        elif runner:
            runner.close()

    def shed_runner(self) -> None:
        if len(self._idle) > _SPARE_RUNNERS:
            self._idle.pop(0).close()

    def _dismiss_runners(self) -> None:
        """Each leaves when it has finished the attempt that it may have."""
        for runner in (*self._idle, *self._busy.values()):
            runner.close()
        self._idle, self._busy = [], {}

    def relay(self) -> bool:
        """Copy what it printed to the agent's log. False once nothing more can come."""
        data = None if self.output.closed else self.output.read(2**16)
        if data:
            self.said = (self.said + data)[-2000:]
            with contextlib.suppress(OSError):
                os.write(2, data)
        return data != b""

    def retire(self) -> None:
        """It leaves after the orders that it has been sent. Running jobs go on."""
        self._dismiss_runners()
        self._control.close()


class ForkserverPool:
    def __init__(self, home: Home, first: Spawned | None) -> None:
        self._home = home
        self._born = time.monotonic()
        self._first = first  # Started ahead, for the job that the agent was started for.
        self._kept: dict[ForkserverKey, Forkserver] = {}  # The least recently used comes first.
        self._retired: list[Forkserver] = []
        self._imports_by_key: dict[str, list[str]] = {}
        self.fresh: list[Forkserver] = []  # For the server to attend to.
        self.unsafe: set[ForkserverKey] = set()

    def modules(self, record: Record) -> list[str]:
        """What to import for a job: what it names, what it used last time, what it asks for."""
        call = record.call
        known = (
            [*call.imports, *self._imports_by_key.get(call.warm_key, [])]
            if call and call.warm_key
            else []
        )
        return list(dict.fromkeys([*known, *record.spec.named_preloads]))

    def learn(self, record: Record, used: list[str]) -> None:
        if record.call and record.call.warm_key:
            self._imports_by_key[record.call.warm_key] = used

    def get(self, forkserver_key: ForkserverKey, keep: float) -> Forkserver:
        forkserver = self._kept.pop(forkserver_key, None)
        if forkserver is None:
            wanted = forkserver_key.process(self._home)
            process = self._first if self._first and self._first.made_from == wanted else None
            self._first = None if process else self._first
            forkserver = Forkserver(process or Spawned(*wanted), forkserver_key)
            self.fresh.append(forkserver)
        self._kept[forkserver_key] = forkserver
        self.keep(forkserver, keep)
        while len(self._kept) > MOST:
            self.discard(next(iter(self._kept.values())))
        return forkserver

    def keep(self, forkserver: Forkserver, seconds: float) -> None:
        forkserver.expires = max(forkserver.expires, time.monotonic() + seconds)

    def discard(self, forkserver: Forkserver) -> None:
        if self._kept.get(forkserver.forkserver_key) is forkserver:
            self._retired.append(self._kept.pop(forkserver.forkserver_key))
            forkserver.retire()

    def tidy(self) -> None:
        if self._first and time.monotonic() > self._born + 2:  # Its job needed another, or waits.
            unused, self._first = Forkserver(self._first, ForkserverKey(())), None
            unused.retire()
            unused.output.close()
            self._retired.append(unused)
        for forkserver in list(self._kept.values()):
            forkserver.shed_runner()
            if forkserver.expires < time.monotonic() or forkserver.process.ended():
                self.discard(forkserver)
        self._retired = [old for old in self._retired if not old.process.ended()]

    def __len__(self) -> int:
        return len(self._kept)
