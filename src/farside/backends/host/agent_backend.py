"""What backends do alike whose jobs are queue entries to an agent on the machine where they run."""

from __future__ import annotations

import glob
import os
import select
import socket
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from farside.backends.api import Backend, Detail, SetupResources
from farside.backends.host.job_folders import JobFolders
from farside.backends.settings import Parsers, parse_settings
from farside.model import limits
from farside.model.attachments import is_remote
from farside.model.errors import SpecError, TargetError, Unsatisfiable
from farside.model.presence import Absent, Presence, Waiting
from farside.model.record import Record
from farside.model.resources import GPU_VARIABLES
from farside.model.spec import JobSpec
from farside.model.text import text
from farside.model.units import format_size, parse_duration
from farside.node.agent import agent_client
from farside.node.agent.allocation import Pool
from farside.node.agent.outbox import Outbox, PendingNotification
from farside.node.agent.queue_entry import QueueEntry
from farside.node.runner.launch import SubmitContext
from farside.state.files import discard, write_json
from farside.state.home import Home
from farside.state.staging_spec import Engine, Staging

GRACE = 10


class _Watch:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._connection: socket.socket | None = None
        self._rest = b""

    def changes(self, timeout: float) -> Collection[str] | None:
        if self._connection is None:
            self._connection, self._rest = (
                agent_client.open_request(self._home, {"do": "watch"})[0],
                b"",
            )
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


def check_options(spec: JobSpec, home: Home) -> None:
    check_gpu_options(spec)
    for name in (name for name in ("tpus", "connections") if getattr(spec, name)):
        raise Unsatisfiable(f"`{name}` can be had only on Kubernetes; use on='k8s', or drop it.")
    if spec.disk:
        home.make(home.path)
        if (free := (found := os.statvfs(home.path)).f_bavail * found.f_frsize) < spec.disk:
            raise Unsatisfiable(
                f"The job asks for {format_size(spec.disk)} of `disk`, but {home.path} has "
                f"{format_size(free)} free. Ask for less, or make room."
            )


def check_not_warm(spec: JobSpec) -> None:
    """For a cluster."""
    if spec.keep_warm and spec.node_count > 1:
        raise Unsatisfiable("`keep_warm` cannot keep several nodes of a cluster; drop it.")


def check_gpu_options(spec: JobSpec) -> None:
    for name in spec.env.keys() & GPU_VARIABLES:
        raise SpecError(
            f"env: farside sets {name} to the job's own GPUs. Ask for some with `gpus`; "
            f"to choose among cards, set {name} where you submit."
        )
    if spec.gpu_share and not spec.gpu_memory:
        raise SpecError("gpu_share: say how much of a card the job needs, with `gpu_memory`.")


class AgentBackend(JobFolders, Backend[Detail]):
    SETTINGS: ClassVar[Parsers] = {
        "grace": lambda value: parse_duration(value, zero=True),
        "python": text,
    }
    far = False  # Whether it runs from a runtime bundle, for a submitter that is somewhere else.

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        if "://" in url:
            raise SpecError(f"{url} is not a target; write {url.partition(':')[0]}, or ssh://HOST.")
        self._home = home
        self._url = url
        self._settings = parse_settings(f"A {url} target", self.SETTINGS, settings)

    @property
    def queue(self) -> str:
        return "this machine"

    def _staging(
        self,
        job: Record,
        setup_resources: SetupResources,
        engine: Engine | None = None,
        *facts: object,
    ) -> Staging | None:
        """`facts` are whatever else the outcome depends on."""
        python, code, inputs = self._settings.get("python"), job.code, job.spec.inputs
        if not (python or engine or inputs or code.environment or code.copied):
            return None
        from farside.state.build_once import key_of

        if not engine:
            python = python or (code.python if code.environment and not code.copied else None)
        version = None if python or engine or not code.copied else code.version
        # Each submit looks afresh at the sources that may have changed.
        fetched = any(map(is_remote, inputs.values())) and (job.group or job.id)
        facts += (
            python,
            version,
            code.environment,
            bool(job.call),
            inputs,
            fetched,
            setup_resources.sent,
        )
        facts += (self._home.last_collection(),)  # The agent remembers outcomes by their keys.
        runtime_bundle = setup_resources.runtime_bundle if python or code.copied else None
        given = setup_resources.indexes, setup_resources.uv, setup_resources.sent
        return Staging(
            key_of(*facts, setup_resources.indexes),
            sys.executable,
            engine,
            python,
            version,
            runtime_bundle,
            *given,
        )

    def _enqueue(
        self,
        jobs: Iterable[tuple[Record, Staging | None]],
        pool: Pool,
        submit_context: SubmitContext,
        setup_resources: SetupResources,
        request: dict[str, Any] | None = None,
    ) -> None:
        self._home.make(self._home.queue)
        grace, parent, ids = (
            self._settings.get("grace", GRACE),
            agent_client.enclosing_job(self._home),
            [],
        )
        for job, staging in jobs:
            arrived, around = time.time_ns(), submit_context._replace(recipients=None)
            if (to := submit_context.recipients) and not (
                around.rendezvous and around.rendezvous.node
            ):
                notification = PendingNotification(
                    to, setup_resources.indexes, setup_resources.uv, around.environment
                )
                Outbox.of_agent(self._home).put(job.id, notification)
            if rendezvous := around.rendezvous:  # Every host then has such jobs in the same order.
                arrived = int(job.submitted * 1e9)
                around = around._replace(
                    rendezvous=rendezvous._replace(job=job.id.partition(".")[0])
                )
            queue_entry = QueueEntry(arrived, pool, around, grace, parent, staging, request)
            write_json(self._home.queue_entry(job.id), queue_entry.to_json())
            ids.append(job.id)
        # An agent makes way for ours if its farside is older, or if `nice` or `ulimit` left it with
        # less than the job is due. One of 0.1.0 does so for a `kit` path that changed lately.
        due = {
            "version": agent_client.VERSION,
            "installed": agent_client.INSTALLED,
            "allowance": submit_context.rlimits,
            "kit": self._home.queue,
        }
        if agent_client.ask(self._home, "start", jobs=ids, successor=None if parent else due).get(
            "full"
        ):
            raise TargetError(
                f"The queue is full: it holds at most {limits.JOBS:,} unfinished jobs. Wait for "
                "some, or cancel them; with `chunksize`, the calls of a map share jobs."
            )

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        # A finished job has no queue entry, so looking at old jobs starts no agent.
        live = [job for job in jobs if os.path.exists(self._home.queue_entry(job))]
        answers = agent_client.observe(self._home, live, waiting=waiting) if live else []
        presences = dict(zip(live, answers))
        others = self._other_hosts() if len(live) < len(jobs) else []

        def presence(job: str) -> Presence:
            found = presences.get(job, Absent())
            if isinstance(found, Absent) and (host := self._host_of(job, others)):
                return Waiting(f"In the queue of the host {host}.")
            return found

        return [presence(job) for job in jobs]

    def _other_hosts(self) -> list[str]:
        """The folders of other machines that share this home."""
        hosts = glob.glob(f"{glob.escape(self._home.path)}/hosts/*")
        return [path for path in hosts if path != self._home.host]

    @staticmethod
    def _host_of(job: str, hosts: list[str]) -> str | None:
        found = (host for host in hosts if os.path.exists(f"{host}/queue/{job}"))
        return next(map(os.path.basename, found), None)

    def watch(self) -> _Watch:
        return _Watch(self._home)

    def _granted(self, job: str) -> dict[str, Any]:
        granted = self._home.job(job).progress().granted
        if not granted or not os.path.exists(self._home.queue_entry(job)):
            raise TargetError(f"Job {job} is not running on this host.")
        return granted

    def stop(self, jobs: Sequence[str]) -> None:
        others = self._other_hosts()
        for job in jobs:
            if host := self._host_of(job, others):
                raise TargetError(
                    f"Job {job} belongs to the host {host}; cancel it there. "
                    f"If that host is gone, `farside rm --force {job}` forgets the job."
                )
        live = [job for job in jobs if os.path.exists(self._home.queue_entry(job))]
        for job in live:
            self._home.job(job).cancel()
        if live:
            agent_client.ask(self._home, "cancel", jobs=live)

    def withdraw(self, job: str) -> bool:
        return bool(agent_client.ask(self._home, "withdraw", jobs=[job])[0])

    def release(self, job: str) -> None:
        for host in (self._home.host, *self._other_hosts()):
            discard(f"{host}/queue/{job}")
            Outbox.of_agent(self._home, host).clear(job)

    def owned(self) -> list[str]:
        hosts = map(glob.escape, (self._home.host, *self._other_hosts()))
        return [os.path.basename(path) for host in hosts for path in glob.glob(f"{host}/queue/*")]
