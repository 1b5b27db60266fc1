"""This machine, through its agent."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.backends.api import Capabilities, ExecCommand, Machine, Offer, Request, SetupResources
from farside.backends.host.agent_backend import AgentBackend, check_options
from farside.model.errors import TargetError, Unsatisfiable
from farside.model.record import Destination, Record
from farside.model.resources import GPU_VARIABLES
from farside.model.spec import JobSpec
from farside.model.stored import to_fields
from farside.model.units import count_of, format_size, parse_cpus, parse_size
from farside.node import machine
from farside.node.agent import agent_client
from farside.node.agent.forkserver_key import forkserver_key
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.shares import Need, Pool, shortages
from farside.node.gpus import Gpu
from farside.node.runner.launch import SubmitContext, outer_environment
from farside.state.home import CLAIMS_FOLDER, HOST
from farside.state.staging_spec import Staging

if TYPE_CHECKING:
    from farside.node.isolation.process import Isolation


_MOST_RANKS = 256


def _find_gpus(environment: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that this environment allows. Most submits never ask, and need not load that."""
    from farside.node.gpus.discovery import find_gpus

    return find_gpus(environment)


def _describe_cards(cards: Sequence[Gpu]) -> str:
    """A phrase such as `2 x L4, 1 x A10 (24 GiB)`."""
    kinds: Counter[str] = Counter()
    for card in cards:
        kind = f"{card.model} ({format_size(card.memory)})" if card.memory else card.model
        kinds[kind] += 1
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"


def _check_nodes_on_one_machine(spec: JobSpec) -> None:
    """Refuse a job of several nodes that one machine cannot play, however large it is."""
    most_gpus = 0
    for request in spec.resources.gpus:
        if request.count is None:
            raise Unsatisfiable(
                "gpus: nodes that share this machine cannot each have all; give a count."
            )
        most_gpus = max(most_gpus, request.count)
    ranks = spec.node_count * spec.workers(most_gpus)
    if ranks > _MOST_RANKS:
        raise Unsatisfiable(
            f"The job asks for {ranks} processes, and one machine plays at most {_MOST_RANKS}."
        )


def refuse_container_options(spec: JobSpec, *names: str) -> None:
    """Refuse a job with no container that sets any of the named options, which need one."""
    for name in names:
        # A port that keeps its number needs none.
        is_set = spec.renumbers_ports if name == "ports" else getattr(spec, name)
        if is_set:
            cure = "use on='docker'" if "image" in names else "give it an `image`"
            raise Unsatisfiable(
                f"`{name}` needs a container, which this job lacks; {cure}, or drop it."
            )


class HostOffer(NamedTuple):
    """The detail of an offer of one machine."""

    pool: Pool
    image_id: str | None = None  # If the job has an image, and the machine has that already.


class LocalBackend(AgentBackend[HostOffer]):
    """Runs jobs as processes of this machine."""

    capabilities = Capabilities(is_this_machine=True, takes_deliveries=True)
    SETTINGS = {**AgentBackend.SETTINGS, "cpus": parse_cpus, "memory": parse_size}

    # What the machine has.

    def _environment(self) -> Mapping[str, str]:
        """The variables of the machine's programs, and of its jobs."""
        return outer_environment()

    def _pool(self, with_gpus: bool, environment: Mapping[str, str] | None = None) -> Pool:
        """What this submitter's jobs may use. Finding the GPUs is slow, so that is optional."""
        environment = environment or self._environment()
        gpus = tuple(_find_gpus(environment)) if with_gpus else ()
        if parent := agent_client.enclosing_job(self._home):
            # This process is confined; its child is not.
            usable = QueueEntry.read(self._home.queue_entry(parent)).pool
        else:
            usable = Pool(
                cpus=machine.usable_cpus(),
                memory=machine.usable_memory(),
                cores=tuple(machine.usable_cores()),
                gpus=(),
            )
        # Within another target's job, what is used here has been claimed already.
        is_claimed = not parent and "FARSIDE_JOB_ID" in environment
        claims_folder = None if is_claimed else self._claims_folder(environment, gpus)
        cpus = self._settings.get("cpus", usable.cpus)
        memory = self._settings.get("memory", usable.memory)
        spare_cpus = max(0, machine.all_cpus() - cpus)
        spare_memory = max(0, machine.all_memory() - memory)
        return Pool(
            cpus=cpus,
            memory=memory,
            cores=usable.cores,
            gpus=gpus,
            claims_folder=claims_folder,
            shared=self.far,
            spare=(spare_cpus, spare_memory),
            ignored_gpu_programs=tuple(self._settings.get("ignore_gpu_programs", ())),
        )

    def _claims_folder(self, environment: Mapping[str, str], gpus: Sequence[Gpu]) -> str | None:
        """The folder of the machine's claims, made if need be. None if nobody shares it."""
        folder = environment.get("FARSIDE_CLAIMS", CLAIMS_FOLDER)
        if not folder or not machine.LINUX:
            return None
        may_be_shared = gpus or self.far or os.path.isdir(folder)
        if not may_be_shared:
            return None
        from farside.node.agent.host_claims import make_claims_folder

        make_claims_folder(folder)
        return folder

    def _nodes_here(self, spec: JobSpec) -> int:
        """How many of a job's nodes this machine plays."""
        return 1 if self.far else spec.node_count

    # Submitting.

    def offers(self, spec: JobSpec) -> list[Offer[HostOffer]]:
        check_options(spec, self._home)
        environment = self._environment()
        pool = self._pool(with_gpus=bool(spec.resources.gpus), environment=environment)
        self._check_fits(spec, pool, environment)
        offer = self._offer(spec, pool)
        if spec.gpu_share:
            note = "A shared GPU's memory is counted, not enforced: keep the job within its part."
            offer = replace(offer, notes=(*offer.notes, note))
        return [offer]

    def _check_fits(self, spec: JobSpec, pool: Pool, environment: Mapping[str, str]) -> None:
        """Refuse a job that could not start even with the whole pool to itself."""
        nodes = self._nodes_here(spec)
        if nodes > 1:
            _check_nodes_on_one_machine(spec)
        need = Need.of(spec, pool)._replace(resources=spec.resources.times(nodes))
        lacking = " and ".join(wanted for wanted, _ in shortages(need))
        if not lacking:
            return
        if nodes > 1:
            lacking += f" for its {nodes} nodes"
        place = HOST if self.far else "this machine"
        available = self._describe_pool(spec, pool, environment)
        raise Unsatisfiable(
            f"The job asks for {lacking}, but jobs on {place} can use {available}. Ask for less."
        )

    def _describe_pool(self, spec: JobSpec, pool: Pool, environment: Mapping[str, str]) -> str:
        """What a pool has of the kinds that a job asks for, and what has made it smaller."""
        phrase = f"{count_of(pool.cpus, 'CPU')}, {format_size(pool.memory)} of memory"
        if spec.resources.gpus:
            phrase += f" and {_describe_cards(pool.gpus)}"
            if any(gpu.is_slice for gpu in pool.gpus):
                phrase += ", of which several slices are given only by name, as in gpus='MIG:2'"
            masks = [f"{name}={environment[name]}" for name in GPU_VARIABLES if name in environment]
            if masks:
                phrase += f" (with {' '.join(masks)})"
        if "cpus" in self._settings or "memory" in self._settings:
            phrase += ", as the target's settings say"
        return phrase

    def _offer(self, spec: JobSpec, pool: Pool) -> Offer[HostOffer]:
        """The offer for a job that fits the pool. It may still be refused for its other options."""
        refuse_container_options(spec, "image", "mounts", "shm", "ports")
        resources = spec.resources
        notes: tuple[str, ...] = ()
        if not machine.LINUX and (resources.cpu_limit or resources.memory_limit):
            notes = (
                "On this system the memory limit is not enforced, and `cpus` sets thread counts "
                "without pinning the job to cores.",
            )
        destination = Destination(other_python="python" in self._settings)
        return Offer("this machine", HostOffer(pool), notes=notes, destination=destination)

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        """Start the agent if there is none, and with it the job's forkserver."""
        if os.path.exists(self._home.agent_socket) or agent_client.enclosing_job(self._home):
            return
        with contextlib.suppress(OSError):
            key = forkserver_key(spec, python, environment, len(machine.usable_cores()))
            agent_client.start_agent(self._home, key)

    def plan(self, jobs: Sequence[Record], offer: Offer[HostOffer]) -> Request[HostOffer]:
        body = {"queue": self._home.queue, "grace": self._grace(jobs[0].spec)}
        return Request(jobs, offer, body)

    def start(
        self,
        request: Request[HostOffer],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        offer = request.offer
        jobs = ((job, self._staging_of(job, offer, setup_resources)) for job in request.jobs)
        self._enqueue(jobs, offer.detail.pool, submit_context, setup_resources)

    def _staging_of(
        self, job: Record, offer: Offer[HostOffer], setup_resources: SetupResources
    ) -> Staging | None:
        """What must be set up for a job. A subclass adds its image."""
        return self._staging(job, setup_resources)

    # Entering a job that is running.

    def _isolation(self, job: str) -> Isolation:
        from farside.node.agent.runner_main import isolation_of, launch_of

        grant = self._granted(job)
        return isolation_of(launch_of(self._home, job, grant), grant)

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        from farside.node.isolation.beside import program_beside

        program = program_beside(self._isolation(job), command, terminal=terminal)
        return ExecCommand(words=program.words, environment=program.environment, cwd=program.cwd)

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        return self._isolation(job).tunnel(port)

    # The machine as a whole.

    def _load(self, pool: Pool) -> dict[str, Any]:
        """Ask the agent how much of a pool is taken. `Admission.load` has the reply's keys."""
        environment = dict(self._environment())
        reply = agent_client.ask(self._home, "load", pool=to_fields(pool), environment=environment)
        return dict(reply)

    def machines(self) -> list[Machine]:
        pool = self._pool(with_gpus=True)
        load = self._load(pool)
        this_machine = Machine(
            name=HOST,
            cpus=pool.cpus,
            free_cpus=load["cpus"],
            memory=pool.memory,
            free_memory=load["memory"],
            gpus=[(gpu.model, load["gpu_users"].get(gpu.id)) for gpu in pool.gpus],
            waiting=load["waiting"],
        )
        return [this_machine]

    def describe(self) -> dict[str, Any]:
        """Facts for `farside doctor`."""
        pool = self._pool(with_gpus=False)
        gpus = []
        problems = []
        try:
            gpus = _find_gpus(outer_environment())
        except TargetError as problem:
            problems.append(str(problem))
        agent = agent_client.ask(self._home, "about")
        return {
            "cpus": pool.cpus,
            "memory": pool.memory,
            "gpus": [{"id": gpu.id, "vendor": gpu.vendor, "model": gpu.model} for gpu in gpus],
            "cpu_limits": "affinity" if machine.LINUX else "threads",
            "memory_limits": agent["memory_limits"],
            "agent_pid": agent["pid"],
            "problems": problems,
        }
