"""A shop that counts what it is made to do, and the two halves of an agent: its tool code and its conversation."""

import asyncio
import itertools
import json
import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Server, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire

NOTE = "[Agent-Reach]"
PROTOCOLS = ("http", "mcp")
HANG_UP = "hang up"


def unique():
    """Tests share a sidecar, so each has orders, sessions and keys of its own."""
    return os.urandom(6).hex()


def session(name=None):
    return {"Reach-Session": name or unique()}


class Hold(threading.Event):
    """A step that keeps the shop's answer back until the test calls `set`, and then goes on as `then`."""

    def __init__(self, then=None):
        super().__init__()
        self.then, self._arrived = then, threading.Event()

    def reached(self):
        assert self._arrived.wait(wire.PATIENCE), "the write never reached the shop"

    async def passed(self):
        self._arrived.set()
        while not self.is_set():
            await asyncio.sleep(0.005)
        return self.then


class Shop(Server):
    """Takes any tool as `POST /http/<tool>` or over MCP. Every write gets the next receipt number, from 1.

    A write is counted as it arrives, whatever is then answered.
    """

    def __init__(self):
        super().__init__(self._serve)
        self.play()

    def play(self, *steps):
        """Start afresh. Each step is for one write: a status, fields to answer with, `HANG_UP`, a `Hold` or None."""
        self.steps, self.writes, self.reads, self.status = list(steps), [], 0, "paid"

    async def _serve(self, request):
        if request.target == "/mcp":
            tool, arguments = (request.json()["params"][key] for key in ("name", "arguments"))
        else:
            tool, arguments = request.raw.path.split("/")[2], request.json() if request.body else {}
        if tool == "get_order":
            self.reads += 1
            return _response(request, {"status": self.status, "address": "12 Private Lane"})
        if tool == "mark":
            return _response(request, {})
        self.writes.append(request)
        self.status, answer = "refunded", {"receipt": len(self.writes), **arguments}
        step = self.steps.pop(0) if self.steps else None
        if isinstance(step, Hold):
            step = await step.passed()
        if step == HANG_UP:
            request.raw.transport.abort()
        elif isinstance(step, int):
            return web.json_response({"fault": step}, status=step)
        return _response(request, step if isinstance(step, dict) else answer)


def _response(request, data):
    if request.target != "/mcp":
        return web.json_response(data)
    result = {"content": [{"type": "text", "text": json.dumps(data)}], "structuredContent": data}
    result["isError"] = "fault" in data
    return web.json_response({"jsonrpc": "2.0", "id": request.json()["id"], "result": result})


@dataclass(frozen=True)
class Answer:
    """What tool code got, in one form for HTTP and MCP. `code` is the sidecar's, or None for the shop's own answer."""

    code: str | None
    data: Any
    reply: wire.Reply

    @property
    def brief(self):
        return self.code, self.data.get("receipt")


class Pending:
    """A request that has been sent, and whose answer has not been read."""

    def __init__(self, connection, rpc_id):
        self.connection, self._rpc_id = connection, rpc_id

    def answer(self):
        with self.connection:
            reply = wire.read_reply(self.connection)
        data = reply.json()
        if "jsonrpc" in data:
            assert data["id"] == self._rpc_id
            data = json.loads(data["result"]["content"][0]["text"])
        return Answer(reply.headers["Reach-Code"], data, reply)


class Conversation:
    """The test speaks for the user and the agent, and says with each message what the scripted model replies.

    A dialect of `chained` is Responses with `previous_response_id`.
    """

    def __init__(self, bench, dialect="chat", headers=None):
        self._bench, self._headers = bench, wire.JSON | (headers or {})
        self._chained, self._dialect = dialect == "chained", dialect.replace("chained", "responses")
        self._history, self._previous, self.calls, self.text = [], {}, [], ""

    def user(self, words, *replies):
        self._history.append({"role": "user", "content": words})
        return self._turn(replies)

    def ask(self, *replies):
        return self.user(f"Please see to {unique()}.", *replies)

    def results(self, results, *replies):
        """Answer the last reply's calls, with an `Answer` or a text for each."""
        texts = [each if isinstance(each, str) else json.dumps(each.data) for each in results]
        pairs = list(zip(self.calls, texts, strict=True))
        if self._dialect == "chat":
            self._history += [{"role": "tool", "tool_call_id": call, "content": text} for call, text in pairs]
        elif self._dialect == "responses":
            self._history += [{"type": "function_call_output", "call_id": call, "output": text} for call, text in pairs]
        else:
            blocks = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in pairs]
            self._history.append({"role": "user", "content": blocks})
        return self._turn(replies)

    def regenerate(self, *replies):
        """Throw the last reply away and ask for it again."""
        self._history, self._previous = self._before
        return self._turn(replies)

    def _turn(self, replies):
        """A reply is a part or a list of parts. Those after the first are for when the sidecar asks again."""
        self._bench.replies[:] = replies
        self._before = list(self._history), self._previous
        schema, names = {"type": "object"}, self._bench.tools
        if self._dialect == "responses":
            tools = [{"type": "function", "name": name, "parameters": schema} for name in names]
            body = {"input": self._history, **self._previous}
        elif self._dialect == "chat":
            tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in names]
            body = {"messages": self._history}
        else:
            tools = [{"name": name, "input_schema": schema} for name in names]
            body = {"messages": self._history, "max_tokens": 99}
        url = f"{self._bench.sidecar.url}/model{wire.PATHS[self._dialect]}"
        reply = wire.send(url, {"model": "scripted", "tools": tools, **body}, self._headers)
        assert reply.status == 200, reply.body
        self._keep(reply.json())
        return self

    def _keep(self, reply):
        if self._dialect == "chat":
            self._history.append(message := reply["choices"][0]["message"])
            self.calls, self.text = [call["id"] for call in message.get("tool_calls") or []], message["content"]
        elif self._dialect == "responses":
            self._history = [] if self._chained else self._history + reply["output"]
            self._previous = {"previous_response_id": reply["id"]} if self._chained else {}
            self.calls = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
        else:
            self._history.append({"role": "assistant", "content": reply["content"]})
            self.calls = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]


class Bench:
    """A sidecar between the shop, a scripted model and the test. `order` is new for each test."""

    def __init__(self, protocol, shop, model):
        self.protocol, self.shop, self.model = protocol, shop, model
        self.sidecar, self.tools, self._rpc_ids = None, {}, itertools.count(1)
        self.reset()

    def reset(self):
        self.order, self.replies, self.model.strict = unique(), [], False
        self.shop.play()
        self.model.play(lambda _: self.replies.pop(0) if self.replies else Say("Done."))
        return self

    def policy(self, tools, routes, settings):
        """A tool is a write on the route `shop` unless it says otherwise. With `route: None` it runs in the agent."""
        for name, given in {"refund": {}, "add_note": {}, "mark": {}, "get_order": {"effect": "read"}, **tools}.items():
            tool = self.tools[name] = {"route": "shop", "effect": "write", **given}
            if tool["route"] is None:
                del tool["route"]
            elif self.protocol == "http":
                tool["http"] = f"POST /{name}" if tool["effect"] == "write" else f"GET /{name}/{{order}}"
        # One test's failures must not open a breaker on the next.
        common = {"upstream": f"{self.shop.url}/{self.protocol}", "plugins": {"breaker": False}}
        shops = [{"name": name, "kind": self.protocol, **common, **own} for name, own in {"shop": {}, **routes}.items()]
        return wire.policy(wire.route("model", "llm", self.model.url), *shops, tools=self.tools, **settings)

    def use(self, tool="refund", id=None, **arguments):
        """The model's side of `call`."""
        return Use(tool, {"order": self.order, **arguments}, id)

    def conversation(self, dialect="chat", headers=None):
        return Conversation(self, dialect, headers)

    def begin(self, tool="refund", headers=None, **arguments):
        spec, body = self.tools[tool], {"order": self.order, **arguments}
        method, target, rpc_id = "POST", f"/{spec['route']}", next(self._rpc_ids)
        if self.protocol == "mcp":
            params = {"name": tool, "arguments": body, "_meta": {"progressToken": rpc_id}}
            body = {"jsonrpc": "2.0", "id": rpc_id, "method": "tools/call", "params": params}
        elif spec["effect"] == "read":
            method, target, body = "GET", f"{target}/{tool}/{body['order']}", None
        else:
            target += f"/{tool}"
        connection = wire.connect(self.sidecar.url)
        host = {"Host": urlsplit(self.sidecar.url).netloc}
        wire.write_request(connection, method, target, host | wire.JSON | (headers or {}), body)
        return Pending(connection, rpc_id)

    def call(self, tool="refund", headers=None, **arguments):
        return self.begin(tool, headers, **arguments).answer()

    def catch_up(self):
        """Returns once the sidecar has dealt with what came before: an unrelated write has to queue behind it."""
        self.call("mark", order=unique())

    def abandon(self, tool="refund", headers=None, then=None):
        """Send a write and leave once the shop has it. Returns the `Hold` on its answer."""
        self.shop.steps.append(hold := Hold(then))
        pending = self.begin(tool, headers)
        hold.reached()
        pending.connection.close()
        self.catch_up()
        return hold

    def unknown(self):
        return {write["id"] for write in json.loads(self.sidecar.admin("/api/writes?state=unknown"))}

    def lose(self, tool="refund", headers=None):
        """Make a write whose outcome is unknown, and return its id in the admin API."""
        before = self.unknown()
        self.shop.steps.append(HANG_UP)
        assert self.call(tool, headers).code == "outcome_unknown"
        [write] = eventually(lambda: self.unknown() - before)
        return write

    def told(self):
        """The results in the scripted model's last prompt. For Anthropic, a note is a block that follows them."""
        results = []
        for message in self.model.seen[-1].messages:
            if message.role == "tool":
                results.append(message.text)
            elif message.text.lstrip().startswith(NOTE):
                results[-1] += message.text
        return results


@contextmanager
def bench_for(protocol, tools=None, routes=None, **settings):
    with ExitStack() as stack:
        bench = Bench(protocol, stack.enter_context(Shop()), stack.enter_context(ScriptedModel([])))
        bench.sidecar = stack.enter_context(wire.shared_sidecar(bench.policy(tools or {}, routes or {}, settings)))
        yield bench
