"""A sliding window that is never exceeded, small enough to keep in one row of the store."""

import math

import msgspec

BUCKETS = 100
# A request reaches the server some time after it was admitted: this long at most, we assume, or when it is answered.
TRAVEL_SECONDS = 0.5


class Window(msgspec.Struct):
    """How many requests had reached the server by each instant, in milliseconds, rounded up to a bucket's end."""

    counts: dict[int, int] = {}
    # When each replica last asked, so that they can split the limit if the store goes down.
    replicas: dict[str, float] = {}

    def admit(self, now: float, limit: int, seconds: float) -> float:
        """Count a request and return 0, or return how long it will be until there is room."""
        if not (pause := self.pause(now, limit, seconds)):
            self._add(now + TRAVEL_SECONDS, seconds, 1)
        return pause

    def pause(self, now: float, limit: int, seconds: float) -> float:
        oldest = (now - seconds) * 1000
        if self.counts and min(self.counts) < oldest:
            self.counts = {at: count for at, count in self.counts.items() if at >= oldest and count > 0}
        excess = sum(self.counts.values()) - limit
        if excess < 0:
            return 0
        for at in sorted(self.counts):
            if (excess := excess - self.counts[at]) < 0:
                break
        return (at - oldest + 1) / 1000

    def answered(self, admitted: float, now: float, seconds: float) -> None:
        """A request admitted then has certainly arrived by now."""
        if self.counts.get(_bucket(admitted + TRAVEL_SECONDS, seconds), 0) > 0:
            self._add(admitted + TRAVEL_SECONDS, seconds, -1)
            self._add(now, seconds, 1)

    def _add(self, at: float, seconds: float, count: int) -> None:
        bucket = _bucket(at, seconds)
        self.counts[bucket] = self.counts.get(bucket, 0) + count


def _bucket(at: float, seconds: float) -> int:
    width = math.ceil(seconds * 1000 / BUCKETS)
    return math.ceil(at * 1000 / width) * width
