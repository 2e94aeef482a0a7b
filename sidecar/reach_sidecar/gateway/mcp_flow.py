"""MCP: each `tools/call` goes through its chain, and everything else is relayed."""

from functools import partial
from typing import Any

from reach_sidecar import jsontext, limits
from reach_sidecar.calls import Call
from reach_sidecar.gateway import http_flow, mcp_lists
from reach_sidecar.gateway.answering import answer, relay, uninspected
from reach_sidecar.gateway.context import Visit, json_in, json_or_none
from reach_sidecar.gateway.execution import Execution, new_call
from reach_sidecar.gateway.mcp_reading import ResponseReader
from reach_sidecar.gateway.sending import Sender
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Headers, Result
from reach_sidecar.protocols import mcp, sse
from reach_sidecar.protocols.values import Json, mapping


async def handle(visit: Visit) -> None:
    request = visit.request
    try:
        if request.method != "POST":
            if visit.exchange.wants_websocket:
                raise Unreadable("it is a WebSocket")
            request.body = await visit.exchange.body()
            return await relay(visit)
        request.body = await visit.exchange.read()
        message = await json_in(request.headers, request.body)
        if isinstance(message, list) and any(map(mcp.is_call, message)):
            raise Unreadable("it is a batch of calls; send them one at a time")
    except Unreadable as error:
        return await uninspected(visit, error)
    if mcp.is_call(message):
        return await _call(visit, message)
    if mapping(message).get("method") == "tools/list":
        return await mcp_lists.handle(visit, message)
    return await relay(visit)


async def _call(visit: Visit, message: Json) -> None:
    parts, route, name = visit.parts, visit.route, mcp.name_of(message)
    entry = route.mcp_tools.get(name)
    place = route.places[entry]
    call = new_call(parts, place, entry.tool.name if entry and entry.spec.mcp else name or "?", request=visit.request)
    call.arguments, call.schema = mcp.arguments_of(message), parts.mcp_schemas.get((route.route.upstream, name))
    call.caller = await visit.caller(lambda: message)
    # The id and `_meta` differ on every try. Answers to the server's questions do not: they make another request.
    call.whole = {
        "body": call.arguments,
        "url": visit.request.origin + visit.request.target,
        "inputs": mapping(message["params"]).get("inputResponses") if name else None,
    }
    reader = ResponseReader(message.get("id"), visit.exchange)
    call.transport = Sender(parts, route, place.outcome, reader)
    deliver = partial(_deliver, visit, call, reader)
    if entry is None and route.denies != "none":
        refusal = http_flow.UNDECLARED
        call.report("result", "refused", code=refusal.code, reason=refusal.reason, shadow=place.shadow)
        if not place.shadow:
            return await deliver(Result.refusing(refusal))
    rewrite = lambda: mcp.with_arguments(visit.request, message, call.arguments, call.schema)  # noqa: E731
    return await Execution(parts, place, call, visit.policy.wording, rewrite).run(deliver)


async def _deliver(visit: Visit, call: Call, reader: ResponseReader, result: Result) -> None:
    exchange = visit.exchange
    reader.detach()
    if result.refusal and reader.ended_cleanly:
        # The server closed its stream so that the client resumes it. That is between the two of them.
        return await exchange.finish()
    if not result.refusal and result.body is reader.response:
        return await reader.pass_on(result, exchange)
    response: Any
    if result.refusal:
        response = mcp.error_result(reader.request_id, visit.policy.wording.envelope(result.refusal, call.id))
    else:
        response = json_or_none(result.body) if len(result.body) <= limits.BODY_BYTES else None
        if not mapping(response).get("jsonrpc"):
            # An HTTP error, or an acknowledgement with no body. A stream that has begun cannot carry it.
            return None if exchange.started else await answer(visit, call, result)
        response["id"] = reader.request_id
    if exchange.started:
        return await exchange.finish(sse.event(response, "message"))
    headers = Headers({"Content-Type": "application/json"} | ({"Reach-Code": result.code} if result.code else {}))
    status = 200 if result.refusal else result.status
    return await exchange.send(Result(status=status, headers=headers, body=jsontext.dumps(response)))
