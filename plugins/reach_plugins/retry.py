import asyncio
import random
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Annotated

import msgspec
from msgspec import Meta

from reach_sidecar import api
from reach_sidecar.api import Call, Duration, Lru, Result, Send, Services, Tool, hookimpl, jsontext

# A route may save up this many retries, and earns one a second besides its share of the calls.
BUDGET_CAP = 20.0
# For this long after our retries of a call were spent, the SDK's or the model's own repeat gets one attempt.
SPENT_SECONDS = 30.0


class Retry:
    """Tries again when the server is in trouble, if a second send can do no harm."""

    kind = "optimiser"
    rank = 40
    default = True

    class Settings(api.Settings, frozen=True):
        attempts: Annotated[int, Meta(ge=1, le=10)] = 3
        backoff: Duration = Duration(0.5)
        factor: Annotated[float, Meta(ge=1, le=10)] = 2.0
        jitter: Annotated[float, Meta(ge=0, le=1)] = 0.3
        max_wait: Duration = Duration(10)
        budget: Annotated[float, Meta(ge=0, le=10)] = 0.2

    def __init__(self) -> None:
        # By route: the calls since its budget was last brought up to date, and the budget as it was then.
        self._calls: dict[str, int] = {}
        self._budgets: dict[str, tuple[float, float]] = {}
        self._spent: Lru[str, float] = Lru(10_000)

    @hookimpl
    def applies(self, tool: Tool | None) -> bool:
        return not (tool and tool.uses)

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Settings, services: Services) -> Result:
        self._calls[call.route.name] = self._calls.get(call.route.name, 0) + 1
        result = await send(call)
        if not result.retryable or not _worth_retrying(call, result):
            return result
        clock, key = services.clock, _key(call)
        if settings.mode == "shadow":
            call.report("attempt", "retrying", plugin="retry", attempt=call.attempts, shadow=True)
            return result
        # The first attempt that may have taken effect. No later refusal can say that it did not.
        doubtful: Result | None = None
        attempts = 1 if (self._spent.get(key) or 0) > clock.monotonic() else settings.attempts
        for number in range(1, attempts):
            pause = _pause(result, number, settings, clock.now())
            if pause > settings.max_wait:
                return doubtful or result
            if call.receipt.delivered is False or not self._afford(call.route.name, settings, clock.monotonic()):
                break
            reason = result.refusal.reason if result.refusal else f"HTTP {result.status}"
            call.report("attempt", "retrying", plugin="retry", attempt=call.attempts, code=result.code, reason=reason)
            result = await _set_aside(result)
            doubtful = doubtful or (result if call.is_write and result.in_doubt else None)
            await clock.sleep(pause)
            again = await send(call)
            if again.refusal and again.plugin:
                break  # The breaker or the limiter stopped it, and the last real answer says more.
            result = again
            if not (_worth_retrying(call, result) or (doubtful and result.status == 409)):
                return replace(result, refused=False, in_doubt=True) if doubtful and result.refused else result
        self._spent.put(key, clock.monotonic() + SPENT_SECONDS)
        if doubtful:
            result.close()
        return _final(doubtful or result, call) if settings.attempts > 1 else result

    def _afford(self, route: str, settings: Settings, now: float) -> bool:
        left, then = self._budgets.get(route, (BUDGET_CAP, now))
        left = min(BUDGET_CAP, left + (now - then) + self._calls.pop(route, 0) * settings.budget)
        self._budgets[route] = (left - 1 if left >= 1 else left, now)
        return left >= 1


def _worth_retrying(call: Call, result: Result) -> bool:
    if not result.retryable or result.plugin or call.own or call.request is None:
        return False
    if result.delivery == "not_sent":
        return True
    if not isinstance(call.request.body, bytes):
        return False
    if call.is_write:
        return result.refused or (call.route.honours_idempotency_key and api.KEY_HEADER in call.request.headers)
    # SDKs retry their own model calls.
    return call.is_read or (call.route.kind == "http" and call.request.method in ("GET", "HEAD"))


def _key(call: Call) -> str:
    assert call.request
    body = call.request.body if call.name is None and isinstance(call.request.body, bytes) else b""
    who = call.caller.session, call.caller.actor
    return jsontext.digest(call.route.name, call.name, call.request.target, call.arguments, hash(body), *who)


def _pause(result: Result, number: int, settings: Retry.Settings, now: float) -> float:
    backoff = settings.backoff * settings.factor ** (number - 1) * (1 + random.uniform(-1, 1) * settings.jitter)
    asked, told = 0.0, result.headers.get("Retry-After", "")
    with suppress(ValueError):
        asked = parsedate_to_datetime(told).timestamp() - now
    with suppress(ValueError):
        asked = float(told)
    return max(min(backoff, settings.max_wait), asked)


async def _set_aside(result: Result) -> Result:
    """Free an answer's connection, and keep the answer in case nothing better comes."""
    if result.rest is None:
        return result
    with suppress(api.Broken, TimeoutError):
        async with asyncio.timeout(1):
            if await result.read(api.limits.MIB):
                return result
    result.close()
    return replace(result, headers=api.Headers(), body=b"")


def _final(result: Result, call: Call) -> Result:
    """Tell the SDK that the retrying has been done."""
    if result.refusal:
        return replace(result, refusal=msgspec.structs.replace(result.refusal, retry_after=None))
    if call.tool:
        result.headers["x-should-retry"] = "false"
    return result
