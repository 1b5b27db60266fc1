"""A cluster, as seen from its login node."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import BinaryIO

from farside.backends.api import (
    ExecCommand,
    Machine,
    Offer,
    Presence,
    Request,
    SetupResources,
    Waiting,
)
from farside.backends.host.agent_backend import GRACE, AgentBackend, check_not_warm, check_options
from farside.backends.host.login_env import environment_after, from_here
from farside.backends.host.mounts import check_links, check_mounts
from farside.backends.settings import shell_lines
from farside.backends.slurm.node import site
from farside.backends.slurm.node.assignment import refresh
from farside.backends.slurm.node.sbatch_script import sbatch_options, script
from farside.backends.slurm.node.secondary_node import address_of
from farside.backends.slurm.node.states import is_paused
from farside.model.errors import TargetError, Unsatisfiable
from farside.model.record import Destination, Record
from farside.model.resources import Resources
from farside.model.spec import JobSpec, names_dockerfile
from farside.node.agent.allocation import Pool
from farside.node.runner.launch import Rendezvous, SubmitContext, python_command
from farside.node.workdir.manifest import Manifest
from farside.state.build_once import key_of
from farside.state.files import write_whole
from farside.state.home import Home
from farside.state.staging_spec import Engine

_ALLOCATION = "farside.backends.slurm.node.allocation"
_FROM_VARIABLES = ("account", "partition", "qos", "reservation", "constraint", "wckey")
_ORPHANED = (
    "A job that waits for another, or is retried, is submitted by an agent that ends with this "
    "allocation. If that comes first, `farside ls` starts another."
)
_REFUSED = {
    "gpu_memory": "Slurm does not tell the memory of its cards; name a model in `gpus`",
    "shm": "a job has its node's own /dev/shm",
}


@lru_cache(maxsize=4)
def _survey(
    folder: str, environment: frozenset[tuple[str, str]], minute: float
) -> tuple[list[site.Partition], int]:
    """The partitions, and the largest array."""
    config = site.check_cluster(folder, dict(environment))
    return site.partitions(dict(environment)), site.largest_array(config)


class Cluster(AgentBackend):
    SETTINGS = {**AgentBackend.SETTINGS, "setup": shell_lines}
    far = True

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        settings = dict(settings)
        self._sbatch: dict[str, str] = settings.pop("sbatch", {})  # type: ignore[assignment]
        self._own_python = settings.pop("own_python", None)  # The submitter's, if it is here.
        super().__init__(home, url, settings)
        if not os.path.exists(f"{home.cluster}/kind"):
            home.make(home.cluster)
            write_whole(f"{home.cluster}/kind", [b"queue.slurm"])

    def _environment(self) -> dict[str, str]:
        """Less all that an enclosing allocation set, which Slurm would take for options."""
        return {
            name: value
            for name, value in environment_after(self._settings.get("setup", "")).items()
            if name.startswith(("SLURM_CONF", "SLURM_JWT"))
            or not name.startswith(
                ("SLURM_", "SRUN_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "PMI")
            )
        }

    def _options(self, spec: JobSpec) -> dict[str, str]:
        login = environment_after(self._settings.get("setup", ""))
        usual = {name: login.get(f"SBATCH_{name.upper()}") for name in _FROM_VARIABLES}
        usual["time"] = None if spec.timeout else login.get("SBATCH_TIMELIMIT")
        return {
            **{n: v for n, v in usual.items() if v},
            **self._sbatch,
            **sbatch_options(spec.slurm),
        }

    def _engine(self, spec: JobSpec) -> Engine | None:
        if not spec.image:
            return None
        if names_dockerfile(spec.image):
            raise Unsatisfiable("image: a cluster cannot build a Dockerfile; use `farside build`.")
        environment = self._environment()
        if program := shutil.which("apptainer", path=environment.get("PATH")):
            return Engine(program, spec.image, kind="image.apptainer")
        if "--container-image" not in site.ask(["srun", "--help"], environment):
            raise Unsatisfiable(
                "`image` needs Apptainer or Pyxis, and the cluster has neither on its PATH; load "
                "one in the target's `setup`, or drop it."
            )
        if spec.packages:
            raise Unsatisfiable("`packages` cannot be added under Pyxis; use `farside build`.")
        return Engine("srun", spec.image, kind="image.pyxis")

    def offers(self, spec: JobSpec) -> list[Offer]:
        check_options(spec, self._home)
        for name in (name for name in _REFUSED if getattr(spec, name)):
            raise Unsatisfiable(f"`{name}` cannot be honoured: {_REFUSED[name]}.")
        if spec.priority > 0:
            raise Unsatisfiable("`priority` can only be lowered on Slurm; lower the other jobs'.")
        check_not_warm(spec)
        if spec.renumbers_ports:
            raise Unsatisfiable("`ports` keep their numbers on Slurm; see `farside forward`.")
        if "\\" in self._home.path:
            raise TargetError(
                f"Slurm cannot write to {self._home.path}; set the target's `home` to a "
                "path with no backslash."
            )
        engine = self._engine(spec)
        (check_mounts if engine else check_links)(spec)
        known, largest_array = _survey(
            self._home.cluster, frozenset(self._environment().items()), time.monotonic() // 60
        )
        fit = site.choose(spec, known, self._options(spec))
        figures = {"cpus": spec.cpus or fit.cpus, "memory": spec.memory or fit.memory}
        bare = not (engine or self._own_python or "python" in self._settings)
        to = Destination(copied=True, bare=bare, other_python=True)
        place = f"partition {fit.partition.name}"
        detail = fit._replace(partition=fit.partition._replace(nodes=[])), engine, largest_array
        notes = (
            (_ORPHANED,) if "SLURM_JOB_ID" in os.environ and (spec.after or spec.retries) else ()
        )
        offer = Offer(place, 0.0, (), detail, to, options=figures, all_at_once=True)
        return [offer._replace(detached_notes=notes)]

    def _node(self, *words: str) -> list[str]:
        return python_command([sys.executable, "-I", "-S"], _ALLOCATION, self._home.path, *words)

    def plan(self, jobs: Sequence[Record], offer: Offer) -> Request:
        spec, (fit, engine, largest_array) = jobs[0].spec, offer.detail
        setup, grace = self._settings.get("setup", ""), self._settings.get("grace", GRACE)
        text = script(spec, fit, self._options(spec), setup, grace, self._node())
        kind = "isolation.allocation"
        if engine:
            kind = "isolation.pyxis" if engine.program == "srun" else "isolation.apptainer"
        body = {
            "script": text,
            "needs": str(Resources(fit.cpus, fit.memory, spec.gpus)),
            "secrets": spec.secrets,
            "largest_array": largest_array,
            "enclosure": [kind],
        }
        return Request(jobs, offer, body, text)

    def start(
        self, request: Request, submit_context: SubmitContext, setup_resources: SetupResources
    ) -> None:
        fit, engine, _ = request.offer.detail
        if self._own_python and not engine:
            self._settings.setdefault("python", self._own_python)
        facts = [engine.image, engine.kind] if engine else []
        jobs = ((job, self._staging(job, setup_resources, engine, *facts)) for job in request.jobs)
        pool = Pool(fit.cpus, fit.most_memory, (), (), allocated=True)
        environment = self._environment()
        lasting = {
            n: value for n, value in environment.items() if not n.startswith(("SLURM", "KRB"))
        }
        body = {**request.body, "kind": key_of(request.body["script"], lasting)}
        if request.jobs[0].spec.node_count > 1:
            submit_context = submit_context._replace(
                rendezvous=Rendezvous("", os.urandom(16).hex())
            )
        self._enqueue(jobs, pool, from_here(submit_context, environment), setup_resources, body)
        # An agent that was started inside an allocation ends with it, so see the job off first.
        while "SLURM_JOB_ID" in os.environ and not request.jobs[0].spec.after:
            (seen,) = self.observe([request.jobs[-1].id])
            if not isinstance(seen, Waiting) or seen.why.startswith("Waiting"):
                break
            time.sleep(0.05)

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        return [
            Waiting(seen.why, is_paused(seen.why)) if isinstance(seen, Waiting) else seen
            for seen in super().observe(jobs, waiting=waiting)
        ]

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        if not os.path.exists(self._home.job(job) / name):
            refresh(self._home.job(job))
        return super().open(job, name, offset)

    def files(self, job: str) -> Manifest:
        refresh(self._home.job(job))
        return super().files(job)

    def _started(self, job: str) -> dict[str, str]:
        if not (started := self._granted(job) and self._home.job(job).progress().started):
            raise TargetError(f"Job {job} has not started yet.")
        return started

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        started = self._started(job)
        step = [f"--jobid={started['slurm']}", f"--nodelist={started['node']}", "--nodes=1"]
        step += ["--overlap", "--ntasks=1", "--quiet"]
        words = ["srun", *step, *["--pty"][:terminal], *self._node(job, "1" * terminal, *command)]
        return ExecCommand(words, self._environment(), "/")

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        started = self._started(job)
        address = [*address_of(started["node"], self._environment()), started["host"]][0]
        return python_command(
            [sys.executable, "-I"], "farside.node.port_forward", address, str(port)
        )

    def machines(self) -> list[Machine]:
        """A row for each partition."""
        machines = []
        for partition in site.partitions(self._environment()):
            nodes, gpus = partition.nodes, list[tuple[str, "str | None"]]()
            for node in nodes:
                cards = [kind or "GPU" for kind, count in node.gpus.items() for _ in range(count)]
                taken = len(cards) if node.down else node.used[2]
                gpus += [(kind, "in use" if n < taken else None) for n, kind in enumerate(cards)]
            up = [node for node in nodes if not node.down]
            cpus = sum(n.cpus for n in nodes), sum(n.cpus - n.used[0] for n in up)
            memory = sum(n.memory for n in nodes), sum(n.memory - n.used[1] for n in up)
            machines.append(Machine(partition.name, *cpus, *memory, gpus))
        return machines
