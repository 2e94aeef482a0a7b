import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace

from reach_plugins.idempotency import records, repeats
from reach_plugins.idempotency.ledger import Ledger
from reach_plugins.idempotency.records import Reply
from reach_plugins.idempotency.repeats import Claim, Decision
from reach_plugins.idempotency.settling import Settling
from reach_sidecar.api import (
    KEY_HEADER,
    SAFE_METHODS,
    Call,
    Finding,
    Refusal,
    Refuse,
    Result,
    Route,
    Send,
    Services,
    StoreError,
    Subject,
    Tool,
    hookimpl,
    limits,
)

KEPT_BYTES = 8 * limits.MIB
LONGEST_WAIT_SECONDS = 600.0
_REFUSALS = {
    "conflict": ("idempotency_conflict", "This Idempotency-Key was used before with other arguments. Use a new key."),
    "unknown": (
        "outcome_unknown",
        "This write was sent before and may have taken effect, so it was not sent again. Check before going on.",
    ),
    "duplicate": (
        "possible_duplicate",
        "An identical write was sent before and may have taken effect, so this one was not sent. Check that first.",
    ),
}
_ALREADY_MADE = (
    "Not run: this exact call was already made, and may have taken effect even if it seemed to fail. "
    "Use its earlier result. If it is really needed twice, ask the user first."
)


class Idempotency:
    """Sends each declared write once. A repeat gets the first result."""

    kind = "guard"
    rank = {"judge": 45, "wrap": 10}
    default = True
    Settings = repeats.Settings
    lint_rules = ("write-idempotency",)

    @hookimpl
    def lint(self, subject: Subject, settings: repeats.Settings | None) -> Iterator[Finding]:
        if subject.tool and subject.tool.effect == "write" and not subject.enforces(settings):
            yield Finding(
                "write-idempotency",
                "a repeat of this write is carried out again; turn idempotency on for it, in enforce mode",
                "这个写操作被重复调用时会再次执行；请为它以 enforce 模式启用 idempotency",
            )

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._ledger, settling = Ledger(services), Settling(services)
        services.admin["GET", "/api/writes"] = settling.listing
        services.admin["POST", "/api/writes/{id}/settle"] = settling.settle
        services.spawn(settling.expire())
        yield

    @hookimpl
    def applies(self, route: Route, tool: Tool | None, hook: str) -> bool:
        if tool is None:
            return hook == "wrap" and route.kind == "http"
        return tool.effect == "write" and (hook != "judge" or (tool.route is None and route.kind == "llm"))

    @hookimpl
    async def judge(self, call: Call, settings: repeats.Settings, services: Services) -> Refuse | None:
        """A tool inside the agent sends nothing through us, so its repeat is stopped where the model asks for it."""
        decision = await self._decide(Claim(call, settings, services.clock.now(), ()), call, services)
        if decision.action == "send":
            call.receipt.then(lambda released: released or self._ledger.record(call.id, records.free))
            return None
        return Refuse(Refusal("possible_duplicate", _ALREADY_MADE, decision.why), reasks=2)

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: repeats.Settings, services: Services) -> Result:
        if call.tool is None:
            _count_undeclared(call, settings, services)
            return await send(call)
        clock, pause = services.clock, 0.005
        claim = Claim(call, settings, clock.now(), self._ledger.awaited)
        deadline = clock.monotonic() + (call.timeout or LONGEST_WAIT_SECONDS)
        while (decision := await self._decide(claim, call, services)).action == "wait" and settings.mode == "enforce":
            await self._ledger.wait(decision.write.id, pause := min(2 * pause, 0.1))
            if call.receipt.delivered is False or clock.monotonic() > deadline:
                decision = decision._replace(action="unknown")
                break
        if decision.action in ("send", "resend"):
            return await self._send(call, send, claim, decision, settings.lease, services)
        result = _answer(decision)
        status = "repeat" if decision.action != "conflict" else "refused"
        shadow, details = settings.mode == "shadow", {"first_id": decision.write.id}
        call.report(
            "verdict",
            status,
            plugin="idempotency",
            code=result.code,
            reason=decision.why,
            shadow=shadow,
            details=details,
        )
        if shadow:
            return await send(call)
        # Once its own session has been told that it is done, a later repeat may be meant.
        told = decision.action == "duplicate" and decision.write.state == "done" and call.caller.session
        if not decision.write.heard and (decision.action == "replay" or (told and not decision.write.is_anonymous)):
            call.receipt.then(lambda heard: heard and self._ledger.record(decision.write.id, records.hear, True))
        return result

    async def _decide(self, claim: Claim, call: Call, services: Services) -> Decision:
        now = services.clock.now
        try:
            return await services.store.update(lambda rows: claim.decide(rows, now()), claim.keys, durable=True)
        except (StoreError, asyncio.CancelledError):
            # The claim may have been committed all the same, and nothing will be sent for it.
            self._ledger.record(call.id, records.free)
            raise

    async def _send(
        self, call: Call, send: Send, claim: Claim, decision: Decision, lease: float, services: Services
    ) -> Result:
        ledger, write = self._ledger, decision.write
        call.repeat_of = write.id if decision.action == "resend" else None
        if write.key and call.request and write.key != claim.key:
            call.request = replace(call.request, headers=call.request.headers.copy())
            call.request.headers[KEY_HEADER] = write.key

        def heard(delivered: bool) -> None:
            ledger.awaited.discard(write.id)
            ledger.record(write.id, records.hear, delivered, soon=delivered)

        async def record(result: Result, resent: bool = decision.action == "resend") -> None:
            try:
                # Once it is sent, the real result is returned whether or not the store is there to take it.
                with suppress(StoreError):
                    await self._ending(write.id, result, claim, resent)
            finally:
                ledger.closed(write.id)

        async def record_later(later: asyncio.Future[Result]) -> None:
            # One attempt's late refusal says nothing of the others.
            await record(await later, decision.action == "resend" or call.attempts > 1)

        ledger.opened(write.id, lease)
        ledger.awaited.add(write.id)
        call.receipt.then(heard)
        result = await send(call)
        if result.later:
            ledger.record(write.id, records.doubt, "it timed out, and is still open upstream", True)
            services.spawn(record_later(result.later), finish=True)
        else:
            await record(result)
        return result

    def _ending(self, write_id: str, result: Result, claim: Claim, resent: bool) -> asyncio.Future[object]:
        if result.did_nothing and not resent:
            return self._ledger.record(write_id, records.free)
        stopped_short = claim.resumes and (result.unfinished or (result.failed and not result.final))
        if result.did_nothing or result.in_doubt or stopped_short or (resent and result.status == 409):
            why = result.refusal.reason if result.refusal else f"the answer was HTTP {result.status}"
            return self._ledger.record(write_id, records.doubt, why, False)
        keep = claim.can_be_replayed and result.rest is None and len(result.body) <= KEPT_BYTES
        return self._ledger.record(write_id, records.finish, Reply.of(result) if keep else None)


def _count_undeclared(call: Call, settings: repeats.Settings, services: Services) -> None:
    """An undeclared write is never merged, but it does come between two writes of its session."""
    if (session := call.caller.session) and call.request and call.request.method not in SAFE_METHODS:
        services.store.update(lambda rows: rows.put(repeats.last_write_key(session), call.id, settings.ttl), soon=True)


def _answer(decision: Decision) -> Result:
    if decision.reply:
        return decision.reply.replayed()
    code, message = _REFUSALS.get(decision.action, _REFUSALS["duplicate"])
    refusal = Refusal(code, message, decision.why, {"first_id": decision.write.id})
    # This request was not sent, but the operation that it stands for may have been done.
    return Result.refusing(refusal, "idempotency", "unknown" if decision.action == "unknown" else "answered")
