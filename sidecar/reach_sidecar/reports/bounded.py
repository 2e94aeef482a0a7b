"""Containers whose size does not grow with the audit's."""

from collections.abc import Mapping
from math import ceil, log
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")
# Each bucket of a histogram is this much wider than the last, so its middle is within 2% of any value in it.
_GROWTH = 1.04
_PER_LOG = 1 / log(_GROWTH)
PERCENTILES = (50, 95, 99)


class Recent(Generic[K, V]):
    """Holds at least the latest `size` keys. Two plain dicts take half the time and memory of an LRU."""

    def __init__(self, size: int) -> None:
        self.size, self.forgot = size, False
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self._new.get(key) or self._old.get(key)

    def put(self, key: K, value: V) -> None:
        if len(self._new) >= self.size:
            self.forgot = bool(self._old)
            self._old, self._new = self._new, {}
        self._new[key] = value


def bucket(ms: float) -> int:
    return round(log(0.01 if ms < 0.01 else 1e7 if ms > 1e7 else ms) * _PER_LOG)


def percentiles(histogram: Mapping[int, int]) -> dict[str, float] | None:
    total, seen, found = sum(histogram.values()), 0, dict[str, float]()
    for at in sorted(histogram):
        seen += histogram[at]
        for percent in PERCENTILES:
            if seen >= ceil(total * percent / 100):
                found.setdefault(f"p{percent}", float(f"{_GROWTH**at:.3g}"))
    return found or None
