"""A backend that runs on another machine, as the submitter sees it.

What is fetched of a job that has ended is kept in its folder here, and read from there.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from farside.backends.api import (
    Backend,
    Capabilities,
    Detail,
    ExecCommand,
    Garbage,
    Machine,
    Offer,
    Request,
    Say,
    SetupResources,
    ignore,
)
from farside.backends.host.agent_backend import AgentBackend
from farside.backends.rpc import after_nul
from farside.backends.rpc.client import RpcClient, Shell, rpc_client_at
from farside.backends.rpc.node.codec import HandlerSpec
from farside.backends.rpc.node.remote_exec import exec_program
from farside.backends.rpc.node.server import Look
from farside.backends.rpc.upload import Upload
from farside.backends.sync.node.summary import Summary
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import RpcSource
from farside.model.presence import Absent, Presence
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.node import port_forward
from farside.node.agent.forkserver_key import BARE_PYTHON
from farside.node.isolation.port_relay import relay_inside
from farside.node.runner.launch import SubmitContext, python_command
from farside.node.workdir.manifest import Manifest
from farside.node.workdir.stream import FilePart, FileRequest
from farside.state.delivery import Delivery
from farside.state.files import discard, json_line
from farside.state.home import Home
from farside.state.job_folder import AGENT_EVENTS, RUNNER_EVENTS, split_attempt

if TYPE_CHECKING:
    from farside.backends.host.job_lister import ListedJob

T = TypeVar("T")

_LISTED_AT_ONCE = 200  # Jobs.


class _Watch:
    """A watch that the RPC server holds."""

    def __init__(self, rpc: RpcClient, backend: HandlerSpec) -> None:
        self._rpc = rpc
        self._backend = backend
        self._number = int.from_bytes(os.urandom(6), "big")

    def changes(self, timeout: float) -> Collection[str] | None:
        changed = self._rpc.server().changes(self._backend, self._number, timeout)
        return None if changed is None else set(changed)

    def close(self) -> None:
        self._rpc.server_if_connected().unwatch(self._number)


class RemoteBackend(Backend[Detail]):
    """Passes each call to a backend of the class `cls` there, which gets `settings`."""

    capabilities = Capabilities(takes_deliveries=True)

    def __init__(
        self,
        home: Home,
        shell: Shell,
        far_home: str,
        cls: type[AgentBackend[Detail]],
        settings: Mapping[str, object],
    ) -> None:
        self._home = home
        self._shell = shell
        self._far_home = far_home
        self._cls = cls
        self._settings = dict(settings)
        self._reader = HandlerSpec.of(cls)  # Following a job takes no settings.
        self._summaries: dict[str, list[Summary]] = {}  # Of unfinished jobs, at the last look.

    @property
    def queue(self) -> str:
        return f"{self._shell.name}:{self._far_home}"

    @property
    def _rpc(self) -> RpcClient:
        return rpc_client_at(self._shell, self._far_home)

    def far(self, cls: type[T], *, patient: bool = False) -> T:
        """The backend there. The caller names its class, for the sake of its own methods."""
        return self._rpc.handler(cls, self._settings, patient=patient)

    def connect(self, meanwhile: Callable[[], None]) -> None:
        """As `RpcClient.connect`."""
        self._rpc.connect(meanwhile)

    def offers(self, spec: JobSpec) -> list[Offer[Detail]]:
        return [
            replace(offer, destination=offer.destination._replace(far=True))
            for offer in self.far(self._cls).offers(spec)
        ]

    def plan(self, jobs: Sequence[Record], offer: Offer[Detail]) -> Request[Detail]:
        return self.far(self._cls).plan(jobs, offer)

    def start(
        self,
        request: Request[Detail],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        for job in request.jobs:
            self._home.mark_remote(job.id)
        hold = os.urandom(8).hex()  # Against `gc` there, until queue entries say what is needed.
        upload = Upload(self._home, self._rpc, setup_resources.progress or ignore, hold=hold)
        secrets = {name: submit_context.environment[name] for name in request.jobs[0].spec.secrets}
        context = submit_context._replace(environment=secrets)
        try:
            resources_there = upload.send(request.jobs, setup_resources, request.offer.destination)
            self.far(self._cls, patient=True).start(request, context, resources_there)
        finally:
            self._rpc.server_if_connected().let_go(hold)

    def deliver(self, jobs: Sequence[str], delivery: Delivery) -> None:
        hold = os.urandom(8).hex()  # Against `gc` there, until the delivery says what is needed.
        try:
            sent = Upload(self._home, self._rpc, ignore, hold=hold).send_inputs(delivery.inputs)
            there = Delivery(ending=delivery.ending, sent=sent)
            self.far(self._cls).take_delivery(jobs, there.to_json())
        finally:
            self._rpc.server_if_connected().let_go(hold)

    def _source(self, job: str) -> RpcSource:
        return RpcSource(lambda: self._rpc, self._cls, job, patient=True)

    def _replica(self, job: str) -> Replica:
        return Replica(self._home, job, self._source(job))

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        live = [job for job in jobs if not self._replica(job).is_fetched]
        answers = self._rpc.server().look(self._reader, live, waiting) if live else []
        looks = dict(zip(live, answers))
        for job in set(jobs) - looks.keys():  # Another client has seen it end.
            self._summaries.pop(job, None)
        for job, look in looks.items():
            self._summaries[job] = look.summaries
            if look.is_over:
                with contextlib.suppress(OSError):  # It can be fetched again.
                    self._keep(job, look)
                    self._summaries.pop(job, None)
        return [looks[job].presence if job in looks else Absent() for job in jobs]

    def _keep(self, job: str, look: Look) -> None:
        """Store here what the last look at a job has brought."""
        replica = self._replica(job)
        for name, data in look.small_files.items():
            replica.keep(name, data)
        if look.manifest is not None:
            replica.keep_manifest(look.summaries[-1].attempt, look.manifest)
        for summary in look.summaries:
            replica.apply_summary(summary)
        replica.mark_fetched()

    def watch(self) -> _Watch:
        return _Watch(self._rpc, self._reader)

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        summaries = self._summaries.get(job)
        if summaries is None and self._replica(job).is_fetched:
            return self._replica(job).open(name, offset)
        attempt, file = split_attempt(name)
        for summary in summaries or ():
            if summary.attempt == attempt and file in (AGENT_EVENTS, RUNNER_EVENTS):
                return io.BytesIO(b"".join(map(json_line, summary.events[file]))[offset:])
        return self._source(job).open(attempt, file, offset)

    def files(self, job: str) -> Manifest:
        self._rpc.connect_ahead()  # A fetch usually follows, and the list may be here.
        return self._replica(job).files()

    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        return self._replica(job).fetch_from_source(requests)  # None is copied here unasked.

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        about = self._rpc.about
        program = exec_program(
            about.home, about.runtime_bundle, self._cls, job, command, terminal=terminal
        )
        words = self._shell.python(*program, terminal=terminal)
        return ExecCommand(words, self._shell.environment(), os.getcwd(), after_nul=not terminal)

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        words = self.far(self._cls).tunnel(job, port)
        if any(port_forward.__name__ in word for word in words):  # It connects to an address.
            *_, address, far_port = words
            return self._shell.tunnel(address, far_port) or words
        # The port is inside a container.
        relay = self.exec_command(job, relay_inside(port), terminal=False)
        return python_command(BARE_PYTHON, after_nul.__name__, *relay.words)

    def stop(self, jobs: Sequence[str]) -> None:
        if jobs:
            self.far(self._cls).stop(jobs)

    def withdraw(self, job: str) -> bool:
        return self.far(self._cls).withdraw(job)

    def release(self, job: str) -> None:
        discard(self._home.away(job))
        self._rpc.server().remove(self._reader, job)

    def size_of(self, job: str) -> int:
        return self._rpc.server().size_of(job)

    def garbage(self, without: Collection[str], say: Say) -> Iterator[Garbage]:
        from farside.backends.host.garbage import containers, in_home

        server = self._rpc.server()
        survey, stray_containers = server.survey(without)
        yield from containers(self.queue, stray_containers, server.remove_container)
        yield from in_home(self.queue, survey, server.collect, say)

    def owned(self) -> list[str]:
        return self._home.jobs_away()

    def stored_ids(self, home: str | None = None) -> list[str]:
        """The jobs of the far home, or of another `home` on that machine."""
        from farside.backends.host.job_lister import JobLister

        return self._rpc.handler(JobLister, {"home": home}).ids()

    def describe(self, ids: Sequence[str], home: str | None = None) -> Iterator[ListedJob]:
        """Those of some `stored_ids` that are in a queue there, or have ended there."""
        from farside.backends.host.job_lister import JobLister

        lister = self._rpc.handler(JobLister, {"home": home})
        for start in range(0, len(ids), _LISTED_AT_ONCE):
            yield from lister.describe(ids[start : start + _LISTED_AT_ONCE])

    def machines(self) -> list[Machine]:
        return self.far(self._cls).machines()
