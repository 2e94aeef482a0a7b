from collections.abc import AsyncIterator
from functools import partial

from prometheus_client import Counter

from reach_plugins.budget import handing, loops
from reach_plugins.budget.allowance import CARRIED, Allowance, caps_on
from reach_plugins.budget.tally import Tally, Used
from reach_sidecar import api
from reach_sidecar.api import (
    Answer,
    Call,
    Edit,
    Event,
    Lru,
    Notice,
    Pin,
    Refusal,
    Refuse,
    Result,
    Send,
    Services,
    Tool,
    Turn,
    hookimpl,
)

CONCLUDE = "This conversation has used its budget of {}. Make no more tool calls. Conclude now with what you have."
LOOPING = (
    "You have made the same call {} times and got the same result. Do not make it again: change course, or conclude."
)


def _reached(*limits: tuple[str, float, float | None]) -> str | None:
    return next((f"{limit:.12g} {what}" for what, used, limit in limits if limit is not None and used >= limit), None)


def _stop(reached: str) -> Refusal:
    return Refusal("budget_exceeded", f"Not run. {CONCLUDE.format(reached)}", f"the cap of {reached} is reached")


def _hands_over(tool: Tool | None) -> bool:
    return tool is not None and tool.server == "handoff"


class Budget:
    """Asks the model to conclude when a session has used its share, and stops it at a cap."""

    kind = "guard"
    # Inside idempotency and the cache, whose repeats cost nothing, and around all of a call's attempts.
    rank = {"edit_request": 50, "judge": 40, "wrap": 35, "observe": 10}
    Settings = Allowance

    def __init__(self) -> None:
        self._tally = Tally()
        # By session: the settings on its model's route, which also bind what it hands over on another.
        self._at_model: Lru[str, Allowance] = Lru(50_000)

    @hookimpl
    def wanted(self, tool: Tool | None) -> bool:
        return _hands_over(tool)

    @hookimpl
    def applies(self, tool: Tool | None, hook: str) -> bool:
        return hook != "wrap" or bool(tool and tool.server)

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        services.store.expendable.add("budget:")
        self._cost = Counter(
            "reach_cost", "What model calls cost, by the policy's prices.", ["route"], registry=services.metrics
        )
        yield

    @hookimpl
    async def edit_request(self, turn: Turn, settings: Allowance | None, services: Services) -> list[Edit]:
        if not (settings and (session := turn.caller.session) and turn.route.kind == "llm"):
            return []
        used = await self._tally.of(session, services, is_new=turn.opens)
        turn.kept["budget"] = told = turn.kept.get("budget", "")
        self._at_model.put(session, settings)
        caps = caps_on(turn.caller, settings)
        spending = ("tokens", used.tokens, caps.get("tokens")), ("in cost", used.cost, caps.get("cost"))
        if reached := _reached(("turns", used.turns, settings.max_turns), *spending):
            return [Answer(refusal=_stop(reached))]
        self._tally.add(session, Used(turns=1), services)
        edits: list[Edit] = [] if settings.temperature is None else [Pin(settings.temperature)]
        if settings.repeats and await api.aside(turn.unseen, partial(loops.is_looping, turn, settings.repeats)):
            edits.append(Notice(api.NOTE + LOOPING.format(settings.repeats)))
        calls = [("tool calls", used.calls, limit) for limit in (caps.get("calls"), settings.calls)]
        reached = _reached(*calls, ("tokens", used.tokens, settings.tokens), ("in cost", used.cost, settings.cost))
        if reached and reached != told:
            turn.kept["budget"] = reached
            edits.append(Notice(api.NOTE + CONCLUDE.format(reached)))
        return edits

    @hookimpl
    async def judge(self, call: Call, settings: Allowance, services: Services) -> Refuse | None:
        session = call.caller.session
        if not session or call.own or call.parent or (call.stage == "executing" and call.link):
            return None  # A step counts with its workflow, and a linked call when the model asked for it.
        used = await self._tally.of(session, services)
        if call.stage == "executing" and call.tool is None and used.turns:
            return None  # An undeclared tool is never linked, but this session's calls are counted at its model.
        if reached := _reached(("tool calls", used.calls, caps_on(call.caller, settings).get("calls"))):
            return Refuse(_stop(reached), reasks=0)
        self._tally.add(session, Used(calls=1), services)
        if call.stage == "proposed":
            loops.remember(call)
            call.receipt.then(lambda released: None if released else self._tally.add(session, Used(calls=-1), services))
        return None

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Allowance, services: Services) -> Result:
        caller, allowances = call.caller, [settings]
        if (at_model := self._at_model.get(caller.session or "")) and at_model.mode == "enforce":
            allowances.append(at_model)
        caps, dearest = caps_on(caller, *allowances), next((each.dearest for each in allowances if each.prices), None)
        account = handing.Account(call, self._tally, dearest, services)
        left = await account.left_of(caps)
        if _hands_over(call.tool) and (spent := [name for name in left if not left[name]]):
            refusal = _stop(f"{caps[spent[0]]:.12g} {CARRIED[spent[0]]}")
            if settings.mode == "enforce":
                return Result.refusing(refusal, "budget")
            call.report("verdict", "refused", plugin="budget", code=refusal.code, reason=refusal.reason, shadow=True)
        # Steps stay in this session, so each works out for itself what is left by then.
        if settings.mode == "enforce" and not (call.tool and call.tool.uses):
            call.caller = caller.carrying(**left)
        result = None
        try:
            return (result := await send(call))
        finally:
            call.caller = caller
            account.close(result)

    @hookimpl
    def observe(self, event: Event, settings: Allowance, services: Services) -> None:
        if event.event != "turn" or not (details := event.details) or not event.caller.session:
            return
        read, cached, written = (details[kind + "_tokens"] for kind in ("input", "cached", "output"))
        cost = 0.0
        if price := settings.price(details["model"]):
            cost = price.of(read, cached, written)
            details["cost"] = round(cost, 9)
            self._cost.labels(event.route).inc(cost)
        self._tally.add(event.caller.session, Used(tokens=read + written, cost=cost), services)
