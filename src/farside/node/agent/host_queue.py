"""One machine's queue: it gives jobs their shares, and follows their runners."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any

from farside.model import endings
from farside.model.debug_log import debug
from farside.model.presence import Active, Presence, Waiting
from farside.model.stored import from_values
from farside.node.agent.allocation import Others, Pool, Share
from farside.node.agent.base_queue import BaseQueue
from farside.node.agent.host_claims import HostClaims
from farside.node.agent.launcher import Launcher, reach_runner
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.agent.scheduler import Admission
from farside.node.gpus import ForeignGpuUsers, Gpu
from farside.state.files import discard
from farside.state.job_folder import UNANSWERED, in_attempt

_POLLING = 0.5
_LONGEST_REST = 30.0


def why_unanswered(id: str) -> str:
    from farside.node.distributed.rendezvous import ports_of

    ports = ports_of(id.partition(".")[0])
    return f"It has room, but cannot reach node 0 yet (TCP ports {ports[0]} to {ports[-1]})."


class HostQueue(BaseQueue):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._admission = Admission()
        self._launcher = Launcher(self._home, self._forkservers)
        self._lenders: dict[str, set[str]] = {}  # Running jobs, and the jobs they wait for.
        self._claims: HostClaims | None = None
        self._foreign_users = ForeignGpuUsers()
        self._kept_until: dict[str, float] = {}
        self._resting: dict[str, float] = {}  # Nodes that did not find node 0, and until when.

    @property
    def needed(self) -> bool:
        return bool(self._jobs or self._kept_until)

    def observe(self, id: str, asker: str | None = None, waiting: bool = False) -> Presence:
        if (job := self._jobs.get(id)) and asker:
            if asker == job.parent:  # One look is no wait, but to keep looking is.
                job.first_polled = min(job.first_polled, time.monotonic())
                waiting = waiting or time.monotonic() > job.first_polled + _POLLING
            if waiting and asker != id and self._runs(asker):
                self._lend(asker, job)
        return super().observe(id)

    def _presence(self, job: QueuedJob) -> Waiting | Active:
        if job.node is not None and not job.folder.claimed(job.progress.attempt):
            if job.record.id in self._resting:
                return Waiting(why_unanswered(job.record.id))
            if job.runner:
                return Waiting("Waiting for its other nodes.", "other-nodes")
        if job.runner:
            return Active()
        return Waiting(self._admission.explain(job.record.id, self._lenders))

    def load(self, pool: Pool, environment: dict[str, str]) -> dict[str, Any]:
        """How much of a pool is taken, by whom, and how many jobs wait."""
        self._join(pool)
        with self._turn(pool.gpus if pool.shared else (), environment):
            unready = sum(not job.ready and not job.after for job in self._jobs.values())
            return self._admission.load(pool, unready)

    def _runs(self, id: str | None) -> bool:
        return id in self._jobs and self._jobs[id].runner is not None

    def _lend(self, lender: str, awaited: QueuedJob) -> None:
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

    def notice_cancel(self, id: str) -> None:
        job = self._jobs.get(id)
        with self._isolated(id):
            if job and not job.runner:
                self._advance(job)
            elif job and job.folder.claim(job.progress.attempt):
                self._runner_gone(job)  # Its forkserver is still importing; now it cannot start.
            elif job and job.runner:
                with contextlib.suppress(OSError):
                    job.runner.send(b"!", socket.MSG_DONTWAIT)

    def _join(self, pool: Pool) -> None:
        if pool.claims_folder and not self._claims:
            self._claims = HostClaims(pool.claims_folder, self._home.name, pool.shared)

    @contextlib.contextmanager
    def _turn(self, cards: tuple[Gpu, ...], environment: Mapping[str, str]) -> Iterator[bool]:
        """Whether it is ours. Admission then knows what others have, and which cards are busy."""
        busy = self._foreign_users.busy(cards, environment) if cards else []
        with (
            self._claims.turn()
            if self._claims
            else contextlib.nullcontext(Others([], [])) as others
        ):
            if others:
                self._admission.learn(others, busy)
            yield others is not None
            if others and self._claims:
                self._claims.publish(self._admission.contenders(self._lenders))

    def _place(self) -> None:
        self._give_up([id for id, until in self._kept_until.items() if until < time.monotonic()])
        for id in [id for id, until in self._resting.items() if until < time.monotonic()]:
            with self._isolated(id):
                self._advance(self._jobs[id])
        if not (self._admission.has_waiting or (self._claims and self._claims.unsettled)):
            return
        cards: tuple[Gpu, ...] = ()
        environment: Mapping[str, str] = {}
        if first := self._admission.first_for_a_shared_gpu():
            with self._isolated(first):
                environment = QueueEntry.read(
                    self._home.queue_entry(first)
                ).submit_context.environment
                cards = self._jobs[first].pool.gpus
        with self._turn(cards, environment) as ours:
            while ours and (choice := self._admission.choose(self._lenders)):
                with self._isolated(choice[0]):
                    job, share = self._jobs[choice[0]], choice[1]
                    gpus = [gpu.id for gpu in share.gpus]
                    debug(f"job {choice[0]}: it gets the cores {list(share.cores)}, GPUs {gpus}")
                    claim = self._hold(job, share)
                    self._give_up(self._admission.displaced_by(choice[0]))
                    self._follow(
                        job, self._launcher.start(job, {**share._asdict(), "claim": claim})
                    )

    def _advance(self, job: QueuedJob, seen_to_die: bool = False) -> None:
        id, folder = job.record.id, job.folder
        self._join(job.pool)
        self._resting.pop(id, None)
        progress = job.progress = folder.progress()
        if progress.granted and not progress.ended:
            if not seen_to_die and (runner := reach_runner(self._home, id, progress.attempt)):
                gpus = tuple(from_values(Gpu, gpu) for gpu in progress.granted["gpus"])
                self._hold(job, Share(tuple(progress.granted["cores"]), gpus))
                return self._follow(job, runner)
            discard(self._home.runner_socket(id, progress.attempt))
            progress = job.progress = folder.progress()  # It may have ended since the first look.
        keeps = progress.ended and seen_to_die and job.pool.shared and job.record.spec.keep_warm
        if keeps:
            self._admission.keep(id)
            self._kept_until[id] = time.monotonic() + keeps
        self._let_go(id)
        if progress.ended:
            self._forget(id)
        elif folder.claimed(progress.attempt):
            from farside.node.agent.orphans import kill_orphans

            kill_orphans(self._home, id, progress, seen_to_die)
            message = "Its runner vanished: it was killed, or the machine restarted."
            cancelled = (not progress.started and folder.requested_ending()) or endings.cancelled()
            self._end(job, cancelled if folder.cancelled() else endings.lost(message))
        elif not folder.cancelled() and (hopeless := self._launcher.hopeless(job)):
            self._end(job, hopeless)
        elif not self._prepare(job):
            pass
        elif seen_to_die and os.path.exists(folder / in_attempt(progress.attempt, UNANSWERED)):
            waited = time.time() - job.arrived / 1e9
            self._resting[id] = time.monotonic() + min(1 + max(0, waited) / 10, _LONGEST_REST)
        else:
            self._admission.add(id, job.arrived, job.need)
        return None

    def _resume(self, job: QueuedJob) -> None:
        if not job.runner:
            self._advance(job)

    def _hold(self, job: QueuedJob, share: Share) -> str | None:
        holding = self._admission.hold(job.record.id, job.arrived, job.need, share)
        return self._claims.claim(holding) if self._claims else None

    def _let_go(self, id: str) -> None:
        if self._admission.remove(id) and self._claims and id not in self._kept_until:
            self._claims.release(id)
            self._foreign_users.forget()

    def _give_up(self, kept: list[str]) -> None:
        for id in kept:
            del self._kept_until[id]
            self._admission.give_up(id)
            if self._claims:
                self._claims.release(id)

    def _follow(self, job: QueuedJob, runner: socket.socket) -> None:
        job.runner = runner
        self._selector.register(runner, selectors.EVENT_READ, lambda: self._runner_gone(job))
        self._changed(job.record.id)

    def _runner_gone(self, job: QueuedJob) -> None:
        assert job.runner is not None
        self._selector.unregister(job.runner)
        job.runner.close()
        job.runner, id = None, job.record.id
        for child in map(self._jobs.get, self._lenders.pop(id, ())):
            if child and child.watched_by == id:  # A `run` ends with its caller, as a call would.
                self._cancel(child)
        with self._isolated(id):
            self._launcher.finish(job)
            self._advance(job, seen_to_die=True)
        self._changed(id)

    def _forget(self, id: str) -> None:
        self._let_go(id)
        self._resting.pop(id, None)
        for lender, awaited in list(self._lenders.items()):
            awaited.discard(id)
            if not awaited:
                del self._lenders[lender]
        super()._forget(id)
