"""Files kept under the digest of their contents, so that each is stored once."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from farside.state.files import stamp, write_whole
from farside.state.home import Home

_CHUNK = 2**20


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def has(home: Home, digest: str) -> bool:
    return os.path.exists(f"{home.blobs}/{digest}")


def put_file(home: Home, file: BinaryIO) -> str:
    """In constant memory. The digest is of what was read, even if the file changes meanwhile."""
    first = file.read(_CHUNK)
    if len(first) < _CHUNK:
        return put(home, first)
    digest, draft = hashlib.sha256(), f"{home.blobs}/.{os.urandom(8).hex()}"

    def chunks(chunk: bytes) -> Iterator[bytes]:
        while chunk:
            digest.update(chunk)
            yield chunk
            chunk = file.read(_CHUNK)

    home.make(home.blobs)
    write_whole(draft, chunks(first))
    os.replace(draft, f"{home.blobs}/{digest.hexdigest()}")
    return digest.hexdigest()


def put(home: Home, data: bytes) -> str:
    digest = digest_of(data)
    if (stamp(f"{home.blobs}/{digest}") or (0, 0, -1))[2] != len(data):  # Or it is damaged.
        home.make(home.blobs)
        write_whole(f"{home.blobs}/{digest}", [data])
    return digest
