"""Seeded properties of the blanking of secrets, against encoders that share no code with it."""

import base64
import gzip
import html
import json
import random
import string
from urllib.parse import quote, quote_plus
from xml.sax import saxutils

import pytest

from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Broken, Headers, Result
from reach_sidecar.protocols.redaction import redact
from reach_sidecar.secrets import BLANK, MIN_LENGTH
from tests.support import wire

seeded = pytest.mark.parametrize("seed", range(4))
ALPHABET = string.ascii_letters + string.digits + string.punctuation + " é钥🔑"


def in_json(text, **options):
    return json.dumps(text, **options)[1:-1]


def escaping(chars):
    """JSON from a library that also writes these characters by number."""
    return lambda text: "".join(f"\\u{ord(c):04x}" if c in chars else in_json(c, ensure_ascii=False) for c in text)


SPELLINGS = {
    "as it is": str,
    "JSON": in_json,
    "JSON in UTF-8": lambda text: in_json(text, ensure_ascii=False),
    "JSON in JSON": lambda text: in_json(in_json(text)),
    "JSON in JSON in UTF-8": lambda text: in_json(in_json(text, ensure_ascii=False), ensure_ascii=False),
    "PHP's JSON": lambda text: in_json(text).replace("/", "\\/"),
    "PHP's JSON in JSON": lambda text: in_json(in_json(text).replace("/", "\\/")),
    "Go's JSON": escaping("<>&"),
    "Gson's JSON": escaping("<>&='"),
    "HTML": html.escape,
    "XML": saxutils.escape,
    "a URL's path": quote,
    "a URL's query": lambda text: quote(text, safe=""),
    "a form": quote_plus,
}


class Pieces:
    def __init__(self, pieces):
        self.pieces = [piece for piece in pieces if piece]

    async def read(self):
        return self.pieces.pop(0) if self.pieces else b""

    def close(self):
        pass


def a_secret(rng):
    return "".join(rng.choices(ALPHABET, k=rng.randint(12, 40)))


def noise(rng):
    return bytes(rng.choices(range(256), k=rng.randint(0, 30)))


def cut(rng, data):
    ends = sorted(rng.sample(range(len(data) + 1), rng.choice([1, min(5, len(data)), len(data)])))
    return [data[start:end] for start, end in zip([0, *ends], [*ends, len(data)], strict=True)]


def whole(body, *secrets):
    redact(result := Result(body=body), secrets)
    return result.body


async def streamed(pieces, *secrets, body=b"", headers=()):
    redact(result := Result(headers=Headers(headers), body=body, rest=Pieces(pieces)), secrets)
    assert await result.read()
    return result.body


@seeded
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_secret_is_blanked_and_nothing_around_it_changes(seed, spelling):
    rng = random.Random(seed)
    for _ in range(25):
        secret, around = a_secret(rng), [b"\0" + noise(rng) + b"\0" for _ in range(3)]
        assert whole(SPELLINGS[spelling](secret).encode().join(around), secret) == BLANK.encode().join(around), secret


@seeded
@pytest.mark.parametrize("altchars", [b"+/", b"-_"], ids=["standard", "URL-safe"])
def test_at_most_two_bytes_at_each_end_survive_inside_longer_base64(seed, altchars):
    rng = random.Random(seed)
    for _ in range(50):
        secret, before = a_secret(rng), noise(rng)
        encoded = base64.b64encode(before + secret.encode() + noise(rng), altchars)
        head, blank, tail = whole(encoded, secret).partition(BLANK.encode())
        assert blank
        assert len(head) // 4 * 3 <= len(before) + 2
        assert (len(encoded) - len(tail)) // 4 * 3 >= len(before + secret.encode()) - 2


@seeded
async def test_a_stream_gives_what_a_whole_body_gives_however_it_is_cut_or_compressed(seed):
    rng = random.Random(seed)
    for _ in range(40):
        secret = a_secret(rng)
        # Rotated keys often differ only by a suffix, and one secret can be part of another.
        secrets = secret, rng.choice([a_secret(rng), secret + a_secret(rng), a_secret(rng) + secret + "-2"])
        echoes = [rng.choice([*SPELLINGS.values()])(rng.choice(secrets)).encode() for _ in range(4)]
        body = b"".join(noise(rng) + echo[: rng.choice([None, None, 7])] for echo in echoes)
        pieces, headers = cut(rng, body), {}
        if encoding := rng.choice([None, None, *wire.COMPRESS]):
            pieces, headers = wire.compress_each(encoding, pieces), {"Content-Encoding": encoding}
        assert await streamed(pieces, *secrets, headers=headers) == whole(body, *secrets), secrets


@seeded
async def test_a_body_with_no_secret_is_untouched(seed):
    rng = random.Random(seed)
    for _ in range(40):
        secret = a_secret(rng)
        body = noise(rng) + b"\0" + secret.encode()[:7]
        assert whole(body, secret) == await streamed(cut(rng, body), secret) == body


async def test_a_secret_that_overlaps_itself_is_blanked_in_a_stream():
    assert await streamed(wire.single_bytes(b"<abcabcabcabc>"), "abcabc") == f"<{BLANK}{BLANK}>".encode()


async def test_only_what_could_begin_a_secret_is_held_back():
    redact(result := Result(rest=Pieces([b"data: 1\n\n", b"data: sk-1", b"x\n\n"])), ("sk-123456",))
    assert [await result.rest.read() for _ in range(4)] == [b"data: 1\n\n", b"data: ", b"sk-1x\n\n", b""]


@pytest.mark.parametrize("headers", [{}, {"Content-Encoding": "gzip"}], ids=["plain", "gzip"])
async def test_the_part_of_a_long_body_that_was_already_read_is_blanked_too(headers):
    data = (gzip.compress if headers else bytes)(b"a sk-123456 b sk-123456 c")
    blanked = await streamed([data[18:]], "sk-123456", body=data[:18], headers=headers)
    assert blanked == f"a {BLANK} b {BLANK} c".encode()


def test_a_secret_too_short_to_hide_is_left_alone():
    short = "x" * (MIN_LENGTH - 1)
    assert whole(short.encode(), short) == short.encode()


async def test_what_cannot_be_looked_into_is_not_passed_on():
    with pytest.raises(Unreadable):
        redact(Result(headers=Headers({"Content-Encoding": "lzma"}), body=b"?"), ("sk-123456",))
    with pytest.raises(Broken):
        await streamed([gzip.compress(b"sk-123456")[:-9]], "sk-123456", headers={"Content-Encoding": "gzip"})
