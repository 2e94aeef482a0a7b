"""What a policy's plugins would do with one message, for `reach route`."""

from reach_sidecar import jsontext
from reach_sidecar.limits import Unreadable
from reach_sidecar.policy.compiled import Policy, is_glob
from reach_sidecar.policy.typed import suggest
from reach_sidecar.protocols.dialect import spec_of
from reach_sidecar.protocols.values import mapping, objects
from reach_sidecar.turns import Message, ToolSpec, Turn


def _specs(data: bytes) -> list[ToolSpec]:
    """Tools as any dialect or an MCP server writes them."""
    given = jsontext.loads(data)
    entries = [mapping(tool.get("function") or tool) for tool in objects(mapping(given).get("tools", given))]
    specs = [
        spec_of(entry, next((k for k in ("input_schema", "inputSchema") if k in entry), "parameters"))
        for entry in entries
    ]
    if not any(spec.name for spec in specs):
        raise Unreadable("it holds no list of tools")
    return specs


def explain(policy: Policy, route_name: str | None, text: str, tools: bytes | None) -> list[str]:
    models = {name: route for name, route in policy.routes.items() if route.route.kind == "llm"}
    if not (route := models.get(route_name or next(iter(models), ""))):
        raise LookupError(f"no such route of kind llm; {suggest(route_name or '', models)}")
    declared = [entry.tool for name, entry in policy.tools.items() if not is_glob(name)]
    own = [ToolSpec(tool.name, tool.description or "", tool.parameters or {}) for tool in declared]
    turn = Turn(route.route, [Message("user", text)], {spec.name: spec for spec in (_specs(tools) if tools else own)})
    turn.lookup = lambda name: route.places[policy.names.get(name)].view
    place = route.places[None]
    on = [(b.plugin, b.settings) for b in place.bindings] + [(b.plugin, None) for b in place.for_tools]
    return [line for plugin, settings in on for line in plugin.ask("explain", turn=turn, settings=settings) or ()]
