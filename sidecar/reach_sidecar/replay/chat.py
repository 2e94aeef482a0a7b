"""Every conversation is replayed as Chat Completions, whichever dialect it was recorded in."""

from collections.abc import Container
from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Result
from reach_sidecar.protocols.values import Json, mapping, objects, string
from reach_sidecar.replay.cases import Call, Tool, Usage


def tool(spec: Tool) -> Json:
    kind = "custom" if spec.freeform else "function"
    parameters = {} if spec.parameters is None else {"parameters": spec.parameters}
    return {"type": kind, kind: {"name": spec.name, "description": spec.description} | parameters}


def offered(request: Json) -> set[str]:
    return {string(mapping(each.get(string(each.get("type")))).get("name")) for each in objects(request.get("tools"))}


def assistant(text: str, calls: list[Call], freeform: Container[str], prefix: str) -> Json:
    """A call with no id gets one that begins with `prefix`."""
    written = []
    for at, call in enumerate(calls):
        kind, key = (
            ("custom", "input") if call.text is not None and call.tool in freeform else ("function", "arguments")
        )
        given = jsontext.dumps(call.arguments).decode() if call.text is None else call.text
        written.append({"id": call.id or f"{prefix}_{at}", "type": kind, kind: {"name": call.tool, key: given}})
    return {"role": "assistant", "content": text or (None if calls else "")} | (
        {"tool_calls": written} if calls else {}
    )


def completion(message: Json, usage: Usage) -> Result:
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    tokens = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
    head = {"id": "replay", "object": "chat.completion", "model": "recorded"}
    return Result.of(
        head | {"choices": [choice], "usage": tokens | {"prompt_tokens_details": {"cached_tokens": usage.cached}}}
    )


def message_in(completion: Any) -> Json | None:
    choices = objects(mapping(completion).get("choices"))
    return mapping(choices[0].get("message")) if choices else None


def calls_in(message: Json) -> list[Call]:
    return list(map(_call, objects(message.get("tool_calls"))))


def _call(written: Json) -> Call:
    inner = mapping(written.get("custom") or written.get("function"))
    call = Call(tool=string(inner.get("name")), id=string(written.get("id")), text=inner.get("input"))
    if call.text is None:
        text = jsontext.as_text(inner.get("arguments") or "")
        try:
            call.arguments = {} if text.strip() in ("", "null") else jsontext.load_arguments(text)
        except Unreadable:
            call.text = text
    return call
