"""What the agent gets over HTTP: a result, a refusal that no chain made, or an upstream's answer as it came."""

from dataclasses import replace

from reach_sidecar.calls import Call
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.execution import Execution, new_call, refusal_for
from reach_sidecar.gateway.sending import Sender
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.messages import Result
from reach_sidecar.policy.compiled import Place
from reach_sidecar.protocols.replies import refusal_reply
from reach_sidecar.refusals import Refusal


async def answer(visit: Visit, call: Call, result: Result, refusal_status: int | None = None) -> None:
    """Send a result to the agent as plain HTTP."""
    if result.refusal:
        result = refusal_reply(result, call.id, visit.policy.wording, refusal_status)
    elif code := result.code:
        result = replace(result, headers=result.headers.copy())
        result.headers["Reach-Code"] = code
    await visit.exchange.send(result)


async def turn_down(visit: Visit, result: Result, place: Place | None = None) -> None:
    """Answer with a refusal that no chain made."""
    assert result.refusal
    place = place or visit.route.places[None]
    call = new_call(visit.parts, place, place.tool.name if place.tool else None, caller=await visit.caller())
    status = "refused" if result.delivery == "not_sent" else "unknown"
    call.report("result", status, code=result.code, reason=result.refusal.reason, policy_line=place.line)
    await answer(visit, call, result, place.refusal_status if place.tool else None)


async def refuse(visit: Visit, refusal: Refusal, place: Place | None = None) -> None:
    await turn_down(visit, Result.refusing(refusal), place)


async def relay(visit: Visit) -> None:
    """Send on a request that is no tool call and no turn."""
    place, exchange = visit.route.places[None], visit.exchange
    call = new_call(visit.parts, place, None, request=visit.request, caller=await visit.caller())
    call.transport = Sender(visit.parts, visit.route, upgrade=exchange if exchange.wants_websocket else None)
    await Execution(visit.parts, place, call, visit.policy.wording).run(lambda result: answer(visit, call, result))


async def turned_away(visit: Visit, refusal: Refusal, *, strict: bool, event: str, place: Place | None = None) -> bool:
    """Refuse a request if `strict`, unless its route is in shadow. One that goes on is never let through silently."""
    place = place or visit.route.places[None]
    if strict and (not place.shadow or (place.entry is None and visit.is_strict)):
        await refuse(visit, refusal, place)
        return True
    call = new_call(visit.parts, place, None, caller=await visit.caller())
    call.report(event, "refused" if strict else "passed", code=refusal.code, reason=refusal.reason, shadow=strict)
    return False


async def uninspected(visit: Visit, error: Unreadable, place: Place | None = None) -> None:
    """Refuse a request that cannot be inspected if a guard counts on it or it is past a limit. Else send it on."""
    refusal, strict = (
        refusal_for(error, "The request", "invalid_arguments"),
        isinstance(error, TooLarge) or visit.is_strict,
    )
    if not await turned_away(visit, refusal, strict=strict, event="uninspected", place=place):
        visit.request.body = visit.request.body or await visit.exchange.body()
        await relay(visit)
