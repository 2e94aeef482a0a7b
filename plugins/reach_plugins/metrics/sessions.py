"""What each session uses, as distributions. A session is never a label."""

from collections import OrderedDict
from collections.abc import Iterator

import msgspec
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from reach_plugins.metrics.histograms import Histogram

MAX_SESSIONS = 20_000
LONG = (10, 15, 25, 50, 100)


class Session(msgspec.Struct, gc=False):
    ends: float = 0
    calls: int = 0
    tokens: int = 0
    cost: float = 0
    # True once it is seen at its model. Its calls are counted there, and not again when they are carried out.
    at_model: bool = False


class Sessions:
    def __init__(self) -> None:
        self._open: OrderedDict[str, Session] = OrderedDict()
        self._long = dict.fromkeys(LONG, 0)
        self._calls = Histogram((0, 1, 2, 3, 5, 7, *LONG))
        self._tokens = Histogram((1e3, 2.5e3, 5e3, 1e4, 2.5e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 5e6))
        self._cost = Histogram((0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100))

    def touch(self, name: str, ends: float) -> Session:
        if (session := self._open.get(name)) is not None:
            session.ends = ends
            self._open.move_to_end(name)
            return session
        if len(self._open) >= MAX_SESSIONS:
            self._end_oldest()
        session = self._open[name] = Session(ends)
        return session

    def count_call(self, session: Session) -> None:
        if session.calls in self._long:
            self._long[session.calls] += 1
        session.calls += 1

    def _end_oldest(self) -> None:
        _, session = self._open.popitem(last=False)
        self._calls.add(session.calls)
        if session.tokens:
            self._tokens.add(session.tokens)
        if session.cost:
            self._cost.add(session.cost)

    def collect(self, now: float) -> Iterator[Metric]:
        while self._open and next(iter(self._open.values())).ends <= now:
            self._end_oldest()
        long = CounterMetricFamily("reach_long_sessions", "Sessions that passed a number of calls.", labels=["over"])
        for over, count in self._long.items():
            long.add_metric([str(over)], count)
        yield long
        for name, histogram in (("calls", self._calls), ("tokens", self._tokens), ("cost", self._cost)):
            yield histogram.into(HistogramMetricFamily(f"reach_session_{name}", f"The {name} of each ended session."))
