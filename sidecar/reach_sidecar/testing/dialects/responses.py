import time
from collections.abc import Iterator

from reach_sidecar.testing.dialects.common import (
    THOUGHT,
    Answer,
    Json,
    Prompt,
    Rejected,
    bare_copy,
    fragments_of,
    named_event,
    new_id,
    object_or_text,
    openai_error,
    text_in,
)
from reach_sidecar.testing.script import Message, Part, Use


class Responses:
    name = "responses"
    error = staticmethod(openai_error)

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
        prompt = Prompt([tool.get("name", tool["type"]) for tool in tools], [[*map(bare_copy, tools)], instructions])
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
                use = Use(item["name"], object_or_text(item["arguments"]), item["call_id"])
                prompt.add(Message("assistant", calls=(use,)))
            elif kind == "function_call_output":
                prompt.add(Message("tool", text_in(item["output"]), call_id=item["call_id"]))
            elif kind == "message":
                prompt.add(Message("system" if item["role"] == "developer" else item["role"], text_in(item["content"])))
            prompt.entries.append(bare_copy({**item, "type": kind}, "id", "status", "parsed_arguments"))
        return prompt

    def write(self, body: Json, answer: Answer) -> Json:
        output = [self._item(part) for part in answer.parts]
        if answer.signature:
            summary = [{"type": "summary_text", "text": THOUGHT}]
            item: Json = {"id": new_id("rs_"), "type": "reasoning", "summary": summary}
            if output:
                self._followers[item["id"]] = output[0]["id"]
            output.insert(0, {**item, "encrypted_content": answer.signature})
        self._issued.update({item["id"]: item for item in output})
        response_id = new_id("resp_")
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
            call = {"call_id": part.id or new_id("call_"), "name": part.tool, "arguments": part.text}
            return {"id": new_id("fc_"), "type": "function_call", "status": "completed", **call}
        content = [{"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}]
        return {
            "id": new_id("msg_"),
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
            yield named_event(f"response.{kind}", sequence_number=number, **fields)

    def _steps(self, item: Json) -> tuple[Json, list[tuple[str, Json]]]:
        """How an item differs when it is announced, and the events that fill it."""
        if item["type"] == "function_call":
            return {"status": "in_progress", "arguments": ""}, [
                *(("function_call_arguments.delta", {"delta": piece}) for piece in fragments_of(item["arguments"])),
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
            *((f"{inner}.delta", {**extra, "delta": piece}) for piece in fragments_of(part["text"])),
            (f"{inner}.done", {**extra, "text": part["text"]}),
            (f"{outer}.done", {**place, "part": part}),
        ]
