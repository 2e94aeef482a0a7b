"""What the doors share: a request as a call, and its progress as events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reach_sidecar import limits
from reach_sidecar.events import Caller
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.own_calls import OwnCall, explained
from reach_sidecar.messages import KEY_HEADER, Headers, Result
from reach_sidecar.policy.compiled import RouteEntry
from reach_sidecar.policy.typed import suggest
from reach_sidecar.protocols import sse
from reach_sidecar.protocols.values import Json
from reach_sidecar.refusals import Refusal

HEARTBEAT_SECONDS = 5.0


def no_such_tool(visit: Visit, name: str) -> Refusal:
    message = f"The sidecar has no tool called {name[:100]!r}; {suggest(name[:100], visit.policy.doors)}"
    return Refusal("unmatched", message, "no such tool has a door")


def caller_on(route: RouteEntry, visit: Visit, body: Json) -> Awaitable[Caller]:
    """A route's `identity:` holds at the door too."""
    return replace(visit, route=route).caller(lambda: body)


def _who(caller: Caller) -> Caller:
    return Caller(caller.session, caller.actor, roles=caller.roles)


async def call_of(visit: Visit, name: str, arguments: Any, body: Json) -> OwnCall | None:
    if name not in visit.policy.doors or not (home := visit.policy.home_of(name)):
        return None
    caller = await caller_on(home.route, visit, body)
    own = OwnCall(visit.parts, visit.policy, home, name, arguments, caller)
    behind = [route for route in visit.policy.routes_behind(name) if route.identity not in (None, home.route.identity)]
    found = {route.route.name: await caller_on(route, visit, body) for route in behind}
    own.known_as = {route: _who(there) for route, there in found.items() if _who(there) != _who(caller)}
    if key := visit.request.headers.get(KEY_HEADER):
        own.headers[KEY_HEADER] = key
    return own


async def streamed(visit: Visit, own: OwnCall, event: Callable[[str], bytes], last: Callable[[Result], bytes]) -> None:
    """Answer with events: progress as it comes, and then the result."""
    exchange, news = visit.exchange, asyncio.Queue[bytes](limits.STEPS)

    def progress(message: str) -> None:
        with suppress(asyncio.QueueFull):
            news.put_nowait(event(message))

    async def relay() -> None:
        with suppress(ConnectionError):
            while True:
                message = sse.HEARTBEAT
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        message = await news.get()
                await exchange.write(message)

    def deliver(result: Result) -> Awaitable[None]:
        relaying.cancel()
        unsent = [news.get_nowait() for _ in range(news.qsize())]
        return exchange.finish(b"".join(unsent) + last(explained(own.call, result)))

    exchange.start(Result(), Headers({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}))
    own.progress, relaying = progress, asyncio.create_task(relay())
    try:
        await own.run(deliver)
    finally:
        relaying.cancel()
