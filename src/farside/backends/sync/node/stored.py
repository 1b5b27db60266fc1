"""A job's files in a store: chunks, an index that lists them, and how to read them back.

Nothing is overwritten. A summary names the index, so a save is in force only once it is whole.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.backends.sync.node.artifacts import CHUNK
from farside.backends.sync.node.summary import Summary
from farside.model.stored import from_values
from farside.node.workdir.manifest import (
    FileEntry,
    Manifest,
    checked_name,
    manifest_from_json,
    manifest_to_json,
)
from farside.node.workdir.stream import FilePart, FileRequest
from farside.state.job_folder import CHECKPOINT, OUTPUTS, SUMMARY, in_attempt, split_attempt

if TYPE_CHECKING:
    from farside.state.object_store import Store

DATA = "data"  # In a job's prefix: chunks, packs of small chunks, and indexes.
PACK = f"{DATA}/pack-"
_WORTH_A_PACK = 8  # Files, from which a pack is read whole.


class Chunk(NamedTuple):
    """Where a part of a file lies."""

    key: str  # Of an object, within the job's prefix.
    offset: int
    size: int
    digest: str = ""


class Index(NamedTuple):
    """One save of a job's files."""

    manifest: Manifest
    chunks: Mapping[str, Sequence[Chunk]]  # Of each file.
    cwd: str = "/"
    outputs: Sequence[str] = ()  # The job's option, for another job that has it as an input.

    def to_bytes(self) -> bytes:
        data = {**self._asdict(), "manifest": manifest_to_json(self.manifest)}
        return json.dumps(data).encode()

    @classmethod
    def from_bytes(cls, text: bytes) -> Index:
        data = json.loads(text)
        chunks = {
            name: [from_values(Chunk, values) for values in of_file]
            for name, of_file in data["chunks"].items()
        }
        manifest = manifest_from_json(data["manifest"])
        return cls(manifest=manifest, chunks=chunks, cwd=data["cwd"], outputs=data["outputs"])

    def keys(self) -> set[str]:
        """The objects that hold its chunks."""
        return {chunk.key for chunks in self.chunks.values() for chunk in chunks}


def _index_of_format_1(summary: Mapping[str, Any], stored_outputs: Mapping[str, int]) -> Index:
    """The index for a summary of format 1, which lists the files itself, each as one object.

    An output may have been overwritten since, so its size is taken from `stored_outputs`.
    """
    manifest: Manifest = {}
    chunks = {}
    for path, (listed_size, executable) in (summary.get(OUTPUTS) or {}).items():
        size = stored_outputs.get(path, listed_size)
        name = checked_name(f"{OUTPUTS}/{path}")
        manifest[name] = FileEntry(size=size, executable=executable)
        chunks[name] = [Chunk(name, 0, size)]
    for path, (size, executable, version, mtime_ns) in (summary.get(CHECKPOINT) or {}).items():
        name = checked_name(f"{CHECKPOINT}/{path}")
        manifest[name] = FileEntry(size=size, executable=executable, mtime_ns=mtime_ns)
        chunks[name] = [Chunk(f"{CHECKPOINT}/{version}/{path}", 0, size)]
    return Index(manifest, chunks)


class StoredJob:
    """Reads one job's prefix of a store."""

    def __init__(self, store: Store, job: str) -> None:
        self.store = store
        self.prefix = f"jobs/{job}/"
        self._last_pack_key = ""
        self._last_pack = b""

    def _summary_json(self, attempt: int) -> dict[str, Any] | None:
        data = self.store.read(self.prefix + in_attempt(attempt, SUMMARY))
        return dict(json.loads(data)) if data else None

    def summary(self, attempt: int) -> Summary | None:
        data = self._summary_json(attempt)
        return Summary.from_json(data) if data else None

    def last_attempt(self) -> int:
        """The number of the latest attempt in the store, for a caller that has no record."""
        attempt = 0
        for name in self.store.sizes(self.prefix.rstrip("/")):
            if name.startswith("attempt-"):
                number, _ = split_attempt(name)
                attempt = max(attempt, number)
        return attempt

    def last_index(self, attempts: int) -> tuple[str | None, Index]:
        """The latest save of the first so many attempts, with its key. It may be empty."""
        for attempt in range(attempts, 0, -1):
            summary = self._summary_json(attempt) or {}
            if summary.get(OUTPUTS) or summary.get(CHECKPOINT):
                return None, _index_of_format_1(summary, self.store.sizes(self.prefix + OUTPUTS))
            if key := summary.get("index_key"):
                if data := self.store.read(self.prefix + key):
                    return key, Index.from_bytes(data)
                if self._summary_json(attempt) != summary:  # A later save has just replaced it.
                    return self.last_index(attempts)
        return None, Index({}, {})

    def parts(self, index: Index, requests: Iterable[FileRequest]) -> Iterator[FilePart]:
        """Yield files in the order in which they are stored, so that each pack is read once."""
        ordered = sorted(requests, key=lambda request: list(index.chunks.get(request.name, ())))
        for request in ordered:
            if request.name in index.chunks:
                yield from self._parts_of(request, index.chunks[request.name], len(ordered))
            else:
                yield FilePart(request.name, offset=0, data=None)

    def _parts_of(
        self, request: FileRequest, chunks: Sequence[Chunk], files: int
    ) -> Iterator[FilePart]:
        """Yield one file. `files` is how many are being read in all."""
        total = sum(chunk.size for chunk in chunks)
        position = request.offset
        if position >= total:
            yield FilePart(request.name, position, b"")
        start = 0  # Of the chunk, within the file.
        for chunk in chunks:
            while position < start + chunk.size:
                size = min(CHUNK, start + chunk.size - position)
                data = self._read(chunk.key, chunk.offset + position - start, size, files)
                if not data:
                    yield FilePart(request.name, offset=0, data=None)
                    return
                is_last = position + len(data) >= total
                yield FilePart(request.name, position, data, last=is_last)
                position += len(data)
            start += chunk.size

    def _read(self, key: str, offset: int, size: int, files: int) -> bytes | None:
        if not key.startswith(PACK) or files < _WORTH_A_PACK:
            return self.store.read(self.prefix + key, offset, size)
        if key != self._last_pack_key:
            self._last_pack = self.store.read(self.prefix + key) or b""
            self._last_pack_key = key
        return self._last_pack[offset : offset + size]
