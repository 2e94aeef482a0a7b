"""Event streams that are framed oddly, stall, never end or die."""

import itertools
import re

import anthropic
import openai
import pytest

from reach_sidecar.testing.script import Say, Use
from tests.support import wire
from tests.support.wire import INVALID, MENDABLE, VALID, every_dialect


@pytest.fixture(scope="module")
def sidecar(upstream):
    routes = [wire.route(name, kind, f"{upstream.url}/{name}") for name, kind in [("model", "llm"), ("mcp", "mcp")]]
    with wire.shared_sidecar(wire.policy(*routes, wire.route("api", "http", f"{upstream.url}/api"))) as sidecar:
        yield sidecar


@pytest.fixture
def asking(sidecar):
    return lambda dialect: wire.opened(f"{sidecar.url}/model{wire.PATHS[dialect]}", wire.question(dialect, True))


@pytest.fixture
def ask(asking):
    def ask(dialect):
        with asking(dialect) as reply:
            return reply.read()

    return ask


FRAMINGS = {
    "crlf": lambda body: body.replace(b"\n", b"\r\n"),
    "cr": lambda body: body.replace(b"\n", b"\r"),
    "no space after the colon": lambda body: re.sub(rb"(?m)^(data|event): ", rb"\1:", body),
    "byte order mark": lambda body: b"\xef\xbb\xbf" + body,
    "data over several lines": lambda body: body.replace(b"data: {", b"data: {\ndata: "),
    "comments between events": lambda body: body.replace(b"\n\n", b"\n\n: keep-alive\n\n"),
    "comments inside events": lambda body: body.replace(b"data: ", b": data: {}\ndata: "),
    "ids and retries": lambda body: b"retry: 100\n\n" + body.replace(b"data: ", b"id: 7\ndata: "),
    "spare blank lines": lambda body: body.replace(b"\n\n", b"\n\n\n"),
    "no blank line at the end": lambda body: body.removesuffix(b"\n"),
    "no done marker": lambda body: body.removesuffix(b"data: [DONE]\n\n"),
    "escaped keys": lambda body: body.replace(b"tool_", b"too\\u006c_").replace(b'_call"', b'_ca\\u006cl"'),
}


@every_dialect
@pytest.mark.parametrize("framing", FRAMINGS)
class TestAnyLegalFraming:
    def test_passes_untouched(self, ask, upstream, dialect, framing):
        body = FRAMINGS[framing](b"".join(wire.events(dialect, Say("Looking."), VALID)))
        upstream.play(wire.chunked(wire.paced(re.findall(rb"(?s).{1,97}", body))))
        assert ask(dialect) == body

    def test_hides_no_invalid_call(self, ask, upstream, dialect, framing):
        body = FRAMINGS[framing](b"".join(wire.events(dialect, INVALID)))
        # Cut after each line-ending byte, so that a CR and its LF come in different reads.
        upstream.play(wire.chunked(wire.paced(re.split(rb"(?<=[\r\n])", body))), wire.says(dialect, True, VALID))
        assert wire.calls_in(dialect, True, ask(dialect)) == [("get", {"id": 7})]


@every_dialect
@pytest.mark.parametrize("content_type", ["TEXT/Event-Stream ; charset=UTF-8", "text/plain", "application/json", None])
def test_a_mislabelled_stream_hides_no_invalid_call(ask, upstream, dialect, content_type):
    """The SDKs read the reply to a stream request as events, whatever its Content-Type says."""
    headers = {"Content-Type": content_type} if content_type else {}
    upstream.play(*(wire.chunked(wire.events(dialect, call), headers) for call in (INVALID, VALID)))
    assert wire.calls_in(dialect, True, ask(dialect)) == [("get", {"id": 7})]


@every_dialect
def test_a_whole_reply_to_a_stream_request_is_checked(ask, upstream, dialect):
    upstream.play(wire.says(dialect, False, INVALID), wire.says(dialect, False, VALID))
    assert wire.calls_in(dialect, False, ask(dialect)) == [("get", {"id": 7})]


@pytest.mark.field_report("openai/openai-python#2722")
@every_dialect
@pytest.mark.parametrize("first", [MENDABLE, INVALID], ids=["mended", "asked again"])
def test_the_sdk_reads_a_rewritten_stream_that_had_ids_and_keep_alives(sidecar, upstream, dialect, first):
    """Once it has seen an id, the OpenAI SDK takes any blank line for an event and fails to parse it."""
    events = [b"id: 7\n: keep-alive\n" + event for event in wire.events(dialect, Say("Looking."), first)]
    upstream.play(wire.chunked(events), wire.says(dialect, True, VALID))
    assert wire.Agent(dialect, f"{sidecar.url}/model", True).ask() == [("get", {"id": 7})]


@pytest.mark.field_report("openai/openai-python#2722")
@pytest.mark.parametrize("together", [False, True], ids=["call after the opening", "both in one read"])
def test_a_long_hold_is_kept_alive_in_a_way_that_the_sdk_accepts_after_an_id(asking, upstream, together):
    start, rest = wire.split_at([b"id: 7\n" + event for event in wire.events("chat", VALID)], b'"get"')
    start = [b"".join(start)] if together else wire.paced(start, gap=0.2)
    upstream.play(wire.chunked([*start, kept_alive := wire.Gate(), *rest]))
    with asking("chat") as reply:
        received = wire.read_until(reply, b"\n:")
        kept_alive.set()
        received += reply.read()

    # The SDK hides comments, so it could not have told when to end the hold. It reads the same bytes now.
    upstream.play(wire.whole(received, wire.SSE))
    assert wire.Agent("chat", upstream.url, True).ask() == [("get", {"id": 7})]


@pytest.mark.field_report("BerriAI/litellm#18842")
@every_dialect
@pytest.mark.parametrize("given", [1, "1"], ids=["valid", "mended"])
def test_characters_that_come_a_byte_at_a_time_arrive_whole(ask, upstream, dialect, given):
    body = b"".join(wire.events(dialect, Say("好🌧\u2028"), Use("get", {"id": given, "note": "杭州🌧\u2028"})))
    # The pause keeps the bytes of one character from being read together.
    steps = [step for byte in body for step in (bytes([byte]), byte > 127 and wire.pause(0.002))]
    upstream.play(wire.chunked(steps))
    received = ask(dialect)
    assert wire.calls_in(dialect, True, received) == [("get", {"id": 1, "note": "杭州🌧\u2028"})]
    assert "好🌧\u2028".encode() in received


@pytest.mark.field_report("aio-libs/aiohttp#4453")
@every_dialect
def test_a_two_megabyte_line_of_text_passes_untouched(ask, upstream, dialect):
    events = [event.replace(b"@", b"x" * 2_000_000) for event in wire.events(dialect, Say("@"), VALID)]
    upstream.play(wire.chunked(events))
    assert ask(dialect) == b"".join(events)


@pytest.mark.field_report("aio-libs/aiohttp#4453")
@every_dialect
def test_a_call_with_a_two_megabyte_line_is_checked(ask, upstream, dialect):
    events = wire.events(dialect, Use("get", {"id": "7", "note": "@"}))
    upstream.play(wire.chunked([event.replace(b"@", b"x" * 2_000_000) for event in events]))
    assert wire.calls_in(dialect, True, ask(dialect)) == [("get", {"id": 7, "note": "x" * 2_000_000})]


def half_a_call(dialect):
    return wire.split_at(wire.events(dialect, Say("Looking"), Use("get", '{"id": 1234567}')), b'{\\"id')[0]


@pytest.mark.field_report("maximhq/bifrost#5546")
@every_dialect
@pytest.mark.parametrize("death", [wire.reset, wire.hang_up])
class TestAStreamThatDies:
    def test_in_a_call_reaches_the_agent_broken_and_without_the_half(self, asking, upstream, dialect, death):
        upstream.play(wire.chunked([*half_a_call(dialect), heard := wire.Gate()], then=death))
        with asking(dialect) as reply:
            received = wire.read_until(reply, b"Looking")
            heard.set()
            received += wire.read_broken(reply)
        assert b'"get"' not in received
        assert len(upstream.requests) == 1

    def test_in_a_call_makes_the_sdk_raise(self, sidecar, upstream, dialect, death):
        upstream.play(wire.chunked([*half_a_call(dialect), wire.pause(0.05)], then=death))
        with pytest.raises((openai.APIError, anthropic.APIError)):
            wire.Agent(dialect, f"{sidecar.url}/model", True).ask()

    def test_while_the_model_is_asked_again_makes_the_sdk_raise(self, sidecar, upstream, dialect, death):
        upstream.play(wire.says(dialect, True, Say("Hm."), INVALID), wire.chunked(half_a_call(dialect), then=death))
        with pytest.raises((openai.APIError, anthropic.APIError)):
            wire.Agent(dialect, f"{sidecar.url}/model", True).ask()


@every_dialect
def test_half_a_call_is_not_released_when_the_stream_ends_cleanly(asking, upstream, dialect):
    upstream.play(wire.chunked(half_a_call(dialect)), wire.says(dialect, True, VALID))
    with asking(dialect) as reply:
        try:
            received = reply.read()
        except wire.BROKEN as broken:
            received = getattr(broken, "partial", b"")
    assert wire.calls_in(dialect, True, received) in ([], [("get", {"id": 7})])


def heartbeats_after(events):
    return wire.chunked(itertools.chain(events, itertools.cycle([wire.pause(0.1), b": x\n\n"])))


def without_last_marker(dialect, *parts):
    """Responses says why it finished only in its last event, so that one stays."""
    events = wire.events(dialect, *parts)
    return events if dialect == "responses" else events[:-1]


@pytest.mark.field_report("maximhq/bifrost#6784")
@every_dialect
def test_a_checked_call_is_released_and_the_stream_ended_though_heartbeats_never_stop(asking, upstream, dialect):
    events = without_last_marker(dialect, VALID)
    upstream.play(heartbeats_after(events))
    with asking(dialect) as reply:
        received = wire.read_until(reply, events[-1])
        for _ in range(10 * wire.PATIENCE):
            if not (piece := reply.read1()):
                break
            received += piece
        else:
            pytest.fail("the stream never ended")
    assert received.replace(b": x\n\n", b"") == b"".join(events)


@pytest.mark.field_report("maximhq/bifrost#6784")
def test_a_call_is_released_when_the_stream_closes_with_no_done_marker(sidecar, upstream):
    upstream.play(wire.chunked(without_last_marker("chat", VALID)))
    assert wire.Agent("chat", f"{sidecar.url}/model", True).ask() == [("get", {"id": 7})]
    assert len(upstream.requests) == 1


@every_dialect
def test_an_invalid_call_is_asked_again_though_heartbeats_never_stop(ask, upstream, dialect):
    upstream.play(heartbeats_after(without_last_marker(dialect, INVALID)), wire.says(dialect, True, VALID))
    assert wire.calls_in(dialect, True, ask(dialect)) == [("get", {"id": 7})]


def test_usage_that_comes_well_after_the_finish_reason_is_still_relayed(asking, upstream):
    *events, usage, done = wire.events("chat", VALID)
    upstream.play(wire.chunked([*events, released := wire.Gate(), usage, done]))
    with asking("chat") as reply:
        received = wire.read_until(reply, events[-1])
        released.set()
        assert received + reply.read() == b"".join([*events, usage, done])


@pytest.mark.field_report("mitmproxy/mitmproxy#4469")
@every_dialect
def test_headers_and_text_are_relayed_before_the_model_says_more(asking, upstream, dialect):
    first, rest = wire.split_at(wire.events(dialect, Say("First, the second."), VALID), b"First")
    upstream.play(wire.chunked([has_headers := wire.Gate(), *first, has_text := wire.Gate(), *rest]))
    with asking(dialect) as reply:
        has_headers.set()
        received = wire.read_until(reply, first[-1])
        has_text.set()
        assert received + reply.read() == b"".join(first + rest)


PROGRESS = b'event: message\r\ndata: {"jsonrpc":"2.0","method":"notifications/progress","params":{}}\r\n\r\n'
RESULT = b'event: message\r\ndata: {"jsonrpc":"2.0","id":1,"result":{"content":[]}}\r\n\r\n'
TOOL_CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "now", "arguments": {}}}


@pytest.mark.field_report("mitmproxy/mitmproxy#4469")
@pytest.mark.parametrize(
    ("route", "body"), [("mcp", None), ("mcp", TOOL_CALL), ("api", None)], ids=["mcp listening", "mcp call", "http"]
)
def test_other_event_streams_are_relayed_event_by_event(sidecar, upstream, route, body):
    upstream.play(wire.chunked([has_headers := wire.Gate(), PROGRESS, has_first := wire.Gate(), RESULT]))
    with wire.opened(f"{sidecar.url}/{route}", body) as reply:
        has_headers.set()
        received = wire.read_until(reply, PROGRESS)
        has_first.set()
        assert received + reply.read() == PROGRESS + RESULT
