"""A shared server, as seen from the server itself. `backends/ssh` is the submitter's side."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from farside.backends.api import Offer, Request, SetupResources
from farside.backends.host.docker import DockerBackend
from farside.backends.host.local import HostOffer, refuse_container_options
from farside.backends.host.login_env import environment_after, with_login_context
from farside.backends.host.mounts import check_links
from farside.backends.settings import parse_names, parse_shell_lines
from farside.model.policy import already_scheduled
from farside.model.presence import Waiting
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec
from farside.model.status import Status
from farside.node.agent.shares import Need, Pool
from farside.node.logout import Logout, endangered_logout, logout_settings, logout_warning
from farside.node.runner.launch import SubmitContext
from farside.state.files import link_or_copy, write_json
from farside.state.home import HOST
from farside.state.job_folder import RECORD
from farside.state.staging_spec import Engine

StoredStatus = dict[str, Any]  # A status crosses the connection as JSON.

_ROUNDING_ERROR = 1e-9


def part_id(job: str, node: int) -> str:
    """The id under which a server runs one of a job's nodes, other than node 0."""
    return f"{job}.{node}"


class ServerBackend(DockerBackend):
    """Runs the jobs of a submitter that is elsewhere: in a container, or else in a copy."""

    SETTINGS = {
        **DockerBackend.SETTINGS,
        "setup": parse_shell_lines,
        "ignore_gpu_programs": parse_names,
    }
    far = True

    def _environment(self) -> Mapping[str, str]:
        return environment_after(self._settings.get("setup", ""))

    def _engine(self, spec: JobSpec) -> Engine | None:
        return super()._engine(spec) if spec.image else None

    def _offer(self, spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        offer = super()._offer(spec, pool) if spec.image else self._offer_in_copy(spec, pool)
        if spec.ports:
            note = "The job's ports are the server's own; `farside forward JOB PORT` reaches them."
            offer = replace(offer, notes=(note,))
        if logout := endangered_logout():
            offer = replace(offer, notes=(*offer.notes, logout_warning(logout, HOST)))
        return self._with_load(offer, spec, pool)

    def _offer_in_copy(self, spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        """The offer for a job that has no image."""
        refuse_container_options(spec, "shm", "ports")
        check_links(spec)
        is_bare = "python" not in self._settings
        destination = Destination(copied=True, bare=is_bare, other_python=True)
        return Offer(place="", detail=HostOffer(pool), destination=destination)

    def _with_load(self, offer: Offer[HostOffer], spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        """Add to an offer how many such jobs the server can run, and how many rounds are ahead."""
        load = self._load(pool)
        need = Need.of(spec, pool)
        free_cards = [gpu for gpu in need.cards if gpu.id not in load["gpu_users"]]
        capacity = _how_many_fit(need, pool.cpus, pool.memory, len(need.cards))
        room = _how_many_fit(need, load["cpus"], load["memory"], len(free_cards))
        # A server that keeps a place for such a job is as good as an empty one.
        has_kept_place = str(spec.resources) in load["kept"]
        waiting = -1 if has_kept_place else (load["waiting"] - room) / capacity
        return replace(offer, capacity=capacity, waiting=waiting)

    def start(
        self,
        request: Request[HostOffer],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        node = submit_context.rendezvous.node if submit_context.rendezvous else 0
        if node != 0:
            request = replace(request, jobs=[self._make_part(job, node) for job in request.jobs])
        super().start(
            request, with_login_context(submit_context, self._environment()), setup_resources
        )

    def _make_part(self, job: Record, node: int) -> Record:
        """Make a job for one node, in a folder of its own, since hosts may share their homes.

        It waits for no other job, since node 0 does the waiting; but it has its own delivery.
        """
        part = replace(already_scheduled(job), id=part_id(job.id, node), external=job.external)
        folder = self._home.job(part.id)
        self._home.make(folder.path)
        if job.call:
            for name in self._home.job(job.id).pickle_files():
                with contextlib.suppress(FileExistsError):
                    link_or_copy(self._home.job(job.id) / name, folder / name)
        write_json(folder / RECORD, part.to_json())
        return part

    def logout(self) -> Logout | None:
        """What the end of this connection does to the user's jobs, if systemd has a say."""
        return logout_settings()

    def addresses(self) -> list[str]:
        """This host's addresses and its name, by one of which another host may reach it."""
        from farside.node.distributed.multi_host import interfaces

        own = [address for address in interfaces() if not address.startswith("127.")]
        return [*own, os.uname().nodename]

    def states_of(self, parts: Sequence[str]) -> list[Waiting | StoredStatus | None]:
        """For each of these jobs, why it waits, or how it ended. None for one that runs."""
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
        (presence,) = self.observe([job])
        if isinstance(presence, Waiting):
            self._home.job(job).cancel(Status.from_json(ending))
            self.stop([job])


def _how_many_fit(need: Need, cpus: float, memory: int, cards: int) -> int:
    """How many jobs with these needs can run at once on so many CPUs, bytes and cards."""
    resources = need.resources
    counts = [cpus / need.cpus]
    if resources.memory:
        counts.append(memory / resources.memory)
    if resources.gpus:
        fewest_cards = min(request.count or len(need.cards) for request in resources.gpus)
        counts.append(cards / fewest_cards)
    return int(min(counts) + _ROUNDING_ERROR)
