from collections.abc import AsyncIterator

from reach_plugins.router import hiding, rules, served
from reach_plugins.router.savings import Savings, request_bytes
from reach_plugins.router.settings import Routing
from reach_plugins.router.toolsets import Toolset, Toolsets
from reach_sidecar.api import (
    Answer,
    Call,
    Edit,
    Event,
    Result,
    Route,
    Services,
    Tool,
    Turn,
    Verdict,
    hookimpl,
    jsontext,
)

LOOKUPS = (served.LIST.name, served.DESCRIBE.name)


def _direct(turn: Turn, toolset: Toolset) -> rules.Routed:
    if not (matchers := [matcher for matcher in toolset.matchers if matcher.tool not in turn.dropped]):
        return rules.Routed(None, "no read tool on offer has rules")
    spoken = [message for message in turn.messages if message.role != "system"]
    if not spoken or spoken[-1].role != "user":
        return rules.Routed(None, "the last message is not the user's")
    if not spoken[-1].is_only_text:
        return rules.Routed(None, "the message holds more than text")
    routed = rules.route(spoken[-1].text, matchers, opening=len(spoken) == 1 and not turn.continues)
    if routed.call and not turn.can_invent:
        return rules.Routed(None, "the model could not go on from a call that it did not make")
    return routed


def _reachable(turn: Turn) -> list[str]:
    """All but what other plugins took away. It is no mistake to reach a listed tool the long way."""
    hidden = set(hiding.behind(turn, served.CALL.name) or ())
    return [name for name, tool in turn.tools.items() if tool.plain and (name in hidden or name not in turn.dropped)]


class Router:
    """Answers plain requests with a call, and shows the model only the tools that it is likely to need."""

    kind = "optimiser"
    rank = {"edit_request": 30, "judge": 10, "serve": 30, "observe": 30, "explain": 30}
    Settings = Routing

    def __init__(self) -> None:
        self._toolsets = Toolsets()

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        self._savings = Savings(services.metrics)
        yield

    @hookimpl
    def applies(self, route: Route) -> bool:
        return route.kind == "llm"

    @hookimpl
    def check(self, tool: Tool | None, settings: Routing) -> str | None:
        if not tool and (settings.rules or settings.keywords or settings.examples):
            return "`rules`, `keywords` and `examples` are about one tool, so set them on that tool"
        if tool and settings.rules and tool.effect != "read":
            return "only a read is called without the model; add `effect: read` if this is one, or remove `rules`"
        return None

    @hookimpl
    async def edit_request(self, turn: Turn, settings: Routing | None) -> list[Edit]:
        if not turn.tools_fixed:
            turn.kept.pop("router", None)
        if not turn.tools:
            return []
        toolset = await self._toolsets.of(turn)
        call = _direct(turn, toolset).call
        edits: list[Edit] = []
        if settings and not turn.tools_fixed:
            plan = hiding.plan(turn, settings, toolset, call[0] if call else None)
            if edits := plan.edits():
                turn.kept["router"] = plan.note(turn) | {"mode": settings.mode}
        mode = turn.kept.get("router", {}).get("mode", "enforce")
        if call and any(each and each.mode == "shadow" for each in (settings, toolset.settings[call[0]])):
            turn.report("edit", "Answer", plugin="router", tool=call[0], known_tool=True, shadow=True)
            self._savings.add(turn.route.name, "shadow", request_bytes(turn, toolset.bytes), 1)
            if mode == "shadow":
                return edits
            call = None
        self._savings.open(turn, mode, toolset.bytes, answered=call is not None)
        return [*edits, Answer(call=call)] if call else edits

    @hookimpl
    def judge(self, call: Call) -> Verdict | None:
        if not (turn := call.turn) or call.stage != "proposed":
            return None
        self._savings.proposed(call, turn)
        if not call.served or (members := hiding.behind(turn, call.name or "")) is None:
            return None
        return served.redirect(call, _reachable(turn) if call.name == served.CALL.name else members)

    @hookimpl
    async def serve(self, call: Call) -> Result | None:
        if not (call.served and call.name in LOOKUPS and (turn := call.turn)):
            return None
        toolset, given = await self._toolsets.of(turn), call.arguments if isinstance(call.arguments, dict) else {}
        if call.name == served.LIST.name:
            hidden = hiding.behind(turn, served.CALL.name) or []
            body = jsontext.dumps(served.listing(toolset, hidden, given.get("query")))
        else:
            body = jsontext.dumps(served.definitions(toolset, _reachable(turn), given.get("names")))
        self._savings.served(call, turn, body)
        return Result(body=body)

    @hookimpl
    def observe(self, event: Event) -> None:
        self._savings.observe(event, LOOKUPS)

    @hookimpl
    def explain(self, turn: Turn, settings: Routing | None) -> list[str]:
        toolset = Toolset(turn)
        call, why = _direct(turn, toolset)
        if call:
            written = f"{call[0]} {jsontext.dumps(call[1]).decode()}"
            lines = [f"Calls {written} without the model, unless a guard objects: {why}."]
        else:
            lines = [f"Asks the model: {why}."]
        if settings:
            plan = hiding.plan(turn, settings, toolset, call[0] if call else None, scored=True)
            lines += [f"Offers {', '.join(members)} as {group}." for group, members in plan.groups.items()]
            hides = f"Hides {len(plan.unlisted)} of {len(turn.tools)} tools" if plan.unlisted else "Makes no shortlist"
            lines.append(f"{hides}: {plan.why}.")
            lines += [f"  {score:5.1f}  {name}" for name, score in plan.scores[: settings.keep]]
            if plan.offers:
                lines.append(f"Saves {plan.saved:,} of {toolset.bytes:,} bytes of tools on each request.")
        return lines
