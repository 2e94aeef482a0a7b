"""The router's part of a policy."""

import re
from typing import Annotated, Any

from msgspec import Meta

from reach_sidecar import api

VALUES = "{values}"


class Argument(api.Section, frozen=True):
    """How a rule finds one argument. `values` has each accepted value, with other phrases that mean it."""

    patterns: tuple[str, ...] = ()
    values: dict[str, tuple[str, ...]] = {}
    default: Any = None

    def __post_init__(self) -> None:
        if not (self.patterns or self.values or self.default is not None):
            raise ValueError("an argument needs patterns, values or a default")
        for pattern in self.patterns:
            if VALUES in pattern and not self.values:
                raise ValueError(f"{pattern!r} uses {VALUES}, so add values")
            try:
                groups = re.compile(pattern.replace(VALUES, "(x)")).groups
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error.msg}") from None
            if groups > 1:
                raise ValueError(f"{pattern!r} may have one group, for the value; write the others as (?:...)")


class Rule(api.Section, frozen=True):
    keywords: tuple[str, ...]
    arguments: dict[str, Argument] = {}
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.keywords or not all(keyword.strip() for keyword in self.keywords):
            raise ValueError("a rule needs keywords, and none may be empty")


class Group(api.Section, frozen=True):
    tools: tuple[str, ...]
    description: str = ""


class Routing(api.Settings, frozen=True):
    # For a route.
    keep: Annotated[int, Meta(ge=1)] | None = 10
    groups: dict[str, Group] = {}
    # For a tool.
    keywords: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        for name in self.groups:
            if not re.fullmatch(r"(?!reach_)[A-Za-z0-9_-]{1,64}", name):
                raise ValueError(f"name the group {name!r} with up to 64 letters, digits, _ or -, and not reach_...")
