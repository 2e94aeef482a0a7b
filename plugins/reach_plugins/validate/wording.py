"""Errors put for a model: what was wrong, what was given, and what is accepted."""

from collections.abc import Sequence
from typing import Any

from jsonschema_rs import ValidationError

from reach_plugins.validate.schemas import Schema
from reach_sidecar.api import jsontext

SHOWN_ERRORS = 8
SHOWN_CHARS = 200
Errors = Sequence[tuple[Schema, ValidationError]]
_MUST = {
    "pattern": "match {pattern}",
    "minimum": "be at least {limit}",
    "maximum": "be at most {limit}",
    "exclusiveMinimum": "be more than {limit}",
    "exclusiveMaximum": "be less than {limit}",
    "minLength": "have at least {limit} characters",
    "maxLength": "have at most {limit} characters",
    "minItems": "have at least {limit} items",
    "maxItems": "have at most {limit} items",
    "multipleOf": "be a multiple of {multiple_of}",
    "uniqueItems": "hold no item twice",
}


def shown(value: Any, most: int = SHOWN_CHARS) -> str:
    text = jsontext.dumps(value).decode()
    return text if len(text) <= most else f"{text[:most]}... ({len(text)} characters)"


def _place(path: Sequence[str | int]) -> str:
    text = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:SHOWN_CHARS]}" for step in path)
    return text.removeprefix(".") or "The arguments"


def _part(schema: Any, path: Sequence[str | int]) -> Any:
    """The part of a schema at this path, or nothing if the path leads out of it."""
    try:
        for step in path:
            schema = schema[str(step) if isinstance(schema, dict) else step]
    except (LookupError, TypeError):
        return {}
    return schema


def _sentence(schema: Schema, error: ValidationError) -> str:
    keyword, details, place = error.kind.name, error.kind.as_dict(), _place(error.instance_path)
    around = error.schema_path[:-1]
    if keyword == "required":
        expected = _part(schema.source, [*around, "properties", details["property"]])
        accepted = f"; it must fit {shown(expected)}" if expected else ""
        return f"{_place([*error.instance_path, details['property']])} is required and is missing{accepted}."
    if "unexpected" in details and keyword.endswith("Properties"):
        known = ", ".join(_part(schema.source, [*around, "properties"])) or "none"
        return f"{place} must not have {shown(details['unexpected'])}; the accepted keys are: {known}."
    if keyword == "type":
        must = "be of type " + " or ".join(details["types"])
    elif keyword in ("enum", "const"):
        must = "be one of " + shown(details.get("options", [details.get("expected_value")]), 5 * SHOWN_CHARS)
    elif keyword in _MUST and "error" not in details:
        must = _MUST[keyword].format_map(details)
    elif not _part(schema.source, error.schema_path):
        must = "fit its schema at every level"
    else:
        must = "fit " + shown({keyword: _part(schema.source, error.schema_path)}, 5 * SHOWN_CHARS)
    return f"{place} must {must}; got {shown(error.instance)}."


def message(errors: Errors) -> str:
    sentences = list(dict.fromkeys(_sentence(schema, error) for schema, error in errors[:SHOWN_ERRORS]))
    return " ".join(sentences + ["There are more errors."] * (len(errors) > SHOWN_ERRORS))


def reason(errors: Errors) -> str:
    """The rules that were broken, by their place in the schema. Paths in the arguments could hold a user's text."""
    rules = ["/".join(map(str, error.schema_path)) for _, error in errors[:SHOWN_ERRORS]]
    return "breaks " + ", ".join(dict.fromkeys(rules))
