"""Requests to the sidecar itself, under `/_reach/`: a call of one of its tools, over HTTP or MCP."""

from dataclasses import replace
from urllib.parse import unquote

from reach_sidecar.calls import Call
from reach_sidecar.gateway.answering import answer, refuse
from reach_sidecar.gateway.context import Visit, json_in
from reach_sidecar.gateway.doors import mcp_server
from reach_sidecar.gateway.doors.calling import call_of, no_such_tool, streamed
from reach_sidecar.gateway.execution import refusal_for
from reach_sidecar.gateway.own_calls import explained
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import USED_HEADER, Headers, Result
from reach_sidecar.protocols import mcp, sse
from reach_sidecar.protocols.values import Json
from reach_sidecar.refusals import Refusal, success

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
        return await _reply(visit, Call(None, visit.route.route), result)
    return await (mcp_server.handle(visit, body) if door == "mcp" else _http(visit, unquote(rest), body))


async def _http(visit: Visit, name: str, arguments: Json) -> None:
    if not (own := await call_of(visit, name, arguments, arguments)):
        return await refuse(visit, no_such_tool(visit, name))
    call, wording = own.call, visit.policy.wording
    if "text/event-stream" not in visit.request.headers.get("Accept", ""):
        return await own.run(lambda result: _reply(visit, call, explained(call, result)))

    def last(result: Result) -> bytes:
        return sse.event(
            wording.envelope(result.refusal, call.id) if result.refusal else success(result.value()), "result"
        )

    return await streamed(visit, own, lambda message: sse.event({"message": message}, "progress"), last)


async def _reply(visit: Visit, call: Call, result: Result) -> None:
    if not result.refusal:
        reply = Result.of(success(result.value()), 202 if result.unfinished else 200)
        reply.headers.update({USED_HEADER: used} if (used := result.headers.get(USED_HEADER)) else {})
        result = replace(reply, code=result.code)
    home = visit.policy.home_of(call.name) if call.name else None
    await answer(visit, call, result, home.refusal_status if home else None)
