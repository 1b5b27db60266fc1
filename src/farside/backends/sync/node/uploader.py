"""Puts files in a store as chunks, and sends none that the store has already."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from farside.backends.sync.node.stored import DATA, PACK, Chunk, Index, StoredJob
from farside.model.units import MIB

CHUNK = 4 * MIB
_SMALL = MIB  # A smaller chunk goes in a pack.
_AT_ONCE = 3  # Uploads. Their buffers count against a pod's memory.
_DIGEST_LENGTH = 32


class _Pack:
    """Small chunks that will be one object."""

    def __init__(self) -> None:
        self.key = PACK + os.urandom(8).hex()
        self.data = bytearray()


class Uploader:
    """Stores the files of one save. Its chunks are all in the store once `finish` has returned.

    `created` gets the key of each object before that is written, so that none is forgotten.
    """

    def __init__(self, job: StoredJob, earlier: Index, created: set[str]) -> None:
        self._job = job
        self._earlier = earlier
        self._created = created
        self._known = {
            chunk.digest: chunk for chunks in earlier.chunks.values() for chunk in chunks
        }
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._under_way: deque[Future[None]] = deque()
        # A file that has changed will change again. In a pack of their own, such files go together.
        self._packs = {is_new: _Pack() for is_new in (True, False)}
        self.chunks: dict[str, list[Chunk]] = {}

    def add(self, name: str, file: BinaryIO, size: int) -> None:
        """Begin to store the first `size` bytes of a file."""
        self.chunks[name] = []
        is_new = name not in self._earlier.chunks
        for offset in range(0, size, CHUNK):
            data = file.read(min(CHUNK, size - offset))
            digest = hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]
            if digest not in self._known:
                self._known[digest] = self._store(data, digest, is_new)
            self.chunks[name].append(self._known[digest])

    def finish(self) -> None:
        for pack in self._packs.values():
            if pack.data:
                self._put(pack.key, bytes(pack.data))
        while self._under_way:
            self._under_way.popleft().result()

    def close(self) -> None:
        self._threads.shutdown()

    def _store(self, data: bytes, digest: str, is_new: bool) -> Chunk:
        if len(data) >= _SMALL:
            key = f"{DATA}/{os.urandom(8).hex()}"
            self._put(key, data)
            return Chunk(key, offset=0, size=len(data), digest=digest)
        pack = self._packs[is_new]
        chunk = Chunk(pack.key, offset=len(pack.data), size=len(data), digest=digest)
        pack.data += data
        if len(pack.data) >= CHUNK:
            self._put(pack.key, bytes(pack.data))
            self._packs[is_new] = _Pack()
        return chunk

    def _put(self, key: str, data: bytes) -> None:
        if len(self._under_way) >= _AT_ONCE:
            self._under_way.popleft().result()
        self._created.add(key)
        upload = self._threads.submit(self._job.store.put, self._job.prefix + key, data)
        self._under_way.append(upload)
