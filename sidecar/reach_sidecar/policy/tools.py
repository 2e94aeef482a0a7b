"""What each entry under `tools:` declares, and whether that makes sense."""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import msgspec

from reach_sidecar import limits
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.declared import Route, Served, Tool
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.policy.compiled import ToolEntry, is_glob
from reach_sidecar.policy.layers import Layer, bind
from reach_sidecar.policy.source import Node
from reach_sidecar.policy.spec import ToolSpec
from reach_sidecar.policy.typed import Converter, suggest
from reach_sidecar.protocols.values import mapping

_OF_A_REQUEST = {"http", "mcp", "match", "link"}
_ANY_OBJECT = {"type": "object", "properties": {}}


class Server(NamedTuple):
    plugin: str
    served: Served
    endpoints: tuple[Endpoint, ...] = ()


def server_of(layer: Layer, catalogue: Catalogue, converter: Converter) -> Server | None:
    """The plugin that carries the tool out, if one does."""
    names = [name for name, mention in layer.mentions.items() if mention.on and "declare" in catalogue[name].hooks]
    if not names:
        return None
    if len(names) > 1:
        converter.fault(layer.node, f"a tool is carried out in one way; keep one of {' and '.join(names)}")
    plugin = catalogue[names[0]]
    if binding := bind(plugin, [layer], Route(""), None, converter):
        endpoints = tuple(each for each in msgspec.structs.astuple(binding.settings) if isinstance(each, Endpoint))
        return Server(plugin.name, plugin.ask("declare", settings=binding.settings), endpoints)
    return Server(plugin.name, Served(over=("llm", "http") if "route" in layer.node.value else ()))


def check_keys(name: str, node: Node, route: Route | None, server: Server | None, converter: Converter) -> None:
    given, fault = node.value or {}, converter.fault
    if server:
        over = server.served.over
        for key in given.keys() & (_OF_A_REQUEST if over else _OF_A_REQUEST | {"route", "outcome"}):
            fault(given[key], f"{name} is carried out by {server.plugin}, which takes no {key}; remove it")
        if over and ("route" not in given or (route and route.kind not in over)):
            fault(node, f"{server.plugin} sends over a route of kind {' or '.join(over)}; name one with route:")
        if "parameters" in given and isinstance(given["parameters"].value, bool):
            fault(given["parameters"], "a caller is shown these parameters; give a schema, as in {type: object}")
        if is_glob(name):
            fault(node, f"{server.plugin} carries out one tool; give {name} an exact name")
    elif "route" not in given:
        for key in given.keys() & {*_OF_A_REQUEST, "outcome", "sla", "timeout", "refusal_status"}:
            fault(given[key], f"{key} is for a tool that runs over a route; add route: to tool {name}")
    elif route and route.kind == "mcp":
        for key in given.keys() & {"http", "match", "link"}:
            fault(given[key], f"{route.name} is an MCP route, whose tools go by name; remove {key}")
    elif route and "http" not in given:
        fault(node, f"tool {name} needs http: with its method and path, as in `http: GET /orders/{{id}}`")
    elif route and ("mcp" in given or is_glob(name)):
        fault(node, f"an HTTP request is one tool's; give {name} an exact name, and no mcp: key")


def declared(name: str, spec: ToolSpec, server: Server | None) -> Tool:
    effect = spec.effect or (spec.http and ("read" if spec.http.method in ("GET", "HEAD") else "write"))
    tool = Tool(
        name, spec.route, effect or ("write" if spec.risk else None), spec.risk, spec.description, spec.parameters
    )
    if server:
        served = server.served
        tool = replace(tool, route=spec.route or local_route(server.plugin), effect=tool.effect or served.effect)
        tool = replace(tool, description=spec.description or served.description, server=server.plugin, uses=served.uses)
        tool = replace(tool, parameters=spec.parameters or served.parameters or _ANY_OBJECT)
    names = {*(spec.http.names if spec.http else ()), *spec.link, *mapping(mapping(tool.parameters).get("properties"))}
    has_door = bool(server or (spec.http and spec.description and isinstance(spec.parameters, dict)))
    return replace(tool, argument_names=frozenset(names), has_door=has_door)


def local_route(plugin: str) -> str:
    """No route of a policy can have this name."""
    return f"_{plugin}"


def _unusable(entry: ToolEntry | None, name: str, callable_: list[str]) -> str | None:
    if entry is None or is_glob(name):
        return f"is not declared; {suggest(name, callable_)}"
    if not entry.tool.route:
        return "runs inside the agent; give it a route"
    # Only a declared write is made once, and an MCP tool that does not say may well be one.
    return None if entry.tool.effect else "may write; give it effect: read or effect: write"


def resolve_uses(tools: dict[str, ToolEntry], converter: Converter) -> None:
    """Check the tools that use others, and make a write of each that uses one."""
    users = {name: entry for name, entry in tools.items() if entry.tool.uses}
    callable_ = [name for name, entry in tools.items() if entry.tool.route and not is_glob(name)]

    def fault(entry: ToolEntry, message: str, used: str | None = None) -> None:
        node = entry.layer.mentions[str(entry.tool.server)].node
        converter.fault((used and node.find(used)) or node, message)

    for name, entry in users.items():
        for used in entry.tool.uses:
            if why := _unusable(tools.get(used), used, callable_):
                fault(entry, f"{name} uses {used}, which {why}", used)
    try:
        order = list(TopologicalSorter({name: entry.tool.uses for name, entry in users.items()}).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        return fault(
            users[cycle[0]], f"a tool cannot use itself, as in {' -> '.join(cycle)}; break the cycle", cycle[1]
        )
    # How many calls one call can lead to.
    sizes: dict[str, int] = {}
    for entry in (users[name] for name in order if name in users):
        name, uses = entry.tool.name, entry.tool.uses
        sizes[name] = sum(1 + sizes.get(used, 0) for used in uses)
        if sizes[name] > limits.STEPS:
            fault(entry, f"{name} has more than {limits.STEPS} steps, those of its steps included; split it")
        if writes := [used for used in uses if used in tools and tools[used].tool.effect == "write"]:
            if entry.spec.effect == "read":
                fault(entry, f"{name} cannot be a read, since {writes[0]} is not; remove effect: read", writes[0])
            entry.tool = replace(entry.tool, effect="write")
    return None
