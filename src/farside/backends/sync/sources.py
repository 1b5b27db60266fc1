"""Where a client gets what it lacks of a job: from the job's own folder, or from its store."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from farside.backends.rpc.node.codec import HandlerSpec
from farside.backends.sync.node.artifacts import chunks
from farside.backends.sync.node.stored import Index, StoredJob
from farside.backends.sync.node.summary import GROWING, Summary
from farside.node.workdir.manifest import Manifest, checked_name
from farside.node.workdir.stream import FilePart, FileRequest, stream_parts_ahead
from farside.state.files import json_line
from farside.state.job_folder import NOTICES, OUTPUT, RECORD, in_attempt

if TYPE_CHECKING:
    from farside.backends.host.job_folders import JobFolders
    from farside.backends.rpc.client import RpcClient
    from farside.state.object_store import Store

# The bytes that one request for a file asks for.
_FIRST_READ = 2**20
_LATER_READS = 2**22

_CHUNKS_AT_ONCE = 16  # Of a log in a store. A day of steady printing is thousands of small ones.


class Source(Protocol):
    """A place that has a job's files. Any method raises `TargetError` if it cannot be reached."""

    is_metered: bool  # Whether reads are slow or paid for, so that a log is worth keeping here.

    def open(self, attempt: int, file: str, offset: int = 0) -> BinaryIO:
        """One of an attempt's own files. Raises `FileNotFoundError`."""

    def manifest(self, attempt: int) -> Manifest:
        """The job's files, as its latest attempt has them. That is no later than `attempt`."""

    def fetch(self, attempt: int, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        """Some of those files, each whole before the next, in any order."""

    def is_removed(self) -> bool:
        """Whether it has nothing of the job any more."""


class _Pieces(io.RawIOBase):
    """A file that reads from an iterator of bytes."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def _as_file(pieces: Iterator[bytes]) -> BinaryIO:
    return io.BufferedReader(_Pieces(pieces))


class RpcSource:
    """A job's own folder, on a server, a cluster or a running pod. `kind` reads it there.

    If it is `patient`, a transfer waits for a machine that has stopped answering.
    """

    is_metered = False

    def __init__(
        self, session: Callable[[], RpcClient], kind: type[JobFolders], job: str, *, patient: bool
    ) -> None:
        self._session = session
        self._patient = patient
        self._kind = kind
        self._job = job

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        """Any file of the folder. A read that comes back short has found its end."""
        is_followed = os.path.basename(name) in (OUTPUT, NOTICES)  # Its reader will come again.
        session = self._session()
        server = session.server(patient=self._patient and not is_followed)
        data = server.read(HandlerSpec.of(self._kind), self._job, name, offset, size)
        if data is None:
            raise FileNotFoundError(f"{session.shell.name} has no {name}")
        return bytes(data)

    def open(self, attempt: int, file: str, offset: int = 0) -> BinaryIO:
        name = in_attempt(attempt, file)

        def pieces(data: bytes, offset: int) -> Iterator[bytes]:
            size = _FIRST_READ
            yield data
            while len(data) == size:
                offset += size
                size = _LATER_READS
                data = self.read(name, offset, size)
                yield data

        return _as_file(pieces(self.read(name, offset, _FIRST_READ), offset))

    def manifest(self, attempt: int) -> Manifest:
        manifest = self._session().handler(self._kind).files(self._job)
        return {checked_name(name): entry for name, entry in manifest.items()}

    def fetch(self, attempt: int, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        def read(batch: Sequence[FileRequest]) -> list[FilePart]:
            folders = self._session().handler(self._kind, patient=self._patient)
            return folders.read_parts(self._job, batch)

        return stream_parts_ahead(read, requests)

    def is_removed(self) -> bool:
        try:
            self.read(RECORD, size=1)
        except FileNotFoundError:
            return True
        return False


class StoreSource:
    """A job's prefix in a store. `store` is called only once something must be read."""

    is_metered = True

    def __init__(self, store: Callable[[], Store], job: str) -> None:
        self._store = store
        self._id = job

    @cached_property
    def _job(self) -> StoredJob:
        return StoredJob(self._store(), self._id)

    def summary(self, attempt: int) -> Summary | None:
        return self._job.summary(attempt)

    def put_note(self, name: str, data: bytes) -> None:
        """Store a small file for the other computers that follow the job."""
        self._job.store.put(self._job.prefix + name, data)

    def read_note(self, name: str) -> bytes | None:
        return self._job.store.read(self._job.prefix + name)

    def open(self, attempt: int, file: str, offset: int = 0) -> BinaryIO:
        store = self._job.store
        key = self._job.prefix + in_attempt(attempt, file)
        if file == NOTICES:  # A machine stores its ending first, and sends word of it then.
            summary = self.summary(attempt)
            events = summary.events.get(NOTICES, ()) if summary else ()
            return io.BytesIO(b"".join(map(json_line, events)))
        if file in GROWING:
            return _as_file(self._log_chunks(key, offset))
        return _as_file(chunks(store.read, key, store.size(key), offset))

    def _log_chunks(self, key: str, offset: int) -> Iterator[bytes]:
        """A log from an offset on. Each of its chunks is named by its own offset."""
        from concurrent.futures import ThreadPoolExecutor

        store = self._job.store
        sizes = store.sizes(key)
        names = [name for name in sorted(sizes) if int(name) + sizes[name] > offset]
        with ThreadPoolExecutor(_CHUNKS_AT_ONCE) as pool:
            for first in range(0, len(names), _CHUNKS_AT_ONCE):
                batch = names[first : first + _CHUNKS_AT_ONCE]
                read = pool.map(store.read, [f"{key}/{name}" for name in batch])
                for name, chunk in zip(batch, read):
                    start = int(name)
                    if start <= offset < start + sizes[name]:
                        data = (chunk or b"")[offset - start :]
                        offset += len(data)
                        yield data

    def _index(self, attempt: int) -> Index:
        _, index = self._job.last_index(attempt)
        return index

    def manifest(self, attempt: int) -> Manifest:
        return self._index(attempt).manifest

    def fetch(self, attempt: int, requests: Sequence[FileRequest]) -> Iterator[FilePart]:
        return self._job.parts(self._index(attempt), requests)

    def is_removed(self) -> bool:
        return not self._job.last_attempt()
