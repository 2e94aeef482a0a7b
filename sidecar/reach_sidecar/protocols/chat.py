"""OpenAI Chat Completions, and the many servers that follow it loosely."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from reach_sidecar import jsontext
from reach_sidecar.events import new_id
from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols import dialect
from reach_sidecar.protocols.draft import NOTHING, opened
from reach_sidecar.protocols.values import Json, argument_text, count, mapping, objects, sendable, string, with_text
from reach_sidecar.turns import Message, Proposal, ToolSpec, Usage, text_of

_ROLES: dict[str, Any] = {"user": "user", "assistant": "assistant", "tool": "tool", "function": "tool"}
CALL_KEYS = ("tool_calls", "function_call")


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    input: str | None = None


class _Call(msgspec.Struct, gc=False):
    id: Any = ""
    function: _Function | None = None
    custom: _Function | None = None

    def proposal(self) -> Proposal:
        call_id, function = self.id if isinstance(self.id, str) else "", self.function
        if function and (function.name or function.arguments):
            return Proposal(call_id, function.name or "", argument_text(function.arguments))
        custom = self.custom or _Function()
        return Proposal(call_id, custom.name or "", custom.input or "", True)


class _Message(msgspec.Struct, gc=False):
    role: str = ""
    content: Raw = NOTHING
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    tool_call_id: Any = ""


class _Request(msgspec.Struct):
    messages: list[_Message]
    model: Any = ""
    stream: Any = False
    tools: Raw = NOTHING
    functions: Raw = NOTHING


_decode = msgspec.json.Decoder(_Request).decode


def filled(value: Any) -> bool:
    """Some servers write every field that they have no use for, as an object of empty strings."""
    return isinstance(value, dict) and any(value.values())


def _calls_in(tool_calls: Any, function_call: Any) -> list[Json]:
    """Each call as `tool_calls` writes it. The one call of the older form has no id."""
    calls = [call for call in objects(tool_calls) if filled(call.get("function")) or filled(call.get("custom"))]
    return [*calls, {"function": function_call}] if filled(function_call) else calls


def _proposal(call: Json) -> Proposal:
    try:
        return msgspec.convert(call, _Call).proposal()
    except msgspec.ValidationError as error:
        raise Unreadable(f"a call in it has a field of the wrong type ({error})") from None


class ChatRequest(dialect.ModelRequest):
    dialect = "chat"

    def _read(self, body: bytes) -> None:
        request = _decode(body)
        self.model, self.streamed = string(request.model), bool(request.stream)
        self.tools = self._toolset(request.tools if len(request.tools) > 4 else request.functions)
        self.messages = messages = []
        for at, item in enumerate(request.messages):
            message = Message(_ROLES.get(item.role, "system"), item.content, at, at + 1)
            if item.tool_calls:
                message.calls = [call.proposal() for call in item.tool_calls]
            elif item.function_call and item.function_call.name:
                message.calls = [_Call("", item.function_call).proposal()]
            elif message.role == "tool":
                message.call_id = string(item.tool_call_id)
            messages.append(message)

    def specs(self, tools: list[Json]) -> Iterator[ToolSpec]:
        for tool in tools:
            if (entry := mapping(tool.get("function") or tool.get("custom") or tool)).get("name"):
                yield dialect.spec_of(entry)

    def tool_entry(self, spec: ToolSpec) -> Json:
        return {"type": "function", "function": dialect.function_entry(spec)}

    def amend(self, item: Json, block: int | None, text: str, append: bool) -> None:
        item["content"] = with_text(item.get("content"), text, append)

    def read_reply(self, document: Json) -> "ChatReply":
        return ChatReply(document)

    def invent(self, text: str, call: Proposal | None) -> "ChatReply":
        message: Json = {"role": "assistant", "content": text or None}
        if call:
            function = {"name": call.name, "arguments": call.arguments}
            message["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        head = {"id": f"chatcmpl-reach{new_id()}", "object": "chat.completion", "created": int(time.time())}
        return ChatReply(head | {"model": self.model, "choices": [choice], "usage": usage})


class ChatReply(dialect.Reply):
    # The text that took the place of the calls, if any did.
    ending = ""

    def _read_calls(self) -> list[Proposal]:
        self.choices = objects(self.document.get("choices"))
        self._message = mapping(self.choices[0].get("message")) if self.choices else {}
        self._entries = [call for choice in self.choices for call in _calls_of(choice)]
        return [_proposal(call) for call in self._entries]

    @property
    def continuable(self) -> bool:
        return len(self.choices) == 1

    def text(self) -> str:
        return text_of(self._message.get("content"))

    def usage(self) -> Usage:
        usage = mapping(self.document.get("usage"))
        cached = mapping(usage.get("prompt_tokens_details")).get("cached_tokens")
        return Usage(count(usage.get("prompt_tokens")), count(usage.get("completion_tokens")), count(cached))

    def as_history(self) -> list[Json]:
        # Strict servers refuse the empty fields, and the `index`, that they themselves wrote.
        fields = opened(self._message).items()
        message = {
            key: value
            for key, value in fields
            if value not in (None, []) and (filled(value) or not isinstance(value, dict))
        }
        for at, call in enumerate(_calls_in(message.get("tool_calls"), message.get("function_call"))):
            call.pop("index", None)
            call["id"] = call.get("id") or f"call_{at}"
            if function := mapping(call.get("function")):
                call.setdefault("type", "function")
                function["arguments"] = sendable(argument_text(function.get("arguments")))
        return [{"role": "assistant", "content": None if self.calls else ""} | message]

    def results(self, answers: Sequence[tuple[str, bool]]) -> list[Json]:
        if filled(self._message.get("function_call")) and not self._message.get("tool_calls"):
            return [{"role": "function", "name": self.calls[0].name, "content": answers[0][0]}]
        return [
            {"role": "tool", "tool_call_id": call.id or f"call_{at}", "content": answers[at][0]}
            for at, call in enumerate(self.calls)
        ]

    def _set_arguments(self, index: int, arguments: Any) -> Json:
        if self.calls[index].freeform:
            self._entries[index]["custom"]["input"] = jsontext.as_text(arguments)
            return mapping(self._entries[index]["custom"])
        self._entries[index]["function"]["arguments"] = jsontext.dumps(arguments).decode()
        return mapping(self._entries[index]["function"])

    def _replace_calls(self, text: str) -> None:
        self.ending = text
        for choice in self.choices:
            if _calls_of(choice):
                message = {key: value for key, value in choice["message"].items() if key not in CALL_KEYS}
                message["content"] = with_text(message.get("content"), text, append=True)
                choice |= {"message": message, "finish_reason": "stop"}


def _calls_of(choice: Json) -> list[Json]:
    message = mapping(choice.get("message"))
    return _calls_in(message.get("tool_calls"), message.get("function_call"))
