import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from reach_plugins.record.settings import Recording
from reach_sidecar import api
from reach_sidecar.api import Call, Event, Lru, Message, Result, Route, Send, Services, Stream, Tool, Turn, hookimpl

if TYPE_CHECKING:
    from reach_plugins.record.lines import Exchange, Line, Lines
    from reach_plugins.record.redaction import Redactor
    from reach_plugins.record.writing import Writer

BODY_BYTES = api.limits.MIB


class Tap:
    """Keeps a copy of a body as it goes by."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.close = stream, stream.close
        self.seen = bytearray()

    async def read(self) -> bytes:
        chunk = await self._stream.read()
        if len(self.seen) <= BODY_BYTES:
            self.seen += chunk
        return chunk


class Record:
    """Writes conversations and tool requests to a file, redacted, for `reach replay`, `init` and `lint`."""

    kind = "optimiser"
    # Ahead of all others, to see requests before they are mended, and never with credentials.
    rank = 1
    Settings = Recording
    in_replay = False

    def __init__(self) -> None:
        self._writer: Writer | None = None
        self._rules: tuple[Iterable[str], Redactor] | None = None
        # Requests that are being judged. One that is stopped never reaches `wrap`.
        self._judged: Lru[str, Exchange] = Lru(32 * BODY_BYTES)
        self._running: dict[str, Exchange] = {}
        # The route of each turn that has yet to end. A stream tells its tokens only after the agent has its calls.
        self._asked: Lru[str, Route] = Lru(50_000)

    @hookimpl
    def check(self, tool: Tool | None, named: bool) -> str | None:
        return "a conversation is recorded whole; set it at the top level or on a route" if named and tool else None

    @hookimpl
    def applies(self, route: Route, hook: str) -> bool:
        return hook != "edit_request" or route.kind == "mcp"

    @hookimpl
    async def lifespan(self) -> AsyncIterator[None]:
        yield
        if self._writer:
            await asyncio.to_thread(self._writer.close)

    @hookimpl
    def edit_request(self, turn: Turn, settings: Recording | None, services: Services) -> None:
        if settings:
            # The engine goes on to edit the server's schemas in place.
            tools = msgspec.json.decode(api.jsontext.dumps(turn.tools), type=dict[str, api.ToolSpec])
            listed = Turn(turn.route, tools=tools)
            self._put(settings, turn.route, services, 0, lambda lines, redactor: lines.tools(listed, redactor))

    @hookimpl
    def replied(
        self, turn: Turn, rounds: Sequence[Message], reply: Message, settings: Recording, services: Services
    ) -> None:
        self._asked.put(turn.id, turn.route)
        # A message decodes itself when first read, which two threads must not do at once.
        ours, rounds = msgspec.structs.replace(turn, messages=list(map(copy, turn.messages))), list(rounds)
        size = sum(len(message.content) for message in (*ours.messages, *rounds))
        self._put(
            settings, turn.route, services, size, lambda lines, redactor: lines.turn(ours, rounds, reply, redactor)
        )

    @hookimpl
    def judge(self, call: Call, services: Services) -> None:
        if call.stage == "executing" and _is_the_agents(call):
            exchange = _exchange(call, services)
            self._judged.put(call.id, exchange, 4096 + len(exchange.body or b""))

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Recording, services: Services) -> Result:
        if not _is_the_agents(call):
            return await send(call)
        exchange, tap = self._judged.pop(call.id) or _exchange(call, services), None
        if call.request and not isinstance(call.request.body, bytes):
            call.request = replace(call.request, body=(tap := Tap(call.request.body)))
        self._running[call.id] = exchange
        try:
            result = await send(call)
            exchange.status, exchange.code, exchange.failed = result.status, result.code, result.failed
            return result
        finally:
            self._running.pop(call.id, None)
            exchange.left = call.receipt.delivered is False
            if tap:
                exchange.body = bytes(tap.seen) if 0 < len(tap.seen) <= BODY_BYTES else None
            self._put_request(exchange, settings, services)

    @hookimpl
    def observe(self, event: Event, settings: Recording, services: Services) -> None:
        if event.event == "turn" and (route := self._asked.pop(event.id or "")):
            self._put(settings, route, services, 0, lambda lines, redactor: lines.ending(event))
        elif event.status == "repeat" and not event.shadow and (exchange := self._running.get(event.id or "")):
            exchange.repeat = event
        elif event.event == "result" and (exchange := self._judged.pop(event.id or "")):
            exchange.status = (event.details or {}).get("http_status", 0)
            exchange.code, exchange.failed = event.code, True
            self._put_request(exchange, settings, services)

    def _put_request(self, exchange: "Exchange", settings: Recording, services: Services) -> None:
        route, size = exchange.call.route, len(exchange.body or b"")
        self._put(settings, route, services, size, lambda lines, redactor: lines.request(exchange, redactor))

    def _put(
        self,
        settings: Recording,
        route: Route,
        services: Services,
        size: int,
        make: "Callable[[Lines, Redactor], Iterable[Line]]",
    ) -> None:
        from reach_plugins.record.redaction import Redactor
        from reach_plugins.record.writing import Entry, Writer

        secrets = services.engine.secrets()
        if not self._rules or self._rules[0] is not secrets:
            everywhere = {settings, *(found for _, _, found in services.engine.settings(Recording))}
            self._rules = secrets, Redactor(services.key, list(everywhere))
        self._writer = self._writer or Writer()
        self._writer.put(Entry(settings, route, *self._rules, services.clock.now(), size, make))


def _is_the_agents(call: Call) -> bool:
    """False for a request to a model, for MCP's own messages, and for what the sidecar does by itself."""
    return not (call.own or call.parent or call.is_lookup) and (call.name is not None or call.route.kind == "http")


def _exchange(call: Call, services: Services) -> "Exchange":
    from reach_plugins.record.lines import Exchange

    body = call.request.body if call.request else b""
    kept = body if isinstance(body, bytes) and len(body) <= BODY_BYTES else None
    return Exchange(call, call.request, call.arguments, kept, began=services.clock.now())
