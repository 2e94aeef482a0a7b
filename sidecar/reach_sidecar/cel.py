"""CEL expressions in a policy. The library is imported when the first one is met."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Self

from reach_sidecar import jsontext
from reach_sidecar.settings import Parsed


class ExpressionError(Exception):
    """An expression has no value for this input. The message holds none of the input."""


@cache
def _environment(variables: tuple[str, ...]) -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_math, ext_strings

    return cel.NewEnv(
        variables=dict.fromkeys(variables, cel.Type.DYN), extensions=[ext_strings.ExtStrings(), ext_math.ExtMath()]
    )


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
            cause = "a missing field" if missing else "a value of another type, which int() or double() may convert"
            raise ExpressionError(f"`{self.text}` met {cause}")
        return found.plain_value()

    def holds(self, values: Mapping[str, Any]) -> bool:
        if not isinstance(found := self.value(values), bool):
            raise ExpressionError(f"`{self.text}` is neither true nor false")
        return found
