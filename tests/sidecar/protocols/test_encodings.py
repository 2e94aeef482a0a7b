import gzip
import random
import tracemalloc
import zlib

import brotli
import pytest

from reach_sidecar import limits
from reach_sidecar.limits import MIB, TooLarge, Unreadable
from reach_sidecar.messages import Headers
from reach_sidecar.protocols import encodings
from tests.support import wire

COMPRESS = wire.COMPRESS | {"br": lambda data: brotli.compress(data, quality=4)}
TEXT = b"".join(b"line %d\n" % n for n in range(5000))
every_encoding = pytest.mark.parametrize("name", COMPRESS)


def labelled(*names):
    return Headers([("Content-Encoding", name) for name in names])


@every_encoding
@pytest.mark.parametrize("plain", [TEXT, bytes(3 * MIB + 1)], ids=["text", "several pieces"])
def test_a_body_decodes_the_same_under_any_split(name, plain):
    body = COMPRESS[name](plain)
    for seed in range(5):
        cuts = sorted({1, *random.Random(seed).sample(range(1, len(body)), 2 * seed)})
        decoder = encodings.Decoder(labelled(name))
        assert b"".join(decoder.feed(body[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == plain
        assert decoder.whole


@every_encoding
def test_a_flushed_event_comes_out_without_waiting_for_the_next(name):
    decoder, events = encodings.Decoder(labelled(name)), [b"data: 1\n\n", b"data: 2\n\n"]
    assert [decoder.feed(piece) for piece in wire.compress_each(name, events)] == [*events, b""]


@pytest.mark.parametrize(
    ("names", "body"),
    [
        (["identity"], TEXT),
        (["X-GZip"], gzip.compress(TEXT)),
        (["deflate"], zlib.compress(TEXT, wbits=-15)),
        (["gzip"], gzip.compress(TEXT[:9]) + gzip.compress(TEXT[9:])),
        (["zstd"], COMPRESS["zstd"](TEXT[:9]) + COMPRESS["zstd"](TEXT[9:])),
        (["gzip, br"], COMPRESS["br"](gzip.compress(TEXT))),
        (["gzip", "br"], COMPRESS["br"](gzip.compress(TEXT))),
    ],
    ids=["identity", "alias", "bare deflate", "gzip members", "zstd frames", "two layers", "two headers"],
)
def test_every_way_that_servers_compress_is_read_whole(names, body):
    assert encodings.decoded(labelled(*names), body) == TEXT


@every_encoding
@pytest.mark.parametrize("spoil", [lambda body: body[:-5], lambda body: b"\xff" * 50], ids=["cut", "garbage"])
def test_a_spoiled_body_is_unreadable(name, spoil):
    with pytest.raises(Unreadable):
        encodings.decoded(labelled(name), spoil(COMPRESS[name](TEXT)))


@pytest.mark.parametrize(("name", "words"), [("compress", "not one of gzip"), ("gzip," * 4, "more than 3 times")])
def test_an_encoding_that_is_not_supported_is_unreadable(name, words):
    with pytest.raises(Unreadable, match=words):
        encodings.decoded(labelled(name), b"x")


@every_encoding
@pytest.mark.parametrize("layers", [1, 2])
def test_a_bomb_is_stopped_before_it_fills_memory(name, layers, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", MIB)
    bomb = bytes(24 * MIB)
    for _ in range(layers):
        bomb = COMPRESS[name](bomb)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            encodings.decoded(labelled(*[name] * layers), bomb)
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()


def test_a_new_body_loses_only_the_headers_about_the_old_bytes():
    old = Headers({"content-length": "1", "Content-Encoding": "br", "ETag": "x", "Content-Type": "text/plain"})
    assert (dict(encodings.for_new_body(old)), len(old)) == ({"Content-Type": "text/plain"}, 4)
