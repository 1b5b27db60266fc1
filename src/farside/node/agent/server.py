"""The agent's process: it answers on a private Unix socket, and leaves when it has been idle."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import time
from collections import deque
from functools import partial
from typing import Any, NamedTuple

from farside.model import debug_log
from farside.model.errors import TargetError
from farside.model.record import FORMAT
from farside.model.stored import resolve
from farside.node.agent import agent_client
from farside.node.agent.allocation import Pool
from farside.node.agent.base_queue import BaseQueue
from farside.node.agent.forkserver_pool import Forkserver, ForkserverPool
from farside.node.agent.forkserver_process import Spawned
from farside.node.agent.host_queue import HostQueue
from farside.node.agent.memory_enforcement import memory_enforcement
from farside.node.runner.launch import ROOT
from farside.node.runner.rlimits import apply_rlimits, exceeds, own_rlimits
from farside.state import gc_lock
from farside.state.files import discard, json_line, read_bytes
from farside.state.home import Home

_TICK = 0.5
_LINGER = 1.0
_DEBUG_LINES = 500
_MOST_UNSENT = 2**22  # A watcher that falls this far behind is dropped, and starts again.


class _DebugLine(NamedTuple):
    """An agent keeps its latest, for any client whose debug log is on."""

    time: float
    text: str


class _Client:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.received = bytearray()
        self.unsent = bytearray()


def _queue_kind(home: Home) -> type[BaseQueue]:
    """A cluster's folder names the queue that speaks to its scheduler."""
    key = read_bytes(f"{home.cluster}/kind").decode()
    return resolve(key) if key else HostQueue


class Agent:
    def __init__(self, home: Home, listener: socket.socket, first: Spawned | None) -> None:
        self._home = home
        self._listener = listener
        self._debug_lines: deque[_DebugLine] = deque(maxlen=_DEBUG_LINES)
        debug_log.listen(lambda text: self._debug_lines.append(_DebugLine(time.time(), text)))
        self._selector = selectors.DefaultSelector()
        self._forkservers = ForkserverPool(home, first)
        self._queue = _queue_kind(home)(home, self._forkservers, self._selector, self._announce)
        self._watchers: set[_Client] = set()
        self._last_request = time.monotonic()

    def serve(self) -> None:
        self._listen_to(self._listener)
        if not self._home.is_cluster:
            # Not every file system can hold a socket.
            with contextlib.suppress(OSError), agent_client.second_socket(self._home) as path:
                self._listen_to(agent_client.listen(path))
        self._queue.accept(self._home.queued())
        born, next_tick = os.stat(self._home.queue), 0.0
        while True:
            self._queue.watched = bool(self._watchers)
            self._queue.schedule()
            while self._forkservers.fresh:
                new = self._forkservers.fresh.pop()
                self._selector.register(new.output, selectors.EVENT_READ, partial(self._relay, new))
            for key, _ in self._selector.select(self._queue.pause):
                if self._selector.get_map().get(key.fd) is key:  # Not closed by an earlier one.
                    key.data()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK
                self._forkservers.tidy()
                if self._idle() or not _still_there(self._home.queue, born):
                    return
                with contextlib.suppress(OSError, TargetError):
                    self._restore_socket()

    def _listen_to(self, listener: socket.socket) -> None:
        self._selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))

    def _restore_socket(self) -> None:
        """Listen anew if a cleaner of /tmp has deleted the socket."""
        if not os.path.exists(self._home.agent_socket):
            old, self._listener = self._listener, agent_client.listen(self._home.agent_socket)
            self._selector.unregister(old)
            old.close()
            self._listen_to(self._listener)

    def _idle(self) -> bool:
        busy = self._queue.needed or self._queue.outbox.busy or len(self._forkservers)
        return not busy and time.monotonic() - self._last_request > _LINGER

    def _relay(self, forkserver: Forkserver) -> None:
        if not forkserver.relay():
            self._selector.unregister(forkserver.output)
            forkserver.output.close()

    def _accept(self, listener: socket.socket) -> None:
        client = _Client(listener.accept()[0])
        client.connection.setblocking(False)
        self._selector.register(
            client.connection, selectors.EVENT_READ, partial(self._hear, client)
        )
        self._hear(client)

    def _hear(self, client: _Client) -> None:
        if client.unsent:
            self._send(client, b"")
            return
        try:
            data = client.connection.recv(2**16)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        client.received += data
        if not data:
            self._drop(client)
        elif data.endswith(b"\n"):
            request, client.received = json.loads(client.received), bytearray()
            if request.get("successor") and _outranks(request["successor"]):
                raise SystemExit  # With no reply, so that the client starts the next agent.
            self._last_request = time.monotonic()
            self._send(client, json_line(self._answer(client, request)))

    def _answer(self, client: _Client, request: dict[str, Any]) -> object:
        do, jobs = request["do"], request.get("jobs", [])
        if do == "start" and self._queue.turns_away(jobs):
            return {"full": True}
        self._queue.accept(jobs)
        if do == "observe":
            seen = [self._queue.observe(job, request["asker"], request["waiting"]) for job in jobs]
            with_codes = request.get("codes", False)  # A client of format 1 may share this agent.
            return [agent_client.presence_to_json(each, with_code=with_codes) for each in seen]
        if do == "debug":
            return [line for line in self._debug_lines if line.time > request["since"]]
        if do == "withdraw":
            return [self._queue.withdraw(job) for job in jobs]
        if do == "load":
            return self._queue.load(Pool.from_json(request["pool"]), request["environment"])
        if do == "about":
            return {"pid": os.getpid(), "memory_limits": memory_enforcement()}
        if do == "cancel":
            for job in jobs:
                self._queue.notice_cancel(job)
        elif do == "watch":
            self._watchers.add(client)
        return {"pid": os.getpid(), "format": FORMAT}

    def _announce(self, job: str) -> None:
        for watcher in list(self._watchers):
            if len(watcher.unsent) > _MOST_UNSENT:
                self._drop(watcher)
            else:
                self._send(watcher, f"{job}\n".encode())

    def _send(self, client: _Client, data: bytes) -> None:
        client.unsent += data
        try:
            with contextlib.suppress(BlockingIOError):
                del client.unsent[: client.connection.send(client.unsent)]
        except ConnectionError:
            self._drop(client)
            return
        key = self._selector.get_key(client.connection)
        events = selectors.EVENT_WRITE if client.unsent else selectors.EVENT_READ
        self._selector.modify(client.connection, events, key.data)

    def _drop(self, client: _Client) -> None:
        self._watchers.discard(client)
        self._selector.unregister(client.connection)
        client.connection.close()


def _outranks(successor: dict[str, Any]) -> bool:
    """Whether an agent that this client started would be newer; or as new, and have more."""
    theirs = successor.get("version", [])
    if theirs != agent_client.VERSION:
        return bool(theirs > agent_client.VERSION)
    is_installed_later = successor["installed"] > agent_client.INSTALLED
    return is_installed_later or exceeds(successor["allowance"], own_rlimits())


def _still_there(path: str, found: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), found)
    except FileNotFoundError:
        return False


def serve(path: str, listener: int, first: Spawned | None) -> None:
    home = Home(path)
    # Soft limits were meant for the starter's own job. The agent needs descriptors, at the least.
    rlimits = own_rlimits()
    apply_rlimits(
        {kind: pair if kind == "STACK" else (pair[-1],) * 2 for kind, pair in rlimits.items()}
    )
    with gc_lock.running_from(home, gc_lock.AGENT, ROOT):
        Agent(home, socket.socket(fileno=listener), first).serve()
    with contextlib.suppress(OSError), agent_client.second_socket(home) as second:
        discard(second)
    discard(home.agent_socket)
    discard(home.lock)
