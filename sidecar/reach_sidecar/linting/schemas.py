"""Rules about a tool's parameters."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from reach_sidecar.findings import Finding
from reach_sidecar.linting import prose
from reach_sidecar.linting.rules import found
from reach_sidecar.protocols.values import Json, mapping, objects, string

Keys = tuple[str, ...]
_SHOWN = {"examples", "example", "enum", "const"}
_IDENTIFIER = re.compile(r"(?:(?:^|[_.])(?i:ids?)|[a-z](?:Id|ID)s?)(?:\[\])?$")


class Part(NamedTuple):
    """One schema within a tool's, by the keys that lead to it and by the name that a person knows it by."""

    keys: Keys
    name: str
    schema: Json
    # Whether it, or something that holds it, has an example.
    shown: bool


def overlaid(under: Any, over: Any) -> Any:
    """A call must pass both schemas, so a bound in either counts."""
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: overlaid(under.get(key), value) for key, value in over.items()}
    return under if over is None else over


def _target(root: Json, schema: Json) -> Json:
    reference = string(schema.get("$ref"))
    for key in reference.split("/")[1:]:
        root = mapping(root.get(key.replace("~1", "/").replace("~0", "~")))
    return root if reference.startswith("#/") else {}


def _has_example(schema: Json) -> bool:
    named = any(schema.get(key) not in (None, "", []) for key in (*_SHOWN, "default"))
    return named or prose.has_example(string(schema.get("description")))


def parts(root: Json) -> Iterator[Part]:
    """Each definition is entered once, so a schema that refers to itself ends."""
    entered: set[int] = set()
    waiting = [Part((), "", root, False)]
    while waiting:
        keys, name, schema, shown = waiting.pop()
        for piece in [schema, *objects(schema.get("allOf"))]:
            target = _target(root, piece)
            if id(target) in entered:
                target = {key: value for key, value in target.items() if key in _SHOWN}
            elif target:
                entered.add(id(target))
            schema = overlaid(target | piece, schema)
        schema = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        shown = shown or (_has_example(schema) if keys else "examples" in schema or "example" in schema)
        choices = objects(schema.get("anyOf")) + objects(schema.get("oneOf"))
        if choices and "properties" not in schema:
            common = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
            waiting += [Part(keys, name, common | choice, shown) for choice in choices]
            continue
        yield Part(keys, name, schema, shown)
        if isinstance(items := schema.get("items"), dict):
            waiting.append(Part((*keys, "items"), f"{name}[]", items, shown))
        for key, inner in reversed(mapping(schema.get("properties")).items()):
            waiting.append(Part((*keys, "properties", key), f"{name}.{key}" if name else key, mapping(inner), shown))


def _is(schema: Json, *kinds: str) -> bool:
    given = schema.get("type")
    return any(kind in kinds for kind in (given if isinstance(given, list) else [given]))


def _missing_bounds(schema: Json) -> list[str]:
    return [key for key in ("minimum", "maximum") if key not in schema and f"exclusive{key.title()}" not in schema]


def laxities(part: Part) -> Iterator[Finding]:
    name, schema = part.name or "parameters", part.schema
    if "enum" in schema or "const" in schema:
        return
    others = schema.get("additionalProperties", schema.get("unevaluatedProperties", True))
    # An object that names no key, or gives a schema for the others, is a map on purpose.
    if others in (True, {}) and (schema.get("properties") or (not part.keys and _is(schema, "object"))):
        yield found("additional-properties", name=name)
    if _is(schema, "number", "integer") and (missing := _missing_bounds(schema)) and not _IDENTIFIER.search(name):
        yield found("unbounded-number", name=name, keys=", ".join(f"`{key}`" for key in missing))
    few = schema.get("items") is False or (schema.get("uniqueItems") and "enum" in mapping(schema.get("items")))
    if _is(schema, "array") and "maxItems" not in schema and not few:
        yield found("unbounded-list", name=name)


def needs_example(part: Part) -> bool:
    """A switch, a choice and a number in a range explain themselves."""
    open_number = _is(part.schema, "number", "integer") and bool(_missing_bounds(part.schema))
    return bool(part.keys) and not part.shown and (open_number or _is(part.schema, "string"))
