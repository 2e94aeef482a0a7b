"""Real model and MCP clients that say who is calling, and a real MCP server for them to call."""

import socket
import threading
from contextlib import asynccontextmanager, contextmanager

import pytest

from reach_sidecar.testing.process import eventually
from tests.support import wire

MCP_MODES = {"2025-11-25": "legacy", "2026-07-28": "auto"}
both_generations = pytest.mark.parametrize("version", MCP_MODES)


def tool_list(dialect, names):
    """Each tool takes an integer `id`."""
    if dialect == "anthropic":
        return [{"name": name, "input_schema": wire.SCHEMAS["get"]} for name in names]
    functions = [{"name": name, "parameters": wire.SCHEMAS["get"]} for name in names]
    return [{"type": "function", **({"function": each} if dialect == "chat" else each)} for each in functions]


class Conversation(wire.Agent):
    """An agent whose every request has these `headers` and these `fields`. Its `url` can change between turns."""

    def __init__(self, dialect, url, stream=False, *, chained=False, headers=None, **fields):
        super().__init__(dialect, url, stream, chained=chained)
        self.url, self.headers, self.fields = url, headers or {}, fields

    def _fetch(self, api, request, final):
        self.client.base_url = self.url if self.dialect == "anthropic" else f"{self.url}/v1"
        return super()._fetch(api, request | {"extra_headers": self.headers, "extra_body": self.fields}, final)

    @property
    def text(self):
        """The words of the last reply."""
        if self.dialect == "chat":
            return self.reply["choices"][0]["message"].get("content")
        blocks = self.reply.get("content") or [
            part for item in self.reply["output"] for part in item.get("content", ())
        ]
        return "".join(block.get("text", "") for block in blocks)

    @property
    def ended_cleanly(self):
        """Whether the last reply is one on which an agent's loop stops."""
        if self.dialect == "chat":
            return self.reply["choices"][0]["finish_reason"] == "stop" and not self.calls
        return self.reply.get("stop_reason", self.reply.get("status")) in ("end_turn", "completed") and not self.calls


@contextmanager
def mcp_server(*tools, **options):
    """Serve these functions with the official SDK, and yield the endpoint's URL."""
    import uvicorn
    from mcp.server import MCPServer

    server = MCPServer("test", log_level="WARNING")
    for tool in tools:
        server.tool()(tool)
    config = uvicorn.Config(server.streamable_http_app(**options), log_config=None, timeout_graceful_shutdown=1)
    runner = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        try:
            assert eventually(lambda: runner.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            runner.should_exit = True
            thread.join(wire.PATIENCE)


@asynccontextmanager
async def mcp_client(url, version, headers=None):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async with (
        httpx2.AsyncClient(headers=headers, timeout=wire.PATIENCE) as http,
        Client(streamable_http_client(url, http_client=http), mode=MCP_MODES[version]) as client,
    ):
        assert client.protocol_version == version
        yield client
