"""An MCP server's `tools/list`: where its schemas are learned, and where tools are taken out of view."""

from dataclasses import replace

from reach_sidecar import jsontext
from reach_sidecar.gateway.answering import answer
from reach_sidecar.gateway.context import Visit, descriptions, json_or_none
from reach_sidecar.gateway.execution import Execution, new_call
from reach_sidecar.gateway.mcp_reading import ResponseReader
from reach_sidecar.gateway.sending import Sender
from reach_sidecar.messages import Result
from reach_sidecar.protocols import sse
from reach_sidecar.protocols.dialect import spec_of
from reach_sidecar.protocols.tool_list import describe
from reach_sidecar.protocols.values import Json, mapping, objects, string
from reach_sidecar.turns import Answer, DescribeTool, DropTools, Turn


async def handle(visit: Visit, message: Json) -> None:
    parts, place, exchange = visit.parts, visit.route.places[None], visit.exchange
    call = new_call(parts, place, None, request=visit.request, caller=await visit.caller(lambda: message))
    reader = ResponseReader(message.get("id"), exchange)
    call.transport = Sender(parts, visit.route, None, reader)

    async def deliver(result: Result) -> None:
        if result.refusal or result.body is not reader.response:
            return None if exchange.started else await answer(visit, call, result)
        response = mapping(json_or_none(result.body))
        turn = Turn(call.route, caller=call.caller, observe=call.observe)
        if await _edit(visit, turn, mapping(response.get("result"))):
            if exchange.started:
                return await exchange.finish(sse.event(response, "message"))
            return await exchange.send(replace(result, body=jsontext.dumps(response)))
        return await reader.pass_on(result, exchange)

    await Execution(parts, place, call, visit.policy.wording).run(deliver)


async def _edit(visit: Visit, turn: Turn, listing: Json) -> bool:
    """To plugins the list is a turn with tools and no messages, so they edit it as they edit a model's."""
    route, tools = visit.route, objects(listing.get("tools"))
    by_name: dict[str, Json] = {}
    for tool in tools:
        name, schema = string(tool.get("name")), tool.get("inputSchema")
        visit.parts.mcp_schemas.put((route.route.upstream, name), schema, 256 + len(jsontext.dumps(schema)))
        entry = route.mcp_tools.get(name)
        by_name[entry.tool.name if entry and entry.spec.mcp else name] = tool
    turn.tools = {name: spec_of(tool | {"name": name}, "inputSchema") for name, tool in by_name.items()}
    server_names = {name: string(tool.get("name")) for name, tool in by_name.items()}
    turn.lookup = lambda name: route.places[route.mcp_tools.get(server_names.get(name, name))].view
    changed = False
    asked = await route.places[None].chain(visit.parts.services).edit_request(turn)
    for edit in (*descriptions(route, turn), *(edit for _, edit in asked)):
        if isinstance(edit, DescribeTool) and edit.name in by_name:
            describe(by_name[edit.name], edit)
            changed = True
        elif isinstance(edit, DropTools | Answer):
            for name in edit.names if isinstance(edit, DropTools) else list(by_name):
                changed |= by_name.pop(name, None) is not None
    if changed:
        listing["tools"] = list(by_name.values())
        if "cacheScope" in listing:
            listing["cacheScope"] = "private"
    return changed
