"""Writes a value as JSON with no whitespace, keeping as much as a plan allows."""

import sys
from itertools import islice
from typing import Any, NamedTuple

from reach_plugins.trim import identifiers, marks, prose
from reach_plugins.trim.values import spell
from reach_sidecar.api import limits

ALL = sys.maxsize
# Cutting less than this from a string would not pay for the mark.
WORTH_A_MARK = 40


class Plan(NamedTuple):
    """The most that is kept of each string, collection and record, and the most cut items that a mark names."""

    chars: int = ALL
    items: int = ALL
    keys: int = ALL
    names: int = ALL
    depth: int = limits.NESTING


class _Full(Exception):
    pass


def _is_collection(members: dict[str, Any]) -> bool:
    """Whether an object is a table of like things by their ids, and not one thing with fields."""
    first = list(islice(members.values(), 3))
    return len(first) == 3 and all(isinstance(each, dict) and each.keys() == first[0].keys() for each in first)


class Writer:
    """Gives up at `room` characters, so that trying a plan costs no more for a long result than for a short one."""

    def __init__(self, value: Any, room: int = ALL) -> None:
        self._value, self._room = value, room
        # Identifiers by the `id` of a part of the value. They last as long as this one result does.
        self._in_strings: dict[int, list[tuple[str, int]]] = {}
        self._in_lists: dict[int, list[list[str]]] = {}

    def write(self, plan: Plan, note: str = "") -> str | None:
        """None if it does not fit. `note` goes at the end of the outermost value."""
        self._plan, self._left, self.has_cut = plan, self._room, False
        self._parts: list[str] = []
        try:
            self._any(self._value, 0, note)
        except _Full:
            return None
        return "".join(self._parts)

    def _put(self, text: str) -> None:
        self._left -= len(text)
        if self._left < 0:
            raise _Full
        self._parts.append(text)

    def _put_string(self, text: str) -> None:
        if len(text) > self._left:
            raise _Full
        self._put(spell(text))

    def _any(self, value: Any, depth: int, note: str = "") -> None:
        if isinstance(value, dict):
            self._object(value, depth, note)
        elif isinstance(value, list):
            self._list(value, depth, note)
        elif isinstance(value, str):
            self._put_string(self._shortened(value) + note)
        else:
            self._put(spell(value))

    def _shortened(self, text: str) -> str:
        if len(text) - WORTH_A_MARK <= self._plan.chars or identifiers.is_whole_or_nothing(text):
            return text
        if id(text) not in self._in_strings:
            self._in_strings[id(text)] = identifiers.in_text(text)
        self.has_cut = True
        return prose.shorten(text, self._plan.chars, self._in_strings[id(text)])

    def _list(self, items: list[Any], depth: int, note: str) -> None:
        # A few plain values, such as a pair of coordinates, are shorter than their mark would be.
        few = len(items) <= 4 and not any(isinstance(item, dict | list) for item in items)
        kept = len(items) if few else min(len(items), self._plan.items if depth < self._plan.depth else 0)
        self._put("[")
        for at in range(kept):
            self._put("," if at else "")
            self._any(items[at], depth + 1)
        ending = [self._list_mark(items, kept)] if kept < len(items) else []
        for at, text in enumerate(filter(None, [*ending, note]), kept):
            self._put("," if at else "")
            self._put_string(text)
        self._put("]")

    def _list_mark(self, items: list[Any], kept: int) -> str:
        self.has_cut = True
        if id(items) not in self._in_lists:
            # A name takes two characters at the least, so no more than these could be shown.
            self._in_lists[id(items)] = identifiers.of_items(items[: self._room // 2])
        names = [name for own in self._in_lists[id(items)][kept:][: self._plan.names] for name in own]
        return marks.mark(len(items) - kept, len(items), "items", names)

    def _object(self, members: dict[str, Any], depth: int, note: str) -> None:
        plan = self._plan
        most = 0 if depth >= plan.depth else plan.items if _is_collection(members) else plan.keys
        kept = min(len(members), most)
        self._put("{")
        for at, (key, value) in enumerate(islice(members.items(), kept)):
            self._put("," if at else "")
            self._put_string(key)
            self._put(":")
            self._any(value, depth + 1)
        if kept < len(members):
            self.has_cut = True
            keys = map(identifiers.shown, islice(members, kept, kept + min(plan.names, self._room // 2)))
            note = marks.mark(len(members) - kept, len(members), "keys", list(filter(None, keys))) + note
        if note:
            self._put(f"{',' if kept else ''}{spell(marks.key_beside(members))}:")
            self._put_string(note)
        self._put("}")
