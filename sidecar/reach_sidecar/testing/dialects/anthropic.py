from collections.abc import Iterator

from reach_sidecar.testing.dialects.common import (
    THOUGHT,
    Answer,
    Json,
    Prompt,
    Rejected,
    bare_copy,
    blocks_in,
    fragments_of,
    named_event,
    new_id,
    object_or_text,
    text_in,
)
from reach_sidecar.testing.script import Message, Part, Say, Use


class Anthropic:
    name = "anthropic"

    def error(self, reason: str) -> Json:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": reason}}

    def read(self, body: Json) -> Prompt:
        tools, system = body.get("tools") or [], blocks_in(body.get("system"))
        prompt = Prompt([tool["name"] for tool in tools], [[*map(bare_copy, tools)], [*map(bare_copy, system)]])
        if system:
            prompt.add(Message("system", text_in(system)))
        for message in body["messages"]:
            role = message["role"]
            if not message["content"]:
                raise Rejected("a message must have content")
            for block in blocks_in(message["content"]):
                if block["type"] == "thinking":
                    prompt.signatures[len(prompt.entries)] = block["signature"]
                elif block["type"] == "tool_use":
                    if not isinstance(block["input"], dict):
                        raise Rejected(f"the input of {block['id']} must be an object")
                    prompt.add(Message(role, calls=(Use(block["name"], block["input"], block["id"]),)))
                elif block["type"] == "tool_result":
                    prompt.add(Message("tool", text_in(block.get("content")), call_id=block["tool_use_id"]))
                elif block["type"] == "text":
                    if not block["text"]:
                        raise Rejected("a text block must not be empty")
                    prompt.add(Message(role, block["text"]))
                # Block by block, since the provider joins neighbouring messages of one role.
                prompt.entries.append([role, bare_copy(block)])
        return prompt

    def write(self, body: Json, answer: Answer) -> Json:
        content = [self._block(part) for part in answer.parts]
        if answer.signature:
            content.insert(0, {"type": "thinking", "thinking": THOUGHT, "signature": answer.signature})
        return {
            "id": new_id("msg_"),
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
        call_id = part.id or new_id("toolu_")
        return {"type": "tool_use", "id": call_id, "name": part.tool, "input": object_or_text(part.text)}

    def stream(self, reply: Json, answer: Answer) -> Iterator[str]:
        usage = {**reply["usage"], "output_tokens": 1}
        yield named_event("message_start", message={**reply, "content": [], "stop_reason": None, "usage": usage})
        yield named_event("ping")
        parts = iter(answer.parts)
        for index, block in enumerate(reply["content"]):
            blank: Json
            if block["type"] == "thinking":
                blank = {"thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in fragments_of(block["thinking"])]
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            elif block["type"] == "text":
                blank = {"text": ""}
                deltas = [{"type": "text_delta", "text": piece} for piece in fragments_of(next(parts).text)]
            else:
                blank = {"input": {}}
                pieces = ["", *fragments_of(next(parts).text)]
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            yield named_event("content_block_start", index=index, content_block={**block, **blank})
            for delta in deltas:
                yield named_event("content_block_delta", index=index, delta=delta)
            yield named_event("content_block_stop", index=index)
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        yield named_event("message_delta", delta=ending, usage={"output_tokens": answer.output_tokens})
        yield named_event("message_stop")
