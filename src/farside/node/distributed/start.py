"""Takes a distributed job from the rendezvous of its nodes to the claim of an attempt.

No attempt is used up before that. Each follower and node 0 exchange these messages:

1. "here", from the follower, with its GPUs and ports.
2. "placed", from node 0 once all are there, with every node's address.
3. "ready", from the follower, with whether it can reach node 0's folders.
4. The job's files, from node 0, if it cannot.
5. "go", from node 0 once that has claimed the attempt.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from farside.model.errors import Error
from farside.node.distributed.connection import PeerConnection
from farside.node.distributed.files import receive_all, send_all
from farside.node.distributed.multi_host import FollowerSupervisor, LeaderSupervisor, forget_files
from farside.node.distributed.rank_env import JobNode, ports_needed
from farside.node.distributed.rendezvous import PATIENCE, accept_followers, join_leader
from farside.node.distributed.single_host import ReservedPorts, SingleHostSupervisor
from farside.node.isolation.process import Isolation
from farside.node.runner.launch import Launch, Rendezvous
from farside.node.workdir.layout import lay_out
from farside.state.disk_full import retry_while_full
from farside.state.files import append, discard
from farside.state.job_folder import UNANSWERED

_FOLLOWER_PATIENCE = 2.0  # Seconds for which a node holds its share with no sign of node 0.


def _host_of(socket_address: tuple[str, ...]) -> str:
    """The host in a socket's address. A dual-stack socket gives IPv4 addresses a prefix."""
    return socket_address[0].removeprefix("::ffff:")


def _claim_attempt(launch: Launch) -> bool:
    return retry_while_full(lambda: launch.folder.claim(launch.attempt))


class _MultiHostStart:
    """One try of one node to start an attempt together with the others."""

    def __init__(
        self, launch: Launch, rendezvous: Rendezvous, isolate: Callable[[Launch], Isolation]
    ) -> None:
        self._launch = launch
        self._rendezvous = rendezvous
        self._isolate = isolate
        self._peers: list[PeerConnection] = []
        self._ports = ReservedPorts()
        gpus = len(launch.gpus)
        ports = self._ports.reserve(ports_needed(launch.record.spec, rendezvous.node, gpus))
        self._own_node = JobNode(address="", gpus=gpus, ports=ports)

    def _is_abandoned(self) -> bool:
        folder = self._launch.folder
        return folder.cancelled() or folder.claimed(self._launch.attempt)

    def _claim(self) -> bool:
        return not self._is_abandoned() and _claim_attempt(self._launch)

    def lead(self) -> LeaderSupervisor | None:
        """Start as node 0. None if not all the others came, or the attempt was not claimed."""
        launch = self._launch
        with contextlib.suppress(Error, OSError):  # The job's process tries again, and says why.
            retry_while_full(lambda: lay_out(launch))
        node_count = launch.record.spec.node_count
        followers = accept_followers(
            self._rendezvous, node_count, PATIENCE, self._is_abandoned, ready=True
        )
        if not followers:
            return None
        self._peers = [follower.connection for follower in followers]
        own_address = _host_of(self._peers[0].socket.getsockname())
        nodes = [self._own_node._replace(address=own_address)]
        for connection, greeting in followers:
            address = _host_of(connection.socket.getpeername())
            nodes.append(JobNode(address=address, gpus=greeting["gpus"], ports=greeting["ports"]))
        self._prepare_followers(nodes)
        if not self._claim():
            return None
        for peer in self._peers:
            peer.try_send("go")
        return LeaderSupervisor(self._isolate(launch), self._ports, nodes, self._peers)

    def _prepare_followers(self, nodes: Sequence[JobNode]) -> None:
        """Send each follower the list of nodes, and the job's files if it cannot reach them."""
        launch = self._launch
        # A follower that sees this file shares a file system with node 0.
        marker = launch.file(f"roll-{os.urandom(8).hex()}")
        retry_while_full(lambda: append(marker, b""))
        try:
            for peer in self._peers:
                peer.send("placed", nodes=nodes, attempt=launch.attempt, sign=marker)
            needing_files = [peer for peer in self._peers if not peer.receive()["shared"]]
            for peer in needing_files:
                send_all(peer, launch)
        finally:
            discard(marker)

    def follow(self) -> FollowerSupervisor | None:
        """Start as another node. None if node 0 was not ready, or the attempt was not claimed."""
        launch = self._launch
        leader = self._find_leader()
        if leader is None:
            return None
        self._peers = [leader]
        placed = leader.receive()
        if placed["kind"] != "placed":  # Node 0 has been replaced, and has yet to be set up.
            return None
        nodes = [JobNode(*values) for values in placed["nodes"]]
        nodes[0] = nodes[0]._replace(address=_host_of(leader.socket.getpeername()))

        # Where the machines share a file system, every rank writes to node 0's own folders.
        marker = placed["sign"]
        is_shared = os.path.exists(marker)
        if is_shared:
            leaders_attempt_folder = os.path.dirname(marker)
            launch = replace(launch, shared=os.path.dirname(leaders_attempt_folder))
        leader.send("ready", shared=is_shared)
        forget_files(launch.folder)
        received = {} if is_shared else receive_all(leader, launch)

        leader.receive()  # Wait for "go".
        if not self._claim():
            return None
        return FollowerSupervisor(
            self._isolate(launch),
            self._ports,
            nodes,
            leader,
            job_attempt=placed["attempt"],
            received=received,
        )

    def _find_leader(self) -> PeerConnection | None:
        """Connect to node 0. If it is not there, a file says so to this machine's queue."""
        unanswered = self._launch.file(UNANSWERED)
        discard(unanswered)
        leader = join_leader(
            self._rendezvous,
            _FOLLOWER_PATIENCE,
            self._is_abandoned,
            gpus=self._own_node.gpus,
            ports=self._own_node.ports,
        )
        if leader is None:
            retry_while_full(lambda: append(unanswered, b""))
        return leader

    def give_up(self) -> None:
        """Free the ports and connections of a try that came to nothing."""
        self._ports.close()
        for peer in self._peers:
            peer.close()


def claim_distributed(
    launch: Launch, isolate: Callable[[Launch], Isolation]
) -> SingleHostSupervisor | None:
    """Meet the job's other machines, if it has any, claim the attempt, and return its supervisor.

    None if the attempt is not to start now. Its share may then go back.
    """
    rendezvous = launch.submit_context.rendezvous
    if rendezvous is None:
        if not _claim_attempt(launch):
            return None
        return SingleHostSupervisor.for_all_nodes(isolate(launch))
    start = _MultiHostStart(launch, rendezvous, isolate)
    with contextlib.suppress(ConnectionError, TimeoutError):
        supervisor = start.lead() if launch.is_leader else start.follow()
        if supervisor:
            return supervisor
    start.give_up()
    return None
