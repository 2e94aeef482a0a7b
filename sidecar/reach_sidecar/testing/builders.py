"""The values that hooks take, and a real chain to run plugins in, with no network and no waiting."""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.calls import Call, Send
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.chain import Binding, Chain
from reach_sidecar.clock import Clock
from reach_sidecar.declared import Route, Tool
from reach_sidecar.events import Event
from reach_sidecar.messages import Headers, Request, Result
from reach_sidecar.services import Services
from reach_sidecar.settings import Settings
from reach_sidecar.store.sqlite import SqliteStore
from reach_sidecar.turns import Message, ToolSpec, Turn

MODEL = Route("model", "llm", "https://model.invalid")
SERVICE = Route("service", "http", "https://service.invalid")


def a_call(name: str | None = "tool", arguments: Any = None, **fields: Any) -> Call:
    """An executing call, unless `stage="proposed"`. `fields` are those of `Call`."""
    arguments = {} if arguments is None else arguments
    if fields.get("stage") == "proposed":
        usual: dict[str, Any] = {"route": MODEL, "text": jsontext.dumps(arguments).decode()}
    else:
        request = Request.to("POST", f"{SERVICE.upstream}/{name or ''}", body=jsontext.dumps(arguments))
        usual = {"route": SERVICE, "request": request}
    return Call(name, arguments=arguments, **usual | fields)


def a_turn(*messages: Message | str, tools: Mapping[str, Any] | None = None, **fields: Any) -> Turn:
    """Plain text is a user's message. `tools` gives each tool's schema by its name."""
    history = [Message("user", message) if isinstance(message, str) else message for message in messages]
    specs = {name: ToolSpec(name, "", schema) for name, schema in (tools or {}).items()}
    return Turn(fields.pop("route", MODEL), history, specs, **fields)


def a_result(body: Any = b"", status: int = 200, **fields: Any) -> Result:
    """A body that is not bytes is sent as JSON. `fields` are those of `Result`."""
    fields.setdefault("failed", status >= 400)
    if not isinstance(body, bytes):
        fields.setdefault("headers", Headers({"Content-Type": "application/json"}))
    return Result(status=status, body=body if isinstance(body, bytes) else jsontext.dumps(body), **fields)


class ManualClock(Clock):
    """Stands still until `advance` moves it."""

    def __init__(self, start: float = 1_700_000_000) -> None:
        self._start, self._elapsed = start, 0.0
        self._sleepers: dict[asyncio.Future[None], float] = {}

    def now(self) -> float:
        return self._start + self._elapsed

    def monotonic(self) -> float:
        return self._elapsed

    async def sleep(self, seconds: float) -> None:
        if seconds <= 0:
            return await asyncio.sleep(0)
        woken = asyncio.get_running_loop().create_future()
        self._sleepers[woken] = self._elapsed + seconds
        try:
            await woken
        finally:
            self._sleepers.pop(woken, None)

    async def advance(self, seconds: float) -> None:
        """Wake each sleeper at its own time, and let it run on. Work in threads, as the store's is, is not awaited."""
        end = self._elapsed + seconds
        while True:
            for _ in range(20):
                await asyncio.sleep(0)
            first = min(self._sleepers, key=self._sleepers.__getitem__, default=None)
            if first is None or self._sleepers[first] > end:
                break
            self._elapsed = self._sleepers.pop(first)
            if not first.done():
                first.set_result(None)
        self._elapsed = end


@dataclass
class MemoryJournal:
    """Keeps audit lines, parsed. Set `broken` to lose them, as a full disk would."""

    lines: list[dict[str, Any]] = field(default_factory=list)
    broken: bool = False

    def write(self, line: bytes) -> None:
        if not self.broken:
            self.lines.append(json.loads(line))

    async def commit(self, line: bytes) -> bool:
        self.write(line)
        return not self.broken

    def recent(self, after: int = 0) -> tuple[int, list[bytes]]:
        return len(self.lines), [jsontext.dumps(line) for line in self.lines[after:]]


@dataclass
class Rig:
    """`events` are those that the chain's calls and turns reported, and `sent` the calls that went upstream."""

    chain: Chain
    services: Services
    clock: ManualClock
    journal: MemoryJournal
    route: Route
    tool: Tool | None
    send: Send | None
    events: list[Event] = field(default_factory=list)
    sent: list[Call] = field(default_factory=list)

    def call(self, arguments: Any = None, **fields: Any) -> Call:
        """A call of the rig's tool, ready for `chain.judge` and `chain.send`."""
        usual = {"route": self.route, "tool": self.tool, "observe": self._observe, "transport": self._transport}
        return a_call(fields.pop("name", self.tool.name if self.tool else "tool"), arguments, **usual | fields)

    def turn(self, *messages: Message | str, **fields: Any) -> Turn:
        return a_turn(*messages, observe=self._observe, **fields)

    def _observe(self, event: Event) -> None:
        self.events.append(event)
        self.chain.observe(event)

    async def _transport(self, call: Call) -> Result:
        self.sent.append(call)
        return await self.send(call) if self.send else a_result()


@asynccontextmanager
async def a_rig(
    plugins: Mapping[str, object],
    settings: Mapping[str, Settings] | None = None,
    *,
    send: Send | None = None,
    route: Route = SERVICE,
    tool: Tool | None = None,
) -> AsyncIterator[Rig]:
    """Plugin instances and their settings, both by name. `send` stands for the upstream, which otherwise says 200.

    Each `lifespan` runs. There is no `services.engine`: a plugin that needs one is tested with `Sidecar`.
    """
    catalogue, clock, journal = Catalogue.of(plugins), ManualClock(), MemoryJournal()
    bindings = [Binding(plugin, (settings or {}).get(name) or plugin.settings()) for name, plugin in catalogue.items()]
    async with AsyncExitStack() as stack:
        store = SqliteStore(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store.db"), clock.now)
        stack.push_async_callback(store.close)
        services = Services(store, journal, b"k" * 32, clock)
        for plugin in catalogue.values():
            if "lifespan" in plugin.hooks:
                await stack.enter_async_context(asynccontextmanager(plugin.ask)("lifespan", services=services))
        stack.push_async_callback(services.wind_down, 0)
        yield Rig(Chain(bindings, route, tool, services), services, clock, journal, route, tool, send)
