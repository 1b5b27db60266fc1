"""A connection between the runners of one job's nodes.

A message is a line of JSON and some bytes. Nothing that arrives is unpickled or executed.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from farside.state.files import json_line

Message = dict[str, Any]

# A machine that stops answering is given up after a minute.
_KEEPALIVE = {"KEEPIDLE": 10, "KEEPINTVL": 5, "USER_TIMEOUT": 60_000}


class PeerConnection:
    """Any thread may send. Methods raise `OSError` once it has broken."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._lock = connection, threading.Lock()
        self._reader = connection.makefile("rb")
        self.heard = time.monotonic()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {**_KEEPALIVE, "NODELAY": 1}.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)

    def greet(self, token: str, *, leading: bool) -> None:
        """Each side proves that it has the token. A member says nothing to a stranger."""

        def proof(nonce: bytes, of_leader: bool) -> bytes:
            return hmac.digest(token.encode(), nonce + bytes([of_leader]), "sha256")

        ours, hello = os.urandom(16), b"farside\n"
        self.socket.settimeout(2)
        if leading:
            self.socket.sendall(hello)
        elif self._reader.read(len(hello)) != hello:
            raise ConnectionError("not farside")
        self.socket.sendall(ours)
        self.socket.sendall(proof(self._reader.read(16), leading))
        if not hmac.compare_digest(self._reader.read(32), proof(ours, not leading)):
            raise ConnectionError("not this job")
        self.socket.settimeout(None)

    def send(self, kind: str, data: bytes = b"", **facts: object) -> None:
        with self._lock:
            self.socket.sendall(json_line({"kind": kind, "size": len(data), **facts}) + data)

    def tell(self, kind: str, data: bytes = b"", **facts: object) -> None:
        """For when the reader will notice a break."""
        with contextlib.suppress(OSError):
            self.send(kind, data, **facts)

    def receive(self) -> Message:
        if (head := self._reader.readline()).endswith(b"\n"):
            said: Message = json.loads(head)
            if len(data := self._reader.read(said["size"])) == said["size"]:
                self.heard = time.monotonic()
                return {**said, "data": data}
        raise ConnectionError("the connection closed")

    def messages(self) -> Iterator[Message]:
        """Until it breaks."""
        with contextlib.suppress(OSError, ValueError):
            while True:
                yield self.receive()

    def cut(self) -> None:
        """Wakes a thread that is reading."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
