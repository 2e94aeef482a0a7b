"""Any dialect's schema as a small, self-contained JSON Schema.

Every change here lets more values through, and none fewer: a draft must not refuse what the service takes. That is
why `oneOf` becomes `anyOf`, and why `not` and `if` are left out, since what is widened inside them narrows.
"""

import re
from functools import lru_cache
from typing import Any

import jsonschema_rs

from reach_sidecar import jsontext
from reach_sidecar.drafting.references import References
from reach_sidecar.protocols.values import Json, mapping, string

MOST_PARTS = 250
MOST_CHOICES = 300
SCALARS = ("string", "integer", "number", "boolean", "null")
_DEPTHS = (12, 8, 6, 4, 3, 2, 1)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


class _TooLarge(Exception):
    pass


def brief(text: Any, most: int = 300) -> str:
    """The first paragraph on one line, cut after a sentence if it is long."""
    line = " ".join(re.split(r"\n\s*\n", string(text).strip(), maxsplit=1)[0].split())
    if len(line) <= most:
        return line
    return sentences[0] if (sentences := re.match(r".+(?:[.!?](?= )|[。！？])", line[:most])) else line[:most] + "..."


def is_writable(name: Any) -> bool:
    """Whether a policy can hold this as a key."""
    return isinstance(name, str) and name != "<<" and len(ascii(name)) <= 256


def types_of(schema: Json) -> list[str]:
    """Empty if it may be anything."""
    given = schema.get("type")
    kinds: list[Any] = given if isinstance(given, list) else [given]
    return list(dict.fromkeys(kinds)) if all(kind in (*SCALARS, "array", "object") for kind in kinds) else []


def branches_of(schema: Json) -> list[Any]:
    return next((schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), [])


def is_nullable(schema: Json) -> bool:
    return schema.get("nullable") is True or schema.get("x-nullable") is True or schema.get("default", 0) is None


def notes_of(schema: Json) -> Json:
    """The keys that check nothing."""
    return {key: schema[key] for key in ("description", "default", "examples") if key in schema}


@lru_cache(1024)
def _compiles(pattern: str) -> bool:
    try:
        jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=jsonschema_rs.FancyRegexOptions())
    except ValueError:
        return False
    # Written as in JavaScript, /^a$/i compiles but matches nothing.
    return not re.fullmatch(r"/.*/[a-z]*", pattern)


def _is_number(value: Any) -> bool:
    """Larger ones only restate the range of an int64, and have often been rounded on the way."""
    return type(value) in (int, float) and abs(value) < 2**53


def _is_simple(value: Any) -> bool:
    return value is None or isinstance(value, bool | str) or _is_number(value)


class Schemas:
    """Converts the schemas of one tool. `loosened` says what is no longer checked."""

    def __init__(self, references: References, most: int = MOST_PARTS) -> None:
        self.references, self._most, self._left = references, most, 0.0
        self.loosened: dict[str, None] = {}

    def convert(self, schema: Any) -> Json:
        """As deep as fits. The first level always does."""
        for depth in _DEPTHS:
            self._left = self._most + len(mapping(self.references.whole(schema).get("properties")))
            self._left *= 1 if depth > 1 else float("inf")
            try:
                return self._convert(schema, depth, ())
            except _TooLarge:
                self.loosened["its schema is large, so values deep inside it are not checked"] = None
        raise AssertionError

    def _convert(self, node: Any, depth: int, within: tuple[int, ...]) -> Json:
        self._left -= 1
        if self._left < 0:
            raise _TooLarge
        schema = self.references.whole(node)
        found = self._own_keys(schema)
        if id(node) in within:
            self.loosened["its schema holds itself, so values deep inside it are not checked"] = None
        elif depth:
            found |= self._inner_keys(schema, depth - 1, (*within, id(node)))
        elif schema.keys() & {"properties", "items", "anyOf", "oneOf"}:
            self.loosened["its schema is large, so values deep inside it are not checked"] = None
        if is_nullable(schema):
            if types_of(found) and "null" not in types_of(found):
                found["type"] = [*types_of(found), "null"]
            for key, null in (("enum", None), ("anyOf", {"type": "null"})):
                if key in found and null not in found[key]:
                    found[key] = [*found[key], null]
        return found

    def _own_keys(self, schema: Json) -> Json:
        kinds = types_of(schema)
        if schema.get("format") == "binary" or "contentMediaType" in schema:
            # An upload stands as its name, size and hash.
            return {}
        found: Json = {"type": kinds if len(kinds) > 1 else kinds[0]} if kinds else {}
        found |= {key: schema[key] for key in ("format", "x-mcp-header") if string(schema.get(key))}
        found |= self._choices(schema, kinds)
        if pattern := string(schema.get("pattern")):
            if _compiles(pattern):
                found["pattern"] = pattern
            else:
                self.loosened[f"the pattern {pattern[:100]} does not compile, so it is not checked"] = None
        for key in (key for key in (*_BOUNDS, *_COUNTS) if isinstance(schema.get(key), str)):
            self.loosened[f"a {key} is given as text and not as a number, so it is not checked"] = None
        for bound, exclusive in _BOUNDS.items():
            if _is_number(schema.get(bound)):
                found[exclusive if schema.get(exclusive) is True else bound] = schema[bound]
            if _is_number(schema.get(exclusive)):
                found[exclusive] = schema[exclusive]
        for key in (*_COUNTS, "multipleOf"):
            if type(count := schema.get(key)) is int and _is_number(count) and count > 0:
                found[key] = count
        return found | ({"uniqueItems": True} if schema.get("uniqueItems") is True else {})

    def _choices(self, schema: Json, kinds: list[str]) -> Json:
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        # Some documents put the choices for a list's items on the list.
        if not (choices and isinstance(choices, list) and all(map(_is_simple, choices))) or "array" in kinds:
            return {}
        if len(choices) > MOST_CHOICES:
            self.loosened[f"a list of over {MOST_CHOICES} choices is not checked"] = None
            return {}
        if kinds == ["string"]:
            choices = [choice if choice is None else jsontext.as_text(choice) for choice in choices]
        elif kinds and "string" not in kinds and any(isinstance(choice, str) for choice in choices):
            return {}
        self._left -= len(choices) // 10
        return {"enum": choices} | (
            {"type": [*kinds, "null"]} if kinds and None in choices and "null" not in kinds else {}
        )

    def _inner_keys(self, schema: Json, depth: int, within: tuple[int, ...]) -> Json:
        found: Json = {}
        properties, branches = mapping(schema.get("properties")), branches_of(schema)
        if required := self.required(schema):
            found["required"] = required
        if kept := {name: self._convert(part, depth, within) for name, part in properties.items() if is_writable(name)}:
            found["properties"] = kept
        others = schema.get("additionalProperties")
        # A subtype or a branch brings keys of its own.
        if len(kept) == len(properties) and not (branches or schema.keys() & {"discriminator", "patternProperties"}):
            if others is False:
                found["additionalProperties"] = False
            elif isinstance(others, dict) and (each := self._convert(others, depth, within)):
                found["additionalProperties"] = each
        if "prefixItems" not in schema and (items := schema.get("items")) and isinstance(items, dict):
            found |= {"items": each} if (each := self._convert(items, depth, within)) else {}
        options = [self._convert(branch, depth, within) for branch in branches]
        if properties or "discriminator" in schema:
            options = [{key: part for key, part in each.items() if key != "additionalProperties"} for each in options]
        if options and all(options):
            found["anyOf"] = list({jsontext.dumps(option): option for option in options}.values())
        return found

    def required(self, schema: Json) -> list[str]:
        """Those that a request must have: not what the server fills in."""
        listed, properties = schema.get("required"), mapping(schema.get("properties"))
        names = dict.fromkeys(filter(is_writable, listed)) if isinstance(listed, list) else {}
        parts = {name: self.references.parts(properties.get(name)) for name in names}
        return [name for name in names if not any(part.get("readOnly") or "default" in part for part in parts[name])]

    def described(self, schema: Any, shorten: bool = True) -> Json:
        """An object's schema, with the words for a model on each of its properties."""
        found, properties = self.convert(schema), mapping(self.references.whole(schema).get("properties"))
        for name, converted in mapping(found.get("properties")).items():
            source = self.references.whole(properties[name])
            text = brief(source.get("description")) if shorten else string(source.get("description"))
            if source.get("default") is not None and _is_simple(source["default"]):
                converted["default"] = source["default"]
            examples = source.get("examples") if isinstance(source.get("examples"), list) else [source.get("example")]
            if examples and examples[0] is not None and _is_simple(examples[0]) and len(str(examples[0])) <= 80:
                converted["examples"] = examples[:1]
            converted |= {"description": text} if text else {}
        return found


def of_tool(schema: Any) -> tuple[Json | None, list[str]]:
    """The parameters for a tool that comes with a JSON Schema of its own, and what is no longer checked."""
    schemas = Schemas(References(schema))
    found = schemas.described(schema, shorten=False)
    return found or None, [*schemas.loosened, *map(not_followed, schemas.references.lost)]


def not_followed(reference: str) -> str:
    return f"{reference[:200]} is not in this document and is not fetched, so what it describes is not checked"
