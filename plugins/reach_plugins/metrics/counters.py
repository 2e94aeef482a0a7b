"""The counters, all worked out at a scrape from one count for each kind of event."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, Metric

Labels = tuple[str, ...]
_OUTCOMES = ("first_attempt", "after_retry", "failed", "refused", "held", "replayed", "cached", "abandoned")
_STAGES = {"call": "proposed", "result": "executing"}
_BY_EVENT = {"turn": "reach_turns", "call": "reach_proposed_calls", "result": "reach_executed_calls"}
_COMMON = ("route", "tool", "status", "code", "plugin", "mode")
_FAMILIES = {
    "reach_turns": ("Requests from the agent to a model.", _COMMON),
    "reach_proposed_calls": ("Calls that a model asked for.", _COMMON),
    "reach_executed_calls": ("Tool calls and other requests on a route.", _COMMON),
    "reach_events": ("Every other event: verdicts in shadow, retries, plugin failures and more.", ("event", *_COMMON)),
    "reach_tool_calls": ("Executed tool calls, by how they ended.", ("route", "tool", "outcome")),
    "reach_tool_failures": ("Failed and refused tool calls, by code or HTTP status.", ("route", "tool", "reason")),
    "reach_checked_calls": ("Tool calls, by whether they were valid as made.", ("route", "tool", "stage", "valid")),
}


class Kind(NamedTuple):
    event: str
    route: str
    tool: str
    status: str
    code: str | None
    plugin: str | None
    shadow: bool
    # Whether an earlier verdict, as in shadow, found it invalid.
    faulted: bool
    retried: bool
    http_status: int | None


def finds_fault(code: str | None, plugin: str | None) -> bool:
    """A mend has no code."""
    return code == "invalid_arguments" or (plugin == "validate" and not code)


def _outcome(kind: Kind) -> str:
    if kind.status == "ok":
        return "after_retry" if kind.retried else "first_attempt"
    return kind.status if kind.status in _OUTCOMES else "failed"


def _reason(kind: Kind) -> str:
    if kind.status == "unknown":
        return "outcome_unknown"
    return kind.code or (f"http_{kind.http_status}" if (kind.http_status or 0) >= 300 else "tool_error")


def _shares(kind: Kind, count: int) -> Iterator[tuple[str, Labels, int]]:
    """A tool's other outcomes start at 0, since a series that appears at 1 shows no increase."""
    place = kind.route, kind.tool
    common = *place, kind.status, kind.code or "", kind.plugin or "", "shadow" if kind.shadow else "enforce"
    if kind.event in _BY_EVENT:
        yield _BY_EVENT[kind.event], common, count
    else:
        yield "reach_events", (kind.event, *common), count
    if not (kind.tool and kind.event in _STAGES):
        return
    invalid = kind.faulted or finds_fault(kind.code, kind.plugin)
    yield "reach_checked_calls", (*place, _STAGES[kind.event], "true"), 0 if invalid else count
    yield "reach_checked_calls", (*place, _STAGES[kind.event], "false"), count if invalid else 0
    if kind.event == "result":
        outcome = _outcome(kind)
        for each in _OUTCOMES:
            yield "reach_tool_calls", (*place, each), count if each == outcome else 0
        if outcome in ("failed", "refused"):
            yield "reach_tool_failures", (*place, _reason(kind)), count


def collect(counts: Mapping[Kind, int]) -> Iterable[Metric]:
    totals: Counter[tuple[str, Labels]] = Counter()
    for kind, count in counts.items():
        for name, values, share in _shares(kind, count):
            totals[name, values] += share
    families = {name: CounterMetricFamily(name, about, labels=labels) for name, (about, labels) in _FAMILIES.items()}
    for (name, values), total in totals.items():
        families[name].add_metric(values, total)
    return families.values()
