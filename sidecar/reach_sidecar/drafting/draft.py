"""A policy being drafted, whatever it is drafted from."""

from dataclasses import dataclass, field
from typing import Any

from reach_sidecar.drafting import names, schemas
from reach_sidecar.drafting.yamltext import Block, Comment
from reach_sidecar.policy.compiled import is_glob
from reach_sidecar.policy.spec import Upstream
from reach_sidecar.protocols.values import Json, string

_NEXT_STEP = (
    "Shadow mode changes nothing, and audits what would have been done. Next: `reach run --policy` with this file, "
    "send your agent's traffic through it, and read `reach report`. When that looks right, set mode: enforce."
)
_ABOUT_TOOLS = (
    "Name each tool as your model knows it, and delete those that it does not have. Once enforced, these "
    "descriptions replace the agent's own, and calls must fit these parameters."
)
_MODEL_ROUTE = (
    "So that calls are also judged where the model asks for them, add its route above, as in "
    "{name: openai, kind: llm, upstream: https://api.openai.com}."
)


class DraftError(Exception):
    """The source cannot be used. The message names the cause."""


@dataclass
class RouteDraft:
    name: str
    kind: str
    upstream: str
    # Each is a comment, and the keys that it suggests.
    suggestions: dict[str, Json | None] = field(default_factory=dict)

    def entry(self) -> Block:
        sla = {} if self.kind == "llm" else {"Its usual time to answer. The timeout is five times this.": {"sla": "2s"}}
        comments = {Comment(text): keys for text, keys in (sla | self.suggestions).items()}
        return Block({"name": self.name, "kind": self.kind, "upstream": self.upstream} | comments)


@dataclass
class ToolDraft:
    name: str
    route: str | None = None
    http: str | None = None
    mcp: str | None = None
    match: str | None = None
    effect: str | None = None
    description: str = ""
    link: Json = field(default_factory=dict)
    plugins: Json = field(default_factory=dict)
    parameters: Json | None = None
    destroys: bool = False
    comments: list[str] = field(default_factory=list)

    def entry(self) -> Block:
        entry = Block({Comment(text): None for text in dict.fromkeys(self.comments)})
        entry |= self._given("route", "http", "mcp", "match", "effect")
        if self.effect != "read" and (risks := names.risks(self.name, self.destroys)):
            entry[Comment("To have a person confirm each call:")] = {"risk": risks}
        return Block(entry | self._given("description", "link", "plugins", "parameters"))

    def _given(self, *keys: str) -> Json:
        return {key: getattr(self, key) for key in keys if getattr(self, key)}

    def take_effect_from(self, method: str) -> None:
        self.effect, self.destroys = "read" if method in ("GET", "HEAD", "OPTIONS") else "write", method == "DELETE"
        if (suggested := names.effect(self.name)) not in (None, self.effect):
            self.comments.append(f"A {self.effect} by its method, though its name suggests a {suggested}. Check it.")


class Draft:
    def __init__(self, source: str) -> None:
        self.source = source
        self.routes: dict[str, RouteDraft] = {}
        self.tools: dict[str, ToolDraft] = {}
        # What was left out or is checked less. Each is in the policy as a comment too.
        self.warnings: list[str] = []
        self._general: list[str] = []

    def route(self, name: str, kind: str, url: str) -> RouteDraft:
        """The route to this URL, added if it is new. Raises ValueError."""
        upstream = Upstream.parse(url)
        url = upstream.base + (upstream.path if kind == "mcp" else upstream.prefix)
        if not (route := next((route for route in self.routes.values() if route.upstream == url), None)):
            route = RouteDraft(names.unique(name, self.routes), kind, url)
            self.routes[route.name] = route
        return route

    def offered(self, name: Any, description: Any, schema: Any) -> ToolDraft | None:
        """Add a tool that a model is offered. It keeps its name, since calls are known by it."""
        if not (name and schemas.is_writable(name)) or is_glob(name):
            self.warn(f"the tool {str(name)[:100]} is left out, since a policy cannot name it")
            return None
        tool = self.tools[name] = ToolDraft(name, description=string(description).strip())
        tool.parameters, loosened = schemas.of_tool(schema)
        for text in loosened:
            self.warn(text, tool)
        return tool

    def warn(self, text: str, tool: ToolDraft | None = None) -> None:
        self.warnings.append(f"{tool.name}: {text}" if tool else text)
        (tool.comments if tool else self._general).append(text[0].upper() + text[1:] + "." if tool else text)

    def document(self) -> dict[Any, Any]:
        document: dict[Any, Any] = {Comment(f"Drafted by `reach init` from {self.source}."): None, "version": 1}
        document |= {Comment(_NEXT_STEP): None, "mode": "shadow"}
        document |= {Comment(f"Note: {text}."): None for text in self._general}
        document["routes"] = [route.entry() for route in self.routes.values()]
        if not any(route.kind == "llm" for route in self.routes.values()):
            document[Comment(_MODEL_ROUTE)] = None
        if self.tools:
            tools = {name: tool.entry() for name, tool in self.tools.items()}
            document["tools"] = Block({Comment(_ABOUT_TOOLS): None} | tools)
        return document
