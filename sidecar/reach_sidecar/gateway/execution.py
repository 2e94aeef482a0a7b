"""A call's way through its chain, the same for HTTP, MCP and the sidecar's own calls."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

from reach_sidecar.calls import Call, Link, Refuse
from reach_sidecar.chain import Chain
from reach_sidecar.events import NOBODY, Caller, new_id
from reach_sidecar.gateway.context import Machinery, unpacked
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.messages import Broken, Request, Result
from reach_sidecar.net.failures import cut_off
from reach_sidecar.policy.compiled import Place
from reach_sidecar.protocols import encodings
from reach_sidecar.refusals import Refusal, Wording
from reach_sidecar.turns import NOTE

REPLAYED = "This exact call had already been carried out, so it was not run again. This is its first result."


def new_call(
    parts: Machinery, place: Place, name: str | None, caller: Caller = NOBODY, request: Request | None = None
) -> Call:
    call = Call(name, place.route.route, tool=place.tool, caller=caller, request=request, timeout=place.timeout)
    call.observe = place.chain(parts.services).observe
    return call


class Execution:
    """`rewrite` puts a call's mended arguments into its request, or makes the request if it has none yet."""

    __slots__ = ("_call", "_chain", "_parts", "_rewrite", "_started", "_wording")

    def __init__(
        self, parts: Machinery, place: Place, call: Call, wording: Wording, rewrite: Callable[[], Request] | None = None
    ) -> None:
        self._parts, self._call, self._wording, self._rewrite = parts, call, wording, rewrite
        self._chain: Chain = place.chain(parts.services)
        self._started = perf_counter()

    async def run(self, deliver: Callable[[Result], Awaitable[None]], *, judged: bool = False) -> None:
        """A write runs to its end even if its caller leaves. Anything else is dropped with the caller."""
        call = self._call
        try:
            if call.is_write:
                result = await asyncio.shield(task := self._parts.services.spawn(self._outcome(judged), finish=True))
            else:
                result = await self._outcome(judged)
            try:
                await deliver(result)
            finally:
                result.close()
            call.receipt.settle(result.delivery != "unknown")
        except asyncio.CancelledError:
            if call.is_write:
                task.add_done_callback(_discard)
            elif call.last is None:
                call.report("result", "abandoned", duration=perf_counter() - self._started)
            raise
        finally:
            call.receipt.settle(False)

    async def _outcome(self, judged: bool) -> Result:
        call, chain = self._call, self._chain
        finish_link = (
            await self._parts.links.attach(call) if call.tool and not (call.own or call.parent or call.served) else None
        )
        if call.caller.trace is None and call.name:
            call.caller = call.caller.traced(new_id(128))
        result = (await self._stopped() if call.name and not judged else None) or await chain.send(call)
        if chain.result_editors and call.name and not result.refusal:
            result = await self._edited(result)
        if finish_link and call.link:
            if result.did_nothing:
                for_good = result.refused and result.failed and not result.retryable and result.status != 401
                finish_link("refused" if for_good else "freed")
            else:
                call.receipt.then(lambda delivered: delivered and not result.in_doubt and finish_link("done"))
            self._parts.links.tell(call.link, self._note(call.link, result))
        self._report("result", result)
        if result.later:
            result.later.add_done_callback(self._report_late)
        return result

    async def _stopped(self) -> Result | None:
        call = self._call
        stop, plugin, mended, _ = await self._chain.judge(call)
        if isinstance(stop, Refuse) and stop.then == "pass":
            call.report("verdict", "passed_invalid", plugin=plugin, code=stop.refusal.code, reason=stop.refusal.reason)
        elif stop:
            return Result.refusing(stop.refusal, plugin)
        if self._rewrite and (mended or call.request is None):
            try:
                call.request = self._rewrite()
            except Unreadable as error:
                cause = f"The arguments need mending ({mended}), but" if call.request else "Not sent, because"
                reason = mended if call.request else "no request can be made of the arguments"
                return Result.refusing(Refusal("invalid_arguments", f"{cause} {error}.", reason), plugin)
            if mended:
                call.report("verdict", "mended", plugin=plugin, reason=mended)
        return None

    async def _edited(self, result: Result) -> Result:
        guarded = any(step.guard and not step.shadow for step in self._chain.result_editors)
        if result.is_event_stream and not guarded:
            return result
        try:
            plain = await decompressed(result)
        except Broken:
            return cut_off()
        except Unreadable as error:
            if not guarded:
                return result
            result.close()
            return Result.refusing(
                refusal_for(error, "The call ran, but its result", "upstream_failed"), None, "answered"
            )
        edited = await self._chain.edit_result(self._call, plain)
        return result if edited is plain else edited

    def _note(self, link: Link, result: Result) -> str:
        """Frameworks hide HTTP errors from the model, so it is told on the model's side."""
        call = self._call
        if result.refusal and call.route.kind != "mcp":
            text = self._wording.for_model(result.refusal, call.id)
        elif not (text := REPLAYED if result.code == "replayed" else ""):
            return ""
        # On Anthropic, notes come after all of a message's results.
        return f"{NOTE}About call {link.call_id[:200]} of {call.name}: {text}"

    def _report_late(self, late: asyncio.Future[Result]) -> None:
        if not late.cancelled():
            self._report("late", late.result())
        _discard(late)

    def _report(self, event: str, result: Result) -> None:
        call = self._call
        details: dict[str, Any] = {"http_status": result.status}
        if call.linking:
            details |= {"link": call.linking, "link_id": call.link.id if call.link else None}
        if call.parent:
            details["parent_id"] = call.parent
        if call.own:
            details["own"] = True
        call.report(
            event,
            status_of(call, result),
            attempt=call.attempts,
            duration=perf_counter() - self._started,
            code=result.code,
            reason=result.refusal.reason if result.refusal else None,
            plugin=result.plugin,
            details=details,
        )


def _discard(done: asyncio.Future[Result]) -> None:
    if not done.cancelled() and not done.exception():
        done.result().close()


async def decompressed(result: Result) -> Result:
    """A copy with its body whole and plain. Raises `Broken` and `Unreadable`."""
    if not await result.read():
        raise TooLarge("the result")
    body = await unpacked(result.headers, result.body)
    return replace(result, headers=encodings.for_new_body(result.headers), body=body)


def status_of(call: Call, result: Result) -> str:
    if result.in_doubt and call.is_write:
        return "unknown"
    if result.refusal and result.code != "replayed":
        refused = result.plugin or result.code == "invalid_arguments"
        return "held" if result.code == "pending_confirm" else "refused" if refused else "error"
    return result.code or ("error" if result.failed else "ok")


def refusal_for(error: Unreadable, what: str, code: str) -> Refusal:
    code = "too_large" if isinstance(error, TooLarge) else code
    return Refusal(code, f"{what} cannot be inspected: {error}.", str(error))
