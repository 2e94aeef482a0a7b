"""SSE framing. The first four bytes give the sizes of the chunks, and the rest is the stream."""

from itertools import cycle

from openai._streaming import SSEDecoder

from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols import sse

WORDS = ["data:", "data: ", "data", "event: ", "id: ", ":", "\n", "\r", "\r\n", "\n\n", "\ufeff", "{", "[DONE]"]
STREAMS = [
    b'data: {"a": 1}\n\n: ping\n\nevent: e\ndata: 1\ndata: 2\n\ndata: [DONE]\n\n',
    b": a\n: b\ndata:x\n\ndata: y",
]
SEEDS = [
    sizes + stream.replace(b"\n", end)
    for sizes in (b"\0\0\0\0", b"\2\7\1\17")
    for stream in STREAMS
    for end in (b"\n", b"\r", b"\r\n")
]


def framed(stream, sizes):
    framer, events, at = sse.Framer(), [], 0
    for size in cycle(sizes):
        if at >= len(stream):
            return [*events, framer.rest()]
        events += framer.feed(stream[at : at + size])
        at += size
    raise AssertionError


def data_in(events):
    return [data.strip() for data in map(sse.data_of, events) if data and data.strip()]


def check(data):
    sizes, stream = [byte % 32 + 1 for byte in data[:4]] or [1], data[4:]
    try:
        whole, split = framed(stream, [len(stream) or 1]), framed(stream, sizes)
    except Unreadable:
        assert stream.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in b"{[" or b"\xef\xbb\xbf" in stream[1:]
        return
    assert b"".join(whole) == b"".join(split) == stream
    assert data_in(split) == data_in(whole)
    if stream.isascii():
        read = [event.data.encode() for event in SSEDecoder().iter_bytes(iter([stream + b"\n\n"]))]
        assert [data.split() for data in read if data.strip()] == [data.split() for data in data_in(whole)]
