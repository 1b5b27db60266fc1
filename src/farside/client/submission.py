"""From options and a payload to stored, started jobs."""

from __future__ import annotations

import contextlib
import heapq
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from farside.backends import reconcile
from farside.backends.api import Backend, SetupResources
from farside.client.console import Relay, printable, say, terminals
from farside.client.handle import Handle
from farside.client.packing import pack, preview, repack
from farside.client.payload import Payload
from farside.client.placement import Placement
from farside.client.plan import Plan
from farside.model.attachments import RESUMED_INPUT
from farside.model.backoff import backoff
from farside.model.debug_log import debug
from farside.model.errors import Error, SpecError, TargetError, Unreachable
from farside.model.gpu_split import gpus_each
from farside.model.presence import Absent
from farside.model.record import Code, Record
from farside.model.spec import JobSpec, Options, merge_options
from farside.model.units import count_of
from farside.node.agent.outbox import Outbox, PendingNotification
from farside.node.runner.launch import SubmitContext
from farside.node.runner.rlimits import own_rlimits
from farside.pack.snapshot import PackedCode
from farside.state.files import Damaged, read_bytes
from farside.state.gc_lock import submitting
from farside.state.home import Home
from farside.state.job_folder import ARGUMENTS, FUNCTION, RECORD, TEMPLATE_FUNCTION, TRIAL_TEMPLATE
from farside.state.job_index import Chunks, JobStore, new_id

Draft = tuple[Record, dict[str, Chunks], dict[str, str]]  # With its files, and those to link.

_STOPPING = 300.0  # Seconds for which the jobs of a failed submit may take to stop.
_LARGEST_BATCH = 64


_said: set[str] = set()


def _say_once(*notes: str) -> None:
    for note in notes:
        if note not in _said:
            _said.add(note)
            Relay().say(note)


def _umask() -> int:
    _, told, rest = read_bytes("/proc/self/status").partition(b"Umask:")
    if told:  # Asking the other way changes it for a moment, for every thread.
        return int(rest.split()[0], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def _check_preload(spec: JobSpec) -> None:
    for module in spec.named_preloads:
        if find_spec(module.partition(".")[0]) is None:
            raise SpecError(f"preload: there is no module {module!r}; install it, or leave it out.")


def _check_script(command: Sequence[str], at: Placement) -> None:
    """Before a machine is paid for to find that out. A sweep fills in `{name}` later."""
    program, script = [*command[:2], "", ""][:2]
    plain = os.path.basename(program).startswith("python") and script.endswith(".py")
    elsewhere = at.spec.inputs or at.spec.mounts or os.path.isabs(script) or "{" in script
    if plain and not elsewhere and not os.path.exists(path := os.path.join(at.cwd, script)):
        raise SpecError(f"There is no script {path}; check its name, and `workdir`.")


@contextlib.contextmanager
def _still_submitting(home: Home, jobs: Sequence[Record]) -> Iterator[None]:
    """Keeps other clients from taking a slow submit for one that died."""

    def touch() -> None:
        while not over.wait(2 + len(jobs) / 1000):
            for job in jobs:
                with contextlib.suppress(OSError):
                    os.utime(home.job(job.id) / RECORD)

    over = threading.Event()
    threading.Thread(target=touch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _wait_until_gone(backend: Backend[Any], jobs: list[str]) -> bool:
    """False if some job that was told to stop is still there after a long time."""
    for _ in backoff(first=0.02, longest=5, deadline=_STOPPING):
        if all(isinstance(seen, Absent) for seen in backend.reconcile(jobs)):
            return True
    return False


class Submission:
    def __init__(self, placement: Placement) -> None:
        self._at = placement
        self.home = placement.home

    def _record(self, payload: Payload, frozen: PackedCode) -> Record:
        if self._at.offer.price:
            _check_script(payload.commands[0] or (), self._at)
        call = payload.call(frozen, self._at.spec) if payload.call else None
        if call and self._at.recipients:
            from farside.client.notify_urls import without_urls

            call = call._replace(argv=without_urls(call.argv, self._at.recipients))
        return Record(
            id=new_id(),
            name=self._at.spec.name or printable(payload.name),
            target=self._at.target.name,
            url=self._at.url_of(self._at.offer),
            submitted=time.time(),
            options=self._at.options,
            cwd=self._at.cwd,
            code=frozen.code,
            command=payload.commands[0],
            call=call,
        )

    def plan(self, payload: Payload) -> Plan:
        record = self._record(payload, PackedCode(Code(self._at.cwd, "")))
        request = self._at.backend.plan([record], self._at.offer)
        return Plan(record, request, preview(self._at, payload.references))

    def drafts(
        self, payload: Payload, group: str | None = None, parallel: int | None = None
    ) -> list[Draft]:
        """Freeze the code, and give each job its id. Nothing is queued yet."""
        _check_preload(self._at.spec)
        with self.storing():
            frozen = pack(self._at, payload.references)
        _say_once(*payload.notes, *frozen.notes)
        if parallel and parallel < len(payload.own) and self._at.backend.capabilities.needs_watcher:
            _say_once(reconcile.NOTE)
        first = replace(self._record(payload, frozen), group=group, parallel=parallel)
        links = {name: self.home.job(first.id) / name for name in payload.shared}
        places = self.spread(len(payload.own), parallel)
        return [
            (replace(first, **next(places)), {**payload.shared, **payload.own[0]}, {}),
            *(
                (replace(first, id=new_id(), command=command, **next(places)), own, links)
                for command, own in zip(payload.commands[1:], payload.own[1:])
            ),
        ]

    def spread(self, count: int, parallel: int | None) -> Iterator[dict[str, Any]]:
        """For each job the offer that would reach it soonest, and its share of `parallel`."""
        offers = self._at.offers
        if parallel:  # Each machine counts only its own, so a group that grows must keep to one.
            offers = offers[:parallel] if count > 1 else [min(offers, key=self._at.url_of)]
        line = [(offer.waiting, number) for number, offer in enumerate(offers)]
        while True:
            waiting, number = line[0]
            heapq.heapreplace(line, (waiting + 1 / offers[number].capacity, number))
            share = parallel and (parallel + len(offers) - 1 - number) // len(offers)
            yield {"url": self._at.url_of(offers[number]), "parallel": share}

    def redraft(self, old: Record, place: dict[str, Any]) -> Draft:
        """A new job with an old one's command or call, and its code as it was then."""
        with self.storing():
            frozen = repack(self._at, old)
        _say_once(*frozen.notes)
        names = [FUNCTION, ARGUMENTS] if old.call else []
        names += [
            n
            for n in (TRIAL_TEMPLATE, TEMPLATE_FUNCTION)
            if os.path.exists(self.home.job(old.id) / n)
        ]
        record = replace(
            old,
            id=new_id(),
            name=self._at.spec.name or old.name,
            target=self._at.target.name,
            options=self._at.options,
            cwd=self._at.cwd,
            code=frozen.code,
            **place,
        )
        return record, {}, {name: self.home.job(old.id) / name for name in names}

    def start(self, drafts: Iterable[Draft], *, watched: bool = False) -> list[Handle]:
        """Store and queue the jobs: all of them, or after an error or Ctrl-C none.

        A `watched` job is given a terminal for each stream of this process that is one.
        """
        _say_once(*self._at.offer.notes)
        if not watched:
            _say_once(*self._at.offer.detached_notes)
        streams = terminals() if watched else {}
        submit_context = SubmitContext(
            self._at.environment, _umask(), own_rlimits(), watched, streams
        )._replace(recipients=self._at.recipients)
        store, records, started = JobStore(self.home), list[Record](), 0
        relay, in_batches = Relay(), not self._at.offer.all_at_once

        def hand_over() -> None:
            nonlocal started
            batch, started = records[started:], len(records)
            capabilities = self._at.backend.capabilities
            needs_watcher = self._at.offer.needs_watcher or capabilities.needs_watcher
            if batch and (needs_watcher or self._at.recipients):  # First, in case we are killed.
                self._watch(batch)
            for offer in self._at.offers:
                if jobs := [job for job in batch if job.url == self._at.url_of(offer)]:
                    debug(f"starting {count_of(len(jobs), 'job')} from {jobs[0].id}: {offer.place}")
                    request = self._at.backend.plan(jobs, offer)
                    self._at.backend.start(
                        request, submit_context, self._setup_resources(jobs[0], relay)
                    )
            relay.end_progress()

        try:
            slow = self._at.offer.destination.far
            with (
                self.storing(),
                _still_submitting(self.home, records) if slow else contextlib.nullcontext(),
            ):
                for record, files, links in drafts:
                    records.append(replace(record, submitted=time.time()))
                    if not store.exists(record.id):  # Else a submit that was cut off is repeated.
                        store.add(records[-1], files, links)
                    # Small batches first, so that work begins while the rest is stored.
                    if in_batches and len(records) - started > min(started, _LARGEST_BATCH):
                        hand_over()
                hand_over()
        except BaseException:
            self._withdraw([Handle(self.home, record) for record in records], started, store.remove)
            raise
        return [Handle(self.home, record) for record in records]

    def _watch(self, jobs: Sequence[Record]) -> None:
        from farside.client.watcher import watch_jobs

        # It needs what leads to the target, which a job's own secret may also be.
        unneeded = {name for name in self._at.spec.secrets if not name.startswith("AWS_")}
        kept = {n: value for n, value in self._at.exported.items() if n not in unneeded}
        for job in jobs if self._at.backend.capabilities.needs_watcher else ():
            if recipients := self._at.recipients:  # For a pod or machine that vanishes.
                Outbox.of_watcher(self.home).put(job.id, PendingNotification(recipients))
        watch_jobs(self.home, [job.id for job in jobs], kept)

    def _setup_resources(self, job: Record, relay: Relay) -> SetupResources:
        setup_resources = SetupResources(progress=relay.progress, say=relay.say)
        if job.code.environment or job.spec.inputs or job.spec.notify:
            from farside.pack.indexes import user_indexes

            setup_resources = setup_resources._replace(indexes=user_indexes(self._at.environment))
        to = self._at.offer.destination
        if (job.code.environment or to.other_python) and not to.far:
            from farside.pack.runtime_bundle import runtime_bundle

            setup_resources = setup_resources._replace(runtime_bundle=runtime_bundle(self.home))
        return setup_resources

    def _withdraw(self, handles: list[Handle], sent: int, remove: Callable[[str], None]) -> None:
        """A job that its target may have, and that cannot be taken back, stays on record."""
        stuck: list[str] = []
        for backend in {handle.backend for handle in handles[:sent]}:
            jobs = [handle.id for handle in handles[:sent] if handle.backend is backend]
            try:
                backend.stop(jobs)
                if not _wait_until_gone(backend, jobs):
                    stuck += jobs
                    continue
                for job in jobs:
                    backend.release(job)
            except (Error, OSError) as problem:
                unheard = isinstance(problem, (Damaged, OSError)) and self._at.offer.destination.far
                if unheard or isinstance(problem, Unreachable):
                    stuck += jobs
        for handle in (handle for handle in handles if handle.id not in stuck):
            with contextlib.suppress(OSError):
                remove(handle.id)
        if stuck:
            say(f"{count_of(len(stuck), 'job')} may have been queued; `farside ls` will show.")

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            raise TargetError(
                f"The job could not be stored in {self.home.path}: {problem}. "
                "Make room there, or set FARSIDE_HOME to a folder that you can write to."
            ) from problem


def as_asked(job: Record) -> Options:
    """The options for another like it, less what its placement settled."""
    spec = job.spec
    asked = {**job.options, "on": (job.target,), "workdir": job.cwd, "after": None}
    if spec.total_gpus:  # They are split afresh.
        asked.update(nodes=None, gpus=gpus_each(spec, 1))
    if RESUMED_INPUT in spec.inputs:
        asked["inputs"] = {
            name: source for name, source in spec.inputs.items() if name != RESUMED_INPUT
        }
    return asked


def rerun(old: Sequence[Handle], overrides: Options, *, watched: bool = False) -> list[Handle]:
    """Submit jobs again, with the environment of this process. They share their options."""
    if not old:
        return []
    first = old[0].record
    spec, asked = first.spec, dict(as_asked(first))
    changed = [name for name in overrides if not name.startswith(("name", "labels", "notify"))]
    if changed and os.path.exists(old[0].home.job(first.id) / TRIAL_TEMPLATE):
        raise SpecError(
            f"{changed[0]}: a sweep is run again from its start and as it was, but for its "
            "driver's `name`, `labels` and `notify`; start a new sweep to change more."
        )
    if spec.notify and "notify" not in overrides:
        from farside.client.notify_urls import for_rerun

        asked["notify"] = for_rerun(spec.notify)
    if JobStore(old[0].home).exists(spec.labels.get("sweep", "")):  # It must not go with that.
        asked["labels"] = {name: v for name, v in spec.labels.items() if name != "sweep"}
    with submitting(old[0].home):
        submission = Submission(Placement(merge_options(asked, overrides), old[0].home))
        places = submission.spread(len(old), first.parallel)
        drafts = [submission.redraft(handle.record, place) for handle, place in zip(old, places)]
        return submission.start(drafts, watched=watched)
