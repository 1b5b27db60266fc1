"""Things that are made once, however many processes want them at the same moment."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections.abc import Callable

from farside.agent.home import HOST, runtime_folder
from farside.runner.files import private, remove_tree


def key_of(*facts: object) -> str:
    """A file name that stands for these facts."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def once(path: str, make: Callable[[str], object], waiting: Callable[[], object] = str) -> str:
    """Return `path`, which `make` creates under another name unless it is there already.

    `make` gets a path at which nothing is yet. `waiting` is called if another process is at it.
    """
    if os.path.lexists(path):
        return path
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(f"{runtime_folder()}/{key_of(path)}.once", "ab", opener=private) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.lexists(path):
            draft = f"{path}.{key_of(HOST)[:6]}"
            remove_tree(draft)  # A killed maker's.
            try:
                make(draft)
                if not os.path.lexists(path):  # Another host that shares the folder may be first.
                    os.rename(draft, path)
            finally:
                remove_tree(draft)
    return path
