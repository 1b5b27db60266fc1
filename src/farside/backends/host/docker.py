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
from farside.model.record import DEFAULT_IMAGE, Destination, Record
from farside.model.spec import JobSpec, names_dockerfile
from farside.model.text import text
from farside.node.agent.allocation import Pool
from farside.node.isolation import docker_cli
from farside.node.isolation.container import limit_arguments
from farside.state.staging_spec import Engine, Staging


def _arguments(value: object) -> list[str]:
    words = list(map(text, value)) if isinstance(value, list) else shlex.split(text(value))
    for word in words:
        if re.fullmatch(
            r"(--(rm|detach|name|cidfile|restart|tty|interactive)|-[dit]+)(=.*)?", word
        ):
            raise ValueError(f"has {word}, but farside starts and removes the container; drop it")
    return words


_OWN_SETTINGS = {"network": text, "arguments": _arguments}


class DockerBackend(LocalBackend):
    SETTINGS = {**LocalBackend.SETTINGS, **_OWN_SETTINGS}
    capabilities = Capabilities(
        is_this_machine=True, inherits={"local": ("cpus", "memory", "grace")}
    )

    def _engine(self, spec: JobSpec) -> Engine | None:
        settings = {**self._settings, **parse_settings("docker", _OWN_SETTINGS, spec.docker)}
        network = [f"--network={settings['network']}"] if "network" in settings else []
        arguments = [*network, *settings.get("arguments", ())]
        return docker_cli.choose(self._url, spec.image or DEFAULT_IMAGE, arguments)

    def check(self) -> HealthReport:
        facts = {"machines": self.machines()[0].name}
        try:
            docker_cli.run_engine(docker_cli.choose(self._url, DEFAULT_IMAGE), "version")
        except TargetError as problem:
            return HealthReport(facts, [str(problem)])
        return HealthReport(facts, [])

    def _offer(self, spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        check_mounts(spec)
        engine, image = self._engine(spec), None
        assert engine is not None
        if names_dockerfile(engine.image):
            docker_cli.run_engine(engine, "version", environment=self._environment())
        else:
            image = docker_cli.image_id(engine, self._environment())
        bare = not spec.image and "python" not in self._settings
        to = Destination(copied=True, bare=bare, other_python=True)
        return Offer(f"{engine.program}, {engine.image}", HostOffer(pool, image), destination=to)

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        super().prepare(spec, None, environment)

    def plan(self, jobs: Sequence[Record], offer: Offer[HostOffer]) -> Request[HostOffer]:
        request = super().plan(jobs, offer)
        spec = jobs[0].spec
        pool = offer.detail.pool
        if not (engine := self._engine(spec)):
            return request
        together = self._together(spec)
        limits = limit_arguments(
            spec, spec.resources, len(pool.cores), pool.memory // together, together
        )
        words = [engine.program, "run", "--init", *limits, *engine.arguments, engine.image]
        return replace(
            request,
            body={**request.body, "run": words},
            text=f"{shlex.join(words[:-1])} … {engine.image}",
        )

    def _staging_of(
        self, job: Record, offer: Offer[HostOffer], setup_resources: SetupResources
    ) -> Staging | None:
        if not (engine := self._engine(job.spec)):
            return self._staging(job, setup_resources)
        # An image that is yet to be pulled or built is looked up afresh by the next submit.
        image = offer.detail.image_id or job.group or job.id
        return self._staging(
            job, setup_resources, engine, image, docker_cli.daemon_name(engine, self._environment())
        )
