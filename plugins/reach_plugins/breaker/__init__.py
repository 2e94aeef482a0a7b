import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping

from reach_plugins.breaker.circuits import BreakerSettings, Circuit, Circuits
from reach_plugins.breaker.lint import findings
from reach_plugins.breaker.probing import PROBER, probe_forever
from reach_sidecar import api
from reach_sidecar.api import Call, Refusal, Result, Route, Send, Services, Tool, hookimpl


class Breaker:
    """Stops calling a service that keeps failing, so that it can recover and the agent is told at once."""

    kind = "optimiser"
    rank = 50
    default = True
    Settings = BreakerSettings
    lint_rules = ("breaker-business-errors",)

    @hookimpl
    def applies(self, tool: Tool | None) -> bool:
        return tool is not None and not tool.uses

    @hookimpl
    def check(
        self, route: Route | None, tools: Mapping[str, Tool], settings: BreakerSettings, named: bool
    ) -> str | None:
        if not (named and settings.probe):
            return None
        probe = tools.get(settings.probe.tool)
        if route and probe and probe.effect == "read" and probe.route == route.name:
            return None
        return "a probe is set on a route, and its tool must be a declared read tool of that route"

    @hookimpl
    def lint(self, subject: api.Subject, settings: BreakerSettings | None) -> Iterator[api.Finding]:
        if settings and subject.retryable and self.applies(subject.tool):
            yield from findings(subject.retryable)

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._circuits = Circuits(services)
        services.spawn(probe_forever(self._circuits, services))
        yield

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: BreakerSettings, services: Services) -> Result:
        if call.own and call.caller.session == PROBER.session:
            return await send(call)
        circuit = self._circuits.of(call.route, call.tool, settings)
        now, testing = services.clock.monotonic, False
        name, by_hand = call.tool.name if call.tool else "", settings.manual and call.is_write
        # One broken endpoint must not cut off the others: a tool whose last attempt went well goes on until one fails.
        closed = circuit.state == "closed" or name in circuit.working
        if not (closed or by_hand) and now() >= circuit.until:
            circuit.move("test")
            testing, circuit.until = True, now() + settings.open_for
        elif by_hand or not closed:
            refusal = _refusal(call, None if by_hand else max(1, circuit.until - now()))
            if settings.mode == "enforce":
                return Result.refusing(refusal, "breaker")
            call.report("verdict", "refused", plugin="breaker", code=refusal.code, reason=refusal.reason, shadow=True)
        try:
            result = await send(call)
            if result.retryable:
                circuit.working.discard(name)
            elif not result.refusal and (testing or circuit.state == "closed"):
                circuit.working.add(name)
            # Our own refusals say nothing about the service, and a business error says that it is well.
            if result.later and call.timeout and not testing:
                services.spawn(self._count_late(circuit, result.later, call.timeout, settings))
            elif testing and not (result.refusal and result.plugin):
                self._circuits.decide(circuit, result.retryable, settings)
            elif not (result.refusal and result.plugin):
                self._circuits.count(circuit, result.retryable, settings)
            return result
        finally:
            if testing and circuit.state == "testing":
                circuit.move("no word")
                circuit.until = now()

    async def _count_late(
        self, circuit: Circuit, later: asyncio.Future[Result], patience: float, settings: BreakerSettings
    ) -> None:
        """A service that is slow but commits is still doing the work, and to cut it off would lose writes."""
        await asyncio.wait([later], timeout=patience)
        self._circuits.count(circuit, not later.done() or later.cancelled() or later.result().retryable, settings)


def _refusal(call: Call, retry_after: float | None) -> Refusal:
    reason = "the breaker is open" if retry_after else "writes are entered by hand"
    message = "The service keeps failing, so the call was not sent." if retry_after else "The call was not sent."
    if not call.is_write:
        return Refusal("unavailable", f"{message} Do not try again now.", reason, None, retry_after)
    form = {"tool": call.name, "fields": call.arguments}
    message += " Show the user the fields in data.form, so that they can enter them by hand."
    return Refusal("unavailable", message, reason, {"form": form}, retry_after)
