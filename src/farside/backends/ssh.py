"""Shared servers, over SSH: one, or the least busy of several."""

from __future__ import annotations

import time
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from farside.agent.home import Home
from farside.backends.remote import Remote
from farside.backends.seam import Machine, Offer, Request, Supplies
from farside.backends.server import Server
from farside.backends.settings import parse_settings
from farside.backends.shells import Ssh
from farside.model.errors import Error, SpecError, TargetError, Unreachable, Unsatisfiable
from farside.model.record import Record
from farside.model.spec import JobSpec
from farside.model.text import items, text
from farside.runner.launch import Surroundings

T = TypeVar("T")

FAR_HOME = "~/.local/state/farside"
# What it takes to reach a job again, and so is kept in its URL.
WAY_THERE = {"ssh_config": text, "home": text, "python": text}
_SERVER = f"{Server.__module__}:{Server.__name__}"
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


class SshTarget(Remote):
    """As the backend of a stored job it has one host, and is that host's `Remote`."""

    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        host, path, settings = split_url(url, settings)
        own = {**WAY_THERE, "hosts": lambda value: list(map(text, items(value)))}
        found = parse_settings("An ssh target", {**Server.SETTINGS, **own}, settings)
        self._names = [*filter(None, [host]), *found.get("hosts", ())]
        if path:
            raise SpecError(f"{url} has a path; write ssh://HOST, and use `mounts` for data there.")
        far = {name: value for name, value in settings.items() if name in Server.SETTINGS}
        self._hosts: dict[str, Remote] = {}
        for name in self._names or ["localhost"]:
            shell = Ssh(name, found.get("ssh_config"), found.get("python"))
            way = home, shell, found.get("home", f"{FAR_HOME}/remote"), _SERVER, far
            if not self._hosts:
                super().__init__(*way)
            self._hosts[job_url("ssh", name, found)] = Remote(*way)

    def _each(self, ask: Callable[[Remote], T]) -> dict[str, T | Error]:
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

    def offers(self, spec: JobSpec) -> list[Offer]:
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
        return self._hosts[str(offer.url)].plan(jobs, offer)

    def start(self, request: Request, surroundings: Surroundings, supplies: Supplies) -> None:
        self._hosts[str(request.offer.url)].start(request, surroundings, supplies)

    def machines(self) -> list[Machine]:
        answers = self._each(lambda host: host.machines()[0]).values()
        return [
            Machine(name, problem=str(found))
            if isinstance(found, Error)
            else found._replace(name=name)
            for name, found in zip(self._names, answers)
        ]
