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

from farside.model.stored import from_fields
from farside.node.agent.queue_entry import QueueEntry
from farside.node.agent.queued_job import QueuedJob
from farside.node.runner.launch import python_command
from farside.state.files import append, json_line, json_lines
from farside.state.home import Home
from farside.state.job_folder import OUTPUT, in_attempt
from farside.state.log_frames import note
from farside.state.staging_spec import Staged, left_out_of

_AT_ONCE = 4
_REMEMBERED = 64


class _Stager:
    def __init__(self) -> None:
        self.jobs: dict[str, QueuedJob] = {}
        self.process: subprocess.Popen[bytes] | None = None
        self.progress = "Waiting for other jobs' set-up to finish."
        self.unread = b""
        self.outcome: Staged | str = "Its set-up was killed."


class StagingPool:
    """`finished` is told of each job, with None once it is staged, or else with why it is not."""

    def __init__(
        self,
        home: Home,
        selector: selectors.BaseSelector,
        finished: Callable[[QueuedJob, str | None], None],
    ) -> None:
        self._home = home
        self._selector = selector
        self._finished = finished
        self._wanted: dict[str, _Stager] = {}
        self._done: dict[str, Staged] = {}

    def request(self, job: QueuedJob) -> None:
        """Stage the job at once if that was done for another, and else begin to."""
        assert job.staging is not None
        done = self._done.get(job.staging.key)
        if done and os.path.isdir(done.environment or "/"):
            job.staged = done
        else:
            self._wanted.setdefault(job.staging.key, _Stager()).jobs[job.record.id] = job

    def progress(self, job: QueuedJob) -> str | None:
        stager = job.staging and self._wanted.get(job.staging.key)
        return stager.progress if stager and job.record.id in stager.jobs else None

    def withdraw(self, job: QueuedJob) -> None:
        if job.staging and (stager := self._wanted.get(job.staging.key)):
            stager.jobs.pop(job.record.id, None)
            if not stager.jobs:
                del self._wanted[job.staging.key]
                if stager.process:
                    stager.process.terminate()

    def start(self) -> None:
        for key, stager in list(self._wanted.items())[:_AT_ONCE]:
            if not stager.process:
                try:
                    self._spawn(key, stager)
                except OSError as problem:
                    stager.outcome = f"Its set-up could not start: {problem}."
                    self._finish(key, stager)

    def _spawn(self, key: str, stager: _Stager) -> None:
        job = next(iter(stager.jobs.values()))
        assert job.staging is not None
        stager.progress = "Setting up."
        process = stager.process = subprocess.Popen(
            python_command([job.staging.helper], "farside.node.staging.main", self._home.path),
            bufsize=0,
            stdin=subprocess.PIPE,  # Its end tells of the agent's.
            stdout=subprocess.PIPE,
            env=QueueEntry.read(self._home.queue_entry(job.record.id)).submit_context.environment,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json_line([job.record.to_json(), job.staging.to_json()]))
        self._selector.register(
            process.stdout, selectors.EVENT_READ, lambda: self._hear(key, stager)
        )

    def _hear(self, key: str, stager: _Stager) -> None:
        assert stager.process and stager.process.stdout
        data = stager.process.stdout.read(2**16)
        lines, _, stager.unread = (stager.unread + data).rpartition(b"\n")
        for message in json_lines(lines):
            stager.progress = message.get("progress", stager.progress)
            stager.outcome = message.get("error", stager.outcome)
            if "staged" in message:
                stager.outcome = from_fields(Staged, message["staged"])
            if "note" in message and stager.jobs:
                _log(next(iter(stager.jobs.values())), message["note"])
        if not data:
            self._selector.unregister(stager.process.stdout)
            with stager.process:
                pass
            self._finish(key, stager)

    def _finish(self, key: str, stager: _Stager) -> None:
        if self._wanted.get(key) is stager:
            del self._wanted[key]
        outcome = stager.outcome
        # Packages that were left out are tried again for the next job.
        if isinstance(outcome, Staged) and not left_out_of(outcome.environment):
            self._done = dict([*self._done.items(), (key, outcome)][-_REMEMBERED:])
        for job in list(stager.jobs.values()):
            job.staged = outcome if isinstance(outcome, Staged) else None
            self._finished(job, outcome if isinstance(outcome, str) else None)


def _log(job: QueuedJob, sentence: str) -> None:
    """No runner has the attempt yet, so its output still has one writer."""
    with contextlib.suppress(OSError):
        job.folder.make(in_attempt(job.progress.attempt))
        append(job.folder / in_attempt(job.progress.attempt, OUTPUT), note(sentence))
