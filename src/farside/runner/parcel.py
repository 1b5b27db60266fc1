"""A pickle with its large buffers beside it, so that they are written and read without copies.

The file is one line of JSON, then each buffer that the line lists, then the pickle.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import pickle
import sys
from typing import BinaryIO

from farside.model.record import FORMAT, check_format
from farside.runner.files import json_line

_PYTHON = "{}.{}".format(*sys.version_info)
_LARGE = 2**16
_HUGE = 2**21


class Parcel:
    """A pickler's file. It holds references, so the objects must not change until it is stored."""

    def __init__(self) -> None:
        self._pickle: list[bytes | memoryview] = []
        self._buffers: list[memoryview] = []
        self.facts: dict[str, object] = {}

    def write(self, data: bytes) -> None:
        self._pickle.append(data)

    def set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`: True leaves a small buffer inside the pickle."""
        raw = buffer.raw()
        if raw.nbytes >= _LARGE:
            self._buffers.append(raw)
        return raw.nbytes < _LARGE

    def chunks(self) -> list[bytes | memoryview]:
        sizes = [buffer.nbytes for buffer in self._buffers]
        header = {"format": FORMAT, "python": _PYTHON, "buffers": sizes, **self.facts}
        return [json_line(header), *self._buffers, *self._pickle]


def _allocate(size: int) -> bytearray | mmap.mmap:
    if size < _HUGE:
        return bytearray(size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # As NumPy does: far fewer page faults.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def read_buffers(file: BinaryIO) -> list[bytearray | mmap.mmap]:
    """Read a parcel up to its pickle, into writable memory."""
    header = check_format(json.loads(file.readline()), "This value")
    if header["python"] != _PYTHON and header.get("code"):
        # Another version's bytecode can crash the interpreter.
        raise pickle.UnpicklingError(
            f"it holds code from Python {header['python']}, and this is Python {_PYTHON}"
        )
    buffers = [_allocate(size) for size in header["buffers"]]
    for buffer in buffers:
        if file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise pickle.UnpicklingError("the file is cut short")
    return buffers
