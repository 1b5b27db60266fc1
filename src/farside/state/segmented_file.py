"""A pickle file that is cut into segments, so that jobs can share the large ones.

Its header lists the segments. Each is some buffers, aligned as in any pickle file, and then some
bytes of the pickles. A large segment is a file of its own beside this one; the others follow the
header.
"""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from farside.model.record import FORMAT
from farside.state.files import json_line
from farside.state.job_index import Chunks
from farside.state.pickle_file import (
    PYTHON,
    SHARED_FROM,
    Buffer,
    PickleFile,
    Segment,
    laid_out,
    read_buffers,
    skip_buffers,
)
from farside.state.segments import Namer

_MOST_APART = 8  # A value with more large buffers than this, such as a model, is one segment.


def _cut(value: Segment) -> Iterator[Segment]:
    """Give each large buffer of a value a segment of its own, since other values may have it."""
    if sum(len(buffer) >= SHARED_FROM for buffer in value.buffers) > _MOST_APART:
        yield value
        return
    small: list[memoryview] = []
    for buffer in value.buffers:
        if len(buffer) < SHARED_FROM:
            small.append(buffer)
            continue
        if small:
            yield Segment(buffers=small, pickle=[])
            small = []
        yield Segment(buffers=[buffer], pickle=[])
    yield Segment(buffers=small, pickle=value.pickle)


def files_of(name: str, pickle_file: PickleFile, namer: Namer) -> dict[str, Chunks]:
    """By name, the contents of a pickle file and of its large segments, with no buffer copied."""
    files = {}
    entries = []
    inline = []
    for value in pickle_file.segments:
        for segment in _cut(value):
            sizes = list(map(len, segment.buffers))
            pickle_size = sum(map(len, segment.pickle))
            file = None
            if sum(sizes) + pickle_size >= SHARED_FROM:
                file = namer.name(laid_out([segment], offset=0))
                files[file] = namer.contents[file]
            else:
                inline.append(segment)
            entries.append({"file": file, "buffers": sizes, "pickle": pickle_size})
    facts = {**pickle_file.facts, "format": FORMAT, "python": PYTHON, "segments": entries}
    header = json_line(facts)
    return {**files, name: [header, *laid_out(inline, offset=len(header))]}


class _Range(NamedTuple):
    """Some bytes of a file."""

    path: str
    start: int
    size: int


class _JoinedRanges(io.RawIOBase):
    """Reads some ranges of files as one stream. It keeps no file open."""

    def __init__(self, ranges: list[_Range]) -> None:
        self._unread = [each for each in reversed(ranges) if each.size]
        self._position = 0

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            return 0
        path, start, size = self._unread.pop()
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            count = file.readinto(memoryview(buffer)[:size])
        if count < size:
            self._unread.append(_Range(path, start + count, size - count))
        self._position += count
        return count


def read_segments(
    file: BinaryIO, header: dict[str, Any], *, with_buffers: bool = True
) -> tuple[io.BufferedReader, list[Buffer]]:
    """The pickles and the buffers of a segmented file, whose header has just been read."""
    total = sum(size for entry in header["segments"] for size in entry["buffers"])
    ranges = []
    buffers = []

    def read(source: BinaryIO, entry: dict[str, Any]) -> None:
        start = source.tell()
        skip_buffers(source, entry["buffers"])
        ranges.append(_Range(source.name, source.tell(), entry["pickle"]))
        end = source.tell() + entry["pickle"]
        if end > os.fstat(source.fileno()).st_size:
            raise pickle.UnpicklingError(f"{source.name} has been cut short")
        if with_buffers and entry["buffers"]:
            source.seek(start)
            buffers.extend(read_buffers(source, entry["buffers"], total))
        source.seek(end)

    for entry in header["segments"]:
        if entry["file"]:
            with open(f"{os.path.dirname(file.name)}/{entry['file']}", "rb") as segment_file:
                read(segment_file, entry)
        else:
            read(file, entry)
    return io.BufferedReader(_JoinedRanges(ranges), buffer_size=SHARED_FROM), buffers
