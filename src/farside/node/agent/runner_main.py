"""A runner's side of the agent: it takes up an order, and keeps an agent alive while it runs.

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

from farside.model.resources import Resources
from farside.model.stored import from_fields, from_values, resolve
from farside.node.agent.agent_client import revive
from farside.node.agent.host_claims import hold
from farside.node.agent.queue_entry import QueueEntry
from farside.node.gpus import Gpu, visibility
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


def launch_of(home: Home, job: str, grant: dict[str, Any]) -> Launch:
    folder, queue_entry = home.job(job), QueueEntry.read(home.queue_entry(job))
    record, gpus = folder.record(), [from_values(Gpu, gpu) for gpu in grant["gpus"]]
    environment = queue_entry.environment()
    rlimits = own_rlimits() if queue_entry.request else queue_entry.submit_context.rlimits
    return Launch(
        folder=folder,
        record=record,
        attempt=grant["attempt"],
        resources=Resources(record.spec.cpus, grant["memory"], record.spec.resources.gpus),
        submit_context=queue_entry.submit_context._replace(
            environment=environment, rlimits=rlimits
        ),
        home=home.path,
        blobs=home.blobs,
        cores=grant["cores"],
        gpus=[gpu.id for gpu in gpus],
        variables=visibility(gpus, environment),
        most_memory=queue_entry.pool.memory // queue_entry.submit_context.nodes_here(record.spec),
        grace=queue_entry.grace,
        staging=queue_entry.staging,
        staged=from_fields(Staged, grant.get("staged", {})),
        parent=queue_entry.parent,
    )


def isolation_of(launch: Launch, grant: dict[str, Any]) -> Isolation:
    if "enclosure" in grant:  # A scheduler's own kind, with what that is to know.
        name, *facts = grant["enclosure"]
        if name.startswith("farside."):  # Format 1 has a module, and then the name of a class.
            name = f"{name}:{facts.pop(0)}"
        return resolve(name)(launch, *facts)  # type: ignore[no-any-return]
    if launch.in_container:
        from farside.node.isolation.container import Container

        return Container(launch)
    return Isolation(launch)


def _supervisor(launch: Launch, grant: dict[str, Any]) -> Supervisor | None:
    """With the attempt claimed; or None if it is not to start, or not now."""
    if launch.folder.cancelled():
        return None
    retry_while_full(lambda: choose_directory(launch))
    if launch.record.spec.distributed:
        from farside.node.distributed.start import claim_distributed

        return claim_distributed(launch, lambda launch: isolation_of(launch, grant))
    claimed = retry_while_full(lambda: launch.folder.claim(launch.attempt))
    return Supervisor(isolation_of(launch, grant)) if claimed else None


class _Lifeline:
    """With no `home`, its other end is not an agent, and is not replaced."""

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
        self._supervisor.readers[agent.fileno()] = lambda: self._hear(agent)

    def _hear(self, agent: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            if agent.recv(64):
                self._supervisor.check_cancelled()
                return
        del self._supervisor.readers[agent.fileno()]
        self._agents.remove(agent)
        agent.close()
        if self._home:
            self._replace_agent(self._home)

    def _replace_agent(self, home: Home) -> None:
        """The queue moves on, and jobs inside this one find an agent, with no client present."""
        if time.monotonic() - self._last_started < 2:  # It must not be restarted in a tight loop.
            time.sleep(1)
        self._last_started = time.monotonic()
        adopt_orphans(False)  # The agent is not one of the job's processes.
        revive(home)
        adopt_orphans()

    def close(self) -> None:
        for connection in (self._listener, *self._agents):
            connection.close()


def attend(
    home: Home, job: str, grant: dict[str, Any], listener: socket.socket
) -> Isolation | None:
    """Be the runner of one attempt. Returns None here, and the isolation in the job's process."""
    claim = alive = None
    try:
        alive = lock_folder(home.job(job) / in_attempt(grant["attempt"]), fcntl.LOCK_SH)
        claim = grant.get("claim") and hold(grant["claim"])
        launch = launch_of(home, job, grant)
        if not (supervisor := _supervisor(launch, grant)):
            discard(home.runner_socket(job, launch.attempt))
            listener.close()
            return None
        if supervisor.start(host=HOST):
            listener.close()
            return supervisor.isolation
        lifeline = _Lifeline(None if "enclosure" in grant else home, listener, supervisor)
        # With `notify` the queue entry stays until an agent has taken the job's notification.
        if supervisor.finish() and (not launch.record.spec.notify or "enclosure" in grant):
            discard(home.queue_entry(job))
        discard(home.runner_socket(job, launch.attempt))
        lifeline.close()
        return None
    except BaseException:
        with contextlib.suppress(OSError):
            append(home.log, f"The runner of {job} failed: {traceback.format_exc()}".encode())
        os._exit(1)
    finally:
        for descriptor in filter(None, (claim, alive)):
            os.close(descriptor)
