"""Paths into JSON, as policies write them: `customer.id`, `items[].name`, `items[0]`."""

import re
from typing import Any, Self

from reach_sidecar.settings import Parsed

MISSING: Any = object()
EACH = -1


class FieldPath(Parsed):
    def __init__(self, text: str, steps: tuple[str | int, ...]) -> None:
        self.text, self.steps = text, steps

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"([^.\[\]]+|\[\d*\])(\.[^.\[\]]+|\[\d*\])*", text):
            raise ValueError(f"{text!r} is not a field; write it as name, outer.inner or items[].name")
        found = re.findall(r"([^.\[\]]+)|\[(\d*)\]", text)
        return cls(text, tuple(key or (int(index) if index else EACH) for key, index in found))

    def get(self, value: Any, start: int = 0) -> Any:
        """The value at this path, a list of them under `[]`, or MISSING."""
        for at, step in enumerate(self.steps[start:], start + 1):
            if step == EACH and isinstance(value, list):
                return [found for item in value if (found := self.get(item, at)) is not MISSING]
            if not _has(value, step):
                return MISSING
            value = value[step]
        return value

    def put(self, value: Any, new: Any, start: int = 0) -> Any:
        """A copy with `new` wherever this path leads. MISSING takes the field out."""
        if start == len(self.steps):
            return new
        step = self.steps[start]
        if step == EACH and isinstance(value, list):
            return [kept for item in value if (kept := self.put(item, new, start + 1)) is not MISSING]
        if not _has(value, step):
            return value
        value = value.copy()
        value[step] = self.put(value[step], new, start + 1)
        if value[step] is MISSING:
            del value[step]
        return value


def _has(value: Any, step: str | int) -> bool:
    if isinstance(step, str):
        return isinstance(value, dict) and step in value
    return isinstance(value, list) and 0 <= step < len(value)
