"""Turns a placement and a payload into stored, started jobs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from farside.backends.api import WATCHER_NOTE, SetupResources
from farside.client import held
from farside.client.console import Relay, printable, terminals
from farside.client.handle import Handle
from farside.client.packing import pack, preview, repack
from farside.client.payload import Payload
from farside.client.placement import Placement
from farside.client.plan import Plan
from farside.client.spreading import JobDestination, spread
from farside.client.targets import not_stored
from farside.client.touching import touching
from farside.client.upstream import mark_as_arguments, with_new_jobs
from farside.client.withdrawal import withdraw
from farside.model.attachments import inputs_to_stage
from farside.model.brief import Describer
from farside.model.credentials import Secrets
from farside.model.debug_log import debug
from farside.model.errors import SpecError
from farside.model.record import Code, Record
from farside.model.spec import JobSpec
from farside.model.units import count_of
from farside.node.runner.launch import SubmitContext
from farside.node.runner.rlimits import own_rlimits
from farside.pack.git_state import git_of
from farside.pack.snapshot import PackedCode
from farside.state.files import read_bytes
from farside.state.home import Home
from farside.state.job_folder import RECORD, TEMPLATE_FUNCTION, TRIAL_TEMPLATE
from farside.state.job_index import Chunks, JobStore, new_id

# A job that is ready to be stored: its record, the contents of its files by their names, and by
# name the paths of other jobs' files that it links to.
JobDraft = tuple[Record, dict[str, Chunks], dict[str, str]]

_LARGEST_BATCH = 64  # A batch is handed over as soon as it has more jobs than this.
_TOUCH_PAUSE = 2  # Seconds between two signs of life of a slow submit.
_TOUCH_PAUSE_PER_JOB = 0.001

_notes_shown: set[str] = set()


def say_once(*notes: str) -> None:
    """Show those notes that this process has not shown yet."""
    for note in notes:
        if note not in _notes_shown:
            _notes_shown.add(note)
            Relay().say(note)


def _umask() -> int:
    _, found, rest = read_bytes("/proc/self/status").partition(b"Umask:")
    if found:  # Asking the other way changes it for a moment, for every thread.
        return int(rest.split()[0], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _check_preload(spec: JobSpec) -> None:
    for module in spec.named_preloads:
        if find_spec(module.partition(".")[0]) is None:
            raise SpecError(f"preload: there is no module {module!r}; install it, or leave it out.")


def _check_script(command: Sequence[str], placement: Placement) -> None:
    """Refuse `python SCRIPT.py` with no such script, before a machine is paid to find out."""
    if len(command) < 2:
        return
    program, script = command[:2]
    if not (os.path.basename(program).startswith("python") and script.endswith(".py")):
        return
    may_be_only_there = placement.spec.inputs or placement.spec.mounts or os.path.isabs(script)
    has_placeholder = "{" in script  # A sweep fills in `{name}` later.
    if may_be_only_there or has_placeholder:
        return
    path = os.path.join(placement.cwd, script)
    if not os.path.exists(path):
        raise SpecError(f"There is no script {path}; check its name, and `workdir`.")


def _by_staged_inputs(jobs: Iterable[Record]) -> Iterable[list[Record]]:
    """Part some jobs by what must be sent for them. The items of a map may differ in that."""
    parts: dict[tuple[str, ...], list[Record]] = {}
    for job in jobs:
        parts.setdefault(tuple(inputs_to_stage(job.options.get("inputs", {}))), []).append(job)
    return parts.values()


def _touching_records(
    home: Home, jobs: Sequence[Record]
) -> contextlib.AbstractContextManager[None]:
    """Touch some jobs' records now and then, so that no client takes a slow submit for a dead one.

    `jobs` may grow meanwhile.
    """
    return touching(
        paths=lambda: [home.job(job.id) / RECORD for job in jobs],
        pause=lambda: _TOUCH_PAUSE + len(jobs) * _TOUCH_PAUSE_PER_JOB,
    )


class Submission:
    """One submit of some jobs that share a placement: `drafts` makes them, and `start` queues."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.home = placement.home

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Turn a failure to write in the state folder into an error that says what to do."""
        try:
            yield
        except OSError as problem:
            raise not_stored(self.home, problem) from problem

    # Making the jobs.

    def plan(self, payload: Payload) -> Plan:
        """What a submit of the payload's first job would create. Nothing is packed or stored."""
        placement = self._placement
        no_code = PackedCode(Code(root=placement.cwd, snapshot=""))
        record = self._first_record(payload, no_code)
        request = placement.backend.plan([record], placement.offer)
        return Plan(record, request, preview(placement, payload.references))

    def drafts(
        self,
        payload: Payload,
        group: str | None = None,
        parallel: int | None = None,
        *,
        ids: Sequence[str] = (),
    ) -> list[JobDraft]:
        """Freeze the code, and give each job one of `ids` or a new one. Nothing is queued yet."""
        placement = self._placement
        count = len(payload.own_files)
        ids = ids or [new_id() for _ in range(count)]
        _check_preload(placement.spec)
        with self.storing():
            packed = pack(placement, payload.references)
        say_once(*payload.notes, *packed.notes)
        capabilities = placement.backend.capabilities
        needs_this_computer = capabilities.needs_watcher and not capabilities.explains_holds
        if parallel and parallel < count and needs_this_computer:
            say_once(WATCHER_NOTE)

        first = self._first_record(payload, packed)
        destination, *other_destinations = spread(placement, count, parallel)
        first = replace(
            first,
            id=ids[0],
            group=group,
            url=destination.url,
            parallel=destination.parallel,
            git=git_of(self.home, packed.code),
        )
        # The first job holds the files that all share, and the others link to those.
        drafts: list[JobDraft] = [(first, {**payload.shared_files, **payload.own_files[0]}, {})]
        links = {name: self.home.job(first.id) / name for name in payload.shared_files}
        for index, destination in enumerate(other_destinations, start=1):
            record = replace(
                first,
                id=ids[index],
                command=payload.commands[index],
                params=self.params(payload.arguments[index]),
                secrets_in_command=self._secrets_in(payload.commands[index]),
                url=destination.url,
                parallel=destination.parallel,
            )
            drafts.append((record, payload.own_files[index], links))
        if payload.upstream:
            mark_as_arguments(self.home, {job for own in payload.upstream for job in own})
        if payload.upstream and count > 1:
            records = placement.with_own_values([draft[0] for draft in drafts], payload.upstream)
            drafts = [(record, *draft[1:]) for record, draft in zip(records, drafts)]
        return drafts

    def _first_record(self, payload: Payload, packed: PackedCode) -> Record:
        """The record of the payload's first job. Those of the others are made from it."""
        placement = self._placement
        command = payload.commands[0]
        if placement.offer.price and command:
            _check_script(command, placement)
        call = payload.make_call(packed, placement.spec) if payload.make_call else None
        if call and placement.recipients:
            from farside.client.notify_urls import without_urls

            call = call._replace(argv=without_urls(call.argv, placement.recipients))
        return Record(
            id=new_id(),
            name=placement.spec.name or printable(payload.name),
            target=placement.target.name,
            url=placement.url_of(placement.offer),
            submitted=time.time(),
            options=placement.options,
            cwd=placement.cwd,
            code=packed.code,
            command=command,
            call=call,
            target_has_gpus=placement.offer.has_gpus,
            params=self.params(payload.arguments[0]),
            secrets_in_command=self._secrets_in(command),
            external=placement.external,
            group_inputs=placement.group_inputs,
        )

    def params(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A job's arguments as its record has them: as brief, plain data, with no secret."""
        return Describer(self._secrets).arguments(arguments)

    def _secrets_in(self, command: Sequence[str] | None) -> list[str]:
        return self._secrets.found_in("\0".join(command or ()))

    @cached_property
    def _secrets(self) -> Secrets:
        placement = self._placement
        named = [placement.environment[name] for name in placement.spec.secrets]
        if placement.recipients:
            named += [url for _, url in placement.recipients["urls"]]
        return Secrets(named, placement.environment)

    def redraft(self, old: Record, destination: JobDestination) -> JobDraft:
        """A new job with an old one's command or call, and its code as it was then."""
        placement = self._placement
        with self.storing():
            packed = repack(placement, old)
        say_once(*packed.notes)

        old_folder = self.home.job(old.id)
        linked_names = old_folder.pickle_files() if old.call else []
        for name in (TRIAL_TEMPLATE, TEMPLATE_FUNCTION):
            if os.path.exists(old_folder / name):
                linked_names.append(name)
        has_old_code = packed.code.snapshot == old.code.snapshot
        record = replace(
            old,
            id=new_id(),
            name=placement.spec.name or old.name,
            target=placement.target.name,
            url=destination.url,
            options=placement.options,
            cwd=placement.cwd,
            code=packed.code,
            params=with_new_jobs(old.params, old.spec.inputs, placement.named_inputs),
            git=old.git if has_old_code else git_of(self.home, packed.code),
            parallel=destination.parallel,
            target_has_gpus=placement.offer.has_gpus,
            external=placement.external,
            group_inputs=[*old.group_inputs, *placement.group_inputs],
        )
        return record, {}, {name: old_folder / name for name in linked_names}

    # Starting them.

    def start(self, drafts: Iterable[JobDraft], *, watched: bool = False) -> list[Handle]:
        """Store and queue the jobs: all of them, or after an error or Ctrl-C none.

        A `watched` job is given a terminal for each stream of this process that is one.
        """
        offer = self._placement.offer
        say_once(*offer.notes)
        if not watched:
            say_once(*self._detached_notes())
        submit_context = self._submit_context(watched=watched)
        store = JobStore(self.home)
        relay = Relay()
        records: list[Record] = []
        sent = 0  # How many of the records the target may have.

        def hand_over_the_rest() -> None:
            nonlocal sent
            batch = records[sent:]
            sent = len(records)  # First, since a hand-over that fails may still have reached it.
            self._hand_over(batch, submit_context, relay)

        try:
            with self.storing(), contextlib.ExitStack() as stack:
                if offer.destination.far:
                    stack.enter_context(_touching_records(self.home, records))
                for drafted, files, links in drafts:
                    record = replace(drafted, submitted=time.time())
                    records.append(record)
                    if not store.exists(record.id):  # Else a submit that was cut off is repeated.
                        store.add(record, files, links)
                    # Small batches first, so that work begins while the rest is stored.
                    is_batch_full = len(records) - sent > min(sent, _LARGEST_BATCH)
                    if is_batch_full and not offer.all_at_once:
                        hand_over_the_rest()
                hand_over_the_rest()
        except BaseException:
            self._withdraw([Handle(self.home, record) for record in records], sent, store.remove)
            raise
        return [Handle(self.home, record) for record in records]

    def _detached_notes(self) -> Sequence[str]:
        """What to know before this computer is closed."""
        placement = self._placement
        notes = placement.offer.detached_notes
        if not placement.external or placement.backend.capabilities.is_this_machine:
            return notes
        others = [note for note in notes if note != WATCHER_NOTE]
        return [held.NOTE.format(target=placement.target.name), *others]

    def _submit_context(self, *, watched: bool) -> SubmitContext:
        return SubmitContext(
            environment=self._placement.environment,
            umask=_umask(),
            rlimits=own_rlimits(),
            watched=watched,
            terminals=terminals() if watched else {},
            recipients=self._placement.recipients,
        )

    def _hand_over(
        self, batch: Sequence[Record], submit_context: SubmitContext, relay: Relay
    ) -> None:
        """Give some stored jobs to the target, in one request for each of its machines."""
        placement = self._placement
        backend = placement.backend
        needs_watcher = placement.offer.needs_watcher or backend.capabilities.needs_watcher
        # These come first, in case this process is killed.
        if batch and (needs_watcher or placement.recipients):
            self._watch(batch)
        if held_ids := [job.id for job in batch if job.external]:
            held.hold(self.home, held_ids)
            self._watch([])
        for offer in placement.offers:
            url = placement.url_of(offer)
            for jobs in _by_staged_inputs(job for job in batch if job.url == url):
                debug(f"starting {count_of(len(jobs), 'job')} from {jobs[0].id}: {offer.place}")
                request = backend.plan(jobs, offer)
                backend.start(request, submit_context, self._setup_resources(jobs[0], relay))
        relay.end_progress()

    def _watch(self, jobs: Sequence[Record]) -> None:
        """Have the watcher look after some jobs. It does not get their secrets."""
        from farside.client.watcher import watch_jobs, without_secrets

        placement = self._placement
        environment = without_secrets(placement.exported, placement.spec.secrets)
        if placement.recipients and placement.backend.capabilities.needs_watcher:
            from farside.node.agent.outbox import Outbox, PendingNotification

            outbox = Outbox.of_watcher(self.home)
            for job in jobs:  # It sends these for a pod or machine that vanishes.
                outbox.put(job.id, PendingNotification(placement.recipients))
        watch_jobs(self.home, [job.id for job in jobs], environment)

    def _setup_resources(self, job: Record, relay: Relay) -> SetupResources:
        """What the target needs from this machine to set a job up."""
        resources = SetupResources(
            progress=relay.progress,
            say=relay.say,
            has_other_targets=self._placement.has_other_targets,
        )
        may_install_packages = job.code.environment or job.spec.inputs or job.spec.notify
        if may_install_packages:
            from farside.pack.indexes import user_indexes

            resources = resources._replace(indexes=user_indexes(self._placement.environment))
        destination = self._placement.offer.destination
        lacks_farside = job.code.environment or destination.other_python
        if lacks_farside and not destination.far:  # A far one is sent a bundle of its own.
            from farside.pack.runtime_bundle import runtime_bundle

            resources = resources._replace(runtime_bundle=runtime_bundle(self.home))
        return resources

    def _withdraw(self, handles: list[Handle], sent: int, remove: Callable[[str], None]) -> None:
        """Take back the jobs of a failed submit. It is called while the error is being handled."""
        withdraw(handles, sent=sent, remove=remove, is_far=self._placement.offer.destination.far)
