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
from farside.model.status import Status
from farside.model.stored import from_values
from farside.node.agent.base_queue import BaseQueue, jobs_due
from farside.node.agent.host_claims import HostClaims
from farside.node.agent.launcher import Launcher, reach_runner
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.agent.scheduler import Admission
from farside.node.agent.shares import ForeignClaims, Pool, Share
from farside.node.gpus import Gpu
from farside.node.gpus.busy import GpuUsers, GpuUserWatch
from farside.state.files import discard
from farside.state.job_folder import UNANSWERED, in_attempt

# Seconds after its first look at a child, from which a parent that looks again counts as waiting.
_POLLING_IS_WAITING = 0.5
# Seconds for which a node that did not find node 0 rests, before it tries again.
_SHORTEST_REST = 1.0
_LONGEST_REST = 30.0


def _why_unanswered(id: str) -> str:
    """Why a node waits that has not found its node 0."""
    from farside.node.distributed.rendezvous import ports_of

    whole_job = id.partition(".")[0]
    ports = ports_of(whole_job)
    return f"It has room, but cannot reach node 0 yet (TCP ports {ports[0]} to {ports[-1]})."


def _ending_without_runner(job: QueuedJob) -> Status:
    """How an attempt ended that was claimed, and whose runner is gone without a word."""
    if not job.folder.cancelled():
        return endings.lost("Its runner vanished: it was killed, or the machine restarted.")
    if job.progress.started:
        return endings.cancelled()
    return job.folder.requested_ending() or endings.cancelled()


class HostQueue(BaseQueue):
    """The queue of an agent that runs its jobs on its own machine."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._admission = Admission()
        self._launcher = Launcher(self._home, self._forkservers)
        self._lenders: dict[str, set[str]] = {}  # Running jobs, and the jobs they wait for.
        self._claims: HostClaims | None = None  # Set once a job's pool says that others are here.
        self._gpu_users = GpuUserWatch()
        self._is_asking_driver = False  # Which GPUs are busy.
        self._kept_until: dict[str, float] = {}  # Ended jobs whose places `keep_warm` keeps.
        self._resting: dict[str, float] = {}  # Nodes that did not find node 0, and until when.

    @property
    def needed(self) -> bool:
        return bool(self._jobs or self._kept_until)

    # Requests from clients.

    def observe(self, id: str, asker: str | None = None, waiting: bool = False) -> Presence:
        job = self._jobs.get(id)
        if job and asker:
            if asker == job.parent:  # One look is no wait, but to keep looking is.
                now = time.monotonic()
                job.first_polled = min(job.first_polled, now)
                waiting = waiting or now > job.first_polled + _POLLING_IS_WAITING
            if waiting and asker != id and self._is_running(asker):
                self._lend(asker, job)
        return super().observe(id)

    def _presence(self, job: QueuedJob) -> Waiting | Active:
        id = job.record.id
        is_one_of_several_nodes = job.node is not None
        if is_one_of_several_nodes and not job.folder.claimed(job.progress.attempt):
            if id in self._resting:
                return Waiting(_why_unanswered(id))
            if job.runner:
                return Waiting("Waiting for its other nodes.", "other-nodes")
        if job.runner:
            return Active()
        if self._is_asking_driver and job.pool.shared and job.need.cards:
            return Waiting("Waiting for nvidia-smi to say which GPUs are free.")
        return Waiting(self._admission.explain(id, self._lenders))

    def load(self, pool: Pool, environment: dict[str, str]) -> dict[str, Any]:
        """How much of a pool is taken, by whom, and how many jobs wait."""
        self._join_claims(pool)
        with self._turn(self._busy_gpus(pool, environment)):
            being_staged = sum(1 for job in self._jobs.values() if not job.ready and not job.after)
            return self._admission.load(pool, being_staged)

    def _is_running(self, id: str | None) -> bool:
        return id in self._jobs and self._jobs[id].runner is not None

    def _lend(self, lender: str, awaited: QueuedJob) -> None:
        """Put the lender's share at the service of a job, and of those that it must run after."""
        borrowers = self._lenders.setdefault(lender, set())
        jobs = [awaited]
        for job in jobs:  # The list grows as dependencies are found.
            id = job.record.id
            if id in borrowers or id == lender:
                continue
            borrowers.add(id)
            jobs += [self._jobs[other] for other in job.after if other in self._jobs]
            if not self._is_running(job.parent) and not job.runner:
                self._set_parent(job, lender)

    def _set_parent(self, job: QueuedJob, parent: str) -> None:
        """Make a waiting job the child of a running one, which gives it that one's place."""
        job.parent = parent
        if job.ready:
            self._admission.remove(job.record.id)
            self._admission.add(job.record.id, job.arrived, job.need)

    def notice_cancel(self, id: str) -> None:
        job = self._jobs.get(id)
        if not job:
            return
        with self._isolated(id):
            if not job.runner:
                self._advance(job)
            elif job.folder.claim(job.progress.attempt):
                # Its forkserver is still importing, and with the attempt claimed it cannot start.
                self._on_runner_gone(job)
            else:
                with contextlib.suppress(OSError):  # Any byte has the runner look for a request.
                    job.runner.send(b"!", socket.MSG_DONTWAIT)

    # Sharing the machine with other users.

    def _join_claims(self, pool: Pool) -> None:
        if pool.claims_folder and not self._claims:
            self._claims = HostClaims(pool.claims_folder, self._home.name, pool.shared)

    def _busy_gpus(self, pool: Pool, environment: Mapping[str, str]) -> GpuUsers:
        """Who uses each of a server's busy GPUs. Until the driver has said, none counts as free."""
        if not (pool.shared and pool.gpus):
            return {}
        users = self._gpu_users.users(environment, pool.ignored_gpu_programs)
        self._is_asking_driver = users is None
        return dict.fromkeys(pool.gpus, "perhaps somebody") if users is None else users

    @contextlib.contextmanager
    def _turn(self, busy_cards: GpuUsers) -> Iterator[bool]:
        """Take a turn among the machine's agents. Yields False if another agent has the turn.

        During a turn, admission knows what other users have, and which cards are busy.
        """
        if not self._claims:
            self._admission.learn(ForeignClaims(holding=[], waiting=[]), busy_cards)
            yield True
            return
        with self._claims.turn() as foreign:
            if foreign is None:
                yield False
                return
            self._admission.learn(foreign, busy_cards)
            yield True
            self._claims.publish(self._admission.contenders(self._lenders))

    def _hold_share(self, job: QueuedJob, share: Share) -> str | None:
        """Count a share as taken. Returns the path of its claim, if other users are to know."""
        reservation = self._admission.hold(job.record.id, job.arrived, job.need, share)
        return self._claims.claim(reservation) if self._claims else None

    def _release_share(self, id: str) -> None:
        """Take a job out of admission. Its claim goes too, unless its place is being kept."""
        was_running = self._admission.remove(id)
        if was_running and self._claims and id not in self._kept_until:
            self._claims.release(id)
            self._gpu_users.forget()

    def _keep_place(self, job: QueuedJob) -> None:
        """On a shared server, keep an ended job's share from other users for its `keep_warm`."""
        seconds = job.record.spec.keep_warm
        if job.pool.shared and seconds:
            self._admission.keep(job.record.id)
            self._kept_until[job.record.id] = time.monotonic() + seconds

    def _give_up_places(self, ids: list[str]) -> None:
        for id in ids:
            del self._kept_until[id]
            self._admission.give_up(id)
            if self._claims:
                self._claims.release(id)

    # Each round of the agent.

    def _place(self) -> None:
        self._give_up_places(jobs_due(self._kept_until))
        for id in jobs_due(self._resting):
            with self._isolated(id):
                self._advance(self._jobs[id])
        if self._admission.has_waiting or (self._claims and self._claims.unsettled):
            self._start_what_fits()

    def _start_what_fits(self) -> None:
        # To find the busy cards takes some job's environment, in which the driver's tools run.
        busy_cards: GpuUsers = {}
        if first := self._admission.first_for_a_shared_gpu():
            with self._isolated(first):
                queue_entry = QueueEntry.read(self._home.queue_entry(first))
                environment = queue_entry.submit_context.environment
                busy_cards = self._busy_gpus(self._jobs[first].pool, environment)

        with self._turn(busy_cards) as is_our_turn:
            if not is_our_turn:
                return
            while choice := self._admission.choose(self._lenders):
                id, share = choice
                with self._isolated(id):
                    self._start(self._jobs[id], share)

    def _start(self, job: QueuedJob, share: Share) -> None:
        id = job.record.id
        gpus = [gpu.id for gpu in share.gpus]
        debug(f"job {id}: it gets the cores {list(share.cores)}, GPUs {gpus}")
        claim = self._hold_share(job, share)
        self._give_up_places(self._admission.displaced_by(id))
        runner = self._launcher.start(job, {**share._asdict(), "claim": claim})
        self._follow(job, runner)

    # One job's way through the queue.

    def _advance(self, job: QueuedJob, seen_to_die: bool = False) -> None:
        """Work out from its folder what comes next for a job.

        `seen_to_die` says that the connection to its runner has just closed.
        """
        id = job.record.id
        self._join_claims(job.pool)
        self._resting.pop(id, None)
        job.progress = job.folder.progress()
        if job.progress.granted and not job.progress.ended:
            if not seen_to_die and self._adopt_runner(job, job.progress.granted):
                return
            discard(self._home.runner_socket(id, job.progress.attempt))
            job.progress = job.folder.progress()  # It may have ended since the first look.

        if job.progress.ended and seen_to_die:
            self._keep_place(job)
        self._release_share(id)

        if job.progress.ended:
            self._forget(id)
        elif job.folder.claimed(job.progress.attempt):
            from farside.node.agent.orphans import kill_orphans
            from farside.node.workdir.open_files import note_lost_runner

            kill_orphans(self._home, id, job.progress, seen_to_die)
            note_lost_runner(job.folder / in_attempt(job.progress.attempt))
            self._end(job, _ending_without_runner(job))
        else:
            self._advance_unstarted(job, seen_to_die)

    def _adopt_runner(self, job: QueuedJob, grant: Mapping[str, Any]) -> bool:
        """Follow the runner that an attempt was given earlier. False if that is gone."""
        runner = reach_runner(self._home, job.record.id, job.progress.attempt)
        if not runner:
            return False
        gpus = tuple(from_values(Gpu, gpu) for gpu in grant["gpus"])
        self._hold_share(job, Share(cores=tuple(grant["cores"]), gpus=gpus))
        self._follow(job, runner)
        return True

    def _advance_unstarted(self, job: QueuedJob, seen_to_die: bool) -> None:
        """Put in line an attempt that no runner has claimed, if it can start."""
        id = job.record.id
        if not job.folder.cancelled() and (ending := self._launcher.hopeless(job)):
            self._end(job, ending)
            return
        if not self._prepare(job):
            return
        unanswered = job.folder / in_attempt(job.progress.attempt, UNANSWERED)
        if seen_to_die and os.path.exists(unanswered):
            from farside.model.backoff import pause_after

            waited = job.seconds_in_queue()
            rest = pause_after(waited, shortest=_SHORTEST_REST, longest=_LONGEST_REST, share=0.1)
            self._resting[id] = time.monotonic() + rest
        else:
            self._admission.add(id, job.arrived, job.need)

    def _resume(self, job: QueuedJob) -> None:
        if not job.runner:
            self._advance(job)

    def _follow(self, job: QueuedJob, runner: socket.socket) -> None:
        """Wait for the connection to a job's runner to close."""
        job.runner = runner
        self._selector.register(runner, selectors.EVENT_READ, lambda: self._on_runner_gone(job))
        self._changed(job.record.id)

    def _on_runner_gone(self, job: QueuedJob) -> None:
        assert job.runner is not None
        id = job.record.id
        self._selector.unregister(job.runner)
        job.runner.close()
        job.runner = None
        for borrower in self._lenders.pop(id, ()):
            child = self._jobs.get(borrower)
            if child and child.watched_by == id:  # A `run` ends with its caller, as a call would.
                self._cancel(child)
        with self._isolated(id):
            self._launcher.finish(job)
            self._advance(job, seen_to_die=True)
        self._changed(id)

    def _forget(self, id: str) -> None:
        self._release_share(id)
        self._resting.pop(id, None)
        for lender, borrowers in list(self._lenders.items()):
            borrowers.discard(id)
            if not borrowers:
                del self._lenders[lender]
        super()._forget(id)
