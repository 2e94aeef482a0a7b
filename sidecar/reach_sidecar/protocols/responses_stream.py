"""OpenAI Responses, streamed. A call's arguments come in four copies, and the agent may use any of them."""

from collections.abc import Iterator

from reach_sidecar.protocols import dialect, sse
from reach_sidecar.protocols.responses import CALLS, ResponsesReply, is_call, proposal
from reach_sidecar.protocols.splicing import Stream
from reach_sidecar.protocols.values import Json, argument_text, as_object, count, mapping, objects, string, summed

_OPENINGS = ("response.created", "response.in_progress", "response.queued")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_ARGUMENT_EVENTS = {
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
_ARGUMENT_PREFIXES = tuple(_ARGUMENT_EVENTS.values())


class _Slot:
    """One output item, as its events have told it so far."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.item: Json = {}
        self.pieces: list[str] = []
        # Every whole copy of the arguments, and of the name, that the agent could pick up.
        self.copies: set[str] = set()
        self.names: set[str] = set()
        # Whether a copy that claims to be the last one is empty.
        self.ends_empty = False
        self.sent = False


class ResponsesStream(Stream):
    def __init__(self) -> None:
        self._offset = 0
        self._sequence = -1
        # Items of earlier rounds that the agent has seen, and that stay in its final copy.
        self._earlier: list[Json] = []
        super().__init__()

    def _reset(self) -> None:
        super()._reset()
        self._response: Json = {}
        self._slots: dict[int, _Slot] = {}
        self._by_id: dict[str, _Slot] = {}

    def _slot(self, value: Json) -> _Slot | None:
        """The item that an event is about. Some servers leave `output_index` out."""
        if isinstance(index := value.get("output_index"), int):
            return self._slots.get(index)
        item = mapping(value.get("item"))
        return self._by_id.get(string(value.get("item_id") or item.get("id") or item.get("call_id")))

    def _absorb(self, value: Json) -> bool:
        kind = string(value.get("type"))
        if kind.startswith(_ARGUMENT_PREFIXES):
            if slot := self._slot(value) or next(reversed(self._slots.values()), None):
                if kind.endswith(".delta"):
                    slot.pieces.append(string(value.get("delta")))
                else:
                    slot.copies.add(argument_text(value.get("arguments", value.get("input"))))
            return True
        if kind in ("response.output_item.added", "response.output_item.done"):
            return self._absorb_item(value, mapping(value.get("item")))
        if kind in _OPENINGS or kind in _ENDINGS:
            self._response = mapping(value.get("response"))
            self.id = self.id or string(self._response.get("id"))
            self.finished = self.ended = kind in _ENDINGS
            return any(map(is_call, objects(self._response.get("output"))))
        self.failed |= kind == "error"
        return False

    def _absorb_item(self, value: Json, item: Json) -> bool:
        if (slot := self._slot(value)) is None:
            index = value.get("output_index")
            slot = _Slot(index if isinstance(index, int) else len(self._slots))
            self._slots[slot.index] = slot
        self._by_id |= dict.fromkeys(filter(None, (string(item.get("id")), string(item.get("call_id")))), slot)
        slot.item = item
        if is_call(item):
            call = proposal(item)
            slot.names.add(call.name)
            slot.copies.add(call.arguments)
            slot.ends_empty |= value["type"] == "response.output_item.done" and call.arguments in ("", "{}")
        return is_call(item)

    def _forward(self, event: bytes, value: Json | None) -> bytes:
        if value is None:
            return event
        kind = string(value.get("type"))
        if kind == "response.output_text.delta":
            self.shown.append(string(value.get("delta")))
        elif kind == "response.output_item.added" and event and (slot := self._slot(value)):
            slot.sent = True
        if event and not self.round:
            self._sequence = count(value.get("sequence_number"))
            return event
        if kind in _OPENINGS and self.round:
            return b""
        self._sequence += 1
        value = value | {"sequence_number": self._sequence}
        if "output_index" in value:
            value["output_index"] = count(value["output_index"]) + self._offset
        if kind in _ENDINGS and self.round:
            # The SDK allows a stream one id. The conversation remembers which one the provider knows.
            response = mapping(value.get("response"))
            usage = summed(self.earlier_usage, response.get("usage"))
            output = self._earlier + objects(response.get("output"))
            value["response"] = response | {"id": self.id, "usage": usage, "output": output}
        return sse.event(value, kind)

    def _finish_sent(self, held: list[tuple[bytes, Json | None]]) -> bytes:
        openings = [value for _, value in held if value and value.get("type") in _OPENINGS]
        out = [self._forward(b"", v | {"response": mapping(v.get("response")) | {"output": []}}) for v in openings]
        about_sent = [(event, v) for event, v in held if v and (slot := self._slot(v)) and slot.sent]
        return b"".join(out + [self._forward(event, value) for event, value in about_sent])

    def _ending(self, reply: dialect.Reply) -> bytes:
        assert isinstance(reply, ResponsesReply)
        sent = [slot.item for slot in self._slots.values() if slot.sent]
        ids = {string(item.get("id")) for item in sent}
        unsent = [item for item in reply.output if is_call(item) or string(item.get("id")) not in ids]
        events = [event for at, item in enumerate(unsent, len(sent)) for event in _item_events(at, item)]
        status = reply.document.get("status")
        ending = f"response.{status}" if f"response.{status}" in _ENDINGS else _ENDINGS[0]
        return b"".join(
            [self._forward(b"", value) for value in [*events, {"type": ending, "response": reply.document}]]
        )

    def _rewrite(self, held: list[tuple[bytes, Json | None]], reply: dialect.Reply) -> bytes:
        return self._finish_sent(held) + self._ending(reply)

    def _close_round(self) -> bytes:
        closing = self._finish_sent(self.held)
        sent = [slot.item for slot in self._slots.values() if slot.sent]
        self._offset += len(sent)
        self._earlier += [item for item in sent if item.get("type") == "message"]
        return closing

    def reply(self) -> ResponsesReply:
        slots = [slot for _, slot in sorted(self._slots.items())]
        calls = [slot for slot in slots if slot.names]
        output = objects(self._response.get("output"))
        if not output or sum(map(is_call, output)) < len(calls):
            output = [_assembled(slot) for slot in slots]
        reply = ResponsesReply(self._response | {"output": output})
        # Where the copies disagree, the judged one is written over all of them.
        reply.changed = len(calls) > len(reply.calls) or any(
            slot.names != {call.name}
            or not _agree(slot.copies | {"".join(slot.pieces)}, call.arguments)
            or (slot.ends_empty and bool(as_object(call.arguments)))
            for slot, call in zip(calls, reply.calls, strict=False)
        )
        return reply

    def play(self, reply: dialect.Reply) -> bytes:
        self.id = self.id or reply.id
        opening: Json = reply.document | {"status": "in_progress", "output": [], "usage": None}
        return self._forward(b"", {"type": "response.created", "response": opening}) + self._ending(reply)


def _agree(copies: set[str], judged: str) -> bool:
    # An item may open with empty arguments, and a server may space its copies differently.
    others = copies - {"", "{}", judged}
    return all(as_object(copy) == (as_object(judged) or None) for copy in others)


def _assembled(slot: _Slot) -> Json:
    if not is_call(slot.item):
        return slot.item
    key = CALLS[slot.item["type"]]
    return slot.item | {key: slot.item.get(key) or "".join(slot.pieces)}


def _item_events(index: int, item: Json) -> Iterator[Json]:
    kind, about = string(item.get("type")), {"item_id": item.get("id"), "output_index": index}
    empty: Json = {CALLS[kind]: ""} if kind in CALLS else {"content": []} if kind == "message" else {}
    yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
    if kind in CALLS:
        arguments = argument_text(item.get(CALLS[kind]))
        yield {"type": _ARGUMENT_EVENTS[kind] + ".delta", **about, "delta": arguments}
        yield {"type": _ARGUMENT_EVENTS[kind] + ".done", **about, CALLS[kind]: arguments}
    for at, part in enumerate(objects(item.get("content")) if kind == "message" else ()):
        about |= {"content_index": at}
        yield {"type": "response.content_part.added", **about, "part": part | {"text": ""}}
        yield {"type": "response.output_text.delta", **about, "delta": string(part.get("text")), "logprobs": []}
        yield {"type": "response.output_text.done", **about, "text": string(part.get("text")), "logprobs": []}
        yield {"type": "response.content_part.done", **about, "part": part}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}
