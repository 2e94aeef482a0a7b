"""Recorded agent conversations, replayed turn by turn in Chat Completions form."""

from dataclasses import dataclass

from tests.support import wire
from tests.support.needs import records


@dataclass(frozen=True)
class Turn:
    """What the agent sent and the model answered, beside what each of them was given."""

    sent: bytes
    answered: bytes
    forwarded: list[bytes]
    received: bytes


def conversations(source="", **fields):
    """The recordings whose source starts with `source` and that have these field values."""
    everything = records("trajectories/trajectories.jsonl.gz")
    return [each for each in everything if each["source"].startswith(source) and fields.items() <= each.items()]


def replay(conversation, base_url, upstream, *, stream=False):
    """Yield a `Turn` for each assistant message. `upstream` is the `wire.Upstream` behind the route at `base_url`.

    The history is always the recorded one, whatever the sidecar did to earlier turns.
    """
    messages = conversation["messages"]
    for position, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        request = {"model": conversation["model"], "tools": conversation["tools"], "messages": messages[:position]}
        sent = wire.encode(request | {"stream": stream})
        answered = _as_stream(message) if stream else _as_completion(message, f"{conversation['id']}-{position}")
        upstream.play(wire.whole(answered, wire.SSE if stream else wire.JSON))
        received = wire.send(base_url + wire.PATHS["chat"], sent).body
        yield Turn(sent, answered, [request.body for request in upstream.requests], received)


def _finish_reason(message):
    return "tool_calls" if message.get("tool_calls") else "stop"


def _as_completion(message, reply_id):
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(message)}
    return wire.encode({"id": reply_id, "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]})


def _as_stream(message):
    deltas = [{"role": "assistant", "content": message["content"]}]
    for index, call in enumerate(message.get("tool_calls") or []):
        deltas.append({"tool_calls": [{"index": index, **call, "function": {**call["function"], "arguments": ""}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": call["function"]["arguments"]}}]})
    return b"".join([*map(wire.chunk, deltas), wire.chunk({}, _finish_reason(message)), b"data: [DONE]\n\n"])
