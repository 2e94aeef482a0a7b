"""The provider's side of three wire formats.

This shares no code with the engine's codecs, so that a misreading in one is not repeated by the other.
"""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from reach_sidecar.testing.script import Message, Part, Say, Use

Json = dict[str, Any]
THOUGHT = "Let me think about this."


class Rejected(Exception):
    """A request to which a provider answers 400."""


@dataclass
class Prompt:
    """`entries` is what a prompt cache compares, in its order. `signatures` is keyed by position in `entries`."""

    tools: list[str]
    entries: list[Any]
    messages: list[Message] = field(default_factory=list)
    signatures: dict[int, str] = field(default_factory=dict)

    def add(self, message: Message) -> None:
        """Responses and Anthropic spread one assistant turn over several items or blocks."""
        if message.role == "assistant" and self.messages and (last := self.messages[-1]).role == "assistant":
            self.messages[-1] = replace(last, text=last.text + message.text, calls=last.calls + message.calls)
        else:
            self.messages.append(message)


@dataclass(frozen=True)
class Answer:
    parts: list[Part]
    signature: str | None
    input_tokens: int
    output_tokens: int


class Dialect(Protocol):
    name: str

    def read(self, body: Json) -> Prompt: ...
    def write(self, body: Json, answer: Answer) -> Json: ...
    def stream(self, reply: Json, answer: Answer) -> Iterator[str]: ...
    def error(self, reason: str) -> Json: ...


def _new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _fragments(text: str) -> list[str]:
    size = max(7, len(text) // 50)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _data(value: Json) -> str:
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n"


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n" + _data({"type": kind, **fields})


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or [])


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _bare(value: Mapping[str, Any], *ignored: str) -> Json:
    """Without what never reaches the model, and so may differ from one request to the next."""
    kept = {key: item for key, item in value.items() if item is not None and key not in ("cache_control", *ignored)}
    if isinstance(kept.get("content"), str | list):
        kept["content"] = [_bare(block, "annotations", "logprobs", "parsed") for block in _blocks(kept["content"])]
    return kept


def _object_or_text(text: str) -> Json | str:
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, dict) else text


def _openai_error(reason: str) -> Json:
    return {"error": {"message": reason, "type": "invalid_request_error", "param": None, "code": None}}


class Chat:
    name = "chat"
    error = staticmethod(_openai_error)

    def read(self, body: Json) -> Prompt:
        tools = body.get("tools") or []
        prompt = Prompt([tool[tool["type"]]["name"] for tool in tools], [[_bare(tool) for tool in tools]])
        for message in body["messages"]:
            if message.get("tool_calls") == []:
                raise Rejected("tool_calls must not be empty")
            if thought := message.get("reasoning_content"):
                prompt.signatures[len(prompt.entries)] = thought.removeprefix(f"{THOUGHT} ")
            calls = tuple(
                Use(call["function"]["name"], _object_or_text(call["function"]["arguments"]), call["id"])
                for call in message.get("tool_calls") or []
            )
            role = "system" if message["role"] == "developer" else message["role"]
            prompt.messages.append(Message(role, _text(message.get("content")), calls, message.get("tool_call_id")))
            prompt.entries.append(_bare(message))
        return prompt

    def write(self, body: Json, answer: Answer) -> Json:
        text = "".join(part.text for part in answer.parts if isinstance(part, Say))
        calls = [
            {
                "id": use.id or _new_id("call_"),
                "type": "function",
                "function": {"name": use.tool, "arguments": use.text},
            }
            for use in answer.parts
            if isinstance(use, Use)
        ]
        message: Json = {"role": "assistant", "content": text or (None if calls else "")}
        if answer.signature:
            message["reasoning_content"] = f"{THOUGHT} {answer.signature}"
        if calls:
            message["tool_calls"] = calls
        return {
            "id": _new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body.get("model", "scripted"),
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
            "usage": {
                "prompt_tokens": answer.input_tokens,
                "completion_tokens": answer.output_tokens,
                "total_tokens": answer.input_tokens + answer.output_tokens,
            },
        }

    def stream(self, reply: Json, answer: Answer) -> Iterator[str]:
        head = {**reply, "object": "chat.completion.chunk", "usage": None}
        [choice] = reply["choices"]

        def chunk(delta: Json, finish_reason: str | None = None) -> str:
            return _data({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

        yield chunk({"role": "assistant", "content": None if choice["message"]["content"] is None else ""})
        for key in ("reasoning_content", "content"):
            for fragment in _fragments(choice["message"].get(key) or ""):
                yield chunk({key: fragment})
        for index, call in enumerate(choice["message"].get("tool_calls", [])):
            yield chunk({"tool_calls": [{"index": index, **call, "function": {**call["function"], "arguments": ""}}]})
            for fragment in _fragments(call["function"]["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": fragment}}]})
        yield chunk({}, choice["finish_reason"])
        yield _data({**head, "choices": [], "usage": reply["usage"]})
        yield "data: [DONE]\n\n"


class Responses:
    name = "responses"
    error = staticmethod(_openai_error)

    def __init__(self) -> None:
        self._histories: dict[str, list[Json]] = {}
        self._issued: dict[str, Json] = {}
        self._followers: dict[str, str] = {}

    def _items(self, body: Json) -> list[Json]:
        previous = body.get("previous_response_id")
        if previous and previous not in self._histories:
            raise Rejected(f"previous response {previous} not found")
        items = list(self._histories[previous]) if previous else []
        given = body.get("input", [])
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            if item.get("id") and item["id"] not in self._issued:
                raise Rejected(f"item {item['id']} not found")
            if item.get("id") and any(item["id"] == earlier.get("id") for earlier in items):
                raise Rejected(f"item {item['id']} is there twice")
            items.append(self._issued[item["id"]] if item.get("type") == "item_reference" else item)
        return items

    def read(self, body: Json) -> Prompt:
        tools, instructions = body.get("tools") or [], body.get("instructions")
        prompt = Prompt([tool.get("name", tool["type"]) for tool in tools], [[*map(_bare, tools)], instructions])
        if instructions:
            prompt.add(Message("system", instructions))
        items = self._items(body)
        for item, following in zip(items, [*items[1:], {}], strict=False):
            kind = item.get("type", "message")
            if kind == "reasoning":
                if following.get("id") != self._followers.get(item["id"]):
                    raise Rejected(f"reasoning item {item['id']} lacks the item that followed it")
                signed = item if item.get("encrypted_content") else self._issued[item["id"]]
                prompt.signatures[len(prompt.entries)] = signed["encrypted_content"]
            elif kind == "function_call":
                use = Use(item["name"], _object_or_text(item["arguments"]), item["call_id"])
                prompt.add(Message("assistant", calls=(use,)))
            elif kind == "function_call_output":
                prompt.add(Message("tool", _text(item["output"]), call_id=item["call_id"]))
            elif kind == "message":
                prompt.add(Message("system" if item["role"] == "developer" else item["role"], _text(item["content"])))
            prompt.entries.append(_bare({**item, "type": kind}, "id", "status", "parsed_arguments"))
        return prompt

    def write(self, body: Json, answer: Answer) -> Json:
        output = [self._item(part) for part in answer.parts]
        if answer.signature:
            summary = [{"type": "summary_text", "text": THOUGHT}]
            item: Json = {"id": _new_id("rs_"), "type": "reasoning", "summary": summary}
            if output:
                self._followers[item["id"]] = output[0]["id"]
            output.insert(0, {**item, "encrypted_content": answer.signature})
        self._issued.update({item["id"]: item for item in output})
        response_id = _new_id("resp_")
        if body.get("store") is not False:
            self._histories[response_id] = self._items(body) + output
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "completed",
            "model": body.get("model", "scripted"),
            "output": output,
            "previous_response_id": body.get("previous_response_id"),
            "parallel_tool_calls": True,
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": body.get("tools", []),
            "usage": {
                "input_tokens": answer.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.input_tokens + answer.output_tokens,
            },
        }

    def _item(self, part: Part) -> Json:
        if isinstance(part, Use):
            call = {"call_id": part.id or _new_id("call_"), "name": part.tool, "arguments": part.text}
            return {"id": _new_id("fc_"), "type": "function_call", "status": "completed", **call}
        content = [{"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}]
        return {
            "id": _new_id("msg_"),
            "type": "message",
            "status": "completed",
            "role": "assistant",
            "content": content,
        }

    def stream(self, reply: Json, answer: Answer) -> Iterator[str]:
        begun: Json = {"response": {**reply, "status": "in_progress", "output": [], "usage": None}}
        events: list[tuple[str, Json]] = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(reply["output"]):
            blank, steps = self._steps(item)
            events.append(("output_item.added", {"output_index": index, "item": {**item, **blank}}))
            events += [(kind, {"output_index": index, "item_id": item["id"], **fields}) for kind, fields in steps]
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append(("completed", {"response": reply}))
        for number, (kind, fields) in enumerate(events):
            yield _event(f"response.{kind}", sequence_number=number, **fields)

    def _steps(self, item: Json) -> tuple[Json, list[tuple[str, Json]]]:
        """How an item differs when it is announced, and the events that fill it."""
        if item["type"] == "function_call":
            return {"status": "in_progress", "arguments": ""}, [
                *(("function_call_arguments.delta", {"delta": piece}) for piece in _fragments(item["arguments"])),
                ("function_call_arguments.done", {"arguments": item["arguments"]}),
            ]
        blank: Json
        place: Json
        if item["type"] == "reasoning":
            [part], blank, place = item["summary"], {"summary": [], "encrypted_content": None}, {"summary_index": 0}
            outer, inner, extra = "reasoning_summary_part", "reasoning_summary_text", place
        else:
            [part], blank, place = item["content"], {"status": "in_progress", "content": []}, {"content_index": 0}
            outer, inner, extra = "content_part", "output_text", {**place, "logprobs": []}
        return blank, [
            (f"{outer}.added", {**place, "part": {**part, "text": ""}}),
            *((f"{inner}.delta", {**extra, "delta": piece}) for piece in _fragments(part["text"])),
            (f"{inner}.done", {**extra, "text": part["text"]}),
            (f"{outer}.done", {**place, "part": part}),
        ]


class Anthropic:
    name = "anthropic"

    def error(self, reason: str) -> Json:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": reason}}

    def read(self, body: Json) -> Prompt:
        tools, system = body.get("tools") or [], _blocks(body.get("system"))
        prompt = Prompt([tool["name"] for tool in tools], [[*map(_bare, tools)], [*map(_bare, system)]])
        if system:
            prompt.add(Message("system", _text(system)))
        for message in body["messages"]:
            role = message["role"]
            if not message["content"]:
                raise Rejected("a message must have content")
            for block in _blocks(message["content"]):
                if block["type"] == "thinking":
                    prompt.signatures[len(prompt.entries)] = block["signature"]
                elif block["type"] == "tool_use":
                    if not isinstance(block["input"], dict):
                        raise Rejected(f"the input of {block['id']} must be an object")
                    prompt.add(Message(role, calls=(Use(block["name"], block["input"], block["id"]),)))
                elif block["type"] == "tool_result":
                    prompt.add(Message("tool", _text(block.get("content")), call_id=block["tool_use_id"]))
                elif block["type"] == "text":
                    if not block["text"]:
                        raise Rejected("a text block must not be empty")
                    prompt.add(Message(role, block["text"]))
                # Block by block, since the provider joins neighbouring messages of one role.
                prompt.entries.append([role, _bare(block)])
        return prompt

    def write(self, body: Json, answer: Answer) -> Json:
        content = [self._block(part) for part in answer.parts]
        if answer.signature:
            content.insert(0, {"type": "thinking", "thinking": THOUGHT, "signature": answer.signature})
        return {
            "id": _new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": body.get("model", "scripted"),
            "content": content,
            "stop_reason": "tool_use" if any(isinstance(part, Use) for part in answer.parts) else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
        }

    def _block(self, part: Part) -> Json:
        if isinstance(part, Say):
            return {"type": "text", "text": part.text}
        call_id = part.id or _new_id("toolu_")
        return {"type": "tool_use", "id": call_id, "name": part.tool, "input": _object_or_text(part.text)}

    def stream(self, reply: Json, answer: Answer) -> Iterator[str]:
        usage = {**reply["usage"], "output_tokens": 1}
        yield _event("message_start", message={**reply, "content": [], "stop_reason": None, "usage": usage})
        yield _event("ping")
        parts = iter(answer.parts)
        for index, block in enumerate(reply["content"]):
            blank: Json
            if block["type"] == "thinking":
                blank = {"thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _fragments(block["thinking"])]
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            elif block["type"] == "text":
                blank = {"text": ""}
                deltas = [{"type": "text_delta", "text": piece} for piece in _fragments(next(parts).text)]
            else:
                blank = {"input": {}}
                pieces = ["", *_fragments(next(parts).text)]
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            yield _event("content_block_start", index=index, content_block={**block, **blank})
            for delta in deltas:
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        yield _event("message_delta", delta=ending, usage={"output_tokens": answer.output_tokens})
        yield _event("message_stop")
