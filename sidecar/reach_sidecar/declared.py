"""Routes and tools, as a loaded policy declares them."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["llm", "http", "mcp"]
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
