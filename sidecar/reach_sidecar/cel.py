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
_FIELD = r"""\.([A-Za-z_]\w*)\b(?!\s*\()|\[["']([^"'\\]+)["']\]"""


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
        except (RuntimeError, ValueError, OverflowError, RecursionError) as error:
            cause = "goes over too many items" if "Iteration budget" in str(error) else "cannot take these values"
            raise ExpressionError(f"`{self.text}` {cause}") from None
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
        if re.fullmatch(r"\d{4}-\d\d(-\d\d)?", text):
            raise ValueError(f"CEL reads this as a subtraction; for text, write \"'{text}'\"")
        return cls(type("Leaf", (_Leaf,), {"variables": cls.variables}).parse(text))  # type: ignore[attr-defined]

    def fields_of(self, variable: str) -> set[str]:
        """The names that it reads from a variable, as `id` from `args.id` or `args['id']`."""
        if isinstance(self.tree, Expression):
            return set(filter(None, _reads(self.tree.text, variable)))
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
    uses = re.finditer(rf"{_STRING}|(?<![\w.])({variable})\b(?:{_FIELD})?", text)
    return [use[2] or use[3] for use in uses if use[1]]


class _Leaf(Expression):
    """One value of a template, as JSON."""

    def __init__(self, text: str, program: Any) -> None:
        super().__init__(text, program)
        self._fields = {name: fields for name in self._used if None not in (fields := _reads(text, name))}
        # The arguments that it cannot do without: those that it reads, and does not first look for.
        sought = re.findall(r"""has\(\s*args\.(\w+)\s*\)|["']([^"']+)["']\s+in\s+args\b""", text)
        self._needs = set(filter(None, _reads(text, "args"))).difference(*sought)
        plain = re.fullmatch(rf"(\w+)(?:{_FIELD})*", text)
        steps = (step[1] or step[2] for step in re.finditer(_FIELD, text))
        self._path = FieldPath(text, (plain[1], *steps)) if plain else None

    def value(self, values: Mapping[str, Any]) -> Any:
        # A value that is only passed along stays exact, which a long decimal or a huge integer would not in CEL.
        if self._path and (found := self._path.get(values)) is not MISSING:
            return found
        # CEL is given only the fields that it reads: the rest may be large, or hold a number that it cannot take.
        narrowed = {
            name: {field: whole[field] for field in fields if field in whole}
            for name, fields in self._fields.items()
            if isinstance(whole := values[name], dict)
        }
        try:
            return _as_json(super().value({**values, **narrowed}))
        except ExpressionError:
            given = values.get("args") or {}
            if any(given.get(name) is None for name in self._needs):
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
