"""What a drill does to a request."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from reach_sidecar.api import Clock, Refusal, Result

LONGEST_SECONDS = 3600
_UNREACHED = Refusal(
    "upstream_failed", "The service was not reached: no connection could be made.", "a drill", retry_after=1
)


class Plan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    route: str
    fault: Literal["slow", "failing", "dead"]
    seconds: Annotated[float, Meta(gt=0)] = 60
    # For how long after the fault the agent is still watched.
    watch: Annotated[float, Meta(ge=0, le=600)] = 10
    tool: str | None = None
    share: Annotated[float, Meta(gt=0, le=1)] = 1
    delay: Annotated[float, Meta(gt=0, le=600)] = 10
    status: Annotated[int, Meta(ge=400, le=599)] = 503
    by: Annotated[str, Meta(max_length=200)] = "admin token"

    def strikes(self, tool: str | None) -> bool:
        return self.tool in (None, tool) and random.random() < self.share

    async def inflict(self, send: Callable[[], Awaitable[Result]], clock: Clock) -> Result:
        if self.fault == "dead":
            return Result.refusing(_UNREACHED, retryable=True)
        if self.fault == "failing":
            return Result.of({"error": "The service is unavailable."}, self.status)
        # As with a slow commit, the work is done and only its answer is late.
        result = await send()
        try:
            await clock.sleep(self.delay)
        except asyncio.CancelledError:
            result.close()
            raise
        return result
