"""MCP results that gateways have lost, and the Host and Origin checks of MCP servers."""

import socket
import threading

import pytest
import uvicorn
from mcp.server import MCPServer

from reach_sidecar.testing.process import eventually
from tests.support import wire

HEADERS = wire.JSON | {"Accept": "application/json, text/event-stream"}
COUNT = {
    "name": "count",
    "inputSchema": wire.SCHEMAS["get"],
    "outputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@pytest.fixture(scope="module")
def sdk_url():
    """A server with the SDK's defaults, which accept only loopback names as Host and Origin."""
    server = uvicorn.Server(uvicorn.Config(MCPServer("test").streamable_http_app(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join(wire.PATIENCE)


@pytest.fixture(scope="module")
def sidecar(upstream, sdk_url):
    routes = wire.route("raw", "mcp", f"{upstream.url}/mcp"), wire.route("sdk", "mcp", sdk_url)
    tools = {"count": {"route": "raw", "effect": "read"}}
    with wire.shared_sidecar(wire.policy(*routes, tools=tools, unmatched="deny")) as sidecar:
        yield sidecar


def message(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def answered(result, stream):
    body = wire.encode({"jsonrpc": "2.0", "id": 1, "result": result})
    return (b"event: message\r\ndata: %s\r\n\r\n" % body, wire.SSE) if stream else (body, wire.JSON)


def result_of(reply):
    streamed = reply.headers["Content-Type"].startswith("text/event-stream")
    return (wire.payloads(reply.body)[-1] if streamed else reply.json())["result"]


@pytest.fixture
def count(sidecar, upstream, stream):
    """Call a tool whose schemas the sidecar has seen listed."""
    upstream.play(wire.whole(*answered({"tools": [COUNT]}, stream)))
    wire.send(f"{sidecar.url}/raw", message("tools/list"), HEADERS)
    return lambda value: wire.send(
        f"{sidecar.url}/raw", message("tools/call", name="count", arguments={"id": value}), HEADERS
    )


@pytest.mark.field_report("IBM/mcp-context-forge#5472")
@wire.streamed_or_not
@pytest.mark.parametrize("value", [1, "1"], ids=["valid", "mended"])
@pytest.mark.parametrize("content", [{"content": []}, {}], ids=["empty content", "no content"])
def test_a_structured_result_is_kept_whole(count, upstream, stream, value, content):
    body, headers = answered({**content, "structuredContent": {"n": 1}, "_meta": {"x": 1}}, stream)
    upstream.play(wire.whole(body, headers))
    assert count(value).body == body


@pytest.mark.field_report("IBM/mcp-context-forge#5472")
@wire.streamed_or_not
def test_a_refusal_is_an_error_result_with_no_structured_content(count, upstream):
    upstream.play()
    result = result_of(count("oops"))
    assert result["isError"] is True
    assert "structuredContent" not in result
    assert "invalid_arguments" in result["content"][0]["text"]
    assert not upstream.requests


@pytest.mark.field_report("modelcontextprotocol/python-sdk#1798")
def test_a_server_that_refuses_foreign_hosts_is_reached_under_the_sidecars_own_name(sidecar, sdk_url):
    hello, headers = message("initialize", **HELLO), HEADERS | {"Host": "sidecar:9000"}
    assert wire.send(sdk_url, hello, headers).status == 421
    assert result_of(wire.send(f"{sidecar.url}/sdk", hello, headers))["serverInfo"]["name"] == "test"


@pytest.mark.field_report("modelcontextprotocol/python-sdk#1798")
def test_a_web_page_gets_no_further_through_the_sidecar_than_it_would_directly(sidecar):
    """After DNS rebinding, a page's requests reach loopback under the page's own name."""
    headers = HEADERS | {"Host": "page.invalid", "Origin": "http://page.invalid"}
    assert wire.send(f"{sidecar.url}/sdk", message("initialize", **HELLO), headers).status in (403, 421)
