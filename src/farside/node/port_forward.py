"""A program that joins its stdin and stdout to a TCP port.

Its source is also run inside containers, so it imports nothing from farside.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading

_CHUNK = 2**16


def main() -> None:
    address, port = sys.argv[1:]
    try:
        connection = socket.create_connection((address, int(port)))
    except OSError as problem:
        sys.exit(f"farside: nothing answers at the job's port {port}: {problem}.")

    def send_stdin() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, _CHUNK):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send_stdin, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := connection.recv(_CHUNK):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
