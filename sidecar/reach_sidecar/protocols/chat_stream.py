"""Chat Completions, streamed. Calls are found by their presence, whatever the indexes and the finish reason say."""

from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols import dialect, sse
from reach_sidecar.protocols.chat import CALL_KEYS, ChatReply, filled
from reach_sidecar.protocols.splicing import Stream
from reach_sidecar.protocols.values import Json, as_object, count, mapping, objects, string, summed


class _Choice:
    """One answer being put together from its deltas."""

    def __init__(self) -> None:
        self.deltas: list[Json] = []
        self.calls: list[Json] = []
        self.legacy: Json = {}
        self.finish_reason: Any = None
        # True if an SDK, which joins all pieces at one position, would make other calls of them than we do.
        self.ambiguous = False
        self.released = 0
        self._by_index: dict[int, Json] = {}

    def add_call(self, piece: Json) -> None:
        index, call_id = piece.get("index"), piece.get("id")
        call = self._by_index.get(index) if isinstance(index, int) else self.calls[-1] if self.calls else None
        named = mapping(piece.get("function") or piece.get("custom")).get("name")
        # Some servers put every call at index 0, and one changes the id in mid-call: a new call has a name too.
        if call is None or (named and _opens_another(call, call_id, mapping(piece.get("function")))):
            self.calls.append(call := {})
            if isinstance(index, int):
                self._by_index[index] = call
                self.ambiguous |= index != len(self.calls) - 1
        self.ambiguous |= bool(named) and mapping(call.get("function") or call.get("custom")).get("name") == [named]
        for key, value in piece.items():
            if key in ("function", "custom"):
                _extend(call.setdefault(key, {}), mapping(value))
            elif key != "index" and value:
                call.setdefault(key, value)

    def message(self) -> Json:
        pieces: dict[str, list[Any]] = {}
        for delta in self.deltas:
            for key, value in delta.items():
                if value is not None and key != "role" and key not in CALL_KEYS:
                    pieces.setdefault(key, []).append(value)
        message: Json = {"role": "assistant"} | {key: _joined(values) for key, values in pieces.items()}
        if self.calls:
            message["tool_calls"] = [
                {key: _whole(value) if key in ("function", "custom") else value for key, value in call.items()}
                for call in self.calls
            ]
        if self.legacy:
            message["function_call"] = _whole(self.legacy)
        return message


def _opens_another(call: Json, call_id: Any, function: Json) -> bool:
    """For a piece that has a name. With no id to go by, it does if the call before it is whole."""
    if call_id and call.get("id"):
        return bool(call_id != call["id"])
    so_far = _whole(mapping(call.get("function")))
    text = string(so_far.get("arguments"))
    is_whole = text.rstrip().endswith("}") and (text == "{}" or bool(as_object(text)))
    return is_whole and bool(function.get("arguments") or function.get("name") != so_far.get("name"))


def _extend(function: Json, piece: Json) -> None:
    for key, value in piece.items():
        # A name may come in pieces, or whole in every chunk.
        if value is not None and not (key == "name" and function.get(key) == [value]):
            function.setdefault(key, []).append(jsontext.as_text(value) if key == "arguments" else value)


def _whole(function: Json) -> Json:
    return {key: _joined(values) for key, values in function.items()}


def _joined(values: list[Any]) -> Any:
    if all(isinstance(value, str) for value in values):
        return "".join(values)
    if not all(isinstance(value, list) for value in values):
        return values[-1]
    # Lists such as `reasoning_details` continue an entry by repeating its type and index.
    merged: list[Any] = []
    for entry in (entry for value in values for entry in value):
        last = mapping(merged[-1]) if merged else {}
        if "index" in mapping(entry) and all(last.get(key) == entry.get(key) for key in ("index", "type")):
            grown = {key: string(last.get(key)) + entry[key] for key in ("text", "summary") if string(entry.get(key))}
            merged[-1] = last | {key: value for key, value in entry.items() if value} | grown
        else:
            merged.append(entry)
    return merged


class ChatStream(Stream):
    def __init__(self) -> None:
        self._role_sent: set[int] = set()
        self._head: Json = {}
        super().__init__()

    def _reset(self) -> None:
        super()._reset()
        self._choices: dict[int, _Choice] = {}
        self._usage: Any = None
        self._gap = bool(self.shown)

    def _absorb(self, value: Json) -> bool:
        if not self.id and value.get("id"):
            self.id = string(value["id"])
            self._head = {key: value[key] for key in ("id", "object", "created", "model") if key in value}
        if value.get("usage"):
            self._usage = value["usage"]
        if value.get("error"):
            self.failed = True
        hold = False
        for piece in objects(value.get("choices")):
            index = count(piece.get("index"))
            if (choice := self._choices.get(index)) is None:
                if index < 0:
                    raise Unreadable("a choice of the stream has a negative index")
                choice, self.finished = self._choices.setdefault(index, _Choice()), False
            delta = mapping(piece.get("delta"))
            choice.deltas.append(delta)
            if filled(delta.get("function_call")):
                hold = True
                _extend(choice.legacy, delta["function_call"])
            for call in objects(delta["tool_calls"]) if "tool_calls" in delta else ():
                if call.get("id") or filled(call.get("function")) or filled(call.get("custom")):
                    hold = True
                    choice.add_call(call)
            if piece.get("finish_reason"):
                choice.finish_reason = piece["finish_reason"]
                self.finished = all(other.finish_reason for other in self._choices.values())
        return hold

    def _forward(self, event: bytes, value: Json | None) -> bytes:
        if value is None:
            return event
        for piece in objects(value.get("choices")):
            index, delta = count(piece.get("index")), mapping(piece.get("delta"))
            if "role" in delta:
                if self.round and index in self._role_sent:
                    del delta["role"]  # The SDK would join the two into "assistantassistant".
                self._role_sent.add(index)
            if (text := delta.get("content")) and isinstance(text, str) and not index:
                if self._gap:
                    # In a copy: the model's own words, which go back to it, have no gap.
                    text = "\n\n" + text
                    piece["delta"] = delta | {"content": text}
                    self._gap = False
                self.shown.append(text)
        if not self.round:
            return event or sse.event(value)
        if value.get("usage"):
            value = value | {"usage": summed(self.earlier_usage, value["usage"])}
        return sse.event(value | {"id": self.id} if value.get("id") else value)

    def _chunk(self, index: int, delta: Json, finish_reason: Any = None) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        return self._forward(b"", self._head | {"choices": [choice]})

    def _calls_chunk(self, choice: Json, released: int = 0) -> bytes:
        message = choice["message"]
        delta: Json = {key: message[key] for key in CALL_KEYS if key in message}
        if "tool_calls" in delta:
            calls = [{"index": at, "type": "function"} | call for at, call in enumerate(delta["tool_calls"])]
            delta["tool_calls"] = calls[released:]
        return self._chunk(choice["index"], delta) if delta else b""

    def _rewrite(self, held: list[tuple[bytes, Json | None]], reply: dialect.Reply) -> bytes:
        assert isinstance(reply, ChatReply)
        before, after = [], []
        for event, value in held:
            pieces = objects(mapping(value).get("choices"))
            if value is None or not pieces:
                after.append((event, value))
                continue
            for piece in pieces:
                delta = mapping(piece.get("delta"))
                piece |= {"delta": {k: v for k, v in delta.items() if k not in CALL_KEYS}, "finish_reason": None}
            if value.get("usage"):
                after.append((b"", value | {"choices": []}))
            if any(any(piece["delta"].values()) for piece in pieces):
                before.append(self._forward(b"", {key: item for key, item in value.items() if key != "usage"}))
        for choice in reply.choices:
            assembled = self._choices[choice["index"]]
            if reply.ending and (assembled.calls or assembled.legacy):
                self._gap = bool(self.shown)
                before.append(self._chunk(choice["index"], {"content": reply.ending}))
            before.append(self._calls_chunk(choice, assembled.released))
            before.append(self._chunk(choice["index"], {}, choice["finish_reason"] or "tool_calls"))
        return b"".join(before + [self._forward(event, value) for event, value in after])

    def release(self, reply: dialect.Reply) -> bytes:
        events = super().release(reply)
        for choice in self._choices.values():
            choice.released = len(choice.calls)
        return events

    def _close_round(self) -> bytes:
        return b""

    def reply(self) -> ChatReply:
        choices = [
            {"index": index, "message": choice.message(), "finish_reason": choice.finish_reason}
            for index, choice in sorted(self._choices.items())
        ]
        reply = ChatReply({"id": self.id, "choices": choices, "usage": self._usage})
        reply.ambiguous = any(choice.ambiguous for choice in self._choices.values())
        return reply

    def play(self, reply: dialect.Reply) -> bytes:
        document, choice = reply.document, reply.document["choices"][0]
        self.id = self.id or reply.id
        self._head = self._head or {key: document[key] for key in ("id", "created", "model")}
        self._head["object"] = "chat.completion.chunk"
        last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        return (
            self._chunk(0, {"role": "assistant", "content": reply.text()})
            + self._calls_chunk(choice)
            + self._forward(b"", self._head | {"choices": [last], "usage": document["usage"]})
            + b"data: [DONE]\n\n"
        )
