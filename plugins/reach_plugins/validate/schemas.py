"""JSON Schemas, compiled once and never fetched."""

import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cached_property, partial
from itertools import islice
from typing import Any

import jsonschema_rs

from reach_plugins.validate.effort import BACKTRACKS, is_modest
from reach_sidecar.api import Lru, jsontext, limits

BACKTRACK_LIMIT = 100_000
SEARCHED_CHARS = 10_000
MAX_ERRORS = 1000
EXPLAINED_DEPTH = 4
_KEYWORDS = {"type", "enum", "const", "required", "properties", "items", "pattern", "minimum", "maximum", "nullable"}
_KEYWORDS |= {"exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"}
_KEYWORDS |= {"uniqueItems", "additionalProperties", "minProperties", "maxProperties", "anyOf", "oneOf", "allOf"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_HOLDERS = {*_NAMED_SCHEMAS, "additionalProperties", "unevaluatedProperties", "propertyNames", "items", "contains"}
_HOLDERS |= {"not", "if", "then", "else", "default", "const", "example"}
_DATA = ("const", "enum", "default", "examples")
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf", "not", "const")
_LOOKS_FAR = re.compile(r"\(\?<?[=!][^)]{0,200}[*+]")


def _each_part(schema: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """A copy with `change` applied to every subschema, the innermost first."""
    if isinstance(schema, list):
        return [_each_part(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    out = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            out[key] = {name: _each_part(item, change) for name, item in value.items()}
        elif key not in _DATA:
            out[key] = _each_part(value, change)
    return change(out)


def _closing_unions(out: dict[str, Any]) -> Any:
    """The same meaning, but a union that may recur fails as one error, not with every reason of every branch."""
    unions = {key: out.pop(key) for key in ("anyOf", "oneOf") if b'"$ref"' in jsontext.dumps(out.get(key))}
    return out | {"allOf": [*out.get("allOf", ()), {"not": {"not": unions}}]} if unions else out


def _honouring_nullable(out: dict[str, Any]) -> Any:
    """OpenAPI 3.0's `nullable`, in JSON Schema's own terms."""
    if out.get("nullable") is True:
        if isinstance(kind := out.get("type"), str | list) and "null" not in kind:
            out["type"] = [kind, "null"] if isinstance(kind, str) else [*kind, "null"]
        if isinstance(out.get("enum"), list) and None not in out["enum"]:
            out["enum"] = [*out["enum"], None]
        if applied := {key: out.pop(key) for key in _APPLICATORS if key in out}:
            out["anyOf"] = [applied, {"type": "null"}]
    return out


def _bounding_patterns(out: dict[str, Any]) -> Any:
    """The same meaning, but text that is too long for its pattern to settle in time is invalid."""
    if isinstance(pattern := out.get("pattern"), str) and pattern[:1] != "^" and _LOOKS_FAR.search(pattern):
        # It may read the rest of the text from every place in it, and the library counts none of that as a step.
        most = out.get("maxLength")
        out["maxLength"] = min(most, SEARCHED_CHARS) if isinstance(most, int) else SEARCHED_CHARS
    return out


def _key_gate(schema: Any) -> Any:
    """A validator that fails on a key which `patternProperties` cannot settle, or None if every key can be.

    The library would take such a key for one that does not match, leave its value unchecked, and go on to the next.
    """
    patterns: set[str] = set()

    def look(part: dict[str, Any]) -> Any:
        if isinstance(found := part.get("patternProperties"), dict):
            patterns.update(filter(BACKTRACKS.search, found))
        return part

    _each_part(schema, look)
    if not patterns:
        return None
    return _compile({"allOf": [{"pattern": f"(?:{pattern})|$"} for pattern in sorted(patterns)]})


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from map(jsontext.tame_leaf, value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys(item)


class Schema:
    """One that does not compile accepts everything: that is not the model's fault."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.fault: str | None = None
        self._validator: Any = None
        self._gate: Any = None
        too_deep = jsontext.too_deep(source)
        text = b"" if too_deep else jsontext.dumps(source)
        self.size = len(text)
        self.too_large = too_deep or self.size > limits.SCHEMA_BYTES
        if self.too_large:
            self.fault = f"its schema is over {limits.SCHEMA_BYTES // limits.MIB} MiB or {limits.NESTING} levels deep"
            return
        self._meant = _each_part(source, _honouring_nullable) if b'"nullable"' in text else source
        if backtracks := b'"pattern' in text and BACKTRACKS.search(text.decode()):
            self._meant = _each_part(self._meant, _bounding_patterns)
        self._may_recur = b'"$ref"' in text
        try:
            self._validator = _compile(self._meant)
            self._gate = _key_gate(self._meant) if backtracks else None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            place = "/".join(map(str, getattr(error, "instance_path", ())))
            self.fault = str(error).partition("\n")[0] + (f" (at {place})" if place else "")

    def accepts(self, value: Any) -> bool:
        if self._validator is None:
            return not self.too_large
        if self._is_unsettled(value):
            return False
        try:
            return bool(self._validator.is_valid(value))
        except ValueError:
            return bool(self._validator.is_valid(jsontext.tame(value)))

    def errors(self, value: Any) -> list[jsonschema_rs.ValidationError]:
        if self._validator is None or self.accepts(value):
            return []
        if self._is_unsettled(value):
            return _first_error(_compile({"not": {}}), jsontext.tame(value))
        # Reasons multiply with every level of a recursive union, until they fill the memory.
        explainer = self._terse if self._may_recur and jsontext.too_deep(value, EXPLAINED_DEPTH) else self._validator
        explain = partial(_errors, explainer) if is_modest(self._meant, value) else partial(_first_error, self._terse)
        try:
            return explain(value)
        except ValueError:
            return explain(jsontext.tame(value))

    def _is_unsettled(self, value: Any) -> bool:
        return self._gate is not None and not all(map(self._gate.is_valid, _keys(value)))

    @cached_property
    def _terse(self) -> Any:
        try:
            return _compile(_each_part(self._meant, _closing_unions))
        except (ValueError, jsonschema_rs.ReferencingError):  # A reference led into one of the unions.
            return _compile({"not": {}})

    def slip(self) -> str | None:
        """A key that is no keyword, and so checks nothing, where that is surely not what was meant."""
        slips: list[str] = []

        def look(part: dict[str, Any]) -> Any:
            for key in (key for key in part.keys() - _KEYWORDS if not key.startswith(("x-", "$"))):
                slips.extend(
                    f"{key} is not a keyword; did you mean {close}?"
                    for close in get_close_matches(key, _KEYWORDS, 1, 0.85)
                )
            return part

        _each_part(self.source, look)
        if isinstance(self.source, dict) and any(
            key not in _HOLDERS and not key.startswith("x-") and isinstance(part, dict) and "type" in part
            for key, part in self.source.items()
        ):
            slips.append("put the arguments under {type: object, properties: {...}}")
        return slips[0] if slips else None


def _errors(validator: Any, value: Any) -> list[jsonschema_rs.ValidationError]:
    return list(islice(validator.iter_errors(value), MAX_ERRORS))


def _first_error(validator: Any, value: Any) -> list[jsonschema_rs.ValidationError]:
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        return [error]
    return []


def _compile(schema: Any) -> Any:
    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=BACKTRACK_LIMIT)
    return jsonschema_rs.validator_for(schema, validate_formats=False, offline=True, pattern_options=patterns)


class Schemas:
    def __init__(self) -> None:
        # The engine hands over the same object while the tools stay the same, and each entry keeps its own alive.
        self._by_identity: Lru[int, Schema] = Lru(2 * limits.MIB)

    def get(self, source: Any) -> Schema:
        found = self._by_identity.get(id(source))
        if found is None:
            found = Schema(source)
            self._by_identity.put(id(source), found, found.size + 1024)
        return found
