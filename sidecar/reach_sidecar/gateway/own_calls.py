"""Calls that the sidecar makes itself. They take the same way through the chain as the agent's."""

import asyncio
from typing import Any

import msgspec

from reach_sidecar.calls import Call
from reach_sidecar.events import Caller
from reach_sidecar.gateway.context import Machinery, Visit
from reach_sidecar.gateway.execution import Execution, decompressed, new_call, refusal_for
from reach_sidecar.gateway.judging import Judged
from reach_sidecar.gateway.mcp_reading import ResponseReader
from reach_sidecar.gateway.sending import Sender
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Broken, Request, Result
from reach_sidecar.net.failures import cut_off
from reach_sidecar.policy.compiled import Policy, RouteEntry
from reach_sidecar.protocols import http_tools, mcp
from reach_sidecar.refusals import Refusal

FETCH_SECONDS = 10.0
# What an agent's request says of its own body or its own delivery, and not of who is asking.
_NOT_BORROWED = ("content-", "idempotency-", "x-idempotency-", "if-", "range", "x-http-method", "x-method-")


async def call_tool(
    parts: Machinery, policy: Policy, name: str, arguments: Any, caller: Caller, behalf: Call | None
) -> Result:
    entry = policy.names.get(name)
    route = entry and policy.routes.get(entry.tool.route or "")
    if not (entry and route):
        return Result.refusing(Refusal("unmatched", f"No tool called {name} runs over a route.", "no such tool"))
    place, upstream = route.places[entry], route.spec.upstream
    call = new_call(parts, place, name, caller)
    call.arguments, call.own = arguments, True
    # The agent's own headers go only back to the route that it sent them to.
    like = behalf.request if behalf and behalf.route.name == route.route.name else None

    def build() -> Request:
        if not entry.spec.http:
            headers, message = mcp.own_call(entry.spec.mcp or name, call.arguments, call.id, like)
            blank = Request("POST", upstream.base, like.target if like else upstream.path, headers)
            schema = parts.mcp_schemas.get((route.route.upstream, entry.spec.mcp or name))
            return mcp.with_arguments(
                blank, message | {"params": message["params"] | {"arguments": {}}}, call.arguments, schema
            )
        request = http_tools.build(entry.spec.http, upstream.base, upstream.prefix, entry.spec.link, call.arguments)
        for key, value in like.headers.items() if like else ():
            if not key.lower().startswith(_NOT_BORROWED):
                request.headers.setdefault(key, value)
        return request

    try:
        call.request, call.whole = build(), {"body": arguments}
    except Unreadable as error:
        return Result.refusing(Refusal("invalid_arguments", f"The request cannot be made: {error}.", str(error)))
    call.transport = Sender(parts, route, place.outcome, None if entry.spec.http else ResponseReader(call.id, None))
    return await _whole_result(Execution(parts, place, call, policy.wording, build))


async def serve_for_model(visit: Visit, item: Judged) -> tuple[str, bool]:
    """Carry out a judged call of a tool that the sidecar offered. Returns what the model reads, and if it failed."""
    call = msgspec.structs.replace(item.call, stage="executing")
    result = await _whole_result(Execution(visit.parts, item.place, call, visit.policy.wording), judged=True)
    if result.refusal:
        return visit.policy.wording.for_model(result.refusal, call.id), True
    return result.body.decode(errors="replace"), result.failed


async def fetch(parts: Machinery, route: RouteEntry, request: Request) -> Result:
    call = Call(None, route.route, request=request)
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            return await _whole(await Sender(parts, route)(call))
    except TimeoutError:
        return cut_off()


async def _whole_result(execution: Execution, *, judged: bool = False) -> Result:
    results = []

    async def keep(result: Result) -> None:
        results.append(await _whole(result))

    await execution.run(keep, judged=judged)
    return results[0]


async def _whole(result: Result) -> Result:
    try:
        return await decompressed(result)
    except Broken:
        return cut_off()
    except Unreadable as error:
        result.close()
        return Result.refusing(refusal_for(error, "The result", "upstream_failed"), None, "answered")
