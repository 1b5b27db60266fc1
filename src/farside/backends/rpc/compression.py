"""Compresses a connection's requests, except while its link is quicker than compressing."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from farside.backends.rpc.node import codec

_LEAST_TIMED = 2**19  # Bytes. The time of a smaller request says little of the link's speed.


class RequestEncoder:
    """Encodes the requests of one connection. It goes by the speeds of the last large ones."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._sent_per_second = 0.0  # Bytes, by the link.
        self._saved_per_second = math.inf  # Bytes, by compressing.

    def encode(self, request: codec.RpcRequest, reply: Future[Any]) -> codec.Encoded:
        """Encode a request that is about to be sent.

        The link is timed until the `reply`, since buffers would hide how slow a write is.
        """
        began = self._clock()
        is_link_slower = self._sent_per_second < self._saved_per_second
        encoded = codec.encode(request, may_compress=is_link_slower)
        size = len(encoded.data)
        if size < _LEAST_TIMED:
            return encoded
        encoded_at = self._clock()
        if encoded.is_compressed:
            self._saved_per_second = (encoded.plain_size - size) / (encoded_at - began)

        def time_link(_: Future[Any]) -> None:
            self._sent_per_second = size / (self._clock() - encoded_at)

        reply.add_done_callback(time_link)
        return encoded
