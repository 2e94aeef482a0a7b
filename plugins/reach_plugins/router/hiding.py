"""Which tools the router took out of a conversation's list, and what stands in for them."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from reach_plugins.router import served, shortlist
from reach_plugins.router.settings import Routing
from reach_plugins.router.toolsets import Toolset, size_of
from reach_sidecar.api import DropTools, Edit, OfferTool, ToolSpec, Turn

_WORTH_IT = 2 * sum(map(size_of, served.TOOLS))
_TOO_LITTLE = "a shortlist would save too little to be worth an extra round"


class Plan(NamedTuple):
    why: str
    scores: list[tuple[str, float]]
    unlisted: list[str]
    groups: dict[str, list[str]]
    offers: list[ToolSpec]
    saved: int

    @property
    def hidden(self) -> list[str]:
        return [*self.unlisted, *(name for members in self.groups.values() for name in members)]

    def edits(self) -> list[Edit]:
        return [DropTools(tuple(self.hidden), unless_forced=True), *map(OfferTool, self.offers)] if self.offers else []

    def note(self, turn: Turn) -> dict[str, Any]:
        """For `turn.kept`, which is stored with every reply. So a set of tools is one bit for each in the list."""

        def mask(names: Collection[str]) -> str:
            return f"{sum(1 << at for at, name in enumerate(turn.tools) if name in names):x}"

        behind = {group: mask(set(members)) for group, members in self.groups.items()}
        return {"behind": behind | {served.CALL.name: mask(set(self.hidden))}, "saved": self.saved}


def behind(turn: Turn, stand_in: str) -> list[str] | None:
    """The tools that can be called through this one, or None if it is not one of ours that makes calls."""
    if (mask := turn.kept.get("router", {}).get("behind", {}).get(stand_in)) is None:
        return None
    bits = int(mask, 16)
    return [name for at, name in enumerate(turn.tools) if bits >> at & 1]


def plan(turn: Turn, settings: Routing, toolset: Toolset, routed: str | None, *, scored: bool = False) -> Plan:
    """With `scored`, the tools are ranked even where that can change nothing."""
    if any(tool.name in turn.tools for tool in served.TOOLS):
        return Plan("the agent has tools with the names of the router's own", [], [], {}, [], 0)
    forced = turn.forced
    # A tool in another mode than its route's could be dropped while its stand-in was only in shadow.
    movable = {
        name: None
        for name, own in toolset.settings.items()
        if own.mode == settings.mode and name not in turn.dropped and name not in forced
    }
    groups, offers = {}, []
    for title, group in settings.groups.items():
        members = [name for name in movable if any(fnmatchcase(name, pattern) for pattern in group.tools)]
        if members and title not in turn.tools:
            groups[title] = members
            actions = [(turn.tools[name], toolset.descriptions[name]) for name in members]
            offers.append(served.group_tool(title, group.description, actions))
            for name in members:
                del movable[name]

    choice = shortlist.Shortlist(None, "`keep` is off" if settings.keep is None else "there are few enough", [])
    if settings.keep is not None and len(movable) > settings.keep:
        choice = shortlist.Shortlist(None, _TOO_LITTLE, [])
        if scored or sum(toolset.sizes[name] for name in movable) > _WORTH_IT:
            choice = shortlist.choose(toolset.index, turn.messages, movable, settings.keep)
    unlisted, why = [], choice.why
    if choice.names is not None:
        needed = {routed, *choice.names, *(call.name for message in turn.messages for call in message.calls)}
        unlisted = [name for name in movable if name not in needed]
        if sum(toolset.sizes[name] for name in unlisted) <= _WORTH_IT:
            unlisted, why = [], _TOO_LITTLE
    offers += served.TOOLS if unlisted else [served.DESCRIBE] if groups else []
    found = Plan(why, choice.scores, unlisted, groups, offers, 0)
    return found._replace(saved=sum(toolset.sizes[name] for name in found.hidden) - sum(map(size_of, offers)))
