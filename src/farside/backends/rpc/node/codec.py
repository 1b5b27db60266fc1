"""Messages between a submitter and its RPC server. Both sides run the same farside."""

from __future__ import annotations

import builtins
import dataclasses
import io
import pickle
import struct
import zlib
from typing import IO, Any

from farside.backends.api import Absent, Active

_HEADER = struct.Struct(">I?")
_WORTH_PACKING = 4096


class _Unpickler(pickle.Unpickler):
    """Values and errors alone, so that a server cannot have its answer run code."""

    def find_class(self, module: str, name: str) -> Any:
        found = None
        if module.partition(".")[0] in ("builtins", "farside") and name.isidentifier():
            found = super().find_class(module, name)
        if isinstance(found, type) and (
            issubclass(found, (Exception, tuple))
            or dataclasses.is_dataclass(found)
            or found in (Absent, Active, builtins.frozenset, builtins.set, builtins.str)
        ):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not a value")


def send(stream: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, protocol=4)
    # Weights and archives are not worth the time.
    sample = data[len(data) // 2 :][:_WORTH_PACKING]
    packed = len(data) > 2 * _WORTH_PACKING and len(zlib.compress(sample, 1)) < 0.7 * len(sample)
    data = zlib.compress(data, 1) if packed else data
    stream.write(_HEADER.pack(len(data), packed))
    stream.write(data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises `EOFError` when the other side has gone."""
    if len(header := stream.read(_HEADER.size)) == _HEADER.size:
        size, packed = _HEADER.unpack(header)
        if len(data := stream.read(size)) == size:
            return _Unpickler(io.BytesIO(zlib.decompress(data) if packed else data)).load()
    raise EOFError
