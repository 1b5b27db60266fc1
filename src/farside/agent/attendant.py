"""A runner's side of the agent: it takes up an order, and keeps an agent alive while it runs.

The runner's listening socket is its proof of life. An agent connects to it, learns of the
runner's end when the connection closes, and writes a byte to have it look for a cancellation.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
import traceback
from typing import Any

from farside.agent.gpus import Gpu, visibility
from farside.agent.home import HOST, Home
from farside.agent.link import summon
from farside.agent.ticket import Ticket
from farside.model.resources import Resources
from farside.runner.files import append, discard
from farside.runner.launch import Launch
from farside.runner.processes import adopt_orphans
from farside.runner.supervisor import Supervisor


def _launch(home: Home, job: str, grant: dict[str, Any]) -> Launch:
    folder, ticket = home.job(job), Ticket.read(home.ticket(job))
    record, gpus = folder.record(), [Gpu(*gpu) for gpu in grant["gpus"]]
    return Launch(
        folder=folder,
        record=record,
        attempt=grant["attempt"],
        resources=Resources(record.spec.cpus, grant["memory"], record.spec.gpus),
        surroundings=ticket.surroundings,
        blobs=home.blobs,
        cores=grant["cores"],
        gpus=[gpu.id for gpu in gpus],
        variables=visibility(gpus, ticket.surroundings.environment),
        most_memory=ticket.pool.memory,
        grace=ticket.grace,
    )


class _Lifeline:
    def __init__(self, home: Home, listener: socket.socket, supervisor: Supervisor) -> None:
        self._home = home
        self._listener = listener
        self._supervisor = supervisor
        self._agents: list[socket.socket] = []
        self._summoned = 0.0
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
        self._replace_agent()

    def _replace_agent(self) -> None:
        """The queue moves on, and jobs inside this one find an agent, with no client present."""
        if not os.path.isdir(self._home.queue):
            return
        # A dying agent closes its lock a moment after its connections; one that keeps dying
        # must not be restarted in a tight loop.
        time.sleep(1 if time.monotonic() - self._summoned < 2 else 0.05)
        self._summoned = time.monotonic()
        adopt_orphans(False)  # The agent is not one of the job's processes.
        with contextlib.suppress(OSError):
            summon(self._home)
        adopt_orphans()

    def close(self) -> None:
        for connection in (self._listener, *self._agents):
            connection.close()


def attend(home: Home, job: str, grant: dict[str, Any], listener: socket.socket) -> Launch | None:
    """Be the runner of one attempt. Returns the launch in the job's own process, and None here."""
    try:
        launch = _launch(home, job, grant)
        if launch.folder.cancelled() or not launch.folder.claim(launch.attempt):
            listener.close()
            return None
        supervisor = Supervisor(launch)
        if supervisor.start(host=HOST):
            listener.close()
            return launch
        lifeline = _Lifeline(home, listener, supervisor)
        if supervisor.finish():
            discard(home.ticket(job))
        discard(home.runner_socket(job, launch.attempt))
        lifeline.close()
        return None
    except BaseException:
        with contextlib.suppress(OSError):
            append(home.log, f"The runner of {job} failed: {traceback.format_exc()}".encode())
        os._exit(1)
