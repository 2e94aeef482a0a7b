"""A workflow's steps, and what each waits for."""

import re
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from reach_sidecar import api
from reach_sidecar.api import Template


class Values(Template):
    variables = ("args", "steps")


class Step(api.Section, frozen=True):
    tool: str
    args: Values = Values({})
    after: tuple[str, ...] = ()


class Plan(api.Settings, frozen=True, kw_only=True, dict=True):
    steps: dict[str, Step]

    def __post_init__(self) -> None:
        if not self.steps:
            raise ValueError("give at least one step, as in {first: {tool: get_order, args: {id: args.id}}}")
        for name, needs in self.needs.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"steps.{name}: name it with letters, digits and underscores, so that CEL can read it")
            if unknown := sorted(needs - self.steps.keys()):
                known = ", ".join(self.steps)
                raise ValueError(f"steps.{name}: it needs {unknown[0]}, which is no step; use one of: {known}")
            if not needs and self.steps[name].args.reads("steps"):
                raise ValueError(f"steps.{name}: it reads `steps`, so name the steps that it waits for in after")
        try:
            TopologicalSorter(self.needs).prepare()
        except CycleError as error:
            cycle = error.args[1]
            raise ValueError(
                f"steps.{cycle[0]}: it waits for itself, as in {' -> '.join(cycle)}; break the cycle"
            ) from None

    @cached_property
    def needs(self) -> dict[str, set[str]]:
        """A step waits for those that it names in `after`, and for those whose data it reads."""
        return {name: {*step.after, *step.args.fields_of("steps")} for name, step in self.steps.items()}

    @cached_property
    def behind(self) -> dict[str, set[str]]:
        """All the steps that have ended by the time each begins."""
        found: dict[str, set[str]] = {}
        for name in TopologicalSorter(self.needs).static_order():
            found[name] = self.needs[name].union(*(found[other] for other in self.needs[name]))
        return found
