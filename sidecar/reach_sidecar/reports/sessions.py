"""Tokens and cost per session."""

from math import ceil
from operator import itemgetter
from typing import Any
from zlib import crc32

from reach_sidecar.reports.bounded import PERCENTILES

MAX_SESSIONS = 50_000
CANDIDATES = 1000
DEAREST = 5
MAX_NAME = 100
# Cost, tokens and turns: the order in which one session is dearer than another.
Spent = tuple[float, int, int]


class Sessions:
    """Exact up to `MAX_SESSIONS`. Past that it keeps whole sessions, one in `one_in`, chosen by a hash of the name."""

    def __init__(self) -> None:
        self.one_in = 1
        self._sample: dict[str, Spent] = {}
        self._dearest: dict[str, Spent] = {}
        self._turns = self._tokens = self._unpriced = 0
        self._cost: float | None = None

    def add(self, name: str, tokens: int, cost: float | None) -> None:
        self._turns += 1
        self._tokens += tokens
        if cost is None:
            self._unpriced += tokens > 0
            cost = 0.0
        else:
            self._cost = (self._cost or 0) + cost
        if len(name) > MAX_NAME:
            name = f"{name[: MAX_NAME - 11]}...{crc32(name.encode()):08x}"
        if self.one_in > 1:
            _add(self._dearest, name, cost, tokens)
            if len(self._dearest) > 4 * CANDIDATES:
                self._dearest = _top(self._dearest, CANDIDATES)
        if self._sampled(name):
            _add(self._sample, name, cost, tokens)
            if len(self._sample) > MAX_SESSIONS:
                self._dearest = self._dearest or _top(self._sample, CANDIDATES)
                self.one_in *= 2
                self._sample = {name: spent for name, spent in self._sample.items() if self._sampled(name)}

    def _sampled(self, name: str) -> bool:
        return crc32(name.encode()) % self.one_in == 0

    def summary(self) -> dict[str, Any]:
        count, priced = len(self._sample) * self.one_in, self._cost is not None

        def spread(column: int, total: float) -> dict[str, float] | None:
            if not (values := sorted(spent[column] for spent in self._sample.values())):
                return None
            found = {f"p{percent}": values[ceil(len(values) * percent / 100) - 1] for percent in PERCENTILES}
            return {name: round(value, 6) for name, value in ({"total": total, "mean": total / count} | found).items()}

        return {
            "count": count,
            "turns": self._turns,
            "unpriced_turns": self._unpriced,
            "tokens": spread(1, self._tokens),
            "cost": spread(0, self._cost or 0) if priced else None,
            "dearest": [
                {"session": name, "turns": turns, "tokens": tokens, "cost": round(cost, 6) if priced else None}
                for name, (cost, tokens, turns) in _top(self._dearest or self._sample, DEAREST).items()
            ],
        }


def _add(sessions: dict[str, Spent], name: str, cost: float, tokens: int) -> None:
    spent = sessions.get(name)
    sessions[name] = (spent[0] + cost, spent[1] + tokens, spent[2] + 1) if spent else (cost, tokens, 1)


def _top(sessions: dict[str, Spent], count: int) -> dict[str, Spent]:
    return dict(sorted(sessions.items(), key=itemgetter(1), reverse=True)[:count])
