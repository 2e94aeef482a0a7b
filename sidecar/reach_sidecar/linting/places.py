"""Rules about how routes and tools are set up: timeouts, and those that plugins bring."""

from collections.abc import Iterator
from typing import Any

from reach_sidecar.catalogue import Plugin
from reach_sidecar.findings import Finding, Subject
from reach_sidecar.linting.remarks import Remark, Spot
from reach_sidecar.linting.rules import found
from reach_sidecar.policy.compiled import Place, Policy, RouteEntry, ToolEntry

LEAST_TIMES, MOST_TIMES = 3, 5


def _name(level: ToolEntry | RouteEntry) -> str:
    return level.tool.name if isinstance(level, ToolEntry) else f"route {level.route.name}"


def timeouts(policy: Policy, file: str) -> Iterator[Remark]:
    levels: list[tuple[ToolEntry | RouteEntry, RouteEntry]] = [(route, route) for route in policy.upstreams.values()]
    levels += [(entry, policy.routes[entry.tool.route]) for entry in policy.tools.values() if entry.tool.route]
    for level, route in levels:
        timeout, sla = level.spec.timeout, level.spec.sla or route.spec.sla
        if timeout and sla and not LEAST_TIMES <= (times := round(timeout / sla, 6)) <= MOST_TIMES:
            finding = found("timeout-sla", timeout=timeout, times=times, least=LEAST_TIMES * sla, most=MOST_TIMES * sla)
            yield Remark(Spot(file, level.layer.node.value["timeout"].line), _name(level), finding)


def of_plugins(policy: Policy, file: str) -> Iterator[Remark]:
    plugins = [plugin for plugin in policy.catalogue.values() if "lint" in plugin.hooks]
    tools = {name: entry.tool for name, entry in policy.tools.items()}
    models = [route for route in policy.upstreams.values() if route.route.kind == "llm"]
    # A tool with no route is guarded where a model asks for it, or else on an MCP server that may have it.
    hosts = models or [route for route in policy.upstreams.values() if route.route.kind == "mcp"] or [policy.elsewhere]
    places = [route.places[None] for route in policy.upstreams.values()]
    for entry in policy.tools.values():
        places += [route.places[entry] for route in ([policy.routes[entry.tool.route]] if entry.tool.route else hosts)]
    for place in places:
        retryable = place.outcome.retryable if place.outcome else None
        subject = Subject(place.route.route, place.tool, tools, retryable, place.shadow)
        for plugin in plugins:
            asked = [_settings(plugin, route.places[place.entry]) for route in models]
            for finding in (
                plugin.ask("lint", subject=subject, settings=_settings(plugin, place), model_settings=asked) or ()
            ):
                yield _placed(finding, plugin, place, file)


def _settings(plugin: Plugin, place: Place) -> Any:
    return next((binding.settings for binding in place.bindings if binding.plugin is plugin), None)


def _placed(finding: Finding, plugin: Plugin, place: Place, file: str) -> Remark:
    """At the line that is to be mended."""
    entry, route = place.entry, place.route
    if finding.about == "outcome" and place.outcome:
        level = entry if entry and entry.spec.outcome else route
        outcome = level.layer.node.value["outcome"]
        return Remark(Spot(file, outcome.value.get("retryable", outcome).line), _name(level), finding)
    level = entry if entry and (finding.about != "route" or plugin.name in entry.layer.mentions) else route
    node = (level.layer.mentions.get(plugin.name) or level.layer).node
    return Remark(Spot(file, node.line), _name(level), finding)
