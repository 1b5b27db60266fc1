"""The submitter's record of its jobs: their folders, and an index that can be deleted."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Union

from farside.model.errors import Error
from farside.model.record import Record
from farside.state.files import (
    append_lines,
    create_whole,
    json_line,
    length_of,
    link_or_copy,
    open_private,
    read_bytes,
    remove_tree,
    write_json,
    write_whole,
)
from farside.state.home import Home
from farside.state.job_folder import RECORD, is_segment

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_FIRST_CHARACTERS = _ALPHABET[:10]
_LAST_CHARACTERS = _ALPHABET[16:]  # None of them is a hexadecimal digit.
_BLOCK = 2**16  # Bytes of the index that are read at once.
# The start of an entry, `["ID", "NAME"]`, on a line that ends as an entry does.
_ENTRY = re.compile(rb'\["(\w{8})", "(?=.*\]$)', re.MULTILINE)

Chunks = list[Union[bytes, memoryview]]  # A file's contents.
RECORD_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
)  # What reading a damaged record may raise.


def new_id() -> str:
    """Eight characters that start with a digit and end with a letter: not a word, not a number."""
    choices = [_FIRST_CHARACTERS, *[_ALPHABET] * 6, _LAST_CHARACTERS]
    draws = os.urandom(len(choices))
    return "".join(choice[draw % len(choice)] for choice, draw in zip(choices, draws))


def is_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-z]{8}", text) is not None


def is_job_folder_name(text: str) -> bool:
    """Whether it names a job's folder on any host: an id, or ID.NODE."""
    return re.fullmatch(r"[0-9a-z]{8}(\.[0-9]+)?", text) is not None


def _ids_in(index: bytes) -> list[str]:
    return [id.decode() for id in _ENTRY.findall(index)]


def _lines_backwards(path: str) -> Iterator[bytes]:
    """A file's lines from the last to the first, read one block at a time."""
    with open(path, "rb", buffering=0) as file:  # Opened once, since `gc` may replace it.
        end = file.seek(0, os.SEEK_END)
        cut_line = b""  # The end of a line that begins in the block before.
        while end:
            start = max(0, end - _BLOCK)
            block = os.pread(file.fileno(), end - start, start)
            lines = (block + cut_line).split(b"\n")
            if start:
                cut_line = lines.pop(0)
            yield from reversed(lines)
            end = start


class JobStore:
    """The jobs of one state folder. The index has a line with the id and name of each, in order."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self._folder = f"{home.path}/jobs"
        self._index = f"{home.path}/index.jsonl"
        # A hole as long as the index should be, which takes no room.
        self._length_file = f"{home.path}/index.length"

    def add(self, record: Record, files: dict[str, Chunks], like: dict[str, str]) -> None:
        """Store a job. `like` names files that another job already has, to link where possible."""
        self._ensure_index()
        folder = self.home.job(record.id)
        os.mkdir(folder.path, 0o700)
        for name, source in like.items():
            link_or_copy(source, folder / name)
        for name, chunks in files.items():
            if is_segment(name):
                from farside.state import segments

                segments.store(self.home, folder / name, chunks, size=sum(map(len, chunks)))
            else:
                write_whole(folder / name, chunks)
        self._add_to_index(json_line([record.id, record.name]))
        write_json(folder / RECORD, record.to_json())

    def make_newest(self, jobs: Iterable[tuple[str, str]]) -> None:
        """Have some stored jobs, each an id and a name, be found as the newest of that name."""
        with contextlib.suppress(OSError):
            self._ensure_index()
            self._add_to_index(b"".join(json_line([id, name]) for id, name in jobs))

    def exists(self, id: str) -> bool:
        return is_id(id) and os.path.exists(self.home.job(id) / RECORD)

    def record(self, id: str) -> Record:
        """Read a job's record. Raises `Error` if it has been removed or is damaged."""
        try:
            record = self.home.job(id).record()
            if record.id != id:  # Paths are made from it.
                raise ValueError("it has another id")
            return record
        except FileNotFoundError:
            raise Error(f"Job {id} has been removed.") from None
        except RECORD_ERRORS as problem:
            raise Error(
                f"The record of job {id} is damaged ({problem}); `farside rm {id}` removes it."
            ) from None

    def is_link(self, id: str) -> bool:
        """Whether a symbolic link stands in the place of a job's folder."""
        return os.path.islink(self.home.job(id).path)

    def remove(self, id: str) -> None:
        """Delete a job's folder, its files on scratch, and the segments that no other job has.

        No link in or to it is followed.
        """
        if not is_job_folder_name(id):
            raise Error(f"{id!r} is not a job's id, so nothing was removed.")
        from farside.state.cache_index import CacheIndex
        from farside.state.segments import delete_if_unused

        folder = self.home.job(id)
        segments = folder.segments()
        if folder.is_on_scratch and os.path.basename(folder.files) == id:
            with contextlib.suppress(FileNotFoundError):
                remove_tree(folder.files)
            remove_tree(folder.files_link)
        if not self.is_link(id):
            CacheIndex(self.home).forget_job(id)
            remove_tree(folder / RECORD)  # First, so that a half-removed job is not a job.
        with contextlib.suppress(FileNotFoundError):  # Another process is removing it too.
            remove_tree(folder.path)
        for name in segments:
            delete_if_unused(self.home, name)

    def indexed(self) -> list[str]:
        """The ids in the index, of which some may have been removed."""
        return _ids_in(read_bytes(self._index))

    def pruned_index(self) -> list[bytes]:
        """The index's lines, without repeats, removed jobs and the half entries of crashes."""
        kept = []
        for line in read_bytes(self._index).splitlines(keepends=True):
            entries = list(_ENTRY.finditer(line))
            if not entries:
                continue
            whole_entry = entries[-1]
            if self.exists(whole_entry[1].decode()):
                kept.append(line[whole_entry.start() :])
        last_of_each = dict.fromkeys(reversed(kept))
        return list(reversed(last_of_each))

    def newest(self, name: str | None = None) -> Iterator[str]:
        """Job ids from the newest back. The cost is that of the entries taken, not of the past."""
        if not os.path.isdir(self._folder):
            return
        self._ensure_index()
        ending = b"" if name is None else json.dumps(name).encode() + b"]"
        seen = set()  # A job has a further entry for each time that the cache has found it.
        for line in _lines_backwards(self._index):
            if not line.endswith(ending):
                continue
            ids = _ENTRY.findall(line)
            if not ids:
                continue
            id = ids[-1].decode()  # A crash may have left half an entry before a whole one.
            if id not in seen and self.exists(id):
                seen.add(id)
                yield id

    def sort_index(self) -> None:
        """Put the index in the order of the submits, once jobs from the past have been added.

        An entry that another process adds meanwhile is missed by its length, and restored.
        """
        ids = list(self.newest())
        sorted_lines = self._index_lines(ids)
        unreadable = set(ids) - set(_ids_in(sorted_lines))  # Their names cannot be had.
        lines = [json_line([id, ""]) for id in sorted(unreadable)]
        write_whole(self._index, [*lines, sorted_lines])

    def _add_to_index(self, lines: bytes) -> None:
        # Counted from the recorded length, so that a loss since the last look stays in sight.
        expected = length_of(self._length_file) + len(lines)
        append_lines(self._index, lines)
        self._record_length(max(expected, length_of(self._index)))

    def _record_length(self, length: int) -> None:
        with open(self._length_file, "ab", opener=open_private) as file:
            file.truncate(length)

    def _restore_index(self) -> None:
        """Add to the index the jobs that it lacks."""
        index = read_bytes(self._index)
        missing = set(os.listdir(self._folder)) - set(_ids_in(index))
        lines = self._index_lines(missing)
        # First, so that a restore that fails is done again.
        self._record_length(len(index) + len(lines))
        append_lines(self._index, lines)

    def _index_lines(self, ids: Iterable[str]) -> bytes:
        """Entries for those of some jobs whose records can be read, oldest first."""
        jobs = []
        for id in ids:
            with contextlib.suppress(Error, *RECORD_ERRORS):
                record = self.home.job(id).record()
                jobs.append((record.submitted, id, record.name))
        return b"".join(json_line([id, name]) for _, id, name in sorted(jobs))

    def _ensure_index(self) -> None:
        """Create the index if it is missing, and complete it if it is shorter than it should be."""
        if os.path.exists(self._index) and os.path.isdir(self._folder):
            if length_of(self._length_file) > length_of(self._index):  # Pruned, or cut short.
                self._restore_index()
            return
        self.home.make(self._folder)
        # Not over one to which another process may already be adding.
        create_whole(self._index, self._index_lines(os.listdir(self._folder)))
