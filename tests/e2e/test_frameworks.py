"""Unmodified SDKs and frameworks doing tasks through a real sidecar."""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import httpx
import pytest
import uvicorn
from mcp import Client
from mcp.server.mcpserver import Context, MCPServer

from reach_sidecar.testing.model import Say, ScriptedModel, Use
from reach_sidecar.testing.process import Sidecar, eventually
from tests.support.agents import VARIANTS, converse

TEA = {"item": "茉莉花茶", "quantity": 2, "shipping": "express"}
CUPS = {"item": "cups", "quantity": 6, "shipping": "standard"}
MENDABLE = {**TEA, "quantity": "2", "shipping": "Express"}
INVALID = {**TEA, "shipping": "pigeon"}

every_agent = pytest.mark.parametrize(
    ("agent", "stream"), VARIANTS, ids=[f"{name}-{'streamed' if stream else 'whole'}" for name, stream in VARIANTS]
)
both_ways = pytest.mark.parametrize("way", ["base-url", "https-proxy"])


def place_order(item: str, quantity: int, shipping: Literal["standard", "express"]) -> str:
    """Place an order."""
    return f"{quantity} x {item} by {shipping}"


def order(arguments):
    return Use("place_order", arguments)


def orders(*arguments):
    return [("place_order", each) for each in arguments]


@contextmanager
def mcp_server(pem, *, json_response):
    server = MCPServer("shop", log_level="WARNING")
    calls = []

    @server.tool(name="place_order")
    @server.tool(name="declared_order")
    async def recorded(item: str, quantity: int, shipping: Literal["standard", "express"], context: Context) -> str:
        await context.report_progress(1)  # The newer generation streams only when it has something to say early.
        calls.append({"item": item, "quantity": quantity, "shipping": shipping})
        return place_order(item, quantity, shipping)

    app = server.streamable_http_app(json_response=json_response)
    runner = uvicorn.Server(uvicorn.Config(app, ssl_certfile=pem, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        assert eventually(lambda: runner.started)
        yield f"https://localhost:{listener.getsockname()[1]}", calls
        runner.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def mcp_servers(private_ca, tmp_path_factory):
    pem = tmp_path_factory.mktemp("mcp") / "server.pem"
    private_ca.ca.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    with mcp_server(pem, json_response=True) as whole, mcp_server(pem, json_response=False) as streamed:
        yield {"mcp-whole": whole, "mcp-streamed": streamed}


@pytest.fixture(scope="module")
def model(private_ca):
    with ScriptedModel([], tls=private_ca.tls) as model:
        yield model


@pytest.fixture(scope="module")
def sidecar(model, mcp_servers, private_ca):
    """One for all, so each conversation also has to be told from dozens that opened with the same words."""
    routes = [{"name": "llm", "kind": "llm", "upstream": model.url}]
    routes += [{"name": name, "kind": "mcp", "upstream": url} for name, (url, _) in mcp_servers.items()]
    routes = [{**route, "ca_file": private_ca.file} for route in routes]
    with Sidecar({"version": 1, "routes": routes, "tools": {"declared_order": {"effect": "write"}}}) as sidecar:
        yield sidecar


@pytest.fixture
def way():
    return "base-url"


@pytest.fixture
def address(sidecar, way, monkeypatch):
    """Where a client finds a route. It trusts only the sidecar's CA, so it cannot have gone round the sidecar."""
    monkeypatch.setenv("SSL_CERT_FILE", str(sidecar.ca_file))
    if way == "https-proxy":
        monkeypatch.setenv("HTTPS_PROXY", sidecar.url)
    logged = len(sidecar.log())
    yield lambda route, upstream: upstream if way == "https-proxy" else f"{sidecar.url}/{route}"
    assert "Traceback" not in sidecar.log()[logged:], sidecar.log()[logged:]


@pytest.fixture
def talk(model, address, agent, stream):
    """Play a script to its end. A `particular` model signs its reasoning and wants its prompt only to grow."""

    async def talk(script, messages=("Two teas, please.",), *, particular=False):
        model.play(script)
        model.thinking = model.strict = particular
        run = await converse(agent, address("llm", model.url), [place_order], messages, stream=stream)
        assert model.rejected == []
        assert [bool(seen.body.get("stream")) for seen in model.seen] == [stream] * len(script)
        return run

    return talk


@both_ways
@every_agent
async def test_a_task_is_finished(talk, model):
    run = await talk([[Say("One moment."), order(TEA), order(CUPS)], Say("Both are on their way.")])

    assert run.calls == orders(TEA, CUPS)
    assert run.answers == ["Both are on their way."]
    assert [message.text for message in model.seen[1].messages[-2:]] == [place_order(**TEA), place_order(**CUPS)]


@every_agent
async def test_a_call_with_one_reading_is_mended_without_asking_again(talk):
    run = await talk([order(MENDABLE), Say("Ordered.")])

    assert run.calls == orders(TEA)
    assert run.answers == ["Ordered."]


@every_agent
async def test_an_invalid_call_is_asked_again_without_the_agent_seeing_it(talk, model):
    run = await talk([order(INVALID), order(TEA), Say("Ordered.")])

    assert run.calls == orders(TEA)
    assert run.answers == ["Ordered."]
    refusal = model.seen[1].last
    assert refusal.role == "tool"
    assert all(word in refusal.text for word in ("shipping", "pigeon", "express"))


@every_agent
async def test_a_valid_call_waits_for_its_cut_off_sibling_to_be_put_right(talk):
    cut_off = json.dumps(TEA)[:-6]
    script = [[Say("One moment."), order(CUPS), order(cut_off)], [order(CUPS), order(TEA)], Say("Ordered.")]

    run = await talk(script, particular=True)

    assert run.calls == orders(CUPS, TEA)
    assert run.answers == ["Ordered."]


@both_ways
@every_agent
async def test_the_prompt_only_grows_and_reasoning_stays_valid_over_turns_of_corrections(talk):
    turns = {
        "Two teas, please.": [order(INVALID), order(INVALID), order(TEA), Say("Ordered.")],
        "The same again.": [order(MENDABLE), Say("Ordered again.")],
        "And by pigeon?": [order(INVALID), Say("We keep no pigeons.")],
        "Then six cups.": [order(CUPS), Say("Cups ordered.")],
    }

    run = await talk([reply for replies in turns.values() for reply in replies], turns, particular=True)

    assert run.calls == orders(TEA, TEA, CUPS)
    assert run.answers == [replies[-1].text for replies in turns.values()]


@both_ways
@pytest.mark.parametrize("route", ["mcp-whole", "mcp-streamed"])
@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
async def test_mcp_calls_are_passed_mended_or_refused(mcp_servers, address, route, mode, version):
    upstream, calls = mcp_servers[route]
    calls.clear()
    progress = []

    async def note(done, *_):
        progress.append(done)

    async with Client(f"{address(route, upstream)}/mcp", mode=mode) as client:
        assert client.protocol_version == version
        assert {tool.name for tool in (await client.list_tools()).tools} == {"place_order", "declared_order"}
        passed = await client.call_tool("place_order", CUPS, progress_callback=note)
        mended = await client.call_tool("place_order", MENDABLE, progress_callback=note)
        refused = await client.call_tool("declared_order", INVALID)
        left_to_the_server = await client.call_tool("place_order", INVALID)

    assert calls == [CUPS, TEA]
    assert progress == ([1, 1] if route == "mcp-streamed" else [])
    assert passed.structured_content == {"result": place_order(**CUPS)}
    assert mended.structured_content == {"result": place_order(**TEA)}
    assert refused.is_error
    assert json.loads(refused.content[0].text)["error"]["code"] == "invalid_arguments"
    assert left_to_the_server.content[0].text.startswith("Error executing tool")


# The tests above prove something only if the scripted model objects where a provider would.


@pytest.mark.parametrize("agent", ["openai-chat", "openai-responses", "openai-responses-chained", "anthropic"])
@pytest.mark.parametrize(("option", "reason"), [("thinking", "invalid signature"), ("strict", "does not extend")])
async def test_the_scripted_model_rejects_a_changed_prefix(agent, option, reason):
    def tool(item: str):
        """Described one way."""

    with ScriptedModel([Say("Hello."), Say("Hello again.")], **{option: True}) as model:
        respond = model.handler

        async def tamper(request):
            edited = request.body.replace(b"one way", b"another way") if model.seen else request.body
            return await respond(replace(request, body=edited))

        model.handler = tamper
        with pytest.raises(Exception, match=reason):
            await converse(agent, model.url, [tool], ["Hi.", "Hi."])


@pytest.mark.parametrize(
    ("follow_up", "reason"),
    [
        (lambda thought, call, result: {"input": [call]}, "has no result"),
        (lambda thought, call, result: {"input": [call, result, result]}, "answers no call"),
        (lambda thought, call, result: {"input": [{**call, "id": "fc_invented"}, result]}, "not found"),
        (lambda thought, call, result: {"input": [result], "previous_response_id": "resp_invented"}, "not found"),
        (lambda thought, call, result: {"input": [thought, {"role": "user", "content": "Hi."}]}, "lacks the item"),
    ],
)
def test_the_scripted_model_rejects_a_history_that_it_cannot_have_made(follow_up, reason):
    with ScriptedModel([order(TEA)], thinking=True) as model, httpx.Client(base_url=model.url) as client:
        thought, call = client.post("/v1/responses", json={"input": "Hi."}).json()["output"]
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}

        assert client.post("/v1/responses", json=follow_up(thought, call, result)).status_code == 400
        assert reason in model.rejected[0]
