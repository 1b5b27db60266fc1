"""A pickle with its large buffers beside it, so that they are written and read without copies.

The file is one line of JSON, then each buffer that it lists at the next multiple of 4096, then
the pickle.
"""

from __future__ import annotations

import io
import json
import mmap
import os
import pickle
import sys
import weakref
from typing import BinaryIO

from farside.model.record import check_format
from farside.state.files import json_line

PYTHON = "{}.{}".format(*sys.version_info)
_LARGE = 2**16
_HUGE = 2**25  # Mapped, not read.
_ALIGN = 4096
_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()  # Few, since each holds a descriptor.


class PickleFile:
    """A pickler's file. It holds references, so the objects must not change until it is stored."""

    def __init__(self) -> None:
        self._pickle: list[bytes | memoryview] = []
        self._buffers: list[memoryview] = []
        # Until it holds a key, an earlier farside that shares the agent can load it too.
        self.facts: dict[str, object] = {"format": 1}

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
        header = json_line({**self.facts, "python": PYTHON, "buffers": sizes})
        chunks: list[bytes | memoryview] = [header]
        offset = len(header)
        for buffer in self._buffers:
            chunks += [bytes(-offset % _ALIGN), buffer]
            offset += -offset % _ALIGN + buffer.nbytes
        return [*chunks, *self._pickle]


def is_foreign(header: dict[str, object]) -> bool:
    """Whether a pickle file holds another version's bytecode, which can crash the interpreter."""
    return header["python"] != PYTHON and bool(header.get("code"))


def read_buffers(file: BinaryIO) -> list[bytearray | memoryview]:
    """Read a file up to its pickle. The buffers are writable, and private to this process."""
    header = check_format(json.loads(file.readline()), "This value")
    if is_foreign(header):
        raise pickle.UnpicklingError(
            f"it holds code from Python {header['python']}, and this is Python {PYTHON}"
        )
    mapped = None
    if (
        sum(header["buffers"]) >= _HUGE
        and isinstance(file, io.BufferedReader)
        and len(_mapped) < 16
    ):
        mapped = memoryview(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        _mapped.add(mapping)
    buffers: list[bytearray | memoryview] = []
    for size in header["buffers"]:
        start = file.seek(-file.tell() % _ALIGN, os.SEEK_CUR)
        if mapped:
            buffers.append(mapped[start : start + size])
            file.seek(start + size)
        else:
            buffers.append(bytearray(size))
            file.readinto(buffers[-1])  # type: ignore[attr-defined]
    return buffers  # Were the file cut short, the pickle after them would be missing.
