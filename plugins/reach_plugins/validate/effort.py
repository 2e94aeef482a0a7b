"""How much work it is to find every error of a value. The library finds them all before it gives the first."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MAX_STEPS = 20_000
BACKTRACKS = re.compile(r"\(\?<?[=!]|\\[1-9k]")
# Each text that is tried against such a pattern may cost the whole of the backtracking limit.
PATTERN_STEPS = 500
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_FOR_ITEMS = ("items", "additionalItems", "unevaluatedItems", "contains")
_FOR_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")


def is_modest(root: Any, value: Any) -> bool:
    """Counts each meeting of a subschema and a part of the value, erring on the high side."""
    pending, steps = [(root, value)], 0
    while pending:
        schema, value = pending.pop()
        if not isinstance(schema, dict):
            continue
        if BACKTRACKS.search(str(schema.get("pattern"))):
            steps += PATTERN_STEPS + (2 * len(value) if isinstance(value, str) else 0)
        patterns = schema.get("patternProperties")
        if isinstance(value, dict) and isinstance(patterns, dict) and any(map(BACKTRACKS.search, patterns)):
            steps += PATTERN_STEPS * len(value)
        if steps > MAX_STEPS:
            return False
        try:
            for meeting in _meetings(root, schema, value):
                pending.append(meeting)
                if (steps := steps + 1) > MAX_STEPS:
                    return False
        except LookupError:  # A reference that only the library can follow.
            return False
    return True


def _meetings(root: Any, schema: dict[str, Any], value: Any) -> Iterator[tuple[Any, Any]]:
    for key, part in schema.items():
        if key in ("$ref", "$dynamicRef", "$recursiveRef"):
            yield _referred(root, str(part)), value
        elif key in _IN_PLACE:
            yield from ((each, value) for each in (part if isinstance(part, list) else [part]))
        elif isinstance(value, list) and isinstance(part, list) and key in ("items", "prefixItems"):
            yield from zip(part, value, strict=False)
        elif isinstance(value, list) and key in _FOR_ITEMS:
            yield from ((part, item) for item in value)
        elif isinstance(value, dict) and key == "propertyNames":
            yield from ((part, name) for name in value)
        elif isinstance(value, dict) and key in _FOR_OTHER_KEYS:
            known = known if isinstance(known := schema.get("properties"), dict) else {}
            yield from ((part, item) for name, item in value.items() if name not in known)
        elif isinstance(value, dict) and isinstance(part, dict):
            if key == "properties":
                yield from ((part[name], value[name]) for name in part.keys() & value.keys())
            elif key == "patternProperties":
                yield from ((each, item) for each in part.values() for item in value.values())
            elif key in ("dependentSchemas", "dependencies"):
                yield from ((each, value) for each in part.values())


def _referred(root: Any, reference: str) -> Any:
    head, *steps = unquote(reference).split("/")
    if head != "#":
        raise LookupError
    for step in steps:
        members = dict(zip(map(str, range(len(root))), root, strict=True)) if isinstance(root, list) else root
        root = (members if isinstance(members, dict) else {})[step.replace("~1", "/").replace("~0", "~")]
    return root
