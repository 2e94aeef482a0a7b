"""Lets a placeholder pass where the value that it stands for did.

No made-up value fits every pattern, range and length. So wherever one stands in a field, the rules about that field's
value are lifted for placeholders alone. Its type, and every value that was not redacted, are checked as before.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.policy.compiled import Policy
from reach_sidecar.recordings import PLACEHOLDER
from reach_sidecar.replay.cases import Suite

_RULES = {"pattern", "format", "minLength", "maxLength", "multipleOf"}
_RULES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_PLACEHOLDERS = [
    {"type": "string", "pattern": PLACEHOLDER.pattern},
    {"type": "number", "minimum": 990099 * 10**9, "maximum": 990100 * 10**9},
]


def admit(suite: Suite, policy: Policy) -> None:
    """Changes the schemas of both in place."""
    fields: defaultdict[str, set[str]] = defaultdict(set)
    in_paths: set[str] = set()
    for turn in suite.turns():
        values = [call.arguments for each in turn.model for call in each.calls] + [c.arguments for c in turn.expect]
        values += [[request.arguments, request.query, request.body] for request in turn.requests]
        for name, text in _redacted(values, ""):
            fields[name].add(text)
        in_paths.update(text for request in turn.requests for _, text in _redacted((request.http or "").split("/"), ""))
    for entry in policy.tools.values():
        for name in entry.spec.http.names if entry.spec.http and in_paths else ():
            fields[name] |= in_paths
    schemas = [tool.parameters for tools in (*suite.tools.values(), *suite.servers.values()) for tool in tools]
    for schema in [*schemas, *(entry.tool.parameters for entry in policy.tools.values())] if fields else ():
        for name, part in list(_properties(schema)):
            if name in fields:
                _lift(part, schema, fields[name], set())


def _redacted(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _redacted(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _redacted(item, name)
    elif PLACEHOLDER.search(text := jsontext.as_text(value)):
        yield name, text


def _properties(schema: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"].items()
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _properties(part)


def _lift(part: Any, root: Any, texts: set[str], seen: set[int]) -> None:
    if isinstance(part, list):
        for item in part:
            _lift(item, root, texts, seen)
    if not isinstance(part, dict) or id(part) in seen or part.get("anyOf", [])[:2] == _PLACEHOLDERS:
        return
    seen.add(id(part))
    inner = [part.get(key) for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf")]
    _lift([*inner, _referred(part.get("$ref"), root)], root, texts, seen)
    if "const" in part:
        part["enum"] = [part.pop("const")]
    if isinstance(listed := part.get("enum"), list):
        forms = [form for text in sorted(texts) for form in ([text, int(text)] if text.isdecimal() else [text])]
        part["enum"] = listed + [form for form in forms if form not in listed]
    if rules := {key: part.pop(key) for key in sorted(part.keys() & _RULES)}:
        part["allOf"] = [*part.get("allOf", ()), {"anyOf": [*_PLACEHOLDERS, rules]}]
    if "oneOf" in part and "anyOf" not in part:
        # It now fits every branch that only such rules told apart.
        part["anyOf"] = part.pop("oneOf")


def _referred(pointer: Any, root: Any) -> Any:
    if not str(pointer).startswith("#/"):
        return None
    for step in pointer[2:].split("/"):
        root = root.get(step) if isinstance(root, dict) else None
    return root
