"""The counts of one period, and the figures that come of them."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from reach_sidecar.reports.bounded import percentiles
from reach_sidecar.reports.sessions import MAX_SESSIONS, Sessions

MAX_TOOLS = 1000
MAX_TASK_TYPES = 200
HEALTHY_BELOW, REWRITE_ABOVE = 0.05, 0.15
ENDINGS = ("held", "replayed", "cached", "duplicates_prevented", "duplicates_sent", "abandoned", "drilled")
OTHER = "(other)"
NO_TOOL = "(no tool)"
# One tool's counts. A key is a figure's name, a latency bucket, or a group with what is counted in it.
Counts = defaultdict[Any, int]


class Period:
    def __init__(self, name: str) -> None:
        self.name = name
        self.first: datetime | None = None
        self.last: datetime | None = None
        self.sessions = Sessions()
        self._tools: dict[str, Counts] = {}
        self._other: Counts = defaultdict(int)
        self._tasks: dict[str, Counts] = {}

    def tool(self, name: str) -> Counts:
        if (counts := self._tools.get(name)) is None:
            if len(self._tools) >= MAX_TOOLS:
                self._make_room()
            counts = self._tools[name] = defaultdict(int)
        return counts

    def _make_room(self) -> None:
        """The least called go, so that invented names cannot crowd out real tools."""
        tools = self._tools
        for name in sorted(tools, key=lambda name: tools[name].get("calls", 0))[: MAX_TOOLS // 2]:
            _merge(self._other, tools.pop(name))

    def task(self, kind: str) -> Counts:
        if kind not in self._tasks and len(self._tasks) >= MAX_TASK_TYPES:
            kind = OTHER
        return self._tasks.setdefault(kind, defaultdict(int))

    def summary(self) -> dict[str, Any]:
        tools = self._tools | ({OTHER: self._other} if self._other else {})
        total: Counts = defaultdict(int)
        for counts in tools.values():
            _merge(total, counts)
        ranked = sorted(tools.items(), key=lambda item: (-item[1]["calls"], item[0]))
        return {
            "name": self.name,
            "first": self.first,
            "last": self.last,
            "total": _figures(total),
            "tools": {name: _figures(counts) for name, counts in ranked},
            "tasks": [row for kind in sorted(self._tasks) for row in _task_rows(kind, self._tasks[kind])],
            "sessions": self.sessions.summary(),
            "approximate": self._approximations(),
        }

    def _approximations(self) -> list[str]:
        notes = {
            f"Over {MAX_TOOLS:,} tool names: the least called are under {OTHER}, with some early calls of the rest.": (
                bool(self._other)
            ),
            f"Over {MAX_TASK_TYPES} task types: the later ones are under {OTHER}.": OTHER in self._tasks,
            f"Over {MAX_SESSIONS:,} sessions: their count, means and percentiles are estimated from one in "
            f"{self.sessions.one_in}, and the dearest may have spent more. Totals are exact.": self.sessions.one_in > 1,
        }
        return [note for note, applies in notes.items() if applies]


def _merge(into: Counts, counts: Counts) -> None:
    for key, count in counts.items():
        into[key] += count


def _rate(part: int, whole: int) -> float | None:
    return round(part / whole, 6) if whole else None


def _figures(counts: Counts) -> dict[str, Any]:
    def group(name: str) -> dict[str, int]:
        found = [(key[1], count) for key, count in counts.items() if type(key) is tuple and key[0] == name and count]
        return dict(sorted(found, key=lambda item: (-item[1], item[0])))

    failures, calls = group("failure"), counts["calls"]
    # A verdict may fall inside the period, and its call outside.
    invalid = min(counts["invalid"], calls)
    sent, rate = counts["ok"] + sum(failures.values()), _rate(invalid, calls)
    return {
        "calls": calls,
        "sent": sent,
        "succeeded": counts["ok"],
        "success_rate": _rate(counts["ok"], sent),
        "first_attempt_rate": _rate(counts["first"], sent),
        "failures": failures,
        "latency_ms": percentiles({key: count for key, count in counts.items() if type(key) is int}),
        "invalid": invalid,
        "invalid_rate": rate,
        "verdict": None if rate is None else _verdict(rate),
        "refused": group("refused"),
        **{name: counts[name] for name in ENDINGS},
        "shadow": group("shadow"),
    }


def _verdict(rate: float) -> str:
    return "healthy" if rate < HEALTHY_BELOW else "rewrite" if rate > REWRITE_ABOVE else "watch"


def _task_rows(kind: str, counts: Counts) -> list[dict[str, Any]]:
    rows = []
    for source in ("reported", "inferred"):
        if tasks := sum(count for key, count in counts.items() if key[0] == source):
            done = counts[source, "completed"]
            rows.append({"type": kind, "source": source, "tasks": tasks, "completed": done, "rate": _rate(done, tasks)})
    return rows
