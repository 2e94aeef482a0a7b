"""Turns and requests as the lines of one file. The format is described in `reach_sidecar.recordings`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from reach_plugins.record.redaction import Redactor
from reach_sidecar.api import (
    KEY_HEADER,
    Call,
    Event,
    Lru,
    Message,
    Proposal,
    Request,
    Route,
    ToolSpec,
    Turn,
    Unreadable,
    jsontext,
)

Line = dict[str, Any]


@dataclass
class Exchange:
    """A request as it came, and how it ended. `body` is None if it was too long to keep."""

    call: Call
    request: Request | None
    arguments: Any
    body: bytes | None = b""
    status: int = 0
    code: str | None = None
    failed: bool = False
    began: float = 0
    # Whether its caller had gone by the end, and the verdict that took it for a repeat.
    left: bool = False
    repeat: Event | None = None


class Lines:
    """Remembers what the file has already, so that it grows only by what is new."""

    def __init__(self) -> None:
        self._written: Lru[tuple[str, ...], bool] = Lru(4096)
        # For each session, a digest of every message of its last turn.
        self._histories: Lru[str, list[int]] = Lru(500_000)

    def _is_new(self, *key: str) -> bool:
        return not self._written.get(key) and self._written.put(key, True)

    def route(self, route: Route, redactor: Redactor) -> Iterator[Line]:
        if self._is_new(route.name, route.kind, route.upstream):
            yield {"type": "route", "name": route.name, "kind": route.kind, "upstream": redactor.text(route.upstream)}

    def tools(self, turn: Turn, redactor: Redactor) -> Iterator[Line]:
        if turn.tools and self._is_new(name := _name_of(turn)):
            tools = [_tool(listed, spec, redactor) for listed, spec in turn.tools.items()]
            yield {"type": "tools", "id": name, "route": turn.route.name, "tools": tools}

    def turn(self, turn: Turn, rounds: Sequence[Message], reply: Message, redactor: Redactor) -> Iterator[Line]:
        yield from self.tools(turn, redactor)
        session, parts = turn.caller.session or turn.id, list[Message | list[int]]()
        last, digests = self._histories.get(session) or [], [_digest(message) for message in turn.messages]
        sent = list(zip(turn.messages, digests, strict=True))
        if last and turn.continues and not any(message.role == "assistant" for message in turn.messages):
            # The provider holds the history, and the agent sent only what is new.
            sent = [(message, digest) for message, digest in sent if message.role != "system" or digest not in last]
            parts, digests = [[0, len(last)]], last + [digest for _, digest in sent]
        places = {digest: at for at, digest in reversed(list(enumerate(last)))}
        for message, digest in sent:
            if parts and isinstance(run := parts[-1], list) and last[run[1] : run[1] + 1] == [digest]:
                run[1] += 1
            else:
                parts.append([places[digest], places[digest] + 1] if digest in places else message)
        self._histories.put(session, [*digests, _digest(reply)], len(digests) + 8)

        def said() -> Line:
            found: Line = {"reply": _message(reply, redactor)}
            if (written := [_message(message, redactor) for message in rounds]) != [found["reply"]]:
                found["rounds"] = written
            return found | {"messages": [p if isinstance(p, list) else _message(p, redactor) for p in parts]}

        lessons, content = redactor.lessons, said()
        yield {
            "type": "turn",
            "id": turn.id,
            "route": turn.route.name,
            "session": redactor.text(session),
            "actor": turn.caller.actor and redactor.text(turn.caller.actor),
            "roles": turn.caller.roles or None,
            "model": redactor.text(turn.model),
            "tools": _name_of(turn) if turn.tools else None,
            "hidden": sorted(turn.dropped & {call.name for message in rounds for call in message.calls}) or None,
        } | (content if redactor.lessons == lessons else said())

    def ending(self, event: Event) -> Iterator[Line]:
        details = event.details or {}
        yield {
            "type": "ending",
            "id": event.id,
            "usage": {kind: details.get(f"{kind}_tokens", 0) for kind in ("input", "output", "cached")},
            "stopped": event.code if event.status == "answered" else None,
        }

    def request(self, exchange: Exchange, redactor: Redactor) -> Iterator[Line]:
        call, lessons = exchange.call, redactor.lessons
        asked = _asked(exchange, redactor)
        session, repeat = call.caller.session, exchange.repeat
        key = exchange.request and exchange.request.headers.get(KEY_HEADER)
        yield {
            "type": "request",
            "id": call.id,
            "route": call.route.name,
            "tool": call.name,
            "status": exchange.status,
            "code": exchange.code,
            "failed": exchange.failed or None,
            "began": round(exchange.began, 3),
            "left": exchange.left or None,
            "key": redactor.placeholder(key) if key else None,
            "repeat_of": repeat and (repeat.details or {}).get("first_id"),
            "guard": repeat and repeat.plugin,
            "session": session and redactor.text(session),
            "actor": call.caller.actor and redactor.text(call.caller.actor),
            "roles": call.caller.roles or None,
            "call_id": call.link.call_id if call.link and not call.link.ambiguous else None,
        } | (asked if redactor.lessons == lessons else _asked(exchange, redactor))


def _name_of(turn: Turn) -> str:
    return jsontext.digest(turn.route.name, list(turn.tools.values()))[:16]


def _tool(name: str, spec: ToolSpec, redactor: Redactor) -> Line:
    found = {
        "name": name,
        "description": redactor.text(spec.description),
        "parameters": redactor.schema(spec.parameters),
    }
    return found | ({} if spec.plain else {"plain": False, "namespace": spec.namespace})


def _arguments(call: Proposal) -> Line:
    if not call.freeform:
        with suppress(Unreadable):
            return {"arguments": jsontext.load_arguments(call.arguments.strip() or "{}")}
    return {"text": call.arguments}


def _digest(message: Message) -> int:
    """SDKs write a call's arguments anew when they send it back, so the values count and not their spelling."""
    calls = [(call.id, call.name, jsontext.dumps(_arguments(call))) for call in message.calls]
    return hash((message.role, message.text, message.call_id, *calls))


def _message(message: Message, redactor: Redactor) -> Line:
    calls = [{"id": call.id, "name": call.name} | redactor.value(_arguments(call)) for call in message.calls]
    found = {"role": message.role, "text": redactor.text(message.text), "calls": calls}
    return {k: v for k, v in (found | {"call_id": message.call_id, "failed": message.failed}).items() if v}


def _asked(exchange: Exchange, redactor: Redactor) -> Line:
    call, request = exchange.call, exchange.request
    found = {"arguments": redactor.value(exchange.arguments)}
    if call.changed and isinstance(call.arguments, dict):
        found["mended"] = redactor.value({name: call.arguments.get(name) for name in sorted(call.changed)})
    if call.errand or request is None:
        return found | {"door": True, "served": call.served or None}
    path, _, query = request.target.partition("?")
    prefix = urlsplit(call.route.upstream).path
    segments = (path[len(prefix) :] if path.lower().startswith(prefix.lower()) else path).split("/")
    found |= {"method": request.method, "query": redactor.value(_form(query)) or None}
    found["path"] = "/".join(_segment(segment, before, redactor) for before, segment in pairwise(["", *segments]))
    encoding, body = _body(exchange.body, request.headers)
    if call.route.kind == "mcp":
        return found | {"mcp": str(body["params"]["name"]) if encoding == "json" and call.name != "?" else call.name}
    return found | {"encoding": encoding, "body": redactor.value(body)}


def _segment(segment: str, before: str, redactor: Redactor) -> str:
    plain = unquote(segment)
    return segment if (redacted := redactor.text(plain, before)) == plain else quote(redacted, safe="@")


def _form(text: str) -> dict[str, Any]:
    return {name: each[0] if len(each) == 1 else each for name, each in parse_qs(text, keep_blank_values=True).items()}


def _body(body: bytes | None, headers: Mapping[str, str]) -> tuple[str | None, Any]:
    if body == b"":
        return None, None
    label = headers.get("Content-Type", "").lower()
    if body and "Content-Encoding" not in headers:
        with suppress(Unreadable):
            return "json", jsontext.load_arguments(body)
        with suppress(UnicodeError):
            if "x-www-form-urlencoded" in label:
                return "form", _form(body.decode())
            if label.startswith("text/plain"):
                return "text", body.decode()
    return "other", None
