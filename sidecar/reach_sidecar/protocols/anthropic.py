"""Anthropic Messages."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from reach_sidecar import jsontext
from reach_sidecar.events import new_id
from reach_sidecar.protocols import dialect
from reach_sidecar.protocols.draft import NOTHING, opened
from reach_sidecar.protocols.values import Json, argument_text, as_object, count, mapping, objects, string, with_text
from reach_sidecar.turns import Message, Proposal, ToolSpec, Usage, text_of


class _Block(msgspec.Struct, gc=False):
    type: str = ""
    text: Any = ""
    id: Any = ""
    name: Any = ""
    input: Raw = NOTHING
    tool_use_id: Any = ""
    is_error: Any = False
    content: Raw = NOTHING


class _Message(msgspec.Struct):
    role: str = ""
    content: str | list[_Block] | None = None


class _Request(msgspec.Struct):
    messages: list[_Message]
    model: Any = ""
    stream: Any = False
    tools: Raw = NOTHING
    mcp_servers: Raw = NOTHING


_decode = msgspec.json.Decoder(_Request).decode


class AnthropicRequest(dialect.ModelRequest):
    dialect = "anthropic"

    def _read(self, body: bytes) -> None:
        request = _decode(body)
        self.model, self.streamed = string(request.model), bool(request.stream)
        self.tools = self._toolset(request.tools)
        self.has_unlisted_tools = self.tools.partial or bool(request.mcp_servers)
        self.messages = []
        for at, item in enumerate(request.messages):
            role: Any = item.role if item.role in ("user", "assistant") else "system"
            blocks = item.content if isinstance(item.content, list) else [_Block("text", item.content)]
            results = [
                Message(
                    "tool",
                    block.content,
                    at,
                    at + 1,
                    call_id=string(block.tool_use_id),
                    block=nth,
                    failed=bool(block.is_error),
                )
                for nth, block in enumerate(blocks)
                if block.type == "tool_result"
            ]
            self.messages += results
            self.has_unlisted_tools |= any(block.type == "tool_addition" for block in blocks)
            if not results or len(results) < len(blocks):
                text = "".join([string(block.text) for block in blocks])
                calls = [
                    Proposal(string(block.id), string(block.name), bytes(block.input).decode())
                    for block in blocks
                    if block.type == "tool_use"
                ]
                self.messages.append(
                    Message(role, text, at, at + 1, calls, _mixed=any(b.type != "text" for b in blocks))
                )

    def specs(self, tools: list[Json]) -> Iterator[ToolSpec]:
        return (dialect.spec_of(tool, "input_schema") for tool in tools)

    def tool_entry(self, spec: ToolSpec) -> Json:
        return {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}

    def amend(self, item: Json, block: int | None, text: str, append: bool) -> None:
        content = item.get("content")
        if block is None or append:
            # Text after the results is the user's voice; inside a result, the model would distrust it.
            blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
            item["content"] = with_text(blocks, text, append)
            item["content"].sort(key=lambda part: mapping(part).get("type") != "tool_result")
        else:
            result = objects(content)[block]
            result["content"] = with_text(result.get("content"), text, append)

    def read_reply(self, document: Json) -> "AnthropicReply":
        return AnthropicReply(document)

    def invent(self, text: str, call: Proposal | None) -> "AnthropicReply":
        content: list[Json] = [{"type": "text", "text": text}] if text else []
        if call:
            content.append(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": jsontext.loads(call.arguments)}
            )
        head = {"id": f"msg_reach{new_id()}", "type": "message", "role": "assistant", "model": self.model}
        ending = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
        return AnthropicReply(head | {"content": content} | ending | {"usage": {"input_tokens": 0, "output_tokens": 0}})


class AnthropicReply(dialect.Reply):
    """While it is put together from a stream, a call's `input` is still the text that the model wrote."""

    def _read_calls(self) -> list[Proposal]:
        self.blocks = objects(self.document.get("content"))
        self._uses = [block for block in self.blocks if block.get("type") == "tool_use"]
        return [
            Proposal(string(use.get("id")), string(use.get("name")), argument_text(use.get("input")))
            for use in self._uses
        ]

    def text(self) -> str:
        return text_of(self.blocks)

    def usage(self) -> Usage:
        usage = mapping(self.document.get("usage"))
        cached = count(usage.get("cache_read_input_tokens"))
        fresh = count(usage.get("input_tokens")) + count(usage.get("cache_creation_input_tokens"))
        return Usage(fresh + cached, count(usage.get("output_tokens")), cached)

    def as_history(self) -> list[Json]:
        blocks = [
            block | {"input": as_object(argument_text(block["input"]))} if "input" in block else block
            for block in self.blocks
            if block.get("type") != "text" or block.get("text")  # The API refuses an empty text block.
        ]
        return [opened({"role": "assistant", "content": blocks})]

    def results(self, answers: Sequence[tuple[str, bool]]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": failed}
            for call, (text, failed) in zip(self.calls, answers, strict=True)
        ]
        return [{"role": "user", "content": blocks}]

    def _set_arguments(self, index: int, arguments: Any) -> Json:
        self._uses[index]["input"] = arguments
        return self._uses[index]

    def _replace_calls(self, text: str) -> None:
        kept = [block for block in self.blocks if block.get("type") != "tool_use"]
        self.document |= {"content": [*kept, {"type": "text", "text": text}], "stop_reason": "end_turn"}
