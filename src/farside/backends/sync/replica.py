"""The submitter's copy of the folder of a job that runs on another machine.

Summaries bring its events. Whatever else it lacks is read from its source when that is asked for.
Several processes may keep it at once: whatever they write, they write the same.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from farside.backends.sync.node.artifacts import CHUNK
from farside.backends.sync.node.summary import GROWING, WHOLE, Event, Summary
from farside.backends.sync.sources import Source, StoreSource
from farside.model import endings
from farside.model.errors import Removed, TargetError
from farside.model.policy import retry_with
from farside.model.status import Reason, Status
from farside.node.workdir.archive import Archive
from farside.node.workdir.manifest import FILE, Manifest
from farside.node.workdir.scan import list_files
from farside.node.workdir.stream import FilePart, FileRequest, read_parts, stream_parts
from farside.state.build_once import build_lock, once
from farside.state.files import (
    append_lines,
    discard,
    json_line,
    json_lines,
    length_of,
    open_private,
    read_bytes,
    read_json_or_none,
    within,
    write_json,
    write_whole,
)
from farside.state.home import Home
from farside.state.job_folder import (
    AGENT_EVENTS,
    FETCHED,
    FILES,
    NOTICES,
    OUTPUT,
    RUNNER_EVENTS,
    SUMMARY,
    in_attempt,
    split_attempt,
)
from farside.state.log_frames import gap


def _preemption_in(summary: Summary) -> Status | None:
    """The last ending in a summary which says that the attempt was stopped from outside."""
    preemption = None
    for events in summary.events.values():
        for event in events:
            if "status" in event and event["status"]["reason"] == Reason.PREEMPTED:
                preemption = Status.from_json(event["status"])
    return preemption


def _is_ending(event: Event) -> bool:
    return event.get("event") == "ended"


class Replica:
    """One job's copy. Its `source` outlasts the job; a pod with no store or volume has none."""

    def __init__(self, home: Home, job: str, source: Source | None) -> None:
        self._home = home
        self._job = job
        self._source = source
        self.folder = home.job(job)

    @property
    def is_fetched(self) -> bool:
        """Whether the job is over, and all that is not here is at its source."""
        return os.path.exists(self.folder / FETCHED)

    @property
    def has_source(self) -> bool:
        return self._source is not None

    @property
    def stored(self) -> StoreSource | None:
        """Its source, if that is a store."""
        return self._source if isinstance(self._source, StoreSource) else None

    def mark_fetched(self) -> None:
        write_json(self.folder / FETCHED, {})
        discard(self._home.away(self._job))

    # What the far side tells.

    def apply_summary(self, summary: Summary, live: Source | None = None) -> None:
        """Take in a summary. `live` is the job's own folder, for as long as that is there."""
        attempt = summary.attempt
        for file in GROWING:
            self._fill(attempt, file, summary.sizes.get(file, 0), live)
        if live and not self._source:  # There will be no other chance.
            with contextlib.suppress(TargetError, FileNotFoundError):
                self._fetch_whole(summary, live)
        with build_lock(f"{self._home.path}/replicas"):
            known = self._sizes(attempt)
            sizes = dict(known or {})
            for file, size in summary.sizes.items():
                sizes[file] = max(size, sizes.get(file, 0))
            if sizes != known:
                write_json(self._path(in_attempt(attempt, SUMMARY)), {"sizes": sizes})
            for file in (NOTICES, AGENT_EVENTS, RUNNER_EVENTS):  # The ending comes last.
                if file in summary.events:
                    self._add_events(attempt, file, summary.events[file])

    def apply_stored_summaries(self) -> Status | None:
        """Take in what a store has of the current attempt, and of any after it.

        An ending from outside is returned instead, to be told by the platform, which knows why.
        """
        if not isinstance(self._source, StoreSource):
            return None
        stopped = None
        last_fetched = 0
        while (attempt := self.folder.progress().attempt) > last_fetched:
            last_fetched = attempt
            summary = self._source.summary(attempt)
            if not summary:
                continue
            if preemption := _preemption_in(summary):
                stopped = preemption
                summary = summary.without_ending()
            self.apply_summary(summary)
        return stopped

    def add(self, attempt: int, file: str, offset: int, data: bytes, live: Source | None) -> None:
        """Take in a piece of a file that grows."""
        name = in_attempt(attempt, file)
        if self._fill(attempt, file, offset, live) and self._length(name) < offset + len(data):
            self._write(name, offset, data)

    def keep(self, name: str, data: bytes) -> None:
        """Take in a whole file of an attempt's folder."""
        if not os.path.normpath(name).startswith("attempt-"):
            raise TargetError(f"Job {self._job} names a file outside its attempts: {name!r}.")
        write_whole(self._path(name), [data])

    def take_offer(self, summary: Summary, archive: Archive, live: Source) -> None:
        """Fetch all that a pod has left of an attempt. Raises if some of it cannot be had."""
        archive = archive._replace(path=self._archive_path(summary.attempt))

        def fetch(mark: str) -> None:
            self._fetch_whole(summary, live)
            requests = [FileRequest(name) for name in archive.names()]
            archive.fill(live.fetch(summary.attempt, requests))
            write_whole(mark, [])

        once(self._path(in_attempt(summary.attempt, "taken")), fetch)

    def keep_manifest(self, attempt: int, manifest: Manifest) -> None:
        """Remember the files of a job that has ended, though their contents stay at its source."""
        Archive(self._archive_path(attempt), manifest, self.folder.record().cwd).write_manifest()

    def is_past(self, attempt: int) -> bool:
        """Whether an attempt is known to have ended."""
        progress = self.folder.progress()
        return bool(progress.ended) or progress.attempt > attempt

    def end(
        self,
        ending: Status,
        attempt: int,
        most_memory: int,
        *,
        was_placed: bool,
        again: bool = True,
        cost: float = 0,
        despite_cancel: bool = False,
    ) -> None:
        """End an attempt for which nothing beside the job could speak, unless it has ended.

        `again` says whether the platform could make another. With `despite_cancel` it makes one
        by itself, so that a cancel must be passed on to that one.
        """
        spec = self.folder.record().spec
        with build_lock(f"{self._home.path}/replicas"):
            if self.is_past(attempt):
                return
            progress = self.folder.progress()
            status = endings.of_attempt(ending, attempt, replace(progress.usage, cost=cost))
            retry = retry_with(
                spec,
                progress.resources(spec),
                status,
                most_memory,
                was_placed=was_placed,
                is_cancelled=self.folder.cancelled() and not despite_cancel,
            )
            self.folder.make(in_attempt(attempt))
            self.folder.end(AGENT_EVENTS, status, retry if again else None)

    # What the client asks.

    def open(self, name: str, offset: int = 0) -> BinaryIO:
        """One of an attempt's own files. Raises `FileNotFoundError`."""
        try:
            return self._open(name, offset)
        except FileNotFoundError:
            attempt, file = split_attempt(name)
            if file in (*GROWING, *WHOLE) and self._lacks(attempt, file):
                self._check_not_removed()
            raise

    def _check_not_removed(self) -> None:
        """Raise `Removed` if the job has run and ended, and its source has no trace of it."""
        has_run = self.is_fetched and self.folder.progress().started
        if self._source and has_run and self._source.is_removed():
            raise Removed(
                f"Job {self._job} has been removed from its target, as by `farside rm` on another "
                f"computer. `farside rm {self._job}` removes what this one has of it."
            )

    def _open(self, name: str, offset: int) -> BinaryIO:
        if self._source:
            attempt, file = split_attempt(name)
            if file == NOTICES and self.is_past(attempt):
                self._fetch_notices(attempt, self._source)
            elif file in WHOLE and self._lacks(attempt, file):
                self._fetch_once(attempt, file, self._source)
            elif file in GROWING and self._lacks(attempt, file):
                skips_ahead = offset > self._length(name)  # As to the last lines of a long log.
                if skips_ahead or not self._source.is_metered:
                    return self._source.open(attempt, file, offset)
                self._copy_log(attempt, file, self._source)
                if self._lacks(attempt, file):
                    self._check_not_removed()
        found = open(self.folder / name, "rb")  # noqa: SIM115
        found.seek(offset)
        return found

    def files(self) -> Manifest:
        """All the job's files, whether they are here or at its source."""
        attempt = self.folder.progress().attempt
        latest = self._archive(attempt)
        if self._source and latest and latest.complete:
            return latest.manifest
        here = {name: archive.manifest[name] for name, archive in self._held_here().items()}
        if not self._source:
            return here
        there = self._source.manifest(attempt)
        if not there:
            self._check_not_removed()
        return {**there, **here}

    def fetch(self, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        """Yield some of the job's files, from here where they are here."""
        held = self._held_here()
        here = [request for request in requests if request.name in held or not self._source]
        away = [request for request in requests if request.name not in held and self._source]

        def path_of(name: str) -> str:
            return f"{held[name].path}/{name}" if name in held else self.folder / name

        yield from stream_parts(partial(read_parts, path_of), here)
        if away and self._source:
            yield from self.fetch_from_source(away)

    def fetch_from_source(self, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        assert self._source is not None
        is_checked = False
        for part in self._source.fetch(self.folder.progress().attempt, requests):
            if part.data is None and not is_checked:
                self._check_not_removed()
                is_checked = True
            yield part

    def has_everything(self) -> bool:
        """Whether the source has nothing of a job that has ended that is not here too."""
        attempts = range(1, self.folder.progress().attempt + 1)
        latest = self._archive(attempts[-1])
        if not (latest and latest.complete and all(map(latest.has, latest.names()))):
            return False
        own_files = (*GROWING, *WHOLE)
        return not any(self._lacks(attempt, file) for attempt in attempts for file in own_files)

    def files_elsewhere(self) -> Manifest | None:
        """Those files of a job that has ended that are not here. None if their list is not."""
        latest = self._archive(self.folder.progress().attempt)
        if not (latest and latest.complete):
            return None
        held = self._held_here()
        return {name: entry for name, entry in latest.manifest.items() if name not in held}

    def as_archive(self) -> tuple[Archive, dict[str, str]]:
        """The job's files that are here, and by name the paths of their contents."""
        held = self._held_here()
        manifest = {name: archive.manifest[name] for name, archive in held.items()}
        merged = Archive("", manifest, self.folder.record().cwd)
        return merged, {name: f"{held[name].path}/{name}" for name in merged.names()}

    # The job's files.

    def _archive_path(self, attempt: int) -> str:
        return self.folder / in_attempt(attempt, FILES)

    def _archive(self, attempt: int) -> Archive | None:
        return Archive.read(self._archive_path(attempt))

    def _held_here(self) -> dict[str, Archive]:
        """The archive that has the latest version of each entry, if that is here."""
        last = self.folder.progress().attempt
        if self._source:  # It knows better than any earlier attempt's archive.
            archives = [self._archive(last)]
        else:  # In format 1, a pod's outputs lie in the folder itself.
            in_folder = Archive(self.folder.path, list_files(self.folder), "/")
            archives = [in_folder, *map(self._archive, range(1, last + 1))]
        held: dict[str, Archive] = {}
        for archive in filter(None, archives):
            if archive.complete:
                held = {name: each for name, each in held.items() if name in archive.manifest}
            for name, entry in archive.manifest.items():
                if entry.kind != FILE or archive.has(name):
                    held[name] = archive
        return held

    # An attempt's own files.

    def _path(self, name: str) -> str:
        """Make the folder for a name. That comes from the far side, which may say anything."""
        path = os.path.normpath(self.folder / name)
        if not within(path, self.folder.path):
            raise TargetError(f"Job {self._job} names a file outside its folder: {name!r}.")
        self._home.make(os.path.dirname(path))
        return path

    def _length(self, name: str) -> int:
        return length_of(self.folder / name)

    def _write(self, name: str, offset: int, data: bytes) -> None:
        with open(open_private(self._path(name), os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.seek(offset)
            file.write(data)

    def _sizes(self, attempt: int) -> Mapping[str, int] | None:
        """Those of the attempt's own files at the source, if a summary has told them."""
        summary = read_json_or_none(self.folder / in_attempt(attempt, SUMMARY))
        return summary.get("sizes") if summary else None

    def _lacks(self, attempt: int, file: str) -> bool:
        """Whether the source has, or may have, more of a file than is here."""
        name = in_attempt(attempt, file)
        sizes = self._sizes(attempt)
        if sizes is not None:
            return self._length(name) < sizes.get(file, 0)
        # In format 1, a server's job has no summaries, but a list of files that it never wrote.
        fetched = read_json_or_none(self.folder / FETCHED) or {}
        absent = fetched.get("absent")
        return absent is not None and name not in absent and not os.path.exists(self.folder / name)

    def _add_events(self, attempt: int, file: str, events: Sequence[Event]) -> None:
        """Add the events that are newer than those known, and any ending. Nothing follows that."""
        name = in_attempt(attempt, file)
        known = json_lines(read_bytes(self.folder / name))
        if any(_is_ending(event) for event in known):
            return
        latest = max((event.get("time", 0) for event in known), default=0)
        fresh = (event for event in events if event.get("time", 0) > latest or _is_ending(event))
        append_lines(self._path(name), b"".join(map(json_line, fresh)))

    def _fetch_notices(self, attempt: int, source: Source) -> None:
        with contextlib.suppress(FileNotFoundError), source.open(attempt, NOTICES) as file:
            self._add_events(attempt, NOTICES, json_lines(file.read()))

    def _fetch_whole(self, summary: Summary, source: Source) -> None:
        for file in summary.sizes.keys() & WHOLE:
            self._fetch_once(summary.attempt, file, source)

    def _fetch_once(self, attempt: int, file: str, source: Source) -> None:
        def fetch(draft: str) -> None:
            with source.open(attempt, file) as far:
                write_whole(draft, iter(partial(far.read, CHUNK), b""))

        path = self._path(in_attempt(attempt, file))
        if os.path.exists(path) and self._lacks(attempt, file):  # It has been cut short here.
            discard(path)
        once(path, fetch)

    def _copy_log(self, attempt: int, file: str, source: Source, size: int | None = None) -> None:
        """Add to a growing file what a source has beyond it, up to some size."""
        name = in_attempt(attempt, file)
        offset = self._length(name)
        # Through another file, since what is cut off half way would end within a frame.
        with source.open(attempt, file, offset) as far, tempfile.TemporaryFile() as draft:
            shutil.copyfileobj(far, draft, CHUNK)
            if size is not None:
                if offset + draft.tell() < size:
                    raise FileNotFoundError(name)
                draft.truncate(size - offset)
            draft.seek(0)
            while data := draft.read(CHUNK):
                self._write(name, offset, data)
                offset += len(data)

    def _fill(self, attempt: int, file: str, size: int, live: Source | None) -> bool:
        """Have a growing file reach a size. False if that is left to a later read of the source."""
        name = in_attempt(attempt, file)
        if self._length(name) >= size:
            return True
        if live:
            with contextlib.suppress(TargetError, FileNotFoundError):
                self._copy_log(attempt, file, live, size)
                return True
        if self._source:
            return False
        offset = self._length(name)
        if offset < size:  # It is lost, and the log says so.
            self._write(name, offset, gap(size - offset) if file == OUTPUT else b"\0")
            self._write(name, size - 1, b"\n")
        return True
