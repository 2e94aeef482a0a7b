"""Which plugins are on for a route and tool, and with what settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from reach_sidecar.catalogue import Catalogue, Plugin
from reach_sidecar.chain import Binding
from reach_sidecar.declared import Route, Tool
from reach_sidecar.policy.source import Node
from reach_sidecar.policy.spec import Level, ToolSpec
from reach_sidecar.policy.typed import BAD, Converter, fields_of, suggest, switch
from reach_sidecar.settings import Mode


class Mention(NamedTuple):
    node: Node
    on: bool
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    """What one level of the policy says about plugins."""

    node: Node
    mode: Mode | None
    mentions: Mapping[str, Mention]


def read_layer(node: Node, level: Level, catalogue: Catalogue, converter: Converter) -> Layer:
    mentions, named = {}, dict(level.plugins)
    for key, plugin in catalogue.by_key.items() if isinstance(level, ToolSpec) else ():
        if item := (node.value or {}).get(key):
            if plugin.name in named:
                converter.fault(item, f"{key} is short for plugins: {{{plugin.name}: ...}}; keep one of the two")
            named[plugin.name] = Node({key: item}, item.line) if key in fields_of(plugin.settings) else item
    for name, item in named.items():
        if name in catalogue and "declare" in catalogue[name].hooks and not isinstance(level, ToolSpec):
            converter.fault(item, f"{name} carries out one tool, so set it on that tool")
            continue
        if name not in catalogue:
            converter.fault(item, f"no plugin called {name} is installed; {suggest(name, catalogue)}")
        elif (on := switch(item)) is not None:
            mentions[name] = Mention(item, on, {})
        elif not isinstance(item.value, dict):
            converter.fault(item, f"{name} must be true, false or a mapping of its settings")
        else:
            mentions[name] = Mention(item, True, converter.fields(item, catalogue[name].settings, name))
    return Layer(node, level.mode, mentions)


def bind(
    plugin: Plugin, layers: Sequence[Layer], route: Route, tool: Tool | None, converter: Converter
) -> Binding | None:
    """Later layers override earlier ones, key by key."""
    on: bool | None = None
    node: Node | None = None
    values: dict[str, Any] = {}
    level_mode: Mode = "enforce"
    own_mode: Mode | None = None
    for layer in layers:
        if layer.mode:
            # A level in shadow changes nothing, whatever was said above it. A plugin in shadow stays there.
            level_mode, own_mode = layer.mode, own_mode if own_mode == "shadow" else None
        if mention := layer.mentions.get(plugin.name):
            on, node, own_mode = mention.on, mention.node, mention.values.get("mode", own_mode)
            values |= mention.values
    if on is None:
        on = plugin.default or bool(plugin.ask("wanted", route=route, tool=tool))
    if not on:
        return None
    node = node or layers[-1].node
    settings = converter.build(node, plugin.settings, values | {"mode": own_mode or level_mode}, plugin.name)
    return None if settings is BAD else Binding(plugin, settings, node.line)


def mode_of(layers: Sequence[Layer]) -> Mode:
    return next((layer.mode for layer in reversed(layers) if layer.mode), "enforce")
