"""How the nodes of a job find each other: node 0, the leader, listens, and its followers connect.

A node that has waited too long gives up, so that its share can go to whoever needs it more.
"""

from __future__ import annotations

import contextlib
import random
import select
import socket
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from farside.node.distributed.connection import Message, PeerConnection
from farside.node.runner.launch import Rendezvous

PATIENCE = 15.0  # Seconds; a node waits for between one and two times this.
_POLL = 0.1  # Seconds.
_CONNECT_TIMEOUT = 1  # Seconds.
_BACKLOG = 512

_FIRST_PORT = 24000  # Below those that the system hands out.
_PORT_COUNT = 1000
_PORTS_PER_JOB = 4


class Follower(NamedTuple):
    """A node that has connected to node 0, with the first message that it sent."""

    connection: PeerConnection
    greeting: Message


def ports_of(job: str) -> range:
    """The ports on one of which a job's node 0 listens."""
    first = _FIRST_PORT + zlib.crc32(job.encode()) % (_PORT_COUNT - _PORTS_PER_JOB)
    return range(first, first + _PORTS_PER_JOB)


def _deadline(patience: float) -> float:
    """When to give up. It is random, so that two jobs that hold half each do not both give way."""
    return time.monotonic() + patience * random.SystemRandom().uniform(1, 2)


def _listen(job: str) -> socket.socket:
    """Listen on the first of a job's ports that is free."""
    dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack else socket.AF_INET

    def listen_on(port: int) -> socket.socket:
        return socket.create_server(
            ("", port), family=family, dualstack_ipv6=dual_stack, backlog=_BACKLOG
        )

    *others, last = ports_of(job)
    for port in others:
        with contextlib.suppress(OSError):
            return listen_on(port)
    return listen_on(last)


def accept_followers(
    rendezvous: Rendezvous,
    nodes: int,
    patience: float,
    is_abandoned: Callable[[], bool],
    *,
    ready: bool,
) -> list[Follower] | None:
    """Wait, as node 0, for all the other nodes. Returns them in order, or None if not all came.

    `ready` says whether this node is set up to start the job, or only asks whether all are present.
    """
    followers: dict[int, Follower] = {}
    with _listen(rendezvous.job) as listener:
        deadline = _deadline(patience)
        while time.monotonic() < deadline and not is_abandoned():
            nodes_by_socket = {each.connection.socket: node for node, each in followers.items()}
            readable, _, _ = select.select([*nodes_by_socket, listener], [], [], _POLL)
            for source in readable:
                if source in nodes_by_socket:  # That node has given up.
                    followers.pop(nodes_by_socket[source]).connection.close()
                elif follower := _accept(listener, rendezvous.token, ready=ready):
                    followers[follower.greeting["node"]] = follower
            if len(followers) == nodes - 1:
                return [followers[node] for node in sorted(followers)]
    for follower in followers.values():
        follower.connection.close()
    return None


def _accept(listener: socket.socket, token: str, *, ready: bool) -> Follower | None:
    """Take one connection. None if it is not from a node of the job that is to wait here.

    If node 0 is `ready`, a node that only asks whether all are present is sent on to get ready too.
    """
    accepted, _ = listener.accept()
    connection = PeerConnection(accepted)
    with contextlib.suppress(OSError):
        connection.authenticate(token, is_leader=True)
        greeting = connection.receive()
        is_follower_ready = "ports" in greeting
        if is_follower_ready or not ready:
            return Follower(connection, greeting)
        connection.send("all")
    connection.close()
    return None


def _connect(rendezvous: Rendezvous) -> PeerConnection | None:
    """Try once each host and port at which node 0 may be."""
    for host in rendezvous.hosts:
        for port in ports_of(rendezvous.job):
            try:
                connected = socket.create_connection((host, port), timeout=_CONNECT_TIMEOUT)
                connection = PeerConnection(connected)
            except ConnectionRefusedError:
                continue
            except OSError:  # The host itself cannot be reached.
                break
            with contextlib.suppress(OSError):
                connection.authenticate(rendezvous.token, is_leader=False)
                return connection
            connection.close()
    return None


def join_leader(
    rendezvous: Rendezvous, patience: float, is_abandoned: Callable[[], bool], **fields: object
) -> PeerConnection | None:
    """Connect to node 0, greet it with `fields`, and wait until it answers or has given up.

    None if node 0 was not found in time.
    """
    deadline = _deadline(patience)
    while time.monotonic() < deadline and not is_abandoned():
        if connection := _connect(rendezvous):
            connection.try_send("here", b"", node=rendezvous.node, **fields)
            while not _becomes_readable(connection):
                if is_abandoned():
                    connection.shutdown()
            return connection
        time.sleep(_POLL)
    return None


def _becomes_readable(connection: PeerConnection) -> bool:
    readable, _, _ = select.select([connection.socket], [], [], _POLL)
    return bool(readable)


def _never() -> bool:
    return False


def all_present(rendezvous: Rendezvous, nodes: int, patience: float) -> bool:
    """Whether all of a job's nodes turn up in time. Any node may ask, and nothing is started."""
    if rendezvous.node:
        connection = join_leader(rendezvous, patience, is_abandoned=_never)
        if connection is None:
            return False
        with contextlib.closing(connection):
            answer = next(connection.messages(), None)
            return answer is not None
    followers = accept_followers(rendezvous, nodes, patience, is_abandoned=_never, ready=False)
    if followers is None:
        return False
    for follower in followers:
        follower.connection.try_send("all")
        follower.connection.close()
    return True
