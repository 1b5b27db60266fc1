"""In a pod: one attempt, from its set-up to its ending in the log."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
import time

from farside.backends.api import ignore
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.contract import PodInstructions
from farside.backends.kubernetes.node.final_save import FinalSave, most_kept
from farside.backends.kubernetes.node.log_writer import LogWriter
from farside.backends.kubernetes.node.rescue import rescued_if_killed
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
from farside.model.stored import ISOLATION_KEY
from farside.node.agent.attempt_loop import run_attempt, terminate_runner
from farside.node.agent.base_queue import end_attempt
from farside.node.agent.forkserver_pool import ForkserverPool
from farside.node.agent.launcher import Launcher
from farside.node.agent.outbox import PendingNotification, send_now
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.agent.shares import Pool
from farside.node.distributed.rendezvous import PATIENCE, all_present
from farside.node.gpus import Gpu
from farside.node.machine import usable_cores, usable_memory
from farside.node.runner.launch import Rendezvous, SubmitContext
from farside.node.workdir.ending import prune
from farside.node.workdir.open_files import note_lost_runner
from farside.state.disk_full import log_exception
from farside.state.files import append, discard, read_bytes, stamp, write_json
from farside.state.home import Home
from farside.state.job_folder import NOTICES, OUTPUT, WORK, in_attempt
from farside.state.log_frames import note

_MOST_DOUBLINGS = 7  # Of the time for which a pod waits for its job's other pods.


class PodState:
    """What lasts from one job of a pod to the next."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.is_stopping = False  # Whether Kubernetes has told the pod to end.
        self.warm_until = 0.0
        self._forkservers = ForkserverPool(home, None)
        self.launcher = Launcher(home, self._forkservers)
        home.make(home.queue)
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, *_: object) -> None:
        self.is_stopping = True

    def tidy(self) -> None:
        self._forkservers.tidy()


def _visible_gpus(vendor: str, count: int) -> list[Gpu]:
    """The pod's GPUs: by their UUIDs if the runtime has named them all, or else by index."""
    ids = re.findall(r"(?:GPU|MIG)-[\w/-]+", os.environ.get("NVIDIA_VISIBLE_DEVICES", ""))
    if len(ids) != count:
        ids = [str(index) for index in range(count)]
    return [Gpu(id=id, vendor=vendor, model="") for id in ids]


def _rendezvous(job: Record, token: str, first_attempt_of_job: int) -> Rendezvous | None:
    """How this pod finds node 0, if its job has several nodes."""
    if job.spec.node_count == 1:
        return None
    hostname = f"{contract.job_name(job.id, first_attempt_of_job)}-0"
    service = contract.job_name(job.id)
    node = int(os.environ["JOB_COMPLETION_INDEX"])
    return Rendezvous(job=job.id, token=token, node=node, hosts=[f"{hostname}.{service}"])


def _meet_or_give_way(rendezvous: Rendezvous, node_count: int) -> None:
    """Wait for the job's other pods, or else exit to give this pod's place back.

    Each new pod waits longer than it took to be made again.
    """
    match = re.search(rb'ignored-failure-count="(\d+)"', read_bytes(contract.ANNOTATIONS))
    times_given_way = int(match[1]) if match else 0
    patience = PATIENCE * 2 ** min(times_given_way, _MOST_DOUBLINGS)
    if not all_present(rendezvous, node_count, patience):
        os._exit(contract.EXIT_GAVE_WAY)


def _exit_status(ending: Status, *, is_retried: bool) -> int:
    """How the leader's pod exits, which tells its Job whether to make another."""
    if is_retried:
        needs_new_job = ending.reason == Reason.OUT_OF_MEMORY  # For more memory.
        return contract.EXIT_FAILED if needs_new_job else contract.EXIT_RETRY
    if ending.state == State.SUCCEEDED:
        return 0
    if ending.reason == Reason.PREEMPTED:
        return contract.EXIT_STOPPED
    return contract.EXIT_FAILED


class PodAttempt:
    """Does an agent's work for one attempt, and relays that to the pod's log."""

    def __init__(
        self,
        pod: PodState,
        instructions: PodInstructions,
        *,
        attempt: int,
        overrides: Options,
        first_attempt_of_job: int = 1,  # Of the Job that has made the pod.
    ) -> None:
        self._pod = pod
        self._instructions = instructions
        self._attempt = attempt
        self._setup = PodSetup(pod.home, instructions, Reporter(note=self._note, progress=ignore))
        self._record = self._setup.record
        self.folder = pod.home.job(self._record.id)
        resume_at(pod.home, self._record, attempt, overrides)
        self._rendezvous = _rendezvous(self._record, instructions.token, first_attempt_of_job)
        self._is_leader = not self._rendezvous or self._rendezvous.node == 0

        queue_entry = self._queue_entry()
        write_json(pod.home.queue_entry(self._record.id), queue_entry.to_json())
        self._job = QueuedJob.of(self.folder, queue_entry)
        self._job.progress = self.folder.progress()

        self._log_writer = LogWriter(self.folder, attempt)
        self._mirror: Mirror | None = None
        self._annotations_stamp: object = None
        self._summary = summarize(self.folder, attempt, over=False)
        self._is_over = threading.Event()
        self._reset_pace()

    def _queue_entry(self) -> QueueEntry:
        """The entry that an agent would have for the job, from which a runner starts it."""
        instructions = self._instructions
        has_limit = self._record.spec.resources.memory_limit
        pool = Pool(
            cpus=1,
            memory=instructions.most_memory if has_limit else usable_memory(),
            cores=tuple(usable_cores()),
            gpus=(),
            allocated=True,
        )
        submit_context = SubmitContext(
            environment=instructions.secrets,
            umask=instructions.umask,
            rlimits={},
            watched=False,
            terminals=instructions.terminals,
            rendezvous=self._rendezvous,
        )
        return QueueEntry(
            arrived=0,
            pool=pool,
            submit_context=submit_context,
            grace=instructions.grace,
            parent=None,
            staging=self._setup.staging,
            request={"secrets": list(instructions.secrets)},
        )

    def run(self) -> int:
        """Run the attempt, and return the status with which the pod should exit."""
        ending = self._set_up()
        if ending or not self._is_leader:  # Another node's files are saved by node 0.
            return self._run_and_finish(ending)
        has_earlier = self._setup.earlier_files is not None
        with rescued_if_killed(self._instructions, self._attempt, has_earlier_files=has_earlier):
            return self._run_and_finish(ending)

    def _run_and_finish(self, ending: Status | None) -> int:
        """Run the job, unless its set-up has given it an `ending`. Then save and report."""
        copier = None
        if not ending:
            if self._mirror:
                copier = threading.Thread(target=self._keep_copying, daemon=True)
                copier.start()
            ending = self._run_job()
        if ending:
            end_attempt(self._job, ending)
        discard(self._pod.home.queue_entry(self._record.id))
        self._is_over.set()
        if copier:
            copier.join()
        self._log_writer.relay_all()
        if self._is_leader:
            return self._finish_as_leader()
        return self._finish_as_other_node(ending)

    # Relaying, while it is set up and while it runs.

    def _note(self, sentence: str) -> None:
        append(self.folder / in_attempt(self._attempt, OUTPUT), note(sentence))

    def _relay(self) -> None:
        """Take any request to cancel, and pass the job's news on to the pod's log."""
        self._take_any_cancel_request()
        if self._log_writer.relay():
            self._last_output = time.monotonic()
        self._log_writer.write_summary(summarize(self.folder, self._attempt, over=False))

    def _take_any_cancel_request(self) -> None:
        annotations_stamp = stamp(contract.ANNOTATIONS)
        if annotations_stamp == self._annotations_stamp:
            return
        self._annotations_stamp = annotations_stamp
        request = f"{contract.CANCEL}{self._record.id}="
        if request.encode() in read_bytes(contract.ANNOTATIONS):
            self.folder.cancel()

    def _reset_pace(self) -> None:
        self._began = time.monotonic()
        self._last_output = self._began

    def _pause(self) -> float:
        """The time until the next relay: short for a job that is young, or has just printed."""
        age_at_last_output = self._last_output - self._began + 1
        silence = time.monotonic() - self._last_output
        return pause_after(min(age_at_last_output, silence), shortest=0.004, longest=0.1)

    def _must_stop(self) -> bool:
        return self._pod.is_stopping or self.folder.cancelled()

    def _stopped_before_start(self) -> Status:
        if self.folder.cancelled():
            return endings.cancelled_unstarted(self._attempt)
        return endings.preempted()

    # Setting up.

    def _set_up(self) -> Status | None:
        """Set the attempt up in a thread, and relay meanwhile. An ending if it is not to run."""
        outcome: list[Status | None] = []
        thread = threading.Thread(target=lambda: outcome.append(self._try_set_up()), daemon=True)
        thread.start()
        while True:
            thread.join(self._pause())
            if outcome:
                return outcome[0]
            self._relay()
            if self._must_stop():
                return outcome[0] if outcome else self._stopped_before_start()

    def _try_set_up(self) -> Status | None:
        """Do the set-up. If it fails, return the ending."""
        try:
            if self._rendezvous:
                _meet_or_give_way(self._rendezvous, self._record.spec.node_count)
            self._job.staged = self._setup.prepare(self._attempt, is_leader=self._is_leader)
            if self._is_leader and (store := self._setup.store):
                limit = most_kept(self._record, self._instructions)
                mirror = Mirror(store, self.folder, self._attempt, limit)
                mirror.copy(over=False)  # A store that cannot be written is better found now.
                self._mirror = mirror
                if self._instructions.registration:
                    key, text = self._instructions.registration
                    store.put(key, text.encode())
        except Error as problem:
            return endings.not_set_up(str(problem))
        except Exception as problem:
            log_exception()
            return endings.not_set_up(f"Its set-up failed: {type(problem).__name__}: {problem}.")
        return None

    # Running.

    def _run_job(self) -> Status | None:
        """Have a runner run the job. Returns the ending, if the runner has not recorded one."""
        vendor, gpu_count = self._instructions.gpus
        share = {
            "cores": self._job.pool.cores,
            "gpus": _visible_gpus(vendor, gpu_count),
            ISOLATION_KEY: ["isolation.pod"],
        }
        was_terminated = False
        was_claimed_here = False  # So that no runner could claim the attempt.

        def tick() -> None:
            nonlocal was_terminated, was_claimed_here
            self._relay()
            if not self._must_stop():
                return
            if not was_claimed_here:  # Its runner may be waiting for other nodes.
                was_claimed_here = self.folder.claim(self._attempt)
            if not was_terminated:
                was_terminated = terminate_runner(self.folder)

        self._reset_pace()
        ending = run_attempt(
            self._pod.launcher,
            self._job,
            share,
            is_called_off=self._must_stop,
            tick=tick,
            pause=self._pause,
        )
        if ending:
            return ending
        if was_claimed_here or not self.folder.claimed(self._attempt):
            return self._stopped_before_start()
        progress = self.folder.progress()
        if progress.ended or progress.attempt > self._attempt:
            return None
        note_lost_runner(self.folder / in_attempt(self._attempt))
        return endings.lost("Its runner was killed, perhaps because the pod ran out of memory.")

    def _keep_copying(self) -> None:
        """Copy the job's folder to its store until the attempt is over, ever less often."""
        began = time.monotonic()
        while not self._is_over.wait(pause_after(time.monotonic() - began, shortest=2, longest=60)):
            with contextlib.suppress(Error, OSError):  # The last copy is the one that counts.
                if self._mirror:
                    self._mirror.copy(over=False)

    # Ending.

    def _finish_as_leader(self) -> int:
        """Save the attempt's files, report its ending, and return the pod's exit status."""
        self._save_files()
        self._summary = summarize(self.folder, self._attempt, over=True)
        progress = self.folder.progress()
        ending = progress.ended or progress.previous
        assert ending is not None
        was_preempted = ending.reason == Reason.PREEMPTED
        if was_preempted:  # Only the cluster knows why, and the client asks it.
            self._summary = self._summary.without_ending()
        self._notify()

        # Set-up that was cut short may still be going on, so that pod takes no other job.
        if progress.ended and self._job.staged and not was_preempted:
            warm_until = time.monotonic() + (self._record.spec.keep_warm or 0)
            self._pod.warm_until = max(self._pod.warm_until, warm_until)
        else:
            self._pod.warm_until = 0
        self._log_writer.write_summary(self._summary)
        if self._pod.warm_until:
            prune(self.folder / WORK)
        return _exit_status(ending, is_retried=not progress.ended)

    def _save_files(self) -> None:
        final_save = FinalSave(
            home=self._pod.home,
            folder=self.folder,
            attempt=self._attempt,
            instructions=self._instructions,
            log_writer=self._log_writer,
            is_stopping=lambda: self._pod.is_stopping,
        )
        final_save.run(self._mirror, self._setup.earlier_files)

    def _notify(self) -> None:
        """Send the job's notifications.

        This comes before the log has the ending, so that a client learns with it what is left to
        send.
        """
        recipients = self._instructions.recipients
        if not recipients:
            return
        # In case the notifier takes the pod past its memory.
        self._log_writer.write_termination_message(self._summary)
        notification = PendingNotification(
            recipients=recipients, indexes=self._instructions.indexes, uv=self._setup.staging.uv
        )
        send_now(self._pod.home, self._record.id, notification)
        if notices := summarize(self.folder, self._attempt, over=True).events.get(NOTICES):
            events = {**self._summary.events, NOTICES: notices}
            self._summary = self._summary._replace(events=events)
            with contextlib.suppress(Error, OSError):
                if self._mirror:
                    self._mirror.copy(over=True)

    def _finish_as_other_node(self, ending: Status | None) -> int:
        """Report, and return the exit status. `ending` is one that node 0 has not heard of."""
        self._summary = summarize(self.folder, self._attempt, over=True)
        self._log_writer.write_summary(self._summary)
        if ending and ending.reason == Reason.SETUP:
            return contract.EXIT_FAILED
        if ending and ending.reason == Reason.PREEMPTED:
            return contract.EXIT_GAVE_WAY
        return 0 if self.folder.progress().ended else contract.EXIT_RETRY

    def repeat_summary(self) -> None:
        """Write the last summary again if that is due, since the log may have been rotated."""
        self._log_writer.write_summary(self._summary)

    def write_termination_message(self) -> None:
        self._log_writer.write_termination_message()
