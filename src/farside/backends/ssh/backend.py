"""Shared servers, over SSH: one, or the least busy of several."""

from __future__ import annotations

import time
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from farside.backends.api import Garbage, Machine, Offer, Presence, Request, SetupResources, Waiting
from farside.backends.host.shared_server import ServerBackend
from farside.backends.rpc.proxy import RemoteBackend
from farside.backends.rpc.transports import Ssh
from farside.backends.settings import parse_settings, words
from farside.backends.ssh import multi_host
from farside.model.endings import FOR_OTHER_NODES
from farside.model.errors import Error, SpecError, TargetError, Unreachable, Unsatisfiable
from farside.model.gpu_split import gpus_each
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.model.text import text
from farside.node.runner.launch import SubmitContext
from farside.state.home import Home

T = TypeVar("T")

FAR_HOME = "~/.local/state/farside"
# What it takes to reach a job again, and so is kept in its URL.
WAY_THERE = {"ssh_config": text, "home": text, "python": text}
_SERVER = f"{ServerBackend.__module__}:{ServerBackend.__name__}"
_PASSED_OVER = 60.0  # Seconds for which a dead host is not tried again.
_dead: dict[str, tuple[float, Error]] = {}


def split_url(url: str, settings: Mapping[str, object]) -> tuple[str, str, dict[str, object]]:
    """The host, the path, and the settings with any that the URL holds."""
    address, _, query = url.partition("://")[2].partition("?")
    host, _, path = address.partition("/")
    return host, path, {**dict(urllib.parse.parse_qsl(query)), **settings}


def job_url(scheme: str, host: str, settings: Mapping[str, object]) -> str:
    way = urllib.parse.urlencode({n: settings[n] for n in WAY_THERE if n in settings}, safe="/~")
    return f"{scheme}://{host}" + f"?{way}" * bool(way)


class SshBackend:
    """A `RemoteBackend` for each host. What is asked about a stored job goes to the first.

    Such a job's URL names its own host, and if it is on several has the others as `hosts`.
    """

    splits_gpus = True

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        host, path, settings = split_url(url, settings)
        own = {**WAY_THERE, "hosts": words}
        found = parse_settings("An ssh target", {**ServerBackend.SETTINGS, **own}, settings)
        self._names = [*filter(None, [host]), *found.get("hosts", ())]
        if path:
            raise SpecError(f"{url} has a path; write ssh://HOST, and use `mounts` for data there.")
        far = {name: value for name, value in settings.items() if name in ServerBackend.SETTINGS}
        self._hosts: dict[str, RemoteBackend] = {}
        for name in self._names or ["localhost"]:
            shell = Ssh(name, found.get("ssh_config"), found.get("python"))
            remote = RemoteBackend(
                home, shell, found.get("home", f"{FAR_HOME}/remote"), _SERVER, far
            )
            self._hosts[job_url("ssh", name, found)] = remote
        self._home, self._first = home, next(iter(self._hosts.values()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._first, name)

    def _each(self, ask: Callable[[RemoteBackend], T]) -> dict[str, T | Error]:
        if not self._names:
            raise SpecError("Name a host, as in ssh://gpu1, or list `hosts` in the target.")

        def answer(url: str) -> T | Error:
            if len(self._hosts) > 1 and time.monotonic() < _dead.get(url, (0,))[0]:
                return _dead[url][1]
            try:
                return ask(self._hosts[url])
            except Error as problem:
                if isinstance(problem, Unreachable):
                    _dead[url] = time.monotonic() + _PASSED_OVER, problem
                return problem

        if len(self._hosts) == 1:
            return {url: answer(url) for url in self._hosts}
        with ThreadPoolExecutor(len(self._hosts)) as threads:
            return dict(zip(self._hosts, threads.map(answer, self._hosts)))

    def _peers(self, urls: Iterable[str]) -> multi_host.Peers:
        names = dict(zip(self._hosts, self._names))
        return multi_host.Peers({names[url]: self._hosts[url] for url in urls})

    def offers(self, spec: JobSpec) -> list[Offer]:
        if spec.node_count == 1 and not spec.total_gpus:
            return self._offers(spec)
        one = replace(spec, gpus=gpus_each(spec, 1)) if spec.total_gpus else spec
        first, *others = parts = multi_host.choose(one, self._offers(one))
        options = {"nodes": len(parts), "gpus": first.gpus} if spec.total_gpus else {}
        if not others:
            return [first.offer._replace(options=options)]
        names = [dict(zip(self._hosts, self._names))[str(part.offer.url)] for part in parts]
        shares = (f" ({part.gpus[0]})" if spec.total_gpus else "" for part in parts)
        url = f"{first.offer.url}{'&' if '?' in str(first.offer.url) else '?'}"
        whole = first.offer._replace(
            place=", ".join(map("".join, zip(names, shares))),
            detail=parts,
            url=url + urllib.parse.urlencode({"hosts": ",".join(names[1:])}),
            options=options,
            shares_outputs=False,
            needs_watcher=True,
        )
        return [whole]

    def _offers(self, spec: JobSpec) -> list[Offer]:
        answers = self._each(lambda host: host.offers(spec)[0])
        problems = [answer for answer in answers.values() if isinstance(answer, Error)]
        if len(problems) == len(answers):
            worst = next((p for p in problems if not isinstance(p, Unsatisfiable)), problems[0])
            raise type(worst)(" ".join(dict.fromkeys(map(str, problems))))
        notes = [f"Passed over a host. {p}" for p in problems if isinstance(p, TargetError)]
        offers = [
            offer._replace(
                place=", ".join(filter(None, [name, offer.place])),
                notes=(*notes, *offer.notes),
                url=url,
            )
            for name, (url, offer) in zip(self._names, answers.items())
            if isinstance(offer, Offer)
        ]
        return sorted(offers, key=lambda offer: offer.waiting)

    def plan(self, jobs: Sequence[Record], offer: Offer) -> Request:
        first = offer if offer.url in self._hosts else offer.detail[0].offer
        return self._hosts[str(first.url)].plan(jobs, first)._replace(offer=offer)

    def start(
        self, request: Request, submit_context: SubmitContext, setup_resources: SetupResources
    ) -> None:
        offer = request.offer
        starter = self._hosts.get(str(offer.url)) or self._peers(p.offer.url for p in offer.detail)
        starter.start(request, submit_context, setup_resources)

    def observe(self, jobs: Sequence[str], *, waiting: bool = False) -> list[Presence]:
        if len(self._hosts) == 1:
            return self._first.observe(jobs, waiting=waiting)
        away, others = list(filter(self._home.is_away, jobs)), self._peers(self._hosts)
        seen = dict(zip(jobs, self._first.observe(jobs, waiting=waiting)))
        others.stop([job for job in away if not self._home.is_away(job)])
        seen |= others.explain([job for job in jobs if seen[job] == Waiting(FOR_OTHER_NODES)])
        return [seen[job] for job in jobs]

    def stop(self, jobs: Sequence[str]) -> None:
        self._first.stop(jobs)
        self._peers(self._hosts).stop(jobs)

    def release(self, job: str) -> None:
        self._first.release(job)
        self._peers(self._hosts).release(job)

    def garbage(self, without: Collection[str], say: Callable[[str], object]) -> Iterator[Garbage]:
        """A host's trouble is raised once the others have been heard."""
        answers = self._each(lambda host: list(host.garbage(without, say))).values()
        yield from (each for found in answers if isinstance(found, list) for each in found)
        if problems := [str(found) for found in answers if isinstance(found, Error)]:
            raise TargetError(" ".join(problems))

    def machines(self) -> list[Machine]:
        answers = self._each(lambda host: host.machines()[0]).values()
        return [
            Machine(name, problem=str(found))
            if isinstance(found, Error)
            else found._replace(name=name)
            for name, found in zip(self._names, answers)
        ]
