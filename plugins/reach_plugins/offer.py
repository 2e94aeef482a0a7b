from collections.abc import Mapping

from reach_sidecar import api
from reach_sidecar.api import Call, OfferTool, Refusal, Refuse, Route, Services, Tool, ToolSpec, Turn, hookimpl

_WITHDRAWN = Refusal("unavailable", "This tool is no longer available. Go on without it.", "no longer offered")


class Offering(api.Settings, frozen=True):
    parallel: bool = False
    after: tuple[str, ...] = ()


class Offer:
    """Adds a read tool to the model's list, and runs its calls before the agent gets the reply."""

    kind = "optimiser"
    rank = 5
    key = "offer"
    Settings = Offering

    @hookimpl
    def check(self, tool: Tool | None, tools: Mapping[str, Tool], settings: Offering, named: bool) -> str | None:
        if not named:
            return None
        if tool is None:
            return "offer each tool by itself, with `offer: true` on the tool"
        if not (tool.has_door and tool.description):
            return "the model needs a description, and the sidecar a way to run it, such as http: with parameters"
        if tool.effect != "read":
            return f"only a read is run without the agent; give {tool.name} `effect: read` if it is one"
        if unknown := [name for name in settings.after if name not in tools or name == tool.name]:
            return f"after names {unknown[0]}, which is not another declared tool"
        return None

    @hookimpl
    def applies(self, route: Route) -> bool:
        return route.kind == "llm"

    @hookimpl
    def edit_request(self, turn: Turn, services: Services) -> list[OfferTool]:
        if turn.tools_fixed or turn.route.kind != "llm" or not (turn.can_serve or turn.forced):
            return []
        # A tool of the agent's own keeps its name.
        tools = [tool for _, tool, _ in services.engine.settings(Offering) if tool and tool.name not in turn.tools]
        found = [(tool, turn.settings_for(tool.name, Offering)) for tool in tools]
        return [OfferTool(ToolSpec.of(tool), "", own.parallel, own.after) for tool, own in found if own]

    @hookimpl
    def judge(self, call: Call) -> Refuse | None:
        """A conversation keeps the tools that it was offered, whatever the policy says by now."""
        if call.served and call.turn and not call.turn.settings_for(call.name or "", Offering):
            return Refuse(_WITHDRAWN, reasks=2)
        return None
