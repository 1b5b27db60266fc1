"""Files kept under the digest of their contents, so that each is stored once."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from farside.state.files import size_of, stamp, write_whole
from farside.state.home import Home

_CHUNK = 2**20


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def has(home: Home, digest: str) -> bool:
    return os.path.exists(f"{home.blobs}/{digest}")


def put_file(home: Home, file: BinaryIO) -> str:
    """Store a file's contents, in constant memory, and return their digest.

    The digest is of what was read, even if the file changes meanwhile.
    """
    first = file.read(_CHUNK)
    if len(first) < _CHUNK:
        return put(home, first)
    digest = hashlib.sha256()

    def hashed_chunks() -> Iterator[bytes]:
        chunk = first
        while chunk:
            digest.update(chunk)
            yield chunk
            chunk = file.read(_CHUNK)

    draft = f"{home.blobs}/.{os.urandom(8).hex()}"
    home.make(home.blobs)
    write_whole(draft, hashed_chunks())
    os.replace(draft, f"{home.blobs}/{digest.hexdigest()}")
    return digest.hexdigest()


def put(home: Home, data: bytes) -> str:
    """Store some bytes, and return their digest."""
    digest = digest_of(data)
    path = f"{home.blobs}/{digest}"
    stored = stamp(path)
    if stored is None or size_of(stored) != len(data):  # One of another size is damaged.
        home.make(home.blobs)
        write_whole(path, [data])
    return digest
