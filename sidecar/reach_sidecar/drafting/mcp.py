"""A draft from the tools that an MCP server lists. No tool is called."""

import asyncio
from contextlib import suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from reach_sidecar import jsontext, limits
from reach_sidecar.drafting import names
from reach_sidecar.drafting.draft import Draft, DraftError, ToolDraft
from reach_sidecar.net.trust import system_trust
from reach_sidecar.protocols import mcp, sse
from reach_sidecar.protocols.values import Json, mapping, objects, string

MOST_PAGES = 1000
MOST_TOOLS = 10_000
SECONDS = 30
_WITH_SESSIONS, _STATELESS = "2025-11-25", "2026-07-28"


class _Rejected(DraftError):
    """The server did not take a request, as one of the other generation would not."""


class _Client:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self._url, self._asked = http, url, 0
        self._headers: dict[str, str] = {}
        self._us = {"name": "agent-reach", "version": version("agent-reach-sidecar")}

    async def tools(self) -> list[Json]:
        try:
            hello = {"protocolVersion": _WITH_SESSIONS, "capabilities": {}, "clientInfo": self._us}
            agreed = await self._ask("initialize", hello)
        except _Rejected:
            meta = {"protocolVersion": _STATELESS, "clientInfo": self._us, "clientCapabilities": {}}
            self._headers = {"MCP-Protocol-Version": _STATELESS, "Mcp-Method": "tools/list"}
            return await self._pages({"_meta": {f"io.modelcontextprotocol/{key}": each for key, each in meta.items()}})
        self._headers["MCP-Protocol-Version"] = string(agreed.get("protocolVersion")) or _WITH_SESSIONS
        try:
            async with self._send("POST", {"jsonrpc": "2.0", "method": "notifications/initialized"}):
                pass
            return await self._pages({})
        finally:
            if "Mcp-Session-Id" in self._headers:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with self._send("DELETE", None):
                        pass

    async def _pages(self, params: Json) -> list[Json]:
        tools: list[Json] = []
        for _ in range(MOST_PAGES):
            page = await self._ask("tools/list", params)
            tools += objects(page.get("tools"))
            if not (cursor := page.get("nextCursor")):
                return tools
            if cursor == params.get("cursor") or len(tools) > MOST_TOOLS:
                break
            params = params | {"cursor": cursor}
        raise DraftError("the server's list of tools does not end")

    def _send(self, method: str, message: Json | None) -> Any:
        # A redirect could take the headers, and so a key, to another host.
        return self._http.request(method, self._url, json=message, headers=self._headers, allow_redirects=False)

    async def _ask(self, method: str, params: Json) -> Json:
        self._asked += 1
        async with self._send(
            "POST", {"jsonrpc": "2.0", "id": self._asked, "method": method, "params": params}
        ) as reply:
            if reply.status in (401, 403):
                raise DraftError(f"the server answered {reply.status}; give a key, as in --header 'Authorization: ...'")
            if 300 <= reply.status < 400:
                raise DraftError(f"the server answered {reply.status}, a redirect; give the URL that it leads to")
            if session := reply.headers.get("Mcp-Session-Id"):
                self._headers["Mcp-Session-Id"] = session
            response = await self._response(reply)
        if isinstance(result := response.get("result"), dict):
            return result
        if error := string(mapping(response.get("error")).get("message")):
            raise _Rejected(f"the server refused {method}: {error[:200]}")
        raise _Rejected(f"the server answered {method} with {reply.status} and no result; is this its MCP endpoint?")

    async def _response(self, reply: aiohttp.ClientResponse) -> Json:
        framer, data = sse.Framer(), bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            if len(data) > limits.BODY_BYTES:
                raise limits.TooLarge("it")
            for event in framer.feed(chunk) if reply.content_type == "text/event-stream" else ():
                if mcp.answers(message := sse.json_of(sse.data_of(event) or b""), self._asked):
                    return mapping(message)
        return sse.json_of(sse.data_of(framer.rest()) or bytes(data)) or {}


async def _listed(url: str, headers: dict[str, str]) -> list[Json]:
    async with aiohttp.ClientSession(
        headers={"Accept": "application/json, text/event-stream"} | headers,
        connector=aiohttp.TCPConnector(ssl=system_trust()),
        timeout=aiohttp.ClientTimeout(SECONDS),
    ) as http:
        return await _Client(http, url).tools()


def _fetch(url: str, headers: dict[str, str]) -> list[Json]:
    try:
        tools = asyncio.run(_listed(url, headers))
    except TimeoutError:
        raise DraftError(f"the server did not answer within {SECONDS} s") from None
    except aiohttp.ClientConnectorError as error:
        raise DraftError(f"cannot reach {error.host}:{error.port}: {error.os_error}") from None
    except aiohttp.ClientError as error:
        # Its text may hold the URL, and so a key.
        raise DraftError(f"the exchange with the server broke off ({type(error).__name__})") from None
    except ValueError as error:
        raise DraftError(f"the server's answer cannot be read: {error}") from None
    if jsontext.too_deep(tools):
        raise DraftError(f"the server's list of tools is nested more than {limits.NESTING} deep")
    return objects(jsontext.tame(tools))


def from_mcp(url: str, headers: dict[str, str]) -> Draft:
    found = Draft("the tools that an MCP server lists")
    try:
        parts = urlsplit(url)
        bare = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        route = found.route(names.for_host(bare, "mcp"), "mcp", bare)
    except ValueError as error:
        raise DraftError(f"--mcp cannot be used: {error}") from None
    if parts.query or parts.username:
        found.warn("the URL's query and user are left out of the route, since they may hold a key")
    if headers:
        secrets = {name: "${env:" + names.snake_case(f"{route.name} {name}").upper() + "}" for name in headers}
        advice = "To keep its keys out of the agent. Tools that are not listed below are then refused."
        route.suggestions[advice] = {"plugins": {"credentials": {"headers": secrets}}}
    for listed in _fetch(url, headers):
        if tool := found.offered(listed.get("name"), listed.get("description"), listed.get("inputSchema")):
            tool.route = route.name
            _take_hints(tool, mapping(listed.get("annotations")))
    if not found.tools:
        found.warn("the server lists no tool")
    return found


def _take_hints(tool: ToolDraft, hints: Json) -> None:
    if hints.get("readOnlyHint") is True:
        tool.effect = "read"
        tool.comments.append("The server says that this only reads. That is a hint: check it, since reads are retried.")
    else:
        tool.effect, tool.destroys = "write", hints.get("destructiveHint") is True
        tool.comments.append("Taken for a write, since the server gives no hint that it only reads.")
