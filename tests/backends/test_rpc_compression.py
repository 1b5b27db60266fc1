"""A connection compresses large requests only while its link is slower than compressing."""

import io
import os
from concurrent.futures import Future

from farside.backends.rpc.compression import RequestEncoder
from farside.backends.rpc.node import codec


def test_compression_follows_the_speed_of_the_last_large_request():
    now = 0

    def clock():
        nonlocal now
        now += 1  # So encoding takes a second.
        return now

    def is_compressed(size, *, seconds_to_reply):
        nonlocal now
        text = os.urandom(size // 2).hex()
        request = codec.RpcRequest(0, codec.RpcCall(None, "put", (text,), {}), False)
        reply, stream = Future(), io.BytesIO()
        encoded = encoder.encode(request, reply)
        codec.write(stream, encoded)
        assert codec.receive(io.BytesIO(stream.getvalue())) == request
        now += seconds_to_reply - 1
        reply.set_result(None)
        return encoded.is_compressed

    encoder = RequestEncoder(clock)
    assert is_compressed(2**15, seconds_to_reply=0.001)  # It is too small to count.
    assert is_compressed(2**20, seconds_to_reply=10)
    assert is_compressed(2**20, seconds_to_reply=0.1)
    assert not is_compressed(2**20, seconds_to_reply=0.1)
    assert not is_compressed(2**20, seconds_to_reply=10)
    assert is_compressed(2**20, seconds_to_reply=10)
