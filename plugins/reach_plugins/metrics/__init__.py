from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from reach_plugins.metrics import counters
from reach_plugins.metrics.histograms import Histogram
from reach_plugins.metrics.sessions import Sessions
from reach_plugins.metrics.waiting import Waiting
from reach_sidecar import api
from reach_sidecar.api import Duration, Event, Services, hookimpl

MAX_TOOLS = 500
MAX_NAME = 100
MAX_FAULTED = 10_000
SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    """Counts events for Prometheus. A tool's name is a label only if the agent or the policy vouches for it."""

    kind = "optimiser"
    rank = 80
    default = True

    class Settings(api.Settings, frozen=True):
        session_idle: Duration = Duration(600)

    def __init__(self) -> None:
        # By the fields of `counters.Kind`. A plain tuple is much quicker to make.
        self._events: defaultdict[tuple[Any, ...], int] = defaultdict(int)
        self._tokens: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._turn_seconds: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self._call_seconds: defaultdict[tuple[str, str], Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self._sessions = Sessions()
        self._tools: set[str] = set()
        # Calls that a verdict found invalid, until the event that ends them.
        self._faulted: dict[str | None, bool] = {}

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._now, self._waiting = services.clock.monotonic, Waiting(services)
        services.metrics.register(self)
        yield

    @hookimpl
    def observe(self, event: Event, settings: Settings) -> None:
        what, status, route, tool = event.event, event.status, event.route or "", event.tool or ""
        if tool and tool not in self._tools:
            tool = self._label(tool, event.known_tool)
        session, details = event.caller.session, event.details
        faulted, retried, http_status = False, False, None
        if what == "result":
            faulted, retried = self._faulted.pop(event.id, False), (event.attempt or 0) > 1
            if event.duration is not None:
                self._call_seconds[route, tool].add(event.duration)
            if status == "error" and details:
                http_status = details.get("http_status")
            if session and tool and not (details and ("parent_id" in details or "own" in details)):
                used = self._sessions.touch(session, self._now() + settings.session_idle)
                if not used.at_model:
                    self._sessions.count_call(used)
        elif what == "call":
            faulted = self._faulted.pop(event.id, False)
            if session and status not in ("reasked", "not_run"):
                used = self._sessions.touch(session, self._now() + settings.session_idle)
                used.at_model = True
                self._sessions.count_call(used)
        elif what == "turn" and details:
            self._turn_seconds[route].add(event.duration or 0)
            read, written, tokens = details["input_tokens"], details["output_tokens"], self._tokens[route]
            tokens[0] += read
            tokens[1] += written
            tokens[2] += details["cached_tokens"]
            if session:
                used = self._sessions.touch(session, self._now() + settings.session_idle)
                used.tokens += read + written
                used.cost += details.get("cost", 0)
        elif what == "verdict" and counters.finds_fault(event.code, event.plugin):
            if len(self._faulted) >= MAX_FAULTED:
                self._faulted.clear()
            self._faulted[event.id] = True
        kind = what, route, tool, status, event.code, event.plugin, event.shadow, faulted, retried, http_status
        self._events[kind] += 1

    def _label(self, tool: str, known: bool) -> str:
        if known and len(self._tools) < MAX_TOOLS and len(tool) <= MAX_NAME and tool.isprintable():
            self._tools.add(tool)
            return tool
        return "other"

    def collect(self) -> Iterator[Metric]:
        counts = {counters.Kind(*kind): count for kind, count in self._events.items()}
        yield from counters.collect(counts)
        yield from self._sessions.collect(self._now())
        yield self._waiting.collect(sum(count for kind, count in counts.items() if kind.event == "approval"))
        tokens = CounterMetricFamily("reach_tokens", "Tokens, over all rounds.", labels=["route", "kind"])
        turns = HistogramMetricFamily("reach_turn_duration_seconds", "Requests to a model.", labels=["route"])
        calls = HistogramMetricFamily("reach_duration_seconds", "Executed calls.", labels=["route", "tool"])
        for route, totals in self._tokens.items():
            self._turn_seconds[route].into(turns, route)
            for name, total in zip(("input", "output", "cached"), totals, strict=True):
                tokens.add_metric([route, name], total)
        for place, seconds in self._call_seconds.items():
            seconds.into(calls, *place)
        yield from (tokens, turns, calls)
