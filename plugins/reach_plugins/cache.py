import asyncio
import re
from contextlib import suppress
from dataclasses import replace

from reach_sidecar import api
from reach_sidecar.api import (
    Broken,
    Call,
    Duration,
    Lru,
    Result,
    Send,
    Services,
    StoreError,
    Tool,
    hookimpl,
    jsontext,
    limits,
    new_id,
)

CAPACITY = 16 * limits.MIB
LARGEST = limits.MIB
UNSURE_SECONDS = 60.0
VERSION_SECONDS = 30 * 86400.0
# Headers that differ between requests and say nothing of who is asking. Any other might.
_PER_REQUEST = re.compile(
    r"(?i)(trace(parent|state)|sentry-trace|b3|date|content-length|idempotency-key|x-(b3|stainless|datadog)-.*"
    r"|(x-)?(amzn-trace|request|correlation)-id)$"
)


class Cache:
    """Answers a repeated read from memory, until it expires or something is written on its route."""

    kind = "optimiser"
    rank = 30
    # Any write clears the route's entries, also one that the plugin is not on for.
    whole_route = True

    class Settings(api.Settings, frozen=True):
        ttl: Duration = Duration(300)

    def __init__(self) -> None:
        self._kept: Lru[str, tuple[float, Result]] = Lru(CAPACITY)
        self._fetching: dict[str, asyncio.Future[Result | None]] = {}
        # By route: a name for its data that every write changes, and how many writes are under way.
        self._versions: dict[str, str] = {}
        self._writing: dict[str, int] = {}
        self._unsure_until: dict[str, float] = {}
        self._clearing: set[str] = set()

    @hookimpl
    def check(self, tool: Tool | None, named: bool) -> str | None:
        if named and tool and tool.effect != "read":
            return f"only reads are cached; give {tool.name} `effect: read`, or take the cache off it"
        if named and tool and tool.uses:
            return f"no write would clear the cache of {tool.name}; put the cache on the tools that it uses"
        return None

    @hookimpl
    def applies(self, tool: Tool | None) -> bool:
        return not (tool and tool.uses)

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Settings | None, services: Services) -> Result:
        if _may_write(call):
            return await self._write(call, send, services)
        route = call.route.name
        ambiguous = call.link is not None and call.link.ambiguous and call.caller.actor is None
        if not (settings and call.is_read) or call.own or ambiguous or self._writing.get(route):
            return await send(call)
        if services.clock.monotonic() < self._unsure_until.get(route, 0):
            return await send(call)
        if (version := await self._version(route, services)) is None:
            return await send(call)
        key, now = _key(call, version), services.clock.monotonic
        stored_at, found = self._kept.get(key) or (0, None)
        if found and now() - stored_at >= settings.ttl:
            found = None
        if found and settings.mode == "shadow":
            call.report("verdict", "cached", plugin="cache", code="cached", shadow=True)
            return await send(call)
        while not found and settings.mode == "enforce" and (fetching := self._fetching.get(key)):
            await asyncio.wait([fetching])
            # If its caller left, one of those who waited takes over.
            if not fetching.cancelled() and not (found := fetching.result()):
                break
        if not found:
            return await self._fetch(call, send, key, now())
        return found if found.refusal else replace(found, headers=found.headers.copy(), plugin="cache", code="cached")

    async def _fetch(self, call: Call, send: Send, key: str, now: float) -> Result:
        shared: Result | None = None
        self._fetching[key] = waiting = asyncio.get_running_loop().create_future()
        try:
            result = await send(call)
            with suppress(Broken):  # The agent meets the break itself, when it reads on.
                if not result.is_event_stream and await result.read(LARGEST) and len(result.body) <= LARGEST:
                    shared = replace(result, headers=result.headers.copy())
                    shared.headers.popall("Set-Cookie", None)
            if shared and shared.status == 200 and not (shared.failed or shared.refused):
                self._kept.put(key, (now, shared), len(shared.body) + 2048)
            # An MCP server's request for more input is for its own caller to answer.
            waiting.set_result(None if result.refused and not result.failed else shared)
            return result
        finally:
            waiting.cancel()
            if self._fetching.get(key) is waiting:
                del self._fetching[key]

    async def _version(self, route: str, services: Services) -> str | None:
        """None if another replica may have written unseen."""
        if not services.store.shared:
            return self._versions.get(route, "")
        with suppress(StoreError):
            if services.store.up:
                [version] = await services.store.peek([f"cache:{route}"], str)
                return self._versions.get(route, "") + (version or "")
        self._versions[route] = new_id()
        return None

    async def _write(self, call: Call, send: Send, services: Services) -> Result:
        route, result = call.route.name, None

        def ended(_: object = None) -> None:
            self._writing[route] -= 1
            self._clear(route, services)

        self._writing[route] = self._writing.get(route, 0) + 1
        self._clear(route, services)
        try:
            result = await send(call)
        finally:
            if result and result.later:
                result.later.add_done_callback(ended)
            else:
                ended()
                if result is None or result.delivery == "unknown":
                    # We have lost sight of it, and the service may yet commit it.
                    self._unsure_until[route] = services.clock.monotonic() + UNSURE_SECONDS
        if services.store.shared and services.store.up:
            await asyncio.wait([services.store.update(lambda rows: None)])  # Other replicas now see the new version.
        return result

    def _clear(self, route: str, services: Services) -> None:
        self._versions[route] = version = new_id()

        async def again() -> None:
            await services.clock.sleep(0.25)
            self._clearing.discard(route)
            self._clear(route, services)

        def retry_if_lost(done: asyncio.Future[None]) -> None:
            if not done.cancelled() and done.exception() and route not in self._clearing:
                self._clearing.add(route)
                services.spawn(again())

        if services.store.shared:
            put = services.store.update(lambda rows: rows.put(f"cache:{route}", version, VERSION_SECONDS))
            put.add_done_callback(retry_if_lost)


def _may_write(call: Call) -> bool:
    if call.tool and call.tool.effect:
        return call.is_write
    if call.route.kind == "mcp":
        return call.name is not None
    # A turn is a POST, but writes nothing.
    return not call.turn and call.request is not None and call.request.method not in api.SAFE_METHODS


def _key(call: Call, version: str) -> str:
    request = call.request
    assert request
    headers = sorted((name.lower(), value) for name, value in request.headers.items() if not _PER_REQUEST.match(name))
    # An MCP request's body has an id of its own each time.
    said = call.whole if call.route.kind == "mcp" else request.body
    caller = call.caller
    return jsontext.digest(
        version,
        call.route.upstream,
        call.name,
        request.method,
        request.target,
        said,
        headers,
        caller.actor,
        caller.roles,
    )
