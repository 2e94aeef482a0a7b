"""What the agent did during a drill."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from reach_sidecar.api import SAFE_METHODS, Call, Event, Lru, Message, Turn, jsontext

REMEMBERED = 20_000
MAX_TOOLS = 100
MAX_TOLD = 50
TOLD_CHARS = 600


@dataclass
class Row:
    calls: int = 0
    struck: int = 0
    agent_retries: int = 0
    sidecar_retries: int = 0
    duplicates: int = 0
    duplicates_stopped: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)


class Account:
    def __init__(self) -> None:
        self._rows: dict[str, Row] = {}
        # What each call under way asks for, and how each such thing was last answered.
        self._asked: Lru[str, str] = Lru(REMEMBERED)
        self._went_well: Lru[str, bool] = Lru(REMEMBERED)
        self._written: Lru[str, bool] = Lru(REMEMBERED)
        self._struck: Lru[str | None, bool] = Lru(REMEMBERED)
        self._told: list[dict[str, Any]] = []
        self._untold = 0
        # For each declared write, whether any attempt really left.
        self.writes: dict[str, bool] = {}

    def _row(self, tool: str | None) -> Row:
        name = tool[:200] if tool and (tool in self._rows or len(self._rows) < MAX_TOOLS) else "(other requests)"
        return self._rows.setdefault(name, Row())

    def attempt(self, call: Call, *, struck: bool, leaves: bool) -> None:
        assert call.request
        request, row = call.request, self._row(call.name)
        said = call.arguments if call.name else [request.method, request.target, hash(request.body)]
        what = self._asked.put(call.id, jsontext.digest(call.caller.session, call.caller.actor, call.name, said))
        # A repeat that comes while this is under way, or after its caller left, is a retry too.
        again = self._went_well.get(what) is False
        if not call.attempts:
            row.agent_retries += again
            self._went_well.put(what, False)
        row.struck += struck
        row.sidecar_retries += call.attempts > 0
        if struck:
            self._struck.put(call.caller.session, True)
        if call.is_write and (call.run in self.writes or len(self.writes) < REMEMBERED):
            self.writes[call.run] = self.writes.get(call.run, bool(call.repeat_of)) or leaves
        undeclared = call.tool is None and call.route.kind == "http" and request.method not in SAFE_METHODS
        if leaves and (call.is_write or undeclared):
            row.duplicates += again and bool(self._written.get(what))
            self._written.put(what, True)

    def ended(self, event: Event) -> None:
        row, caller = self._row(event.tool), event.caller
        row.calls += 1
        row.outcomes[event.code or event.status] += 1
        if (what := self._asked.get(event.id or "")) is None:
            # The sidecar answered it without sending.
            what = jsontext.digest(caller.session, caller.actor, event.tool, event.arguments)
            stopped = event.plugin == "idempotency"
            row.agent_retries += stopped or self._went_well.get(what) is False
            row.duplicates_stopped += stopped
            self._struck.put(caller.session, True)
        self._went_well.put(what, event.status in ("ok", "replayed", "cached"))

    def replied(self, turn: Turn, reply: Message) -> None:
        """A request that names no session could be that of any conversation which has just had a tool's result."""
        session, last = turn.caller.session, turn.messages[-1] if turn.messages else None
        certain = bool(self._struck.get(session))
        if reply.calls or not (certain or (self._struck.get(None) and last and last.role == "tool")):
            return
        self._struck.put(session, False)
        if len(self._told) < MAX_TOLD:
            self._told.append({"session": session, "text": reply.text[:TOLD_CHARS], "inferred": not certain})
        else:
            self._untold += 1

    def summary(self) -> dict[str, Any]:
        return {
            "tools": {name: vars(row) for name, row in self._rows.items()},
            "told": self._told,
            "more_told": self._untold,
        }
