from collections.abc import AsyncIterator
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta
from prometheus_client import Counter

from reach_plugins.budget import loops
from reach_plugins.budget.tally import Tally, Used
from reach_sidecar import api
from reach_sidecar.api import Answer, Call, Edit, Event, Notice, Pin, Refusal, Refuse, Services, Turn, hookimpl

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
CONCLUDE = "This conversation has used its budget of {}. Make no more tool calls. Conclude now with what you have."
LOOPING = (
    "You have made the same call {} times and got the same result. Do not make it again: change course, or conclude."
)


class Price(api.Section, frozen=True):
    """For a million tokens."""

    input: Amount
    output: Amount
    cached: Amount | None = None


class Allowance(api.Settings, frozen=True):
    calls: Count | None = 15
    tokens: Count | None = None
    cost: Amount | None = None
    stop_at: Count | None = None
    max_turns: Count | None = None
    max_tokens: Count | None = None
    max_cost: Amount | None = None
    repeats: Annotated[int, Meta(ge=2, le=loops.REMEMBERED)] | None = 3
    temperature: Amount | None = None
    prices: dict[str, Price] = {}

    def __post_init__(self) -> None:
        if (self.cost is not None or self.max_cost is not None) and not self.prices:
            raise ValueError('a limit on cost needs prices, as in prices: {"gpt-5*": {input: 1.25, output: 10}}')


def _reached(*limits: tuple[str, float, float | None]) -> str | None:
    return next((f"{limit:.12g} {what}" for what, used, limit in limits if limit is not None and used >= limit), None)


def _stop(reached: str) -> Refusal:
    return Refusal("budget_exceeded", f"Not run. {CONCLUDE.format(reached)}", f"the cap of {reached} is reached")


class Budget:
    """Asks the model to conclude when a session has used its share, and stops it at a cap."""

    kind = "guard"
    rank = {"edit_request": 50, "judge": 40, "observe": 10}
    Settings = Allowance

    def __init__(self) -> None:
        self._tally = Tally()

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._cost = Counter(
            "reach_cost", "What model calls cost, by the policy's prices.", ["route"], registry=services.metrics
        )
        yield

    @hookimpl
    async def edit_request(self, turn: Turn, settings: Allowance | None, services: Services) -> list[Edit]:
        if not (settings and (session := turn.caller.session) and turn.route.kind == "llm"):
            return []
        used = await self._tally.of(session, services, is_new=turn.minted and not turn.kept)
        turn.kept["budget"] = told = turn.kept.get("budget", "")
        caps = [("turns", used.turns, settings.max_turns), ("tokens", used.tokens, settings.max_tokens)]
        if reached := _reached(*caps, ("in cost", used.cost, settings.max_cost)):
            return [Answer(refusal=_stop(reached))]
        self._tally.add(session, Used(turns=1), services)
        edits: list[Edit] = [] if settings.temperature is None else [Pin(settings.temperature)]
        if settings.repeats and loops.is_looping(turn, settings.repeats):
            edits.append(Notice(api.NOTE + LOOPING.format(settings.repeats)))
        calls = [("tool calls", used.calls, limit) for limit in (settings.stop_at, settings.calls)]
        reached = _reached(*calls, ("tokens", used.tokens, settings.tokens), ("in cost", used.cost, settings.cost))
        if reached and reached != told:
            turn.kept["budget"] = reached
            edits.append(Notice(api.NOTE + CONCLUDE.format(reached)))
        return edits

    @hookimpl
    async def judge(self, call: Call, settings: Allowance, services: Services) -> Refuse | None:
        session = call.caller.session
        if not session or call.own or (call.stage == "executing" and call.link):
            return None  # A linked call was counted when the model asked for it.
        used = await self._tally.of(session, services)
        if call.stage == "executing" and call.tool is None and used.turns:
            return None  # An undeclared tool is never linked, but this session's calls are counted at its model.
        if reached := _reached(("tool calls", used.calls, settings.stop_at)):
            return Refuse(_stop(reached), reasks=0)
        self._tally.add(session, Used(calls=1), services)
        if call.stage == "proposed":
            loops.remember(call)
            call.receipt.then(lambda released: None if released else self._tally.add(session, Used(calls=-1), services))
        return None

    @hookimpl
    def observe(self, event: Event, settings: Allowance, services: Services) -> None:
        if event.event != "turn" or not (details := event.details) or not event.caller.session:
            return
        read, cached, written = (details[kind + "_tokens"] for kind in ("input", "cached", "output"))
        prices, model, cost = settings.prices, details["model"], 0.0
        # A model that has no price counts at the highest, so that a new snapshot's name does not lift a cap.
        dearest = max(prices.values(), key=lambda price: price.output, default=None)
        if price := prices.get(model) or next((prices[name] for name in prices if fnmatchcase(model, name)), dearest):
            cached_price = price.input if price.cached is None else price.cached
            cost = max(0, (read - cached) * price.input + cached * cached_price + written * price.output) / 1e6
            details["cost"] = round(cost, 9)
            self._cost.labels(event.route).inc(cost)
        self._tally.add(event.caller.session, Used(tokens=read + written, cost=cost), services)
