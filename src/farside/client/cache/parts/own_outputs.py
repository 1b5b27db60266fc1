"""Keeps what a job writes out of its own key.

Code names the files that it writes just as it names those that it reads. So a second run finds
`model.pt` where the first found nothing, and would never be the same work. If the named files have
changed only by the writes of the job that was submitted for them, they count as they were then.
That does not hold for a file that the job had read, since it would now read something else.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from farside.client.cache.parts.digests import digest
from farside.client.cache.parts.named_files import Contents
from farside.model.errors import Error
from farside.model.frozen import is_config_or_script
from farside.model.patterns import Patterns
from farside.model.record import Record
from farside.model.status import State
from farside.node.workdir.provenance import Provenance
from farside.node.workdir.write_log import (
    WriteInterval,
    is_within,
    logged_writes,
    read_entries,
    spans_of,
)
from farside.state import blobs
from farside.state.cache_index import (
    READS,
    SUBMITTER_WRITES,
    CacheIndex,
    has_left_nothing,
    read_note,
)
from farside.state.files import read_json_or_none, within, write_json
from farside.state.home import Home
from farside.state.job_index import RECORD_ERRORS, JobStore

# Libraries write these from compiled code, so no job is seen to open them.
WRITTEN_UNSEEN = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx", ".keras"),
    *(".h5", ".hdf5", ".nc", ".parquet", ".arrow", ".feather", ".db", ".sqlite"),
)
_MOST_NAMESAKES = 1000  # The newest jobs of a name that are looked at.
_MOST_STATES = 4  # Of the same work's files, that are remembered.

FileParts = dict[str, str]  # The digest of each named file or folder, by its name as a part.


class _Earlier(NamedTuple):
    """A named file or folder as it was at a submit. These are stored, as a list."""

    digest: str
    listing: str  # The blob with the digest of each file, by its path.
    changed: list[float]  # As `Contents` has it.


class _Run(NamedTuple):
    """What is known of a job's life and of its writes."""

    record: Record
    ended: float  # Infinity if it has not, or if that is not known.
    spans: list[WriteInterval]  # Empty unless it runs in the user's own folder.
    writes: set[str]
    work: str  # Its key's digest. Empty if it has none.
    # For a local job, what it shares with just the others that the same process submitted.
    submitter: int | None
    reads: set[str]  # As `node/boot/read_log.py` has them. Empty while it may still be joined.
    has_left_nothing: bool  # Whether it is known to have ended with no file written.

    def has_read(self, path: str) -> bool:
        return path in self.reads or "*" in self.reads

    def is_output(self, path: str) -> bool:
        """Whether `outputs` names a path, or the job's function returns it from every call."""
        record = self.record
        if Patterns(record.spec.outputs).match(os.path.relpath(path, record.cwd)):
            return True
        returned = record.call.fixed_paths if record.call else ()
        return any(within(path, os.path.join(record.cwd, each)) for each in returned)

    def may_have_looked_for(self, path: str) -> bool:
        """Whether it may matter to the job that a file is there, though it did not open that.

        A job that writes nothing can only have named a place in order to look in it.
        """
        folders = (f"{folder}/" for folder in PurePath(path).parents)
        return self.has_left_nothing or not self.reads.isdisjoint(folders)


class OwnOutputs:
    """Settles the named files of one submit's jobs."""

    def __init__(self, home: Home, salt: bytes, asked_for: Container[str]) -> None:
        """`asked_for` has the digests of the work that this process has submitted or found."""
        self.asked_for = asked_for
        self._home = home
        self._salt = salt
        self._store = JobStore(home)
        self._provenance = Provenance(home.path)
        self._listings: dict[str, dict[str, str]] = {}  # Salted, by the digest of the contents.
        self._blobs: dict[str, str] = {}  # Likewise.
        self._runs: dict[str, _Run | None] = {}
        self._verdicts: dict[tuple[object, ...], bool] = {}

    def settle(
        self, named: Mapping[str, Contents], digest_with: Callable[[FileParts], str]
    ) -> FileParts:
        """The parts for some named files. `digest_with` gives the work's digest with such parts."""
        now = {name: self._part(contents) for name, contents in named.items()}
        if CacheIndex(self._home).entries(digest_with(now)):
            return now
        # Among the blobs, so that a collection clears it away.
        note_path = f"{self._home.blobs}/{digest_with({})}.named"
        noted = _read_states(note_path)
        for earlier in (*noted, {}):
            job = self._job_for(digest_with(_parts_of(earlier)))
            if job and self._has_only_its_writes(job, earlier, named):
                return _parts_of(earlier)
        if now not in map(_parts_of, noted):
            with contextlib.suppress(OSError):  # At worst, the job runs again needlessly.
                state = {name: self._as_earlier(each) for name, each in named.items()}
                write_json(note_path, {"states": [state, *noted][:_MOST_STATES]})
        return now

    def _part(self, contents: Contents) -> str:
        return digest(self._salt, contents.digest)

    def _listing(self, contents: Contents) -> dict[str, str]:
        if contents.digest not in self._listings:
            files = {path: digest(self._salt, each) for path, each in contents.files.items()}
            self._listings[contents.digest] = files
        return self._listings[contents.digest]

    def _as_earlier(self, contents: Contents) -> _Earlier:
        if contents.digest not in self._blobs:
            listing = json.dumps(self._listing(contents)).encode()
            self._blobs[contents.digest] = blobs.put(self._home, listing)
        return _Earlier(self._part(contents), self._blobs[contents.digest], list(contents.changed))

    def _job_for(self, work: str) -> _Run | None:
        """The newest job that was submitted for some work, unless it has failed."""
        for entry in CacheIndex(self._home).entries(work):
            if run := self.run_of(entry.job):
                ended = self._home.job(entry.job).progress().ended
                return run if not ended or ended.state == State.SUCCEEDED else None
        return None

    def run_of(self, id: str) -> _Run | None:
        """What is known of a job. None if it has been removed."""
        if id not in self._runs:
            self._runs[id] = None
            with contextlib.suppress(Error, *RECORD_ERRORS):
                record = self._store.record(id)
                self._runs[id] = _read_run(self._home, record)
        return self._runs[id]

    def _has_only_its_writes(
        self, job: _Run, earlier: Mapping[str, _Earlier], named: Mapping[str, Contents]
    ) -> bool:
        if earlier.keys() - named.keys():
            return False
        for name, contents in named.items():
            before = earlier.get(name)
            if before and before.digest == self._part(contents):
                continue
            # The jobs of a map have the same team, and often name the same folder.
            is_reader = "*" in job.reads or not job.reads.isdisjoint(contents.files)
            team = job.record.id if is_reader else job.record.group or job.record.id
            question = (team, before and before.digest, contents.digest)
            if question not in self._verdicts:
                self._verdicts[question] = self._is_changed_by(_Team(self, job), before, contents)
            if not self._verdicts[question]:
                return False
        return True

    def _is_changed_by(self, team: _Team, before: _Earlier | None, contents: Contents) -> bool:
        """Whether a team of jobs has made every change to a file or folder."""
        old = read_json_or_none(f"{self._home.blobs}/{before.listing}") if before else {}
        new = self._listing(contents)
        if old is None or old.keys() - new.keys():
            return False
        changed = [path for path in new if old.get(path) != new[path]]
        writers = {path: self._provenance.writer_of(path) for path in changed}
        return all(team.has_written(path, writers[path], before) for path in changed)

    def namesakes(self, job: _Run) -> Iterator[_Run]:
        ids = itertools.islice(self._store.newest(job.record.name), _MOST_NAMESAKES)
        return filter(None, map(self.run_of, ids))


def _read_states(path: str) -> list[dict[str, _Earlier]]:
    """The named files of some work as they were at its last submits, the newest first."""
    states = (read_json_or_none(path) or {}).get("states", ())
    return [{name: _Earlier(*fields) for name, fields in state.items()} for state in states]


def _parts_of(earlier: Mapping[str, _Earlier]) -> FileParts:
    return {name: each.digest for name, each in earlier.items()}


def _read_run(home: Home, record: Record) -> _Run:
    folder = home.job(record.id)
    spans = spans_of(folder)
    has_ended = folder.progress().ended
    ended = math.inf
    if has_ended:
        ended = spans[-1].ended if spans else record.submitted
    note = read_note(folder)
    return _Run(
        record=record,
        ended=ended,
        spans=[] if record.code.copied else spans,
        writes=logged_writes(folder),
        work=note.digest if note else "",
        submitter=_inode_of(folder / SUBMITTER_WRITES),
        reads=set(read_entries(folder / READS) if has_ended else ()),
        has_left_nothing=has_left_nothing(folder),
    )


def _inode_of(path: str) -> int | None:
    return os.stat(path).st_ino if os.path.exists(path) else None


class _Team:
    """A job, and those others whose writes cannot have made it out of date.

    They are the jobs that it waited for, and the calls of its function that ran beside it or that
    came later in the same run of its script. For a file that it has read, they are only the first.
    """

    def __init__(self, outputs: OwnOutputs, job: _Run) -> None:
        self._outputs = outputs
        self._job = job

    @cached_property
    def _namesakes(self) -> list[_Run]:
        return list(self._outputs.namesakes(self._job))

    def _members(self, path: str) -> Iterator[_Run]:
        """Those whose writes to a path do not count."""
        yield from filter(None, map(self._outputs.run_of, self._job.record.spec.after))
        if not self._job.has_read(path):
            yield self._job
            yield from (other for other in self._namesakes if self._is_sibling(other, path))

    def _is_sibling(self, other: _Run, path: str) -> bool:
        own, theirs = self._job.record, other.record
        if own.group and own.group == theirs.group:
            return True
        if not (own.call and theirs.call):
            return False
        is_of_same_script = (own.call.title, own.call.argv) == (theirs.call.title, theirs.call.argv)
        if not is_of_same_script:
            return False
        if theirs.submitted <= self._job.ended and own.submitted <= other.ended:
            return True
        is_of_same_run = other.submitter is not None and other.submitter == self._job.submitter
        # One that this process has asked for already now comes first.
        is_later = theirs.submitted > own.submitted and other.work not in self._outputs.asked_for
        return is_of_same_run and is_later and not self._job.may_have_looked_for(path)

    def _just_before(self) -> Iterator[_Run]:
        """Earlier jobs of its run. One may have written and ended as this was being submitted."""
        for other in self._namesakes:
            is_of_same_run = other.submitter is not None and other.submitter == self._job.submitter
            if is_of_same_run and other.record.submitted < self._job.record.submitted:
                yield other

    def has_written(self, path: str, writer: str | None, before: _Earlier | None) -> bool:
        """Whether a file is as one of them left it. `writer` is the job that is known to have."""
        if writer:
            is_members = any(member.record.id == writer for member in self._members(path))
            return is_members or self._is_output_of_namesake(path, writer)
        try:
            changed = os.stat(path).st_ctime
        except OSError:
            return False
        jobs = itertools.chain(self._members(path), self._just_before())
        at_work = (job for job in jobs if is_within(job.spans, changed))
        return any(path in each.writes or self._is_written_unseen(path, before) for each in at_work)

    def _is_output_of_namesake(self, path: str, writer: str) -> bool:
        """Whether a file is one of the job's outputs, put there by another job of its name."""
        if self._job.has_read(path) or not self._job.is_output(path):
            return False
        return any(other.record.id == writer for other in self._namesakes)

    def _is_written_unseen(self, path: str, before: _Earlier | None) -> bool:
        """Whether a file that changed while a job ran is its work, though it was not seen to be.

        The user may edit or add a file meanwhile. So that is believed only of a path that the job
        found nothing at, or of a checkpoint in a place that has only ever had such jobs' files.
        """
        if before is None:
            would_be_seen = within(path, self._job.record.code.root) and is_config_or_script(path)
            return not would_be_seen
        if not path.endswith(WRITTEN_UNSEEN):
            return False
        spans = [span for other in self._namesakes for span in other.spans]
        return all(is_within(spans, moment) for moment in before.changed)
