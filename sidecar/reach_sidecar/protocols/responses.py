"""OpenAI Responses: requests and whole replies."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from reach_sidecar import jsontext
from reach_sidecar.events import new_id
from reach_sidecar.protocols import dialect
from reach_sidecar.protocols.draft import NOTHING, opened
from reach_sidecar.protocols.values import Json, argument_text, count, mapping, objects, sendable, string, with_text
from reach_sidecar.turns import Message, Proposal, ToolSpec, Usage, text_of

# The items that the agent must carry out, and the field that holds their arguments.
CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
# Calls of other kinds that the agent answers in shapes of their own, so that we cannot say "not run" to them.
_FOREIGN_CALLS = {"computer_call", "local_shell_call", "shell_call", "apply_patch_call", "mcp_approval_request"}
# Marks the ids of items that we wrote. The provider would refuse them.
OURS = "_reach"


class _Item(msgspec.Struct, gc=False):
    type: str | None = None
    role: Any = None
    id: Any = None
    content: Raw = NOTHING
    output: Raw = NOTHING
    call_id: Any = ""
    name: Any = ""
    arguments: Any = None
    input: Any = None
    tools: Raw = NOTHING


class _Request(msgspec.Struct):
    input: str | list[_Item] | None = None
    model: Any = ""
    stream: Any = False
    tools: Raw = NOTHING
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = False


_decode = msgspec.json.Decoder(_Request).decode


def _is_from_model(item: _Item) -> bool:
    kind = item.type or ("message" if item.role else "item_reference")
    if kind == "message":
        return bool(item.role == "assistant")
    return kind in ("reasoning", "item_reference", "mcp_list_tools", "mcp_approval_request") or kind.endswith("_call")


class ResponsesRequest(dialect.ModelRequest):
    dialect = "responses"
    history_key = "input"
    chains = True

    def _read(self, body: bytes) -> None:
        request = _decode(body)
        self.model, self.streamed = string(request.model), bool(request.stream)
        conversation = string(request.conversation) or string(mapping(request.conversation).get("id"))
        self.chained_to = conversation or string(request.previous_response_id) or None
        self.appends_upstream = bool(conversation)
        self.deferred = bool(request.background) and not self.streamed
        self.tools = self._toolset(request.tools)
        self.has_unlisted_tools = self.tools.partial or bool(self.chained_to or request.prompt)
        self.messages = [Message("user", request.input, 0, 1)] if isinstance(request.input, str) else []
        self._texts: dict[int, list[str]] = {}
        for at, item in enumerate(request.input if isinstance(request.input, list) else ()):
            self._add(at, item)
        for index, texts in self._texts.items():
            self.messages[index].content = "".join(texts)

    def _add(self, at: int, item: _Item) -> None:
        messages = self.messages
        self.has_unlisted_tools |= bool(item.tools)
        if OURS in string(item.id):
            self.invented_items = (*self.invented_items, at)
        if _is_from_model(item):
            # One reply is a run of items: reasoning, text and calls.
            if not messages or messages[-1].role != "assistant" or messages[-1].end != at:
                messages.append(Message("assistant", "", at, at, []))
            reply = messages[-1]
            reply.end = at + 1
            if item.type in CALLS and isinstance(reply.calls, list):
                freeform = item.type != "function_call"
                arguments = argument_text(item.input if freeform else item.arguments)
                reply.calls.append(Proposal(string(item.call_id), string(item.name), arguments, freeform))
            elif item.role:
                self._texts.setdefault(len(messages) - 1, []).append(Message("assistant", item.content).text)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(Message("tool", item.output, at, at + 1, call_id=string(item.call_id)))
        elif item.role:
            messages.append(Message("user" if item.role == "user" else "system", item.content, at, at + 1))

    def specs(self, tools: list[Json]) -> Iterator[ToolSpec]:
        for tool in tools:
            if tool.get("type") == "namespace":
                for spec in self.specs(objects(tool.get("tools"))):
                    yield msgspec.structs.replace(
                        spec, name=f"{tool.get('name')}.{spec.name}", namespace=string(tool.get("name")), plain=False
                    )
            elif tool.get("type") in ("function", "custom", "tool_search", None):
                yield dialect.spec_of(tool)

    def tool_entry(self, spec: ToolSpec) -> Json:
        return {"type": "function", **dialect.function_entry(spec), "strict": False}

    def amend(self, item: Json, block: int | None, text: str, append: bool) -> None:
        key = "output" if "output" in item else "content"
        item[key] = with_text(item.get(key), text, append, "input_text")

    def read_reply(self, document: Json) -> "ResponsesReply":
        return ResponsesReply(document)

    def invent(self, text: str, call: Proposal | None) -> "ResponsesReply":
        output = [_message(text)] if text else []
        if call:
            item = {"type": "function_call", "id": f"fc{OURS}{new_id()}", "call_id": call.id, "name": call.name}
            output.append(item | {"arguments": call.arguments, "status": "completed"})
        usage: Json = dict.fromkeys(["input_tokens", "output_tokens", "total_tokens"], 0)
        usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        head = {
            "id": f"resp{OURS}{new_id()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
        }
        rest = {"status": "completed", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return ResponsesReply(head | rest | {"output": output, "usage": usage})


def _message(text: str) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    head = {"type": "message", "id": f"msg{OURS}{new_id()}", "role": "assistant"}
    return head | {"status": "completed", "content": content}


def is_call(item: Json) -> bool:
    return string(item.get("type")) in CALLS


def proposal(item: Json) -> Proposal:
    arguments, freeform = argument_text(item.get(CALLS[item["type"]])), item["type"] != "function_call"
    name, namespace = string(item.get("name")), string(item.get("namespace"))
    return Proposal(string(item.get("call_id")), name, arguments, freeform, namespace)


class ResponsesReply(dialect.Reply):
    def _read_calls(self) -> list[Proposal]:
        self.output = objects(self.document.get("output"))
        self._items = [item for item in self.output if is_call(item)]
        return [proposal(item) for item in self._items]

    @property
    def continuable(self) -> bool:
        return self.document.get("status") != "failed" and not any(
            string(item.get("type")) in _FOREIGN_CALLS or item.get("execution") == "client" for item in self.output
        )

    def text(self) -> str:
        return "".join([text_of(item.get("content")) for item in self.output if item.get("type") == "message"])

    def usage(self) -> Usage:
        usage = mapping(self.document.get("usage"))
        cached = mapping(usage.get("input_tokens_details")).get("cached_tokens")
        return Usage(count(usage.get("input_tokens")), count(usage.get("output_tokens")), count(cached))

    def as_history(self) -> list[Json]:
        items = [opened(item) for item in self.output]
        # Reasoning that the provider neither stored nor handed over cannot be sent back, nor the ids tied to it.
        if self.document.get("store") is False and any(map(_is_bare_reasoning, items)):
            items = [item | {"id": OURS} for item in items if not _is_bare_reasoning(item)]
        for item in items:
            if OURS in string(item.get("id")):
                del item["id"]
            if item.get("type") == "function_call":
                item["arguments"] = sendable(argument_text(item.get("arguments")))
        return items

    def results(self, answers: Sequence[tuple[str, bool]]) -> list[Json]:
        return [
            {"type": item["type"] + "_output", "call_id": item.get("call_id"), "output": text}
            for item, (text, _) in zip(self._items, answers, strict=True)
        ]

    def _set_arguments(self, index: int, arguments: Any) -> Json:
        item = self._items[index]
        item[CALLS[item["type"]]] = jsontext.as_text(arguments)
        return item

    def _replace_calls(self, text: str) -> None:
        # Reasoning goes with the item that follows it.
        kept: list[Json] = []
        for item in self.output:
            while is_call(item) and kept and kept[-1].get("type") == "reasoning":
                kept.pop()
            if not is_call(item):
                kept.append(item)
        self.document["output"] = [*kept, _message(text)]
        if self.document.get("status") == "incomplete":
            self.document |= {"status": "completed", "incomplete_details": None}


def _is_bare_reasoning(item: Json) -> bool:
    return item.get("type") == "reasoning" and not (item.get("encrypted_content") or item.get("content"))
