"""One service with the same tools over plain HTTP and over MCP, so that a test is written once for both."""

import asyncio
import json
import threading
import time
from bisect import bisect_left
from dataclasses import dataclass
from itertools import count
from urllib.parse import urlencode

import pytest
from aiohttp import web

from reach_sidecar.testing import Server
from tests.support import wire

TOOLS = {"look": ("GET /look", "read"), "ping": ("GET /ping", "read"), "make": ("POST /make", "write")}
MCP_HEADERS = wire.JSON | {"Accept": "application/json, text/event-stream"}

either_protocol = pytest.mark.parametrize("kind", ["http", "mcp"])


@dataclass(frozen=True)
class Arrival:
    tool: str
    at: float
    headers: dict


@dataclass(frozen=True)
class Answer:
    """What a call came to. `serial` numbers the service's answers, so a copy shows by its number."""

    reply: wire.Reply
    ok: bool
    code: str | None
    body: dict

    @property
    def serial(self):
        return self.body["serial"]


class Service(Server):
    """Gives the answers of `play` in order, and repeats the last.

    An answer is an HTTP status, a status with headers, `"reset"`, `"declined"` for a business error, or an event,
    which holds a good answer back until it is set.
    """

    def __init__(self, kind):
        super().__init__(self._respond)
        self.kind, self.arrivals = kind, []
        self._serials, self._ids = count(1), count(1)
        self.play(200)

    def play(self, *answers):
        self._answers = list(answers)

    def sent(self, tool=None):
        return sum(tool in (None, arrival.tool) for arrival in self.arrivals)

    def policy(self, plugins=None, tools=None, **route):
        """`plugins` and `route` are the route's settings, and `tools` adds to each tool's."""
        declared = {
            name: {"route": "shop", "effect": effect} | ({"http": endpoint} if self.kind == "http" else {})
            for name, (endpoint, effect) in TOOLS.items()
        }
        declared = {name: tool | (tools or {}).get(name, {}) for name, tool in declared.items()}
        return wire.policy(wire.route("shop", self.kind, self.url, plugins=plugins or {}, **route), tools=declared)

    def call(self, sidecar, tool, headers=None, **arguments):
        """A tool that is not one of `TOOLS` is undeclared. It is a GET if its name says so, and else a POST."""
        url, headers = f"{sidecar.url}/shop", headers or {}
        if self.kind == "mcp":
            return self._call_mcp(url, tool, headers, arguments)
        if tool in ("look", "ping") or tool.startswith("get"):
            reply = wire.send(f"{url}/{tool}?{urlencode(arguments)}", headers=headers)
        else:
            reply = wire.send(f"{url}/{tool}", arguments, wire.JSON | headers)
        return Answer(reply, reply.status == 200, reply.headers["Reach-Code"], reply.json())

    def _call_mcp(self, url, tool, headers, arguments):
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": "tools/call"}
        reply = wire.send(url, message | {"params": {"name": tool, "arguments": arguments}}, MCP_HEADERS | headers)
        if "result" not in (body := reply.json()):
            return Answer(reply, False, reply.headers["Reach-Code"], body)
        assert body["id"] == message["id"], "a client waits for ever for a response with another's id"
        result = body["result"]
        return Answer(
            reply, not result.get("isError"), reply.headers["Reach-Code"], json.loads(result["content"][0]["text"])
        )

    async def _respond(self, request):
        message = request.json() if self.kind == "mcp" else None
        tool = message["params"].get("name") if message else request.raw.path.strip("/")
        self.arrivals.append(Arrival(tool, time.monotonic(), request.headers))
        answer = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
        body = {"serial": next(self._serials)}
        if isinstance(answer, threading.Event):
            while not answer.is_set():
                await asyncio.sleep(0.005)
            answer = 200
        if answer == "reset":
            request.raw.transport.abort()
            return web.Response()
        if message and answer in (200, "declined"):
            result = {"content": [{"type": "text", "text": wire.encode(body).decode()}], "isError": answer != 200}
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})
        status, headers = answer if isinstance(answer, tuple) else (422 if answer == "declined" else answer, None)
        return web.json_response(body, status=status, headers=headers)


def busiest(times, seconds):
    """The most of these moments that any window of this length holds."""
    times = sorted(times)
    return max(bisect_left(times, start + seconds) - first for first, start in enumerate(times))
