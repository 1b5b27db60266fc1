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
    private,
    read_bytes,
    remove_tree,
    write_json,
    write_whole,
)
from farside.state.home import Home
from farside.state.job_folder import RECORD

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_BLOCK = 2**16
_ENTRY = re.compile(rb'\["(\w{8})", "(?=.*\]$)', re.MULTILINE)

Chunks = list[Union[bytes, memoryview]]
DAMAGED = (OSError, ValueError, KeyError, TypeError)


def new_id() -> str:
    """Eight characters that start with a digit and end with a letter: not a word, not a number."""
    first, *middle, last = os.urandom(8)
    return "".join(_ALPHABET[n] for n in (first % 10, *(n % 32 for n in middle), 16 + last % 16))


def is_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-z]{8}", text) is not None


def is_part(text: str) -> bool:
    """Whether it names a job's folder on any host: an id, or ID.NODE."""
    return re.fullmatch(r"[0-9a-z]{8}(\.[0-9]+)?", text) is not None


def _ids_in(index: bytes) -> list[str]:
    return [id.decode() for id in _ENTRY.findall(index)]


class JobStore:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._folder = f"{home.path}/jobs"
        self._index = f"{home.path}/index.jsonl"
        # A hole as long as the index, which takes no room.
        self._length = f"{home.path}/index.length"

    def add(self, record: Record, files: dict[str, Chunks], like: dict[str, str]) -> None:
        """Store a job. `like` names files that another job already has, to link where possible."""
        self._ensure_index()
        folder = self.home.job(record.id)
        os.mkdir(folder.path, 0o700)
        for name, source in like.items():
            link_or_copy(source, folder / name)
        for name, chunks in files.items():
            write_whole(folder / name, chunks)
        self._add_to_index(json_line([record.id, record.name]))
        write_json(folder / RECORD, record.to_json())

    def exists(self, id: str) -> bool:
        return is_id(id) and os.path.exists(self.home.job(id) / RECORD)

    def record(self, id: str) -> Record:
        try:
            if (record := self.home.job(id).record()).id != id:  # Paths are made from it.
                raise ValueError("it has another id")
            return record
        except FileNotFoundError:
            raise Error(f"Job {id} has been removed.") from None
        except DAMAGED as problem:
            raise Error(
                f"The record of job {id} is damaged ({problem}); `farside rm {id}` removes it."
            ) from None

    def is_link(self, id: str) -> bool:
        return os.path.islink(self.home.job(id).path)

    def remove(self, id: str) -> None:
        """Nothing outside its folder is touched, whatever links that has or is."""
        if not is_part(id):
            raise Error(f"{id!r} is not a job's id, so nothing was removed.")
        folder = self.home.job(id)
        if not self.is_link(id):
            remove_tree(folder / RECORD)  # First, so that a half-removed job is not a job.
        with contextlib.suppress(FileNotFoundError):  # Another process is removing it too.
            remove_tree(folder.path)

    def indexed(self) -> list[str]:
        """The ids in the index, of which some may have been removed."""
        return _ids_in(read_bytes(self._index))

    def pruned_index(self) -> list[bytes]:
        lines = read_bytes(self._index).splitlines(keepends=True)
        found = ((line, list(_ENTRY.finditer(line))[-1:]) for line in lines)
        return [
            line[m.start() :] for line, last in found for m in last if self.exists(m[1].decode())
        ]

    def newest(self, name: str | None = None) -> Iterator[str]:
        """Job ids from the newest back. The cost is that of the entries taken, not of the past."""
        if not os.path.isdir(self._folder):
            return
        self._ensure_index()
        ending = b"" if name is None else json.dumps(name).encode() + b"]"
        seen = set()  # A job that was stored again after a crash has two entries.
        with open(self._index, "rb", buffering=0) as index:  # Once, since `gc` may replace it.
            end, rest = index.seek(0, os.SEEK_END), b""
            while end:
                start = max(0, end - _BLOCK)
                lines = (os.pread(index.fileno(), end - start, start) + rest).split(b"\n")
                end, rest = start, lines.pop(0) if start else b""
                for line in reversed(lines):
                    # A crash may have left half an entry before a whole one.
                    found = _ENTRY.findall(line) if line.endswith(ending) else None
                    if found and (id := found[-1].decode()) not in seen and self.exists(id):
                        seen.add(id)
                        yield id

    def _add_to_index(self, lines: bytes) -> None:
        due = length_of(self._length) + len(lines)  # A loss since the last look stays in sight.
        append_lines(self._index, lines)
        self._expect(max(due, length_of(self._index)))

    def _expect(self, size: int) -> None:
        with open(self._length, "ab", opener=private) as length:
            length.truncate(size)

    def _restore_index(self) -> None:
        left = read_bytes(self._index)
        lines = b"".join(self._entries({*os.listdir(self._folder)} - {*_ids_in(left)}))
        self._expect(len(left) + len(lines))  # First, so that a restore that fails is done again.
        append_lines(self._index, lines)

    def _entries(self, ids: Iterable[str]) -> list[bytes]:
        found = []
        for id in ids:
            with contextlib.suppress(Error, *DAMAGED):
                record = self.home.job(id).record()
                found.append((record.submitted, id, record.name))
        return [json_line(entry[1:]) for entry in sorted(found)]

    def _ensure_index(self) -> None:
        if os.path.exists(self._index) and os.path.isdir(self._folder):
            if length_of(self._length) > length_of(self._index):  # Pruned, or cut short.
                self._restore_index()
            return
        self.home.make(self._folder)
        # Not over one to which another process may already be adding.
        create_whole(self._index, b"".join(self._entries(os.listdir(self._folder))))
