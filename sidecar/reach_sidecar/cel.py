"""CEL expressions in a policy. The library is imported when the first one is met."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Self

from reach_sidecar import jsontext
from reach_sidecar.settings import Parsed

# The library builds the list of a `map` or a `filter` by copying it for each item: 400 MiB for 5,000.
MAX_MAPPED = 2000
STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
FIELD = r"""\.([A-Za-z_]\w*)\b(?!\s*\()|\[["']([^"'\\]+)["']\]"""
_TOO_MANY = "goes over too many items"


class ExpressionError(Exception):
    """An expression has no value for this input. The message holds none of the input."""


class OutOfReach(ExpressionError):
    """The input is too much for CEL. Unlike a missing field, that says nothing of what the value would be."""


def _bounded(items: Any) -> Any:
    if len(items) > MAX_MAPPED:
        raise ValueError(_TOO_MANY)
    return items


def _with_bounds(text: str) -> str:
    if re.search(r"\b(timestamp|duration|type)\s*\(", text):
        return text  # The library cannot take such values back from Python.
    return re.sub(rf"({STRING})|\.\s*(?:map|filter)\s*\(", lambda found: found[1] or f".bounded_(){found[0]}", text)


def _for_cel(leaf: Any) -> Any:
    # The library ends a text at its first NUL, which would hide the rest from a guard.
    return jsontext.tame_leaf(leaf.replace("\0", "\ufffd") if isinstance(leaf, str) else leaf)


def _given(value: Any, read: set[str | None]) -> Any:
    """Only the fields that are read: the rest may be large, or hold a number that CEL cannot take."""
    if isinstance(value, dict) and None not in read:
        value = {field: value[field] for field in read if field in value}
    return jsontext.map_leaves(value, _for_cel)


@cache
def _environment(variables: tuple[str, ...]) -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_math, ext_strings

    kinds = {"list": cel.Type.LIST, "map": cel.Type.MAP}
    bounded = [cel.Overload(name, kind, [kind], is_member=True, impl=_bounded) for name, kind in kinds.items()]
    return cel.NewEnv(
        variables=dict.fromkeys(variables, cel.Type.DYN),
        extensions=[ext_strings.ExtStrings(), ext_math.ExtMath()],
        functions=[cel.FunctionDecl("bounded_", bounded)],
    )


class Expression(Parsed):
    """Subclass it to name the `variables` that an expression may use."""

    variables: ClassVar[tuple[str, ...]] = ()

    def __init__(self, text: str, program: Any) -> None:
        self.text, self._program = text, program
        # For each variable that it uses, the fields that it may read. None among them stands for the whole.
        self._used = {
            name: fields
            for name in self.variables
            if (fields := {use[1] or use[2] for use in re.finditer(rf"\b{name}\b(?={FIELD}|)", text)})
        }

    @classmethod
    def parse(cls, text: str) -> Self:
        environment = _environment(cls.variables)
        try:
            return cls(text, environment.compile(_with_bounds(text)))
        except RuntimeError as error:
            fault = re.sub(r"^.*?<input>:\S+ | \(in container ''\)", "", str(error).splitlines()[0])
        if "no matching overload" in fault and "(double, int)" in fault:
            # The type checker refuses to compare a double with an integer, which the evaluator does correctly.
            return cls(text, environment.compile(_with_bounds(text), disable_check=True))
        raise ValueError(f"this is not a valid CEL expression: {fault}; it may use {', '.join(cls.variables)}")

    def value(self, values: Mapping[str, Any]) -> Any:
        try:
            found = self._program.eval(data={name: _given(values[name], read) for name, read in self._used.items()})
        except (RuntimeError, ValueError, OverflowError, RecursionError) as error:
            cause = _TOO_MANY if "Iteration budget" in str(error) else "cannot take these values"
            raise OutOfReach(f"`{self.text}` {cause}") from None
        if found.type().name() == "ERROR":
            if _TOO_MANY in str(found.plain_value()):
                raise OutOfReach(f"`{self.text}` {_TOO_MANY}")
            missing = str(found.plain_value()).startswith("NOT_FOUND")
            cause = "a missing field" if missing else "a value of another type, which int() or double() may convert"
            raise ExpressionError(f"`{self.text}` met {cause}")
        return found.plain_value()

    def holds(self, values: Mapping[str, Any]) -> bool:
        if not isinstance(found := self.value(values), bool):
            raise ExpressionError(f"`{self.text}` is neither true nor false")
        return found
