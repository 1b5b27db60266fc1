"""Sends many files as one stream of parts, so that none costs a round trip of its own."""

from __future__ import annotations

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import NamedTuple

from farside.model.units import MIB
from farside.node.workdir.manifest import Manifest, is_log
from farside.state.disk_full import retry_while_full
from farside.state.files import discard, draft_beside

BATCH_BYTES = 4 * MIB
_BATCH_FILES = 1000
_MOST_RESTARTS = 3

Version = tuple[int, ...]  # Differs once a file has changed.


class FileRequest(NamedTuple):
    """Asks for a file from some offset to its end."""

    name: str
    offset: int = 0
    version: Version | None = None  # Of the parts so far. If the file has another, it starts anew.


class FilePart(NamedTuple):
    """Some bytes of a file. A part at offset 0 begins the file, even if others came before."""

    name: str
    offset: int
    data: bytes | None  # None if the file is gone or unreadable, or kept changing as it was read.
    last: bool = True
    version: Version | None = None


Reader = Callable[[Sequence[FileRequest]], list[FilePart]]


def read_parts(path_of: Callable[[str], str], requests: Sequence[FileRequest]) -> list[FilePart]:
    """Answer the first so many requests, with one part each. Only the last may be unfinished."""
    parts = []
    room = BATCH_BYTES
    for request in requests:
        part = _read_part(path_of(request.name), request, room)
        parts.append(part)
        room -= len(part.data or b"")
        if room <= 0 or not part.last:
            break
    return parts


def _read_part(path: str, request: FileRequest, limit: int) -> FilePart:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return _unreadable(request.name)
    try:
        before = os.fstat(descriptor)
        version = _version(request.name, before)
        offset = request.offset if request.version in (None, version) else 0
        size = max(0, min(limit, before.st_size - offset))
        data = os.pread(descriptor, size, offset)
        # After a change, the next request finds another version and starts the file anew.
        unchanged = _version(request.name, os.fstat(descriptor)) == version
    finally:
        os.close(descriptor)
    reached_end = not data or offset + len(data) >= before.st_size
    return FilePart(request.name, offset, data, last=reached_end and unchanged, version=version)


def _unreadable(name: str) -> FilePart:
    """The part that says that a file cannot be had."""
    return FilePart(name, offset=0, data=None)


def _version(name: str, found: os.stat_result) -> Version:
    """A file's version. A log keeps its version as it grows, also between two of its parts."""
    if is_log(name):
        return (found.st_ino,)
    return found.st_ino, found.st_mtime_ns, found.st_size


def stream_parts(read: Reader, requests: Iterable[FileRequest]) -> Iterator[FilePart]:
    """Yield whole files, part by part. `read` is `read_parts`, here or on another machine."""
    for batch in _batches(read, requests):
        yield from batch


def stream_parts_ahead(read: Reader, requests: Iterable[FileRequest]) -> Iterator[FilePart]:
    """Like `stream_parts`, but the next batch crosses the network while this one is written."""
    batches = _batches(read, requests)
    arrived: SimpleQueue[list[FilePart] | Exception] = SimpleQueue()

    def take_next() -> None:
        try:
            arrived.put(next(batches, []))
        except Exception as problem:
            arrived.put(problem)

    # A daemon does not keep an interrupted process from ending.
    threading.Thread(target=take_next, daemon=True).start()
    while batch := arrived.get():
        if isinstance(batch, Exception):
            raise batch
        threading.Thread(target=take_next, daemon=True).start()
        yield from batch


def _batches(read: Reader, requests: Iterable[FileRequest]) -> Iterator[list[FilePart]]:
    """Yield each of `read`'s answers, and ask again for the rest of any unfinished file."""
    pending = deque(requests)
    restarts = Counter[str]()
    while pending:
        batch = []
        for part in read(list(islice(pending, _BATCH_FILES))):
            request = pending.popleft()
            if request.version not in (None, part.version):
                restarts[part.name] += 1
                if restarts[part.name] > _MOST_RESTARTS:
                    part = _unreadable(part.name)
            if part.data is not None and not part.last:
                rest = FileRequest(part.name, part.offset + len(part.data), part.version)
                pending.appendleft(rest)
            batch.append(part)
        yield batch


def receive(
    parts: Iterable[FilePart],
    manifest: Manifest,
    destination: Callable[[str], str],
    patience: float = 0,
) -> Iterator[tuple[str, str]]:
    """Write each file beside its destination, and yield its name with the path of that draft.

    The caller renames or deletes the draft. A file that could not be read is passed over.
    Each write waits out a full disk for `patience` seconds.
    """
    descriptor = None
    draft = ""
    try:
        for part in parts:
            entry = manifest[part.name]
            if descriptor is None:
                draft = draft_beside(destination(part.name))
                descriptor = retry_while_full(partial(_create, draft, entry.mode), patience)
            elif part.offset == 0:
                os.ftruncate(descriptor, 0)
            retry_while_full(partial(_write, descriptor, part.data or b"", part.offset), patience)
            if not part.last:
                continue
            if entry.mtime_ns:  # Scripts resume from their newest checkpoint.
                os.utime(descriptor, ns=(entry.mtime_ns, entry.mtime_ns))
            finished = descriptor
            descriptor = None  # First, so that it is not closed again if closing fails.
            os.close(finished)
            if part.data is None:
                os.unlink(draft)
            else:
                yield part.name, draft
    finally:
        if descriptor is not None:
            discard(draft)
            os.close(descriptor)


def _create(path: str, mode: int) -> int:
    """Create a file, and return its descriptor. A file object would double a small one's cost."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(path, flags, mode)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, mode)


def _write(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)
