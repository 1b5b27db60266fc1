"""This machine, through its agent."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.backends.api import Capabilities, ExecCommand, Machine, Offer, Request, SetupResources
from farside.backends.host.agent_backend import GRACE, AgentBackend, check_options
from farside.model.errors import TargetError, Unsatisfiable
from farside.model.record import Destination, Record
from farside.model.resources import GPU_VARIABLES
from farside.model.spec import JobSpec
from farside.model.stored import to_fields
from farside.model.units import count_of, format_size, parse_cpus, parse_size
from farside.node import machine
from farside.node.agent import agent_client
from farside.node.agent.allocation import Need, Pool, shortages
from farside.node.agent.forkserver_key import BARE_PYTHON, forkserver_key
from farside.node.agent.queue_entry import QueueEntry
from farside.node.gpus import find_gpus, with_memory
from farside.node.runner.launch import SubmitContext, outer_environment, python_command
from farside.state.home import CLAIMS_FOLDER, HOST
from farside.state.staging_spec import Staging

if TYPE_CHECKING:
    from farside.node.isolation.process import Isolation


_MOST_RANKS = 256


def _contents(pool: Pool) -> str:
    cards = Counter(g.model + f" ({format_size(g.memory)})" * bool(g.memory) for g in pool.gpus)
    gpus = ", ".join(f"{count} x {model}" for model, count in cards.items()) or "no GPU"
    return f"{count_of(pool.cpus, 'CPU')}, {format_size(pool.memory)} of memory and {gpus}"


def _check_together(spec: JobSpec) -> None:
    asks = [ask.count for ask in spec.resources.gpus]
    if None in asks:
        raise Unsatisfiable(
            "gpus: nodes that share this machine cannot each have all; give a count."
        )
    if (count := spec.node_count * spec.workers(max(filter(None, asks), default=0))) > _MOST_RANKS:
        raise Unsatisfiable(
            f"The job asks for {count} processes, and one machine plays at most {_MOST_RANKS}."
        )


class HostOffer(NamedTuple):
    """The detail of an offer of one machine."""

    pool: Pool
    image_id: str | None = None  # If the job has an image, and the machine has that already.


class LocalBackend(AgentBackend[HostOffer]):
    capabilities = Capabilities(is_this_machine=True)
    SETTINGS = {**AgentBackend.SETTINGS, "cpus": parse_cpus, "memory": parse_size}

    def _environment(self) -> Mapping[str, str]:
        """That of the machine's programs, and of its jobs."""
        return outer_environment()

    def _pool(self, with_gpus: bool, environment: Mapping[str, str] | None = None) -> Pool:
        environment = environment or self._environment()
        gpus = tuple(find_gpus(environment)) if with_gpus else ()
        claims_folder: str | None = environment.get("FARSIDE_CLAIMS", CLAIMS_FOLDER)
        # This process is confined; its child is not.
        if parent := agent_client.enclosing_job(self._home):
            pool = QueueEntry.read(self._home.queue_entry(parent)).pool
        else:
            cores = tuple(machine.usable_cores())
            pool = Pool(machine.usable_cpus(), machine.usable_memory(), cores, ())
            # Within another target's job, what is used here has been claimed already.
            claims_folder = None if "FARSIDE_JOB_ID" in environment else claims_folder
        if not (
            claims_folder and machine.LINUX and (gpus or self.far or os.path.isdir(claims_folder))
        ):
            claims_folder = None  # Nobody shares this machine.
        if claims_folder:
            from farside.node.agent.host_claims import make_claims_folder

            make_claims_folder(claims_folder)
        cpus, memory = (
            self._settings.get("cpus", pool.cpus),
            self._settings.get("memory", pool.memory),
        )
        spare = max(0, machine.all_cpus() - cpus), max(0, machine.all_memory() - memory)
        return Pool(cpus, memory, pool.cores, gpus, claims_folder, self.far, spare)

    def _together(self, spec: JobSpec) -> int:
        """How many of a job's nodes this machine plays."""
        return 1 if self.far else spec.node_count

    def offers(self, spec: JobSpec) -> list[Offer[HostOffer]]:
        check_options(spec, self._home)
        resources, environment = spec.resources, self._environment()
        pool = self._pool(bool(resources.gpus), environment)
        if spec.gpu_memory:
            pool = pool._replace(gpus=tuple(with_memory(pool.gpus, environment)))
        together = self._together(spec)
        if together > 1:
            _check_together(spec)
        need = Need.of(spec, pool)._replace(resources=resources.times(together))
        if lacking := [lack.rpartition(" (")[0] for lack in shortages(need)]:
            hidden = [f"{n}={environment[n]}" for n in GPU_VARIABLES if n in environment]
            has = _contents(pool) if resources.gpus else _contents(pool).rpartition(" and ")[0]
            capped = self._settings.keys() & {"cpus", "memory"}
            raise Unsatisfiable(
                f"The job asks for {' and '.join(lacking)}"
                + f" for its {together} nodes" * (together > 1)
                + ", but jobs on "
                f"{HOST if self.far else 'this machine'} can use {has}"
                + (f" (with {' '.join(hidden)})" if hidden and resources.gpus else "")
                + (", as the target's settings say" if capped else "")
                + ". Ask for less."
            )
        offer = self._offer(spec, pool)
        if spec.gpu_share:
            note = "A shared GPU's memory is counted, not enforced: keep the job within its part."
            offer = replace(offer, notes=(*offer.notes, note))
        return [offer]

    def _offer(self, spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        refuse_containers_options(spec, "image", "mounts", "shm", "ports")
        resources = spec.resources
        notes: tuple[str, ...] = ()
        if not machine.LINUX and (resources.cpu_limit or resources.memory_limit):
            notes = (
                "On this system the memory limit is not enforced, and `cpus` sets thread counts "
                "without pinning the job to cores.",
            )
        to = Destination(other_python="python" in self._settings)
        return Offer("this machine", HostOffer(pool), notes=notes, destination=to)

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        if not os.path.exists(self._home.agent_socket) and not agent_client.enclosing_job(
            self._home
        ):
            with contextlib.suppress(OSError):
                agent_client.start_agent(
                    self._home,
                    forkserver_key(spec, python, environment, len(machine.usable_cores())),
                )

    def plan(self, jobs: Sequence[Record], offer: Offer[HostOffer]) -> Request[HostOffer]:
        body = {"queue": self._home.queue, "grace": self._settings.get("grace", GRACE)}
        return Request(jobs, offer, body)

    def start(
        self,
        request: Request[HostOffer],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        jobs = (
            (job, self._staging_of(job, request.offer, setup_resources)) for job in request.jobs
        )
        self._enqueue(jobs, request.offer.detail.pool, submit_context, setup_resources)

    def _staging_of(
        self, job: Record, offer: Offer[HostOffer], setup_resources: SetupResources
    ) -> Staging | None:
        return self._staging(job, setup_resources)

    def _isolation(self, job: str) -> Isolation:
        from farside.node.agent.runner_main import isolation_of, launch_of

        grant = self._granted(job)
        return isolation_of(launch_of(self._home, job, grant), grant)

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        isolation = self._isolation(job)
        return ExecCommand(
            *isolation.exec_command(command, terminal=terminal), isolation.launch.workdir
        )

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        address, port = self._isolation(job).address(port)
        return python_command(BARE_PYTHON, "farside.node.port_forward", address, str(port))

    def _load(self, pool: Pool) -> dict[str, Any]:
        environment = dict(self._environment())
        return dict(
            agent_client.ask(self._home, "load", pool=to_fields(pool), environment=environment)
        )

    def machines(self) -> list[Machine]:
        load = self._load(pool := self._pool(with_gpus=True))
        gpus = [(gpu.model, load["gpu_users"].get(gpu.id)) for gpu in pool.gpus]
        figures = pool.cpus, load["cpus"], pool.memory, load["memory"]
        return [Machine(HOST, *figures, gpus, load["waiting"])]

    def describe(self) -> dict[str, Any]:
        """Facts for `farside doctor`."""
        pool, problems = self._pool(with_gpus=False), []
        try:
            gpus = [gpu._asdict() for gpu in find_gpus(outer_environment())]
        except TargetError as problem:
            gpus, problems = [], [str(problem)]
        agent = agent_client.ask(self._home, "about")
        return {
            "cpus": pool.cpus,
            "memory": pool.memory,
            "gpus": [{name: gpu[name] for name in ("id", "vendor", "model")} for gpu in gpus],
            "cpu_limits": "affinity" if machine.LINUX else "threads",
            "memory_limits": agent["memory_limits"],
            "agent_pid": agent["pid"],
            "problems": problems,
        }


def refuse_containers_options(spec: JobSpec, *names: str) -> None:
    for name in (
        name for name in names if (spec.renumbers_ports if name == "ports" else getattr(spec, name))
    ):
        cure = "use on='docker'" if "image" in names else "give it an `image`"
        raise Unsatisfiable(
            f"`{name}` needs a container, which this job lacks; {cure}, or drop it."
        )
