"""JSON made of CEL expressions: how a policy turns one call's values into another's."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self

from reach_sidecar import jsontext
from reach_sidecar.cel import FIELD, STRING, Expression, ExpressionError
from reach_sidecar.declared import Tool
from reach_sidecar.fields import MISSING, FieldPath
from reach_sidecar.settings import Parsed

_ARITHMETIC = rf"{STRING}|\bargs\.(\w+)\s*[-+*/]|[-+*/]\s*args\.(\w+)"


class Template(Parsed):
    """JSON whose leaves are expressions. Subclass it to name the `variables`, of which `args` is a call's arguments."""

    variables: ClassVar[tuple[str, ...]] = ("args",)
    json_schema: ClassVar[dict[str, Any]] = {}

    def __init__(self, tree: "_Leaf | dict[str, Template] | list[Template]") -> None:
        self.tree = tree

    @classmethod
    def parse(cls, text: str) -> Self:
        if re.fullmatch(r"\d+(-\d+)+", text):
            raise ValueError(f"CEL reads this as a subtraction; for text, write \"'{text}'\"")
        return cls(type("Leaf", (_Leaf,), {"variables": cls.variables}).parse(text))  # type: ignore[attr-defined]

    def _leaves(self) -> Iterator["_Leaf"]:
        if isinstance(self.tree, _Leaf):
            yield self.tree
        else:
            for part in self.tree.values() if isinstance(self.tree, dict) else self.tree:
                yield from part._leaves()

    def reads(self, variable: str) -> bool:
        return any(_reads(leaf.text, variable) for leaf in self._leaves())

    def fields_of(self, variable: str) -> set[str]:
        """The names that it reads from a variable, as `id` from `args.id` or `args['id']`."""
        return {name for leaf in self._leaves() for name in _reads(leaf.text, variable) if name}

    @property
    def needs(self) -> set[str]:
        """The arguments that it reads, and does not first look for."""
        return {name for leaf in self._leaves() for name in leaf.needs}

    def fault(self, parameters: Any) -> str | None:
        """For a `check` hook: what is wrong with how it reads the arguments of a tool that has this schema."""
        known = parameters.get("properties") if isinstance(parameters, dict) else None
        if not (isinstance(known, dict) and known):
            return None
        if unknown := sorted(self.fields_of("args") - known.keys()):
            return f"args.{unknown[0]} is not among the tool's parameters; use one of: {', '.join(known)}"
        for found in (found for leaf in self._leaves() for found in re.finditer(_ARITHMETIC, leaf.text)):
            if isinstance(part := known.get(name := found[1] or found[2]), dict) and part.get("type") == "number":
                return f"args.{name} may be whole or not, and CEL mixes neither; write as in double(args.{name}) * 2.0"
        return None

    def unfit_for(self, tool: Tool) -> str | None:
        """For a `check` hook: why it cannot make the arguments of this tool."""
        if isinstance(self.tree, list):
            return "args must be a mapping"
        required = tool.parameters.get("required") if isinstance(tool.parameters, dict) else None
        if isinstance(required, list) and isinstance(given := self.tree, dict):
            return next(
                (f"{tool.name} needs {name}; add it to args" for name in required if str(name) not in given), None
            )
        return None

    def value(self, values: Mapping[str, Any]) -> Any:
        """Raises `ExpressionError`. A member that needs an argument which the call left out is left out too."""
        if isinstance(self.tree, list):
            return [found for part in self.tree if (found := part._member(values)) is not MISSING]
        if isinstance(self.tree, dict):
            return {key: found for key, part in self.tree.items() if (found := part._member(values)) is not MISSING}
        return self.tree.value(values)

    def _member(self, values: Mapping[str, Any]) -> Any:
        """A list or mapping that has lost all its members goes with them: to an API, an empty one may mean `clear`."""
        found = self.value(values)
        return MISSING if isinstance(self.tree, list | dict) and self.tree and not found else found


def _reads(text: str, variable: str) -> list[str | None]:
    """For each use of a variable, the field that is read, or None if it is used in any other way."""
    uses = re.finditer(rf"{STRING}|(?<![\w.])({variable})\b(?:{FIELD})?", text)
    return [use[2] or use[3] for use in uses if use[1]]


class _Leaf(Expression):
    """One value of a template, as JSON."""

    def __init__(self, text: str, program: Any) -> None:
        super().__init__(text, program)
        sought = re.findall(r"""has\(\s*args\.(\w+)\s*\)|["']([^"']+)["']\s+in\s+args\b""", text)
        self.needs = set(filter(None, _reads(text, "args"))).difference(*sought)
        plain = re.fullmatch(rf"(\w+)(?:{FIELD})*", text)
        steps = (step[1] or step[2] for step in re.finditer(FIELD, text))
        self._path = FieldPath(text, (plain[1], *steps)) if plain else None

    def value(self, values: Mapping[str, Any]) -> Any:
        # A value that is only passed along stays exact, which a long decimal or a huge integer would not in CEL.
        if self._path and (found := self._path.get(values)) is not MISSING:
            return found
        try:
            return _as_json(super().value(values))
        except ExpressionError:
            given = values.get("args") or {}
            if any(given.get(name) is None for name in self.needs):
                return MISSING
            raise


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        # CEL's own order differs from one process to the next.
        return {jsontext.as_text(key): _as_json(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    return value.total_seconds() if isinstance(value, timedelta) else value
