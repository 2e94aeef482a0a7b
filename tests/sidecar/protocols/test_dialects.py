import json
import random

import pytest

from reach_sidecar.protocols import models
from reach_sidecar.protocols.urls import readings
from reach_sidecar.testing import Say, Use, dialects
from reach_sidecar.turns import Proposal
from tests.support import wire

pytestmark = wire.every_dialect
PROVIDERS = {"chat": dialects.Chat, "responses": dialects.Responses, "anthropic": dialects.Anthropic}


def codec(dialect):
    found = models.dialect_of(readings(wire.PATHS[dialect]))
    return found.request(wire.encode(wire.question(dialect))), found.stream


def written(dialect, parts, signature=None):
    """One reply, whole and as events."""
    provider, answer = PROVIDERS[dialect](), dialects.Answer(parts, signature, 10, 5)
    whole = provider.write({}, answer)
    return whole, [event.encode() for event in provider.stream(whole, answer)]


def gist(reply):
    return reply.id, reply.text(), [(c.id, c.name, json.loads(c.arguments)) for c in reply.calls], reply.usage()


def test_a_stream_assembles_to_the_whole_reply_and_passes_byte_for_byte(dialect):
    request, new_stream = codec(dialect)
    for seed in range(100):
        rng = random.Random(seed)
        words = "".join(rng.choices('ab "\\\n确😀', k=rng.randrange(1, 40)))
        parts = [Say(words)] * rng.randrange(2) + [Use("get", {"id": n, "note": words}) for n in range(seed % 4)]
        document, events = written(dialect, parts or [Say(words)], rng.choice([None, "signed"]))
        stream, whole = new_stream(), request.read_reply(document)

        at_once = b"".join(map(stream.take, events))
        reply = stream.reply()

        assert (gist(reply), reply.as_history()) == (gist(whole), whole.as_history()), seed
        assert at_once + stream.release(reply) == b"".join(events), seed


def test_text_passes_at_once_and_no_piece_of_a_call_does(dialect):
    stream = codec(dialect)[1]()
    at_once = b"".join(map(stream.take, written(dialect, [Say("Looking"), wire.VALID])[1]))
    assert b"Looking" in at_once
    assert b'"get"' not in at_once


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda reply: reply.set_call(1, None, {"id": 7}), [("now", {}), ("get", {"id": 7})]),
        (lambda reply: reply.replace_calls("No."), []),
    ],
    ids=["mended", "replaced"],
)
def test_a_changed_reply_says_the_same_streamed_and_whole(dialect, change, calls):
    request, new_stream = codec(dialect)
    document, events = written(dialect, [Say("Looking"), Use("now"), wire.MENDABLE], "signed")
    stream, whole = new_stream(), request.read_reply(document)
    at_once = b"".join(map(stream.take, events))
    change(whole)
    change(reply := stream.reply())
    assert wire.calls_in(dialect, True, at_once + stream.release(reply)) == calls
    assert wire.calls_in(dialect, False, wire.encode(whole.document)) == calls


def test_a_reply_of_the_sidecars_own_reads_back_from_its_stream(dialect):
    request, new_stream = codec(dialect)
    reply = request.invent("Here.", Proposal("call_1", "get", '{"id":7}'))
    reader = new_stream()
    for event in new_stream().play(reply).split(b"\n\n")[:-1]:
        reader.take(event + b"\n\n")
    assert gist(reader.reply()) == gist(reply)
