from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Literal

from reach_plugins.confirm import approvals, chat
from reach_plugins.confirm.approvals import Approval
from reach_plugins.confirm.operators import Operators
from reach_plugins.confirm.triggers import Rules, can_hold, why_hold
from reach_sidecar import api
from reach_sidecar.api import Call, Edit, Hold, Refusal, Refuse, Result, Send, Services, Tool, Turn, hookimpl

_HELD = "Not carried out yet: a person must confirm it first. Tell the user, and do not make the call again until told."
_DENIED = "Not carried out: a person declined this call. Do not make it again, or another way round."


class Confirm:
    """Holds a risky call until a person approves it: a hard stop outside the model."""

    kind = "guard"
    rank = {"edit_request": 20, "judge": 50, "wrap": 20}
    Settings = Rules
    lint_rules = ("write-confirmation",)

    @hookimpl
    def wanted(self, tool: Tool | None) -> bool:
        return bool(tool and tool.risk)

    @hookimpl
    def applies(self, route: api.Route, tool: Tool | None, hook: str) -> bool:
        return hook != "wrap" or tool is not None or route.kind == "mcp"

    @hookimpl
    def lint(
        self, subject: api.Subject, settings: Rules | None, model_settings: Sequence[Rules | None]
    ) -> Iterator[api.Finding]:
        tool = subject.tool
        # The steps of a tool that uses others are confirmed by themselves.
        if tool is None or tool.effect != "write" or (tool.uses and not tool.risk):
            return
        here, *asked = (
            bool(rules and subject.enforces(rules) and can_hold(tool, rules)) for rules in (settings, *model_settings)
        )
        if here or (asked and all(asked)):
            return
        if tool.risk or (settings and can_hold(tool, settings)):
            en, zh = "turn confirm on for it, in enforce mode", "请为它以 enforce 模式启用 confirm"
        else:
            en, zh = "give it a `risk`, or `confirm` with a `when`", "请为它设置 `risk`，或带 `when` 的 `confirm`"
        yield api.Finding("write-confirmation", f"no one ever confirms this write; {en}", f"这个写操作无人确认；{zh}")

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._operators = operators = Operators(services)
        services.admin["GET", "/api/approvals"] = operators.listing
        for step in ("approve", "deny"):
            services.admin["POST", f"/api/approvals/{{id}}/{step}"] = partial(operators.decide, step)
        yield

    @hookimpl
    async def edit_request(self, turn: Turn, services: Services) -> list[Edit]:
        return await chat.edits_for(turn, services)

    @hookimpl
    async def judge(self, call: Call, settings: Rules, services: Services) -> Hold | Refuse | None:
        """A request is held in `wrap`, inside idempotency, so that the repeat of an approved write is not."""
        if call.turn is None or call.stage != "proposed" or call.is_lookup:
            return None
        call.turn.kept[chat.WATCH] = True
        if not (reason := why_hold(call, settings)):
            return None
        if settings.mode == "shadow":
            return Hold(Refusal("pending_confirm", _HELD, reason))
        approval, refusal = await self._ask(call, settings, reason, services)
        if refusal:
            return Hold(refusal) if refusal.code == "pending_confirm" else Refuse(refusal)
        call.receipt.then(lambda released: released or _conclude(approval, call, "refund", services))
        return None

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Rules, services: Services) -> Result:
        if call.name is None or call.is_lookup or not (reason := why_hold(call, settings)):
            return await send(call)
        # A claim comes before its approval, so a repeat may be of a write that never had one.
        if call.repeat_of and await services.store.get(approvals.spent_key(call), str):
            return await send(call)
        if settings.mode == "shadow":
            call.report("verdict", "held", plugin="confirm", code="pending_confirm", reason=reason, shadow=True)
            return await send(call)
        approval, refusal = await self._ask(call, settings, reason, services)
        if refusal:
            return Result.refusing(refusal, "confirm")
        result = await send(call)
        if result.did_nothing:
            _conclude(approval, call, "refund", services)
        elif not result.in_doubt:
            call.receipt.then(lambda heard: heard and _conclude(approval, call, "heard", services))
        return result

    async def _ask(self, call: Call, rules: Rules, reason: str, services: Services) -> tuple[Approval, Refusal | None]:
        now, wording = services.clock.now, services.engine.wording
        approval, answer = await services.store.update(
            lambda rows: approvals.ask(rows, call, rules, reason, now()), [approvals.exact_key(call)], durable=True
        )
        if answer in ("go", "asked"):
            status = "requested" if answer == "asked" else approval.state
            call.report(
                "approval",
                status,
                plugin="confirm",
                reason=reason,
                details={"approval_id": approval.id, "by": approval.by},
            )
        if answer in ("go", "repeat"):
            return approval, None
        data = {"id": approval.id, "summary": approval.summary}
        if answer == "denied":
            return approval, Refusal("denied", _DENIED, "declined", data)
        if answer == "asked" and rules.webhook:
            services.spawn(self._operators.announce(approval, rules.webhook))
        standard = wording.say(Refusal("pending_confirm", _HELD))
        say = chat.sentence(call, approval, rules, standard, wording.language) if call.stage == "proposed" else None
        return approval, Refusal("pending_confirm", _HELD, reason, data, say=say)


def _conclude(approval: Approval, call: Call, outcome: Literal["refund", "heard"], services: Services) -> object:
    now = services.clock.now()
    return services.store.update(lambda rows: approvals.conclude(rows, approval.id, call.id, outcome, now))
