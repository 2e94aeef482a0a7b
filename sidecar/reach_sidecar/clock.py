import asyncio
import time


class Clock:
    """Time as plugins see it. Tests swap in `reach_sidecar.testing.ManualClock`."""

    def now(self) -> float:
        """Seconds since the epoch, for what is stored or shown."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
