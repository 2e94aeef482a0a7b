"""The breakers' states, and who is told when one changes."""

from collections import deque
from typing import Annotated, Any, Literal

from msgspec import Meta
from prometheus_client import Gauge

from reach_sidecar import api
from reach_sidecar.api import Duration, Route, Services, Tool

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
    def __init__(self, route: str, tool: str) -> None:
        self.route, self.tool = route, tool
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


class Circuits:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._circuits: dict[tuple[str, str], Circuit] = {}
        self._gauge = Gauge(
            "reach_breaker_open", "1 unless it is closed.", ["route", "tool"], registry=services.metrics
        )

    def of(self, route: Route, tool: Tool | None, settings: BreakerSettings) -> Circuit:
        # Tools that share no upstream do not fail together.
        key = (route.name, tool.name if tool and (settings.scope == "tool" or route.kind == "local") else "")
        if key not in self._circuits:
            self._circuits[key] = Circuit(*key)
            self._gauge.labels(*key).set(0)
        return self._circuits[key]

    def count(self, circuit: Circuit, failed: bool, settings: BreakerSettings) -> None:
        if circuit.state == "closed" and circuit.count(failed, settings):
            self.decide(circuit, True, settings)

    def decide(self, circuit: Circuit, failed: bool, settings: BreakerSettings) -> None:
        """Open it or, after a test, close it."""
        was_closed = circuit.state == "closed"
        if failed:
            circuit.trip(self._services.clock.monotonic() + settings.open_for)
        else:
            circuit.move("pass")
        if was_closed != (circuit.state == "closed"):
            self._gauge.labels(circuit.route, circuit.tool).set(was_closed)
            event = api.Event(
                "breaker", circuit.state, None, circuit.route, tool=circuit.tool or None, plugin="breaker"
            )
            event.shadow = settings.mode == "shadow"
            self._services.engine.report(event)
