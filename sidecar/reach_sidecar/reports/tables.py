"""A report as text. Two periods stand side by side, as `before → after`."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC
from typing import Any

from rich.cells import cell_len

from reach_sidecar.reports.period import ENDINGS

MAX_ROWS = 40
MAX_CELL = 60
Json = dict[str, Any]
Row = list[str]
# The same thing in each period. It is empty in a period that does not have it.
Sides = Sequence[Json]


def _count(value: float) -> str:
    return f"{value:,.0f}"


def _percent(value: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{min(max(value, 0.001), 0.999) if 0 < value < 1 else value:.1%}"


def _ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def _money(value: float) -> str:
    return f"{value:,.4f}"


def _cell(sides: Sides, *path: str, shown: Callable[[Any], str] = _count, missing: str = "-") -> str:
    values: Sequence[Any] = sides
    for key in path:
        values = [(value or {}).get(key) for value in values]
    return " → ".join(missing if value is None else shown(value) for value in values)


def _joined(maps: Sequence[Json]) -> dict[str, Sides]:
    return {key: [each.get(key, {}) for each in maps] for found in maps for key in found}


def _table(title: str, head: Row, rows: list[Row], clean: Callable[[str], str], words: int = 1) -> Iterator[str]:
    """The first `words` columns are text, and the rest are figures."""
    if not rows:
        return
    cells = [[clean(cell)[:MAX_CELL] for cell in row] for row in (head, *rows[:MAX_ROWS])]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    yield f"\n{title}"
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        yield "  " + "  ".join(cell + gaps[at] if at < words else gaps[at] + cell for at, cell in enumerate(row))
    if len(rows) > MAX_ROWS:
        yield f"  and {len(rows) - MAX_ROWS:,} more; see --json"


def _tools(periods: Sides) -> Iterator[tuple[str, Row, list[Row], int]]:
    tools = list(_joined([period["tools"] for period in periods]).items())
    called = [("all tools", [period["total"] for period in periods]), *tools]
    called = [(name, sides) for name, sides in called if any(side.get("calls") for side in sides)]

    def grouped(group: str) -> list[Row]:
        return [
            [name, label, _cell(sides, group, label, missing="0")]
            for name, sides in tools
            for label in _joined([side.get(group, {}) for side in sides])
        ]

    rows = [
        [name, _cell(sides, "calls"), _cell(sides, "sent")]
        + [_cell(sides, rate, shown=_percent) for rate in ("success_rate", "first_attempt_rate")]
        + [_cell(sides, "latency_ms", percentile, shown=_ms) for percentile in ("p50", "p95", "p99")]
        for name, sides in called
    ]
    head = ["tool", "calls", "sent", "success", "first try", "p50 ms", "p95 ms", "p99 ms"]
    yield "Calls (rates are of those sent; only a tool that the policy gives a route has results)", head, rows, 1
    rows = [
        [
            name,
            _cell(sides, "verdict", shown=str),
            _cell(sides, "invalid"),
            _cell(sides, "invalid_rate", shown=_percent),
        ]
        for name, sides in called
    ]
    yield "Invalid calls (healthy under 5%, rewrite above 15%)", ["tool", "verdict", "invalid", "rate"], rows, 2
    yield "Failures of the service", ["tool", "reason", "calls"], grouped("failures"), 2
    yield "Refused by the sidecar", ["tool", "code", "times"], grouped("refused"), 2
    kinds = [kind for kind in ENDINGS if any(period["total"][kind] for period in periods)]
    rows = [
        [name, *(_cell(sides, kind, missing="0") for kind in kinds)]
        for name, sides in called
        if any(side.get(kind) for side in sides for kind in kinds)
    ]
    yield "Other endings", ["tool", *(kind.replace("_", " ") for kind in kinds)], rows, 1
    yield "What shadow mode would have done", ["tool", "action", "times"], grouped("shadow"), 2


def _tasks_and_sessions(periods: Sides) -> Iterator[tuple[str, Row, list[Row], int]]:
    tasks = _joined([{f"{row['source']} {row['type']}": row for row in period["tasks"]} for period in periods])
    rows = [
        [
            *key.split(" ", 1)[::-1],
            _cell(sides, "tasks"),
            _cell(sides, "completed"),
            _cell(sides, "rate", shown=_percent),
        ]
        for key, sides in tasks.items()
    ]
    head = ["type", "source", "tasks", "completed", "rate"]
    yield "Tasks (inferred ones come from the policy's rules)", head, sorted(rows), 2
    sessions, figures = [period["sessions"] for period in periods], ["total", "mean", "p50", "p95", "p99"]
    rows = [
        [name, *(_cell(sessions, name, figure, shown=shown) for figure in figures)]
        for name, shown in (("tokens", _count), ("cost", _money))
        if any(side[name] for side in sessions)
    ]
    yield f"Per session ({_cell(sessions, 'count')} in all)", ["", *figures], rows, 1
    for period in periods:
        rows = [
            [row["session"], _cell([row], "turns"), _cell([row], "tokens"), _cell([row], "cost", shown=_money)]
            for row in period["sessions"]["dearest"]
        ]
        title = f"Dearest sessions, {period['name']}" if len(periods) > 1 else "Dearest sessions"
        yield title, ["session", "turns", "tokens", "cost"], rows, 1


def text(report: Json, clean: Callable[[str], str]) -> Iterator[str]:
    """`clean` makes a name from the audit fit for a terminal."""
    periods = report["periods"]
    yield f"{report['lines']:,} audit lines read, {report['skipped']:,} other or torn lines skipped."
    for period in periods:
        span = period["first"] and " to ".join(
            f"{period[end].astimezone(UTC):%Y-%m-%d %H:%M:%S}" for end in ("first", "last")
        )
        yield f"{period['name'].title() if len(periods) > 1 else 'Period'}: {f'{span} UTC' if span else 'no lines'}"
    for title, head, rows, words in (*_tools(periods), *_tasks_and_sessions(periods)):
        yield from _table(title, head, rows, clean, words)
    if unpriced := sum(period["sessions"]["unpriced_turns"] for period in periods):
        yield f"\nCost leaves out {unpriced:,} turns, for which the policy gave no prices."
    for note in dict.fromkeys(note for period in periods for note in period["approximate"]):
        yield f"\nApproximate: {note}"
