"""A cleaner of /tmp may strike between any two steps of making a runner's socket."""

import os
import shutil
import socket
import tempfile

import pytest

from farside.model.errors import TargetError
from farside.node.agent import agent_client


@pytest.fixture
def folder(monkeypatch):
    """A stand-in for farside's folder in /tmp, which other tests are using."""
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        path = f"{parent}/sockets"
        os.mkdir(path)
        monkeypatch.setattr(agent_client, "runtime_folder", lambda: os.mkdir(path))
        yield path


def clean_before(monkeypatch, step, clean, times):
    """Have a cleaner strike just before each of the next few calls of a socket's method."""
    strikes = [clean] * times
    plain_step = getattr(socket.socket, step)

    def struck_step(*arguments):
        if strikes:
            strikes.pop()()
        return plain_step(*arguments)

    monkeypatch.setattr(socket.socket, step, struck_step)


@pytest.mark.parametrize("step", ["bind", "listen", "connect"])
def test_a_socket_whose_folder_is_deleted_is_made_again(folder, monkeypatch, step):
    clean_before(monkeypatch, step, lambda: shutil.rmtree(folder), times=1)
    listener, connection = agent_client.listen_and_connect(f"{folder}/runner")
    with listener, connection, listener.accept()[0] as accepted:
        connection.sendall(b"hello")
        assert accepted.recv(5) == b"hello"


def test_a_cleaner_that_never_stops_is_named(folder, monkeypatch):
    path = f"{folder}/runner"
    clean_before(monkeypatch, "connect", lambda: os.unlink(path), times=100)
    with pytest.raises(TargetError, match="keeps deleting"):
        agent_client.listen_and_connect(path)
