"""Joins its stdin and stdout to a TCP port."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading


def main() -> None:
    address, port = sys.argv[1:]
    try:
        connection = socket.create_connection((address, int(port)))
    except OSError as problem:
        sys.exit(f"farside: nothing answers at the job's port {port}: {problem}.")

    def send() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 2**16):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := connection.recv(2**16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
