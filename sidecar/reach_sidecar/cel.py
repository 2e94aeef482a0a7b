"""CEL expressions in a policy. The library is imported when the first one is met."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cache
from typing import Any, ClassVar, Self

from reach_sidecar import jsontext
from reach_sidecar.fields import MISSING, FieldPath
from reach_sidecar.settings import Parsed

_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")


class ExpressionError(Exception):
    """An expression has no value for this input. The message holds none of the input."""


@cache
def _environment(variables: tuple[str, ...]) -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_strings

    return cel.NewEnv(variables=dict.fromkeys(variables, cel.Type.DYN), extensions=[ext_strings.ExtStrings()])


class Expression(Parsed):
    """Subclass it to name the `variables` that an expression may use."""

    variables: ClassVar[tuple[str, ...]] = ()

    def __init__(self, text: str, program: Any) -> None:
        self.text, self._program = text, program
        self._used = [name for name in self.variables if re.search(rf"\b{name}\b", text)]

    @classmethod
    def parse(cls, text: str) -> Self:
        environment = _environment(cls.variables)
        try:
            return cls(text, environment.compile(text))
        except RuntimeError as error:
            fault = re.sub(r"^.*?<input>:\S+ | \(in container ''\)", "", str(error).splitlines()[0])
        if "no matching overload" in fault and "(double, int)" in fault:
            # The type checker refuses to compare a double with an integer, which the evaluator does correctly.
            return cls(text, environment.compile(text, disable_check=True))
        raise ValueError(f"this is not a valid CEL expression: {fault}; it may use {', '.join(cls.variables)}")

    def value(self, values: Mapping[str, Any]) -> Any:
        try:
            found = self._program.eval(data={name: jsontext.tame(values[name]) for name in self._used})
        except (RuntimeError, ValueError, OverflowError, RecursionError):
            raise ExpressionError(f"`{self.text}` cannot take these values") from None
        if found.type().name() == "ERROR":
            missing = str(found.plain_value()).startswith("NOT_FOUND")
            raise ExpressionError(f"`{self.text}` met {'a missing field' if missing else 'a value of another type'}")
        return found.plain_value()

    def holds(self, values: Mapping[str, Any]) -> bool:
        if not isinstance(found := self.value(values), bool):
            raise ExpressionError(f"`{self.text}` is neither true nor false")
        return found


class Template(Parsed):
    """JSON whose leaves are expressions. Subclass it to name the `variables`, of which `args` is a call's arguments."""

    variables: ClassVar[tuple[str, ...]] = ("args",)
    json_schema: ClassVar[dict[str, Any]] = {}

    def __init__(self, tree: "Expression | dict[str, Template] | list[Template]") -> None:
        self.tree = tree

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(type("Leaf", (Expression,), {"variables": cls.variables}).parse(text))  # type: ignore[attr-defined]

    def fields_of(self, variable: str) -> set[str]:
        """The names that it reads from a variable, as `id` from `args.id` or `args['id']`."""
        if isinstance(self.tree, Expression):
            found = re.finditer(
                rf"{_STRING}|(?<![\w.]){variable}(?:\.(\w+)\b(?!\()|\[[\"']([^\"']+)[\"']\])", self.tree.text
            )
            return {name for match in found if (name := match[1] or match[2])}
        parts = self.tree.values() if isinstance(self.tree, dict) else self.tree
        return {name for part in parts for name in part.fields_of(variable)}

    def unknown_argument(self, parameters: Any) -> str | None:
        """For a `check` hook: what is wrong if it reads an argument that the tool's schema does not list."""
        known = parameters.get("properties") if isinstance(parameters, dict) else None
        if isinstance(known, dict) and known and (unknown := sorted(self.fields_of("args") - known.keys())):
            return f"args.{unknown[0]} is not among the tool's parameters; use one of: {', '.join(known)}"
        return None

    def value(self, values: Mapping[str, Any]) -> Any:
        """Raises `ExpressionError`. A member that needs an argument which the call left out is left out too."""
        if isinstance(self.tree, list):
            return [found for part in self.tree if (found := part.value(values)) is not MISSING]
        if isinstance(self.tree, dict):
            return {key: found for key, part in self.tree.items() if (found := part.value(values)) is not MISSING}
        # A value that is only passed along stays exact, which a long decimal or a huge integer would not in CEL.
        if _PATH.fullmatch(self.tree.text) and (found := FieldPath.parse(self.tree.text).get(values)) is not MISSING:
            return found
        try:
            return jsontext.map_leaves(self.tree.value(values), _as_json)
        except ExpressionError:
            given = values.get("args") or {}
            if any(given.get(name) is None for name in self.fields_of("args")):
                return MISSING
            raise


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    return value.total_seconds() if isinstance(value, timedelta) else value
