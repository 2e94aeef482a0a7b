"""Tool calls in the odd shapes that real model servers give them.

A valid call that passes proves little, since it would also pass unseen. So each shape is sent invalid as well.
"""

import json

import pytest

from reach_sidecar.testing.script import Say, Use
from tests.support import wire
from tests.support.wire import INVALID, VALID, every_dialect, streamed_or_not


@pytest.fixture(scope="module")
def sidecar(upstream):
    with wire.shared_sidecar(wire.policy(wire.route("model", "llm", upstream.url))) as sidecar:
        yield sidecar


@pytest.fixture
def relay(sidecar, upstream):
    """What the agent gets when the model gives `first` (events, or a whole reply) and, if asked again, `VALID`."""

    def relay(dialect, first, history=None):
        stream = isinstance(first, list)
        upstream.play(wire.chunked(first) if stream else wire.whole(first), wire.says(dialect, stream, VALID))
        reply = wire.send(f"{sidecar.url}/model{wire.PATHS[dialect]}", wire.question(dialect, stream, history))
        assert reply.status == 200, reply.body
        return reply.body

    return relay


@pytest.fixture
def passes(relay, upstream):
    def passes(dialect, first):
        assert relay(dialect, first) == (b"".join(first) if isinstance(first, list) else wire.encode(first))
        assert len(upstream.requests) == 1

    return passes


@pytest.fixture
def caught(relay, upstream):
    """Returns the messages or items that were added to ask again."""

    def caught(dialect, first):
        body = relay(dialect, first)
        assert len(upstream.requests) == 2
        assert wire.calls_in(dialect, isinstance(first, list), body) == [("get", {"id": 7})]
        return upstream.requests[1].json()["input" if dialect == "responses" else "messages"][1:]

    return caught


def reply_of(dialect, stream, *parts):
    return wire.events(dialect, *parts) if stream else wire.completion(dialect, *parts)


def fragment(arguments, name=None, **fields):
    return {**fields, "function": {**({} if name is None else {"name": name}), "arguments": arguments}}


def one_call(value):
    """Ways to stream the single call `get {"id": value}`."""
    head, tail = '{"id":', f"{value}}}"
    return {
        "no index": [fragment(head, "get", id="a"), fragment(tail)],
        "null index": [fragment(head, "get", id="a", index=None), fragment(tail, index=None)],
        "index from 1": [fragment(head, "get", id="a", index=1), fragment(tail, index=1)],
        "id changes midway": [fragment(head, "get", id="a", index=0), fragment(tail, id="b", index=0)],
        "id and name repeated": [fragment(head, "get", id="a", index=0), fragment(tail, "get", id="a", index=0)],
        "id and name blank": [fragment(head, "get", id="a", index=0), fragment(tail, "", id="", index=0)],
    }


def two_calls(value):
    """Ways to stream `get {"id": 1}` and then `get {"id": value}`."""
    head, tail = '{"id":', f"{value}}}"
    return {
        "no index": [fragment(head, "get", id="a"), fragment("1}"), fragment(head, "get", id="b"), fragment(tail)],
        "both at index 0": [
            fragment('{"id":1}', "get", id="a", index=0),
            fragment(head, "get", id="b", index=0),
            fragment(tail, index=0),
        ],
        "interleaved": [
            fragment(head, "get", id="a", index=0),
            fragment(head, "get", id="b", index=1),
            fragment("1}", index=0),
            fragment(tail, index=1),
        ],
    }


@pytest.mark.field_report("ollama/ollama#15457")
@pytest.mark.field_report("openai/openai-python#2806")
@pytest.mark.parametrize(
    ("shapes", "shape", "before"),
    [pytest.param(one_call, shape, [], id=f"one call, {shape}") for shape in one_call(0)]
    + [pytest.param(two_calls, shape, [{"id": 1}], id=f"two calls, {shape}") for shape in two_calls(0)],
)
class TestFragmentsAreJoinedIntoTheRightCalls:
    def test_valid_calls_pass_untouched(self, passes, shapes, shape, before):
        passes("chat", wire.chat_stream(*shapes("2")[shape]))

    def test_an_invalid_call_is_shown_to_the_model_as_it_was_meant(self, caught, shapes, shape, before):
        turn, *results = caught("chat", wire.chat_stream(*shapes('"oops"')[shape]))
        functions = [call["function"] for call in turn["tool_calls"]]
        assert [json.loads(function["arguments"]) for function in functions] == [*before, {"id": "oops"}]
        assert {function["name"] for function in functions} == {"get"}
        assert [result["tool_call_id"] for result in results] == [call["id"] for call in turn["tool_calls"]]

    def test_mended_calls_are_numbered_from_zero(self, relay, upstream, shapes, shape, before):
        body = relay("chat", wire.chat_stream(*shapes('"2"')[shape]))
        assert wire.calls_in("chat", True, body) == [("get", arguments) for arguments in [*before, {"id": 2}]]
        assert len(upstream.requests) == 1


@pytest.mark.field_report("BerriAI/litellm#33678")
@every_dialect
@streamed_or_not
@pytest.mark.parametrize("arguments", ['{"id":1}{"id":2}', '{"id":1}\n{"id":2}', '{"id":1},{"id":2}', '{"id":1'])
def test_arguments_that_are_not_one_whole_object_are_never_cut_down_to_one(caught, dialect, stream, arguments):
    caught(dialect, reply_of(dialect, stream, Use("get", arguments)))


@pytest.mark.field_report("BerriAI/litellm#33678")
@every_dialect
@streamed_or_not
def test_braces_inside_a_string_do_not_start_a_second_object(passes, dialect, stream):
    passes(dialect, reply_of(dialect, stream, Use("get", '{"id":1,"note":"}{"}')))


@pytest.mark.field_report("BerriAI/litellm#33678")
@every_dialect
@pytest.mark.parametrize("arguments", ['{"id":1}{"id":2}', '{"id":', "", None, {"id": 1}, [1]], ids=repr)
def test_broken_arguments_in_the_history_are_forwarded_and_the_reply_still_checked(relay, upstream, dialect, arguments):
    earlier = {
        "chat": [
            {"role": "assistant", "tool_calls": [fragment(arguments, "get", id="a", type="function")]},
            {"role": "tool", "tool_call_id": "a", "content": "error"},
        ],
        "responses": [
            {"type": "function_call", "call_id": "a", "name": "get", "arguments": arguments},
            {"type": "function_call_output", "call_id": "a", "output": "error"},
        ],
        "anthropic": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "get", "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "error"}]},
        ],
    }
    history = [{"role": "user", "content": f"Look up {arguments!r}."}, *earlier[dialect]]
    body = relay(dialect, wire.completion(dialect, INVALID), history)
    assert upstream.requests[0].body == wire.encode(wire.question(dialect, False, history))
    assert wire.calls_in(dialect, False, body) == [("get", {"id": 7})]


def with_arguments(dialect, stream, tool, **arguments):
    """A reply with one call, whose `arguments` are any JSON value, or absent."""
    if stream and dialect == "chat":
        return wire.chat_stream({"index": 0, "id": "a", "type": "function", "function": {"name": tool, **arguments}})
    if stream:
        return wire.events(dialect, Use(tool, arguments["arguments"]))
    reply = wire.completion(dialect, Use(tool))
    if dialect == "chat":
        call, key = reply["choices"][0]["message"]["tool_calls"][0]["function"], "arguments"
    else:
        call, key = (reply["output"][0], "arguments") if dialect == "responses" else (reply["content"][0], "input")
    del call[key]
    call.update(dict.fromkeys([key], *arguments.values()) if arguments else {})
    return reply


every_kind_of_empty = pytest.mark.parametrize(
    ("dialect", "stream", "empty"),
    [
        (dialect, stream, empty)
        for dialect in wire.PATHS
        for stream in (True, False)
        for empty in ({"arguments": ""}, {"arguments": None}, {})
        if dialect == "chat" or not stream or empty.get("arguments") == ""
    ],
    ids=str,
)


@pytest.mark.field_report("BerriAI/litellm#5063")
@every_kind_of_empty
def test_empty_arguments_suit_a_tool_that_takes_nothing(passes, dialect, stream, empty):
    passes(dialect, with_arguments(dialect, stream, "now", **empty))


@pytest.mark.field_report("BerriAI/litellm#5063")
@every_kind_of_empty
def test_empty_arguments_lack_a_required_field(caught, dialect, stream, empty):
    result = caught(dialect, with_arguments(dialect, stream, "get", **empty))[-1]
    assert "required" in json.dumps(result)


@pytest.mark.field_report("ggml-org/llama.cpp#20198")
@pytest.mark.parametrize(("dialect", "stream"), [("chat", True), ("chat", False), ("responses", False)])
class TestArgumentsGivenAsAnObject:
    def test_valid_ones_pass_untouched(self, passes, dialect, stream):
        passes(dialect, with_arguments(dialect, stream, "get", arguments={"id": 1}))

    def test_invalid_ones_go_back_to_the_model_as_a_string(self, caught, dialect, stream):
        turn = caught(dialect, with_arguments(dialect, stream, "get", arguments={"id": "oops"}))[0]
        call = turn["tool_calls"][0]["function"] if dialect == "chat" else turn
        assert json.loads(call["arguments"]) == {"id": "oops"}

    def test_mended_ones_are_written_as_a_string(self, relay, dialect, stream):
        body = relay(dialect, with_arguments(dialect, stream, "get", arguments={"id": "1"}))
        assert wire.calls_in(dialect, stream, body) == [("get", {"id": 1})]


@pytest.mark.field_report("BerriAI/litellm#12862")
@streamed_or_not
@pytest.mark.parametrize(
    ("dialect", "reason"),
    [("chat", reason) for reason in ("stop", "length", "eos", "", None)]
    + [("anthropic", reason) for reason in ("end_turn", "max_tokens", None)],
)
def test_a_call_is_checked_whatever_the_finish_reason_says(caught, dialect, stream, reason):
    field, usual = (b"finish_reason", b"tool_calls") if dialect == "chat" else (b"stop_reason", b"tool_use")

    def reword(text):
        return text.replace(b'"%s": "%s"' % (field, usual), b'"%s": %s' % (field, wire.encode(reason)))

    first = reply_of(dialect, stream, INVALID)
    caught(dialect, [*map(reword, first)] if stream else reword(wire.encode(first)))


def test_a_call_that_follows_the_finish_reason_is_checked_too(caught):
    role, call, finish, done = wire.chat_stream(fragment('{"id":"oops"}', "get", id="a", index=0))
    caught("chat", [role, finish, call, done])


def test_a_call_in_any_of_several_choices_is_checked(reach, upstream):
    guarded = reach(wire.policy(wire.route("model", "llm", upstream.url), tools={"get": {"effect": "read"}}))
    first, second = wire.completion("chat", VALID), wire.completion("chat", INVALID)
    upstream.play(wire.whole(first | {"choices": [first["choices"][0], second["choices"][0] | {"index": 1}]}))
    reply = wire.send(f"{guarded.url}/model{wire.PATHS['chat']}", wire.question("chat") | {"n": 2})
    calls = [call for choice in reply.json()["choices"] for call in choice["message"].get("tool_calls") or []]
    assert "oops" not in json.dumps(calls)


@pytest.mark.field_report("vllm-project/vllm#50295")
@every_dialect
@streamed_or_not
def test_a_call_id_that_comes_again_is_a_new_call_with_its_own_verdict(sidecar, upstream, dialect, stream):
    values = [1, "oops", 2, 3]
    upstream.play(*(wire.says(dialect, stream, Use("get", {"id": value}, "get:0")) for value in values))
    agent = wire.Agent(dialect, f"{sidecar.url}/model", stream)

    assert agent.ask() == [("get", {"id": 1})]
    assert agent.answer("first result") == [("get", {"id": 2})]
    assert agent.answer("second result") == [("get", {"id": 3})]

    history = json.dumps(upstream.requests[-1].json()["input" if dialect == "responses" else "messages"])
    assert history.count("first result") == history.count("second result") == 1
    assert history.index("first result") < history.index("oops") < history.index("second result")


@streamed_or_not
def test_blank_placeholders_beside_a_call_are_not_calls(passes, stream):
    """Snowflake writes every field of its types, so an unused one comes with empty strings in it."""
    blank = {"name": "", "arguments": ""}
    call = fragment(VALID.text, "get", id="a", type="function", custom={"name": "", "input": ""})
    if stream:
        passes("chat", [wire.chunk({"function_call": blank}), *wire.chat_stream(call | {"index": 0})])
    else:
        reply = wire.completion("chat", VALID)
        reply["choices"][0]["message"].update(function_call=blank, tool_calls=[call])
        passes("chat", reply)


AZURE_OPENING = b'data: {"id":"","model":"","object":"","created":0,"choices":[],"prompt_filter_results":[]}\n\n'
USAGE = b'data: {"id":"chatcmpl-1","choices":[],"usage":{"total_tokens":3}}\n\n'


@pytest.mark.field_report("pydantic/pydantic-ai#164")
@pytest.mark.parametrize(
    "delta", [{"content": "Hello"}, {"tool_calls": [fragment("{}", "now", id="a", index=0)]}], ids=["text", "call"]
)
def test_chunks_with_no_choices_are_forwarded_before_and_after_the_reply(passes, delta):
    passes("chat", [AZURE_OPENING, wire.chunk(delta), wire.chunk({}, "stop"), USAGE, b"data: [DONE]\n\n"])


@pytest.mark.field_report("pydantic/pydantic-ai#164")
def test_a_rewritten_call_takes_no_id_or_model_from_an_empty_first_chunk(relay):
    *reply, done = wire.chat_stream(fragment('{"id":"1"}', "get", id="a", index=0))
    chunks = wire.payloads(relay("chat", [AZURE_OPENING, *reply, USAGE, done]))
    assert {(chunk["id"], chunk["model"]) for chunk in chunks if chunk["choices"]} == {("chatcmpl-1", "m")}
    assert [chunk["usage"]["total_tokens"] for chunk in chunks if chunk.get("usage")] == [3]


@every_dialect
@streamed_or_not
@pytest.mark.parametrize("odd", [b'"\\ud83d"', b"NaN", b"1" + b"0" * 30], ids=["surrogate", "nan", "big integer"])
def test_json_that_fast_parsers_refuse_is_still_checked_and_kept_exact(sidecar, upstream, dialect, stream, odd):
    def spoil(text):
        return text.replace(b'"model":', b'"odd": %s, "model":' % odd)

    first = reply_of(dialect, stream, Say("Looking."), INVALID)
    upstream.play(
        wire.chunked([*map(spoil, first)]) if stream else wire.whole(spoil(wire.encode(first))),
        wire.says(dialect, stream, VALID),
    )
    reply = wire.send(f"{sidecar.url}/model{wire.PATHS[dialect]}", spoil(wire.encode(wire.question(dialect, stream))))
    assert wire.calls_in(dialect, stream, reply.body) == [("get", {"id": 7})]
    assert repr(upstream.requests[1].json()["odd"]) == repr(json.loads(odd))


@pytest.mark.field_report("ollama/ollama#15457")
def test_two_calls_at_index_0_that_differ_only_in_id_are_two(relay, upstream, caught):
    twins = [fragment("{}", "now", id=id, index=0) for id in "ab"]
    chunks = wire.payloads(relay("chat", wire.chat_stream(*twins)))
    released = [call["id"] for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert (released, len(upstream.requests)) == (["a", "b"], 1)

    turn = caught("chat", wire.chat_stream(*twins, fragment(INVALID.text, "get", id="c", index=0)))[0]
    assert [(call["id"], call["function"]["arguments"]) for call in turn["tool_calls"][:2]] == [
        ("a", "{}"),
        ("b", "{}"),
    ]


@pytest.mark.field_report("BerriAI/litellm#12862")
def test_a_call_is_held_though_the_finish_reason_is_stop(reach, upstream):
    tools = {"get": {"effect": "write", "risk": ["money"]}}
    guarded = reach(wire.policy(wire.route("model", "llm", upstream.url), tools=tools))
    role, call, _, done = wire.chat_stream(fragment(VALID.text, "get", id="a", index=0))
    upstream.play(wire.chunked([role, call, wire.chunk({}, "stop"), done]))
    assert wire.Agent("chat", f"{guarded.url}/model", True).ask() == []
    assert len(json.loads(guarded.admin("/api/approvals"))) == 1


@pytest.mark.parametrize("indexes", [(0, 0), (1, 2)])
def test_where_a_guard_depends_on_it_an_sdk_gets_the_very_calls_that_were_judged(reach, upstream, indexes):
    guarded = reach(wire.policy(wire.route("model", "llm", upstream.url), tools={"get": {"effect": "read"}}))
    pieces = [
        {"index": index, "id": f"c{n}", "type": "function", "function": {"name": "get", "arguments": f'{{"id":{n}}}'}}
        for n, index in enumerate(indexes)
    ]
    upstream.play(wire.chunked(wire.chat_stream(*pieces)))
    body = wire.send(f"{guarded.url}/model{wire.PATHS['chat']}", wire.question("chat", True)).body
    assert wire.calls_in("chat", True, body) == [("get", {"id": 0}), ("get", {"id": 1})]
