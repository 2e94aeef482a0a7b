"""A policy in force. It never changes: a reload makes a new one, and a request keeps the one it began with."""

import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import translate
from functools import cached_property
from typing import Any, Literal

from reach_sidecar.catalogue import Catalogue, Plugin
from reach_sidecar.chain import Binding, Chain
from reach_sidecar.declared import Route, Tool
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.policy.held import Held
from reach_sidecar.policy.layers import Layer
from reach_sidecar.policy.source import Fault
from reach_sidecar.policy.spec import IdentitySpec, OutcomeSpec, RouteSpec, ToolSpec
from reach_sidecar.protocols.tool_list import parameter_docs
from reach_sidecar.protocols.urls import Origin, Segments
from reach_sidecar.refusals import Wording
from reach_sidecar.secrets import Secret
from reach_sidecar.services import Services
from reach_sidecar.settings import Settings


def is_glob(name: str) -> bool:
    return any(char in name for char in "*?[")


@dataclass(eq=False)
class ToolEntry:
    tool: Tool
    spec: ToolSpec
    layer: Layer
    # The method and path of its requests, whether its `http:` or its plugin's settings give them.
    endpoints: tuple[Endpoint, ...] = ()


class Names:
    """Tools by name. An exact name wins, then the first glob in the file."""

    def __init__(self, entries: Iterable[tuple[str, ToolEntry]] = ()) -> None:
        entries = list(entries)
        self._exact = {name: entry for name, entry in entries if not is_glob(name)}
        self._globs = [(re.compile(translate(name)).match, entry) for name, entry in entries if is_glob(name)]

    def get(self, name: str) -> ToolEntry | None:
        return self._exact.get(name) or next((entry for matches, entry in self._globs if matches(name)), None)


@dataclass(eq=False)
class Place:
    """A route and a tool together, or a route alone for what matches no tool."""

    route: "RouteEntry"
    entry: ToolEntry | None
    bindings: list[Binding]
    shadow: bool
    timeout: float | None
    outcome: OutcomeSpec | None
    refusal_status: int | None
    # Plugins that are off here, but on elsewhere on the route.
    for_tools: list[Binding] = field(default_factory=list)
    _chain: Chain | None = None
    _served: dict[Plugin, "Place"] = field(default_factory=dict)

    def chain(self, services: Services) -> Chain:
        if self._chain is None:
            self._chain = Chain(self.bindings, self.route.route, self.tool, services, self.for_tools)
        return self._chain

    def forget_chain(self) -> None:
        self._chain, self._served = None, {}

    def served_by(self, plugin: Plugin, services: Services) -> "Place":
        """This place, for the calls of a tool that the plugin has offered to a model."""
        if plugin not in self._served:
            owner = next((b for b in self.bindings if b.plugin is plugin), Binding(plugin, Settings()))
            chain = Chain(self.bindings, self.route.route, self.tool, services, self.for_tools, owner)
            self._served[plugin] = replace(self, _chain=chain)
        return self._served[plugin]

    @cached_property
    def tool(self) -> Tool | None:
        return self.entry.tool if self.entry else None

    @property
    def line(self) -> int:
        return (self.entry or self.route).layer.node.line

    @cached_property
    def view(self) -> tuple[Tool | None, dict[type, Any]]:
        """What `Turn.lookup` gives for this tool."""
        return self.tool, {b.plugin.settings: b.settings for b in self.bindings}


@dataclass(eq=False)
class RouteEntry:
    route: Route
    spec: RouteSpec
    layer: Layer
    tls: ssl.SSLContext | None
    proxy: Secret | None
    identity: IdentitySpec | None
    places: dict[ToolEntry | None, Place] = field(default_factory=dict)
    # HTTP tools by method and number of segments (None for any), and MCP tools by the server's name for them.
    endpoints: dict[tuple[str, int | None], list[ToolEntry]] = field(default_factory=dict)
    mcp_tools: Names = field(default_factory=Names)
    # Which requests that match no tool are refused.
    denies: Literal["none", "writes", "all"] = "none"

    @cached_property
    def sends(self) -> dict[str, list[Endpoint]]:
        """The paths of its own tools, by method."""
        found: dict[str, list[Endpoint]] = {}
        for entry in self.places:
            for endpoint in entry.endpoints if entry and entry.tool.route == self.route.name else ():
                found.setdefault(endpoint.method, []).append(endpoint)
        return found

    @cached_property
    def describes(self) -> set[Tool]:
        """The tools whose description the policy replaces here."""
        enforced = [place.tool for place in self.places.values() if place.tool and not place.shadow]
        return {tool for tool in enforced if tool.description or any(parameter_docs(tool.parameters).values())}

    def is_strict(self, services: Services) -> bool:
        own, *of_tools = self.places.values()
        # A tool that has a route is guarded there too. Any other has only this chance.
        last_chance = [place for place in of_tools if place.tool and place.tool.route in (None, self.route.name)]
        last_chance = [place for place in last_chance if not (place.tool and place.tool.server)]
        denies = self.denies != "none" and self.route.kind != "llm" and not own.shadow
        return own.chain(services).strict or denies or any(not place.shadow for place in last_chance)


class Ambiguous(Exception):
    """A request that servers would read in different ways, under different rules."""


@dataclass(eq=False)
class Policy:
    routes: dict[str, RouteEntry]
    tools: dict[str, ToolEntry]
    # Stands in for a route when traffic or an event has none.
    elsewhere: RouteEntry
    wording: Wording
    denies_unmatched: bool
    # What is valid, but is likely to be a slip that leaves something unguarded.
    warnings: list[Fault]
    catalogue: Catalogue

    def __post_init__(self) -> None:
        self.names = Names(self.tools.items())
        self.has_mcp = any(route.route.kind == "mcp" for route in self.routes.values())
        self.by_origin: dict[Origin, list[RouteEntry]] = {}
        self._by_prefix: dict[tuple[Origin, Segments], RouteEntry] = {}
        # The routes that the file names.
        self.upstreams = {name: route for name, route in self.routes.items() if route.route.kind != "local"}
        self.doors = {name: entry for name, entry in self.tools.items() if entry.tool.has_door}
        for route in sorted(self.upstreams.values(), key=lambda route: -len(route.spec.upstream.segments)):
            self.by_origin.setdefault(route.spec.upstream.origin, []).append(route)
            self._by_prefix.setdefault((route.spec.upstream.origin, route.spec.upstream.segments), route)
        self._lengths = sorted({len(prefix) for _, prefix in self._by_prefix}, reverse=True)

    @cached_property
    def secrets(self) -> Held:
        routes = [*self.routes.values(), self.elsewhere]
        settings = [
            binding.settings for route in routes for place in route.places.values() for binding in place.bindings
        ]
        return Held([*settings, *({"proxy": route.proxy, "identity": route.identity} for route in routes)])

    def home_of(self, name: str) -> Place | None:
        """Where a call of this tool is carried out, unless that is inside the agent."""
        entry = self.names.get(name)
        return self.routes[entry.tool.route].places[entry] if entry and entry.tool.route else None

    def routes_behind(self, name: str) -> set[RouteEntry]:
        """The routes of the tools that this one uses, and of those that they use."""
        homes = {used: home for used in self.tools[name].tool.uses if (home := self.home_of(used))}
        return {route for used, home in homes.items() for route in (home.route, *self.routes_behind(used))}

    def route_for(
        self, origin: Origin, readings: list[Segments], named: RouteEntry | None
    ) -> tuple[RouteEntry | None, list[Segments]]:
        """The route with the longest prefix, and the readings that lie under it. `named` wins a tie."""
        found: RouteEntry | None = None
        inside = []
        for segments in readings:
            for length in self._lengths:
                prefix = tuple(map(str.lower, segments[:length])) if length else ()
                if not (route := self._by_prefix.get((origin, prefix))):
                    continue
                route = named if named and named.spec.upstream.segments == prefix else route
                if found not in (None, route):
                    raise Ambiguous(f"the path can be read as belonging to route {route.route.name} or to another")
                found = route
                inside.append(segments)
                break
        return found, inside
