"""Finds all the lines of one call: both its halves, and its turn, approvals, repeats and steps."""

from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from reach_sidecar.reports.lines import AuditError, Head

MAX_LINES = 2000
MAX_IDS = 200
MAX_CHOICES = 5
# The details that name another id of the same story.
_TIES = ("link_id", "approval_id", "first_id", "parent_id")


class Line(Head, kw_only=True):
    trace_id: str | None = None
    actor: str | None = None
    route: str | None = None
    params_hash: str | None = None
    params: Any = None
    reason: str | None = None
    policy_line: int | None = None
    before_after: dict[str, Any] | None = None
    details: dict[str, Any] | None = None

    def detail(self, name: str) -> Any:
        return (self.details or {}).get(name)

    def ids(self, ties: Iterable[str] = _TIES) -> set[str]:
        return {found for found in (self.id, *map(self.detail, ties)) if found and isinstance(found, str)}

    @property
    def at(self) -> datetime:
        """A turn's line is written at its end, but the story has it where it began."""
        taken = self.duration_ms if self.event == "turn" else None
        return self.time.astimezone(UTC) - timedelta(milliseconds=taken or 0)


def resolve(prefix: str, lines: Iterable[Line]) -> str:
    found: dict[str, Line] = {}
    for line in lines:
        if line.id and line.id.startswith(prefix) and (len(found) <= MAX_CHOICES or line.id == prefix):
            found.setdefault(line.id, line)
        if line.details and len(found) <= MAX_CHOICES:
            for tie in (*_TIES, "turn_id"):
                if isinstance(other := line.details.get(tie), str) and other.startswith(prefix):
                    found.setdefault(other, line)
    if not found:
        raise AuditError(f"no call, turn, approval or refusal has an id that starts with {prefix}")
    if len(found) > 1 and prefix not in found:
        choices = [f"{name} ({line.tool_name or line.event})" for name, line in found.items()][:MAX_CHOICES]
        raise AuditError(f"several ids start with {prefix}, such as {', '.join(choices)}; give more of it")
    return prefix if prefix in found else next(iter(found))


def gather(root: str, having: Callable[[Collection[str]], Iterator[Line]]) -> tuple[list[Line], bool]:
    """The lines in order, and whether they are all. `having` reads the audit anew for lines that hold any such id."""
    ids, turns, searched = {root}, set[str](), set[str]()
    near: dict[str, Line] = {}
    story: list[Line] = []
    while (wanted := (ids | turns) - searched) and len(ids) <= MAX_IDS and len(near) < MAX_LINES:
        searched |= wanted
        for line in having(wanted):
            if len(near) < MAX_LINES and line.ids((*_TIES, "turn_id")) & wanted:
                near[repr(line)] = line
        own = [line for line in near.values() if line.ids() & ids or line.detail("turn_id") == root]
        calls = [line for line in own if line.event == "call"]
        tries = [line for line in near.values() if any(_is_another_try(line, call) for call in calls)]
        ids = ids.union(*(line.ids() for line in own + tries))
        turns = turns.union(*(line.ids(["turn_id"]) for line in own))
        story = [line for line in near.values() if line.id in ids or line.id in turns]
    return sorted(story, key=lambda line: line.at), not wanted and len(near) < MAX_LINES


def _is_another_try(one: Line, other: Line) -> bool:
    """Whether the model wrote one of these calls because it was asked again about the other."""
    if not (one.event == other.event == "call" and one.tool_name == other.tool_name):
        return False
    first, then = sorted((one, other), key=lambda line: line.attempt or 0)
    same_turn = one.detail("turn_id") == other.detail("turn_id")
    return same_turn and first.status in ("reasked", "not_run") and first.attempt != then.attempt
