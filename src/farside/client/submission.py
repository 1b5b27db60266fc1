"""From options and a payload to stored, started jobs."""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from farside.agent.home import Home
from farside.backends.seam import Backend, Offer
from farside.client.console import printable, say
from farside.client.handle import Handle
from farside.client.job import find_id
from farside.client.payload import Payload
from farside.client.plan import Plan
from farside.client.targets import Target, current_home, find_targets
from farside.model.errors import Error, SpecError, TargetError, Unsatisfiable
from farside.model.record import Code, Record
from farside.model.spec import JobSpec, Options, merge_options, spec_of
from farside.pack.snapshot import Frozen, freeze
from farside.runner.files import read_bytes
from farside.runner.folder import ARGUMENTS, FUNCTION
from farside.runner.launch import Surroundings, outer_environment
from farside.stores.jobs import Chunks, JobStore, new_id

Terminals = Mapping[str, Sequence[int]]
Draft = tuple[Record, dict[str, Chunks], dict[str, str]]  # With its files, and those to link.

_RLIMITS = ("RLIMIT_NOFILE", "RLIMIT_STACK", "RLIMIT_CORE")
_LARGEST_BATCH = 64


@cache
def _say_once(note: str) -> None:
    say(note)


def _umask() -> int:
    _, told, rest = read_bytes("/proc/self/status").partition(b"Umask:")
    if told:  # Asking the other way changes it for a moment, for every thread.
        return int(rest.split()[0], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def _working_directory(spec: JobSpec) -> str:
    folder = os.path.realpath(os.path.expanduser(spec.workdir or "."))
    if not os.path.isdir(folder):
        raise SpecError(f"workdir: there is no folder {folder}; create it first.")
    return folder


def _check_secrets(spec: JobSpec, environment: Mapping[str, str]) -> None:
    for name in spec.secrets:
        if name in spec.env:
            raise SpecError(
                f"secrets: {name} is also in `env`, which is stored; take it out there."
            )
        if name not in environment:
            raise SpecError(f"secrets: {name} is not set here; export it before you submit.")


def _check_preload(spec: JobSpec, frozen: Frozen) -> None:
    from importlib.util import find_spec

    for module in () if isinstance(spec.preload, bool) else spec.preload:
        top = module.partition(".")[0]
        if top in frozen.modules:
            raise SpecError(
                f"preload: {module} is the project's own code, which each job gets as it was at "
                "submit. Name the libraries that it imports instead."
            )
        if find_spec(top) is None:
            raise SpecError(f"preload: there is no module {module!r}; install it, or leave it out.")


class Submission:
    """Options that have been checked against a target, which has a place for them."""

    def __init__(self, options: Options, home: Home | None = None, *, many: bool = False) -> None:
        self.home = home or current_home()
        # One of many jobs that each took the whole machine for theirs would crowd it.
        base = {"cpus": 1} if many else {}
        self._target, self._backend, merged, self._offer = self._place(base, options)
        if after := merged.get("after"):
            merged["after"] = [find_id(self.home, reference) for reference in after]
        self._options = {name: value for name, value in merged.items() if value is not None}
        self._spec = spec_of(self._options)
        self._environment = outer_environment()
        if "FARSIDE_HOME" in self._environment:  # A relative one must survive `workdir`.
            self._environment["FARSIDE_HOME"] = self.home.path
        _check_secrets(self._spec, self._environment)
        self.cwd = _working_directory(self._spec)

    def _place(
        self, base: Options, options: Options
    ) -> tuple[Target, Backend, dict[str, Any], Offer]:
        """The first target on which the job could ever fit."""
        refusals = []
        targets = find_targets(options.get("on"))
        for target in targets:
            backend, merged = (
                target.backend(self.home),
                merge_options(base, target.defaults, options),
            )
            try:
                return target, backend, merged, backend.offers(spec_of(merged))[0]
            except Unsatisfiable as refusal:
                refusals.append(f"{target.name}: {refusal}" if len(targets) > 1 else str(refusal))
        raise Unsatisfiable(" ".join(refusals))

    def _record(self, payload: Payload, frozen: Frozen) -> Record:
        return Record(
            id=new_id(),
            name=self._spec.name or printable(payload.name),
            target=self._target.name,
            url=self._target.url,
            submitted=time.time(),
            options=self._options,
            cwd=self.cwd,
            code=frozen.code,
            command=payload.commands[0],
            call=payload.call(frozen) if payload.call else None,
        )

    def plan(self, payload: Payload) -> Plan:
        record = self._record(payload, Frozen(Code(self.cwd, ""), [], set(), False))
        return Plan(record, self._backend.plan([record], self._offer))

    def drafts(
        self, payload: Payload, group: str | None = None, parallel: int | None = None
    ) -> list[Draft]:
        """Freeze the code, and give each job its id. Nothing is queued yet."""
        with self._storing():
            frozen = freeze(self.home, self.cwd, payload.leads)
        _check_preload(self._spec, frozen)
        first = replace(self._record(payload, frozen), group=group, parallel=parallel)
        links = {name: self.home.job(first.id) / name for name in payload.shared}
        return [
            (first, {**payload.shared, **payload.own[0]}, {}),
            *(
                (replace(first, id=new_id(), command=command), own, links)
                for command, own in zip(payload.commands[1:], payload.own[1:])
            ),
        ]

    def redraft(self, old: Record) -> Draft:
        """A new job with an old one's command or call, and its code as it was then."""
        names = (FUNCTION, ARGUMENTS) if old.call else ()
        record = replace(
            old,
            id=new_id(),
            name=self._spec.name or old.name,
            target=self._target.name,
            url=self._target.url,
            options=self._options,
            cwd=self.cwd,
        )
        return record, {}, {name: self.home.job(old.id) / name for name in names}

    def start(self, drafts: Iterable[Draft], terminals: Terminals | None = None) -> list[Handle]:
        """Store and queue the jobs: all of them, or after an error or Ctrl-C none."""
        for note in self._offer.notes:
            _say_once(note)
        rlimits = {name: resource.getrlimit(getattr(resource, name))[0] for name in _RLIMITS}
        surroundings = Surroundings(self._environment, _umask(), rlimits, terminals or {})
        store, records, started = JobStore(self.home), list[Record](), 0

        def hand_over() -> None:
            nonlocal started
            batch, started = records[started:], len(records)
            if batch:
                self._backend.start(self._backend.plan(batch, self._offer), surroundings)

        try:
            with self._storing():
                for record, files, links in drafts:
                    records.append(replace(record, submitted=time.time()))
                    store.add(records[-1], files, links)
                    # Small batches first, so that work begins while the rest is stored.
                    if len(records) - started > min(started, _LARGEST_BATCH):
                        hand_over()
                hand_over()
        except BaseException:
            self._withdraw([record.id for record in records], store.remove)
            raise
        return [Handle(self.home, record) for record in records]

    def _withdraw(self, jobs: list[str], remove: Callable[[str], None]) -> None:
        with contextlib.suppress(Error, OSError):
            self._backend.stop(jobs)
            while set(jobs) & set(self._backend.owned()):
                time.sleep(0.02)
        for job in jobs:
            with contextlib.suppress(Error, OSError):
                self._backend.release(job)
                remove(job)

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            raise TargetError(
                f"The job could not be stored in {self.home.path}: {problem}. "
                "Make room there, or set FARSIDE_HOME to a folder that you can write to."
            ) from problem


def rerun(
    old: Sequence[Handle], overrides: Options, terminals: Terminals | None = None
) -> list[Handle]:
    """Submit jobs again, with the environment of this process. They share their options."""
    if not old:
        return []
    first = old[0].record
    options = merge_options(first.options, {"on": (first.target,), "workdir": first.cwd}, overrides)
    submission = Submission(options, old[0].home)
    return submission.start([submission.redraft(handle.record) for handle in old], terminals)
