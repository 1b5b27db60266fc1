"""The job folder: its file names, its events, and what they add up to.

See docs/internals/storage.md.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from farside.model.pause import Pause
from farside.model.record import Record
from farside.model.resources import Resources
from farside.model.spec import JobSpec, Options
from farside.model.status import Status, Usage, status_in_event, usage_from
from farside.model.stored import from_fields
from farside.state.files import (
    append,
    append_lines,
    json_line,
    json_lines,
    open_private,
    read_bytes,
    read_json,
    read_json_or_none,
)

# In the state folder.
COLLECTED = "collected"  # Replaced whenever something that was stored there has gone.
# A link for each job whose files are on a cluster's scratch. No container can write there.
FILE_LINKS = "cluster/files"

# In the job's folder.
RECORD = "job.json"
FUNCTION = "function"
ARGUMENTS = "arguments"
SEGMENT = "segment-"  # Begins the name of a large part of those, which other jobs may have too.
FETCHED = "fetched.json"
EPHEMERAL = "passing"  # This folder goes with the pod or machine that it is on.
TRIAL_TEMPLATE = (
    "pattern.json"  # The record of the jobs that this one will make, so that `gc` knows.
)
TEMPLATE_FUNCTION = "pattern.pickle"  # Their function.
CANCEL = "cancel"
OUTPUTS = "outputs"
CHECKPOINT = "checkpoint"
WORK = "work"  # The job's own directory, with each file under its full path.
RETURNED = "returned"  # The files of the paths in its function's value, as they were then.
VALUES = "values"  # By job, the results of those among its function's arguments.
VALUE_FILES = "value-files"  # On the submitter, the copies of `returned` that `result` has made.
RESTORED = "restored"  # An archive of what earlier attempts left on another machine.
SEEDED = "seeded"  # Empty; made once the job has been given such files.
REPLACED = "replaced"  # The user's files that the job's have replaced, under their full paths.
WRITES = "writes"  # The paths that a local job is known to have written in the user's folder.
OPENS = "opens"  # How a local job opened the files of its own directory for writing.
DELETED = "deleted.json"  # The outputs that a far job deleted, once its baseline has gone.
INVENTORY = "inventory.json"  # The manifest of what it left on scratch, which may be purged.
NO_ENTRY = "no-entry"  # Empty; no client can reach the machine that this folder is on.
IS_ARGUMENT = "is-argument"  # Empty; another job has been submitted with this one's value.
HAS_GUESTS = "has-guests"  # Empty; jobs that this one submitted run in its directory.

# In each attempt's folder.
AGENT_EVENTS = "agent.jsonl"
RUNNER_EVENTS = "runner.jsonl"
OUTPUT = "output"
METRICS = "metrics.jsonl"
LAST_VALUES = "last-values.json"  # Of the metrics up to some offset, if they are long.
RESULT = "result"
FINISHED_CALLS = "finished-calls"  # The outcomes of a chunk's calls, until there is a result.
FAILURE = "failure.json"
FACTS = "facts.jsonl"  # The packages, and what the function returned.
IMPORTED = "imported.json"
STOPPING = "stopping"
SUMMARY = "summary.json"
FILES = "files"  # On the submitter, an archive of the files that the attempt left.
IMAGE_ID = "image"  # On the submitter, that of a pod's image.
HOME = "home"
CONTAINER = "container"
TORN = "torn.json"
NOTICES = "notices.jsonl"

# In the attempt's folder of a distributed job.
RANK_PLAN = "seats.json"
RANK_PIDS = "pids.json"
RANKS = "ranks"
RESULTS = "results"
BLAME = "blame.json"
DONE = "done"
UNANSWERED = "unanswered"


def is_segment(name: str) -> bool:
    """Whether a file's name is that of a segment, as `segments.py` gives them."""
    return name.startswith(SEGMENT) and bool(re.fullmatch(r"\w+(-[0-9a-f]{32}){2}", name))


def in_attempt(attempt: int, name: str = "") -> str:
    """The name, within a job's folder, of one attempt's file."""
    return f"attempt-{attempt}/{name}"


def split_attempt(name: str) -> tuple[int, str]:
    """The attempt and the file that a name stands for. The reverse of `in_attempt`."""
    folder, _, file = name.partition("/")
    return int(folder.removeprefix("attempt-")), file


class Progress(NamedTuple):
    """A job's latest attempt, as its events tell it."""

    attempt: int = 1
    overrides: Options = {}  # What a retry changed in the options.
    previous: Status | None = None  # How the attempt before it ended.
    granted: dict[str, Any] | None = None  # This and the next are the events of those names.
    started: dict[str, Any] | None = None
    usage: Usage = Usage()
    ended: Status | None = None  # Set only when no attempt follows.
    missing: Sequence[str] = ()  # The files and modules that its last words say were not found.
    losses: str = ""  # What its log or metrics lack so far, in sentences.
    is_log_cut: bool = False  # Whether it ended with a log that lacks some of its output.
    failed_rank: str = ""  # The title of the rank that failed first, such as `Rank 2`.
    pause: Pause = Pause()

    def resources(self, spec: JobSpec) -> Resources:
        """What this attempt asks for. A retry may have more memory than the job's options say."""
        if not self.overrides:
            return spec.resources
        return Resources(spec.cpus, self.overrides["memory"], spec.resources.gpus)


def brief_events(data: bytes) -> bytes:
    """The first and the last two lines of a file of events. Later ones outdate those between."""
    lines = data.splitlines(keepends=True)
    if len(lines) <= 3:
        return data
    return lines[0] + lines[-2] + lines[-1]


def _latest_events(read: Callable[[str], bytes], attempt: int) -> dict[Any, dict[str, Any]]:
    """An attempt's latest event of each kind, by the kind's name."""
    # The runner's word comes last, so that it stands if the agent also gave one.
    lines = read(in_attempt(attempt, AGENT_EVENTS)).splitlines()
    lines += brief_events(read(in_attempt(attempt, RUNNER_EVENTS))).splitlines()
    return {event.get("event"): event for event in json_lines(b"\n".join(lines))}


def read_progress(read: Callable[[str], bytes]) -> Progress:
    """Follow the attempts to the latest. `read` gives a file of the job's folder, or nothing."""
    attempt = 1
    overrides: Options = {}
    previous = None
    while True:
        events = _latest_events(read, attempt)
        end_event = events.get("ended", {})
        ended = Status.from_json(end_event["status"]) if end_event else None
        if not end_event or end_event["retry"] is None:
            break
        attempt += 1
        overrides = end_event["retry"]
        previous = ended
    usage_event = events.get("usage", {})
    return Progress(
        attempt=attempt,
        overrides=overrides,
        previous=previous,
        granted=events.get("granted"),
        started=events.get("started"),
        usage=usage_from(usage_event) if usage_event else Usage(),
        ended=ended,
        missing=end_event.get("missing", ()),
        losses=usage_event.get("losses", ""),
        is_log_cut=end_event.get("log_cut", False),
        failed_rank=end_event.get("failed_rank", ""),
        pause=Pause() if ended else from_fields(Pause, usage_event.get("pause", {})),
    )


def _file_time_now(path: str) -> float:
    """The time by the clock of a file's file system, which on NFS is not this machine's."""
    append(path, b"")
    os.utime(path)
    return os.path.getctime(path)


class JobFolder:
    """A job's folder on a file system that this process can reach."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __truediv__(self, name: str) -> str:
        is_jobs_file = name.partition("/")[0] in (WORK, OUTPUTS, CHECKPOINT, RETURNED)
        return f"{self.files if is_jobs_file else self.path}/{name}"

    @property
    def files_link(self) -> str:
        jobs, id = os.path.split(self.path)
        return f"{os.path.dirname(jobs)}/{FILE_LINKS}/{id}"

    @cached_property
    def files(self) -> str:
        """The folder that has `work`, `outputs` and `checkpoint`: this one, or one on scratch."""
        try:
            return os.readlink(self.files_link)
        except OSError:
            return self.path

    @property
    def is_on_scratch(self) -> bool:
        return self.files != self.path

    def record(self) -> Record:
        return Record.from_json(read_json(self / RECORD))

    def segments(self) -> list[str]:
        """The names of the files that hold the large parts of its pickles."""
        try:
            return sorted(filter(is_segment, os.listdir(self.path)))
        except OSError:
            return []

    def pickle_files(self) -> list[str]:
        """The names of the files that hold its function and arguments."""
        return [*self.segments(), FUNCTION, ARGUMENTS]

    def trial_templates(self) -> list[Record]:
        """The templates of the jobs that this one will make, as a sweep's driver does."""
        return [Record.from_json(data) for data in json_lines(read_bytes(self / TRIAL_TEMPLATE))]

    def progress(self) -> Progress:
        return read_progress(lambda name: read_bytes(self / name))

    def cancelled(self) -> bool:
        return os.access(self / CANCEL, os.F_OK)

    def cancel(self, ending: Status | None = None) -> None:
        """Ask for the job to end. `ending` is to be its status if it has not started."""
        append(self / CANCEL, json_line(status_in_event(ending)) if ending else b"")

    def requested_ending(self) -> Status | None:
        """The first `ending` that `cancel` was given, if any."""
        ending = read_json_or_none(self / CANCEL)
        return None if ending is None else Status.from_json(ending)

    def make(self, name: str) -> None:
        """Create a folder within this one, unless it is there."""
        if self.is_on_scratch:  # A purge may have taken it while it was empty.
            os.makedirs(self.files, 0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self / name, 0o700)

    def claim(self, attempt: int) -> bool:
        """Become the one runner of an attempt. False if another was first."""
        self.make(in_attempt(attempt))
        try:
            os.close(
                open_private(self / in_attempt(attempt, RUNNER_EVENTS), os.O_CREAT | os.O_EXCL)
            )
        except FileExistsError:
            return False
        return True

    def claimed(self, attempt: int) -> bool:
        return os.access(self / in_attempt(attempt, RUNNER_EVENTS), os.F_OK)

    def note(self, attempt: int, file: str, event: str, /, **facts: object) -> None:
        """Add an event to one of an attempt's files of events."""
        line = json_line({"event": event, "time": time.time(), **facts})
        append_lines(self / in_attempt(attempt, file), line)

    def end(self, file: str, status: Status, retry: Options | None, **facts: object) -> None:
        """Record how an attempt ended. `retry` has the next one's overrides, if one follows.

        An ending that replaces an earlier one in the file keeps those of its facts that are not
        given, since only the runner could know them.
        """
        earlier = self._latest_ending(status.attempt, file)
        facts = {**earlier, **facts, "status": status_in_event(status), "retry": retry}
        facts.pop("event", None)
        facts.pop("time", None)
        if not earlier:
            facts["file_time"] = _file_time_now(self / in_attempt(status.attempt, file))
        self.note(status.attempt, file, "ended", **facts)

    def amend(self, attempt: int, change: Callable[[Status], Status]) -> None:
        """Record another ending for an attempt that has one. Whether it is retried stays."""
        for file in (RUNNER_EVENTS, AGENT_EVENTS):
            if latest := self._latest_ending(attempt, file):
                status = change(Status.from_json(latest["status"]))
                self.end(file, status, latest["retry"])
                return

    def _latest_ending(self, attempt: int, file: str) -> dict[str, Any]:
        """The last `ended` event in one of an attempt's files of events. Empty if it has none."""
        data = read_bytes(self / in_attempt(attempt, file))
        if b'"ended"' not in data:  # As is usual, and a long job has many other events.
            return {}
        endings = [event for event in json_lines(data) if event.get("event") == "ended"]
        return endings[-1] if endings else {}
