"""Trimming through the real process, with the providers' SDKs and a scripted model that rejects a changed prefix."""

import json
import re
from itertools import islice

import pytest

from reach_plugins.trim import marks
from reach_plugins.trim.account import TOOL_BYTES
from reach_sidecar.testing import Say, ScriptedModel, Use
from tests.support import wire
from tests.support.trajectories import conversations, replay

ORDERS = [{"id": f"W{at:05}", "total": at, "note": f"parcel {at} is on its way " * 4} for at in range(200)]
BIG = json.dumps({"orders": ORDERS})
GET, DONE = Use("get", {"id": 1}), Say("Done.")
COUNTED = {"content": [{"type": "text", "text": BIG}, {"type": "image", "data": "x" * 3000}]}
COUNTED["structuredContent"] = {"orders": ORDERS}


def read(text=BIG, **query):
    return Use(marks.TOOL, {"ref": marks.ref_of(text), **query})


def results(model):
    return [message.text for message in model.seen[-1].messages if message.role == "tool"]


@pytest.fixture(scope="module")
def sidecar(model, upstream):
    routes = [
        wire.route("on", "llm", model.url, plugins={"trim": True}),
        wire.route("metered", "llm", model.url, plugins={"trim": True}),
        wire.route("shadow", "llm", model.url, plugins={"trim": {"mode": "shadow"}}),
        wire.route("api", "http", f"{upstream.url}/api", plugins={"trim": True}),
        wire.route("mcp", "mcp", f"{upstream.url}/mcp", plugins={"trim": True}),
    ]
    asks = {"effect": "read", "plugins": {"trim": {"for_agent": True, "fields": ["orders[].id"], "max_chars": 500}}}
    tools = {
        "whole": {"route": "api", "http": "GET /whole", "effect": "read"},
        "short": {"route": "api", "http": "GET /short", **asks},
        "mcp_short": {"route": "mcp", **asks},
    }
    with wire.shared_sidecar(wire.policy(*routes, tools=tools)) as sidecar:
        yield sidecar


@wire.every_history
@wire.streamed_or_not
def test_the_model_gets_a_short_result_and_reads_the_rest_unseen_by_the_agent(sidecar, model, dialect, chained, stream):
    model.play([GET, Use("now"), read(path="orders[199]"), DONE, DONE])
    agent = wire.Agent(dialect, f"{sidecar.url}/on", stream, chained=chained)
    agent.ask()
    agent.answer(BIG)
    assert agent.answer("noon") == []
    agent.ask()
    short, _, page = results(model)
    assert len(short) <= 2000 and json.loads(short)["orders"][0] == ORDERS[0] and marks.ref_of(BIG) in short
    assert json.loads(page) == ORDERS[199]
    assert model.rejected == []


def test_the_prompt_only_grows_across_a_restart_and_reloads_that_change_and_end_trimming(reach, running):
    ways = [*((dialect, False) for dialect in wire.PATHS), ("responses", True)]
    script = [GET, GET, GET, GET, read(path="orders[150].id"), DONE]
    models = [running(ScriptedModel(script, thinking=True, strict=True)) for _ in ways]

    def policy(trim):
        return wire.policy(*(wire.route(f"m{n}", "llm", m.url) for n, m in enumerate(models)), plugins={"trim": trim})

    sidecar = reach(policy(True))
    agents = [wire.Agent(way, f"{sidecar.url}/m{n}", False, chained=chained) for n, (way, chained) in enumerate(ways)]
    for agent in agents:
        agent.ask()
        agent.answer(BIG)
    sidecar.kill()
    sidecar.start()
    for agent in agents:
        agent.answer(BIG + " ")
    assert sidecar.reload(policy({"max_chars": 300, "envelope": True}))
    for agent in agents:
        agent.answer(BIG + "  ")
    assert sidecar.reload(policy(False))
    for agent, model in zip(agents, models, strict=True):
        agent.answer(BIG + "   ")
        first, second, third, fourth, page = results(model)
        assert 300 < len(first) <= 2000 and 300 < len(second) <= 2000 and len(third) <= 300
        assert (fourth, page, model.rejected) == (BIG + "   ", "W00150", [])


def test_nothing_is_cut_in_a_conversation_that_began_without_the_tool(reach, model):
    route = wire.route("m", "llm", model.url)
    sidecar = reach(wire.policy(route))
    model.play([GET, DONE])
    agent = wire.Agent("chat", f"{sidecar.url}/m", False)
    agent.ask()
    assert sidecar.reload(wire.policy(route, plugins={"trim": True}))
    agent.answer(BIG)
    assert results(model) == [BIG] and marks.TOOL not in model.seen[-1].tools


@wire.every_history
def test_a_tools_own_settings_follow_the_nearest_call_when_ids_are_reused(reach, model, dialect, chained):
    tools = {"get": {"effect": "read", "plugins": {"trim": {"fields": ["orders[0].id"]}}}}
    sidecar = reach(wire.policy(wire.route("m", "llm", model.url), tools=tools))
    other = BIG.replace("W0", "X0")
    get, now = Use("get", {"id": 1}, "call_0"), Use("now", {}, "call_0")
    model.play([get, now, get, [read(path="orders[1].id"), read(other, path="orders[1].id")], DONE])
    agent = wire.Agent(dialect, f"{sidecar.url}/m", False, chained=chained)
    agent.ask()
    for result in BIG, BIG, other:
        agent.answer(result)
    first, second, third, *pages = results(model)
    assert [json.loads(text)["orders"] for text in (first, third)] == [[{"id": "W00000"}], [{"id": "X00000"}]]
    assert (second, pages) == (BIG, ["W00001", "X00001"])


@wire.every_dialect
@pytest.mark.parametrize("order", [1, -1], ids=["long first", "long last"])
def test_two_calls_of_one_reply_with_the_same_id_each_keep_their_own_result(sidecar, model, dialect, order):
    model.play([[Use("get", {"id": 1}, "call_0"), Use("get", {"id": 2}, "call_0")], DONE])
    agent = wire.Agent(dialect, f"{sidecar.url}/on", False)
    agent.ask()
    texts = [BIG, "short"][::order]
    agent.history += {
        "chat": [{"role": "tool", "tool_call_id": "call_0", "content": text} for text in texts],
        "responses": [{"type": "function_call_output", "call_id": "call_0", "output": text} for text in texts],
        "anthropic": [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_0", "content": t} for t in texts]}
        ],
    }[dialect]
    agent.ask()
    long, short = results(model)[::order]
    assert short == "short"
    assert len(long) <= 2000


def history(*outputs):
    calls = [{"id": f"c{n}", "function": {"name": "get", "arguments": '{"id":1}'}} for n in range(len(outputs))]
    answers = [{"role": "tool", "tool_call_id": f"c{n}", "content": output} for n, output in enumerate(outputs)]
    opening = wire.question("chat")["messages"]
    return [*opening, {"role": "assistant", "tool_calls": [call | {"type": "function"} for call in calls]}, *answers]


def send(sidecar, route, body):
    assert wire.send(f"{sidecar.url}/{route}{wire.PATHS['chat']}", body).status == 200


def test_an_error_code_of_zero_is_not_shown_as_a_failure(reach, model):
    sidecar = reach(wire.policy(wire.route("m", "llm", model.url, plugins={"trim": {"envelope": True}})))
    statuses = {
        '{"error":0}': "success",
        '{"errors":0}': "success",
        '{"error":0.05}': "success",
        '{"error":-1}': "error",
    }
    model.play([*[GET] * len(statuses), DONE])
    agent = wire.Agent("chat", f"{sidecar.url}/m", False)
    agent.ask()
    for result in statuses:
        agent.answer(result)
    assert [json.loads(shown)["status"] for shown in results(model)] == list(statuses.values())


def test_a_huge_result_is_shortened_and_its_small_sibling_stays(sidecar, model):
    model.play([DONE])
    send(sidecar, "on", wire.question("chat", history=history("word " * 400_000, "ok")))
    huge, small = results(model)
    assert len(huge) <= 2000 and small == "ok"


@pytest.mark.parametrize(
    "change",
    [
        {"tools": []},
        {"tool_choice": {"type": "function", "function": {"name": "now"}}},
        {"tools": [{"type": "function", "function": {"name": marks.TOOL}}]},
    ],
    ids=["no tools", "a forced tool", "the name is taken"],
)
def test_nothing_is_cut_when_the_model_could_not_ask_for_the_rest(sidecar, model, change):
    model.play([DONE])
    send(sidecar, "on", wire.question("chat", history=history(BIG)) | change)
    assert results(model) == [BIG]


def test_an_image_and_a_cache_mark_beside_the_text_are_kept(sidecar, model):
    model.play([GET, DONE])
    agent = wire.Agent("anthropic", f"{sidecar.url}/on", False)
    agent.ask()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 4000}}
    agent.answer([{"type": "text", "text": BIG, "cache_control": {"type": "ephemeral"}}, image])
    text, kept = model.seen[-1].body["messages"][-1]["content"][0]["content"]
    assert len(text["text"]) <= 2000 and "cache_control" in text and kept == image


def test_in_shadow_the_request_goes_as_it_came_and_the_cut_is_reported(sidecar, model):
    model.play([DONE])
    send(sidecar, "shadow", body := wire.encode(wire.question("chat", history=history(BIG))))
    assert model.requests[-1].body == body
    assert sidecar.audit(route="shadow", plugin="trim", status="SetText")


def test_one_conversation_cannot_read_anothers_stored_result(sidecar, model):
    for script in [GET, DONE], [read(), DONE]:
        model.play(script)
        agent = wire.Agent("responses", f"{sidecar.url}/on", False, chained=True)
        if agent.ask():
            agent.answer(BIG)
    assert "No result has the ref" in json.loads(results(model)[0])["error"]["message"]


def test_the_metric_is_what_was_cut_less_the_tool_and_the_extra_rounds(sidecar, model):
    def saved():
        return float(re.search(r'reach_trim_saved_bytes\{route="metered"\} (\S+)', sidecar.admin("/metrics"))[1])

    model.play([GET, DONE, read(), DONE])
    agent = wire.Agent("chat", f"{sidecar.url}/metered", False)
    agent.ask()
    assert saved() == -TOOL_BYTES
    agent.answer(BIG)
    each_turn = len(BIG) - len(results(model)[0].encode()) - TOOL_BYTES
    assert (before := saved()) == each_turn - TOOL_BYTES
    agent.ask()
    assert before + each_turn - saved() == pytest.approx(len(model.requests[-1].body), rel=0.2)


def test_the_agents_code_gets_whole_results_unless_the_tool_asks(sidecar, upstream):
    upstream.play(wire.whole(wire.COMPRESS["gzip"](BIG.encode()), wire.JSON | {"Content-Encoding": "gzip"}))
    assert wire.decoded(wire.send(f"{sidecar.url}/api/whole")) == BIG.encode()
    short = wire.decoded(wire.send(f"{sidecar.url}/api/short")).decode()
    assert len(short) <= 500 and json.loads(short)["orders"][0] == {"id": "W00000"} and marks.TOOL not in short


@wire.streamed_or_not
def test_an_mcp_result_keeps_its_structured_content_and_its_images(sidecar, upstream, stream):
    body = wire.encode({"jsonrpc": "2.0", "id": 1, "result": COUNTED})
    upstream.play(wire.whole(b"data: %s\n\n" % body, wire.SSE) if stream else wire.whole(body))

    def call(name):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}}
        reply = wire.send(f"{sidecar.url}/mcp", message, wire.JSON | {"Accept": "application/json, text/event-stream"})
        return (wire.payloads(reply.body)[-1] if "stream" in reply.headers["Content-Type"] else reply.json())["result"]

    assert call("mcp_whole") == COUNTED
    short = call("mcp_short")
    assert len(short["content"][0]["text"]) <= 500
    assert (short["content"][1], short["structuredContent"]) == (COUNTED["content"][1], COUNTED["structuredContent"])


def test_recorded_conversations_only_grow_across_a_restart_and_a_reload(reach, upstream):
    def policy(trim):
        return wire.policy(wire.route("m", "llm", upstream.url), plugins={"trim": trim, "validate": False})

    def first_cut(each):
        turns = 0
        for message in each["messages"]:
            turns += message["role"] == "assistant"
            if message["role"] == "tool" and len(message["content"] or "") > 2000:
                return turns + 1
        return 0

    def advance(name, count=None):
        for turn in islice(replays[name], count):
            [sent] = map(json.loads, turn.forwarded)
            before = last.get(name, sent)
            assert sent["tools"] == before["tools"], name
            assert sent["messages"][: len(before["messages"])] == before["messages"], name
            assert all(len(m["content"] or "") <= 2000 for m in sent["messages"] if m["role"] == "tool"), name
            last[name] = sent

    chosen = [each for each in conversations() if first_cut(each)]
    sidecar, last = reach(policy(True)), {}
    replays = {each["id"]: replay(each, f"{sidecar.url}/m", upstream) for each in chosen}
    for each in chosen:
        advance(each["id"], first_cut(each))
    sidecar.stop()
    sidecar.start()
    for name in replays:
        advance(name, 2)
    assert sidecar.reload(policy({"max_chars": 500, "envelope": True}))
    for name in replays:
        advance(name)
