"""What the benchmark sends and what its upstreams answer. The same bytes on every run."""

import json
import random

_WORDS = (  # noqa: SIM905
    "the agent reads a file and then calls one tool to check order status for each "
    "customer before it writes its final answer with sources café"
).split()
_ARGUMENTS = json.dumps({"city": "Paris", "unit": "celsius", "days": 3})
_REPLY = {"id": "chatcmpl-bench", "object": "chat.completion", "created": 1700000000, "model": "bench"}
_rng = random.Random(1)

CHUNKS_PER_STREAM = 200
PACED_MODEL = "bench-paced"
FRESH = "@fresh-each-run@"
"""In a script, stands for as many characters that are new each time it is played."""


def dump(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def prose(size):
    text = ""
    while len(text) < size:
        text += _rng.choice(_WORDS) + _rng.choices([" ", ".\n", ' "ok" '], [30, 2, 1])[0]
    return text


def a_tool(number, options=0, description=60):
    properties = {
        "city": {"type": "string", "description": prose(30)},
        "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
    }
    properties |= {f"option_{n}": {"type": "string", "description": prose(60)} for n in range(options)}
    parameters = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    name = f"tool_{number}" if number else "get_weather"
    return {"type": "function", "function": {"name": name, "description": prose(description), "parameters": parameters}}


def a_call(call_id, arguments=_ARGUMENTS):
    return {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}


def _history():
    messages = [{"role": "system", "content": prose(4000)}, {"role": "user", "content": prose(1000)}]
    for n in range(14):
        messages.append({"role": "assistant", "content": prose(300), "tool_calls": [a_call(f"call_{n}")]})
        messages.append({"role": "tool", "tool_call_id": f"call_{n}", "content": prose(3500)})
    return messages


def _events():
    """Text, then one tool call in fragments."""

    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return dump(_REPLY | {"object": "chat.completion.chunk", "choices": [choice]})

    pieces = [_ARGUMENTS[at : at + 5] for at in range(0, len(_ARGUMENTS), 5)]
    call = [chunk({"tool_calls": [{"index": 0, **a_call("call_x", "")}]})]
    call += [chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}) for piece in pieces]
    call += [chunk({}, "tool_calls")]
    text = [chunk({"role": "assistant", "content": "Hi"})]
    text += [chunk({"content": " " + _rng.choice(_WORDS)}) for _ in range(CHUNKS_PER_STREAM - 1 - len(call))]
    return [b"data: %s\n\n" % data for data in [*text, *call, b"[DONE]"]]


_small = {
    "model": "bench",
    "tools": [a_tool(n) for n in range(3)],
    "messages": [{"role": "system", "content": prose(480)}, {"role": "user", "content": prose(200)}],
}
_messages = _history()
_choice = {"role": "assistant", "content": None, "tool_calls": [a_call("call_x")]}

EVENTS = _events()
SMALL = dump(_small)
LARGE = dump({"model": "bench", "tools": [a_tool(n, 3, 250) for n in range(40)], "messages": _messages})
STREAMED = dump(_small | {"model": "bench-sse", "stream": True})
PACED = dump(_small | {"model": PACED_MODEL, "stream": True})
COMPLETION = dump(
    _REPLY
    | {
        "choices": [{"index": 0, "finish_reason": "tool_calls", "message": _choice}],
        "usage": {"prompt_tokens": 500, "completion_tokens": 20, "total_tokens": 520},
    }
)
WEATHER = dump({"city": "Paris", "hours": [{"hour": h, "temp": 10.5 + h, "sky": "overcast"} for h in range(24)]})
