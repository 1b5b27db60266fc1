"""Shared servers, over SSH: one, or the least busy of several."""

from __future__ import annotations

import contextlib
import threading
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar

from farside.backends.api import (
    Backend,
    Capabilities,
    ExecCommand,
    FoundJob,
    Garbage,
    HealthReport,
    Machine,
    Offer,
    Request,
    Say,
    SetupResources,
    Watch,
)
from farside.backends.host.local import HostOffer
from farside.backends.host.shared_server import ServerBackend
from farside.backends.rpc.proxy import RemoteBackend
from farside.backends.settings import parse_names, parse_settings
from farside.backends.ssh.multi_host import Host, HostGroup, NodeOffer, choose_nodes
from farside.backends.ssh.url import CONNECTION_SETTINGS, FAR_HOME, job_url, split_url, ssh_to
from farside.model.errors import Error, SpecError, TargetError, Unreachable, Unsatisfiable
from farside.model.gpu_split import gpus_each
from farside.model.presence import Presence, Waiting
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.node.logout import Logout, describe_logout, logout_warning
from farside.node.runner.launch import SubmitContext
from farside.state.delivery import Delivery
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.node.workdir.manifest import Manifest
    from farside.node.workdir.stream import FilePart, FileRequest

T = TypeVar("T")
Nodes = Sequence[NodeOffer]  # An offer's detail: what each of the job's hosts has offered.

_PASSED_OVER = 60.0  # Seconds for which a host that did not answer is not tried again.


class _Outage(NamedTuple):
    until: float
    problem: Error


_outages: dict[str, _Outage] = {}  # By the host's URL.


class SshBackend(Backend[Nodes]):
    """Chooses among hosts. What is asked about a stored job goes to the first.

    Such a job's URL names its own host, and if it is on several has the others as `hosts`.
    """

    SETTINGS = {**ServerBackend.SETTINGS, **CONNECTION_SETTINGS, "hosts": parse_names}
    capabilities = Capabilities(
        splits_gpus=True, sweep_driver="sweep.driver-on-ssh", takes_deliveries=True
    )

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        first_name, path, settings = split_url(url, settings)
        parsed = parse_settings("An ssh target", self.SETTINGS, settings)
        if path:
            raise SpecError(f"{url} has a path; write ssh://HOST, and use `mounts` for data there.")
        names = [name for name in (first_name, *parsed.get("hosts", ())) if name]
        far_home = parsed.get("home", f"{FAR_HOME}/remote")
        far_settings = {n: value for n, value in settings.items() if n in ServerBackend.SETTINGS}
        self._home = home
        self._settings = parsed
        self._has_host = bool(names)
        self._hosts: dict[str, Host] = {}  # By the URL of their jobs.
        for name in names or ["localhost"]:
            shell = ssh_to(name, parsed)
            remote = RemoteBackend(home, shell, far_home, ServerBackend, far_settings)
            self._hosts[job_url("ssh", name, parsed)] = Host(name, remote)
        self._first = next(iter(self._hosts.values())).backend

    @property
    def queue(self) -> str:
        return self._first.queue

    def _ask_each(self, ask: Callable[[RemoteBackend[HostOffer]], T]) -> dict[str, T | Error]:
        """Each host's answer or error, by its URL. They are asked side by side."""
        if not self._has_host:
            raise SpecError("Name a host, as in ssh://gpu1, or list `hosts` in the target.")

        def answer(url: str) -> T | Error:
            outage = _outages.get(url)
            if outage and len(self._hosts) > 1 and time.monotonic() < outage.until:
                return outage.problem
            try:
                return ask(self._hosts[url].backend)
            except Error as problem:
                if isinstance(problem, Unreachable):
                    _outages[url] = _Outage(time.monotonic() + _PASSED_OVER, problem)
                return problem

        if len(self._hosts) == 1:
            return {url: answer(url) for url in self._hosts}
        answers = {url: _in_thread(partial(answer, url)) for url in self._hosts}
        return {url: future.result() for url, future in answers.items()}

    def _host_of(self, node: NodeOffer) -> Host:
        return self._hosts[str(node.offer.url)]

    def _group(self) -> HostGroup:
        """The hosts of a stored job."""
        return HostGroup(list(self._hosts.values()))

    def offers(self, spec: JobSpec) -> list[Offer[Nodes]]:
        if spec.node_count == 1 and not spec.total_gpus:
            return [_as_whole([NodeOffer(offer, spec.gpus)]) for offer in self._host_offers(spec)]
        one_node = replace(spec, gpus=gpus_each(spec, 1)) if spec.total_gpus else spec
        nodes = choose_nodes(one_node, self._host_offers(one_node))
        offer = _as_whole(nodes)
        if spec.total_gpus:
            offer = replace(offer, options={"nodes": len(nodes), "gpus": nodes[0].gpus})
        if len(nodes) == 1:
            return [offer]
        names = [self._host_of(node).name for node in nodes]
        places = names
        if spec.total_gpus:
            places = [f"{name} ({node.gpus[0]})" for name, node in zip(names, nodes)]
        separator = "&" if "?" in str(offer.url) else "?"
        others = urllib.parse.urlencode({"hosts": ",".join(names[1:])})
        offer = replace(
            offer,
            place=", ".join(places),
            url=f"{offer.url}{separator}{others}",
            shares_outputs=False,
            needs_watcher=True,
        )
        return [offer]

    def _offer_of(self, host: RemoteBackend[HostOffer], spec: JobSpec) -> Offer[HostOffer]:
        has_own_packages = spec.image or spec.packages is not None or "python" in self._settings
        # With several hosts, the reading would hold up the threads that connect to the others.
        if len(self._hosts) == 1 and not has_own_packages:
            host.connect(meanwhile=_read_packages_ahead)
        return host.offers(spec)[0]

    def _host_offers(self, spec: JobSpec) -> list[Offer[HostOffer]]:
        """Those of the hosts that could run one node of the job, the least busy first."""
        answers = self._ask_each(partial(self._offer_of, spec=spec))
        problems = [answer for answer in answers.values() if isinstance(answer, Error)]
        if len(problems) == len(answers):
            worst = next((p for p in problems if not isinstance(p, Unsatisfiable)), problems[0])
            raise type(worst)(" ".join(dict.fromkeys(map(str, problems))))
        notes = [f"Passed over a host. {p}" for p in problems if isinstance(p, TargetError)]
        offers = []
        for url, offer in answers.items():
            if isinstance(offer, Offer):
                place = ", ".join(filter(None, [self._hosts[url].name, offer.place]))
                offers.append(replace(offer, place=place, notes=(*notes, *offer.notes), url=url))
        return sorted(offers, key=lambda offer: offer.waiting)

    def plan(self, jobs: Sequence[Record], offer: Offer[Nodes]) -> Request[Nodes]:
        first = offer.detail[0]
        request = self._host_of(first).backend.plan(jobs, first.offer)
        return Request(jobs, offer, request.body, request.text)

    def start(
        self,
        request: Request[Nodes],
        submit_context: SubmitContext,
        setup_resources: SetupResources,
    ) -> None:
        hosts = HostGroup([self._host_of(node) for node in request.offer.detail])
        hosts.start(request, submit_context, setup_resources)

    def deliver(self, jobs: Sequence[str], delivery: Delivery) -> None:
        self._group().deliver(jobs, delivery)

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        return self._first.observe(jobs, waiting=waiting)

    def reconcile(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        """For jobs on several hosts: stop the parts of those that ended, and follow the others."""
        if len(self._hosts) == 1:
            return self.observe(jobs, waiting=waiting)
        were_live = [job for job in jobs if self._home.is_away(job)]
        presences = dict(zip(jobs, self.observe(jobs, waiting=waiting)))
        self._group().stop_parts([job for job in were_live if not self._home.is_away(job)])
        incomplete = [
            job
            for job, presence in presences.items()
            if isinstance(presence, Waiting) and presence.code == "other-nodes"
        ]
        presences.update(self._group().follow_parts(incomplete))
        return [presences[job] for job in jobs]

    def watch(self) -> Watch:
        return self._first.watch()

    def owned(self) -> list[str]:
        return self._first.owned()

    def discover(self, known: Collection[str], say: Say) -> Iterator[FoundJob]:
        """Those of every host. A host's trouble is raised once the others have been heard."""
        from farside.backends.ssh.discovery import discover

        answers = self._ask_each(lambda host: host.stored_ids())
        hosts = [(self._hosts[url], ids) for url, ids in answers.items() if isinstance(ids, list)]
        yield from discover(hosts, self._settings, known, say)
        if problems := [str(answer) for answer in answers.values() if isinstance(answer, Error)]:
            raise TargetError(" ".join(problems))

    def open(self, job: str, name: str, offset: int = 0) -> BinaryIO:
        return self._first.open(job, name, offset)

    def files(self, job: str) -> Manifest:
        return self._first.files(job)

    def fetch(self, job: str, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        return self._first.fetch(job, requests)

    def exec_command(self, job: str, command: Sequence[str], *, terminal: bool) -> ExecCommand:
        return self._first.exec_command(job, command, terminal=terminal)

    def tunnel(self, job: str, port: int) -> Sequence[str]:
        return self._first.tunnel(job, port)

    def stop(self, jobs: Sequence[str]) -> None:
        self._first.stop(jobs)
        self._group().stop_parts(jobs)

    def withdraw(self, job: str) -> bool:
        return self._first.withdraw(job)

    def release(self, job: str) -> None:
        self._first.release(job)
        self._group().release_parts(job)

    def size_of(self, job: str) -> int:
        return self._first.size_of(job)

    def garbage(self, without: Collection[str], say: Say) -> Iterable[Garbage]:
        """That of every host. A host's trouble is raised once the others have been heard."""
        problems = []
        for answer in self._ask_each(lambda host: list(host.garbage(without, say))).values():
            if isinstance(answer, Error):
                problems.append(str(answer))
            else:
                yield from answer
        if problems:
            raise TargetError(" ".join(problems))

    def machines(self) -> list[Machine]:
        machines = []
        for url, answer in self._ask_each(lambda host: host.machines()[0]).items():
            name = self._hosts[url].name
            if isinstance(answer, Error):
                machines.append(Machine(name, problem=str(answer)))
            else:
                machines.append(answer._replace(name=name))
        return machines

    def check(self) -> HealthReport:
        """Add what a logout does, since the end of a connection is one."""
        report = super().check()
        facts = dict(report.facts)
        problems = list(report.problems)
        if problems and len(self._hosts) == 1:  # It would only fail again.
            return report
        verdicts = []
        for url, logout in self._ask_each(lambda host: host.far(ServerBackend).logout()).items():
            name = self._hosts[url].name
            if not isinstance(logout, Logout):
                continue
            verdicts.append(f"{name}: {describe_logout(logout)}")
            if logout.ends_jobs:
                problems.append(logout_warning(logout, name))
        if verdicts:
            facts["logout"] = "; ".join(verdicts)
        return HealthReport(facts, problems)


def _read_packages_ahead() -> None:
    """Load and read what choosing a job's packages will need. Packing meets any failure again."""
    with contextlib.suppress(Exception):
        from farside.pack.environment import read_ahead

        read_ahead()


def _in_thread(function: Callable[[], T]) -> Future[T]:
    """Call a function in a thread. Unlike a pool's, that does not hold up the process's exit."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as problem:
            future.set_exception(problem)

    threading.Thread(target=copy_context().run, args=[call], daemon=True).start()
    return future


def _as_whole(nodes: Nodes) -> Offer[Nodes]:
    """The offer for a job on these nodes, in the terms of its first."""
    return Offer(**{**vars(nodes[0].offer), "detail": nodes})
