"""Reasoning state, ids and prompt caches survive the turns that the sidecar adds and replaces."""

import json

import pytest

from reach_sidecar.testing.model import Say, Use
from tests.support import wire
from tests.support.callers import Conversation, tool_list
from tests.support.wire import INVALID, MENDABLE, VALID, every_dialect, streamed_or_not

GOT = [("get", {"id": 7})]
TOPICS = ["invoice", "parcel", "ticket", "calendar", "playlist", "recipe", "mortgage", "vaccine", "bicycle", "garden"]
THIRTY = [f"{verb}_{topic}" for topic in TOPICS for verb in ("export", "rename", "delete")]


@pytest.fixture(scope="module")
def policy(model, upstream):
    routes = wire.route("model", "llm", model.url), wire.route("raw", "llm", upstream.url)
    lean = wire.route("lean", "llm", model.url, plugins={"router": {"keep": 4}, "trim": {"max_chars": 1000}})
    return wire.policy(*routes, lean, tools={"get": {"effect": "read"}})


def ask_raw(sidecar, dialect, body):
    return wire.send(f"{sidecar.url}/raw{wire.PATHS[dialect]}", body)


@pytest.mark.field_report("openai/openai-agents-python#2155")
@streamed_or_not
def test_reasoning_and_unknown_fields_are_in_the_turn_that_is_asked_again(sidecar, upstream, stream):
    signature = {"google": {"thought_signature": "c2ln"}}
    details = [{"type": "reasoning.encrypted", "data": "ZW5j", "index": 0}]
    function = {"name": "get", "arguments": INVALID.text}
    call = {"id": "a", "type": "function", "function": function, "extra_content": signature}
    if stream:
        role, *rest = wire.chat_stream({"index": 0, **call})
        thoughts = [{"reasoning_content": "r1"}, {"reasoning_content": "r2"}, {"reasoning_details": details}]
        first = wire.chunked([role, *map(wire.chunk, thoughts), *rest])
    else:
        reply = wire.completion("chat", INVALID)
        reply["choices"][0]["message"].update(reasoning_content="r1r2", reasoning_details=details, tool_calls=[call])
        first = wire.whole(reply)
    upstream.play(first, wire.says("chat", stream, VALID))

    ask_raw(sidecar, "chat", wire.question("chat", stream))

    turn = upstream.requests[1].json()["messages"][1]
    assert (turn["reasoning_content"], turn["reasoning_details"]) == ("r1r2", details)
    assert turn["tool_calls"][0]["extra_content"] == signature


@streamed_or_not
def test_a_mended_call_keeps_its_unknown_fields(sidecar, upstream, stream):
    function = {"name": "get", "arguments": MENDABLE.text}
    call = {"id": "a", "type": "function", "function": function, "extra_content": {"thought_signature": "c2ln"}}
    reply = wire.completion("chat", MENDABLE)
    reply["choices"][0]["message"]["tool_calls"] = [call]
    upstream.play(wire.chunked(wire.chat_stream({"index": 0, **call})) if stream else wire.whole(reply))

    body = ask_raw(sidecar, "chat", wire.question("chat", stream)).body

    assert wire.calls_in("chat", stream, body) == GOT
    assert body.count(b"c2ln") == 1


def blocks(second_id):
    return [
        {"type": "thinking", "thinking": "", "signature": "c2ln"},
        {"type": "tool_use", "id": "a", "name": "now", "input": {}},
        {"type": "redacted_thinking", "data": "ZW5j"},
        {"type": "tool_use", "id": "b", "name": "get", "input": {"id": second_id}},
    ]


def anthropic_says(stream, content):
    if not stream:
        return wire.whole(wire.completion("anthropic", VALID) | {"content": content})
    middle = []
    for index, block in enumerate(content):
        blank, delta = {}, None
        if block["type"] == "thinking":
            blank, delta = {"signature": ""}, {"type": "signature_delta", "signature": block["signature"]}
        elif block["type"] == "tool_use":
            blank, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        middle.append({"type": "content_block_start", "index": index, "content_block": block | blank})
        middle += [{"type": "content_block_delta", "index": index, "delta": delta}] if delta else []
        middle.append({"type": "content_block_stop", "index": index})
    start, *_, reason, stop = wire.events("anthropic", VALID)
    events = [b"event: %s\ndata: %s\n\n" % (event["type"].encode(), wire.encode(event)) for event in middle]
    return wire.chunked([start, *events, reason, stop])


@pytest.mark.field_report("maximhq/bifrost#6342")
@streamed_or_not
class TestEmptyAndRedactedThinkingKeepsItsPlace:
    def test_in_a_replayed_turn(self, sidecar, upstream, stream):
        upstream.play(anthropic_says(stream, blocks(1)), wire.says("anthropic", stream, Say("Done.")))
        agent = wire.Agent("anthropic", f"{sidecar.url}/raw", stream)
        agent.ask()
        agent.answer()
        assert upstream.requests[1].json()["messages"][1]["content"] == blocks(1)

    def test_in_a_turn_that_is_asked_again(self, sidecar, upstream, stream):
        upstream.play(anthropic_says(stream, blocks("oops")), wire.says("anthropic", stream, VALID))
        ask_raw(sidecar, "anthropic", wire.question("anthropic", stream))
        assert upstream.requests[1].json()["messages"][1]["content"] == blocks("oops")

    def test_in_a_mended_turn(self, sidecar, upstream, stream):
        upstream.play(anthropic_says(stream, blocks("1")))
        agent = wire.Agent("anthropic", f"{sidecar.url}/raw", stream)
        agent.ask()
        assert agent.reply["content"] == blocks(1)


@wire.every_history
@streamed_or_not
class TestWhatTheModelHasSeenOnlyGrows:
    @pytest.mark.parametrize(
        "first",
        [[INVALID, VALID], [INVALID, INVALID, VALID], [[Say("Hm. "), INVALID], [Say("Again."), VALID]], [MENDABLE]],
        ids=["asked again", "asked twice", "with text", "mended"],
    )
    def test_over_later_turns(self, sidecar, model, dialect, chained, stream, first):
        model.play([*first, INVALID, VALID, Say("Done."), Say("Goodbye.")])
        agent = wire.Agent(dialect, f"{sidecar.url}/model", stream, chained=chained)

        assert [agent.ask(), agent.answer(), agent.answer(), agent.ask("Thanks.")] == [GOT, GOT, [], []]

        assert not model.rejected
        assert "oops" not in json.dumps(agent.history)

    @pytest.mark.field_report("openai/openai-agents-python#2293")
    def test_after_a_reply_that_the_sidecar_wrote(self, sidecar, model, dialect, chained, stream):
        """The agent replays that reply, or chains from its id, and the provider knows only its own ids."""
        model.play([INVALID, INVALID, INVALID, VALID, Say("Done.")])
        agent = wire.Agent(dialect, f"{sidecar.url}/model", stream, chained=chained)

        assert [agent.ask(), agent.ask("Try once more."), agent.answer()] == [[], GOT, []]

        assert not model.rejected


@wire.every_history
def test_hidden_turns_are_put_back_after_a_restart(reach, policy, model, dialect, chained, tmp_path):
    model.play([[Say("Hm. "), INVALID], VALID, Say("Done.")])
    before = reach(policy, folder=tmp_path, env={"PYTHONHASHSEED": "1"})
    agent = wire.Agent(dialect, f"{before.url}/model", True, chained=chained)
    assert agent.ask() == GOT
    before.stop()

    after = reach(policy, folder=tmp_path, env={"PYTHONHASHSEED": "2"})
    agent.client = wire.Agent(dialect, f"{after.url}/model", True).client

    assert agent.answer() == []
    assert not model.rejected


@every_dialect
@streamed_or_not
def test_hidden_turns_stay_out_of_another_conversation_that_opens_with_the_same_words(sidecar, model, dialect, stream):
    words = f"The same words, in {dialect}, {stream}."
    model.play([INVALID, VALID])
    wire.Agent(dialect, f"{sidecar.url}/model", stream).ask(words)

    model.play([VALID, Say("Done.")])
    other = wire.Agent(dialect, f"{sidecar.url}/model", stream)

    assert [other.ask(words), other.answer()] == [GOT, []]
    assert b"oops" not in model.requests[-1].body


@pytest.mark.field_report("openai/openai-agents-python#1611")
@streamed_or_not
def test_a_blocked_call_leaves_no_reasoning_item_on_its_own(sidecar, model, stream):
    model.play([INVALID] * 3)
    agent = wire.Agent("responses", f"{sidecar.url}/model", stream)
    assert agent.ask() == []
    assert [item["type"] for item in agent.reply["output"]] == ["message"]


@pytest.mark.field_report("BerriAI/litellm#33520")
@wire.every_history
@streamed_or_not
def test_asking_again_answers_every_call_once_and_releases_none(sidecar, model, dialect, chained, stream):
    model.play([Say("Hello."), [Use("now", {}, "a"), Use("get", {"id": "oops"}, "b")], VALID])
    agent = wire.Agent(dialect, f"{sidecar.url}/model", stream, chained=chained)
    agent.ask()

    assert agent.ask("Look it up.") == GOT

    messages = model.seen[-1].messages
    assert [message.role for message in messages] == ["user", "assistant", "user", "assistant", "tool", "tool"]
    results = {message.call_id: message.text for message in messages[-2:]}
    assert "not run" in results["a"].lower()
    assert "oops" in results["b"]


@pytest.mark.field_report("maximhq/bifrost#6406")
@every_dialect
def test_an_untouched_request_keeps_its_spacing_key_order_and_numbers(sidecar, upstream, dialect):
    history = b"input" if dialect == "responses" else b"messages"
    body = b' {"tools":[],  "system":"\\u00e9\\/", "top_p":1.10,\r\n\t"seed":1e2,"%s":[]}\n' % history
    upstream.play(wire.says(dialect, False, Say("Hello.")))
    ask_raw(sidecar, dialect, body)
    assert [request.body for request in upstream.requests] == [body]


@every_dialect
def test_asking_again_keeps_the_order_of_keys_and_tools(sidecar, upstream, dialect):
    body = dict(reversed(wire.question(dialect).items()))
    body["tools"] = [dict(reversed(tool.items())) for tool in reversed(body["tools"])]
    upstream.play(wire.says(dialect, False, INVALID), wire.says(dialect, False, VALID))

    ask_raw(sidecar, dialect, body)

    again = upstream.requests[1].json()
    assert list(again) == list(body)
    assert json.dumps(again["tools"]) == json.dumps(body["tools"])


def with_thirty_tools(sidecar, dialect, stream=False):
    tools = tool_list(dialect, THIRTY)
    for tool in tools:
        # Hiding tools saves nothing unless they are longer than those that the router adds.
        tool.get("function", tool)["description"] = "Returns JSON. " * 15
    return Conversation(dialect, f"{sidecar.url}/lean", stream, tools=tools)


@pytest.mark.field_report("pydantic/pydantic-ai#7984")
@every_dialect
@streamed_or_not
def test_signed_thinking_holds_over_three_turns_of_pruning_trimming_and_asking_again(sidecar, model, dialect, stream):
    export, long = Use("export_invoice", {"id": 7}), "line\n" * 1000
    model.play([export, Use("export_invoice", {"id": "oops"}), export, Say("Done.")])
    agent = with_thirty_tools(sidecar, dialect, stream)

    turns = [agent.ask(f"Export the invoice of {dialect} {stream}"), agent.answer(long), agent.answer(long + "more")]

    assert (turns, model.rejected) == ([[("export_invoice", {"id": 7})]] * 2 + [[]], [])
    first, correction, second = (message.text for message in model.seen[-1].messages if message.role == "tool")
    assert max(len(first), len(second)) <= 1000
    assert "oops" in correction
    assert len({*model.seen[-1].tools} & {*THIRTY}) == 4


@pytest.mark.field_report("maximhq/bifrost#3362")
@every_dialect
def test_a_pruned_list_is_the_same_bytes_on_new_topics_and_under_another_hash_seed(
    reach, policy, model, dialect, tmp_path
):
    model.play([Say("Exported."), Say("Renamed."), Say("Deleted.")])
    before = reach(policy, folder=tmp_path, env={"PYTHONHASHSEED": "1"})
    agent = with_thirty_tools(before, dialect)
    agent.ask("Export the invoice")
    before.stop()
    after = reach(policy, folder=tmp_path, env={"PYTHONHASHSEED": "2"})
    agent.url = f"{after.url}/lean"
    agent.ask("Rename the garden")
    agent.ask("Delete the recipe")

    first, second, third = (spelling_of_tools(request.body.decode()) for request in model.requests[-3:])
    assert first == second == third
    kept = [name for name in model.seen[0].tools if name in THIRTY]
    assert (len(kept), kept) == (4, sorted(kept, key=THIRTY.index))


def spelling_of_tools(body):
    rest = body.partition('"tools":')[2].lstrip()
    return rest[: json.JSONDecoder().raw_decode(rest)[1]]


@pytest.mark.field_report("langchain-ai/langchain#38352")
def test_trimming_a_long_result_keeps_it_and_its_short_sibling_beside_their_calls(sidecar, model):
    calls = [{"id": id, "type": "function", "function": {"name": "get", "arguments": VALID.text}} for id in "ab"]
    history = [
        {"role": "user", "content": "Look both up."},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "word " * 20_000},
        {"role": "tool", "tool_call_id": "b", "content": "ok"},
    ]
    model.play([Say("Done.")])

    assert wire.send(f"{sidecar.url}/lean{wire.PATHS['chat']}", wire.question("chat", False, history)).status == 200

    _, turn, long, short = model.seen[0].body["messages"]
    assert (turn, long["tool_call_id"], short) == (history[1], "a", history[3])
    assert long["content"].startswith("word") and len(long["content"]) <= 1000
