import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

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

    def __init__(self) -> None:
        # A check is of one tool at a time, so this has the policy being checked, and what its tools so far wait for.
        self._checked: tuple[object, dict[str, tuple[str, ...]]] = (None, {})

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
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name):
            return "providers take only names of up to 64 letters, digits, dashes and underscores; rename the tool"
        for name in settings.after:
            if not (name in tools and tools[name].has_door and tools[name].effect == "read"):
                return f"after names {name}, which is not a read tool that the sidecar runs"
        return self._cycle(tools, tool.name, settings.after)

    def _cycle(self, tools: Mapping[str, Tool], name: str, after: tuple[str, ...]) -> str | None:
        waits = self._checked[1] if self._checked[0] is tools else {}
        try:
            TopologicalSorter(waits | {name: after}).prepare()
        except CycleError as error:
            return f"these wait for each other: {' -> '.join(error.args[1])}; break the cycle"
        self._checked = tools, waits | ({name: after} if after else {})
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
