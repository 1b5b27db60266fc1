"""This machine, through its agent."""

from __future__ import annotations

import contextlib
import glob
import os
import select
import socket
import sys
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, BinaryIO

from farside.agent import link
from farside.agent.admission import Need, Pool, shortages
from farside.agent.gpus import find_gpus
from farside.agent.home import Home
from farside.agent.recipes import recipe
from farside.agent.ticket import Ticket
from farside.backends.seam import Absent, Active, File, Offer, Presence, Request, Visit, Waiting
from farside.backends.settings import Parsers, parse_settings
from farside.model.errors import SpecError, TargetError, Unsatisfiable
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec
from farside.model.text import text
from farside.model.units import count_of, format_size, parse_cpus, parse_duration, parse_size
from farside.runner import machine
from farside.runner.files import append, discard, write_json
from farside.runner.folder import CANCEL
from farside.runner.launch import Surroundings, outer_environment
from farside.runner.outputs import files_under
from farside.runner.stage import Engine, Staging

_GRACE = 10
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def _contents(pool: Pool) -> str:
    cards = Counter(gpu.model for gpu in pool.gpus)
    gpus = ", ".join(f"{count} x {model}" for model, count in cards.items()) or "no GPU"
    return f"{count_of(pool.cpus, 'CPU')}, {format_size(pool.memory)} of memory and {gpus}"


class _Watch:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._connection: socket.socket | None = None
        self._rest = b""

    def changes(self, timeout: float) -> Collection[str] | None:
        if self._connection is None:
            self._connection, self._rest = link.open_request(self._home, {"do": "watch"})[0], b""
            return None
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        if not poll.poll(timeout * 1000):
            return ()
        try:
            data = self._connection.recv(2**16)
        except ConnectionError:
            data = b""
        if not data:
            self.close()
            return None
        *lines, self._rest = (self._rest + data).split(b"\n")
        return {line.decode() for line in lines}

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


class Local:
    SETTINGS: Parsers = {
        "cpus": parse_cpus,
        "memory": parse_size,
        "grace": lambda value: parse_duration(value, zero=True),
        "python": lambda value: os.path.expanduser(text(value)),
    }

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        self._home = home
        self._url = url
        self._settings = parse_settings(f"A {url} target", self.SETTINGS, settings)

    def _pool(self, with_gpus: bool) -> Pool:
        if parent := link.enclosing_job(self._home):  # This process is confined; its child is not.
            cpus, memory, cores, _ = Ticket.read(self._home.ticket(parent)).pool
        else:
            cpus, memory = machine.usable_cpus(), machine.usable_memory()
            cores = tuple(machine.usable_cores())
        gpus = tuple(find_gpus(outer_environment())) if with_gpus else ()
        return Pool(
            self._settings.get("cpus", cpus), self._settings.get("memory", memory), cores, gpus
        )

    def offers(self, spec: JobSpec) -> list[Offer]:
        for name in spec.env.keys() & _GPU_VARIABLES:
            raise SpecError(
                f"env: farside sets {name} to the job's own GPUs. Ask for some with `gpus`; "
                f"to choose among cards, set {name} where you submit."
            )
        resources = spec.resources
        pool = self._pool(with_gpus=bool(resources.gpus))
        if lacking := [lack.rpartition(" (")[0] for lack in shortages(Need(resources, pool))]:
            environment = outer_environment()
            hidden = [f"{n}={environment[n]}" for n in _GPU_VARIABLES if n in environment]
            has = _contents(pool) if resources.gpus else _contents(pool).rpartition(" and ")[0]
            raise Unsatisfiable(
                f"The job asks for {' and '.join(lacking)}, but jobs on this machine can use {has}"
                + (f" (with {' '.join(hidden)})" if hidden and resources.gpus else "")
                + (
                    ", as the target's settings say"
                    if self._settings.keys() & {"cpus", "memory"}
                    else ""
                )
                + ". Ask for less."
            )
        return [self._offer(spec, pool)]

    def _offer(self, spec: JobSpec, pool: Pool) -> Offer:
        remapped = [ports for ports in spec.ports if len(set(ports.split(":"))) > 1]
        given = {"image": spec.image, "mounts": spec.mounts, "shm": spec.shm, "ports": remapped}
        for name in filter(given.get, given):
            raise Unsatisfiable(
                f"`{name}` needs a container, which a local job lacks; use on='docker' or drop it."
            )
        resources = spec.resources
        notes: tuple[str, ...] = ()
        if not machine.LINUX and (resources.cpu_limit or resources.memory_limit):
            notes = (
                "On this system the memory limit is not enforced, and `cpus` sets thread counts "
                "without pinning the job to cores.",
            )
        to = Destination(other_python="python" in self._settings)
        return Offer("this machine", 0.0, notes, (pool, None), to)

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        if not os.path.exists(self._home.agent_socket) and not link.enclosing_job(self._home):
            with contextlib.suppress(OSError):
                link.summon(
                    self._home, recipe(spec, python, environment, len(machine.usable_cores()))
                )

    def plan(self, jobs: Sequence[Record], offer: Offer) -> Request:
        body = {"queue": self._home.queue, "grace": self._settings.get("grace", _GRACE)}
        return Request(jobs, offer, body)

    def start(self, request: Request, surroundings: Surroundings) -> None:
        self._home.make(self._home.queue)
        (pool, _), grace = request.offer.detail, request.body["grace"]
        parent = link.enclosing_job(self._home)
        for job in request.jobs:
            staging = self._staging(job, request.offer, surroundings.environment)
            ticket = Ticket(time.time_ns(), pool, surroundings, grace, parent, staging)
            write_json(self._home.ticket(job.id), ticket.to_json())
        # An agent that `nice` or `ulimit` left with less than the job is due makes way for ours.
        due = None if parent else surroundings.allowance
        link.ask(self._home, "start", jobs=[job.id for job in request.jobs], successor=due)

    def _staging(self, job: Record, offer: Offer, environment: Mapping[str, str]) -> Staging | None:
        python = self._settings.get("python") or (job.code.environment and job.code.python)
        if not python and not job.spec.inputs:
            return None
        return self._order(job, environment, python, None, [])

    def _order(
        self,
        job: Record,
        environment: Mapping[str, str],
        python: str | None,
        engine: Engine | None,
        facts: list[Any],
    ) -> Staging:
        from farside.pack.kit import kit
        from farside.staging.cache import key_of

        indexes = []
        if job.code.environment:
            from farside.pack.indexes import user_indexes

            indexes = user_indexes(environment)
        # Each submit looks at its inputs' sources afresh.
        inputs = job.spec.inputs and [job.spec.inputs, job.group or job.id]
        key = key_of(facts, python, job.code.environment, bool(job.call), inputs)
        tools = kit(self._home) if python or engine else None
        return Staging(key, sys.executable, engine, python, tools, indexes)

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        # A finished job has no ticket, so looking at old jobs starts no agent.
        live = [job for job in jobs if os.path.exists(self._home.ticket(job))]
        who = {"asker": link.enclosing_job(self._home), "waiting": waiting}
        said = dict(zip(live, link.ask(self._home, "observe", jobs=live, **who))) if live else {}
        others = self._other_hosts() if len(live) < len(jobs) else []

        def presence(job: str) -> Presence:
            if answer := said.get(job):
                return Active() if answer is True else Waiting(answer)
            host = self._host_of(job, others)
            return Waiting(f"In the queue of the host {host}.") if host else Absent()

        return [presence(job) for job in jobs]

    def _other_hosts(self) -> list[str]:
        """The folders of other machines that share this home."""
        hosts = os.path.dirname(self._home.host)
        return [path for path in glob.glob(f"{glob.escape(hosts)}/*") if path != self._home.host]

    @staticmethod
    def _host_of(job: str, hosts: list[str]) -> str | None:
        return next(
            (os.path.basename(h) for h in hosts if os.path.exists(f"{h}/queue/{job}")), None
        )

    def watch(self) -> _Watch:
        return _Watch(self._home)

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        file = open(self._home.job(job) / name, "rb")  # noqa: SIM115
        if offset:
            file.seek(offset)
        return file

    def files(self, job: str, folder: str) -> dict[str, File]:
        top = self._home.job(job) / folder
        return {
            os.path.relpath(path, top): File(os.path.getsize(path), os.access(path, os.X_OK))
            for path in files_under(top)
        }

    def visit(self, job: str, command: Sequence[str], *, terminal: bool) -> Visit:
        from farside.agent.attendant import enclosure_of, launch_of

        granted = self._home.job(job).progress().granted
        if not granted or not os.path.exists(self._home.ticket(job)):
            raise TargetError(f"Job {job} is not running on this host.")
        launch = launch_of(self._home, job, granted)
        return Visit(*enclosure_of(launch).visit(command, terminal=terminal), launch.workdir)

    def stop(self, jobs: Sequence[str]) -> None:
        others = self._other_hosts()
        for job in jobs:
            if host := self._host_of(job, others):
                raise TargetError(
                    f"Job {job} belongs to the host {host}; cancel it there. "
                    f"If that host is gone, `farside rm --force {job}` forgets the job."
                )
        live = [job for job in jobs if os.path.exists(self._home.ticket(job))]
        for job in live:
            append(self._home.job(job) / CANCEL, b"")
        if live:
            link.ask(self._home, "cancel", jobs=live)

    def withdraw(self, job: str) -> bool:
        return bool(link.ask(self._home, "withdraw", jobs=[job])[0])

    def release(self, job: str) -> None:
        for host in (self._home.host, *self._other_hosts()):
            discard(f"{host}/queue/{job}")

    def owned(self) -> list[str]:
        hosts = glob.escape(os.path.dirname(self._home.host))
        return [os.path.basename(ticket) for ticket in glob.glob(f"{hosts}/*/queue/*")]

    def describe(self) -> dict[str, Any]:
        pool, problems = self._pool(with_gpus=False), []
        try:
            gpus = [gpu._asdict() for gpu in find_gpus(outer_environment())]
        except TargetError as problem:
            gpus, problems = [], [str(problem)]
        agent = link.ask(self._home, "about")
        return {
            "cpus": pool.cpus,
            "memory": pool.memory,
            "gpus": gpus,
            "cpu_limits": "affinity" if machine.LINUX else "threads",
            "memory_limits": agent["memory_limits"],
            "agent_pid": agent["pid"],
            "problems": problems,
        }
