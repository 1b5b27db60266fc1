"""The runners of a job on several machines, from the moment that all have their shares.

The job is node 0's: the others send it their output, files and endings, and it decides.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from farside.model import endings
from farside.model.errors import Error
from farside.model.spec import Options
from farside.model.status import Reason, Status, Usage
from farside.node.distributed.connection import PeerConnection
from farside.node.distributed.files import Receiver, Sender
from farside.node.distributed.rank_env import Node
from farside.node.distributed.single_host import Outcome, Ports, SingleHostSupervisor
from farside.node.isolation.process import Isolation
from farside.node.runner.capture import Capture
from farside.node.runner.log_limit import Log
from farside.node.workdir.manifest import AREAS, Manifest
from farside.state.files import append, read_bytes, remove_tree
from farside.state.job_folder import DONE, METRICS, RANKS, RESTORED, SEEDED, STOPPING, JobFolder
from farside.state.log_frames import STDERR, STDOUT, frames, note, whole_lines

_SILENCE = 120.0  # Seconds beyond its grace, after which a node that was told to stop is given up.
_SIOCGIFADDR = 0x8915


def interfaces() -> dict[str, str]:
    """This machine's, by their IPv4 addresses."""
    found = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[socket.inet_ntoa(reply[20:24])] = name
    return found


def forget_files(folder: JobFolder) -> None:
    """Delete a node's own copy of the job's files. Node 0 has the ones that count."""
    for name in (*AREAS, RESTORED, SEEDED):
        remove_tree(folder / name)


class _Lines(Capture):
    """It keeps whole lines only, so that those of other nodes can come between them."""

    def __init__(
        self, log: Log, terminals: Mapping[str, Sequence[int]], away: PeerConnection | None
    ) -> None:
        super().__init__(log, terminals)
        self._away, self._unfinished = away, {STDOUT: b"", STDERR: b""}

    def write(self, stream: int, data: bytes) -> None:
        if stream in self._unfinished:
            rest = self._unfinished[stream] + data
            data, self._unfinished[stream] = whole_lines(rest, last=not data)
        if self._away:
            for framed in frames(stream, data):
                self._away.tell("output", framed)
        else:
            super().write(stream, data)

    def drain(self) -> None:
        super().drain()
        for stream in self._unfinished:
            self.write(stream, b"")


class _MultiHostSupervisor(SingleHostSupervisor):
    def __init__(
        self,
        isolation: Isolation,
        ports: Ports,
        nodes: Sequence[Node],
        lines: Sequence[PeerConnection],
    ) -> None:
        self._lines = lines
        super().__init__(isolation, ports, nodes)
        self._threads: list[threading.Thread] = []
        self._told: set[str] = set()

    def _variables(self) -> Mapping[str, str]:
        """Gloo would use the address of the host's name, which is often only a loopback one."""
        assert self._launch.submit_context.rendezvous is not None
        interface = interfaces().get(
            self._nodes[self._launch.submit_context.rendezvous.node].address
        )
        unset = interface and "GLOO_SOCKET_IFNAME" not in self._launch.environment
        return {"GLOO_SOCKET_IFNAME": interface} if interface and unset else {}

    def _spawn(self, work: Callable[..., object], *arguments: object) -> threading.Thread:
        self._threads.append(thread := threading.Thread(target=work, args=arguments, daemon=True))
        thread.start()
        return thread

    def _raise(self, flag: str) -> None:
        with contextlib.suppress(OSError):
            append(self._launch.file(flag), b"")

    def _pass_on(self, flag: str) -> None:
        if flag not in self._told and os.path.exists(self._launch.file(flag)):
            self._told.add(flag)
            for line in self._lines:
                line.tell(flag)

    def _close(self) -> None:
        super()._close()
        for line in self._lines if self._threads else ():
            line.cut()
        for thread in self._threads:  # This runner will fork again.
            thread.join()
        for line in self._lines:
            line.close()


class Leader(_MultiHostSupervisor):
    def _new_capture(self, terminals: Mapping[str, Sequence[int]]) -> Capture:
        return _Lines(self._log, terminals, None)

    def start(self, **facts: object) -> bool:
        numbers = range(1, len(self._nodes))
        self._receivers = {number: Receiver(self._launch, number) for number in numbers}
        self._outcomes: dict[int, Outcome] = {}
        self._done: set[int] = set()
        return super().start(**facts)

    def finish(self) -> bool:
        for node, line in enumerate(self._lines, 1):
            self._spawn(self._listen, node, line)
        return super().finish()

    def _listen(self, node: int, line: PeerConnection) -> None:
        outcome = Outcome(endings.lost("It vanished: it was killed, or its network failed."))
        try:
            for said in line.messages():
                if said["kind"] == "ended":
                    began, facts = time.time() - said["age"], (said["rank"], said["traceback"])
                    outcome = Outcome(Status.from_json(said["status"]), began, *facts)
                    break
                if said["kind"] == "output":
                    self._log.keep(said["data"])
                elif said["kind"] == METRICS:
                    append(self._launch.file(METRICS), said["data"])
                elif said["kind"] == DONE:
                    self._done.add(node)
                elif said["kind"] == STOPPING:
                    self._raise(STOPPING)
                else:
                    self._receivers[node].take(said)
        except (Error, OSError) as problem:
            outcome = Outcome(endings.lost(f"Node 0 could not keep its files: {problem}."))
            line.cut()
        self._outcomes[node] = outcome
        self._raise(STOPPING)

    def _sample(self) -> None:
        super()._sample()
        if len(self._done) == len(self._lines) and os.path.exists(self._launch.file(DONE)):
            self._raise(STOPPING)
        self._pass_on(STOPPING)

    def _conclude(self) -> Status:
        outcomes = [self._own_outcome()]
        self._raise(STOPPING)
        self._pass_on(STOPPING)
        since = time.monotonic()
        for node, (line, thread) in enumerate(zip(self._lines, self._threads), 1):
            while thread.is_alive():
                if time.monotonic() > max(since, line.heard) + self._launch.grace + _SILENCE:
                    line.cut()
                thread.join(1)
            outcomes.append(self._outcomes[node])
        node, cause = min(enumerate(outcomes), key=lambda each: each[1].order)
        status, usages = cause.status, [vars(each.status.usage) for each in outcomes]
        if status.reason not in (None, Reason.TIMEOUT) and "failed first" not in status.message:
            status = replace(status, message=f"Node {node} failed first. {status.message}")
        figures = {name: [u[name] for u in usages if u[name] is not None] for name in usages[0]}
        most = Usage(**{name: max(values) for name, values in figures.items() if values})
        status = endings.of_attempt(status, self._launch.attempt, most)
        return self._settle(cause._replace(status=status))

    def _decide(self, status: Status) -> tuple[Status, Options | None]:
        status, retry = super()._decide(status)
        for line in self._lines:
            line.tell("final", status=status.to_json(), retry=retry)
        return status, retry


class Member(_MultiHostSupervisor):
    lead_attempt = 1  # The job's, which this node's own count need not be.
    received: Manifest = {}  # The files that node 0 sent for this attempt.

    def _new_capture(self, terminals: Mapping[str, Sequence[int]]) -> Capture:
        return _Lines(self._log, terminals, self._lines[0])

    def _variables(self) -> Mapping[str, str]:
        return {**super()._variables(), "FARSIDE_ATTEMPT": str(self.lead_attempt)}

    def start(self, **facts: object) -> bool:
        self._sender = Sender(self._lines[0], self._launch, self.received)
        self._has_told_of_loss = False
        self._reported = 0
        self._over = threading.Event()
        self._final: tuple[Status, Options | None] | None = None
        return super().start(**facts)

    def finish(self) -> bool:
        self._listener, self._uploader = self._spawn(self._listen), self._spawn(self._keep_shipping)
        return super().finish()

    def _listen(self) -> None:
        for said in self._lines[0].messages():
            if said["kind"] == "final":
                self._final = Status.from_json(said["status"]), said["retry"]
                break
            self._raise(STOPPING)
        self._raise(STOPPING)

    def _sample(self) -> None:
        super()._sample()
        self._pass_on(DONE)
        self._pass_on(STOPPING)

    def _keep_shipping(self) -> None:
        pause = 1.0
        while not self._over.wait(pause):
            began = time.monotonic()
            with contextlib.suppress(OSError):  # The last round is the one that counts.
                self._ship_files(over=False)
                self._ship_metrics()
            pause = 1 + 4 * (time.monotonic() - began)

    def _ship_files(self, *, over: bool) -> None:
        if self._launch.shared:
            return
        loss = self._sender.send_changes(over=over)
        if loss and not self._has_told_of_loss:
            self._has_told_of_loss = True
            self._lines[0].send("output", note(loss))

    def _ship_metrics(self) -> None:
        data = read_bytes(self._launch.file(METRICS), self._reported)
        if data := data[: data.rfind(b"\n") + 1]:
            self._lines[0].send(METRICS, data)
            self._reported += len(data)

    def _conclude(self) -> Status:
        self._outcome = self._own_outcome()
        self._raise(STOPPING)
        self._pass_on(STOPPING)
        self._over.set()
        self._uploader.join()
        try:
            self._ship_files(over=True)
            self._ship_metrics()
        except OSError as problem:
            self._outcome = Outcome(endings.lost(f"Its files could not be sent: {problem}."))
        return self._outcome.status

    def _decide(self, status: Status) -> tuple[Status, Options | None]:
        launch, line, (_, began, rank, traceback) = self._launch, self._lines[0], self._outcome
        try:
            self._sender.send_results()
            age = time.time() - began if began < math.inf else -math.inf
            line.send("ended", status=status.to_json(), age=age, rank=rank, traceback=traceback)
        except OSError:
            line.cut()
        self._listener.join()
        if not self._final:
            lost = endings.lost("Node 0 vanished: it was killed, or its network failed.")
            return super()._decide(endings.of_attempt(lost, launch.attempt, status.usage))
        with contextlib.suppress(OSError):  # Node 0 has them.
            remove_tree(launch.file(RANKS))
            forget_files(launch.folder)
        return replace(self._final[0], attempt=launch.attempt), self._final[1]
