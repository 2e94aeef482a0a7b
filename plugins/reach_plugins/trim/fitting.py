"""Finds the plan that keeps the most within a limit."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reach_plugins.trim import identifiers, marks, prose
from reach_plugins.trim.values import encode, spell
from reach_plugins.trim.writing import ALL, Plan, Writer

# Strings are cut down to this before any item is.
SENTENCE = 120


class Limit(NamedTuple):
    chars: int = ALL
    size: int = ALL

    @property
    def room(self) -> int:
        return min(self)

    def allows(self, text: str) -> bool:
        return len(text) <= self.room and len(encode(text)) <= self.size

    def less(self, ascii_characters: int) -> "Limit":
        return Limit(self.chars - ascii_characters, self.size - ascii_characters)


def _most(fits: Callable[[int], bool], low: int, high: int) -> int:
    """`low` is known to fit. Marks make the sizes uneven, so the answer may not be the greatest, but it always fits."""
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def fit_text(text: str, limit: Limit, note: str) -> str:
    found, ending = identifiers.in_text(text), note and "\n" + note

    def write(room: int) -> str:
        return prose.shorten(text, room, found) + ending

    if not limit.allows(write(0)):
        return note
    return write(_most(lambda room: limit.allows(write(room)), 0, min(limit.room, len(text) - 1)))


def fit_value(value: Any, limit: Limit, note: str, *, partial: bool) -> str:
    """JSON within the limit. It carries `note` if anything is missing, as it is from a value that is `partial`."""
    writer = Writer(value, limit.room)

    def fits(plan: Plan) -> bool:
        text = writer.write(plan, note)
        return text is not None and limit.allows(text)

    def widened(plan: Plan, *fields: str) -> Plan:
        for field in fields:
            plan = plan._replace(**{field: widest(plan, field)})
        return plan

    def widest(plan: Plan, field: str) -> int:
        high = Plan().depth if field == "depth" else limit.room
        return _most(lambda count: fits(plan._replace(**{field: count})), getattr(plan, field), high)

    whole = writer.write(Plan(), note if partial else "")
    if whole is not None and limit.allows(whole) and not writer.has_cut:
        return whole
    if fits(plan := Plan(chars=SENTENCE)):
        plan = widened(plan, "chars")
    elif fits(plan := Plan(chars=SENTENCE, items=1)):
        plan = widened(plan, "items", "chars")
    elif fits(plan := Plan(chars=SENTENCE // 2, items=1, names=0)):
        # Not every item can even be named, so names and whole items share the room.
        plan = widened(plan._replace(names=widest(plan, "names") // 2), "items", "names")
    elif fits(plan := Plan(chars=SENTENCE // 2, items=1, names=0, depth=1)):
        plan = widened(plan, "depth", "names", "items")
    elif fits(plan := Plan(chars=SENTENCE // 2, items=0, keys=0, names=0)):
        plan = widened(plan, "keys", "items", "names")
    else:
        return spell(note or marks.mark(1, 1, "values"))
    return writer.write(plan, note) or ""
