"""The runner of a distributed job that lies on one machine. `party.py` adds the others."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
import zipfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farside.model import endings
from farside.model.status import Reason, State, Status
from farside.node.distributed.rank_env import Node, Seating, ports_needed
from farside.node.isolation.process import Isolation
from farside.node.machine import LINUX
from farside.node.runner.launch import Launch
from farside.node.runner.supervisor import Supervisor
from farside.node.runner.usage import mean
from farside.state.files import json_lines, read_bytes, remove_tree, write_json
from farside.state.job_folder import BLAME, FAILURE, RANKS, RESULT, RESULTS, SEATS, STOPPING
from farside.state.log_frames import marked

_OF_A_RANK = (Reason.EXCEPTION, Reason.EXIT, Reason.SIGNAL)


class Ports:
    """They stay bound, so the system gives them to nobody else; but the job can listen on them."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def take(self, count: int) -> list[int]:
        self._sockets += (new := [socket.socket() for _ in range(count)])
        for each in new:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("", 0))
        return [each.getsockname()[1] for each in new]

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()


class Outcome(NamedTuple):
    """How one machine's part of an attempt ended."""

    status: Status
    began: float = math.inf  # When it began to fail; never, if it was only stopped.
    rank: int = 0
    traceback: str = ""

    @property
    def order(self) -> tuple[bool, bool, float]:
        """The least is the cause. When a machine goes, ranks on the others fail because of it."""
        return self.status.state == State.SUCCEEDED, self.status.reason in _OF_A_RANK, self.began


class SingleHostSupervisor(Supervisor):
    def __init__(self, isolation: Isolation, ports: Ports, nodes: Sequence[Node]) -> None:
        super().__init__(isolation)
        self._owes_result, self._ports = False, ports
        self._seating = Seating(self._launch.record.spec, nodes, self._launch.record.command or ())
        self._nodes, self._blamed = nodes, 0

    @classmethod
    def of(cls, isolation: Isolation) -> SingleHostSupervisor:
        launch, ports = isolation.launch, Ports()
        spec, each = launch.record.spec, len(launch.gpus) // launch.record.spec.node_count
        counts = (ports_needed(spec, node, each) for node in range(spec.node_count))
        return cls(isolation, ports, [Node("127.0.0.1", each, ports.take(n)) for n in counts])

    def _variables(self) -> Mapping[str, str]:
        """For every rank here."""
        return {}

    def start(self, **facts: object) -> bool:
        launch, seats = self._launch, []
        rendezvous, gpus = launch.submit_context.rendezvous, list(launch.gpus)
        for node in [rendezvous.node] if rendezvous else range(len(self._nodes)):
            own, gpus = gpus[: self._nodes[node].gpus], gpus[self._nodes[node].gpus :]
            for seat in self._seating.seats(node, launch.job_id, own, launch.environment):
                seats.append(seat._replace(variables={**self._variables(), **seat.variables}))
        command = launch.own_command() if launch.record.command else []
        plan = {"seats": seats, "command": command, "grace": launch.grace, "alone": not rendezvous}
        write_json(launch.file(SEATS), plan)
        if not LINUX:  # Elsewhere a port cannot be bound twice.
            self._ports.close()
        if in_job := super().start(**facts):
            self._close()
        return in_job

    def finish(self) -> bool:
        try:
            return super().finish()
        finally:
            self._close()

    def _close(self) -> None:
        self._ports.close()

    def _own_outcome(self) -> Outcome:
        status, launch = super()._conclude(), self._launch
        usage, outcome = mean(status.usage, launch.nodes_here), Outcome(status)
        if status.reason == Reason.OUT_OF_MEMORY and (limit := launch.resources.memory_limit):
            outcome = Outcome(endings.out_of_memory(limit, usage.peak_memory))
        elif status.reason in _OF_A_RANK and (told := json_lines(read_bytes(launch.file(BLAME)))):
            blamed = Status.from_json(told[0]["status"])
            outcome = Outcome(blamed, told[0]["time"], told[0]["rank"], told[0]["traceback"])
        elif not os.path.exists(launch.file(STOPPING)):
            outcome = Outcome(status, time.time())
        return outcome._replace(status=endings.of_attempt(outcome.status, launch.attempt, usage))

    def _conclude(self) -> Status:
        return self._settle(self._own_outcome())

    def _log_traceback(self, trace: bytes) -> None:
        """A command's is in the log already."""
        if self._launch.record.call:
            many = self._seating.workers + self._launch.record.spec.servers > 1
            super()._log_traceback(marked(trace, self._blamed) if many else trace)

    def _settle(self, outcome: Outcome) -> Status:
        """Make one rank's result the job's, as if that had been its only process."""
        launch, status, self._blamed = self._launch, outcome.status, outcome.rank
        results = [launch.file(f"{RANKS}/{n}/{RESULT}") for n in range(self._seating.workers)]
        try:
            if outcome.traceback:
                told = {"reason": status.reason, "message": status.message}
                write_json(launch.file(FAILURE), {**told, "traceback": outcome.traceback})
                self._function_is_over()
            if status.state == State.SUCCEEDED:
                _bundle(launch, results[1:])
            rank = outcome.rank if status.reason == Reason.EXCEPTION else 0
            with contextlib.suppress(FileNotFoundError):
                os.rename(launch.file(f"{RANKS}/{rank}/{RESULT}"), launch.file(RESULT))
            remove_tree(launch.file(RANKS))
        except OSError as problem:
            ending = endings.lost(f"The results of its ranks could not be kept: {problem}.")
            return endings.of_attempt(ending, status.attempt, status.usage)
        return status


def _bundle(launch: Launch, results: Sequence[str]) -> None:
    with zipfile.ZipFile(draft := launch.file(f"{RANKS}/{RESULTS}"), "w") as archive:
        for rank, path in enumerate(results, 1):
            if launch.record.call:
                archive.write(path, str(rank))
            else:
                archive.writestr(str(rank), b"")
    os.chmod(draft, 0o600)
    os.rename(draft, launch.file(RESULTS))
