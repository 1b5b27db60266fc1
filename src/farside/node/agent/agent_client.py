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
from farside.model.stored import from_values, wait_code_in_format_1
from farside.node.agent import forkserver_key
from farside.node.logout import escape_prefix
from farside.node.runner.launch import ROOT, python_command
from farside.state.files import discard, json_line, lock_folder, open_private, read_bytes
from farside.state.home import Home, runtime_folder

VERSION = [int(number) for number in farside.__version__.split(".")]
# When this copy of farside was installed, or sent to this machine.
INSTALLED = os.path.getmtime(f"{ROOT}/farside")
READ_SIZE = 2**16

_PATIENCE = 30.0  # Seconds for which a request waits for an agent, and for its reply.
_CONNECT_PAUSE = 0.01
_MOST_UNANSWERED = 10  # How often one request is sent in vain before it is given up.
_LOCK_DELAY = 0.05  # An agent that dies closes its lock a moment after its connections.
_BACKLOG = 1024
_LISTEN_TRIES = 10  # A cleaner of /tmp may delete a new socket before its first use.
_SECOND_SOCKET = "agent.socket"
_EXCLUSIVE_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB

# The agent outlives its starter, so it keeps none of that one's secrets.
_INHERITED_VARIABLES = (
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
    """A socket that listens at `path`, in place of any that was there."""
    discard(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
    except FileNotFoundError:  # A cleaner of /tmp has just taken the folder.
        runtime_folder()  # This makes it again.
        listener.bind(path)
    listener.listen(_BACKLOG)
    return listener


def listen_and_connect(path: str) -> tuple[socket.socket, socket.socket]:
    """A socket that listens at `path`, and a connection that waits for it to accept."""
    for _ in range(_LISTEN_TRIES):
        listener = listen(path)
        if connection := connect(path):
            return listener, connection
        listener.close()
    raise TargetError(f"Another program keeps deleting {path}; have it spare that folder.")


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
    """A connection to the agent, which is started if need be. None if it is not there yet."""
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
    """Start a process that is nobody's child, and that neither a terminal nor its session can end.

    It writes to `log`, and inherits the descriptors in `handed`.
    """
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "farside", *escape_prefix(), *words],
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
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(open(home.lock, "ab", opener=open_private))
            locks = [lock.fileno()]
            fcntl.flock(lock, _EXCLUSIVE_AT_ONCE)
            if not os.path.samestat(os.fstat(lock.fileno()), os.stat(home.lock)):
                return  # The file has been replaced since it was opened.
            if not home.is_cluster:
                # The first lock is all that an agent of 0.1.0 has. This is the same in any /tmp.
                folder_lock = lock_folder(home.host, _EXCLUSIVE_AT_ONCE)
                stack.callback(os.close, folder_lock)
                locks.append(folder_lock)
        except BlockingIOError:  # An agent lives.
            return
        except FileNotFoundError:  # One is just leaving, or /tmp is being cleaned.
            return
        _spawn_agent(home, locks, first)


def _spawn_agent(home: Home, locks: list[int], first: forkserver_key.ForkserverKey | None) -> None:
    """Start `boot.py` with its descriptors, and then describe its first forkserver to it."""
    debug_log.debug(f"starting an agent, whose log is {home.log}")
    our_end, their_end = socket.socketpair()
    with (
        listen(home.agent_socket) as listener,
        open(home.log, "ab", opener=open_private) as log,
        our_end,
        their_end,
    ):
        handed = [listener.fileno(), their_end.fileno(), *locks]
        arguments = [*map(str, handed), home.path]
        command = python_command(forkserver_key.BARE_PYTHON, "farside.node.agent.boot", *arguments)
        variables = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        detach(command, log, handed, variables)
        their_end.close()
        description = marshal.dumps(first.process(home)) if first else b""
        with contextlib.suppress(OSError):  # It has died, and its silence will be reported.
            our_end.sendall(description)
            our_end.shutdown(socket.SHUT_WR)


def revive(home: Home) -> None:
    """Replace an agent whose connection has just closed, unless its home is gone."""
    time.sleep(_LOCK_DELAY)
    if os.path.isdir(home.queue):
        with contextlib.suppress(OSError):
            start_agent(home)


def enclosing_job(home: Home) -> str | None:
    """The job of this home that the current process belongs to."""
    job = os.environ.get("FARSIDE_JOB_ID", "")
    attempt_folder = os.environ.get("FARSIDE_ATTEMPT_DIR", "")
    return job if attempt_folder.startswith(home.job(job) / "") else None


def open_request(home: Home, request: dict[str, Any]) -> tuple[socket.socket, Any]:
    """Send a request that is safe to repeat, and return the connection with the first reply."""
    deadline = time.monotonic() + _PATIENCE
    unanswered = 0
    while unanswered < _MOST_UNANSWERED and time.monotonic() < deadline:
        connection = _connect_or_start(home)
        if connection is None:
            time.sleep(_CONNECT_PAUSE)
            continue
        if reply := _exchange(connection, request):
            return connection, json.loads(reply)
        connection.close()
        unanswered += 1
        request = {**request, "successor": None}  # An agent is asked to make way only once.
    log = read_bytes(home.log).decode(errors="replace")
    last_line = log.strip().rpartition("\n")[2]
    raise TargetError(f"The agent does not answer; its log, {home.log}, ends: {last_line or '-'}")


def _exchange(connection: socket.socket, request: dict[str, Any]) -> bytearray | None:
    """Send a request, and read one line of reply. None if the agent hangs up or stays silent."""
    # A watch's events follow its reply at once, and must stay unread.
    read_size = 1 if request["do"] == "watch" else READ_SIZE
    reply = bytearray()
    try:
        connection.settimeout(_PATIENCE)
        connection.sendall(json_line(request))
        while data := connection.recv(read_size):
            reply += data
            if reply.endswith(b"\n"):
                return reply
    except (ConnectionError, socket.timeout):
        pass
    return None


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
    """Ask the agent how jobs stand. `waiting` says that the caller is blocked until they end."""
    asker = enclosing_job(home)
    answers = ask(home, "observe", jobs=jobs, asker=asker, waiting=waiting, codes=True)
    return [_presence_from_json(answer) for answer in answers]


def presence_to_json(presence: Presence, *, with_code: bool) -> object:
    """A presence as the agent sends it: true if active, false if absent, or else why it waits."""
    if not isinstance(presence, Waiting):
        return isinstance(presence, Active)
    return list(presence) if with_code else presence.why


def _presence_from_json(answer: Any) -> Presence:
    if isinstance(answer, bool):
        return Active() if answer else Absent()
    if isinstance(answer, str):  # An agent of format 1 gives no code.
        return Waiting(answer, wait_code_in_format_1(answer))
    return from_values(Waiting, answer)
