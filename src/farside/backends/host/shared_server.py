"""A shared server, as seen from the server itself. `backends/ssh` is the submitter's side."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from farside.backends.api import Offer, Request, SetupResources
from farside.backends.host.docker import DockerBackend
from farside.backends.host.local import HostOffer, refuse_containers_options
from farside.backends.host.login_env import environment_after, from_here
from farside.backends.host.mounts import check_links
from farside.backends.settings import shell_lines
from farside.model.policy import already_scheduled
from farside.model.presence import Waiting
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec
from farside.model.status import Status
from farside.node.agent.allocation import Need, Pool
from farside.node.runner.launch import SubmitContext
from farside.state.files import link_or_copy, write_json
from farside.state.job_folder import ARGUMENTS, FUNCTION, RECORD
from farside.state.staging_spec import Engine

StoredStatus = dict[str, Any]  # A status crosses the connection as JSON.


def part_id(job: str, node: int) -> str:
    return f"{job}.{node}"


class ServerBackend(DockerBackend):
    SETTINGS = {**DockerBackend.SETTINGS, "setup": shell_lines}
    far = True

    def _environment(self) -> Mapping[str, str]:
        return environment_after(self._settings.get("setup", ""))

    def _engine(self, spec: JobSpec) -> Engine | None:
        return super()._engine(spec) if spec.image else None

    def _offer(self, spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        if spec.image:
            offer = super()._offer(spec, pool)
        else:
            refuse_containers_options(spec, "shm", "ports")
            check_links(spec)
            to = Destination(copied=True, bare="python" not in self._settings, other_python=True)
            offer = Offer("", HostOffer(pool), destination=to)
        if spec.ports:
            note = "The job's ports are the server's own; `farside forward JOB PORT` reaches them."
            offer = replace(offer, notes=(note,))
        load, need = self._load(pool), Need.of(spec, pool)
        cards = sum(gpu.id not in load["gpu_users"] for gpu in need.cards)
        capacity = _how_many(need, pool.cpus, pool.memory, len(need.cards))
        room = _how_many(need, load["cpus"], load["memory"], cards)
        waiting = -1 if str(spec.resources) in load["kept"] else (load["waiting"] - room) / capacity
        return replace(offer, capacity=capacity, waiting=waiting)

    def start(
        self,
        request: Request[HostOffer],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        if submit_context.rendezvous and (node := submit_context.rendezvous.node):
            request = replace(request, jobs=[self._part_of(job, node) for job in request.jobs])
        super().start(request, from_here(submit_context, self._environment()), setup_resources)

    def _part_of(self, job: Record, node: int) -> Record:
        """In a folder of its own, since hosts may share their homes. Node 0 does the waiting."""
        part = replace(already_scheduled(job), id=part_id(job.id, node))
        self._home.make((folder := self._home.job(part.id)).path)
        for name in (FUNCTION, ARGUMENTS) if job.call else ():
            with contextlib.suppress(FileExistsError):
                link_or_copy(self._home.job(job.id) / name, folder / name)
        write_json(folder / RECORD, part.to_json())
        return part

    def addresses(self) -> list[str]:
        """By one of these, another host may reach this one."""
        from farside.node.distributed.multi_host import interfaces

        own = [address for address in interfaces() if not address.startswith("127.")]
        return [*own, os.uname().nodename]

    def states_of(self, parts: Sequence[str]) -> list[Waiting | StoredStatus | None]:
        """For each, why it waits, or how it ended. None for one that runs."""
        states: list[Waiting | StoredStatus | None] = []
        for part, presence in zip(parts, self.observe(parts)):
            if isinstance(presence, Waiting):
                states.append(presence)
            else:
                ending = self._home.job(part).progress().ended
                states.append(ending.to_json() if ending else None)
        return states

    def abandon(self, job: str, ending: StoredStatus) -> None:
        """End a job that still waits."""
        if isinstance(self.observe([job])[0], Waiting):
            self._home.job(job).cancel(Status.from_json(ending))
            self.stop([job])


def _how_many(need: Need, cpus: float, memory: int, cards: int) -> int:
    resources, counts = need.resources, [cpus / need.cpus]
    if resources.memory:
        counts.append(memory / resources.memory)
    if resources.gpus:
        counts.append(cards / min(ask.count or len(need.cards) for ask in resources.gpus))
    return int(min(counts) + 1e-9)
