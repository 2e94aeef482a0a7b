"""Reads a policy file, checks it whole, and compiles it."""

import re
import ssl
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from reach_sidecar import limits
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.declared import Route
from reach_sidecar.policy import source, tools
from reach_sidecar.policy.compiled import Names, Place, Policy, RouteEntry, ToolEntry
from reach_sidecar.policy.layers import Layer, bind, mode_of, read_layer
from reach_sidecar.policy.source import Fault, Node, PolicyError
from reach_sidecar.policy.spec import PolicySpec, RouteSpec, ToolSpec, Upstream
from reach_sidecar.policy.typed import BAD, Converter, fields_of, suggest
from reach_sidecar.refusals import CODES, Wording
from reach_sidecar.settings import Section

_MODEL_NAMES = r"\b(openai|anthropic|mistral|groq|deepseek|openrouter|ollama|vllm|litellm|llm)\b"
BUILT_IN = Path(__file__).with_name("default.yaml")


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limits.POLICY_BYTES + 1)
    except OSError as error:
        raise PolicyError(str(path), [Fault(1, f"cannot be read: {error.strerror}")]) from None
    if len(data) > limits.POLICY_BYTES:
        raise PolicyError(str(path), [Fault(1, str(limits.TooLarge("the policy", limits.POLICY_BYTES)))])
    return data


def load(data: bytes, path: Path, catalogue: Catalogue) -> Policy:
    """Raises PolicyError with every fault that was found."""
    faults: list[Fault] = []
    root = source.read(data, faults)
    policy = root and _Compiler(path.parent, catalogue, Converter(faults)).compile(root)
    if faults or not policy:
        raise PolicyError(str(path), faults)
    return policy


class _Compiler:
    def __init__(self, folder: Path, catalogue: Catalogue, converter: Converter) -> None:
        self._folder, self._catalogue, self._converter = folder, catalogue, converter
        self._fault = converter.fault
        self._routes: dict[str, RouteEntry] = {}
        self._tools: dict[str, ToolEntry] = {}
        self._doubts: list[Fault] = []

    def _section(self, node: Node, section: type[Section], name: str, **stand_ins: Any) -> Any:
        """A section with its faulty fields left out, so that the rest of it is still checked."""
        values = self._converter.fields(node, section, name, self._catalogue.by_key if section is ToolSpec else ())
        if values is BAD or (built := self._converter.build(node, section, values, name)) is not BAD:
            return None if values is BAD else built
        sound = stand_ins | {key: value for key, value in values.items() if value is not BAD}
        whole = all(field.name in sound for field in fields_of(section).values() if field.required)
        return section(**sound) if whole else None

    def compile(self, root: Node) -> Policy | None:
        if not isinstance(root.value, dict):
            self._fault(root, "a policy is a mapping that begins with `version: 1`")
            return None
        # Keys that begin with x- are a home for anchors.
        root = Node({key: node for key, node in root.value.items() if not key.startswith("x-")}, root.line)
        self._spec: PolicySpec = self._section(root, PolicySpec, "the policy", version=1)
        self._layer = read_layer(root, self._spec, self._catalogue, self._converter)
        for code in self._spec.say.keys() - CODES.keys():
            self._fault(root.value["say"].value[code], f"{code} is not a refusal code; {suggest(code, CODES)}")
        for node in self._spec.routes:
            self._add_route(node)
        for name, node in self._spec.tools.items():
            self._add_tool(name, node)
        tools.resolve_uses(self._tools, self._converter)
        elsewhere = self._no_upstream(Route(""), root)
        self._declared = {name: entry.tool for name, entry in self._tools.items()}
        self._check(self._layer, self._place(elsewhere, None), None)
        for route in self._routes.values():
            self._fill(route)
        for entry in self._tools.values():
            if entry.tool.route is None:
                self._check(entry.layer, self._place(elsewhere, entry), None)
        wording = Wording(self._spec.language, self._spec.say)
        return Policy(
            self._routes, self._tools, elsewhere, wording, self._spec.unmatched == "deny", self._doubts, self._catalogue
        )

    def _add_route(self, node: Node) -> None:
        spec: RouteSpec | None = self._section(node, RouteSpec, "a route", upstream=_NOWHERE)
        if spec is None:
            return
        if first := self._routes.get(spec.name):
            self._fault(node, f"route {spec.name} is already declared on line {first.layer.node.line}; rename one")
        if "kind" not in node.value and (named := re.search(_MODEL_NAMES, f"{spec.name} {spec.upstream.origin.host}")):
            doubt = f"{named[0]} suggests a model, whose calls are judged only with `kind: llm`; give the route's kind"
            self._doubts.append(Fault(node.line, doubt))
        tls = None
        if spec.ca_file:
            try:
                tls = ssl.create_default_context(cafile=self._folder / spec.ca_file)
            except OSError as error:
                cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
                self._fault(node.value["ca_file"], f"cannot use {spec.ca_file}: {cause}; give the CA's PEM file")
        upstream = spec.upstream.base + spec.upstream.prefix
        ca_file = str(self._folder / spec.ca_file) if spec.ca_file else None
        route = Route(spec.name, spec.kind, upstream, spec.honours_idempotency_key, ca_file)
        layer = read_layer(node, spec, self._catalogue, self._converter)
        proxy, identity = spec.proxy or self._spec.proxy, spec.identity or self._spec.identity
        self._routes[spec.name] = RouteEntry(route, spec, layer, tls, proxy, identity)

    def _add_tool(self, name: str, node: Node) -> None:
        spec: ToolSpec | None = self._section(node, ToolSpec, f"tool {name}")
        if spec is None:
            return
        given, route = node.value or {}, self._routes.get(spec.route or "")
        if spec.route and not (route and route.route.kind != "local"):
            named = [name for name, each in self._routes.items() if each.route.kind != "local"]
            self._fault(given["route"], f"no route is called {spec.route}; {suggest(spec.route, named)}")
        layer = read_layer(node, spec, self._catalogue, self._converter)
        server = tools.server_of(layer, self._catalogue, self._converter)
        tools.check_keys(name, node, route.route if route else None, server, self._converter)
        if server and not spec.route and (home := tools.local_route(server.plugin)) not in self._routes:
            self._routes[home] = self._no_upstream(Route(home, "local"), node)
        prefix = route.spec.upstream.prefix if route else ""
        if spec.http and prefix and (spec.http.template + "/").startswith(prefix + "/"):
            doubt = (
                f"this means {prefix}{spec.http.template}, since the route's upstream ends in {prefix}; is that meant?"
            )
            self._doubts.append(Fault(given["http"].line, doubt))
        if not isinstance(spec.parameters, dict | bool | None):
            self._fault(given["parameters"], "parameters must be a JSON Schema, as in {type: object, properties: {}}")
            spec = msgspec.structs.replace(spec, parameters=None)
        endpoints = (spec.http,) if spec.http else server.endpoints if server else ()
        self._tools[name] = ToolEntry(tools.declared(name, spec, server), spec, layer, endpoints)

    def _no_upstream(self, route: Route, node: Node) -> RouteEntry:
        spec = RouteSpec(name=route.name, upstream=_NOWHERE)
        return RouteEntry(route, spec, Layer(node, None, {}), None, self._spec.proxy, self._spec.identity)

    def _fill(self, route: RouteEntry) -> None:
        self._check(route.layer, self._place(route, None), route.route)
        own = [entry for entry in self._tools.values() if entry.tool.route == route.route.name]
        routeless = [entry for entry in self._tools.values() if entry.tool.route is None]
        # A model route sees every tool's calls. An MCP server may be where a tool with no route really runs.
        seen = {
            "llm": list(self._tools.values()),
            "mcp": own + routeless,
        }.get(route.route.kind, own)
        for entry in seen:
            self._place(route, entry)
        # One binding stands for each plugin that is on somewhere: one that is enforced, if there is any.
        everywhere = [binding for place in route.places.values() for binding in place.bindings]
        on_somewhere = {b.plugin: b for b in sorted(everywhere, key=lambda b: b.settings.mode == "enforce")}
        for place in route.places.values():
            on_here = {binding.plugin for binding in place.bindings}
            place.for_tools = [binding for plugin, binding in on_somewhere.items() if plugin not in on_here]
        for entry in own:
            self._check(entry.layer, route.places[entry], route.route)
        if route.route.kind == "mcp":
            route.mcp_tools = Names([(entry.spec.mcp or entry.tool.name, entry) for entry in seen])
        self._index_endpoints(route, own)
        if route.spec.undeclared == "deny":
            route.denies = "all"
        elif route.spec.undeclared is None and own and any(b.plugin.grants for b in route.places[None].bindings):
            route.denies = "writes"

    def _index_endpoints(self, route: RouteEntry, own: list[ToolEntry]) -> None:
        taken: dict[tuple[str, str], ToolEntry] = {}
        served = [(entry.spec.http, entry) for entry in own if entry.spec.http]
        for endpoint, entry in sorted(served, key=lambda pair: (pair[0].generality, pair[1].spec.match is None)):
            route.endpoints.setdefault((endpoint.method, endpoint.length), []).append(entry)
            key = (endpoint.method, endpoint.pattern.pattern.lower())
            if "match" not in entry.layer.node.value and (first := taken.setdefault(key, entry)) is not entry:
                message = f"tool {first.tool.name} has the same method and path; tell them apart with match:"
                self._fault(entry.layer.node.value["http"], message)

    def _place(self, route: RouteEntry, entry: ToolEntry | None) -> Place:
        layers = [self._layer, route.layer]
        if entry:
            home = self._routes.get(entry.tool.route or "", route)
            if home is not route:
                # A model's call is judged under its tool's own route too, and is in shadow if either route is.
                mode = home.layer.mode or (self._layer.mode if route.layer.mode else None)
                layers.append(replace(home.layer, mode="shadow" if mode and mode_of(layers) == "shadow" else mode))
            layers.append(entry.layer)
        tool = entry.tool if entry else None
        bindings = [bind(plugin, layers, route.route, tool, self._converter) for plugin in self._catalogue.values()]
        levels = [entry.spec, route.spec] if entry else [route.spec]
        route.places[entry] = place = Place(
            route,
            entry,
            [binding for binding in bindings if binding],
            mode_of(layers) == "shadow",
            next((level.time_limit for level in levels if level.time_limit and mode_of(layers) == "enforce"), None),
            next((level.outcome for level in levels if level.outcome), None),
            next((level.refusal_status for level in levels if level.refusal_status), None),
        )
        return place

    def _check(self, layer: Layer, place: Place, route: Route | None) -> None:
        """Let each plugin check a tool that it is on for, and any other level that names it."""
        tool = place.tool
        for binding in place.bindings:
            plugin, mention = binding.plugin, layer.mentions.get(binding.plugin.name)
            arguments = {"route": route, "tool": tool, "tools": self._declared, "settings": binding.settings}
            if (mention or tool) and (fault := plugin.ask("check", named=mention is not None, **arguments)):
                self._fault(mention.node.about(fault) if mention else layer.node, f"{plugin.name}: {fault}")


_NOWHERE = Upstream.parse("http://nowhere.invalid")
