"""A refund desk: a sidecar between a scripted model and a shop, with the test as user, agent and operator."""

import copy
import json
import re
from contextlib import contextmanager
from functools import cache

import pytest
from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Server, Use
from tests.support import wire
from tests.support.writes import unique

# The same tool three times over: inside the agent, at an HTTP API, and at an MCP server.
PLACES = {"local": {}, "http": {"route": "shop"}, "mcp": {"route": "mcp"}}
LARGE = {"when": "args.amount > 100", "approvers": ["operator", "chat"]}
SCHEMA = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "amount": {"type": "number"}, "payee": {"type": "string"}},
}
WAYS = ["chat", "anthropic", "responses", "previous_response_id"]

every_place = pytest.mark.parametrize("place", PLACES)
over_the_wire = pytest.mark.parametrize("place", ["http", "mcp"])
every_way = pytest.mark.parametrize("way", WAYS)


def session(**more):
    return {"Reach-Session": unique(), **more}


def declare(name, confirm=None, **settings):
    """A write for each place, named as in `refund_http`."""
    settings = {"effect": "write", **settings}
    settings["plugins"] = settings.get("plugins", {}) | ({"confirm": confirm} if confirm else {})
    tools = {f"{name}_{place}": where | settings for place, where in PLACES.items()}
    tools[f"{name}_http"]["http"] = f"POST /{name}"
    return tools


class Shop(Server):
    """Each request gets the next receipt number, unless `statuses` has an error left to give it."""

    def __init__(self):
        super().__init__(self._serve)
        self.statuses = []

    async def _serve(self, request):
        if self.statuses:
            return web.json_response({"fault": "try later"}, status=self.statuses.pop(0))
        receipt = {"receipt": len(self.requests)}
        if request.target != "/mcp":
            return web.json_response(receipt)
        result = {"content": [{"type": "text", "text": json.dumps(receipt)}]}
        return web.json_response({"jsonrpc": "2.0", "id": request.json()["id"], "result": result})


@cache
def _client(dialect, url):
    """Making a client takes longer than most of these tests do."""
    return wire.Agent(dialect, url, False).client


class Chat(wire.Agent):
    """One conversation. With each message the test gives the scripted model's replies, if it is to be asked."""

    def __init__(self, desk, way, stream, headers):
        self.dialect, self.chained = way.replace("previous_response_id", "responses"), way == "previous_response_id"
        self.desk, self.stream, self.headers = desk, stream, headers or {}
        self.history, self.calls, self.reply = [], [], None

    def open(self, *replies):
        return self.user(f"Please see to {unique()}.", *replies)

    def user(self, words, *replies):
        """Returns the calls that reach the agent."""
        self.desk.replies[:] = replies
        return self.ask(words)

    def result(self, value, *replies):
        self.desk.replies[:] = replies
        return self.answer(value if isinstance(value, str) else json.dumps(value))

    def hold(self, use):
        """Have the model make a call that is held. Returns the approval's id."""
        assert self.open(use) == []
        return self.reference

    def regenerate(self, *replies):
        """Throw the last reply away and ask for it again."""
        self.desk.model.strict, self.desk.replies[:] = False, replies
        self.history, self.reply = self._before
        return self._turn()

    def fork(self, headers=None):
        other = copy.copy(self)
        other.history, other.headers = list(self.history), headers or self.headers
        self.desk.model.strict = False
        return other

    @property
    def text(self):
        if self.dialect == "chat":
            return self.reply["choices"][0]["message"].get("content") or ""
        parts = self.reply.get("content") or [part for item in self.reply["output"] for part in item.get("content", [])]
        return "".join(part.get("text", "") for part in parts)

    @property
    def reference(self):
        found = re.search(r"\(#(\w+)\)$", self.text)
        assert found, f"the user was told of no held call: {self.text!r}"
        return found[1]

    def _turn(self):
        self._before = list(self.history), self.reply
        self.client = _client(self.dialect, f"{self.desk.sidecar.url}/model")
        names = [name for name in self.desk.tools if name.endswith(self.desk.place)] + ["look_up"]
        request = {"model": "scripted", "extra_headers": self.headers}
        if self.dialect == "responses":
            tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in names]
            request |= {"tools": tools, "input": self.history}
        elif self.dialect == "chat":
            tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in names]
            request |= {"tools": tools, "messages": self.history}
        else:
            tools = [{"name": name, "input_schema": SCHEMA} for name in names]
            request |= {"tools": tools, "messages": self.history, "max_tokens": 99}
        self.reply = getattr(self, f"_{self.dialect}")(request)
        return [Use(*call) for call in wire.calls_in(self.dialect, False, wire.encode(self.reply))]


class Desk:
    def __init__(self, model, shop, tools):
        self.model, self.shop, self.tools, self.sidecar = model, shop, tools, None

    def policy(self, **settings):
        return wire.policy(
            wire.route("model", "llm", self.model.url),
            wire.route("shop", "http", f"{self.shop.url}/api"),
            wire.route("mcp", "mcp", f"{self.shop.url}/mcp"),
            tools=self.tools,
            **settings,
        )

    def reset(self, place="http"):
        """Tests share a sidecar, so each has an order of its own."""
        self.place, self.order, self.replies = place, unique(), []
        self.shop.requests, self.shop.statuses, self.model.strict = [], [], True
        self.model.play(lambda _: self.replies.pop(0) if self.replies else Say("Noted."))
        return self

    def use(self, tool="refund", id=None, **arguments):
        return Use(f"{tool}_{self.place}", {"order": self.order, "amount": 500, **arguments}, id)

    def chat(self, way="chat", stream=False, headers=None):
        # A strict model suits only one conversation. Its signed reasoning still checks each of several.
        self.model.strict &= not self.model.seen
        return Chat(self, way, stream, headers)

    def send(self, use, headers=None):
        headers, (name, _, place) = wire.JSON | (headers or {}), use.tool.rpartition("_")
        if place == "http":
            return wire.send(f"{self.sidecar.url}/shop/{name}", use.arguments, headers)
        params = {"name": use.tool, "arguments": use.arguments}
        message = {"jsonrpc": "2.0", "id": unique(), "method": "tools/call", "params": params}
        return wire.send(f"{self.sidecar.url}/mcp", message, headers)

    def run(self, use, headers=None):
        """Do as the tool's code does, and return the JSON that it gets."""
        if use.tool.endswith("local"):
            return wire.send(f"{self.shop.url}/local", use.arguments).json()
        data = self.send(use, headers).json()
        return json.loads(data["result"]["content"][0]["text"]) if "jsonrpc" in data else data

    def hold(self, use, headers=None):
        """Send a request that is held. Returns the approval's id."""
        answer = self.run(use, headers)
        assert answer.get("status") == "pending_confirm", answer
        return answer["data"]["id"]

    def decide(self, step, approval, **body):
        return json.loads(self.sidecar.admin(f"/api/approvals/{approval}/{step}", body))

    def waiting(self):
        return {approval["id"]: approval for approval in json.loads(self.sidecar.admin("/api/approvals"))}

    def told(self, words):
        """How often these words stand in the model's last prompt."""
        return sum(message.text.count(words) for message in self.model.seen[-1].messages)

    @property
    def runs(self):
        return len(self.shop.requests)


@contextmanager
def unstaffed(tools):
    """A desk whose sidecar the test starts for itself."""
    with ScriptedModel([], thinking=True) as model, Shop() as shop:
        yield Desk(model, shop, tools).reset()


@contextmanager
def staffed(tools, **settings):
    with unstaffed(tools) as desk, wire.shared_sidecar(desk.policy(**settings)) as desk.sidecar:
        yield desk
