from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from reach_sidecar.api import Event, Services, hookimpl

MAX_TOOLS = 500
MAX_NAME = 100
BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
Labels = tuple[str, ...]

# By event: the counter that it adds to, and what that counts.
_COUNTERS = {
    "turn": ("reach_turns", "Requests from the agent to a model."),
    "call": ("reach_proposed_calls", "Calls that a model asked for."),
    "result": ("reach_executed_calls", "Tool calls and other requests on a route."),
}
_OTHER = ("reach_events", "Every other event: verdicts in shadow, retries, plugin failures and more.")


class Metrics(Collector):
    """Counts events for Prometheus. A tool's name is a label only if the agent or the policy vouches for it."""

    kind = "optimiser"
    rank = 80
    default = True

    def __init__(self) -> None:
        # Plain counters, made into metrics when scraped: the library's own take a lock at every step.
        self._events: Counter[tuple[str, str, str, str, str | None, str | None, bool]] = Counter()
        self._tokens: Counter[Labels] = Counter()
        # For each route and tool: a count for every bucket, one for the rest, and the sum.
        self._seconds: defaultdict[Labels, list[float]] = defaultdict(lambda: [0] * (len(BUCKETS) + 2))
        self._tools: set[str] = set()

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        services.metrics.register(self)
        yield

    @hookimpl
    def observe(self, event: Event) -> None:
        route, tool = event.route or "", event.tool or ""
        if tool and tool not in self._tools:
            if event.known_tool and len(self._tools) < MAX_TOOLS and len(tool) <= MAX_NAME and tool.isprintable():
                self._tools.add(tool)
            else:
                tool = "other"
        self._events[event.event, route, tool, event.status, event.code, event.plugin, event.shadow] += 1
        if event.duration is not None and event.event in _COUNTERS:
            seconds = self._seconds[route, tool]
            seconds[bisect_left(BUCKETS, event.duration)] += 1
            seconds[-1] += event.duration
        if event.event == "turn" and event.details:
            for kind in ("input_tokens", "output_tokens", "cached_tokens"):
                self._tokens[route, kind] += event.details[kind]

    def collect(self) -> Iterator[Metric]:
        labels = ["route", "tool", "status", "code", "plugin", "mode"]
        counters = {event: CounterMetricFamily(*about, labels=labels) for event, about in _COUNTERS.items()}
        other = CounterMetricFamily(*_OTHER, labels=["event", *labels])
        for (event, route, tool, status, code, plugin, shadow), count in self._events.items():
            values = [route, tool, status, code or "", plugin or "", "shadow" if shadow else "enforce"]
            if event in counters:
                counters[event].add_metric(values, count)
            else:
                other.add_metric([event, *values], count)
        tokens = CounterMetricFamily("reach_tokens", "Tokens, over all rounds.", labels=["route", "kind"])
        for (route, kind), count in self._tokens.items():
            tokens.add_metric([route, kind.removesuffix("_tokens")], count)
        seconds = HistogramMetricFamily("reach_duration_seconds", "Turns and executed calls.", labels=labels[:2])
        for key, (*counts, total) in self._seconds.items():
            seconds.add_metric(key, list(zip([*map(str, BUCKETS), "+Inf"], accumulate(counts), strict=True)), total)
        yield from (*counters.values(), other, tokens, seconds)
