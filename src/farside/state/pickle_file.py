"""A pickle with its large buffers beside it, so that they are written and read without copies.

The file is one line of JSON, then each buffer that it lists at the next multiple of 4096, then
the pickle. A job's large function or arguments are cut up, as `segmented_file.py` describes.
"""

from __future__ import annotations

import io
import json
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, Union

from farside.model.record import check_format
from farside.model.stored import from_fields
from farside.state.files import json_line

PYTHON = "{}.{}".format(*sys.version_info)
SHARED_FROM = 2**18  # Bytes. A value of this size is stored once for the jobs that have it.
_LARGE = 2**16  # A buffer of this size is kept beside the pickle.
_HUGE = 2**25  # A file whose buffers add up to this is mapped, not read.
_ALIGNMENT = 4096
_MOST_MAPPINGS = 16  # Few, since each holds a descriptor.
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

Buffer = Union[bytearray, memoryview]


def _padding_at(offset: int) -> int:
    """The number of bytes from an offset to where a buffer may begin."""
    return -offset % _ALIGNMENT


class Segment(NamedTuple):
    """Some bytes of a file's pickles, and some of its buffers."""

    buffers: list[memoryview]
    pickle: list[bytes | memoryview]


def laid_out(segments: Iterable[Segment], offset: int) -> list[bytes | memoryview]:
    """The bytes of some segments, for a file in which they begin at an offset."""
    chunks: list[bytes | memoryview] = []
    for segment in segments:
        for buffer in segment.buffers:
            padding = _padding_at(offset)
            chunks += [bytes(padding), buffer]
            offset += padding + buffer.nbytes
        chunks += segment.pickle
        offset += sum(map(len, segment.pickle))
    return chunks


def paged_in(chunks: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    """The same bytes in pieces, with each piece's pages touched before it is written.

    Linux writes from untouched pages, such as those of a mapped argument, in small steps. That is
    slow, and leaves a file that is slow to map.
    """
    for chunk in chunks:
        for start in range(0, len(chunk), _HUGE):
            piece = memoryview(chunk)[start : start + _HUGE]
            piece[:: mmap.PAGESIZE].tobytes()
            yield piece


class TooLarge(Exception):
    """A pickle file has reached its limit."""


class PickleFile:
    """A pickler's file. It holds references, so the objects must not change until it is stored.

    With a `limit`, it raises `TooLarge` once it has so many bytes.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self.size = 0
        self.segments = [Segment(buffers=[], pickle=[])]
        # For the header. The format is 1 until the pickle holds a key of `model/stored.py`, so
        # that an earlier farside that shares the agent can load it too.
        self.facts: dict[str, object] = {"format": 1}

    def write(self, data: bytes) -> None:
        self._count(len(data))
        self.segments[-1].pickle.append(data)

    def set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`: True leaves a small buffer inside the pickle."""
        raw = buffer.raw()
        if raw.nbytes < _LARGE:
            return True
        self._count(raw.nbytes)
        self.segments[-1].buffers.append(raw)
        return False

    def _count(self, size: int) -> None:
        self.size += size
        if self._limit and self.size >= self._limit:
            raise TooLarge

    def begin_segment(self) -> None:
        self.segments.append(Segment(buffers=[], pickle=[]))

    def chunks(self) -> list[bytes | memoryview]:
        """The contents of a file of one segment, with no buffer copied."""
        (segment,) = self.segments
        sizes = [buffer.nbytes for buffer in segment.buffers]
        header = json_line({**self.facts, "python": PYTHON, "buffers": sizes})
        return [header, *laid_out([segment], offset=len(header))]


class ReturnedPath(NamedTuple):
    """A path in a job's value whose files are kept with that. A result's header lists them."""

    name: str  # Below the job's `returned`.
    size: int  # Of its files.
    is_folder: bool
    is_written: bool  # False if the job only found it there, as a file of the project.


def returned_paths(file: BinaryIO) -> dict[str, ReturnedPath]:
    """Read a result's header, and return its paths with files, by their text in the pickle."""
    return paths_in(json.loads(file.readline()))


def paths_in(header: dict[str, Any]) -> dict[str, ReturnedPath]:
    """Like `returned_paths`, for a header that has been read."""
    paths = header.get("paths", {})
    return {text: from_fields(ReturnedPath, fields) for text, fields in paths.items()}


def is_foreign(header: dict[str, object]) -> bool:
    """Whether a pickle file holds another version's bytecode, which can crash the interpreter."""
    return header["python"] != PYTHON and bool(header.get("code"))


def read_header(file: BinaryIO) -> dict[str, Any]:
    """Read the header of a file, and refuse one that this farside or this Python cannot load."""
    header = check_format(json.loads(file.readline()), "This value")
    if is_foreign(header):
        raise pickle.UnpicklingError(
            f"it holds code from Python {header['python']}, and this is Python {PYTHON}"
        )
    return header


def read_buffers(file: BinaryIO, sizes: list[int], total: int) -> list[Buffer]:
    """Read the next buffers of a file, of a value whose buffers have `total` bytes in all.

    They are writable, and private to this process.
    """
    mapped = _map(file) if total >= _HUGE and sum(sizes) >= SHARED_FROM else None
    buffers: list[Buffer] = []
    for size in sizes:
        start = file.seek(_padding_at(file.tell()), os.SEEK_CUR)
        if mapped:
            buffers.append(mapped[start : start + size])
            file.seek(start + size)
        else:
            buffer = bytearray(size)
            file.readinto(buffer)  # type: ignore[attr-defined]
            buffers.append(buffer)
    return buffers  # Were the file cut short, the pickle after them would be missing.


def skip_buffers(file: BinaryIO, sizes: list[int]) -> None:
    """Go from the end of a file's header, which gives these sizes, to its pickle."""
    for size in sizes:
        file.seek(_padding_at(file.tell()) + size, os.SEEK_CUR)


def _map(file: BinaryIO) -> memoryview | None:
    """Map a file, copy-on-write. None if it is not on a disk, or too many are mapped already."""
    if not isinstance(file, io.BufferedReader) or len(_mappings) >= _MOST_MAPPINGS:
        return None
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    _mappings.add(mapping)
    return memoryview(mapping)
