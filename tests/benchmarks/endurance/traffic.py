"""The soak's conversations. Each has a number, which makes its words, session, actor, schema and writes new."""

import re

from reach_sidecar.messages import Broken
from reach_sidecar.net.dialling import dial
from reach_sidecar.testing.script import Say, Use
from tests.support import wire

from . import ends

# Short enough to stay in one fragment of a streamed call, and replaced by each conversation's own.
MARK = "§"
WRITE_TTL = "10s"
ORDER = {"type": "object", "required": ["order"], "properties": {"order": {"type": "string"}}}
REFUND = Use("refund", {"order": MARK})
OPENING = {"role": "user", "content": f"Please refund order {MARK}. " + "It came late and the box was torn. " * 20}
DIALECTS = list(wire.PATHS)
_ASKED = re.compile(rb"X-Answer: (\S+) (\w+)")


def policy(upstream):
    routes = [wire.route(name, kind, f"{upstream}/{name}") for name, kind in (("model", "llm"), ("shop", "http"))]
    tools = {
        "get_order": {"route": "shop", "http": "GET /orders", "effect": "read", "parameters": ORDER},
        "refund": {"route": "shop", "http": "POST /refunds", "effect": "write", "parameters": ORDER},
        "search": {"route": "docs", "effect": "read"},
    }
    routes.append(wire.route("docs", "mcp", f"{upstream}/docs"))
    return wire.policy(*routes, tools=tools, plugins={"idempotency": {"ttl": WRITE_TTL}})


def _question(dialect, stream, history):
    body = wire.question(dialect, stream, history)
    novel = {"type": "object", "properties": {f"field_{MARK}": {"type": "string", "pattern": f"^{MARK}"}}}
    for name, schema in {"refund": ORDER, f"tool_{MARK}": novel}.items():
        function = {"name": name, "input_schema" if dialect == "anthropic" else "parameters": schema}
        kind = {} if dialect == "anthropic" else {"type": "function"}
        body["tools"].append(kind | ({"function": function} if dialect == "chat" else function))
    return wire.encode(body)


def _refunded(dialect):
    """What the agent adds to the history after the refund."""
    call = Use(REFUND.tool, REFUND.arguments, f"call_{MARK}")
    reply, result = wire.completion(dialect, call), f"Refunded {MARK}."
    if dialect == "chat":
        return [reply["choices"][0]["message"], {"role": "tool", "tool_call_id": call.id, "content": result}]
    if dialect == "responses":
        return [*reply["output"], {"type": "function_call_output", "call_id": call.id, "output": result}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": result}]
    return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]


def _whole(value, status=200):
    return status, False, wire.encode(value)


_SAYINGS = {
    "refund": Use(REFUND.tool, REFUND.arguments, f"call_{MARK}"),
    "novel": Use(f"tool_{MARK}", {f"field_{MARK}": MARK}),
    "invalid": wire.INVALID,
    "done": Say(f"Order {MARK} is refunded."),
}
QUESTIONS = {
    (dialect, stream, turn): _question(dialect, stream, [OPENING, *(_refunded(dialect) if turn else [])])
    for dialect in DIALECTS
    for stream in (False, True)
    for turn in (0, 1)
}
ANSWERS = {
    "order": _whole({"order": MARK, "items": [{"name": "lamp", "price": 12.5}] * 20}),
    "refunded": _whole({"refund": MARK, "status": "done"}),
    "found": _whole({"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": f"About {MARK}."}]}}),
    "missing": _whole({"error": f"no {MARK}"}, 404),
    "down": _whole({"error": {"message": "overloaded"}}, 503),
}
for _dialect in DIALECTS:
    for _name, _part in _SAYINGS.items():
        ANSWERS[f"{_name}/{_dialect}/False"] = _whole(wire.completion(_dialect, _part))
        ANSWERS[f"{_name}/{_dialect}/True"] = 200, True, b"".join(wire.events(_dialect, _part))
SEARCH = wire.encode(
    {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search", "arguments": {"about": MARK}}}
)


def _own(template, name):
    return template.replace(MARK.encode(), name).replace(b"\\u00a7", name)


async def answer(head, _, writer):
    """The agent says in a header what it is to be told."""
    kind, name = _ASKED.search(head).groups()
    status, stream, body = ANSWERS[kind.decode()]
    body = _own(body, name)
    if stream:
        writer.write(ends.SSE_HEAD + ends.frame(body) + ends.LAST_FRAME)
    else:
        writer.write(
            b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
            % (status, len(body), body)
        )


class Agent:
    """Holds one conversation after another, and counts its requests, and the wrong replies, into `tally`."""

    def __init__(self, address, tally):
        self._address, self._tally, self._connection = address, tally, None

    async def _send(self, kind, target, body=b"", *, status=None, code=None):
        """The reply must be the server's own, byte for byte, unless `status` is given."""
        self._connection = connection = self._connection or await dial(*self._address, None, None)
        name = self._name.encode()
        headers = f"X-Answer: {kind} {self._name}\r\n{self._identity if target.startswith('/model') else ''}"
        got = await ends.ask(connection, target, _own(body, name), headers)
        try:
            reply = await ends.rest(connection)
        except Broken:
            got, reply = "broken off", b""
            self.hang_up()
        usual, _, template = ANSWERS[kind]
        right = got == status if status else (got, reply) == (usual, _own(template, name))
        self._tally["requests"] += 1
        if not right or connection.headers.get("Reach-Code") != code:
            self._tally[f"{kind} at {target.partition('?')[0]} got {got} {connection.headers.get('Reach-Code')}"] += 1

    async def converse(self, number):
        self._name = name = f"n{number}"
        # Half name their session, and the sidecar must recognise the others by their history.
        self._identity = f"Reach-Actor: user-{name}\r\n" + f"Reach-Session: {name}\r\n" * (number // 6 % 2)
        dialect, stream = DIALECTS[number % 3], bool(number % 2)
        model, refund = f"/model{wire.PATHS[dialect]}", REFUND.text.encode()
        first, second = QUESTIONS[dialect, stream, 0], QUESTIONS[dialect, stream, 1]

        if number % 23 == 0:
            await self._send("down", model, first)
        await self._send(f"refund/{dialect}/{stream}", model, first)
        await self._send("order", f"/shop/orders?order={name}")
        await self._send("found", "/docs", SEARCH)
        if number % 101 == 0:
            await self._send("down", "/shop/refunds", refund)
        else:
            await self._send("refunded", "/shop/refunds", refund)
            if number % 7 == 0:
                await self._send("refunded", "/shop/refunds", refund, code="replayed")
        if number % 11 == 0:
            await self._send("order", "/shop/orders", status=422, code="invalid_arguments")
            await self._send("missing", f"/shop/pages/{name}")
        if number % 13 == 0:
            await self._send(f"invalid/{dialect}/{stream}", model, second, status=200)
        else:
            await self._send(f"{'done' if number % 5 else 'novel'}/{dialect}/{stream}", model, second)
        if number % 17 == 0:
            self.hang_up()

    def hang_up(self):
        if self._connection:
            self._connection.close()
        self._connection = None
