"""Routes and tools, as a loaded policy declares them."""

from dataclasses import dataclass
from typing import Any, Literal

# A `local` route has no upstream. It is the home of the tools that one plugin carries out by itself.
Kind = Literal["llm", "http", "mcp", "local"]
Effect = Literal["read", "write"]
Risk = Literal["money", "irreversible", "external"]


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    name: str
    kind: Kind = "http"
    upstream: str = ""
    honours_idempotency_key: bool = False
    ca_file: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Tool:
    """One entry under `tools:`. Its name may be a glob, and its route is None if it runs inside the agent."""

    name: str
    route: str | None = None
    effect: Effect | None = None
    risk: tuple[Risk, ...] = ()
    description: str | None = None
    parameters: Any = None
    # The arguments that its path, its `link:` and its schema name.
    argument_names: frozenset[str] = frozenset()
    # The plugin that carries it out, if one does, and the tools that it calls to do so.
    server: str | None = None
    uses: tuple[str, ...] = ()
    # True if the sidecar offers it at its doors: it has a server, or else `http:`, a description and parameters.
    has_door: bool = False


@dataclass(frozen=True, slots=True)
class Served:
    """What a plugin says of a tool that it carries out. What the policy says of the tool comes first.

    A tool that `uses` a write is a write.
    """

    effect: Effect = "read"
    uses: tuple[str, ...] = ()
    description: str | None = None
    parameters: Any = None
    # The kinds of route that it sends over. With none, it takes no `route:`.
    over: tuple[Kind, ...] = ()
