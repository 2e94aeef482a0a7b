"""What a rule of `reach lint` is shown, and what it finds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from reach_sidecar.cel import Expression
from reach_sidecar.declared import Route, Tool
from reach_sidecar.settings import Settings


class Finding(NamedTuple):
    """Each wording is `what is wrong; the mend`. What several tools share, by way of their route, is shown once."""

    rule: str
    en: str
    zh: str
    about: Literal["tool", "route", "outcome"] = "tool"


@dataclass(frozen=True)
class Subject:
    """A tool where it is carried out, or a route by itself. A tool inside the agent comes with a model's route."""

    route: Route
    tool: Tool | None
    tools: Mapping[str, Tool]
    # The `outcome.retryable` rule in force.
    retryable: Expression | None
    shadow: bool

    def enforces(self, settings: Settings | None) -> bool:
        """Whether a plugin acts here. What is wholly in shadow is on trial, so it is taken as it will be enforced."""
        return settings is not None and (settings.mode == "enforce" or self.shadow)
