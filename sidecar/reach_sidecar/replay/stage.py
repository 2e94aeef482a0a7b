"""The real engine and plugins with temporary state, put together with a stand-in where their client would be."""

import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from reach_sidecar.calls import Call, Send
from reach_sidecar.catalogue import Catalogue, Plugin
from reach_sidecar.clock import Clock
from reach_sidecar.events import Event
from reach_sidecar.gateway.engine import RunningEngine
from reach_sidecar.gateway.front import Gateway
from reach_sidecar.gateway.routing import Router
from reach_sidecar.hookspecs import hookimpl
from reach_sidecar.journal import FileJournal
from reach_sidecar.messages import Request, Result
from reach_sidecar.net.ca import Authority
from reach_sidecar.net.listener import Listener, bind
from reach_sidecar.net.upstream import Upstream
from reach_sidecar.policy.compiled import Policy
from reach_sidecar.policy.load import load, read_file
from reach_sidecar.policy.spec import IdentitySpec, SourceSpec
from reach_sidecar.refusals import Refusal
from reach_sidecar.replay.fence import fence, gate
from reach_sidecar.services import Services
from reach_sidecar.state import StateFolder
from reach_sidecar.store.sqlite import SqliteStore

Respond = Callable[[Request], Awaitable[Result]]
# Marks the replay's own requests, and has a secret as its value, since others can reach the port.
MARK = "X-Replay"
IDENTITY = {"session": "Reach-Session", "actor": "Reach-Actor", "roles": "Reach-Roles"}
DECIDING = {"edit_request", "judge", "wrap", "serve", "edit_result"}
_LOADING = {"wanted", "declare", "check"}
_NOWHERE = Refusal("unavailable", "A replay sends nothing.", "a replay sends nothing")


class StandIn:
    """Both the engine's only way out, and the innermost plugin of every chain. It has no means to dial."""

    kind = "guard"
    rank = {"judge": -(10**6), "wrap": 10**6}
    default = True

    def __init__(self) -> None:
        self.mark = secrets.token_hex(16)
        # For the request under way: what answers it, what answers served tools, and what it led to.
        self.respond: Respond | None = None
        self.result_of: Callable[[Call], Result] = lambda call: Result.of({})
        self.calls: list[Call] = []
        self.events: list[Event] = []

    async def send(self, request: Request, *how: Any) -> Result:
        ours = request.headers.get(MARK) == self.mark
        return await self.respond(request) if ours and self.respond else Result.refusing(_NOWHERE)

    def close(self) -> None:
        self.respond = None

    @hookimpl
    def judge(self, call: Call) -> None:
        if call.stage == "executing" and not call.own:
            self.calls.append(call)

    @hookimpl
    async def wrap(self, call: Call, send: Send) -> Result:
        if call.errand is None:
            return await send(call)
        return Result.of({}) if call.own else self.result_of(call)

    @hookimpl
    def observe(self, event: Event) -> None:
        if not event.shadow:
            self.events.append(event)


class SkippingClock(Clock):
    skipped = 0.0

    def now(self) -> float:
        return super().now() + self.skipped

    def monotonic(self) -> float:
        return super().monotonic() + self.skipped


def _disarmed(plugin: Plugin) -> Plugin:
    """One that carries out tools, lends access or only watches is still read from the policy, but never runs."""
    if not plugin.in_replay or plugin.grants or "declare" in plugin.hooks or DECIDING.isdisjoint(plugin.hooks):
        return replace(plugin, hooks={name: hook for name, hook in plugin.hooks.items() if name in _LOADING})
    return plugin


def load_policy(path: Path, installed: Catalogue, stand_in: StandIn) -> Policy:
    """Raises `PolicyError`."""
    plugins = {name: _disarmed(plugin) for name, plugin in installed.items()}
    policy = load(read_file(path), path, Catalogue(plugins | Catalogue.of({"(replay)": stand_in})))
    identity = IdentitySpec(**cast(Any, {fact: SourceSpec(header=name) for fact, name in IDENTITY.items()}))
    for route in (*policy.routes.values(), policy.elsewhere):
        route.proxy, route.identity = None, identity
    return policy


@dataclass
class Stage:
    policy: Policy
    stand_in: StandIn
    services: Services
    clock: SkippingClock
    url: str
    client: Upstream

    async def ask(self, request: Request) -> Result:
        with gate():
            result = await self.client.send(request, None, None, "write")
            await result.read()
        return result


@asynccontextmanager
async def staged(policy: Policy, stand_in: StandIn) -> AsyncIterator[Stage]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-replay-")))
        stack.enter_context(fence(folder))
        clock, journal = SkippingClock(), FileJournal(folder / "audit.jsonl")
        stack.push_async_callback(journal.close)
        store = SqliteStore(folder / "store.db", clock.now)
        stack.push_async_callback(store.close)
        services = Services(store, journal, secrets.token_bytes(32), clock)
        services.engine = engine = RunningEngine(lambda: policy, services, lambda origin: None)
        # The engine's client is taken from it, and becomes the agent's.
        client, engine.parts = engine.parts.upstream, replace(engine.parts, upstream=cast(Upstream, stand_in))
        stack.push_async_callback(engine.close)
        for plugin in policy.catalogue.values():
            if "lifespan" in plugin.hooks:
                await stack.enter_async_context(asynccontextmanager(plugin.ask)("lifespan", services=services))
        stack.push_async_callback(services.wind_down, 1)
        port = stack.enter_context(bind(("127.0.0.1", 0)))
        host, number = port.getsockname()
        authority = Authority(StateFolder(folder / "state"))
        listener = Listener([port], _NoTunnels(engine, Router(host, number)), authority, services.metrics)
        stack.push_async_callback(listener.drain, 1)
        stack.callback(client.close)
        yield Stage(policy, stand_in, services, clock, f"http://{host}:{number}", client)


class _NoTunnels(Gateway):
    async def tunnel(self, host: str, port: int) -> None:
        return None

    def lets_pass(self, server: str | None, call: Call | None = None) -> bool:
        return False
