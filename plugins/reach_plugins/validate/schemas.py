"""JSON Schemas, compiled once and never fetched."""

from itertools import islice
from typing import Any

import jsonschema_rs

from reach_sidecar.api import Lru, jsontext, limits

BACKTRACK_LIMIT = 100_000
MAX_ERRORS = 1000
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf", "not", "const")


def _honouring_nullable(schema: Any) -> Any:
    """OpenAPI 3.0's `nullable`, in JSON Schema's own terms."""
    if isinstance(schema, list):
        return [_honouring_nullable(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    out = {
        key: value
        if key in _DATA
        else {name: _honouring_nullable(item) for name, item in value.items()}
        if key in _NAMED_SCHEMAS and isinstance(value, dict)
        else _honouring_nullable(value)
        for key, value in schema.items()
    }
    if out.get("nullable") is True:
        if isinstance(kind := out.get("type"), str | list) and "null" not in kind:
            out["type"] = [kind, "null"] if isinstance(kind, str) else [*kind, "null"]
        if isinstance(out.get("enum"), list) and None not in out["enum"]:
            out["enum"] = [*out["enum"], None]
        if applied := {key: out.pop(key) for key in _APPLICATORS if key in out}:
            out["anyOf"] = [applied, {"type": "null"}]
    return out


class Schema:
    """One that does not compile accepts everything: that is not the model's fault."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.fault: str | None = None
        self._validator: Any = None
        too_deep = jsontext.too_deep(source)
        text = b"" if too_deep else jsontext.dumps(source)
        self.size = len(text)
        self.too_large = too_deep or self.size > limits.SCHEMA_BYTES
        if self.too_large:
            self.fault = f"its schema is over {limits.SCHEMA_BYTES // limits.MIB} MiB or {limits.NESTING} levels deep"
            return
        try:
            self._validator = jsonschema_rs.validator_for(
                _honouring_nullable(source) if b'"nullable"' in text else source,
                validate_formats=False,
                offline=True,
                pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=BACKTRACK_LIMIT),
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            place = "/".join(map(str, getattr(error, "instance_path", ())))
            self.fault = str(error).partition("\n")[0] + (f" (at {place})" if place else "")

    def accepts(self, value: Any) -> bool:
        if self._validator is None:
            return not self.too_large
        try:
            return bool(self._validator.is_valid(value))
        except ValueError:
            return bool(self._validator.is_valid(jsontext.tame(value)))

    def errors(self, value: Any) -> list[jsonschema_rs.ValidationError]:
        if self._validator is None or self.accepts(value):
            return []
        try:
            return list(islice(self._validator.iter_errors(value), MAX_ERRORS))
        except ValueError:
            return list(islice(self._validator.iter_errors(jsontext.tame(value)), MAX_ERRORS))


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
