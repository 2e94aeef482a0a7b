"""Requests to the sidecar itself, under `/_reach/`: a call of one of its tools, over HTTP or MCP."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import count
from typing import Any
from urllib.parse import unquote

from reach_sidecar import limits
from reach_sidecar.calls import Call
from reach_sidecar.declared import Route, Tool
from reach_sidecar.events import Caller
from reach_sidecar.gateway.answering import answer, refuse
from reach_sidecar.gateway.context import Visit, json_in
from reach_sidecar.gateway.execution import refusal_for
from reach_sidecar.gateway.own_calls import OwnCall, explained
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import KEY_HEADER, USED_HEADER, Headers, Result
from reach_sidecar.policy.compiled import RouteEntry
from reach_sidecar.policy.typed import suggest
from reach_sidecar.protocols import mcp, sse
from reach_sidecar.protocols.values import Json, mapping
from reach_sidecar.refusals import Refusal, success
from reach_sidecar.turns import DropTools, ToolSpec, Turn

HEARTBEAT_SECONDS = 5.0
_LISTING = Route("_reach", "mcp")
_NO_DOOR = "there is no such door; use POST /_reach/tools/{name} or POST /_reach/mcp"


async def handle(visit: Visit) -> None:
    request = visit.request
    door, _, rest = request.target.partition("?")[0].rstrip("/").partition("/")
    if door == "mcp" and request.method != "POST":
        return await visit.exchange.send(Result(status=405, headers=Headers({"Allow": "POST"})))
    handler = visit.parts.services.doors.get((request.method, door))
    if not handler and (request.method != "POST" or door not in ("tools", "mcp")):
        return await refuse(visit, Refusal("unmatched", f"Not carried out: {_NO_DOOR}.", _NO_DOOR))
    try:
        body = await json_in(request.headers, await visit.exchange.read() or b"{}")
        if not isinstance(body, dict):
            raise Unreadable("it is not a JSON object")
    except Unreadable as error:
        if door == "mcp":
            return await visit.exchange.send(
                Result.of(mcp.error(None, -32700, f"The request is unusable: {error}."), 400)
            )
        return await refuse(visit, refusal_for(error, "The request's body", "invalid_arguments"))
    if handler:
        result = await handler(unquote(rest), await visit.caller(lambda: body), body)
        return await _reply(visit, Call(None, _LISTING), result)
    return await (_mcp(visit, body) if door == "mcp" else _http(visit, unquote(rest), body))


def _no_such_tool(visit: Visit, name: str) -> Refusal:
    message = f"The sidecar has no tool called {name[:100]!r}; {suggest(name[:100], visit.policy.doors)}"
    return Refusal("unmatched", message, "no such tool has a door")


def _caller_on(route: RouteEntry, visit: Visit, body: Json) -> Awaitable[Caller]:
    """A route's `identity:` holds at the door too."""
    return replace(visit, route=route).caller(lambda: body)


def _who(caller: Caller) -> Caller:
    return Caller(caller.session, caller.actor, roles=caller.roles)


async def _call_of(visit: Visit, name: str, arguments: Any, body: Json) -> OwnCall | None:
    if name not in visit.policy.doors or not (home := visit.policy.home_of(name)):
        return None
    caller = await _caller_on(home.route, visit, body)
    own = OwnCall(visit.parts, visit.policy, home, name, arguments, caller)
    behind = [route for route in visit.policy.routes_behind(name) if route.identity not in (None, home.route.identity)]
    found = {route.route.name: await _caller_on(route, visit, body) for route in behind}
    own.known_as = {route: _who(there) for route, there in found.items() if _who(there) != _who(caller)}
    if key := visit.request.headers.get(KEY_HEADER):
        own.headers[KEY_HEADER] = key
    return own


async def _http(visit: Visit, name: str, arguments: Json) -> None:
    if not (own := await _call_of(visit, name, arguments, arguments)):
        return await refuse(visit, _no_such_tool(visit, name))
    call, wording = own.call, visit.policy.wording
    if "text/event-stream" not in visit.request.headers.get("Accept", ""):
        return await own.run(lambda result: _reply(visit, call, explained(call, result)))

    def last(result: Result) -> bytes:
        return sse.event(
            wording.envelope(result.refusal, call.id) if result.refusal else success(result.value()), "result"
        )

    return await _streamed(visit, own, lambda message: sse.event({"message": message}, "progress"), last)


async def _reply(visit: Visit, call: Call, result: Result) -> None:
    if not result.refusal:
        reply = Result.of(success(result.value()), 202 if result.unfinished else 200)
        reply.headers.update({USED_HEADER: used} if (used := result.headers.get(USED_HEADER)) else {})
        result = replace(reply, code=result.code)
    home = visit.policy.home_of(call.name) if call.name else None
    await answer(visit, call, result, home.refusal_status if home else None)


async def _streamed(visit: Visit, own: OwnCall, event: Callable[[str], bytes], last: Callable[[Result], bytes]) -> None:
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


async def _mcp(visit: Visit, message: Json) -> None:
    method, request_id, params = message.get("method"), message.get("id"), mapping(message.get("params"))
    if request_id is None or method is None:
        return await visit.exchange.send(Result(status=202))
    if method == "tools/call":
        return await _mcp_call(visit, message)
    if method == "tools/list":
        found: Json | None = mcp.listing(await _listed(visit, message))
    else:
        found = mcp.about_us(str(method), params, version("agent-reach-sidecar"))
    response = mcp.error(request_id, -32601, "Method not found") if found is None else mcp.response(request_id, found)
    return await visit.exchange.send(Result.of(response))


async def _listed(visit: Visit, message: Json) -> list[Tool]:
    """To plugins the list is a turn with tools and no messages, so each tool's route edits it as it would a model's."""
    policy, found = visit.policy, []
    for name, route in policy.routes.items():
        tools = [entry.tool for entry in policy.doors.values() if entry.tool.route == name]
        if not tools:
            continue
        chain = route.places[None].chain(visit.parts.services)
        specs = {tool.name: ToolSpec.of(tool) for tool in tools}
        turn = Turn(_LISTING, (), specs, caller=await _caller_on(route, visit, message), observe=chain.observe)
        turn.lookup = lambda name: home.view if (home := policy.home_of(name)) else (None, {})
        edits = [edit for _, edit in await chain.edit_request(turn) if isinstance(edit, DropTools)]
        found += [tool for tool in tools if not any(tool.name in edit.names for edit in edits)]
    return found


async def _mcp_call(visit: Visit, message: Json) -> None:
    request_id, name, wording = message["id"], mcp.name_of(message), visit.policy.wording
    if not (own := await _call_of(visit, name, mcp.arguments_of(message), message)):
        return await visit.exchange.send(Result.of(mcp.error(request_id, -32602, _no_such_tool(visit, name).message)))
    call, token = own.call, mapping(mapping(message["params"]).get("_meta")).get("progressToken")

    def response(result: Result) -> Json:
        if result.refusal:
            return mcp.error_result(request_id, wording.envelope(result.refusal, call.id))
        return mcp.tool_result(request_id, success(result.value()))

    if token is None:
        return await own.run(lambda result: visit.exchange.send(Result.of(response(explained(call, result)))))
    steps = count(1)
    return await _streamed(
        visit,
        own,
        lambda text: sse.event(mcp.progress(token, next(steps), text), "message"),
        lambda result: sse.event(response(result), "message"),
    )
