"""A backend that runs on another machine, as the submitter sees it.

What is fetched of a job that has ended is kept in its folder here, and read from there.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

from farside.backends.api import (
    Absent,
    ExecCommand,
    Garbage,
    Machine,
    Offer,
    Presence,
    Request,
    SetupResources,
)
from farside.backends.rpc.client import RpcClient, Shell, rpc_client_at
from farside.backends.rpc.node.server import Look, exec_program
from farside.backends.rpc.upload import Upload
from farside.backends.sync.node.summary import Summary
from farside.backends.sync.replica import Replica
from farside.backends.sync.sources import RpcSource
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.node.runner.launch import SubmitContext
from farside.node.workdir.manifest import Manifest
from farside.node.workdir.stream import FilePart, FileRequest
from farside.state.files import discard, json_line
from farside.state.home import Home
from farside.state.job_folder import AGENT_EVENTS, RUNNER_EVENTS, split_attempt


class _Watch:
    def __init__(self, session: RpcClient, kind: str) -> None:
        self._session, self._kind = session, kind
        self._number = int.from_bytes(os.urandom(6), "big")

    def changes(self, timeout: float) -> Collection[str] | None:
        changed = self._session.call("changes", self._kind, self._number, timeout)
        return None if changed is None else set(changed)

    def close(self) -> None:
        self._session.tell("unwatch", self._number)


class RemoteBackend:
    """`kind` names the backend's class on the far side, which gets `settings`."""

    def __init__(
        self, home: Home, shell: Shell, far_home: str, kind: str, settings: Mapping[str, object]
    ) -> None:
        self._home, self._shell, self._far_home = home, shell, far_home
        self._kind, self._settings = kind, dict(settings)
        self._summaries: dict[str, list[Summary]] = {}  # Of unfinished jobs, at the last look.
        self.queue = f"{shell.name}:{far_home}"

    @property
    def _session(self) -> RpcClient:
        return rpc_client_at(self._shell, self._far_home)

    def call(self, method: str, *arguments: object) -> Any:
        """A method of the backend there."""
        return self._session.call("call", self._kind, self._settings, method, *arguments)

    def offers(self, spec: JobSpec) -> list[Offer]:
        offers = self.call("offers", spec)
        return [each._replace(destination=each.destination._replace(far=True)) for each in offers]

    def prepare(
        self, spec: JobSpec, python: Sequence[str] | None, environment: Mapping[str, str]
    ) -> None:
        pass

    def plan(self, jobs: Sequence[Record], offer: Offer) -> Request:
        request: Request = self.call("plan", jobs, offer)
        return request

    def start(
        self, request: Request, submit_context: SubmitContext, setup_resources: SetupResources
    ) -> None:
        for job in request.jobs:
            self._home.mark_remote(job.id)
        hold = os.urandom(8).hex()  # Against `gc` there, until queue entries say what is needed.
        upload = Upload(self._home, self._session, setup_resources.progress or str, hold=hold)
        secrets = {name: submit_context.environment[name] for name in request.jobs[0].spec.secrets}
        try:
            setup_resources = upload.send(request.jobs, setup_resources, request.offer.destination)
            given = request, submit_context._replace(environment=secrets), setup_resources
            self._session.call("call", self._kind, self._settings, "start", *given, patient=True)
        finally:
            self._session.tell("let_go", hold)

    def _source(self, job: str) -> RpcSource:
        return RpcSource(lambda: self._session, self._kind, job, patient=True)

    def _replica(self, job: str) -> Replica:
        return Replica(self._home, job, self._source(job))

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        asked = [job for job in jobs if not self._replica(job).is_fetched]
        answers = self._session.call("look", self._kind, asked, waiting) if asked else ()
        looks = dict(zip(asked, answers))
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
        replica = self._replica(job)
        for name, data in look.small_files.items():
            replica.keep(name, data)
        if look.manifest is not None:
            replica.keep_manifest(look.summaries[-1].attempt, look.manifest)
        for summary in look.summaries:
            replica.apply_summary(summary)
        replica.mark_fetched()

    def watch(self) -> _Watch:
        return _Watch(self._session, self._kind)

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
        self._session.connect_ahead()  # A fetch usually follows, and the list may be here.
        return self._replica(job).files()

    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        return self._source(job).fetch(0, requests)  # None is copied here unasked.

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        program = exec_program(self._session.about, self._kind, job, command, terminal)
        words = self._shell.python(*program, terminal=terminal)
        return ExecCommand(words, self._shell.environment(), os.getcwd(), after_nul=not terminal)

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        words: Sequence[str] = self.call("tunnel", job, port)
        return self._shell.tunnel(*words[-2:]) or words

    def stop(self, jobs: Sequence[str]) -> None:
        if jobs:
            self.call("stop", jobs)

    def withdraw(self, job: str) -> bool:
        return bool(self.call("withdraw", job))

    def release(self, job: str) -> None:
        discard(self._home.away(job))
        self._session.call("remove", self._kind, job)

    def size_of(self, job: str) -> int:
        return int(self._session.call("size_of", job))

    def garbage(self, without: Collection[str], say: Callable[[str], object]) -> Iterator[Garbage]:
        from farside.backends.host.garbage import containers, in_home

        ask = self._session.call
        (found, left), place = ask("survey", without), self.queue
        yield from containers(place, left, partial(ask, "remove_container"))
        yield from in_home(place, found, partial(ask, "collect"), say)

    def owned(self) -> list[str]:
        return self._home.jobs_away()

    def machines(self) -> list[Machine]:
        return list(self.call("machines"))
