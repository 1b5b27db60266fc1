"""Messages between a submitter and its RPC server. Both sides run the same farside."""

from __future__ import annotations

import builtins
import dataclasses
import io
import pickle
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

from farside.model.errors import Error
from farside.model.presence import Absent, Active

_HEADER = struct.Struct(">I?")  # A message's size, and whether it is compressed.
_SAMPLE = 4096


class HandlerSpec(NamedTuple):
    """An object for the server to make, as `cls(home, url, settings)`."""

    cls: str  # As MODULE:NAME.
    settings: Mapping[str, object] = {}

    @staticmethod
    def of(cls: type, settings: Mapping[str, object] = {}) -> HandlerSpec:
        return HandlerSpec(f"{cls.__module__}:{cls.__qualname__}", settings)


class RpcCall(NamedTuple):
    handler: HandlerSpec | None  # None for the server itself.
    method: str
    args: Sequence[object]
    kwargs: Mapping[str, object]


class RpcRequest(NamedTuple):
    number: int
    call: RpcCall
    wants_debug_log: bool


class RpcReply(NamedTuple):
    number: int  # That of its request.
    value: object = None
    error: Error | None = None


class DebugLine(NamedTuple):
    text: str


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


def _is_worth_compressing(data: bytes) -> bool:
    """Weights and archives are not."""
    if len(data) <= 2 * _SAMPLE:
        return False
    middle = len(data) // 2
    return len(zlib.compress(data[middle : middle + _SAMPLE], 1)) < 0.7 * _SAMPLE


class Encoded(NamedTuple):
    """A message as it is sent."""

    data: bytes
    is_compressed: bool
    plain_size: int


def encode(message: RpcRequest | RpcReply | DebugLine, *, may_compress: bool = True) -> Encoded:
    data = pickle.dumps(message, protocol=4)
    if may_compress and _is_worth_compressing(data):
        return Encoded(zlib.compress(data, 1), is_compressed=True, plain_size=len(data))
    return Encoded(data, is_compressed=False, plain_size=len(data))


def write(stream: IO[bytes], message: Encoded) -> None:
    stream.write(_HEADER.pack(len(message.data), message.is_compressed))
    stream.write(message.data)
    stream.flush()


def send(stream: IO[bytes], message: RpcRequest | RpcReply | DebugLine) -> None:
    write(stream, encode(message))


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise EOFError
    return data


def receive(stream: IO[bytes]) -> Any:
    """The next message. Raises `EOFError` when the other side has gone."""
    size, is_compressed = _HEADER.unpack(_read_exactly(stream, _HEADER.size))
    data = _read_exactly(stream, size)
    if is_compressed:
        data = zlib.decompress(data)
    return _Unpickler(io.BytesIO(data)).load()
