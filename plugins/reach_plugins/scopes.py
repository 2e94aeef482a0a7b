from fnmatch import fnmatchcase
from typing import Literal

from reach_sidecar import api
from reach_sidecar.api import Call, Caller, DropTools, Refusal, Refuse, Tool, Turn, hookimpl


class Grants(api.Settings, frozen=True):
    scope: str | None = None
    everyone: tuple[str, ...] = ()
    actors: dict[str, tuple[str, ...]] = {}
    roles: dict[str, tuple[str, ...]] = {}
    reads: Literal["open", "grant"] = "open"
    undeclared: Literal["open", "grant"] = "grant"

    def allow(self, name: str, tool: Tool | None, caller: Caller) -> bool:
        if (self.undeclared if tool is None else self.reads if tool.effect == "read" else "grant") == "open":
            return True
        granted = [*self.everyone, *self.actors.get(caller.actor or "", ())]
        granted += [scope for role in caller.roles for scope in self.roles.get(role, ())]
        return any(fnmatchcase(self.scope or name, scope) for scope in granted)


class Scopes:
    """Everyone may read, and only those granted its scope may use any other tool."""

    kind = "guard"
    rank = {"edit_request": 10, "judge": 20}
    Settings = Grants

    @hookimpl
    def check(self, tool: Tool | None, settings: Grants) -> str | None:
        return "`scope` names one tool's scope, so set it on that tool" if settings.scope and not tool else None

    @hookimpl
    def edit_request(self, turn: Turn) -> list[DropTools]:
        if turn.tools_fixed:
            return []
        forbidden = tuple(
            name
            for name in (*turn.tools, *turn.offered)
            if (grants := turn.settings_for(name, Grants))
            and not grants.allow(turn.called(name), turn.declared(name), turn.caller)
        )
        return [DropTools(forbidden)] if forbidden else []

    @hookimpl
    def judge(self, call: Call, settings: Grants) -> Refuse | None:
        if call.is_lookup or call.name is None or settings.allow(call.name, call.tool, call.caller):
            return None
        who = "This user" if call.caller.actor or call.caller.roles else "The user is not identified, and so"
        message = f"{who} may not use the tool {call.name[:200]}. Do not try it again, or another way round; say so."
        scope = settings.scope or (call.tool.name if call.tool else "of an undeclared tool")
        return Refuse(Refusal("forbidden", message, f"no grant for the scope {scope}"))
