"""How the nodes of a job find each other: node 0 listens, and the others call it.

A node that has waited too long gives up, so that its share can go to whoever needs it more.
"""

from __future__ import annotations

import contextlib
import random
import select
import socket
import time
import zlib
from collections.abc import Callable, Iterator

from farside.node.distributed.connection import Message, PeerConnection
from farside.node.runner.launch import Rendezvous

PATIENCE = 15.0  # Seconds; a node waits for between one and two times this.
_FIRST_PORT, _PORTS, _TRIED = 24000, 1000, 4  # Below those that the system hands out.


def ports_of(job: str) -> range:
    first = _FIRST_PORT + zlib.crc32(job.encode()) % (_PORTS - _TRIED)
    return range(first, first + _TRIED)


def _rounds(patience: float, abandoned: Callable[[], bool]) -> Iterator[None]:
    """At random, so that two jobs that hold half each do not both give way."""
    deadline = time.monotonic() + patience * random.SystemRandom().uniform(1, 2)
    while time.monotonic() < deadline and not abandoned():
        yield


def _listener(job: str) -> socket.socket:
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    way = {"family": family, "dualstack_ipv6": family == socket.AF_INET6, "backlog": 512}
    *first, last = ports_of(job)
    for port in first:
        with contextlib.suppress(OSError):
            return socket.create_server(("", port), **way)  # type: ignore[arg-type]
    return socket.create_server(("", last), **way)  # type: ignore[arg-type]


def call_roll(
    rendezvous: Rendezvous,
    nodes: int,
    patience: float,
    abandoned: Callable[[], bool],
    *,
    ready: bool,
) -> list[tuple[PeerConnection, Message]] | None:
    """As node 0: a line to each other node, in order, with what it said. None if not all came.

    If it is `ready` to start, a node that only asks whether all are present is sent on to get so.
    """
    present: dict[int, tuple[PeerConnection, Message]] = {}
    with _listener(rendezvous.job) as listener:
        for _ in _rounds(patience, abandoned):
            sockets = {line.socket: node for node, (line, _) in present.items()}
            for woken in select.select([*sockets, listener], [], [], 0.1)[0]:
                if woken in sockets:  # It has given up.
                    present.pop(sockets[woken])[0].close()
                    continue
                line = PeerConnection(listener.accept()[0])
                try:
                    line.greet(rendezvous.token, leading=True)
                    said = line.receive()
                    if ready and "ports" not in said:
                        line.send("all")
                        line.close()
                    else:
                        present[said["node"]] = line, said
                except OSError:
                    line.close()
            if len(present) == nodes - 1:
                return [present[node] for node in sorted(present)]
    for line, _ in present.values():
        line.close()
    return None


def _dial(rendezvous: Rendezvous) -> PeerConnection | None:
    for host in rendezvous.hosts:
        for port in ports_of(rendezvous.job):
            try:
                line = PeerConnection(socket.create_connection((host, port), timeout=1))
            except ConnectionRefusedError:
                continue
            except OSError:
                break
            with contextlib.suppress(OSError):
                line.greet(rendezvous.token, leading=False)
                return line
            line.close()
    return None


def answer_roll(
    rendezvous: Rendezvous, patience: float, abandoned: Callable[[], bool], **facts: object
) -> PeerConnection | None:
    """As another node: a line on which node 0 has more to say, or has given up.

    None if node 0 was not found in time.
    """
    for _ in _rounds(patience, abandoned):
        if line := _dial(rendezvous):
            line.tell("here", b"", node=rendezvous.node, **facts)
            while not select.select([line.socket], [], [], 0.1)[0]:
                if abandoned():
                    line.cut()
            return line
        time.sleep(0.1)
    return None


def all_present(rendezvous: Rendezvous, nodes: int, patience: float) -> bool:
    """A roll call and no more."""
    if rendezvous.node:
        if not (line := answer_roll(rendezvous, patience, bool)):
            return False
        with contextlib.closing(line):
            return next(line.messages(), None) is not None
    present = call_roll(rendezvous, nodes, patience, bool, ready=False)
    for line, _ in present or ():
        line.tell("all")
        line.close()
    return present is not None
