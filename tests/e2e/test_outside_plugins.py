"""Plugins from other packages, found by entry point: the tutorial's, and some that probe the rest of the API."""

import json
import os
import shutil
import sys
from urllib.error import HTTPError

import pytest

from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Say, Use
from tests.support import wire
from tests.support.installing import uv
from tests.support.needs import ROOT

MCP_HEADERS = wire.JSON | {"Accept": "application/json, text/event-stream"}
LOOK_UP = Use("lookup", {"word": "fig"})


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", site, ROOT / "docs" / "tutorial")
    shutil.copy(ROOT / "tests" / "support" / "probe.py", site)
    (info := site / "probe-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 0\n")
    entries = [f"{name.lower()} = probe:{name}\n" for name in ("Editor", "Masker", "Notes")]
    (info / "entry_points.txt").write_text("".join(["[reach]\n", *entries]))
    return {"PYTHONPATH": str(site)}


@pytest.fixture(scope="module")
def policy(model, upstream):
    guarded = {"blocklist": {"words": ["password"]}, "masker": True}
    return wire.policy(
        wire.route("guarded", "llm", model.url, plugins=guarded),
        wire.route("edited", "llm", model.url, plugins={"editor": True}),
        wire.route("shadow", "llm", model.url, plugins={"editor": {"mode": "shadow"}}),
        wire.route("shop", "http", f"{upstream.url}/shop", plugins=guarded),
        wire.route("mcp", "mcp", f"{upstream.url}/mcp", plugins=guarded | {"editor": True}),
        tools={"search": {"route": "shop", "http": "POST /search", "effect": "read"}},
    )


@pytest.fixture(scope="module")
def sidecar(policy, env):
    with wire.shared_sidecar(policy, env=env) as sidecar:
        yield sidecar


def words(ending=""):
    return f"Look up {os.urandom(6).hex()}. {ending}".strip()


def text_of(agent):
    reply = agent.reply
    if agent.dialect == "chat":
        return reply["choices"][0]["message"]["content"]
    parts = reply.get("content") or [part for item in reply["output"] for part in item.get("content", [])]
    return "".join(part.get("text", "") for part in parts)


def heard(model):
    """What the model last read, less the question that opened it."""
    messages = model.seen[-1].messages[1:]
    return [[call.tool for call in message.calls] or message.text for message in messages]


def mcp(sidecar, upstream, stream, result, method, **params):
    body = wire.encode({"jsonrpc": "2.0", "id": 1, "result": result})
    upstream.play(wire.chunked([b"event: message\ndata: %s\n\n" % body]) if stream else wire.whole(body))
    reply = wire.send(
        f"{sidecar.url}/mcp", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, MCP_HEADERS
    )
    streamed = reply.headers["Content-Type"].startswith("text/event-stream")
    return (wire.payloads(reply.body)[-1] if streamed else reply.json())["result"]


# The tutorial's plugin


@wire.every_dialect
@wire.streamed_or_not
def test_the_tutorials_guard_has_the_model_try_again_and_then_stops_the_call(sidecar, model, dialect, stream):
    listed = Use("get", {"id": 7, "note": "my PassWord"})
    model.play([listed, wire.VALID, listed, listed])
    agent = wire.Agent(dialect, f"{sidecar.url}/guarded", stream)

    assert agent.ask() == [("get", {"id": 7})]
    assert "must not contain 'password'" in model.seen[1].last.text
    assert (agent.answer(), text_of(agent)) == ([], CODES["forbidden"].en)
    assert model.rejected == []


def test_the_tutorials_guard_stops_an_http_tool(sidecar, upstream):
    upstream.play()
    refused = wire.send(f"{sidecar.url}/shop/search", b'{"q": "pass\\u0077ord"}')

    assert (refused.refusal, upstream.requests) == ((403, "forbidden"), [])
    assert sidecar.audit(id=refused.json()["error"]["id"])[0]["plugin"] == "blocklist"
    assert wire.send(f"{sidecar.url}/shop/search", b"\xff password").refusal == (422, "invalid_arguments")
    assert wire.send(f"{sidecar.url}/shop/search", {"q": "shoes"}).body == b"ok"


@wire.streamed_or_not
def test_the_tutorials_guard_stops_an_mcp_call(sidecar, upstream, stream):
    def call(query):
        return mcp(sidecar, upstream, stream, {"content": []}, "tools/call", name="find", arguments={"q": query})

    assert call("shoes") == {"content": []}
    refused = call("password")
    assert (refused["isError"], upstream.requests) == (True, [])
    assert json.loads(refused["content"][0]["text"])["error"]["code"] == "forbidden"


# Edits to a model request


@wire.every_history
@wire.streamed_or_not
def test_edits_are_made_once_and_stay_the_same_on_every_later_turn(sidecar, model, dialect, chained, stream):
    model.play([wire.VALID, wire.VALID, Say("Done."), Say("Bye.")])
    agent = wire.Agent(dialect, f"{sidecar.url}/edited", stream, chained=chained)

    agent.ask(words("!notice"))
    agent.answer("first")
    agent.answer("second !notice")
    agent.ask("Thanks.")

    assert (model.rejected, text_of(agent)) == ([], "Bye.")
    for seen in model.seen:
        assert (seen.tools, seen.body["temperature"]) == (["get", "lookup"], 0.25)
        assert "Turn 1." in json.dumps(seen.body["tools"])
    everything = "".join("".join(message.text.split()) for message in model.seen[-1].messages)
    assert everything.endswith("!noticeNotice1.FIRST2SECOND!NOTICE3Notice3.Done.Thanks.")


@wire.every_history
@wire.streamed_or_not
@pytest.mark.parametrize("aside", [[], [Say("One moment.")]], ids=["silent", "with words"])
def test_a_served_tool_is_seen_by_the_model_and_never_by_the_agent(sidecar, model, dialect, chained, stream, aside):
    model.play([[*aside, LOOK_UP], wire.VALID, [*aside, LOOK_UP], Say("Done."), Say("Bye.")])
    agent = wire.Agent(dialect, f"{sidecar.url}/edited", stream, chained=chained)

    assert agent.ask() == [("get", {"id": 7})]
    assert agent.answer() == agent.ask("Thanks.") == []

    served = [["lookup"], "fig is a word"]
    assert (model.rejected, heard(model)) == ([], [*served, ["get"], "FOUND 2", *served, "Done.", "Thanks."])
    assert "fig" not in json.dumps(agent.history)


@wire.every_history
@wire.streamed_or_not
def test_a_served_call_beside_the_agents_own_is_answered_and_the_other_is_not_run(
    sidecar, model, dialect, chained, stream
):
    model.play([[LOOK_UP, wire.VALID], wire.VALID, Say("Done.")])
    agent = wire.Agent(dialect, f"{sidecar.url}/edited", stream, chained=chained)

    assert (agent.ask(), agent.answer(), model.rejected) == ([("get", {"id": 7})], [], [])
    assert heard(model)[1] == "fig is a word"
    assert heard(model)[2].startswith("Not run")


@wire.every_history
@wire.streamed_or_not
@pytest.mark.parametrize("opening", [True, False], ids=["first turn", "later turn"])
def test_a_plugin_answers_in_the_models_place_and_the_model_hears_of_it_later(
    sidecar, model, dialect, chained, stream, opening
):
    model.play(lambda seen: Say("From the model."))
    agent = wire.Agent(dialect, f"{sidecar.url}/edited", stream, chained=chained)
    if not opening:
        agent.ask()

    assert (agent.ask(words("!text")), text_of(agent)) == ([], "From the sidecar.")
    assert (agent.ask("Then !refuse"), text_of(agent)) == ([], CODES["forbidden"].en)
    assert agent.ask("Then !call") == [("get", {"id": 1})]
    assert len(model.seen) == (not opening)
    agent.answer()
    agent.ask("Thanks.")

    assert (model.rejected, text_of(agent)) == ([], "From the model.")
    assert heard(model)[-8:] == [
        *["From the sidecar.", "Then !refuse", CODES["forbidden"].en, "Then !call"],
        *[["get"], f"FOUND {5 - opening}", "From the model.", "Thanks."],
    ]


@wire.every_dialect
def test_a_plugins_own_call_is_judged_like_the_models(sidecar, model, dialect):
    model.play([wire.VALID])
    assert wire.Agent(dialect, f"{sidecar.url}/edited", False).ask(words("!invalid")) == [("get", {"id": 7})]


@wire.every_dialect
def test_in_shadow_the_request_goes_byte_for_byte(sidecar, model, dialect):
    model.play([Say("From the model.")])
    body = wire.encode(wire.question(dialect, history=[{"role": "user", "content": words("!text")}]))

    assert b"From the model." in wire.send(f"{sidecar.url}/shadow{wire.PATHS[dialect]}", body).body
    assert model.requests[0].body == body


@wire.every_history
def test_edits_and_hidden_turns_outlive_a_crash_and_a_change_of_policy(reach, policy, env, model, dialect, chained):
    sidecar = reach(policy, env=env)
    model.play([LOOK_UP, wire.VALID, Say("Done."), Say("Bye.")])
    agent = wire.Agent(dialect, f"{sidecar.url}/edited", True, chained=chained)
    agent.ask(words("!notice"))
    agent.answer()
    agent.ask("Then !text")
    sidecar.kill()
    sidecar.write_policy(wire.policy(wire.route("edited", "llm", model.url, plugins={"editor": {"drop": ["get"]}})))
    sidecar.start()

    agent.ask("Thanks.")

    assert (model.rejected, model.seen[-1].tools, text_of(agent)) == ([], ["get", "lookup"], "Bye.")
    assert heard(model)[-8:] == [
        *[["lookup"], "fig is a word", ["get"], "FOUND 2"],
        *["Done.", "Then !text", "From the sidecar.", "Thanks."],
    ]


@wire.streamed_or_not
def test_an_mcp_tool_list_is_edited_as_a_models_is(sidecar, upstream, stream):
    get, now = ({"name": name, "inputSchema": schema} for name, schema in wire.SCHEMAS.items())
    listing = mcp(sidecar, upstream, stream, {"tools": [get, now], "nextCursor": "2"}, "tools/list")
    assert listing == {"tools": [get | {"description": "Turn 1."}], "nextCursor": "2"}


# Edits to a result


def test_a_compressed_result_is_edited_or_else_left_byte_for_byte(sidecar, upstream):
    def fetched(body):
        upstream.play(wire.whole(body, wire.JSON | {"Content-Encoding": "gzip"}, "201 Created"))
        return wire.send(f"{sidecar.url}/shop/search", {"q": words()})

    edited = fetched(wire.COMPRESS["gzip"](b'{"card": "4242"}'))
    assert (edited.status, wire.decoded(edited)) == (201, b'{"card": "*"}')
    assert fetched(clean := wire.COMPRESS["gzip"](b'{"card": null}')).body == clean


def test_a_result_that_is_labelled_as_a_stream_does_not_slip_past_a_guard(sidecar, upstream):
    upstream.play(wire.chunked([b'data: {"card": "4242"}\n\n']))
    assert b"4242" not in wire.send(f"{sidecar.url}/shop/search", {"q": words()}).body


@wire.streamed_or_not
def test_an_mcp_result_is_edited(sidecar, upstream, stream):
    result = {"content": [{"type": "text", "text": "card 4242"}]}
    edited = mcp(sidecar, upstream, stream, result, "tools/call", name="find", arguments={})
    assert edited == {"content": [{"type": "text", "text": "card *"}]}


# Lifespan


def test_a_plugin_adds_admin_routes_behind_the_token_and_cleans_up_with_the_store_still_open(reach, policy, env):
    sidecar = reach(policy, env=env)
    sidecar.admin("/api/notes/mine", {"text": "确认"})

    assert json.loads(sidecar.admin("/api/notes/mine")) == {"text": "确认"}
    assert wire.send(f"{sidecar.admin_url}/api/notes/mine").status == 401
    with pytest.raises(HTTPError, match="404"):
        sidecar.admin("/api/notes/last")
    assert sidecar.stop() == 0
    assert json.loads(sidecar.start().admin("/api/notes/last")) == {"text": "stopped"}
