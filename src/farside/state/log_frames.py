"""A job's output as one growing file of frames, which keeps the streams apart and in order."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator

from farside.model.units import format_size

STDOUT = 1
STDERR = 2
TRACEBACK = 3  # A function's exception. Those who get the exception itself leave this out.
NOTE = 4  # A line of farside's own.
_GAP = 5  # Stands where bytes of the file were lost on their way.

CUT_SHORT = "Its log was cut short"  # In the message of a job whose log lacks something.
LOST = b" of the log was lost here before it was fetched; a `store` keeps all.\n"
# How the notes begin that tell what became of the user's own files.
ABOUT_OWN_FILES = ("Replaced ", "Moved away ", "Kept your ", "Its files could not ")

_FRAME = 2**19
_LONGEST_LINE = 2**22
_HEADER = struct.Struct(">BI")


def frame(stream: int, data: bytes) -> bytes:
    return _HEADER.pack(stream, len(data)) + data


def frames(stream: int, data: bytes) -> Iterator[bytes]:
    """None of them is too large for those who pass on whole frames."""
    return (frame(stream, data[at : at + _FRAME]) for at in range(0, len(data), _FRAME))


def note(sentence: str) -> bytes:
    return frame(NOTE, f"farside: {sentence}\n".encode(errors="replace"))


def whole_frames(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Of bytes that begin with a frame."""
    at = 0
    while at + _HEADER.size <= len(data):
        stream, size = _HEADER.unpack_from(data, at)
        if (at := at + _HEADER.size + size) <= len(data):
            yield stream, data[at - size : at]


def whole_lines(data: bytes, *, last: bool) -> tuple[bytes, bytes]:
    """The lines, and the rest. A rest that is the `last`, or very long, is given an end."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    if data[end:] and (last or len(data) - end > _LONGEST_LINE):
        return data + b"\n", b""
    return data[:end], data[end:]


def _mark(rank: int) -> bytes:
    return b"[%d] " % rank


def marked(lines: bytes, rank: int) -> bytes:
    return re.sub(rb"[^\r\n]*(\r\n|\r|\n)", _mark(rank) + rb"\g<0>", lines)


class RankFilter:
    """Keeps the lines of one rank, without their marks."""

    def __init__(self, rank: int) -> None:
        self._line = re.compile(rb"(?<![^\r\n])%b([^\r\n]*(?:\r\n|\r|\n))" % re.escape(_mark(rank)))
        self._unfinished: dict[int, bytes] = {}
        self._returned: set[int] = set()  # Streams in which its last CR may be half of a CRLF.

    def of(self, pieces: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        for stream, data in pieces:
            data = self._unfinished.get(stream, b"") + data
            lines, self._unfinished[stream] = whole_lines(data, last=False)
            own = b"\n" * (lines[:1] == b"\n" and stream in self._returned)
            own += b"".join(self._line.findall(lines))
            if lines:
                self._returned.discard(stream)
                if lines.endswith(b"\r") and self._line.match(lines.splitlines(True)[-1]):
                    self._returned.add(stream)
            if own:
                yield stream, own


def gap(size: int) -> bytes:
    """The start of a frame that takes up `size` bytes in all."""
    return _HEADER.pack(_GAP, min(size - _HEADER.size, 2**32 - 1))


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
                if self._stream != _GAP:
                    yield self._stream, piece
            elif len(data) - at >= _HEADER.size:
                self._stream, self._left = _HEADER.unpack_from(data, at)
                at += _HEADER.size
                if self._stream == _GAP:
                    yield NOTE, f"farside: About {format_size(self._left)}".encode() + LOST
            else:
                self._header = data[at:]
                return
