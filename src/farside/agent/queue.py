"""Takes each job from its ticket to its end. Its state is on disk, so any agent can go on."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import time
import traceback
from collections.abc import Callable, Iterator

from farside.agent.admission import Admission, Share
from farside.agent.entry import Entry
from farside.agent.gpus import Gpu
from farside.agent.home import Home
from farside.agent.interpreters import Interpreters
from farside.agent.link import connect, listen
from farside.agent.orphans import kill_orphans
from farside.agent.stagers import Stagers
from farside.agent.ticket import Ticket
from farside.model.retry import retry_with
from farside.model.spec import Options
from farside.model.status import State, Status
from farside.runner import endings
from farside.runner.files import append, discard, read_bytes
from farside.runner.folder import AGENT_EVENTS, CANCEL, IMPORTED, JobFolder, Progress, in_attempt

_POLLING = 0.5


class Queue:
    def __init__(
        self,
        home: Home,
        interpreters: Interpreters,
        selector: selectors.BaseSelector,
        changed: Callable[[str], None],
    ) -> None:
        self._home = home
        self._selector = selector
        self._changed = changed
        self._admission = Admission()
        self._dependents: dict[str, set[str]] = {}
        self._lenders: dict[str, set[str]] = {}  # Running jobs, and the jobs they wait for.
        self._ended: list[str] = []  # Whose dependents have yet to hear of it.
        self._jobs: dict[str, Entry] = {}
        self._interpreters = interpreters
        self._stagers = Stagers(home, selector, self._staged)

    def __len__(self) -> int:
        return len(self._jobs)

    def accept(self, ids: list[str]) -> None:
        """Take up tickets: new ones, or those that an earlier agent left."""
        new = []
        for id in ids:
            if id not in self._jobs and os.path.exists(self._home.ticket(id)):
                with self._isolated(id):
                    ticket, folder = Ticket.read(self._home.ticket(id)), self._home.job(id)
                    parent, watched = ticket.parent, ticket.surroundings.watched
                    watcher = parent if watched else None
                    job = Entry(
                        folder.record(),
                        folder,
                        ticket.arrived,
                        ticket.pool,
                        parent,
                        watcher,
                        ticket.staging,
                    )
                    self._jobs[id] = job
                    new.append(job)
        for job in sorted(new, key=lambda job: job.arrived):
            with self._isolated(job.record.id):
                self._advance(job)

    def observe(self, id: str, asker: str | None, waiting: bool) -> str | bool:
        """Why the job waits; else whether it has a runner. `asker` is the job that asks, if one."""
        job = self._jobs.get(id)
        if job is None:
            return False
        if asker == job.parent and asker:  # One look is no wait, but to keep looking is.
            job.first_polled = min(job.first_polled, time.monotonic())
            waiting = waiting or time.monotonic() > job.first_polled + _POLLING
        if waiting and asker and asker != id and self._runs(asker):
            self._lend(asker, job)
        if job.runner:
            return True
        if job.after:
            return f"Waiting for {', '.join(sorted(job.after))} to succeed."
        if not job.ready:
            return self._stagers.progress(job)
        return self._admission.explain(id, self._lenders)

    def _runs(self, id: str | None) -> bool:
        return id in self._jobs and self._jobs[id].runner is not None

    def _lend(self, lender: str, awaited: Entry) -> None:
        """The lender's share is now at the service of this job, and of those it must run after."""
        known, jobs = self._lenders.setdefault(lender, set()), [awaited]
        for job in jobs:
            if (id := job.record.id) not in known and id != lender:
                known.add(id)
                jobs += [self._jobs[other] for other in job.after if other in self._jobs]
                if not self._runs(job.parent) and not job.runner:
                    job.parent = lender
                    if job.ready:
                        self._admission.remove(id)
                        self._admission.add(id, job.arrived, job.need)

    def withdraw(self, id: str) -> bool:
        waits = id in self._jobs and not self._runs(id)
        if waits:
            self._cancel(self._jobs[id])
        return waits

    def _cancel(self, job: Entry) -> None:
        with self._isolated(job.record.id):
            append(job.folder / CANCEL, b"")
            self.notice_cancel(job.record.id)

    def notice_cancel(self, id: str) -> None:
        job = self._jobs.get(id)
        with self._isolated(id):
            if job and not job.runner:
                self._advance(job)
            elif job and job.folder.claim(job.progress.attempt):
                self._runner_gone(job)  # Its interpreter is still importing; now it cannot start.
            elif job and job.runner:
                with contextlib.suppress(OSError):
                    job.runner.send(b"!", socket.MSG_DONTWAIT)

    def schedule(self) -> None:
        """Start all that can start."""
        while self._ended:
            for id in self._dependents.pop(self._ended.pop(), ()):
                if id in self._jobs:
                    with self._isolated(id):
                        self._advance(self._jobs[id])
        while choice := self._admission.choose(self._lenders):
            with self._isolated(choice[0]):
                self._start(self._jobs[choice[0]], choice[1])
        self._stagers.start()
        if self._ended:
            self.schedule()

    def _staged(self, job: Entry, problem: str | None) -> None:
        with self._isolated(job.record.id):
            if problem:
                self._end(job, endings.not_set_up(problem))
            else:
                self._advance(job)

    @contextlib.contextmanager
    def _isolated(self, id: str) -> Iterator[None]:
        """A job that is damaged, or cannot be written to, must not hold up the others."""
        try:
            yield
        except Exception as problem:
            traceback.print_exc()
            with contextlib.suppress(Exception):
                folder = self._home.job(id)
                if not (progress := folder.progress()).ended:
                    ending = endings.not_set_up(f"The agent could not run it: {problem}.")
                    self._record(folder, progress, ending, retry=None)
            self._forget(id)

    def _advance(self, job: Entry, seen_to_die: bool = False) -> None:
        """Work out what comes next for a job that has no runner known to us."""
        id, folder = job.record.id, job.folder
        self._admission.remove(id)
        progress = job.progress = folder.progress()
        if progress.granted and not progress.ended:
            path = self._home.runner_socket(id, progress.attempt)
            if not seen_to_die and (runner := connect(path)):
                gpus = tuple(Gpu(*gpu) for gpu in progress.granted["gpus"])
                return self._follow(job, runner, Share(tuple(progress.granted["cores"]), gpus))
            discard(path)
            progress = job.progress = folder.progress()  # It may have ended since the first look.
        if progress.ended:
            return self._forget(id)
        if folder.claimed(progress.attempt):
            kill_orphans(self._home, id, progress, seen_to_die)
            message = "Its runner vanished: it was killed, or the machine restarted."
            return self._end(
                job, endings.cancelled() if folder.cancelled() else endings.lost(message)
            )
        if folder.cancelled():
            return self._end(job, endings.cancelled_unstarted(progress.attempt))
        if job.false_starts > 2:
            said = job.interpreter.said.decode(errors="replace").strip() if job.interpreter else ""
            cause = said.rpartition("\n")[2] or f"see {self._home.log}"
            return self._end(job, endings.not_set_up(f"Its runner could not start: {cause}."))
        if unmet := self._check_after(job):
            return self._end(job, endings.cancelled(unmet))
        if not job.after and not job.ready:
            self._stagers.request(job)
        if job.ready:
            self._admission.add(id, job.arrived, job.need)
        return None

    def _check_after(self, job: Entry) -> str | None:
        """Note which jobs this one still waits for, and say so if one of them cannot succeed."""
        after = job.record.spec.after if job.progress.attempt == 1 else ()
        for other in list(job.after or after):
            if other not in self._jobs:
                self.accept([other])
            if other in self._jobs:
                job.after.add(other)
                self._dependents.setdefault(other, set()).add(job.record.id)
                continue
            job.after.discard(other)
            ended = self._home.job(other).progress().ended
            if not ended or ended.state != State.SUCCEEDED:
                fate = ended.headline if ended else "unknown to this machine"
                return f"Cancelled, because it was to run after {other}, whose state is {fate}."
        return None

    def _start(self, job: Entry, share: Share) -> None:
        record, attempt = job.record, job.progress.attempt
        job.environment = Ticket.read(self._home.ticket(record.id)).surroundings.environment
        memory = job.progress.overrides.get("memory", record.spec.memory)
        grant = {"attempt": attempt, "memory": memory, **share._asdict()}
        if job.staged:
            grant["staged"] = job.staged._asdict()
        job.folder.make(in_attempt(attempt))
        job.folder.note(attempt, AGENT_EVENTS, "granted", **grant)
        modules = self._interpreters.modules(record)
        wanted = job.recipe(modules, self._home.blobs)
        if job.false_starts == 2 and wanted.warm:  # Once may be an upgrade; twice is a pattern.
            self._interpreters.unsafe.add(wanted)
        if wanted in self._interpreters.unsafe:
            wanted = job.recipe(None, self._home.blobs)
        path = self._home.runner_socket(record.id, attempt)
        with listen(path) as listener:
            runner = connect(path)
            assert runner is not None
            job.interpreter = self._interpreters.get(wanted, job.keep_warm)
            job.interpreter.load(modules)
            job.interpreter.run(record.id, grant, listener)
        self._follow(job, runner, share)

    def _follow(self, job: Entry, runner: socket.socket, share: Share) -> None:
        job.runner = runner
        self._admission.hold(job.record.id, job.arrived, job.need, share)
        self._selector.register(runner, selectors.EVENT_READ, lambda: self._runner_gone(job))
        self._changed(job.record.id)

    def _runner_gone(self, job: Entry) -> None:
        assert job.runner is not None
        self._selector.unregister(job.runner)
        job.runner.close()
        job.runner, id = None, job.record.id
        for child in map(self._jobs.get, self._lenders.pop(id, ())):
            if child and child.watched_by == id:  # A `run` ends with its caller, as a call would.
                self._cancel(child)
        with self._isolated(id):
            attempt = job.progress.attempt
            if job.interpreter:
                # A runner that ends an attempt in good order removes its socket. One that has held
                # secrets leaves, and they with it.
                sound = not os.path.exists(self._home.runner_socket(id, attempt))
                job.interpreter.take_back(id, reuse=sound and not job.record.spec.secrets)
            if job.interpreter and job.folder.claimed(attempt):
                job.false_starts = 0
                self._interpreters.keep(job.interpreter, job.keep_warm)
                self._learn(job)
            elif job.interpreter and not job.folder.cancelled():
                job.false_starts += 1
                job.interpreter.relay()
                self._interpreters.discard(job.interpreter)
            job.environment = {}
            self._advance(job, seen_to_die=True)
        self._changed(id)

    def _learn(self, job: Entry) -> None:
        """Import now what this job had to import itself, so that its next run finds it ready."""
        used = read_bytes(job.folder / in_attempt(job.progress.attempt, IMPORTED))
        if used and job.interpreter and job.interpreter.recipe.warm:
            self._interpreters.learn(job.record, json.loads(used))
            modules = self._interpreters.modules(job.record)
            wanted = job.recipe(modules, self._home.blobs)
            if job.keep_warm and wanted not in self._interpreters.unsafe:
                self._interpreters.get(wanted, job.keep_warm).load(modules)

    def _end(self, job: Entry, ending: Status) -> None:
        """End an attempt that no runner will speak for."""
        status = endings.of_attempt(ending, job.progress.attempt, job.progress.usage)
        retry = retry_with(job.record.spec, job.need.resources, status, job.pool.memory)
        self._record(job.folder, job.progress, ending, retry)
        job.false_starts = 0
        self._advance(job)

    @staticmethod
    def _record(
        folder: JobFolder, progress: Progress, ending: Status, retry: Options | None
    ) -> None:
        folder.make(in_attempt(progress.attempt))
        folder.end(
            AGENT_EVENTS, endings.of_attempt(ending, progress.attempt, progress.usage), retry
        )

    def _forget(self, id: str) -> None:
        with contextlib.suppress(OSError):
            discard(self._home.ticket(id))
        self._admission.remove(id)
        if job := self._jobs.pop(id, None):
            self._stagers.withdraw(job)
        for lender, awaited in list(self._lenders.items()):
            awaited.discard(id)
            if not awaited:
                del self._lenders[lender]
        self._ended.append(id)
        self._changed(id)
