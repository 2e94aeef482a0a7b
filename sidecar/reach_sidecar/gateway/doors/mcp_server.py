"""The sidecar's own MCP server. It keeps no session."""

from importlib.metadata import version
from itertools import count

from reach_sidecar.declared import Route, Tool
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.doors.calling import call_of, caller_on, no_such_tool, streamed
from reach_sidecar.gateway.own_calls import explained
from reach_sidecar.messages import Result
from reach_sidecar.protocols import mcp, sse
from reach_sidecar.protocols.values import Json, mapping
from reach_sidecar.refusals import success
from reach_sidecar.turns import DropTools, ToolSpec, Turn

_LISTING = Route("_reach", "mcp")


async def handle(visit: Visit, message: Json) -> None:
    method, request_id, params = message.get("method"), message.get("id"), mapping(message.get("params"))
    if request_id is None or method is None:
        return await visit.exchange.send(Result(status=202))
    if method == "tools/call":
        return await _call(visit, message)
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
        turn = Turn(_LISTING, (), specs, caller=await caller_on(route, visit, message), observe=chain.observe)
        turn.lookup = lambda name: home.view if (home := policy.home_of(name)) else (None, {})
        edits = [edit for _, edit in await chain.edit_request(turn) if isinstance(edit, DropTools)]
        found += [tool for tool in tools if not any(tool.name in edit.names for edit in edits)]
    return found


async def _call(visit: Visit, message: Json) -> None:
    request_id, name, wording = message["id"], mcp.name_of(message), visit.policy.wording
    if not (own := await call_of(visit, name, mcp.arguments_of(message), message)):
        return await visit.exchange.send(Result.of(mcp.error(request_id, -32602, no_such_tool(visit, name).message)))
    call, token = own.call, mapping(mapping(message["params"]).get("_meta")).get("progressToken")

    def response(result: Result) -> Json:
        if result.refusal:
            return mcp.error_result(request_id, wording.envelope(result.refusal, call.id))
        return mcp.tool_result(request_id, success(result.value()))

    if token is None:
        return await own.run(lambda result: visit.exchange.send(Result.of(response(explained(call, result)))))
    steps = count(1)
    return await streamed(
        visit,
        own,
        lambda text: sse.event(mcp.progress(token, next(steps), text), "message"),
        lambda result: sse.event(response(result), "message"),
    )
