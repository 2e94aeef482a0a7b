import json

import pytest
from aiohttp import web

from tests.support.callers import mcp_server
from tests.support.drafts import drafted, run


def findOrder(order_id: int, note: str | None = None) -> str:
    """Find an order.

    Give its number."""
    raise AssertionError("no tool is called")


@pytest.mark.parametrize("options", [{}, {"json_response": True}, {"stateless_http": True}])
def test_the_tools_of_a_real_server(options):
    with mcp_server(findOrder, **options) as url:
        found = drafted("--mcp", url)
    assert found.policy["routes"] == [{"name": "mcp", "kind": "mcp", "upstream": url}]
    tool = found.tools["findOrder"]
    assert (tool["effect"], tool["parameters"]["required"]) == ("write", ["order_id"])
    assert tool["description"].endswith("Give its number.")


def test_a_server_without_sessions_with_pages_and_a_key(serve):
    async def handler(request):
        message = request.json()
        if request.headers.get("X-Key") != "secret-1":
            return web.Response(status=401)
        if request.headers.get("Mcp-Method") != "tools/list":
            return web.json_response({"id": message["id"], "error": {"code": -32601, "message": "no"}}, status=404)
        first = {"tools": [{"name": "look", "annotations": {"readOnlyHint": True}}], "nextCursor": "2"}
        page = {"tools": [{"name": "change"}, {"name": "a*"}]} if "cursor" in message["params"] else first
        events = [{"method": "notifications/message"}, {"id": message["id"], "result": page}]
        text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")

    url = serve(handler).url + "/mcp?key=secret-2"
    assert "--header" in run("--mcp", url).stderr
    found = drafted("--mcp", url, "--header", "X-Key: secret-1")
    assert {name: tool["effect"] for name, tool in found.tools.items()} == {"look": "read", "change": "write"}
    assert "That is a hint" in found.text
    assert "a* is left out" in found.warnings
    assert "secret-" not in found.text + found.warnings


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"text": "<html>"}, "is this its MCP endpoint?"),
        ({"status": 307, "headers": {"Location": "/other"}}, "a redirect"),
        ({"text": '{"result": {"tools": [], "nextCursor": "1"}}'}, "does not end"),
    ],
)
def test_a_server_that_cannot_be_used_is_named_as_such(serve, answer, cause):
    async def handler(request):
        return web.Response(**answer)

    done = run("--mcp", serve(handler).url)
    assert (done.exit_code, done.stdout) == (1, "")
    assert cause in done.stderr
