"""The types that a policy's values are read into."""

import re
from typing import Any, ClassVar, Literal, Self, TypeVar

import msgspec

Mode = Literal["enforce", "shadow"]
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hour": 3600, "d": 86400, "day": 86400}


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A mapping in the policy. A ValueError from `__post_init__` is reported with the mapping's line."""


class Settings(Section, frozen=True, kw_only=True):
    """The base of a plugin's settings. `mode` is the one in force for this route and tool."""

    mode: Mode = "enforce"


S = TypeVar("S", bound=Settings)


class Parsed:
    """A value with a spelling of its own. A ValueError from `parse` is reported with the value's line."""

    json_schema: ClassVar[dict[str, Any]] = {"type": "string"}

    @classmethod
    def parse(cls, text: str) -> Self:
        raise NotImplementedError


def _seconds(text: str) -> float:
    """Zero for anything that is not a length of time."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower())
    if not match:
        return 0
    return float(match[1]) * _SECONDS.get(match[2], _SECONDS.get(match[2].removesuffix("s"), 0))


class Duration(float, Parsed):
    """Seconds, written as `500ms`, `30s`, `5m`, `24h` or `7d`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (seconds := _seconds(text)):
            raise ValueError(f"{text!r} is not a length of time; write a number and a unit, as in 500ms, 30s, 5m or 2h")
        return cls(seconds)


class Rate(Parsed):
    """A count in a length of time, written as `60/min` or `100/10s`."""

    def __init__(self, count: int, seconds: float) -> None:
        self.count, self.seconds = count, seconds

    @classmethod
    def parse(cls, text: str) -> Self:
        count, _, period = (part.strip() for part in text.partition("/"))
        seconds = _seconds(period) or _seconds("1" + period)
        if not (count.isdecimal() and int(count) and seconds):
            raise ValueError(f"{text!r} is not a rate; write a count and a period, as in 60/min, 5/s or 100/10s")
        return cls(int(count), seconds)
