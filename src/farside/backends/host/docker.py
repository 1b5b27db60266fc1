"""Containers on this machine, through Docker or Podman, in the same queue as local jobs."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from farside.backends.api import Capabilities, HealthReport, Offer, Request, SetupResources
from farside.backends.host.local import HostOffer, LocalBackend
from farside.backends.host.mounts import check_mounts
from farside.backends.settings import parse_settings
from farside.model.errors import TargetError
from farside.model.option_parsers import names_dockerfile
from farside.model.record import DEFAULT_IMAGE, Destination, Record
from farside.model.spec import JobSpec
from farside.model.text import text
from farside.model.units import count_of, format_size
from farside.node.agent.shares import Pool
from farside.node.isolation import docker_cli
from farside.state.staging_spec import Daemon, Engine, Staging

_RESERVED_ARGUMENT = r"(--(rm|detach|name|cidfile|restart|tty|interactive)|-[dit]+)(=.*)?"


def _parse_arguments(value: object) -> list[str]:
    """Parse the user's own arguments for `docker run`, given as a list or as a shell's line."""
    words = list(map(text, value)) if isinstance(value, list) else shlex.split(text(value))
    for word in words:
        if re.fullmatch(_RESERVED_ARGUMENT, word):
            raise ValueError(f"has {word}, but farside starts and removes the container; drop it")
    return words


# The settings that a target may have, and a job too in its `docker` option.
_CONTAINER_SETTINGS = {"network": text, "arguments": _parse_arguments}


class DockerBackend(LocalBackend):
    """Runs each job in a container. The target's URL names the engine."""

    SETTINGS = {**LocalBackend.SETTINGS, **_CONTAINER_SETTINGS}
    capabilities = Capabilities(
        is_this_machine=True, inherits={"local": ("cpus", "memory", "grace")}, takes_deliveries=True
    )

    def _engine(self, spec: JobSpec) -> Engine | None:
        """How to run a job's container. A subclass gives None for a job that has none."""
        job_settings = parse_settings("docker", _CONTAINER_SETTINGS, spec.docker)
        settings = {**self._settings, **job_settings}
        arguments = []
        if "network" in settings:
            arguments.append(f"--network={settings['network']}")
        arguments += settings.get("arguments", ())
        return docker_cli.choose(self._url, spec.image or DEFAULT_IMAGE, arguments)

    def _virtual_machine(self) -> Daemon | None:
        """The daemon, if all of this target's jobs run in a virtual machine that it has."""
        if self.far:  # A server's jobs need not have containers.
            return None
        engine = docker_cli.choose(self._url, DEFAULT_IMAGE)
        return docker_cli.virtual_machine(engine, self._environment())

    def _pool(self, with_gpus: bool, environment: Mapping[str, str] | None = None) -> Pool:
        pool = super()._pool(with_gpus, environment)
        daemon = self._virtual_machine()
        if not daemon:
            return pool
        cpus = min(pool.cpus, daemon.cores)
        memory = min(pool.memory, daemon.memory)
        spare = (pool.spare_cpus + pool.cpus - cpus, pool.spare_memory + pool.memory - memory)
        return pool._replace(cpus=cpus, memory=memory, spare=spare)

    def _describe_pool(self, spec: JobSpec, pool: Pool, environment: Mapping[str, str]) -> str:
        phrase = super()._describe_pool(spec, pool, environment)
        if daemon := self._virtual_machine():
            size = f"{count_of(daemon.cores, 'CPU')} and {format_size(daemon.memory)}"
            phrase += f" (containers run in a virtual machine, whose settings give it {size})"
        return phrase

    def check(self) -> HealthReport:
        facts = {"machines": self.machines()[0].name}
        try:
            docker_cli.run_engine(docker_cli.choose(self._url, DEFAULT_IMAGE), "version")
        except TargetError as problem:
            return HealthReport(facts, problems=[str(problem)])
        return HealthReport(facts, problems=[])

    def _offer(self, spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        check_mounts(spec)
        engine = self._engine(spec)
        assert engine is not None
        image_id = None
        if names_dockerfile(engine.image):  # It has no id yet, but the daemon must answer.
            docker_cli.run_engine(engine, "version", environment=self._environment())
        else:
            image_id = docker_cli.image_id(engine, self._environment())
        is_bare = not spec.image and "python" not in self._settings
        return Offer(
            place=f"{engine.program}, {engine.image}",
            detail=HostOffer(pool, image_id),
            destination=Destination(copied=True, bare=is_bare, other_python=True),
            image_id=image_id,
        )

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        """Start the agent with a bare forkserver: no job here is a fork of the caller's Python."""
        super().prepare(spec, None, environment)

    def plan(self, jobs: Sequence[Record], offer: Offer[HostOffer]) -> Request[HostOffer]:
        request = super().plan(jobs, offer)
        spec = jobs[0].spec
        pool = offer.detail.pool
        engine = self._engine(spec)
        if not engine:
            return request
        nodes = self._nodes_here(spec)
        limits = docker_cli.limit_arguments(
            spec, spec.resources, len(pool.cores), pool.memory // nodes, nodes
        )
        run = [engine.program, "run", "--init", *limits, *engine.arguments]
        return replace(
            request,
            body={**request.body, "run": [*run, engine.image]},
            text=f"{shlex.join(run)} … {engine.image}",
        )

    def _staging_of(
        self, job: Record, offer: Offer[HostOffer], setup_resources: SetupResources
    ) -> Staging | None:
        engine = self._engine(job.spec)
        if not engine:
            return self._staging(job, setup_resources)
        # An image that is yet to be pulled or built is looked up afresh by the next submit.
        image = offer.detail.image_id or job.group or job.id
        daemon = docker_cli.daemon_name(engine, self._environment())
        return self._staging(job, setup_resources, engine, image, daemon)
