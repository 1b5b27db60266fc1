"""The runner of a distributed job that lies on one machine. `multi_host.py` adds the others."""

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
from farside.model.errors import Error
from farside.model.status import Reason, State, Status
from farside.node.distributed.rank_env import JobNode, RankLayout, RankSpec, ports_needed
from farside.node.isolation.process import Isolation
from farside.node.machine import LINUX
from farside.node.runner import child
from farside.node.runner.supervisor import Supervisor
from farside.node.runner.usage import mean
from farside.state.disk_full import retry_while_full
from farside.state.files import read_json_or_none, remove_tree, write_json
from farside.state.job_folder import BLAME, FAILURE, RANK_PLAN, RANKS, RESULT, RESULTS, STOPPING
from farside.state.log_frames import marked

_REASONS_OF_A_RANK = (Reason.EXCEPTION, Reason.EXIT, Reason.SIGNAL)


class ReservedPorts:
    """Free ports, held for a job.

    They stay bound, so the system gives them to nobody else; but the job can listen on them.
    """

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def reserve(self, count: int) -> list[int]:
        """Reserve so many more, and return their numbers."""
        numbers = []
        for _ in range(count):
            holder = socket.socket()
            self._sockets.append(holder)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", 0))
            numbers.append(holder.getsockname()[1])
        return numbers

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()


class NodeOutcome(NamedTuple):
    """How one machine's part of an attempt ended."""

    status: Status
    failed_at: float = math.inf  # When it began to fail; never, if it was only stopped.
    rank: int = 0
    traceback: str = ""
    names_rank: bool = False  # Whether the message already says which rank failed first.
    is_log_cut: bool = False  # Whether the message already says that the log lacks something.

    def blame_order(self) -> tuple[bool, bool, float]:
        """A key by which the outcome that caused the others is the least.

        When a machine goes, ranks on the others fail because of it.
        """
        succeeded = self.status.state == State.SUCCEEDED
        is_failure_of_a_rank = self.status.reason in _REASONS_OF_A_RANK
        return succeeded, is_failure_of_a_rank, self.failed_at


class SingleHostSupervisor(Supervisor):
    """Supervises the rank launcher of this machine, and makes one ending of its ranks' endings."""

    def __init__(
        self, isolation: Isolation, ports: ReservedPorts, nodes: Sequence[JobNode]
    ) -> None:
        super().__init__(isolation)
        record = self._launch.record
        self._owes_result = False  # The rank launcher sees to that of each rank.
        self._ports = ports
        self._nodes = nodes
        self._layout = RankLayout(record.spec, nodes, record.command or ())
        self._blamed_rank = 0

    @classmethod
    def for_all_nodes(cls, isolation: Isolation) -> SingleHostSupervisor:
        """A supervisor for a job whose nodes are all on this machine, and share out its GPUs."""
        spec = isolation.launch.record.spec
        gpus_each = len(isolation.launch.gpus) // spec.node_count
        reserved = ReservedPorts()
        nodes = []
        for node in range(spec.node_count):
            ports = reserved.reserve(ports_needed(spec, node, gpus_each))
            nodes.append(JobNode(address="127.0.0.1", gpus=gpus_each, ports=ports))
        return cls(isolation, reserved, nodes)

    def _common_variables(self) -> Mapping[str, str]:
        """Further variables for every rank on this machine."""
        return {}

    def _ranks_here(self) -> list[RankSpec]:
        launch = self._launch
        rendezvous = launch.submit_context.rendezvous
        nodes_here = [rendezvous.node] if rendezvous else range(len(self._nodes))
        common = self._common_variables()
        ranks = []
        first_gpu = 0
        for node in nodes_here:
            gpus = launch.gpus[first_gpu : first_gpu + self._nodes[node].gpus]
            first_gpu += len(gpus)
            for rank in self._layout.ranks_on(node, launch.job_id, gpus, launch.environment):
                ranks.append(rank._replace(variables={**common, **rank.variables}))
        return ranks

    def _write_plan(self) -> None:
        """Tell the rank launcher what to start."""
        launch = self._launch
        plan = {
            "seats": self._ranks_here(),
            "command": launch.own_command() if launch.record.command else [],
            "grace": launch.grace,
            "alone": launch.submit_context.rendezvous is None,
        }
        retry_while_full(lambda: write_json(launch.file(RANK_PLAN), plan))

    def start(self, **facts: object) -> bool:
        problem = None
        try:
            self._write_plan()
        except (Error, OSError) as error:  # The job's process reports it as a failed set-up.
            problem = error
        if not LINUX:  # Elsewhere a port cannot be bound twice.
            self._ports.close()
        in_job = super().start(**facts)
        if in_job:
            self._close()
            if problem:
                child.refuse(self._launch, problem)
        return in_job

    def finish(self) -> bool:
        try:
            return super().finish()
        finally:
            self._close()

    def _close(self) -> None:
        """Close this process's sockets: in the job's at its start, and in the runner at the end."""
        self._ports.close()

    def _conclude(self) -> Status:
        return self._adopt(self._own_outcome())

    def _own_outcome(self) -> NodeOutcome:
        """How this machine's part ended, with the usage of one node."""
        launch = self._launch
        status = super()._conclude()
        usage = mean(status.usage, launch.nodes_here)
        node_limit = launch.resources.memory_limit
        blamed = self._blamed_outcome() if status.reason in _REASONS_OF_A_RANK else None
        if status.reason == Reason.OUT_OF_MEMORY and node_limit:
            outcome = NodeOutcome(endings.out_of_memory(node_limit, usage.peak_memory))
        elif blamed:
            outcome = blamed
        elif os.path.exists(launch.file(STOPPING)):
            outcome = NodeOutcome(status)
        else:
            outcome = NodeOutcome(status, failed_at=time.time())
        return outcome._replace(status=endings.of_attempt(outcome.status, launch.attempt, usage))

    def _blamed_outcome(self) -> NodeOutcome | None:
        """The failure of the rank that failed first here, if the rank launcher has recorded one."""
        blame = read_json_or_none(self._launch.file(BLAME))
        if blame is None:
            return None
        return NodeOutcome(
            status=Status.from_json(blame["status"]),
            failed_at=blame["time"],
            rank=blame["rank"],
            traceback=blame["traceback"],
            names_rank=self._layout.has_several_ranks,  # A job's only process has no title.
        )

    def _log_traceback(self, traceback: bytes) -> None:
        """Log a function's traceback, marked with its rank. A command's is in the log already."""
        if not self._launch.record.call:
            return
        if self._layout.has_several_ranks:
            traceback = marked(traceback, self._blamed_rank)
        super()._log_traceback(traceback)

    def _adopt(self, outcome: NodeOutcome) -> Status:
        """Make one rank's result the job's, as if that had been its only process."""
        launch = self._launch
        status = outcome.status
        self._blamed_rank = outcome.rank
        self._is_log_cut = outcome.is_log_cut
        if outcome.names_rank:
            self._failed_rank = self._layout.title_of(outcome.rank)
        try:
            if outcome.traceback:
                failure = {
                    "reason": status.reason,
                    "message": status.message,
                    "traceback": outcome.traceback,
                }
                retry_while_full(lambda: write_json(launch.file(FAILURE), failure))
                self._function.is_over()  # This logs the traceback.
            if status.state == State.SUCCEEDED:
                retry_while_full(self._zip_other_results)
            rank = outcome.rank if status.reason == Reason.EXCEPTION else 0
            with contextlib.suppress(FileNotFoundError):
                retry_while_full(lambda: os.rename(self._result_of(rank), launch.file(RESULT)))
            remove_tree(launch.file(RANKS))
        except OSError as problem:
            ending = endings.lost(f"The results of its ranks could not be kept: {problem}.")
            return endings.of_attempt(ending, status.attempt, status.usage)
        return status

    def _result_of(self, rank: int) -> str:
        return self._launch.file(f"{RANKS}/{rank}/{RESULT}")

    def _zip_other_results(self) -> None:
        """Put the results of all workers but rank 0 in one file. A command's are empty."""
        launch = self._launch
        draft = launch.file(f"{RANKS}/{RESULTS}")
        with zipfile.ZipFile(draft, "w") as archive:
            for rank in range(1, self._layout.workers):
                if launch.record.call:
                    archive.write(self._result_of(rank), str(rank))
                else:
                    archive.writestr(str(rank), b"")
        os.chmod(draft, 0o600)
        os.rename(draft, launch.file(RESULTS))
