import random

import pytest

from reach_sidecar import limits
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.protocols import sse

EVENTS = [
    ([b"event: first", b'data: {"n": 1}'], b'{"n": 1}'),
    ([b"data:tight"], b"tight"),
    ([b"id: 7", b"data: two", b": between", b"data:  lines"], b"two\n lines"),
    ([b": only a comment"], None),
    ([b": ahead", "data: 确认\u2028\x85\x0b\x0c.".encode()], "确认\u2028\x85\x0b\x0c.".encode()),
]


def framed(pieces):
    framer = sse.Framer()
    return [event for piece in pieces for event in framer.feed(piece)], framer.rest()


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["plain", "bom"])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_events_and_their_bytes_survive_any_split(start, ending):
    for seed in range(300):
        rng = random.Random(seed)
        chosen = rng.choices(EVENTS, k=5)
        stream = start + b"".join(ending.join([*lines, b"", b""]) for lines, _ in chosen)
        cuts = sorted(rng.sample(range(1, len(stream)), rng.choice([0, 1, 5, 30, len(stream) - 1])))
        events, rest = framed(stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

        assert b"".join(events) + rest == stream, seed
        assert [data for event in events if (data := sse.data_of(event))] == [d for _, d in chosen if d], seed


def test_a_comment_comes_out_at_once_but_not_from_inside_an_event():
    assert framed([b": ping\n"]) == ([b": ping\n"], b"")
    assert framed([b"data: a\n", b": ping\n"]) == ([], b"data: a\n: ping\n")


def test_json_that_is_labelled_as_a_stream_is_unreadable():
    with pytest.raises(Unreadable, match="holds JSON"):
        framed([b"\n ", b'{"choices": []}'])


def test_an_endless_event_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    with pytest.raises(TooLarge):
        framed([b"data: ", b"x" * 60, b"x" * 60])


@pytest.mark.parametrize("data", [b"[DONE]", b"", b"[1]", b"ping"])
def test_data_that_is_no_object_is_not_read(data):
    assert sse.json_of(data) is None


def test_an_object_that_only_a_forgiving_client_could_read_is_not_passed_over():
    with pytest.raises(Unreadable):
        sse.json_of(b'{"name": "\xff"}')


def test_a_written_event_is_one_event_whatever_it_holds():
    [event], rest = framed([sse.event({"text": "a\n\ndata: b"}, "x\n\ndata: y")])
    assert (sse.json_of(sse.data_of(event)), rest) == ({"text": "a\n\ndata: b"}, b"")
