import time
from collections.abc import Iterator

from reach_sidecar.testing.dialects.common import (
    THOUGHT,
    Answer,
    Json,
    Prompt,
    Rejected,
    bare_copy,
    data_line,
    fragments_of,
    new_id,
    object_or_text,
    openai_error,
    text_in,
)
from reach_sidecar.testing.script import Message, Say, Use


class Chat:
    name = "chat"
    error = staticmethod(openai_error)

    def read(self, body: Json) -> Prompt:
        tools = body.get("tools") or []
        prompt = Prompt([tool[tool["type"]]["name"] for tool in tools], [[bare_copy(tool) for tool in tools]])
        for message in body["messages"]:
            if message.get("tool_calls") == []:
                raise Rejected("tool_calls must not be empty")
            if thought := message.get("reasoning_content"):
                prompt.signatures[len(prompt.entries)] = thought.removeprefix(f"{THOUGHT} ")
            calls = tuple(
                Use(call["function"]["name"], object_or_text(call["function"]["arguments"]), call["id"])
                for call in message.get("tool_calls") or []
            )
            role = "system" if message["role"] == "developer" else message["role"]
            prompt.messages.append(Message(role, text_in(message.get("content")), calls, message.get("tool_call_id")))
            prompt.entries.append(bare_copy(message))
        return prompt

    def write(self, body: Json, answer: Answer) -> Json:
        text = "".join(part.text for part in answer.parts if isinstance(part, Say))
        calls = [
            {
                "id": use.id or new_id("call_"),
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
            "id": new_id("chatcmpl-"),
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
            return data_line({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

        yield chunk({"role": "assistant", "content": None if choice["message"]["content"] is None else ""})
        for key in ("reasoning_content", "content"):
            for fragment in fragments_of(choice["message"].get(key) or ""):
                yield chunk({key: fragment})
        for index, call in enumerate(choice["message"].get("tool_calls", [])):
            yield chunk({"tool_calls": [{"index": index, **call, "function": {**call["function"], "arguments": ""}}]})
            for fragment in fragments_of(call["function"]["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": fragment}}]})
        yield chunk({}, choice["finish_reason"])
        yield data_line({**head, "choices": [], "usage": reply["usage"]})
        yield "data: [DONE]\n\n"
