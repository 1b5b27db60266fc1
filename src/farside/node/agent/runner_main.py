"""A runner's side of the agent: it takes up an attempt, and keeps an agent alive while that runs.

The runner's listening socket is its proof of life. An agent connects to it, learns of the
runner's end when the connection closes, and writes a byte to have it look for a cancellation.
The runner also locks its attempt's folder, for an agent that cannot see that socket.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import time
import traceback
from typing import Any

from farside.model.interaction import PIPE, TERMINAL
from farside.model.resources import Resources
from farside.model.stored import ISOLATION_KEY, from_fields, from_values, resolve
from farside.node.agent.agent_client import revive
from farside.node.agent.host_claims import hold_claim
from farside.node.agent.queue_entry import QueueEntry
from farside.node.gpus import Gpu
from farside.node.gpus.handout import Handout
from farside.node.gpus.naming import hand_out
from farside.node.isolation.process import Isolation
from farside.node.runner.launch import Launch
from farside.node.runner.processes import adopt_orphans
from farside.node.runner.rlimits import own_rlimits
from farside.node.runner.supervisor import Supervisor
from farside.node.workdir.choice import choose_directory
from farside.state.disk_full import retry_while_full
from farside.state.files import append, discard, lock_folder
from farside.state.home import HOST, Home
from farside.state.job_folder import in_attempt
from farside.state.staging_spec import Staged

Grant = dict[str, Any]  # What an attempt has been given, as its `granted` event stores it.


# An agent that dies within so many seconds of its start is replaced only after a pause.
_SHORT_LIFE = 2.0
_RESTART_PAUSE = 1.0


def _handout_of(grant: Grant, queue_entry: QueueEntry, environment: dict[str, str]) -> Handout:
    gpus = [from_values(Gpu, gpu) for gpu in grant["gpus"]]
    engine = queue_entry.staging.engine if queue_entry.staging else None
    # A container in a scheduler's allocation sees the cards that the allocation does.
    if engine and ISOLATION_KEY not in grant:
        return hand_out(gpus, environment, container_arguments=engine.arguments)
    return hand_out(gpus, environment)


def launch_of(home: Home, job: str, grant: Grant) -> Launch:
    """Put together an attempt from the job's record, its queue entry and its grant."""
    folder = home.job(job)
    queue_entry = QueueEntry.read(home.queue_entry(job))
    record = folder.record()
    context = queue_entry.submit_context
    environment = queue_entry.environment()
    handout = _handout_of(grant, queue_entry, environment)
    # In a cluster's allocation, the limits are the allocation's and not the submitter's.
    rlimits = own_rlimits() if queue_entry.request else context.rlimits
    return Launch(
        folder=folder,
        record=record,
        attempt=grant["attempt"],
        resources=Resources(record.spec.cpus, grant["memory"], record.spec.resources.gpus),
        submit_context=context._replace(environment=environment, rlimits=rlimits),
        home=home.path,
        blobs=home.blobs,
        cores=grant["cores"],
        gpus=handout.ids,
        variables=handout.variables(environment),
        most_memory=queue_entry.pool.memory // context.nodes_here(record.spec),
        grace=queue_entry.grace,
        staging=queue_entry.staging,
        staged=from_fields(Staged, grant.get("staged", {})),
        parent=queue_entry.parent,
        handout=handout,
    )


def isolation_of(launch: Launch, grant: Grant) -> Isolation:
    """What holds an attempt to its limits: a scheduler's own kind, a container, or a process."""
    if ISOLATION_KEY in grant:
        name, *arguments = grant[ISOLATION_KEY]
        if name.startswith("farside."):  # Format 1 has a module, and then the name of a class.
            class_name = arguments.pop(0)
            name = f"{name}:{class_name}"
        isolation: Isolation = resolve(name)(launch, *arguments)
        return isolation
    if launch.in_container:
        from farside.node.isolation.container import Container

        return Container(launch)
    return Isolation(launch)


def _claim_attempt(launch: Launch, grant: Grant) -> Supervisor | None:
    """Claim the attempt, and return its supervisor. None if it is not to start, or not now."""
    if launch.folder.cancelled():
        return None
    retry_while_full(lambda: choose_directory(launch))
    if launch.record.spec.distributed:
        from farside.node.distributed.start import claim_distributed

        return claim_distributed(launch, lambda launch: isolation_of(launch, grant))
    if not retry_while_full(lambda: launch.folder.claim(launch.attempt)):
        return None
    if launch.interaction_kind in (PIPE, TERMINAL):
        from farside.node.interactive.supervisor import InteractiveSupervisor

        return InteractiveSupervisor(isolation_of(launch, grant))
    return Supervisor(isolation_of(launch, grant))


class _AgentConnections:
    """Serves the agents that connect to a runner, and starts another when one goes.

    With no `home`, what connects is not an agent, and is not replaced.
    """

    def __init__(self, home: Home | None, listener: socket.socket, supervisor: Supervisor) -> None:
        self._home = home
        self._listener = listener
        self._supervisor = supervisor
        self._agents: list[socket.socket] = []
        self._last_started = 0.0
        supervisor.readers[listener.fileno()] = self._accept

    def _accept(self) -> None:
        agent, _ = self._listener.accept()
        self._agents.append(agent)
        self._supervisor.readers[agent.fileno()] = lambda: self._on_readable(agent)

    def _on_readable(self, agent: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            if agent.recv(64):
                self._supervisor.check_cancelled()
                return
        # The agent has gone.
        del self._supervisor.readers[agent.fileno()]
        self._agents.remove(agent)
        agent.close()
        if self._home:
            self._replace_agent(self._home)

    def _replace_agent(self, home: Home) -> None:
        """Start another agent, since no client may be there to do so.

        The queue then moves on, and jobs inside this one find an agent.
        """
        if time.monotonic() - self._last_started < _SHORT_LIFE:
            time.sleep(_RESTART_PAUSE)
        self._last_started = time.monotonic()
        adopt_orphans(False)  # The agent is not one of the job's processes.
        revive(home)
        adopt_orphans()

    def close(self) -> None:
        for connection in (self._listener, *self._agents):
            connection.close()


def supervise_attempt(
    home: Home, job: str, grant: Grant, listener: socket.socket
) -> Isolation | None:
    """Be the runner of one attempt. Returns None here, and the isolation in the job's process."""
    folder_lock = None
    claim = None
    try:
        folder_lock = lock_folder(home.job(job) / in_attempt(grant["attempt"]), fcntl.LOCK_SH)
        if grant.get("claim"):
            claim = hold_claim(grant["claim"])
        return _start_and_follow(home, job, grant, listener)
    except BaseException:
        with contextlib.suppress(OSError):
            append(home.log, f"The runner of {job} failed: {traceback.format_exc()}".encode())
        os._exit(1)
    finally:
        if claim:
            os.close(claim)
        if folder_lock:
            os.close(folder_lock)


def _start_and_follow(
    home: Home, job: str, grant: Grant, listener: socket.socket
) -> Isolation | None:
    """Fork the job's process, and follow it to its end. Returns as `supervise_attempt` does."""
    launch = launch_of(home, job, grant)
    supervisor = _claim_attempt(launch, grant)
    if not supervisor:
        discard(home.runner_socket(job, launch.attempt))
        listener.close()
        return None

    is_the_jobs_process = supervisor.start(host=HOST)
    if is_the_jobs_process:
        listener.close()
        return supervisor.isolation

    has_agent = ISOLATION_KEY not in grant
    agents = _AgentConnections(home if has_agent else None, listener, supervisor)
    was_last_attempt = supervisor.finish()
    # With `notify` the queue entry stays until an agent has taken the job's notification.
    awaits_notification = has_agent and launch.record.spec.notify
    if was_last_attempt and not awaits_notification:
        discard(home.queue_entry(job))
    discard(home.runner_socket(job, launch.attempt))
    agents.close()
    return None
