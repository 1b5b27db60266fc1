"""The base of the backends that hand their jobs to the agent of the machine that they run on."""

from __future__ import annotations

import contextlib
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
from farside.model import limits, policy
from farside.model.attachments import inputs_to_stage, is_remote
from farside.model.errors import SpecError, TargetError, Unsatisfiable
from farside.model.presence import Absent, Presence, Waiting
from farside.model.record import Record
from farside.model.resources import GPU_VARIABLES
from farside.model.spec import JobSpec
from farside.model.text import text
from farside.model.units import format_size, parse_duration
from farside.node.agent import agent_client
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.shares import Pool
from farside.node.gpus.handout import PCI_ORDER
from farside.node.runner.launch import SubmitContext
from farside.state.delivery import Delivery
from farside.state.files import discard, write_json
from farside.state.home import Home
from farside.state.staging_spec import Engine, Staging

_KUBERNETES_OPTIONS = ("tpus", "connections")


class _AgentWatch:
    """A connection on which the agent sends a line with the id of each job that changes."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._connection: socket.socket | None = None
        self._partial_line = b""

    def changes(self, timeout: float) -> Collection[str] | None:
        if self._connection is None:
            self._connection, _ = agent_client.open_request(self._home, {"do": "watch"})
            self._partial_line = b""
            return None  # Any job may have changed while there was no connection.
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        if not poll.poll(timeout * 1000):
            return ()
        try:
            data = self._connection.recv(agent_client.READ_SIZE)
        except ConnectionError:
            data = b""
        if not data:
            self.close()
            return None
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        return {line.decode() for line in lines}

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def check_options(spec: JobSpec, home: Home) -> None:
    """Refuse what no agent can honour, and more `disk` than the home has free."""
    check_gpu_options(spec)
    for name in _KUBERNETES_OPTIONS:
        if getattr(spec, name):
            raise Unsatisfiable(
                f"`{name}` can be had only on Kubernetes; use on='k8s', or drop it."
            )
    if spec.disk:
        home.make(home.path)
        file_system = os.statvfs(home.path)
        free = file_system.f_bavail * file_system.f_frsize
        if free < spec.disk:
            raise Unsatisfiable(
                f"The job asks for {format_size(spec.disk)} of `disk`, but {home.path} has "
                f"{format_size(free)} free. Ask for less, or make room."
            )


def check_not_warm(spec: JobSpec) -> None:
    """Refuse `keep_warm` for a job of several nodes, which a cluster cannot honour."""
    if spec.keep_warm and spec.node_count > 1:
        raise Unsatisfiable("`keep_warm` cannot keep several nodes of a cluster; drop it.")


def check_gpu_options(spec: JobSpec) -> None:
    """Refuse the options for GPUs that are wrong on any target."""
    for name in GPU_VARIABLES:
        if name in spec.env:
            raise SpecError(
                f"env: farside sets {name} to the job's own GPUs. Ask for some with `gpus`; "
                f"to choose among cards, set {name} where you submit."
            )
    if spec.resources.gpus and spec.env.get("CUDA_DEVICE_ORDER", PCI_ORDER) != PCI_ORDER:
        raise SpecError(
            f"env: a job's GPUs are numbered by CUDA_DEVICE_ORDER={PCI_ORDER}, and another order "
            "could lead to another job's card; drop it."
        )
    if spec.gpu_share and not spec.gpu_memory:
        raise SpecError("gpu_share: say how much of a card the job needs, with `gpu_memory`.")


def _parse_grace(value: object) -> float:
    return parse_duration(value, zero=True)


def _names_in(folder: str) -> list[str]:
    """The names in a folder, less those of drafts. A folder that cannot be read has none."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError:
        return []


def _host_of(job: str, host_folders: list[str]) -> str | None:
    """The name of the first of these hosts that has a job in its queue."""
    for folder in host_folders:
        if os.path.exists(f"{folder}/queue/{job}"):
            return os.path.basename(folder)
    return None


class AgentBackend(JobFolders, Backend[Detail]):
    """A backend that writes a queue entry for each job, and asks the agent how those stand."""

    SETTINGS: ClassVar[Parsers] = {"grace": _parse_grace, "python": text}
    far = False  # Whether it runs from a runtime bundle, for a submitter that is somewhere else.

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        if "://" in url:
            scheme = url.partition(":")[0]
            raise SpecError(f"{url} is not a target; write {scheme}, or ssh://HOST.")
        self._home = home
        self._url = url
        self._settings = parse_settings(f"A {url} target", self.SETTINGS, settings)

    @property
    def queue(self) -> str:
        return "this machine"

    # Submitting.

    def _grace(self, spec: JobSpec) -> float:
        return policy.grace(spec, self._settings.get("grace"))

    def _staging(
        self,
        job: Record,
        setup_resources: SetupResources,
        engine: Engine | None = None,
        *facts: object,
    ) -> Staging | None:
        """What must be set up for a job, if anything.

        `facts` are whatever else the outcome depends on.
        """
        python = self._settings.get("python")
        code = job.code
        inputs = inputs_to_stage(job.spec.inputs)
        if not (python or engine or inputs or code.environment or code.copied):
            return None
        from farside.state.build_once import key_of

        version = None
        if not python and not engine:  # Neither the target nor an image decides on its Python.
            if code.copied:
                version = code.version
            elif code.environment:
                python = code.python

        # Each submit looks afresh at the sources that may have changed.
        has_remote_inputs = any(is_remote(source) for source in inputs.values())
        submit = (job.group or job.id) if has_remote_inputs else False
        key = key_of(
            *facts,
            python,
            version,
            code.environment,
            bool(job.call),
            inputs,
            submit,
            setup_resources.sent,
            self._home.last_collection(),  # The agent remembers outcomes by their keys.
            setup_resources.indexes,
        )
        return Staging(
            key=key,
            helper=sys.executable,
            engine=engine,
            python=python,
            version=version,
            runtime_bundle=setup_resources.runtime_bundle if python or code.copied else None,
            indexes=setup_resources.indexes,
            uv=setup_resources.uv,
            sent=setup_resources.sent,
        )

    def _enqueue(
        self,
        jobs: Iterable[tuple[Record, Staging | None]],
        pool: Pool,
        submit_context: SubmitContext,
        setup_resources: SetupResources,
        request: dict[str, Any] | None = None,
    ) -> None:
        """Write the jobs' queue entries, and tell the agent. `request` is for a scheduler."""
        self._home.make(self._home.queue)
        parent = agent_client.enclosing_job(self._home)
        ids = []
        for job, staging in jobs:
            arrived = time.time_ns()
            context = submit_context._replace(recipients=None)
            self._store_notification(job, submit_context, setup_resources)
            if context.rendezvous:
                arrived = int(job.submitted * 1e9)  # So every host has such jobs in the same order.
                whole_job = job.id.partition(".")[0]
                context = context._replace(rendezvous=context.rendezvous._replace(job=whole_job))
            queue_entry = QueueEntry(
                arrived=arrived,
                pool=pool,
                submit_context=context,
                grace=self._grace(job.spec),
                parent=parent,
                staging=staging,
                request=request,
            )
            write_json(self._home.queue_entry(job.id), queue_entry.to_json())
            ids.append(job.id)

        # A job cannot start an agent, and so must not have one leave.
        successor = None if parent else self._describe_successor(submit_context)
        reply = agent_client.ask(self._home, "start", jobs=ids, successor=successor)
        if reply.get("full"):
            raise TargetError(
                f"The queue is full: it holds at most {limits.JOBS:,} unfinished jobs. Wait for "
                "some, or cancel them; with `chunksize`, the calls of a map share jobs."
            )

    def _store_notification(
        self, job: Record, context: SubmitContext, setup_resources: SetupResources
    ) -> None:
        """Put a job's recipients in the agent's outbox. Of several nodes, only node 0 sends."""
        if not context.recipients:
            return
        if context.rendezvous and context.rendezvous.node != 0:
            return
        from farside.node.agent.outbox import Outbox, PendingNotification

        notification = PendingNotification(
            recipients=context.recipients,
            indexes=setup_resources.indexes,
            uv=setup_resources.uv,
            environment=context.environment,
        )
        Outbox.of_agent(self._home).put(job.id, notification)

    def _describe_successor(self, submit_context: SubmitContext) -> dict[str, object]:
        """Describe the agent that this process would start, to one that may be running.

        That one makes way if its farside is older, or if `nice` or `ulimit` left it with less than
        the job is due. One of 0.1.0 does so for a `kit` path that changed lately.
        """
        return {
            "version": agent_client.VERSION,
            "installed": agent_client.INSTALLED,
            "allowance": submit_context.rlimits,
            "kit": self._home.queue,
        }

    def deliver(self, jobs: Sequence[str], delivery: Delivery) -> None:
        """The agent finds any inputs in this machine's cache, or else by their manifests."""
        for job in jobs:
            with contextlib.suppress(FileNotFoundError):  # It has been removed.
                delivery.write(self._home.job(job))
        self.observe(jobs)  # Which has the agent look for it.

    def take_delivery(self, jobs: Sequence[str], delivery: dict[str, Any]) -> None:
        """`deliver`, for a submitter that is somewhere else and sends JSON."""
        self.deliver(jobs, Delivery.from_json(delivery))

    # Following.

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        # A finished job has no queue entry, so looking at old jobs starts no agent.
        queued = self._queued_here(jobs)
        answers = agent_client.observe(self._home, queued, waiting=waiting) if queued else []
        answer_for = dict(zip(queued, answers))
        other_hosts = self._other_hosts() if len(queued) < len(jobs) else []

        presences = []
        for job in jobs:
            presence = answer_for.get(job, Absent())
            if isinstance(presence, Absent) and (host := _host_of(job, other_hosts)):
                presence = Waiting(f"In the queue of the host {host}.")
            presences.append(presence)
        return presences

    def watch(self) -> _AgentWatch:
        return _AgentWatch(self._home)

    def owned(self) -> list[str]:
        jobs = []
        for folder in (self._home.host, *self._other_hosts()):
            jobs += _names_in(f"{folder}/queue")
        return jobs

    def _queued_here(self, jobs: Sequence[str]) -> list[str]:
        """Those of the jobs that have an entry in this machine's queue."""
        return [job for job in jobs if os.path.exists(self._home.queue_entry(job))]

    def _other_hosts(self) -> list[str]:
        """The folders of other machines that share this home."""
        hosts = f"{self._home.path}/hosts"
        folders = [f"{hosts}/{name}" for name in _names_in(hosts)]
        return [folder for folder in folders if folder != self._home.host]

    def _granted(self, job: str) -> dict[str, Any]:
        """The grant of a job that runs here. Raises `TargetError` for any other."""
        granted = self._home.job(job).progress().granted
        if not granted or not os.path.exists(self._home.queue_entry(job)):
            raise TargetError(f"Job {job} is not running on this host.")
        return granted

    # Ending.

    def stop(self, jobs: Sequence[str]) -> None:
        other_hosts = self._other_hosts()
        for job in jobs:
            if host := _host_of(job, other_hosts):
                raise TargetError(
                    f"Job {job} belongs to the host {host}; cancel it there. "
                    f"If that host is gone, `farside rm --force {job}` forgets the job."
                )
        queued = self._queued_here(jobs)
        for job in queued:
            self._home.job(job).cancel()
        if queued:
            agent_client.ask(self._home, "cancel", jobs=queued)

    def withdraw(self, job: str) -> bool:
        answers = agent_client.ask(self._home, "withdraw", jobs=[job])
        return bool(answers[0])

    def release(self, job: str) -> None:
        from farside.node.agent.outbox import Outbox

        for folder in (self._home.host, *self._other_hosts()):
            discard(f"{folder}/queue/{job}")
            Outbox.of_agent(self._home, folder).clear(job)
