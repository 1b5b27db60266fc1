"""Files kept under the digest of their contents, so that each is stored once."""

from __future__ import annotations

import hashlib
import os

from farside.agent.home import Home
from farside.runner.files import write_whole


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def has(home: Home, digest: str) -> bool:
    return os.path.exists(f"{home.blobs}/{digest}")


def put(home: Home, data: bytes) -> str:
    digest = digest_of(data)
    if not has(home, digest):
        home.make(home.blobs)
        write_whole(f"{home.blobs}/{digest}", [data])
    return digest
