"""One quota, and one cap on concurrency."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from aiolimiter import AsyncLimiter

from reach_plugins.ratelimit.window import TRAVEL_SECONDS, Window
from reach_sidecar.api import Rate, Rows, Services, StoreError, new_id

POLL_SECONDS = 0.05
MEMBER_SECONDS = 60.0


class Full(Exception):
    def __init__(self, what: str, retry_after: float) -> None:
        self.what, self.retry_after = what, retry_after


class Quota:
    """aiolimiter queues and paces callers, which spares the store a flood. Its bucket lets nearly twice its rate
    through after a lull, so the window, which replicas share, has the last word."""

    def __init__(self, name: str, services: Services) -> None:
        self._key, self._services = f"rate:{name}", services
        self._local = Window()
        self._limit, self._seconds = 0, 0.0
        # What the shared window last said: when it has room again, and how many replicas use it.
        self._name, self._full_until, self._replicas = new_id(), 0.0, 1

    def configure(self, quota: Rate, share: float) -> None:
        allowed = round(quota.count * share, 6)
        limit, seconds = max(1, math.floor(allowed)), quota.seconds / min(1, allowed)
        if (limit, seconds) != (self._limit, self._seconds):
            self._limit, self._seconds, self._pacer = limit, seconds, AsyncLimiter(limit, seconds)
            self._full_until = 0

    async def take(self, deadline: float) -> Callable[[], None]:
        """Wait for room until the deadline, or raise `Full`. Returns what to call when the answer has come."""
        clock = self._services.clock
        pause = max(self._local.pause(clock.now(), self._limit, self._seconds), self._full_until - clock.now())
        if pause - TRAVEL_SECONDS > deadline - clock.monotonic():
            raise Full("its quota is used up", pause)
        pause = max(pause, self._seconds / self._limit)
        try:
            acquired = self._pacer.acquire()
            await (acquired if self._pacer.has_capacity() else asyncio.wait_for(acquired, deadline - clock.monotonic()))
            while True:
                admitted, pause = await self._admit()
                if not pause:
                    return lambda: self._answered(admitted)
                if (left := deadline - clock.monotonic()) <= 0 or pause - TRAVEL_SECONDS > left:
                    break
                await clock.sleep(min(left, pause, max(POLL_SECONDS, pause - TRAVEL_SECONDS)))
        except TimeoutError:
            pass
        raise Full("its quota is used up", pause)

    async def _admit(self) -> tuple[float, float]:
        store, now, limit, seconds = self._services.store, self._services.clock.now, self._limit, self._seconds

        def admit(rows: Rows) -> tuple[float, float, int]:
            window, at = rows.get(self._key, Window) or Window(), now()
            if not (pause := window.admit(at, limit, seconds)):
                recent = {name: seen for name, seen in window.replicas.items() if at - seen < seconds + MEMBER_SECONDS}
                window.replicas = recent | {self._name: at}
                rows.put(self._key, window, seconds + MEMBER_SECONDS)
            return at, pause, len(window.replicas.keys() | {self._name})

        with suppress(StoreError):
            if store.shared and store.up:
                at, pause, self._replicas = await store.update(admit, [self._key])
                self._full_until = at + pause
                if not pause:
                    self._local.admit(at, limit, seconds)
                return at, pause
        return (at := now()), self._local.admit(at, max(1, limit // self._replicas), seconds)

    def _answered(self, admitted: float) -> None:
        store, now, seconds = self._services.store, self._services.clock.now(), self._seconds

        def answered(rows: Rows) -> None:
            if window := rows.get(self._key, Window):
                window.answered(admitted, now, seconds)
                rows.put(self._key, window, seconds + MEMBER_SECONDS)

        if now - admitted < TRAVEL_SECONDS:
            self._local.answered(admitted, now, seconds)
            if store.shared and store.up and seconds < 30:
                store.update(answered, [self._key])


class Slots:
    """Unlike a semaphore's, its size can change while slots are held."""

    def __init__(self) -> None:
        self._held = 0
        self._waiting: dict[asyncio.Future[None], None] = {}

    async def take(self, most: int, seconds: float) -> Callable[[], None]:
        if self._held >= most:
            await self._room(most, seconds)
        self._held += 1
        return self._give_back

    async def _room(self, most: int, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                while self._held >= most:
                    self._waiting[turn := asyncio.get_running_loop().create_future()] = None
                    try:
                        await turn
                    finally:
                        self._waiting.pop(turn, None)
        except TimeoutError:
            if self._held >= most:
                raise Full("too many requests to it are under way", 1) from None

    def _give_back(self) -> None:
        self._held -= 1
        if turn := next((turn for turn in self._waiting if not turn.done()), None):
            turn.set_result(None)
