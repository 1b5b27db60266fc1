"""Ports on this machine's loopback address that serve one user alone.

A browser cannot present a login for a bare TCP port, so the system is asked whose socket is at
the other end of each connection.
"""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from farside.state.files import read_bytes

LOOPBACK = "127.0.0.1"
_ROOT = 0


def listen(port: int) -> socket.socket:
    """Raises `OSError`, as when the port is taken."""
    return socket.create_server((LOOPBACK, port))


def is_own(connection: socket.socket) -> bool:
    """Whether a connection to the loopback address comes from this user, or from root."""
    try:
        theirs, ours = connection.getpeername(), connection.getsockname()
    except OSError:  # It has been reset.
        return False
    if sys.platform != "linux":
        return _lsof_finds(theirs, ours)
    owner = _owner(theirs, ours)
    if owner is None:  # Under WSL, a browser's socket is one of Windows.
        return "microsoft" in os.uname().release.lower()
    return owner in (os.getuid(), _ROOT)


def _owner(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """The user of the open socket that has these two addresses, by Linux's tables."""
    wanted = _as_in_table(local), _as_in_table(remote)
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        for line in read_bytes(table).decode().splitlines()[1:]:
            _, first, second, _, _, _, _, user, _, inode, *_ = line.split()
            # A socket that has been closed has no inode, and is listed as root's.
            if first.endswith(wanted[0]) and second.endswith(wanted[1]) and inode != "0":
                return int(user)
    return None


def _as_in_table(address: tuple[str, int]) -> str:
    host, port = address
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"


def _lsof_finds(local: tuple[str, int], remote: tuple[str, int]) -> bool:
    command = ["lsof", "-nP", "-Fn", "-a", f"-u{os.getuid()}", f"-iTCP:{local[1]}"]
    listed = subprocess.run(command, capture_output=True, text=True).stdout
    return "n{}:{}->{}:{}".format(*local, *remote) in listed.split()


class Relay:
    """Gives each of this user's connections to a new process, as its stdin and stdout."""

    def __init__(self, listener: socket.socket, command: Sequence[str]) -> None:
        self._listener = listener
        self._command = command
        self._processes: list[subprocess.Popen[bytes]] = []

    def fileno(self) -> int:
        return self._listener.fileno()

    def accept(self) -> None:
        self._processes = [process for process in self._processes if process.poll() is None]
        connection, _ = self._listener.accept()
        with connection:
            if is_own(connection):
                ends = connection.fileno()
                self._processes.append(subprocess.Popen(self._command, stdin=ends, stdout=ends))

    def close(self) -> None:
        self._listener.close()
        for process in self._processes:
            process.terminate()


def main() -> None:
    """Relay some inherited listeners, each to its command, until standard input ends."""
    pairs = json.loads(sys.argv[1])
    relays = [Relay(socket.socket(fileno=listener), command) for listener, command in pairs]
    awaited: list[Any] = [sys.stdin, *relays]
    while sys.stdin not in (ready := select.select(awaited, [], [])[0]):
        for relay in ready:
            relay.accept()
    for relay in relays:
        relay.close()
