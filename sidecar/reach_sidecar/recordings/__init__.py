"""Reads what the `record` plugin writes: `for entry in read(path)`, one line at a time.

A recording is JSON Lines, in no provider's shape and already redacted. Every line has `"format": 1` and a `type`:

    route    `Route`: a route's name, kind and upstream, before the first line that names it
    tools    `Tools`: a list offered to a model, or listed by an MCP server, before the first line that needs it
    turn     `Turn`: one request to a model, each round as the model wrote it, and the reply that the agent got
    ending   `Ending`: a turn's tokens, which are known only after its line is written
    request  `Request`: one HTTP or MCP request of the agent's, whether or not it is a declared tool
    gap      `Gap`: how many entries were lost here, because the disk was too slow or failed

The classes below give each line's keys. A key at its default may be left out, and unknown keys and types are passed
over. `route` and `tools` lines come again after a restart. A line that a crash cut short is passed over.

A redacted value is `redacted-` and 12 hex digits, with `@redacted.invalid` after it for an e-mail address. One that was
all digits is 15 digits that begin with 990099, and a number stays a number. Equal values have equal placeholders.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from reach_sidecar import jsontext, limits
from reach_sidecar.declared import Kind
from reach_sidecar.turns import ToolSpec, Usage

FORMAT = 1
PLACEHOLDER = re.compile(r"redacted-[0-9a-f]{12}|990099[0-9]{9}")
LINE_BYTES = 4 * limits.BODY_BYTES
_BEGINNING = b'{"format":'


class RecordingError(Exception):
    """The message names the file, the line and the cause."""


class Call(msgspec.Struct, frozen=True):
    """A model's call. If what it wrote is not JSON, that is in `text`, and `arguments` is None."""

    id: str
    name: str
    arguments: Any = None
    text: str | None = None


class Message(msgspec.Struct, frozen=True):
    """An assistant message is one whole reply, and a tool message is one result."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    failed: bool = False


class Route(msgspec.Struct, frozen=True, tag="route"):
    name: str
    kind: Kind
    upstream: str


class Tools(msgspec.Struct, frozen=True, tag="tools"):
    """As the agent or the server gave them, before any edit. The kind of `route` says which of the two it was."""

    id: str
    route: str
    tools: tuple[ToolSpec, ...]


class Turn(msgspec.Struct, frozen=True, tag="turn"):
    id: str
    route: str
    session: str
    # What the agent sent. `[start, end]` is a slice of the session's last turn: its whole history, and then its reply.
    messages: tuple[Message | tuple[int, int], ...]
    reply: Message
    # The model's own replies and, between them, the sidecar's answers. None if there was only `reply`, unchanged.
    rounds: tuple[Message, ...] | None = None
    # The id of a `Tools` line.
    tools: str | None = None
    # Tools that the model called although the policy had taken them out of its list.
    hidden: tuple[str, ...] = ()
    model: str = ""
    actor: str | None = None
    roles: tuple[str, ...] = ()
    time: float = 0

    @property
    def written(self) -> tuple[Message, ...]:
        """Every round. It is empty if the sidecar answered in the model's place."""
        return (self.reply,) if self.rounds is None else self.rounds

    @property
    def calls(self) -> list[Call]:
        """Every call that the model wrote, whether or not the agent got it."""
        return [call for message in self.written for call in message.calls]

    def history(self, last: Sequence[Message]) -> list[Message]:
        """All that the agent sent, given the history and the reply of the session's last turn."""
        return [m for part in self.messages for m in ([part] if isinstance(part, Message) else last[slice(*part)])]


class Ending(msgspec.Struct, frozen=True, tag="ending"):
    # The turn's id, and its tokens over all rounds.
    id: str
    usage: Usage
    # The refusal's code, if the sidecar gave one in place of asking the model.
    stopped: str | None = None


class Request(msgspec.Struct, frozen=True, tag="request"):
    """As the agent sent it, before any mend and without credentials."""

    id: str
    route: str
    status: int
    method: str = "POST"
    # Below the route's upstream, as a policy's `http:` has it, and still percent-encoded.
    path: str = ""
    # A name that is given more than once has a list.
    query: dict[str, str | list[str]] = {}
    # `body` holds values for "json" and "form". It is None for "other": a file, a compressed or a very long body.
    body: Any = None
    encoding: Literal["json", "form", "text", "other"] | None = None
    # For MCP: the server's name for the tool. There is then no `body`.
    mcp: str | None = None
    # The tool that it was taken for, and its arguments. Both are None for an undeclared HTTP request.
    tool: str | None = None
    arguments: Any = None
    # True if it came to one of the sidecar's doors. Only `tool` and `arguments` then say what was asked.
    door: bool = False
    # True if that was the model's own call of a tool that the sidecar offered it. Its turn's line comes after it.
    served: bool = False
    # The arguments that the sidecar mended, with their new values.
    mended: dict[str, Any] = {}
    # The `Reach-Code`, if the sidecar refused it or answered it.
    code: str | None = None
    failed: bool = False
    session: str | None = None
    actor: str | None = None
    roles: tuple[str, ...] = ()
    # The id of the model's call that it carries out, if the sidecar linked the two.
    call_id: str | None = None
    # A placeholder for its `Idempotency-Key`.
    key: str | None = None
    # If it was stopped as a repeat: the id of the first request, and the plugin that stopped it.
    repeat_of: str | None = None
    guard: str | None = None
    # True if its caller had gone before the answer came.
    left: bool = False
    began: float = 0
    time: float = 0


class Gap(msgspec.Struct, frozen=True, tag="gap"):
    lost: int


Entry = Route | Tools | Turn | Request | Gap
_TYPES: dict[str, type[Entry | Ending]] = {kind.__struct_config__.tag: kind for kind in get_args(Entry | Ending)}


def is_recording(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_BEGINNING)) == _BEGINNING


def read(path: Path) -> Iterator[Entry]:
    """The traffic alone, without how turns ended. Raises `RecordingError`."""
    return (entry for _, entry in numbered(path) if not isinstance(entry, Ending))


def numbered(path: Path) -> Iterator[tuple[int, Entry | Ending]]:
    """Every entry, after the number of its line. Raises `RecordingError`."""
    try:
        with path.open("rb") as file:
            yield from _entries(iter(lambda: file.readline(LINE_BYTES), b""), path)
    except OSError as error:
        raise RecordingError(f"{path}: cannot be read: {error.strerror}") from None


def _entries(lines: Iterator[bytes], path: Path) -> Iterator[tuple[int, Entry | Ending]]:
    torn = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = _entry(jsontext.loads(line))
        except limits.Unreadable as error:
            fault = RecordingError(f"{path}:{number}: not a line of a recording: {error}")
            if torn or not _BEGINNING.startswith(line.rstrip()[: len(_BEGINNING)]):
                raise torn or fault from None
            torn = fault
            continue
        except (ValueError, msgspec.ValidationError) as error:
            raise RecordingError(f"{path}:{number}: {error}") from None
        # A writer that takes a file up again begins with a route, so only there can a torn line have one after it.
        if torn and not isinstance(entry, Route):
            raise torn
        torn = None
        if entry:
            yield number, entry


def _entry(value: Any) -> Entry | Ending | None:
    version = value.get("format") if isinstance(value, dict) else None
    if not isinstance(version, int):
        raise ValueError("not a line of a recording: it has no `format`; the `record` plugin writes recordings")
    if version != FORMAT:
        raise ValueError(f"the recording has format {version}, and this version reads format {FORMAT}; upgrade reach")
    kind = _TYPES.get(str(value.get("type")))
    return msgspec.convert(value, kind) if kind else None
