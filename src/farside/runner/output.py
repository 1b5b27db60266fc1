"""A job's output as one growing file of frames, which keeps the streams apart and in order."""

from __future__ import annotations

import struct
from collections.abc import Iterator

STDOUT = 1
STDERR = 2
TRACEBACK = 3  # A function's exception. Those who get the exception itself leave this out.
NOTE = 4  # A line of farside's own.

_HEADER = struct.Struct(">BI")


def frame(stream: int, data: bytes) -> bytes:
    return _HEADER.pack(stream, len(data)) + data


def note(sentence: str) -> bytes:
    return frame(NOTE, f"farside: {sentence}\n".encode(errors="replace"))


class FrameReader:
    """Turns the file's bytes, cut anywhere, back into pieces of each stream."""

    def __init__(self) -> None:
        self._header = b""
        self._stream = 0
        self._left = 0

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        data, self._header, at = self._header + data, b"", 0
        while at < len(data):
            if self._left:
                piece = data[at : at + self._left]
                at += len(piece)
                self._left -= len(piece)
                yield self._stream, piece
            elif len(data) - at >= _HEADER.size:
                self._stream, self._left = _HEADER.unpack_from(data, at)
                at += _HEADER.size
            else:
                self._header = data[at:]
                return
