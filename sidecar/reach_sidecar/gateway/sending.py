"""The inner end of the chain: one attempt at the upstream, within its time limit, and what its answer means."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from reach_sidecar import limits
from reach_sidecar.calls import Call
from reach_sidecar.cel import ExpressionError, OutOfReach
from reach_sidecar.gateway.context import Machinery, json_or_none
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Broken, Request, Result
from reach_sidecar.net.exchange import Exchange
from reach_sidecar.net.failures import cut_off
from reach_sidecar.net.upstream import Care
from reach_sidecar.policy.compiled import RouteEntry
from reach_sidecar.policy.spec import OutcomeRule, OutcomeSpec
from reach_sidecar.protocols import encodings, redaction
from reach_sidecar.refusals import Refusal
from reach_sidecar.secrets import SecretError

# How long a write stays open upstream after its caller has been told that the outcome is unknown.
LINGER_SECONDS = 60.0

Reader = Callable[[Call, Result], Awaitable[Result]]


class Timed(ABC):
    """One attempt, within the call's time limit."""

    __slots__ = ("_parts",)
    _parts: Machinery

    @abstractmethod
    async def attempt(self, call: Call, request: Request) -> Result: ...

    async def __call__(self, call: Call) -> Result:
        assert call.request
        if call.timeout is None:
            result = await (self._until_forgotten(call) if call.is_write else self.attempt(call, call.request))
        elif call.is_write:
            attempt = self._parts.services.spawn(self._limited(call, call.timeout + LINGER_SECONDS), finish=True)
            await asyncio.wait([attempt], timeout=call.timeout)
            if not attempt.done():
                result = _unknown(f"no answer came within {call.timeout:g} s")
                result.later = attempt
                return result
            result = attempt.result()
        else:
            result = await self._limited(call, call.timeout)
        return result

    async def _until_forgotten(self, call: Call) -> Result:
        """With no timeout, a write may take as long as its caller waits, and a while more."""
        assert call.request
        sending, now = True, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(None) as limit:
                call.receipt.then(lambda _: limit.reschedule(now() + LINGER_SECONDS) if sending else None)
                return await self.attempt(call, call.request)
        except TimeoutError:
            return _unknown(f"no answer came within {LINGER_SECONDS:g} s of its caller leaving")
        finally:
            sending = False

    async def _limited(self, call: Call, seconds: float) -> Result:
        assert call.request
        try:
            async with asyncio.timeout(seconds):
                return await self.attempt(call, call.request)
        except TimeoutError:
            reason = f"no answer came within {seconds:g} s"
            if call.is_write:
                return _unknown(reason)
            refusal = Refusal("timeout", f"The request was sent, but {reason}.", reason, retry_after=1)
            return Result.refusing(refusal, delivery="unknown", retryable=True)


class Sender(Timed):
    """`reader` takes an answer as far as the protocol needs before the chain sees it."""

    __slots__ = ("_exchange", "_reader", "_route", "_rules")

    def __init__(
        self,
        parts: Machinery,
        route: RouteEntry,
        rules: OutcomeSpec | None = None,
        reader: Reader | None = None,
        upgrade: Exchange | None = None,
    ) -> None:
        self._parts, self._route, self._rules, self._reader, self._exchange = parts, route, rules, reader, upgrade

    async def attempt(self, call: Call, request: Request) -> Result:
        parts, route = self._parts, self._route
        try:
            proxy = parts.proxy_for(route, request.origin)
        except SecretError as error:
            return Result.refusing(Refusal("unavailable", "The egress proxy is not set up.", str(error)))
        upgraded = self._exchange.upgraded if self._exchange else None
        # What may go out again by itself if its connection was stale: a plain GET, or a question of our own.
        harmless = call.tool is None and (call.own or request.method in ("GET", "HEAD"))
        care: Care = "write" if call.is_write else "resend" if harmless else "once"
        if request.via:
            result = await request.via(partial(parts.upstream.send, request, route.tls, proxy, care, upgraded))
        else:
            result = await parts.upstream.send(request, route.tls, proxy, care, upgraded)
        try:
            if result.delivery == "answered":
                result = await self._read(call, request, result)
        except Broken:
            result.close()
            result = cut_off()
        except asyncio.CancelledError:
            result.close()
            raise
        if call.is_write and result.delivery == "unknown" and result.refusal:
            return _unknown(str(result.refusal.reason))
        return result

    async def _read(self, call: Call, request: Request, result: Result) -> Result:
        status, rules = result.status, self._rules
        if status >= 400:
            result.failed = True
            result.in_doubt = status >= 500 or status in (408, 499)
            # A conflict is a definite answer, but not proof that nothing was done.
            result.refused = not result.in_doubt and status != 409
            result.retryable = status in (408, 429) or status >= 500
        elif status in (301, 307, 308):
            result.refused = True  # It is to be done elsewhere. A 302 or a 303 is also how a form says that it is done.
        sized = result.rest is not None and int(result.headers.get("Content-Length", limits.MIB)) < limits.MIB
        if (
            result.rest
            and not result.is_event_stream
            and (rules or call.is_write or (sized and (call.tool or request.secrets)))
        ):
            # An answer that breaks off is then an attempt that failed, not half a result in the agent's hands.
            await result.read(limits.BODY_BYTES)
        if request.secrets:
            try:
                redaction.redact(result, request.secrets)
            except Unreadable as error:
                result.close()
                reason = f"its answer cannot be checked for secrets: {error}"
                return Result.refusing(
                    Refusal("upstream_failed", f"The call ran, but {reason}.", reason), None, "unknown"
                )
        if self._reader:
            result = await self._reader(call, result)
        if rules and result.rest is None and not result.refusal:
            _apply(rules, call, result)
        return result


def _unknown(reason: str) -> Result:
    message = f"The write was sent, but {reason}. It may have taken effect; do not assume that it failed."
    return Result.refusing(Refusal("outcome_unknown", message, reason), delivery="unknown", retryable=True)


def _apply(rules: OutcomeSpec, call: Call, result: Result) -> None:
    try:
        plain = encodings.decoded(result.headers, result.body)
    except Unreadable:
        plain = b""
    body: Any = json_or_none(plain)
    if call.route.kind == "mcp" and isinstance(body, dict):
        body = body.get("result", body)
    headers = {name.lower(): value for name, value in result.headers.items()}
    text = plain.decode(errors="replace") if body is None else body
    values = {"status": result.status, "headers": headers, "body": text, "args": call.arguments}

    def holds(rule: OutcomeRule | None) -> bool:
        try:
            return rule is not None and rule.holds(values)
        except ExpressionError as error:
            return rule is rules.unknown and isinstance(error, OutOfReach) and call.is_write

    if holds(rules.retryable):
        result.failed = result.retryable = True
        result.in_doubt = not result.refused
    if holds(rules.unknown):
        result.failed, result.refused, result.in_doubt = True, False, True
    elif holds(rules.refused):
        result.failed, result.refused, result.in_doubt = True, True, False
