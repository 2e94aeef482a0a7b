"""What an agent sends and its upstreams answer, step by step. Each play of a script has new words and ids."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from reach_sidecar.testing import Say, Use
from tests.support import wire

from . import payloads, proof
from .payloads import FRESH, dump, prose


@dataclass
class Step:
    route: str
    path: str
    body: bytes
    """Empty for a GET."""
    reply: bytes
    headers: dict[str, str] = field(default_factory=dict)
    status: int = 200
    name: str = ""
    """What the upstream files the reply under."""

    def __post_init__(self):
        self.name = self.name or hashlib.sha256(self.reply).hexdigest()[:16]


@dataclass(frozen=True)
class Script:
    steps: list[Step]
    proof: tuple[dict, ...]


SMALL = json.loads(payloads.SMALL)
WEATHER = Use("get_weather", {"city": "Paris", "unit": "celsius", "days": 3})
TICKET = {"title": f"Printer {FRESH} is jammed", "priority": 2, "tags": ["office", "hardware"]}
_CREATED = dump({"id": f"T-{FRESH}", "status": "open", "priority": 2})
_MCP_HEADERS = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-06-18"}


def answer(*parts, dialect="chat", stream=False):
    written = b"".join(wire.events(dialect, *parts)) if stream else dump(wire.completion(dialect, *parts))
    return re.sub(rb'([_-][0-9a-f]{8})[0-9a-f]{16}"', rb'\1%s"' % FRESH.encode(), written)


def opening(text=None):
    system, user = SMALL["messages"]
    return [system, {"role": "user", "content": f"{text or user['content']} {FRESH}"}]


def rounds(count, size, at_once=1):
    """So many replies that make calls, each followed by its results."""
    messages, text = [], prose(size)
    for number in range(count):
        ids = [f"call_{number}_{each}_{FRESH}" for each in range(at_once)]
        messages.append({"role": "assistant", "content": None, "tool_calls": [*map(payloads.a_call, ids)]})
        messages += [{"role": "tool", "tool_call_id": each, "content": f"{each} {text}"} for each in ids]
    return messages


def tools(count, fresh=False):
    listed = [payloads.a_tool(number, 3, 250) for number in range(count)]
    for tool in listed if fresh else []:
        tool["function"]["parameters"]["description"] = f"{tool['function']['name']} {FRESH}"
    return listed


def turn(reply=WEATHER, **changes):
    """Workload S, but for `changes`."""
    body = dump(SMALL | {"messages": opening()} | changes)
    step = Step("model", wire.PATHS["chat"], body, answer(reply))
    return Script([step], proof.PROPOSAL if isinstance(reply, Use) else proof.TURN)


def conversation(dialect="chat", stream=False):
    """Two turns: S, and then the call's result, which is answered with 400 characters."""
    call = Use(WEATHER.tool, WEATHER.arguments, f"call_{FRESH}")
    functions, (system, user) = [tool["function"] for tool in SMALL["tools"]], opening()
    result, key, history = payloads.WEATHER.decode(), "messages", [system, user]
    if dialect == "chat":
        request = {"tools": SMALL["tools"]}
        added = [
            wire.completion(dialect, call)["choices"][0]["message"],
            {"role": "tool", "tool_call_id": call.id, "content": result},
        ]
    elif dialect == "responses":
        request, key = {"tools": [{"type": "function", **each} for each in functions], "store": False}, "input"
        added = [
            {"type": "function_call", "call_id": call.id, "name": call.tool, "arguments": call.text},
            {"type": "function_call_output", "call_id": call.id, "output": result},
        ]
    else:
        listed = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
        request, history = {"tools": listed, "system": system["content"], "max_tokens": 1024}, [user]
        added = [
            {"role": "assistant", "content": wire.completion(dialect, call)["content"]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": result}]},
        ]
    steps = [
        Step(
            "model",
            wire.PATHS[dialect],
            dump({"model": "bench", "stream": stream, **request, key: messages}),
            answer(reply, dialect=dialect, stream=stream),
        )
        for messages, reply in [(history, call), (history + added, Say(f"{prose(400)} {FRESH}"))]
    ]
    return Script(steps, proof.PROPOSAL + proof.TURN)


def read(city=FRESH, reply=payloads.WEATHER):
    """Workload T."""
    return Script([Step("api", f"/v1/weather?city={city}", b"", reply)], proof.result("get_weather"))


def write(arguments=TICKET, **headers):
    step = Step("api", "/v1/tickets", dump(arguments), _CREATED, headers)
    return Script([step], ({"event": "attempt", "status": "sending"}, *proof.result("create_ticket")))


def mcp(tool, arguments, reply):
    call = {"jsonrpc": "2.0", "id": FRESH, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    result = {"jsonrpc": "2.0", "id": FRESH, "result": {"content": [{"type": "text", "text": reply.decode()}]}}
    return Script([Step("mcp", "", dump(call), dump(result), _MCP_HEADERS)], proof.result(tool))


def mcp_read():
    return mcp("forecast", {"city": FRESH}, payloads.WEATHER)


def mcp_write():
    return mcp("create_issue", TICKET, _CREATED)


def linked(tool, carried_out):
    """The model asks for the write, and the agent then makes it."""
    listed = {"type": "function", "function": {"name": tool, "parameters": {"type": "object"}}}
    proposed = turn(Use(tool, TICKET), tools=[*SMALL["tools"], listed])
    return Script(proposed.steps + carried_out.steps, proposed.proof + proof.result(tool, link="model call"))


def door():
    """A door passes no header on, so the upstream finds this reply by the path."""
    step = Step("door", "/tools/get_weather", dump({"city": FRESH}), payloads.WEATHER, name="weather")
    return Script([step], proof.result("get_weather"))
