"""Reaching the agent, and starting it when there is none. Messages are lines of JSON."""

from __future__ import annotations

import contextlib
import fcntl
import json
import marshal
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import farside
from farside.model import debug_log
from farside.model.errors import TargetError
from farside.model.presence import Absent, Active, Presence, Waiting
from farside.model.stored import from_values
from farside.node.agent import forkserver_key
from farside.node.runner.launch import ROOT, python_command
from farside.state.files import discard, json_line, lock_folder, open_private, read_bytes
from farside.state.home import Home

VERSION = [int(number) for number in farside.__version__.split(".")]
# When this copy of farside was installed, or sent to this machine.
INSTALLED = os.path.getmtime(f"{ROOT}/farside")
_PATIENCE = 30.0
_SECOND_SOCKET = "agent.socket"
# The agent outlives its starter, so it keeps none of that one's secrets.
_INHERITED = (
    "PATH",
    "HOME",
    "LANG",
    "FARSIDE_SCOPE",
    "LD_LIBRARY_PATH",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
)

_relayed_until: dict[Home, float] = {}  # The time of the last line of each agent's debug log.


def connect(path: str) -> socket.socket | None:
    """A connection to the process that listens at `path`, if it lives."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def listen(path: str) -> socket.socket:
    discard(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(1024)
    return listener


@contextlib.contextmanager
def second_socket(home: Home) -> Iterator[str]:
    """The agent's socket for clients that see another /tmp, by a path that fits an address."""
    if sys.platform != "linux":
        yield f"{home.host}/{_SECOND_SOCKET}"
        return
    folder = os.open(home.host, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{_SECOND_SOCKET}"
    finally:
        os.close(folder)


def _connect_or_start(home: Home) -> socket.socket | None:
    if connection := connect(home.agent_socket):
        return connection
    with contextlib.suppress(OSError), second_socket(home) as path:
        if connection := connect(path):
            return connection
    # An agent started inside a job would be confined and killed with it; its runner starts one.
    if not enclosing_job(home):
        start_agent(home)
    return connect(home.agent_socket)


def detach(
    words: Sequence[str], log: IO[bytes], handed: Sequence[int], env: Mapping[str, str] | None
) -> None:
    """Start a process that is nobody's child, and that no terminal can end."""
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "farside", *words],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=handed,
        cwd="/",
        env=env,
        start_new_session=True,
    )


def start_agent(home: Home, first: forkserver_key.ForkserverKey | None = None) -> None:
    """Start an agent, unless another process holds the lock.

    The locks and the listening socket are made here and handed down, so that requests can be sent
    at once and wait for the agent to read them. `first` is a forkserver for it to start early.
    """
    home.make(home.queue)
    with open(home.lock, "ab", opener=open_private) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), os.stat(home.lock)):
                return
            # The first lock is all that an agent of 0.1.0 has. This one is the same in any /tmp.
            more = (
                [] if home.is_cluster else [lock_folder(home.host, fcntl.LOCK_EX | fcntl.LOCK_NB)]
            )
        except (BlockingIOError, FileNotFoundError):  # An agent lives, or is just leaving.
            return
        try:
            _spawn_agent(home, [lock.fileno(), *more], first)
        finally:
            for descriptor in more:
                os.close(descriptor)


def _spawn_agent(home: Home, locks: list[int], first: forkserver_key.ForkserverKey | None) -> None:
    debug_log.debug(f"starting an agent, whose log is {home.log}")
    ours, hint = socket.socketpair()
    with (
        listen(home.agent_socket) as listener,
        open(home.log, "ab", opener=open_private) as log,
        ours,
        hint,
    ):
        handed = [listener.fileno(), hint.fileno(), *locks]
        arguments = *map(str, handed), home.path
        agent = python_command(forkserver_key.BARE_PYTHON, "farside.node.agent.boot", *arguments)
        kept = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        detach(agent, log, handed, kept)
        hint.close()
        with contextlib.suppress(ConnectionError):  # Its silence will be reported.
            ours.sendall(marshal.dumps(first.process(home)) if first else b"")
            ours.shutdown(socket.SHUT_WR)


def revive(home: Home) -> None:
    """Replace an agent whose connection has just closed, unless its home is gone."""
    time.sleep(0.05)  # It closes its lock a moment after its connections.
    if os.path.isdir(home.queue):
        with contextlib.suppress(OSError):
            start_agent(home)


def enclosing_job(home: Home) -> str | None:
    """The job of this home that the current process belongs to."""
    job = os.environ.get("FARSIDE_JOB_ID", "")
    inside = os.environ.get("FARSIDE_ATTEMPT_DIR", "").startswith(home.job(job) / "")
    return job if inside else None


def open_request(home: Home, request: dict[str, Any]) -> tuple[socket.socket, Any]:
    """Send a request that is safe to repeat, and return the connection with the first reply."""
    deadline, deaths = time.monotonic() + _PATIENCE, 0
    while deaths < 10 and time.monotonic() < deadline:
        connection = _connect_or_start(home)
        if connection is None:
            time.sleep(0.01)
            continue
        try:
            connection.settimeout(_PATIENCE)
            connection.sendall(json_line(request))
            reply = bytearray()
            # A watch's events follow its reply at once, and must stay unread.
            while data := connection.recv(1 if request["do"] == "watch" else 2**16):
                reply += data
                if reply.endswith(b"\n"):
                    return connection, json.loads(reply)
        except (ConnectionError, socket.timeout):
            pass
        connection.close()
        deaths += 1
        request = {**request, "successor": None}  # An agent is asked to make way only once.
    last = read_bytes(home.log).decode(errors="replace").strip().rpartition("\n")[2]
    raise TargetError(f"The agent does not answer; its log, {home.log}, ends: {last or '-'}")


def ask(home: Home, do: str, **arguments: object) -> Any:
    """The agent's reply to a request."""
    debug_log.debug(f"asking the agent: {do}")
    connection, reply = open_request(home, {"do": do, **arguments})
    connection.close()
    if debug_log.is_on():
        _relay_debug_log(home)
    return reply


def _relay_debug_log(home: Home) -> None:
    """Add to this process's debug log what the agent has logged since the last time."""
    since = _relayed_until.get(home, farside._IMPORTED_AT)
    connection, lines = open_request(home, {"do": "debug", "since": since})
    connection.close()
    if not isinstance(lines, list):  # An agent of format 1 keeps none.
        return
    for moment, text in lines:
        _relayed_until[home] = moment
        debug_log.debug(f"agent: {text}")


def observe(home: Home, jobs: Sequence[str], *, waiting: bool) -> list[Presence]:
    asker = enclosing_job(home)
    answers = ask(home, "observe", jobs=jobs, asker=asker, waiting=waiting, codes=True)
    return [_presence_from_json(answer) for answer in answers]


def presence_to_json(presence: Presence, *, with_code: bool) -> object:
    if not isinstance(presence, Waiting):
        return isinstance(presence, Active)
    return list(presence) if with_code else presence.why


def _presence_from_json(answer: Any) -> Presence:
    if isinstance(answer, bool):
        return Active() if answer else Absent()
    return Waiting(answer) if isinstance(answer, str) else from_values(Waiting, answer)
