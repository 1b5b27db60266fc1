"""The helper processes that set up images, environments and inputs for waiting jobs.

Jobs that need the same thing share one. It speaks in lines of JSON: any number of `progress` and
`note`, then `staged` or `error`.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import subprocess
from collections.abc import Callable
from typing import Any

from farside.model.stored import from_fields
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.isolation.cgroup import ceiling_prefix
from farside.node.runner.launch import python_command
from farside.state.files import append, json_line, json_lines
from farside.state.home import Home
from farside.state.job_folder import OUTPUT, in_attempt
from farside.state.log_frames import note
from farside.state.staging_spec import Staged, shortfalls_of

_MOST_AT_ONCE = 4
_MOST_REMEMBERED = 64  # Outcomes.
_READ_SIZE = 2**16
_SETTING_UP = "Setting up."  # The progress between two steps that have their own.


class _SharedSetup:
    """The set-up for one staging key: the jobs that wait for it, and how it stands."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.jobs: dict[str, QueuedJob] = {}
        self.process: subprocess.Popen[bytes] | None = None  # None until it has its turn.
        self.progress = "Waiting for other jobs' set-up to finish."
        self.partial_line = b""
        self.outcome: Staged | str = "Its set-up was killed."  # A sentence if it failed.

    @property
    def first_job(self) -> QueuedJob:
        return next(iter(self.jobs.values()))

    def take_message(self, message: dict[str, Any]) -> None:
        if "progress" in message:
            self.progress = message["progress"]
        if "error" in message:
            self.outcome = message["error"]
        if "staged" in message:
            self.outcome = from_fields(Staged, message["staged"])
        if "note" in message and self.jobs:
            self.progress = _SETTING_UP  # The note is newer than the step's last report.
            _add_to_log(self.first_job, message["note"])


class StagingPool:
    """Runs a few stagers at a time, and remembers what they have made.

    `finished` is called for each job, with None once it is staged, or else with why it is not.
    """

    def __init__(
        self,
        home: Home,
        selector: selectors.BaseSelector,
        finished: Callable[[QueuedJob, str | None], None],
    ) -> None:
        self._home = home
        self._selector = selector
        self._finished = finished
        self._setups: dict[str, _SharedSetup] = {}  # By key, the oldest first.
        self._outcomes: dict[str, Staged] = {}  # Likewise.

    def request(self, job: QueuedJob) -> None:
        """Stage the job at once if that was done for another, and else begin to."""
        assert job.staging is not None
        key = job.staging.key
        staged = self._outcomes.get(key)
        if staged and (not staged.environment or os.path.isdir(staged.environment)):
            job.staged = staged
            return
        if key not in self._setups:
            self._setups[key] = _SharedSetup(key)
        self._setups[key].jobs[job.record.id] = job

    def progress(self, job: QueuedJob) -> str | None:
        """How a job's set-up stands, in a sentence. None if it waits for none."""
        setup = self._setup_of(job)
        if setup and job.record.id in setup.jobs:
            return setup.progress
        return None

    def withdraw(self, job: QueuedJob) -> None:
        """Take a job off its set-up, and stop that if no other job waits for it."""
        setup = self._setup_of(job)
        if not setup:
            return
        setup.jobs.pop(job.record.id, None)
        if not setup.jobs:
            del self._setups[setup.key]
            if setup.process:
                setup.process.terminate()

    def start(self) -> None:
        """Start a stager for each set-up whose turn has come."""
        for setup in list(self._setups.values())[:_MOST_AT_ONCE]:
            if setup.process:
                continue
            try:
                self._spawn(setup)
            except OSError as problem:
                setup.outcome = f"Its set-up could not start: {problem}."
                self._finish(setup)

    def _setup_of(self, job: QueuedJob) -> _SharedSetup | None:
        return self._setups.get(job.staging.key) if job.staging else None

    def _spawn(self, setup: _SharedSetup) -> None:
        job = setup.first_job
        assert job.staging is not None
        setup.progress = _SETTING_UP
        queue_entry = QueueEntry.read(self._home.queue_entry(job.record.id))
        python = [*ceiling_prefix(self._home), job.staging.helper]  # A build can fill the memory.
        process = subprocess.Popen(
            python_command(python, "farside.node.staging.main", self._home.path),
            bufsize=0,
            stdin=subprocess.PIPE,  # Its end tells of the agent's.
            stdout=subprocess.PIPE,
            env=queue_entry.submit_context.environment,
            start_new_session=True,
        )
        setup.process = process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json_line([job.record.to_json(), job.staging.to_json()]))
        self._selector.register(process.stdout, selectors.EVENT_READ, lambda: self._read(setup))

    def _read(self, setup: _SharedSetup) -> None:
        """Take in what a stager has written, or that it has ended."""
        assert setup.process and setup.process.stdout
        data = setup.process.stdout.read(_READ_SIZE)
        lines, _, setup.partial_line = (setup.partial_line + data).rpartition(b"\n")
        for message in json_lines(lines):
            setup.take_message(message)
        if not data:
            self._selector.unregister(setup.process.stdout)
            with setup.process:  # Leaving the block closes its pipes and reaps it.
                pass
            self._finish(setup)

    def _finish(self, setup: _SharedSetup) -> None:
        if self._setups.get(setup.key) is setup:  # Else all its jobs have been withdrawn.
            del self._setups[setup.key]
        outcome = setup.outcome
        staged = outcome if isinstance(outcome, Staged) else None
        problem = outcome if isinstance(outcome, str) else None
        # Packages that could not be had are tried again for the next job.
        if staged and not shortfalls_of(staged.environment):
            self._remember(setup.key, staged)
        for job in list(setup.jobs.values()):
            job.staged = staged
            self._finished(job, problem)

    def _remember(self, key: str, staged: Staged) -> None:
        self._outcomes[key] = staged
        if len(self._outcomes) > _MOST_REMEMBERED:
            oldest = next(iter(self._outcomes))
            del self._outcomes[oldest]


def _add_to_log(job: QueuedJob, sentence: str) -> None:
    """Add a note to a job's output. No runner has the attempt yet, so that still has one writer."""
    with contextlib.suppress(OSError):
        job.folder.make(in_attempt(job.progress.attempt))
        append(job.folder / in_attempt(job.progress.attempt, OUTPUT), note(sentence))
