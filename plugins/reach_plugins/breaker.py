import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta
from prometheus_client import Gauge

from reach_sidecar import api
from reach_sidecar.api import Call, Caller, Duration, Refusal, Result, Route, Send, Services, Tool, hookimpl

State = Literal["closed", "open", "testing"]
# closed: calls pass, and too many failures trip it. open: none pass until its time is up.
# testing: the one call that was let through decides. If it says nothing, or hangs, another is the test.
_NEXT: dict[tuple[State, str], State] = {
    ("closed", "trip"): "open",
    ("open", "trip"): "open",
    ("open", "test"): "testing",
    ("testing", "test"): "testing",
    ("testing", "pass"): "closed",
    ("testing", "trip"): "open",
    ("testing", "no word"): "open",
}
_PROBER = Caller(session="breaker-probe")
# What a service that is well answers, in the usual shapes: success, plain refusals, and "not found" inside a 200.
_DONE = {"ok": True, "success": True, "isError": False, "status": "ok", "code": 0, "errcode": 0, "data": {"id": 1}}
_NOT_FOUND = {"ok": False, "success": False, "isError": True, "status": "error", "code": 404, "errcode": 404}
_ERROR = {"code": 404, "message": "not found"}
_HEALTHY: list[tuple[int, dict[str, Any]]] = [
    *((status, _DONE) for status in (200, 201, 202, 204)),
    *(
        (status, _NOT_FOUND | {"error": error, "errors": [_ERROR]})
        for status in (404, 400, 401, 402, 403, 405, 409, 410, 412, 422, 200)
        for error in ("not_found", _ERROR)
    ),
]


class Probe(api.Section, frozen=True):
    tool: str
    args: dict[str, Any] = {}
    every: Duration = Duration(60)
    failures: Annotated[int, Meta(ge=1)] = 3


class BreakerSettings(api.Settings, frozen=True):
    window: Annotated[int, Meta(ge=1, le=10_000)] = 20
    threshold: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    open_for: Duration = Duration(30)
    scope: Literal["route", "tool"] = "route"
    manual: bool = False
    probe: Probe | None = None


class Circuit:
    def __init__(self) -> None:
        self.state: State = "closed"
        self.until = 0.0
        self._recent: deque[bool] = deque()
        self._failures = 0
        self.working: set[str] = set()
        self.failed_probes = 0
        self.probed_at: float | None = None

    def move(self, event: str) -> None:
        self.state = _NEXT.get((self.state, event), self.state)

    def trip(self, until: float) -> None:
        self.move("trip")
        self.until, self._failures = until, 0
        self._recent.clear()

    def count(self, failed: bool, settings: BreakerSettings) -> bool:
        """Say whether there are now too many failures."""
        self._recent.append(failed)
        self._failures += failed
        while len(self._recent) > settings.window:
            self._failures -= self._recent.popleft()
        return self._failures > settings.threshold * settings.window


class Breaker:
    """Stops calling a service that keeps failing, so that it can recover and the agent is told at once."""

    kind = "optimiser"
    rank = 50
    default = True
    Settings = BreakerSettings
    lint_rules = ("breaker-business-errors",)

    def __init__(self) -> None:
        self._circuits: dict[tuple[str, str], Circuit] = {}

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
        if not (settings and subject.retryable and self.applies(subject.tool)):
            return
        if answer := _miscounted(subject.retryable):
            en, zh = ("a success", "成功的响应") if answer[1] is _DONE else ("a business error", "业务错误")
            yield api.Finding(
                "breaker-business-errors",
                f"outcome.retryable holds for {en} (HTTP {answer[0]}), which then counts toward opening the breaker; "
                "keep it to signs that the service is in trouble, and put business errors under outcome.refused",
                f"outcome.retryable 对{zh}（HTTP {answer[0]}）也成立，熔断器会把它计为故障；"
                "请只用它表示服务故障，业务错误写在 outcome.refused 中",
                about="outcome",
            )

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._gauge = Gauge(
            "reach_breaker_open", "1 unless it is closed.", ["route", "tool"], registry=services.metrics
        )
        services.spawn(self._probe_forever(services))
        yield

    def _circuit(self, route: Route, tool: Tool | None, settings: BreakerSettings) -> tuple[tuple[str, str], Circuit]:
        # Tools that share no upstream do not fail together.
        key = (route.name, tool.name if tool and (settings.scope == "tool" or route.kind == "local") else "")
        if key not in self._circuits:
            self._circuits[key] = Circuit()
            self._gauge.labels(*key).set(0)
        return key, self._circuits[key]

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: BreakerSettings, services: Services) -> Result:
        if call.own and call.caller.session == _PROBER.session:
            return await send(call)
        key, circuit = self._circuit(call.route, call.tool, settings)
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
                services.spawn(self._count_late(key, result.later, call.timeout, settings, services))
            elif testing and not (result.refusal and result.plugin):
                self._change(key, circuit, now() + settings.open_for if result.retryable else None, settings, services)
            elif not (result.refusal and result.plugin):
                self._count(key, result.retryable, settings, services)
            return result
        finally:
            if testing and circuit.state == "testing":
                circuit.move("no word")
                circuit.until = now()

    def _count(self, key: tuple[str, str], failed: bool, settings: BreakerSettings, services: Services) -> None:
        circuit = self._circuits[key]
        if circuit.state == "closed" and circuit.count(failed, settings):
            self._change(key, circuit, services.clock.monotonic() + settings.open_for, settings, services)

    async def _count_late(
        self,
        key: tuple[str, str],
        later: asyncio.Future[Result],
        patience: float,
        settings: BreakerSettings,
        services: Services,
    ) -> None:
        """A service that is slow but commits is still doing the work, and to cut it off would lose writes."""
        await asyncio.wait([later], timeout=patience)
        self._count(key, not later.done() or later.cancelled() or later.result().retryable, settings, services)

    def _change(
        self,
        key: tuple[str, str],
        circuit: Circuit,
        open_until: float | None,
        settings: BreakerSettings,
        services: Services,
    ) -> None:
        was_closed = circuit.state == "closed"
        if open_until is None:
            circuit.move("pass")
        else:
            circuit.trip(open_until)
        if was_closed != (circuit.state == "closed"):
            self._gauge.labels(*key).set(was_closed)
            event = api.Event("breaker", circuit.state, None, key[0], tool=key[1] or None, plugin="breaker")
            event.shadow = settings.mode == "shadow"
            services.engine.report(event)

    async def _probe_forever(self, services: Services) -> None:
        while True:
            pause = 1.0
            for route, tool, settings in services.engine.settings(BreakerSettings):
                if settings.probe and settings.mode == "enforce":
                    key, circuit = self._circuit(route, tool, settings)
                    now, pause = services.clock.monotonic(), min(pause, settings.probe.every / 4)
                    if circuit.probed_at is None or now - circuit.probed_at >= settings.probe.every:
                        circuit.probed_at = now
                        services.spawn(self._probe(key, circuit, settings, services))
            await services.clock.sleep(pause)

    async def _probe(
        self, key: tuple[str, str], circuit: Circuit, settings: BreakerSettings, services: Services
    ) -> None:
        assert settings.probe
        try:
            # A probe that hangs has failed by the time the next one is due.
            async with asyncio.timeout(max(settings.probe.every, 1)):
                result = await services.engine.call(settings.probe.tool, settings.probe.args, _PROBER)
            if result.refusal and result.plugin:
                return
            failed = result.retryable
        except TimeoutError:
            failed = True
        now = services.clock.monotonic()
        circuit.failed_probes = circuit.failed_probes + 1 if failed else 0
        if circuit.failed_probes >= settings.probe.failures:
            circuit.working = set()
            self._change(key, circuit, now + settings.open_for, settings, services)
        elif not failed and circuit.state == "open" and now >= circuit.until:
            circuit.move("test")
            self._change(key, circuit, None, settings, services)


def _miscounted(retryable: api.Expression) -> tuple[int, dict[str, Any]] | None:
    """An answer of a healthy service that the rule takes for trouble."""
    headers = {"content-type": "application/json"}
    for status, body in _HEALTHY:
        with suppress(api.ExpressionError):
            if retryable.holds({"status": status, "headers": headers, "body": body, "args": {}}):
                return status, body
    return None


def _refusal(call: Call, retry_after: float | None) -> Refusal:
    reason = "the breaker is open" if retry_after else "writes are entered by hand"
    message = "The service keeps failing, so the call was not sent." if retry_after else "The call was not sent."
    if not call.is_write:
        return Refusal("unavailable", f"{message} Do not try again now.", reason, None, retry_after)
    form = {"tool": call.name, "fields": call.arguments}
    message += " Show the user the fields in data.form, so that they can enter them by hand."
    return Refusal("unavailable", message, reason, {"form": form}, retry_after)
