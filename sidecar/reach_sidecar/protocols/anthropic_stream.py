"""Anthropic Messages, streamed."""

from collections.abc import Iterator

from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols import dialect, sse
from reach_sidecar.protocols.anthropic import AnthropicReply
from reach_sidecar.protocols.splicing import Stream
from reach_sidecar.protocols.values import Json, argument_text, count, mapping, objects, string, summed

# For each kind of delta: the block's field that it adds to, and its own field that holds the piece.
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("input", "partial_json"),
}


class AnthropicStream(Stream):
    def __init__(self) -> None:
        # How many blocks the agent has from earlier rounds.
        self._offset = 0
        super().__init__()

    def _reset(self) -> None:
        super()._reset()
        self._message: Json = {}
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}
        # The blocks of this round that the agent has begun to receive.
        self._sent: set[int] = set()
        # The SDK finds a block by its position. Where that is not its index, it would give one call another's input.
        self._opened = self._opened_for_agent = 0
        self._ambiguous = False

    def _absorb(self, value: Json) -> bool:
        kind, index = value.get("type"), count(value.get("index"))
        if kind is None and any(isinstance(value.get(key), dict) for key in ("message", "content_block", "delta")):
            raise Unreadable("an event of the stream does not give its type")
        if kind == "content_block_delta" and index in self._blocks:
            block, pieces = self._blocks[index]
            delta = mapping(value.get("delta"))
            if fields := _DELTAS.get(string(delta.get("type"))):
                pieces.setdefault(fields[0], []).append(string(delta.get(fields[1])))
            elif "citation" in delta:
                block["citations"] = [*objects(block.get("citations")), delta["citation"]]
            return block.get("type") == "tool_use"
        if kind == "content_block_start":
            if self._blocks.get(index, ({}, {}))[0].get("type") == "tool_use":
                raise Unreadable("two blocks of the stream have one index")
            block = dict(mapping(value.get("content_block")))
            self._blocks[index] = (block, {})
            self._ambiguous |= index != self._opened
            self._opened += 1
            return block.get("type") == "tool_use"
        if kind == "message_start":
            if self._blocks:
                raise Unreadable("the stream begins a second message")
            self._message = dict(mapping(value.get("message")))
            self.id = self.id or string(self._message.get("id"))
            # A call made by the provider's own code comes whole, inside this event.
            self._blocks = {at: (block, {}) for at, block in enumerate(objects(self._message.get("content")))}
            self._opened = len(self._blocks)
            return any(block.get("type") == "tool_use" for block, _ in self._blocks.values())
        if kind == "message_delta":
            usage = {key: item for key, item in mapping(value.get("usage")).items() if item is not None}
            self._message |= mapping(value.get("delta")) | {"usage": mapping(self._message.get("usage")) | usage}
            self.finished = bool(self._message.get("stop_reason"))
        elif kind == "message_stop":
            self.finished = self.ended = True
        elif kind == "error":
            self.failed = True
        self._ambiguous |= kind == "content_block_delta"
        return False

    def _forward(self, event: bytes, value: Json | None) -> bytes:
        if value is None:
            return event
        kind = value.get("type")
        if kind == "content_block_delta":
            if text := string(mapping(value.get("delta")).get("text")):
                self.shown.append(text)
        elif kind == "content_block_start":
            self._sent.add(count(value.get("index")))
            self._opened_for_agent += 1
        elif kind == "message_start" and not self.round:
            self._opened_for_agent = len(objects(mapping(value.get("message")).get("content")))
            self._sent = set(range(self._opened_for_agent))
        if self.round:
            if kind == "message_start":
                return b""
            if kind == "message_delta":
                value = value | {"usage": summed(self.earlier_usage, self._message.get("usage"))}
            if "index" in value:
                value = value | {"index": count(value["index"]) + self._offset}
        return event if event and not self.round else sse.event(value, string(kind))

    def _block_events(self, blocks: list[Json], first: int) -> Iterator[Json]:
        for index, block in enumerate(blocks, first):
            deltas = [(kind, *fields) for kind, fields in _DELTAS.items() if fields[0] in block]
            empty = {field: {} if field == "input" else "" for _, field, _ in deltas}
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            for kind, field, key in deltas:
                delta = {"type": kind, key: argument_text(block[field])}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}

    def _ending(self, reply: dialect.Reply, first: int) -> bytes:
        assert isinstance(reply, AnthropicReply)
        delta = {key: reply.document.get(key) for key in ("stop_reason", "stop_sequence", "container")}
        events = [
            *self._block_events(reply.blocks[first:], self._opened_for_agent),
            {"type": "message_delta", "delta": delta, "usage": reply.document.get("usage") or {"output_tokens": 0}},
            {"type": "message_stop"},
        ]
        return b"".join([self._forward(b"", value) for value in events])

    def _opening(self, message: Json) -> bytes:
        return self._forward(b"", {"type": "message_start", "message": message | {"content": [], "stop_reason": None}})

    def _finish_sent(self, held: list[tuple[bytes, Json | None]]) -> bytes:
        out = [self._opening(self._message) for _, value in held if mapping(value).get("type") == "message_start"]
        return b"".join(out + [self._forward(event, value) for event, value in held if self._goes_on(mapping(value))])

    def _goes_on(self, value: Json) -> bool:
        """Whether an event belongs to a block that the agent has begun to receive, which is never a call."""
        return (
            value.get("type") in ("content_block_delta", "content_block_stop")
            and count(value.get("index")) in self._sent
            and self._blocks.get(count(value.get("index")), ({}, {}))[0].get("type") != "tool_use"
        )

    def _rewrite(self, held: list[tuple[bytes, Json | None]], reply: dialect.Reply) -> bytes:
        self.ended = True
        return self._finish_sent(held) + self._ending(reply, len(self._sent))

    def _close_round(self) -> bytes:
        closing = self._finish_sent(self.held)
        self._offset += self._opened_for_agent
        return closing

    def reply(self) -> AnthropicReply:
        content = []
        for _, (block, pieces) in sorted(self._blocks.items()):
            whole = {field: string(block.get(field)) + "".join(parts) for field, parts in pieces.items()}
            content.append(block | {field: text for field, text in whole.items() if text})
        reply = AnthropicReply(self._message | {"content": content})
        # The SDK skips an event by its name, where we go by its type.
        named = {sse.name_of(event) == value.get("type") for event, value in self.held if value and "index" in value}
        reply.changed = bool(self.held) and (self._ambiguous or len(named) > 1)
        return reply

    def play(self, reply: dialect.Reply) -> bytes:
        self._message = reply.document
        return self._opening(reply.document) + self._ending(reply, 0)
