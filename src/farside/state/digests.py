"""Checks a blob's contents. One that a power cut left short would spoil every later job."""

from __future__ import annotations

import glob
import hashlib
import os

from farside.model.errors import TargetError
from farside.state.files import discard, write_whole
from farside.state.job_folder import COLLECTED


def digest_of_file(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def verified_blob(path: str) -> str:
    """The same path, once its contents are known to match its name.

    A damaged blob is deleted, with all that remembers it, so that the next submit stores it again.
    """
    folder, name = os.path.split(path)
    if os.path.exists(path) and digest_of_file(path) == name:
        return path
    tree_caches = glob.glob(f"{glob.escape(folder)}/tree-*")
    discard(path)
    for cache in tree_caches:
        discard(cache)
    write_whole(f"{os.path.dirname(folder)}/{COLLECTED}", [])
    raise TargetError(f"A stored file of its project was damaged ({path}); submit it again.")
