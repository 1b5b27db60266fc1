"""In a pod: one attempt, from its order to the last word on it."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
import time

from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.contract import Order
from farside.backends.kubernetes.node.final_save import FinalSave
from farside.backends.kubernetes.node.log_writer import LogWriter
from farside.backends.kubernetes.node.setup import PodSetup
from farside.backends.sync.node.mirror import Mirror
from farside.backends.sync.node.restore import resume_at
from farside.backends.sync.node.summary import summarize
from farside.model import endings
from farside.model.backoff import pause_after
from farside.model.errors import Error
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.spec import Options
from farside.model.status import Reason, State, Status
from farside.node.agent.allocation import Pool
from farside.node.agent.attempt_loop import run_attempt, terminate_runner
from farside.node.agent.base_queue import end_attempt
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.launcher import Launcher
from farside.node.agent.outbox import PendingNotification, send_now
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.distributed.rendezvous import PATIENCE, all_present
from farside.node.gpus import Gpu
from farside.node.machine import usable_cores, usable_memory
from farside.node.runner.launch import Rendezvous, SubmitContext
from farside.node.workdir.ending import prune
from farside.state.disk_full import log_exception
from farside.state.files import append, discard, read_bytes, stamp, write_json
from farside.state.home import Home
from farside.state.job_folder import (
    NOTICES,
    OUTPUT,
    WORK,
    in_attempt,
)
from farside.state.log_frames import note


class PodState:
    """What lasts from one job of a pod to the next."""

    def __init__(self, home: Home) -> None:
        self.home, self.stopping, self.warm_until = home, False, 0.0
        self._forkservers = ForkserverPool(home, None)
        self.launcher = Launcher(home, self._forkservers)
        home.make(home.queue)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stopping", True))

    def tidy(self) -> None:
        self._forkservers.tidy()


def _gpus(vendor: str, count: int) -> list[Gpu]:
    ids = re.findall(r"(?:GPU|MIG)-[\w/-]+", os.environ.get("NVIDIA_VISIBLE_DEVICES", ""))
    return [Gpu(id, vendor, "") for id in (ids if len(ids) == count else map(str, range(count)))]


def _rendezvous(job: Record, token: str, first: int) -> Rendezvous | None:
    if job.spec.node_count == 1:
        return None
    leader = f"{contract.job_name(job.id, first)}-0.{contract.job_name(job.id)}"
    return Rendezvous(job.id, token, int(os.environ["JOB_COMPLETION_INDEX"]), [leader])


def _wait_for_all(rendezvous: Rendezvous, nodes: int) -> None:
    """Or give this pod's place back. Each new pod waits longer than it took to be made again."""
    found = re.search(rb'ignored-failure-count="(\d+)"', read_bytes(contract.ANNOTATIONS))
    if not all_present(rendezvous, nodes, PATIENCE * 2 ** min(int(found[1]) if found else 0, 7)):
        os._exit(contract.GAVE_WAY)


class PodAttempt:
    def __init__(
        self, pod_state: PodState, order: Order, attempt: int, overrides: Options, first: int = 1
    ) -> None:
        """`first` is the first attempt of the pod's Job."""
        self._pod_state, self._order, self._attempt = pod_state, order, attempt
        home, reporter = pod_state.home, Reporter(self._note, str)
        self._pod_setup = PodSetup(home, order, reporter)
        record = self._pod_setup.record
        self.folder = folder = home.job(record.id)
        resume_at(home, record, attempt, overrides)
        most = order.most_memory if record.spec.resources.memory_limit else usable_memory()
        pool = Pool(1, most, tuple(usable_cores()), (), allocated=True)
        self._rendezvous = _rendezvous(record, order.token, first)
        self._leads = not (self._rendezvous and self._rendezvous.node)
        around = SubmitContext(
            order.secrets, order.umask, {}, False, order.terminals, self._rendezvous
        )
        request = {"secrets": list(order.secrets)}
        queue_entry = QueueEntry(
            0, pool, around, order.grace, None, self._pod_setup.staging, request
        )
        write_json(home.queue_entry(record.id), queue_entry.to_json())
        self._job = QueuedJob.of(folder, queue_entry)
        self._job.progress = folder.progress()
        self._log_writer = LogWriter(folder, attempt)
        self._mirror: Mirror | None = None
        self._annotations: object = None
        self._summary = summarize(folder, attempt, over=False)
        self._over = threading.Event()
        self._began = self._last_output = time.monotonic()

    def _note(self, sentence: str) -> None:
        append(self.folder / in_attempt(self._attempt, OUTPUT), note(sentence))

    def _relay(self) -> None:
        """Take any request to cancel, and pass the job's news on to the pod's log."""
        if (mark := stamp(contract.ANNOTATIONS)) != self._annotations:
            self._annotations = mark
            request = f"{contract.CANCEL}{self._job.record.id}="
            if request.encode() in read_bytes(contract.ANNOTATIONS):
                self.folder.cancel()
        if self._log_writer.relay():
            self._last_output = time.monotonic()
        self._log_writer.tell(summarize(self.folder, self._attempt, over=False))

    def _pause(self) -> float:
        """Until the next relay. It is short for a job that is young, or has just printed."""
        age_at_last_output = self._last_output - self._began + 1
        silence = time.monotonic() - self._last_output
        return pause_after(min(age_at_last_output, silence), shortest=0.004, longest=0.1)

    def _must_stop(self) -> bool:
        return self._pod_state.stopping or self.folder.cancelled()

    def _prepare(self) -> Status | None:
        """The attempt's ending, if it is not to run."""
        outcome: list[Status | None] = []

        def unpack() -> None:
            try:
                if self._rendezvous:
                    _wait_for_all(self._rendezvous, self._job.record.spec.node_count)
                self._job.staged = self._pod_setup.unpack(self._attempt, self._leads)
                # One that cannot be written is better told now.
                if self._leads and (store := self._pod_setup.store):
                    mirror = Mirror(store, self.folder, self._attempt, self._most_kept())
                    mirror.copy(over=False)
                    self._mirror = mirror
                outcome.append(None)
            except Error as problem:
                outcome.append(endings.not_set_up(str(problem)))
            except Exception as problem:
                log_exception()
                cause = f"{type(problem).__name__}: {problem}"
                outcome.append(endings.not_set_up(f"Its set-up failed: {cause}."))

        thread = threading.Thread(target=unpack, daemon=True)
        thread.start()
        while True:
            thread.join(self._pause())
            if outcome:
                return outcome[0]
            self._relay()
            if self._must_stop():
                return outcome[0] if outcome else self._stopped()

    def _most_kept(self) -> int:
        """A volume must have room for one save beside the last."""
        limit = self._job.record.spec.max_kept_size
        return min(limit, self._order.volume_size // 2) if self._order.volume_size else limit

    def _stopped(self) -> Status:
        if self.folder.cancelled():
            return endings.cancelled_unstarted(self._attempt)
        return endings.preempted()

    def _work(self) -> Status | None:
        """The attempt's ending, if its runner has not recorded one."""
        job, launcher = self._job, self._pod_state.launcher
        kind = ["isolation.pod"]
        share = {"cores": job.pool.cores, "gpus": _gpus(*self._order.gpus), "enclosure": kind}
        was_terminated = False
        was_forestalled = False  # Whether the attempt was claimed here, so that no runner could.

        def tick() -> None:
            nonlocal was_terminated, was_forestalled
            self._relay()
            if self._must_stop():
                # Its runner may be waiting for other nodes.
                was_forestalled = was_forestalled or self.folder.claim(self._attempt)
                was_terminated = was_terminated or terminate_runner(self.folder)

        self._began = self._last_output = time.monotonic()
        ending = run_attempt(
            launcher, job, share, is_called_off=self._must_stop, tick=tick, pause=self._pause
        )
        if ending:
            return ending
        if was_forestalled or not self.folder.claimed(self._attempt):
            return self._stopped()
        progress = self.folder.progress()
        if progress.ended or progress.attempt > self._attempt:
            return None
        return endings.lost("Its runner was killed, perhaps because the pod ran out of memory.")

    def _keep_copying(self) -> None:
        began = time.monotonic()
        while not self._over.wait(pause_after(time.monotonic() - began, shortest=2, longest=60)):
            with contextlib.suppress(Error, OSError):  # The last copy is the one that counts.
                if self._mirror:
                    self._mirror.copy(over=False)

    def run(self) -> int:
        """Returns what the pod should exit with."""
        copier = threading.Thread(target=self._keep_copying, daemon=True)
        if not (ending := self._prepare()):
            if self._mirror:
                copier.start()
            ending = self._work()
        if ending:
            end_attempt(self._job, ending)
        discard(self._pod_state.home.queue_entry(self._job.record.id))
        self._over.set()
        if copier.ident:
            copier.join()
        while self._log_writer.relay():
            pass
        if not self._leads:
            return self._leave(ending)
        self._hand_over()
        self._summary = summarize(self.folder, self._attempt, over=True)
        progress = self.folder.progress()
        status = progress.ended or progress.previous
        assert status is not None
        if status.reason == Reason.PREEMPTED:  # Only the cluster knows why, and the client asks it.
            self._summary = self._summary.without_ending()
        self._notify()
        # Set-up that was cut short may still be going on.
        sound = progress.ended and self._job.staged and status.reason != Reason.PREEMPTED
        wanted = time.monotonic() + (self._job.record.spec.keep_warm or 0)
        self._pod_state.warm_until = max(self._pod_state.warm_until, wanted) if sound else 0
        self.repeat()
        if self._pod_state.warm_until:
            prune(self.folder / WORK)
        if not progress.ended:  # More memory takes a new Job.
            return contract.FAILED if status.reason == Reason.OUT_OF_MEMORY else contract.AGAIN
        stopped = contract.STOPPED if status.reason == Reason.PREEMPTED else contract.FAILED
        return 0 if status.state == State.SUCCEEDED else stopped

    def _hand_over(self) -> None:
        pod_state = self._pod_state
        handover = FinalSave(
            pod_state.home,
            self.folder,
            self._attempt,
            self._order,
            self._log_writer,
            lambda: pod_state.stopping,
        )
        handover.run(self._mirror, self._pod_setup.earlier)

    def _notify(self) -> None:
        """Before the log has the ending, so that a client learns with it what is left to send."""
        if not (recipients := self._order.recipients):
            return
        # In case the notifier takes the pod past its memory.
        self._log_writer.sign_off(self._summary)
        notification = PendingNotification(
            recipients, self._order.indexes, self._pod_setup.staging.uv
        )
        send_now(self._pod_state.home, self._job.record.id, notification)
        if notices := summarize(self.folder, self._attempt, over=True).events.get(NOTICES):
            events = {**self._summary.events, NOTICES: notices}
            self._summary = self._summary._replace(events=events)
            with contextlib.suppress(Error, OSError):
                if self._mirror:
                    self._mirror.copy(over=True)

    def _leave(self, ending: Status | None) -> int:
        """As a node other than the first. `ending` is one that node 0 has not heard of."""
        self._summary = summarize(self.folder, self._attempt, over=True)
        self.repeat()
        if ending and ending.reason in (Reason.SETUP, Reason.PREEMPTED):
            return contract.FAILED if ending.reason == Reason.SETUP else contract.GAVE_WAY
        return 0 if self.folder.progress().ended else contract.AGAIN

    def repeat(self) -> None:
        self._log_writer.tell(self._summary)

    def sign_off(self) -> None:
        self._log_writer.sign_off()
