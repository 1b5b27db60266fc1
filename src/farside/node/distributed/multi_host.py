"""The runners of a job on several machines, from the moment that all have their shares.

The job belongs to node 0, the leader. Its followers send it their output, files and endings, and it
decides.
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
from dataclasses import fields, replace
from functools import partial

from farside.model import endings
from farside.model.errors import Error
from farside.model.spec import Options
from farside.model.status import Reason, Status, Usage
from farside.node.distributed.connection import Message, PeerConnection
from farside.node.distributed.files import FileReceiver, FileSender
from farside.node.distributed.rank_env import JobNode
from farside.node.distributed.single_host import NodeOutcome, ReservedPorts, SingleHostSupervisor
from farside.node.distributed.tunnels import TUNNEL, Tunnels
from farside.node.isolation.process import Isolation
from farside.node.runner.capture import Capture
from farside.node.runner.log_limit import Log
from farside.node.workdir.manifest import AREAS, Manifest
from farside.state.disk_full import retry_while_full
from farside.state.files import append, append_lines, read_bytes, remove_tree
from farside.state.job_folder import DONE, METRICS, RANKS, RESTORED, SEEDED, STOPPING, JobFolder
from farside.state.log_frames import STDERR, STDOUT, frames, note, whole_lines

_SILENCE = 120.0  # Seconds beyond its grace, after which a node that was told to stop is given up.
_STACKS_TIME = 1.5  # Seconds.
_UPLOAD_PAUSE = 1.0  # The least seconds between two rounds of a follower's files.

# A connection breaks once nothing has been read from it for a minute.
_LONG_WRITE = 30.0  # Seconds.
_CUT_OFF_BY_THE_DISK = "It vanished after it had waited for node 0, whose disk was full or slow."

# The request for an interface's IPv4 address, and the layout of its `struct ifreq`.
_SIOCGIFADDR = 0x8915
_IFREQ_SIZE = 40
_IFREQ_ADDRESS = slice(20, 24)


def interfaces() -> dict[str, str]:
    """The names of this machine's network interfaces, by their IPv4 addresses."""
    found = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(_IFREQ_SIZE, b"\0"))
                found[socket.inet_ntoa(reply[_IFREQ_ADDRESS])] = name
    return found


def forget_files(folder: JobFolder) -> None:
    """Delete a node's own copy of the job's files. Node 0 has the ones that count."""
    for name in (*AREAS, RESTORED, SEEDED):
        remove_tree(folder / name)


def _send_outcome(leader: PeerConnection, outcome: NodeOutcome) -> None:
    """Send a follower's last message. A time goes as an age, since the clocks may differ."""
    has_failed = outcome.failed_at < math.inf
    leader.send(
        "ended",
        status=outcome.status.to_json(),
        age=time.time() - outcome.failed_at if has_failed else -math.inf,
        rank=outcome.rank,
        traceback=outcome.traceback,
        names_rank=outcome.names_rank,
        log_cut=outcome.is_log_cut,
    )


def _outcome_in(message: Message) -> NodeOutcome:
    """The reverse of `_send_outcome`."""
    return NodeOutcome(
        status=Status.from_json(message["status"]),
        failed_at=time.time() - message["age"],
        rank=message["rank"],
        traceback=message["traceback"],
        # An earlier farside does not send these.
        names_rank=message.get("names_rank", False),
        is_log_cut=message.get("log_cut", False),
    )


def _most_of_each(usages: Sequence[Usage]) -> Usage:
    """The largest figure of each kind that any node has, but the GPUs of all."""
    leader = usages[0]
    if leader.wall_seconds and not leader.peak_memory:  # Its work was unseen, as under an srun.
        return Usage(wall_seconds=max(usage.wall_seconds for usage in usages))
    most = {}
    for field in fields(Usage):
        figures = [getattr(usage, field.name) for usage in usages]
        known = [figure for figure in figures if figure is not None]
        if known:
            most[field.name] = max(known)
    most["gpus"] = sum(usage.gpus for usage in usages)
    most["unused_gpus"] = sum(usage.unused_gpus for usage in usages)
    return Usage(**most)


def _job_outcome(outcomes: Sequence[NodeOutcome], attempt: int) -> NodeOutcome:
    """The outcome of the whole job, from those of its nodes in order."""
    node = min(range(len(outcomes)), key=lambda node: outcomes[node].blame_order())
    # Node 0 lays out the job's files, so the others fail if its set-up does.
    if outcomes[0].status.reason == Reason.SETUP:
        node = 0
    cause = outcomes[node]
    status = cause.status
    if status.reason not in (None, Reason.TIMEOUT) and not cause.names_rank:
        status = replace(status, message=f"Node {node} failed first. {status.message}")
    usage = _most_of_each([outcome.status.usage for outcome in outcomes])
    return cause._replace(status=endings.of_attempt(status, attempt, usage))


class _WholeLineCapture(Capture):
    """Passes on whole lines only, so that those of other nodes can come between them.

    With a `leader` they go there, and not in this node's log.
    """

    def __init__(
        self, log: Log, terminals: Mapping[str, Sequence[int]], leader: PeerConnection | None
    ) -> None:
        super().__init__(log, terminals)
        self._leader = leader
        self._unfinished = {STDOUT: b"", STDERR: b""}

    def write(self, stream: int, data: bytes) -> None:
        """Pass on the lines that `data` completes. Empty `data` is the stream's end."""
        if stream in self._unfinished:
            pending = self._unfinished[stream] + data
            data, self._unfinished[stream] = whole_lines(pending, last=not data)
        if self._leader:
            for framed in frames(stream, data):
                self._leader.try_send("output", framed)
        else:
            super().write(stream, data)

    def drain(self) -> None:
        super().drain()
        for stream in self._unfinished:
            self.write(stream, b"")


class _MultiHostSupervisor(SingleHostSupervisor):
    """What the leader and its followers have in common.

    A flag, STOPPING or DONE, is an empty file by which a runner and its rank launcher signal each
    other. To another node it goes as a message of the same name.
    """

    def __init__(
        self,
        isolation: Isolation,
        ports: ReservedPorts,
        nodes: Sequence[JobNode],
        peers: Sequence[PeerConnection],
    ) -> None:
        super().__init__(isolation, ports, nodes)
        self._peers = peers
        self._threads: list[threading.Thread] = []
        self._flags_sent: set[str] = set()
        self._tunnels = {peer: Tunnels(peer, self._debugging.serve) for peer in peers}

    def _common_variables(self) -> Mapping[str, str]:
        """Name the interface by which the other nodes reach this one.

        Gloo would use the address of the host's name, which is often only a loopback one.
        """
        rendezvous = self._launch.submit_context.rendezvous
        assert rendezvous is not None
        interface = interfaces().get(self._nodes[rendezvous.node].address)
        if not interface or "GLOO_SOCKET_IFNAME" in self._launch.environment:
            return {}
        return {"GLOO_SOCKET_IFNAME": interface}

    def _start_thread(self, work: Callable[..., object], *arguments: object) -> threading.Thread:
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        self._threads.append(thread)
        thread.start()
        return thread

    def _set_flag(self, flag: str) -> None:
        with contextlib.suppress(OSError):
            retry_while_full(lambda: append(self._launch.file(flag), b""))

    def _forward_flag(self, flag: str) -> None:
        """Send a flag to the peers, once, if it is set here."""
        if flag not in self._flags_sent and os.path.exists(self._launch.file(flag)):
            self._flags_sent.add(flag)
            for peer in self._peers:
                peer.try_send(flag)

    def _explain_timeout(self, timeout: float) -> Status:
        """Leave the other nodes time to take their stacks, since one rank's end may end all."""
        began = time.monotonic()
        ending = super()._explain_timeout(timeout)
        time.sleep(max(0, began + _STACKS_TIME - time.monotonic()))
        return ending

    def _stop_all_nodes(self) -> None:
        self._set_flag(STOPPING)
        self._forward_flag(STOPPING)

    def _close(self) -> None:
        super()._close()
        # The job's process has no threads to wake, and must not break its runner's connections.
        if self._threads:
            for peer in self._peers:
                peer.shutdown()
        for thread in self._threads:  # This runner will fork again.
            thread.join()
        for peer in self._peers:
            peer.close()


class LeaderSupervisor(_MultiHostSupervisor):
    """The runner of node 0. Its peers are the followers, in the order of their nodes."""

    def _new_capture(self, terminals: Mapping[str, Sequence[int]]) -> Capture:
        return _WholeLineCapture(self._log, terminals, leader=None)

    def start(self, **facts: object) -> bool:
        followers = range(1, len(self._nodes))
        self._receivers = {node: FileReceiver(self._launch, node) for node in followers}
        self._outcomes: dict[int, NodeOutcome] = {}
        self._done_nodes: set[int] = set()  # The followers whose workers have all ended.
        return super().start(**facts)

    def finish(self) -> bool:
        self._debugging.followers = [tunnels.dial for tunnels in self._tunnels.values()]
        for node, peer in enumerate(self._peers, 1):
            self._start_thread(self._listen, node, peer)
        return super().finish()

    def _listen(self, node: int, peer: PeerConnection) -> None:
        """Take in all that a follower sends, and stop the job once its part has ended."""
        outcome = NodeOutcome(endings.lost("It vanished: it was killed, or its network failed."))
        try:
            for message in peer.messages():
                if message["kind"] == "ended":
                    outcome = _outcome_in(message)
                    break
                if message["kind"] == TUNNEL:
                    self._tunnels[peer].handle(message)
                else:
                    self._handle(node, message)
                if time.monotonic() > peer.last_received + _LONG_WRITE:
                    outcome = NodeOutcome(endings.lost(_CUT_OFF_BY_THE_DISK))
        except (Error, OSError) as problem:
            outcome = NodeOutcome(endings.lost(f"Node 0 could not keep its files: {problem}."))
            peer.shutdown()
        self._outcomes[node] = outcome
        self._set_flag(STOPPING)
        self._tunnels[peer].close()

    def _handle(self, node: int, message: Message) -> None:
        kind = message["kind"]
        if kind == "output":
            self._log.keep(message["data"])
        elif kind == METRICS:
            self._add_metrics(message["data"])
        elif kind == DONE:
            self._done_nodes.add(node)
        elif kind == STOPPING:
            self._set_flag(STOPPING)
        else:
            self._receivers[node].handle(message)

    def _add_metrics(self, lines: bytes) -> None:
        """Add a follower's reports one by one, so that a repeated write doubles none."""
        for line in lines.splitlines(keepends=True):
            retry_while_full(partial(append_lines, self._launch.file(METRICS), line))

    def _sample(self) -> None:
        super()._sample()
        are_followers_done = len(self._done_nodes) == len(self._peers)
        if are_followers_done and os.path.exists(self._launch.file(DONE)):
            self._set_flag(STOPPING)
        self._forward_flag(STOPPING)

    def _conclude(self) -> Status:
        own = self._own_outcome()
        self._stop_all_nodes()
        outcomes = [own, *self._wait_for_followers()]
        return self._adopt(_job_outcome(outcomes, self._launch.attempt))

    def _wait_for_followers(self) -> list[NodeOutcome]:
        """Each follower's outcome, in order. One that stays silent for too long is cut off."""
        began = time.monotonic()
        for peer, listener in zip(self._peers, self._threads):
            while listener.is_alive():
                silent_since = max(began, peer.last_received)
                if time.monotonic() > silent_since + self._launch.grace + _SILENCE:
                    peer.shutdown()
                listener.join(1)
        return [self._outcomes[node] for node in range(1, len(self._nodes))]

    def _decide(self, status: Status) -> tuple[Status, Options | None]:
        status, retry = super()._decide(status)
        for peer in self._peers:
            peer.try_send(
                "final",
                status=status.to_json(),
                retry=retry,
                log_cut=self._is_log_cut,
                failed_rank=self._failed_rank,
            )
        return status, retry


class FollowerSupervisor(_MultiHostSupervisor):
    """The runner of a node other than 0. It records the leader's ending and retry as its own.

    `job_attempt` is the job's attempt, which this node's own count need not be. `received` has the
    files that node 0 sent for it.
    """

    def __init__(
        self,
        isolation: Isolation,
        ports: ReservedPorts,
        nodes: Sequence[JobNode],
        leader: PeerConnection,
        *,
        job_attempt: int,
        received: Manifest,
    ) -> None:
        self._leader = leader  # First, since the base class calls `_new_capture`.
        super().__init__(isolation, ports, nodes, [leader])
        self._job_attempt = job_attempt
        self._received = received
        self._has_reported_loss = False
        self._metrics_sent = 0  # Bytes.
        self._ranks_ended = threading.Event()
        self._decision: Message | None = None  # The leader's last message.

    def _new_capture(self, terminals: Mapping[str, Sequence[int]]) -> Capture:
        return _WholeLineCapture(self._log, terminals, self._leader)

    def _common_variables(self) -> Mapping[str, str]:
        return {**super()._common_variables(), "FARSIDE_ATTEMPT": str(self._job_attempt)}

    def start(self, **facts: object) -> bool:
        self._sender = FileSender(self._leader, self._launch, self._received)
        return super().start(**facts)

    def finish(self) -> bool:
        self._debugging.on_connection = self._tunnels[self._leader].carry
        self._listener = self._start_thread(self._listen)
        self._uploader = self._start_thread(self._upload_until_ended)
        return super().finish()

    def _listen(self) -> None:
        """Wait for the leader's decision. Its word to stop, or its loss, stops the ranks here."""
        tunnels = self._tunnels[self._leader]
        for message in self._leader.messages():
            if message["kind"] == "final":
                self._decision = message
                break
            if message["kind"] == TUNNEL:
                tunnels.handle(message)
            else:
                self._set_flag(STOPPING)
        self._set_flag(STOPPING)
        tunnels.close()

    def _sample(self) -> None:
        super()._sample()
        self._forward_flag(DONE)
        self._forward_flag(STOPPING)

    def _upload_until_ended(self) -> None:
        """Send files and metrics in rounds, for no more than a fifth of the time."""
        pause = _UPLOAD_PAUSE
        while not self._ranks_ended.wait(pause):
            began = time.monotonic()
            with contextlib.suppress(OSError):  # The last round is the one that counts.
                self._upload_files(over=False)
                self._upload_metrics()
            pause = _UPLOAD_PAUSE + 4 * (time.monotonic() - began)

    def _upload_files(self, *, over: bool) -> None:
        if self._launch.shared:
            return
        loss = self._sender.send_changes(over=over)
        if loss and not self._has_reported_loss:
            self._has_reported_loss = True
            self._leader.send("output", note(loss))

    def _upload_metrics(self) -> None:
        """Send the whole lines that the metrics file has gained."""
        data = read_bytes(self._launch.file(METRICS), self._metrics_sent)
        lines = data[: data.rfind(b"\n") + 1]
        if lines:
            self._leader.send(METRICS, lines)
            self._metrics_sent += len(lines)

    def _conclude(self) -> Status:
        self._outcome = self._own_outcome()
        self._stop_all_nodes()
        self._ranks_ended.set()
        self._uploader.join()
        try:
            self._upload_files(over=True)
            self._upload_metrics()
        except OSError as problem:
            self._outcome = NodeOutcome(endings.lost(f"Its files could not be sent: {problem}."))
        return self._outcome.status

    def _decide(self, status: Status) -> tuple[Status, Options | None]:
        """Send this node's ending, and take the leader's decision. With no leader, decide here."""
        launch = self._launch
        outcome = self._outcome._replace(status=status, is_log_cut=self._is_log_cut)
        try:
            self._sender.send_results()
            _send_outcome(self._leader, outcome)
        except OSError:
            self._leader.shutdown()
        self._listener.join()
        if self._decision is None:
            lost = endings.lost("Node 0 vanished: it was killed, or its network failed.")
            return super()._decide(endings.of_attempt(lost, launch.attempt, status.usage))
        with contextlib.suppress(OSError):  # Node 0 has them.
            remove_tree(launch.file(RANKS))
            forget_files(launch.folder)
        # An earlier farside does not send these two.
        self._is_log_cut = self._decision.get("log_cut", False)
        self._failed_rank = self._decision.get("failed_rank", "")
        job_status = Status.from_json(self._decision["status"])
        return replace(job_status, attempt=launch.attempt), self._decision["retry"]
