"""Requests to plain HTTP APIs: which declared tool each one is, if any."""

from asyncio import to_thread
from functools import partial

from reach_sidecar.calls import Call
from reach_sidecar.cel import ExpressionError, OutOfReach
from reach_sidecar.gateway.answering import answer, relay, turned_away, uninspected
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.execution import Execution, new_call
from reach_sidecar.gateway.sending import Sender
from reach_sidecar.heavy import LARGE
from reach_sidecar.limits import TooLarge
from reach_sidecar.messages import SAFE_METHODS, Request
from reach_sidecar.policy.compiled import RouteEntry, ToolEntry
from reach_sidecar.protocols.http_tools import Parts, methods_of
from reach_sidecar.protocols.urls import Segments, readings
from reach_sidecar.refusals import Refusal

Candidate = tuple[ToolEntry, dict[str, str]]


def candidates(route: RouteEntry, request: Request, readings: list[Segments]) -> list[list[Candidate]]:
    """For each way to read the request, the tools whose method and path it has, most specific first."""
    endpoints, skip = route.endpoints, len(route.spec.upstream.segments)
    found = []
    for method in methods_of(request):
        for segments in readings:
            below = segments[skip:]
            entries = (*endpoints.get((method, len(below)), ()), *endpoints.get((method, None), ()))
            hits = [(e, values) for e in entries if e.spec.http and (values := e.spec.http.match(below)) is not None]
            if hits:
                found.append(hits)
    return found


def _first_that_matches(hits: list[Candidate], parts: Parts) -> Candidate | None:
    for entry, values in hits:
        parts.path = values
        try:
            if entry.spec.match is None or entry.spec.match.holds(parts.variables()):
                return entry, values
        except OutOfReach:
            parts.flaw = "it holds too many items, or too large a number, for `match:` to sort"
            return entry, values
        except ExpressionError:
            continue  # One that meets a missing field is about some other operation on this path.
    return None


def tools_of(route: RouteEntry, request: Request) -> set[ToolEntry]:
    """Every tool that a request could be taken for."""
    found, parts = candidates(route, request, readings(request.target.partition("?")[0])), Parts(request)
    flaw, tools = parts.flaw, {hit[0] for hits in found if (hit := _first_that_matches(hits, parts))}
    return tools if parts.flaw == flaw else set()


async def handle(visit: Visit, found: list[list[Candidate]]) -> None:
    request = visit.request
    if not found:
        request.body = await visit.exchange.body()
        return await _undeclared(visit)
    first = found[0][0][0]
    try:
        request.body = body = await visit.exchange.read()
        large = len(body) >= LARGE or "Content-Encoding" in request.headers
        parts = await to_thread(Parts, request) if large else Parts(request)
    except TooLarge as error:
        return await uninspected(visit, error, visit.route.places[first])
    chosen = [hit for hits in found if (hit := _first_that_matches(hits, parts))]
    doubt = None
    if len({entry for entry, _ in chosen}) > 1:
        doubt = "it can be read as a call of more than one tool"
    elif any(entry.spec.match for hits in found for entry, _ in hits):
        doubt = parts.flaw or (
            "it is a batch, which `match:` cannot sort" if not chosen and isinstance(parts.body, list) else None
        )
    if doubt:
        refusal = Refusal("invalid_arguments", f"The request was not sent: {doubt}.", doubt)
        if await turned_away(visit, refusal, strict=True, event="uninspected", place=visit.route.places[first]):
            return None
    if not chosen:
        return await _undeclared(visit)
    entry, parts.path = chosen[0]
    return await _execute(visit, entry, parts)


async def _execute(visit: Visit, entry: ToolEntry, parts: Parts) -> None:
    place = visit.route.places[entry]
    call = new_call(visit.parts, place, entry.tool.name, await visit.caller(lambda: parts.body), visit.request)
    if "body" in entry.tool.argument_names:
        parts.take_body_as_text()
    call.arguments, call.textual = parts.arguments(entry.spec.link)
    call.flaw = parts.flaw
    call.transport = Sender(
        visit.parts, visit.route, place.outcome, upgrade=visit.exchange if visit.exchange.wants_websocket else None
    )
    if not isinstance(parts.body, dict | None) and "body" not in entry.tool.argument_names:
        call.flaw = "the request's body is not an object, and the tool has no parameter called body"
    if call.is_write:
        in_headers = [name for name, place in entry.spec.link.items() if place and place.steps[0] == "headers"]
        call.whole = parts.whole() | {"headers": {name: call.arguments.get(name) for name in in_headers}}
    rewrite = partial(_rewritten, call, entry, parts, visit.route.spec.upstream.prefix)
    execution = Execution(visit.parts, place, call, visit.policy.wording, rewrite)
    await execution.run(lambda result: answer(visit, call, result, place.refusal_status))


def _rewritten(call: Call, entry: ToolEntry, parts: Parts, prefix: str) -> Request:
    assert entry.spec.http
    return parts.rewritten(entry.spec.http, prefix, entry.spec.link, call.arguments, call.changed)


async def _undeclared(visit: Visit) -> None:
    denies = visit.route.denies
    denied = denies == "all" or (denies == "writes" and any(m not in SAFE_METHODS for m in methods_of(visit.request)))
    if not (denied and await turned_away(visit, UNDECLARED, strict=True, event="verdict")):
        await relay(visit)


UNDECLARED = Refusal(
    "forbidden",
    "This request is none of the tools that the policy declares for this service, so it was not sent.",
    "not a declared tool; declare it, or set undeclared: pass on the route",
)
