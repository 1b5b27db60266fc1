"""The large segments of pickles, each kept in one file for all the jobs that have it.

Each such job has a hard link to the file, so its folder is whole by itself. The home's `segments/`
has one more, by which a later job finds the file. Anything there may be deleted at any time.

A file's name stands for its contents on every machine. It has a fingerprint of some of its bytes,
and then a unique token. No digest of all the bytes is taken, since comparing them is far quicker.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import time
from collections.abc import Iterator
from typing import Any, Union

from farside.state.files import length_of, link_or_copy, remove_tree, write_whole
from farside.state.home import Home
from farside.state.job_folder import SEGMENT, JobFolder
from farside.state.pickle_file import paged_in

SEGMENTS = "segments"  # In the home. It has a folder for each fingerprint.

Contents = list[Union[bytes, memoryview]]  # Of one segment's file.

_SAMPLES = 2**16  # About so many bytes count in a fingerprint.
_BLOCK = 2**18  # Bytes that are compared at once.
_FRAME = 2**16  # A pickler writes bytes of this size or more without copying them.
_MOST_COMPARED = 8  # Of the segments with one fingerprint, only the newest are looked at.


def name_in_home(name: str) -> str:
    """Where a home has its own link to a segment's file."""
    fingerprint, _, _ = name.removeprefix(SEGMENT).partition("-")
    return f"{SEGMENTS}/{fingerprint}/{name}"


def _link_of(home: Home, path: str) -> str:
    return f"{home.path}/{name_in_home(os.path.basename(path))}"


def _own_links(home: Home) -> list[str]:
    return glob.glob(f"{glob.escape(home.path)}/{SEGMENTS}/*/{SEGMENT}*")


# Giving files to jobs. Each `path` is that of a segment in a job's folder.


def link(home: Home, path: str, size: int) -> bool:
    """Give a job a segment, if the home has it at its full size. Returns whether the job has it."""
    own_link = _link_of(home, path)
    if length_of(own_link) == size:
        with contextlib.suppress(OSError):  # It has just gone, or can have no further link.
            os.link(own_link, path)
    return os.path.exists(path)


def share(home: Home, path: str) -> None:
    """Let later jobs `link` to a job's segment, if the file system has links."""
    own_link = _link_of(home, path)
    with contextlib.suppress(OSError):
        home.make(os.path.dirname(own_link))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(own_link)  # Its file was cut short, or has as many links as it can.
        os.link(path, own_link)


def store(home: Home, path: str, contents: Contents | Iterator[bytes], size: int) -> None:
    """Give a job a segment. Its contents are read and written only if the home lacks it."""
    if not link(home, path, size):
        write_whole(path, paged_in(contents))
        share(home, path)


def link_all(home: Home, job: str) -> None:
    """Give a job every segment that the home has, as in a pod that was made for that job."""
    for path in _own_links(home):
        home.make(home.job(job).path)
        with contextlib.suppress(FileExistsError):  # Its container has started again.
            link_or_copy(path, home.job(job) / os.path.basename(path))


def delete_if_unused(home: Home, name: str) -> None:
    """Free a segment's room, unless a job still has it."""
    own_link = _link_of(home, name)
    with contextlib.suppress(OSError):
        if os.stat(own_link).st_nlink == 1:
            os.unlink(own_link)
            os.rmdir(os.path.dirname(own_link))  # It stays if it has others.


def remove_passing_job(home: Home, folder: JobFolder) -> None:
    """Delete a job's folder on a machine that only ran it, and the segments of earlier jobs.

    Its own segments stay until the next job goes, since that one may well have them too.
    """
    own = folder.segments()
    remove_tree(folder.path)
    for name in map(os.path.basename, _own_links(home)):
        if name not in own:
            delete_if_unused(home, name)


# Naming them.


def _size_of(contents: Contents) -> int:
    return sum(map(len, contents))


def _fingerprint(contents: Contents) -> str:
    size = _size_of(contents)
    step = size // _SAMPLES | 1  # Odd, so that it meets every byte of an array's numbers in turn.
    digest = hashlib.sha256(str(size).encode())
    for chunk in contents:
        digest.update(memoryview(chunk)[::step].tobytes())
    return digest.hexdigest()[:32]


def _new_name(fingerprint: str) -> str:
    """A name that no other segment has, and that sorts after those of earlier ones."""
    return f"{SEGMENT}{fingerprint}-{time.time_ns():016x}{os.urandom(8).hex()}"


def _blocks(contents: Contents) -> Iterator[memoryview]:
    for chunk in contents:
        for start in range(0, len(chunk), _BLOCK):
            yield memoryview(chunk)[start : start + _BLOCK]


def _are_equal(first: Contents, second: Contents) -> bool:
    if list(map(len, first)) != list(map(len, second)):
        return False
    pairs = zip(_blocks(first), _blocks(second))
    return all(one.tobytes() == other.tobytes() for one, other in pairs)


def _file_has(path: str, contents: Contents) -> bool:
    if length_of(path) != _size_of(contents):
        return False
    stored = bytearray(_BLOCK)  # Reused, so that it stays in the processor's cache.
    try:
        with open(path, "rb", buffering=0) as file:
            for block in _blocks(contents):
                count = file.readinto(memoryview(stored)[: len(block)])
                if count != len(block) or not stored.startswith(block):
                    return False
    except OSError:
        return False
    return True


def _place_in_memory(chunk: bytes | memoryview) -> object:
    """A key that two chunks which live at once have in common only if their bytes are equal."""
    if isinstance(chunk, bytes) and len(chunk) < _FRAME:
        return chunk  # Such as the opcodes around large bytes, which each pickle makes anew.
    array: Any = getattr(chunk, "obj", None)
    if type(array).__module__ == "numpy" and array.nbytes == len(chunk):
        address, _ = array.__array_interface__["data"]  # A tensor gives a new array each time.
        return address, len(chunk)
    return id(chunk)


class Namer:
    """Names the segments of one submit. One that is equal to an earlier one gets the same name.

    It holds their contents, which must not change until they are stored.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self.contents: dict[str, Contents] = {}  # By name.
        self._by_place: dict[tuple[object, ...], str] = {}
        self._by_fingerprint: dict[str, list[str]] = {}

    def name(self, contents: Contents) -> str:
        place = tuple(map(_place_in_memory, contents))
        if place in self._by_place:
            return self._by_place[place]
        fingerprint = _fingerprint(contents)
        earlier = self._by_fingerprint.setdefault(fingerprint, [])
        for name in reversed(earlier[-_MOST_COMPARED:]):
            if _are_equal(self.contents[name], contents):
                return name
        name = self._stored_name(fingerprint, contents) or _new_name(fingerprint)
        earlier.append(name)
        self.contents[name] = contents
        self._by_place[place] = name
        return name

    def _stored_name(self, fingerprint: str, contents: Contents) -> str | None:
        """The name of a file of the home's that has these very contents."""
        folder = f"{self._home.path}/{SEGMENTS}/{fingerprint}"
        try:
            newest_first = sorted(os.listdir(folder), reverse=True)
        except OSError:
            return None
        for name in newest_first[:_MOST_COMPARED]:
            if name.startswith(SEGMENT) and _file_has(f"{folder}/{name}", contents):
                return name
        return None
