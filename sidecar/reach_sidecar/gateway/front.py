"""The front door: hands each request to the flow for its kind, and decides on tunnels."""

import logging
from collections.abc import Awaitable

from reach_sidecar.calls import Call
from reach_sidecar.gateway import doors, http_flow, mcp_flow, model_flow
from reach_sidecar.gateway.answering import answer, refuse, turn_down, turned_away, uninspected
from reach_sidecar.gateway.context import Visit
from reach_sidecar.gateway.engine import RunningEngine
from reach_sidecar.gateway.execution import new_call
from reach_sidecar.gateway.routing import Router, Unroutable
from reach_sidecar.gateway.sending import Sender
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Broken, Request, Result
from reach_sidecar.net.dialling import dial
from reach_sidecar.net.exchange import Exchange
from reach_sidecar.net.failures import cut_off, not_connected
from reach_sidecar.net.headers import end_to_end
from reach_sidecar.net.listener import TunnelRefused
from reach_sidecar.net.wire import Wire
from reach_sidecar.protocols.models import dialect_of, hides_calls
from reach_sidecar.protocols.replies import refusal_reply
from reach_sidecar.protocols.urls import Origin, origin_at
from reach_sidecar.refusals import Refusal
from reach_sidecar.secrets import SecretError

log = logging.getLogger("reach")


def _unmatched(server: str) -> Refusal:
    reason = f"no route covers this request to {server}, and the policy denies what is unmatched"
    return Refusal("unmatched", f"The request was not sent: {reason}.", reason)


class Gateway:
    def __init__(self, engine: RunningEngine, router: Router) -> None:
        self._policy, self._parts, self._router = engine.policy, engine.parts, router

    async def handle(self, exchange: Exchange) -> None:
        policy = self._policy()
        request = Request(exchange.method, "", "", end_to_end(exchange.headers))
        visit = Visit(self._parts, policy, policy.elsewhere, exchange, request, [])
        try:
            self._router.route(visit)
            if visit.at_door:
                await doors.handle(visit)
            elif not (policy.denies_unmatched and not visit.inside and await self._denied(visit)):
                await self._flow(visit)
        except Unroutable as error:
            await refuse(visit, error.refusal)
        except ConnectionError:
            pass
        except Exception as error:
            if not isinstance(error, Broken):
                log.exception("a request failed inside the sidecar")
            if not exchange.started:
                # Whatever broke, the request may have gone out.
                await turn_down(visit, cut_off())

    def _denied(self, visit: Visit) -> Awaitable[bool]:
        return turned_away(visit, _unmatched(visit.request.origin), strict=True, event="verdict")

    def _flow(self, visit: Visit) -> Awaitable[None]:
        route = visit.route
        if route is visit.policy.elsewhere:
            return self._pass_on(visit)
        if route.route.kind == "mcp":
            return mcp_flow.handle(visit)
        found = http_flow.candidates(route, visit.request, visit.readings) if route.endpoints else []
        if route.route.kind == "llm" and not found:
            method = visit.request.method
            if method == "POST" and (dialect := dialect_of(visit.readings)):
                return model_flow.handle(visit, dialect)
            if visit.exchange.wants_websocket:
                return uninspected(visit, Unreadable("it is a WebSocket; use HTTP for models"))
            if hides_calls(method, visit.readings):
                return uninspected(visit, Unreadable("it is not Chat Completions, Responses or Anthropic Messages"))
        return http_flow.handle(visit, found)

    async def _pass_on(self, visit: Visit) -> None:
        """Outside every route, no plugin has a say. A route on the same server still knows how to reach it."""
        request, exchange = visit.request, visit.exchange
        [route, *_] = visit.policy.by_origin.get(origin_at(request.origin), [visit.route])
        request.body = await exchange.body()
        call = Call(None, visit.route.route, request=request)
        result = await Sender(self._parts, route, upgrade=exchange if exchange.wants_websocket else None)(call)
        await answer(visit, call, result)

    async def tunnel(self, host: str, port: int) -> Wire | None:
        policy, origin = self._policy(), Origin("https", host, port)
        if host in [routed.host for routed in self.routes_on(port)] or self._router.is_us(origin):
            return None
        call = new_call(self._parts, policy.elsewhere.places[None], None)
        result = Result.refusing(_unmatched(origin.authority))
        if self.lets_pass(origin.authority, call):
            try:
                return await dial(host, port, None, self._parts.proxy_for(policy.elsewhere, str(origin)))
            except (OSError, SecretError) as error:
                result = not_connected(error)
        raise TunnelRefused(refusal_reply(result, call.id, policy.wording))

    def routes_on(self, port: int) -> set[Origin]:
        return {origin for origin in self._policy().by_origin if origin.port == port}

    def lets_pass(self, server: str | None, call: Call | None = None) -> bool:
        policy = self._policy()
        place = policy.elsewhere.places[None]
        if policy.denies_unmatched and server:
            call, refusal = call or new_call(self._parts, place, None), _unmatched(server)
            call.report("result", "refused", code=refusal.code, reason=refusal.reason, shadow=place.shadow)
        return place.shadow or not policy.denies_unmatched
