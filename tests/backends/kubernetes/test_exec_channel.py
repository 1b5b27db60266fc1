"""The WebSocket to a program in a pod, whose other end is a socket of the test's."""

import socket
import tempfile

import websocket

from farside.backends.kubernetes.exec_channel import _PodProcess
from farside.model.status import EXIT_REFUSED


def test_a_program_can_be_killed_after_the_server_has_hung_up():
    connection = websocket.WebSocket()
    connection.sock, server = socket.socketpair()
    connection.connected = True
    with tempfile.TemporaryFile() as stderr:
        process = _PodProcess(connection, stderr)
        server.close()
        assert process.wait() == EXIT_REFUSED
        process.kill()
    with process.stdin, process.stdout:
        assert process.stdout.read() == b""
