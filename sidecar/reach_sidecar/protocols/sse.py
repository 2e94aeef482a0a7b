"""Server-sent events, framed on bytes. Each event keeps the bytes it came as."""

import re
from typing import Any

from reach_sidecar import jsontext, limits
from reach_sidecar.limits import TooLarge, Unreadable

# One comment line and no blank line, which after an `id:` would crash the OpenAI SDK.
HEARTBEAT = b": reach\n"
_END = re.compile(rb"(?:\r\n|\r(?!\n)|\n)(?:\r\n|\r|\n)")
_COMMENTS = re.compile(rb"(?::[^\r\n]*+(?:\r\n|\r(?=[^\n])|\n))++")
# In one chunk, which only decompression makes so large.
MAX_EVENTS = 250_000
_BOM = b"\xef\xbb\xbf"


class Framer:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._started = self._past_first = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that are now whole. Comment lines between events come out at once, to keep clients waiting."""
        buffer = self._buffer
        if not self._started and (first := chunk.lstrip(_BOM + b" \t\r\n")[:1]):
            self._started = True
            if first in b"{[":
                raise Unreadable("it is labelled as an event stream, but holds JSON")
        if not buffer and chunk.find(b"\n\n") == len(chunk) - 2 > 0 and b"\r" not in chunk:
            return [self._checked(chunk)]
        searched = max(0, len(buffer) - 3)
        buffer += chunk
        events, start = [], 0
        for end in _END.finditer(buffer, searched):
            events.append(self._checked(bytes(buffer[start : end.end()])))
            start = end.end()
            if len(events) > MAX_EVENTS:
                raise limits.TooMany(MAX_EVENTS, "events at once")
        if b"\n" in chunk and (comments := _COMMENTS.fullmatch(buffer, start)):
            events.append(self._checked(comments[0]))
            start = len(buffer)
        del buffer[:start]
        if len(buffer) > limits.BODY_BYTES:
            raise TooLarge("one event of the stream")
        return events

    def rest(self) -> bytes:
        """What the stream ended on without a blank line. Some clients take it for an event."""
        rest, self._buffer = bytes(self._buffer), bytearray()
        return self._checked(rest)

    def _checked(self, event: bytes) -> bytes:
        if self._past_first and event[:3] == _BOM:
            # We would read an event that clients pass over.
            raise Unreadable("it has a byte order mark after its start")
        self._past_first = True
        return event


def data_of(event: bytes) -> bytes | None:
    if event.startswith(b"data: ") and event.find(b"\n") == len(event) - 2 and b"\r" not in event:
        return event[6:-2]
    lines = [line[5:].removeprefix(b" ") for line in event.removeprefix(_BOM).splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def name_of(event: bytes) -> str:
    names = [line[6:].removeprefix(b" ") for line in event.splitlines() if line.startswith(b"event:")]
    return names[-1].decode(errors="replace") if names else ""


def json_of(data: bytes) -> dict[str, Any] | None:
    """None for data that no SDK would take for an object either."""
    try:
        value = jsontext.loads(data)
    except TooLarge:
        raise
    except Unreadable:
        if data.lstrip()[:1] == b"{" and data.rstrip()[-1:] == b"}" and b'"' in data:
            # A client that forgives bad bytes or deep nesting could still find a call in it.
            raise Unreadable("an event of the stream is not valid JSON") from None
        return None
    return value if isinstance(value, dict) else None


def event(value: Any, name: str | None = None) -> bytes:
    head = b"event: %b\n" % re.sub(r"[\r\n]", "", name).encode(errors="replace") if name else b""
    return head + b"data: " + jsontext.dumps(value) + b"\n\n"
