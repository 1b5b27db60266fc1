"""The WebSocket to a program in a pod, whose other end is a socket of the test's."""

import socket
import tempfile
from types import SimpleNamespace

import pytest
import websocket

import farside
from farside.backends.kubernetes.exec_channel import ExecTransport, _PodProcess
from farside.backends.rpc.client import RpcClient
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


def test_a_relay_that_ends_with_a_request_unread_gives_an_error_of_farsides(monkeypatch):
    """A socket that is closed so is reset, where a pipe would only end."""
    callers_end, relays_end = socket.socketpair()
    process = SimpleNamespace(
        stdin=callers_end.makefile("wb"),
        stdout=callers_end.makefile("rb"),
        wait=lambda timeout=None: EXIT_REFUSED,
        kill=callers_end.close,
    )
    monkeypatch.setattr(ExecTransport, "start", lambda *_: process)
    client = RpcClient(ExecTransport("the pod p", api=None, find_pod=None), "/farside")
    with pytest.raises(farside.TargetError, match="could not start its helper in the pod p"):
        client.connect(meanwhile=relays_end.close)
