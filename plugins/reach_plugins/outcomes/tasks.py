"""What is known of each session's tasks. Only news becomes an event."""

from collections.abc import Sequence
from typing import Literal

from prometheus_client import Counter

from reach_sidecar.api import Caller, Event, Rows, Services, jsontext, new_id

KEPT_SECONDS = 86400.0
MAX_TYPES = 100
TYPE_PATTERN = r"^\w[\w.:/ -]{0,63}\Z"
Outcome = Literal["started", "completed", "failed"]
Source = Literal["reported", "inferred"]
State = tuple[Source, Outcome]

# A rule only moves a task forward, and never overrules a report. A report may follow anything else.
_INFERRED_AFTER: dict[Outcome, State | None] = {"started": None, "completed": ("inferred", "started")}


class Tasks:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._types: set[str] = set()
        about = "Tasks by type. Those whose source is inferred come from a policy's rules."
        self._counter = Counter("reach_tasks", about, ["type", "outcome", "source"], registry=services.metrics)

    async def note(
        self, caller: Caller, kind: str, source: Source, outcomes: Sequence[Outcome], route: str | None = None
    ) -> None:
        """Raises `StoreError`."""
        key = "task:" + jsontext.digest(caller.session, kind)

        def move(rows: Rows) -> tuple[list[Outcome], bool]:
            state = first = rows.get(key, tuple[Source, Outcome])
            news = []
            for outcome in outcomes:
                if state != (source, outcome) if source == "reported" else state == _INFERRED_AFTER[outcome]:
                    rows.put(key, state := (source, outcome), KEPT_SECONDS)
                    news.append(outcome)
            return news, first is not None and first[0] == "reported"

        news, corrects = await self._services.store.update(move, [key], soon=source == "inferred")
        for outcome in news:
            details = {"task_type": kind, "source": source}
            event = Event("outcome", outcome, new_id(), route, caller, plugin="outcomes", details=details)
            self._services.engine.report(event)
            # A counter cannot take back the first report.
            if not corrects:
                self._counter.labels(self._label(kind), outcome, source).inc()

    def _label(self, kind: str) -> str:
        if len(self._types) < MAX_TYPES:
            self._types.add(kind)
        return kind if kind in self._types else "other"
