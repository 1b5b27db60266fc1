"""Things that are made once, however many processes want them at the same moment."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator

from farside.state.files import open_private, remove_tree
from farside.state.home import HOST, runtime_folder


def key_of(*facts: object) -> str:
    """A file name that stands for these facts."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def _do_nothing() -> None:
    pass


@contextlib.contextmanager
def build_lock(path: str, waiting: Callable[[], object] = _do_nothing) -> Iterator[str]:
    """Keep this host's other processes from making `path`, and give a free name for its draft.

    The lock is on a local disk, since the folder may be on NFS. So another host may be at it too.
    `waiting` is called if another process has the lock.
    """
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(f"{runtime_folder()}/{key_of(path)}.making", "ab", opener=open_private) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(lock, fcntl.LOCK_EX)
        # A process that sees another /tmp has another lock, and so needs another draft.
        lock_file = os.fstat(lock.fileno())
        suffix = key_of(HOST, lock_file.st_dev, lock_file.st_ino)[:6]
        draft = f"{path}.{suffix}"
        remove_tree(draft)  # A process that was killed may have left one.
        try:
            yield draft
        finally:
            remove_tree(draft)


def once(
    path: str, make: Callable[[str], object], waiting: Callable[[], object] = _do_nothing
) -> str:
    """Return `path`, which `make` creates under another name unless it is there already.

    `make` gets a path at which nothing is yet. `waiting` is called if another process is at it.
    """
    if os.path.lexists(path):
        return path
    with build_lock(path, waiting) as draft:
        if not os.path.lexists(path):  # Another process may have made it during the wait.
            make(draft)
        if not os.path.lexists(path):  # So may another host, during `make`.
            os.rename(draft, path)
    return path
