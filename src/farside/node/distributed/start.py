"""From a roll call to the start of a job on several machines. No attempt is used up before that."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

from farside.model.errors import Error
from farside.node.distributed.connection import PeerConnection
from farside.node.distributed.files import receive_all, send_all
from farside.node.distributed.multi_host import Leader, Member, forget_files
from farside.node.distributed.rank_env import Node, ports_needed
from farside.node.distributed.rendezvous import PATIENCE, answer_roll, call_roll
from farside.node.distributed.single_host import Ports, SingleHostSupervisor
from farside.node.isolation.process import Isolation
from farside.node.runner.launch import Launch, Rendezvous
from farside.node.workdir.layout import lay_out
from farside.state.files import append, discard
from farside.state.job_folder import UNANSWERED

_LOOKING = 2.0  # Seconds for which a node holds its share with no sign of node 0.


def _address(name: tuple[str, ...]) -> str:
    return name[0].removeprefix("::ffff:")


class _Assembly:
    def __init__(
        self, launch: Launch, rendezvous: Rendezvous, enclose: Callable[[Launch], Isolation]
    ) -> None:
        self._launch, self._rendezvous, self._enclose = launch, rendezvous, enclose
        self.ports, self.lines = Ports(), list[PeerConnection]()
        gpus = len(launch.gpus)
        self._own = Node(
            "", gpus, self.ports.take(ports_needed(launch.record.spec, rendezvous.node, gpus))
        )

    def _abandoned(self) -> bool:
        return self._launch.folder.cancelled() or self._launch.folder.claimed(self._launch.attempt)

    def _claim(self) -> bool:
        return not self._abandoned() and self._launch.folder.claim(self._launch.attempt)

    def lead(self) -> SingleHostSupervisor | None:
        launch, spec = self._launch, self._launch.record.spec
        with contextlib.suppress(Error, OSError):  # The job's process tries again, and says why.
            lay_out(launch)
        present = call_roll(
            self._rendezvous, spec.node_count, PATIENCE, self._abandoned, ready=True
        )
        if not present:
            return None
        self.lines = [line for line, _ in present]
        nodes = [self._own._replace(address=_address(self.lines[0].socket.getsockname()))]
        for line, said in present:
            nodes.append(Node(_address(line.socket.getpeername()), said["gpus"], said["ports"]))
        append(sign := launch.file(f"roll-{os.urandom(8).hex()}"), b"")
        try:
            for line in self.lines:
                line.send("placed", nodes=nodes, attempt=launch.attempt, sign=sign)
            for line in [line for line in self.lines if not line.receive()["shared"]]:
                send_all(line, launch)
        finally:
            discard(sign)
        if not self._claim():
            return None
        for line in self.lines:
            line.tell("go")
        return Leader(self._enclose(launch), self.ports, nodes, self.lines)

    def follow(self) -> SingleHostSupervisor | None:
        launch, facts = self._launch, {"gpus": self._own.gpus, "ports": self._own.ports}
        discard(launch.file(UNANSWERED))
        if not (line := answer_roll(self._rendezvous, _LOOKING, self._abandoned, **facts)):
            append(launch.file(UNANSWERED), b"")
            return None
        self.lines, placed = [line], line.receive()
        if placed["kind"] != "placed":  # Node 0 has been replaced, and has yet to be set up.
            return None
        first, *others = (Node(*node) for node in placed["nodes"])
        nodes = [first._replace(address=_address(line.socket.getpeername())), *others]
        # Where the machines share a file system, every rank writes to node 0's own folders.
        if shared := os.path.exists(placed["sign"]):
            launch = replace(launch, shared=os.path.dirname(os.path.dirname(placed["sign"])))
        line.send("ready", shared=shared)
        forget_files(launch.folder)
        received = {} if shared else receive_all(line, launch)
        line.receive()  # The word to go.
        if not self._claim():
            return None
        member = Member(self._enclose(launch), self.ports, nodes, self.lines)
        member.lead_attempt = placed["attempt"]
        member.received = received
        return member


def assemble(launch: Launch, enclose: Callable[[Launch], Isolation]) -> SingleHostSupervisor | None:
    """The attempt's runner, with the attempt claimed; or None, and then its share may go back."""
    if not (rendezvous := launch.submit_context.rendezvous):
        return (
            SingleHostSupervisor.of(enclose(launch))
            if launch.folder.claim(launch.attempt)
            else None
        )
    assembly = _Assembly(launch, rendezvous, enclose)
    with contextlib.suppress(ConnectionError, TimeoutError):
        if crew := assembly.follow() if rendezvous.node else assembly.lead():
            return crew
    assembly.ports.close()
    for line in assembly.lines:
        line.close()
    return None
