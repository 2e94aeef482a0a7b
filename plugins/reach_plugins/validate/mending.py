"""Mends that have exactly one reading. Each starts from a validator's error, so a valid value is never touched."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from jsonschema_rs import ValidationError

from reach_plugins.validate.schemas import Schema
from reach_sidecar.api import Unreadable, jsontext

# Mending one value can bring others into view, as when an encoded object holds an encoded number.
PASSES = 4
_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float, Decimal),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


class Fix(NamedTuple):
    path: tuple[str | int, ...]
    value: Any
    # None when text from a URL or a form is only being read as its type, which changes no request.
    kind: str | None


def mend(arguments: Any, schemas: Sequence[Schema], textual: frozenset[str], mends: list[str], only_text: bool) -> Any:
    """The arguments with all that can be mended mended. Adds the kind of each mend to `mends`."""
    box = [jsontext.map_leaves(arguments, lambda leaf: leaf)]
    for _ in range(PASSES):
        found = [fix for schema in schemas for error in schema.errors(box[0]) for fix in _fixes(error, box[0], textual)]
        fixes = {fix.path: fix for fix in found if not (only_text and fix.kind)}
        if not fixes:
            break
        # The innermost first, so that no path is stale when its turn comes.
        for fix in sorted(fixes.values(), key=lambda fix: -len(fix.path)):
            *parents, last = (0, *fix.path)
            _at(box, parents)[last] = fix.value
            mends += [fix.kind] if fix.kind else []
    return box[0]


def _at(value: Any, path: Sequence[str | int]) -> Any:
    for step in path:
        # The validator gives a key made of digits as a number.
        value = value[str(step) if isinstance(value, dict) else step]
    return value


def _fixes(error: ValidationError, root: Any, textual: frozenset[str]) -> list[Fix]:
    keyword, details = error.kind.name, error.kind.as_dict()
    if keyword in ("anyOf", "oneOf"):
        branches = [[_fixes(inner, root, textual) for inner in branch] for branch in details.get("context", ())]
        whole = [[fix for fixes in branch for fix in fixes] for branch in branches if branch and all(branch)]
        return whole[0] if len({jsontext.digest([fix[:2] for fix in fixes]) for fixes in whole}) == 1 else []
    try:
        path: tuple[str | int, ...] = ()
        for step in error.instance_path:
            path = (*path, str(step) if isinstance(_at(root, path), dict) else step)
        value = _at(root, path)
    except LookupError:
        return []
    in_text = bool(path) and path[0] in textual
    if keyword == "type":
        return [Fix(path, new, None if in_text else kind) for new, kind in _as_type(value, details["types"], in_text)]
    options = details.get("options", [details.get("expected_value")]) if keyword in ("enum", "const") else []
    if not isinstance(value, str):
        return []
    close = [o for o in options if o is not None and jsontext.as_text(o).casefold() == value.casefold()]
    if len(close) != 1:
        return []
    return [Fix(path, close[0], None if in_text and not isinstance(close[0], str) else "an enum's spelling")]


def _as_type(value: Any, types: list[str], in_text: bool) -> list[tuple[Any, str]]:
    if type(value) is int and "string" in types:
        return [(str(value), "a number for a string")]
    if not isinstance(value, str):
        return []
    text = value.strip()
    if in_text:
        text = re.sub(r"^\+?0*(?=\d)", "", text)
        text = {"1": "true", "0": "false"}.get(text, text) if "boolean" in types and len(types) <= 2 else text
    try:
        read = jsontext.load_arguments(text.lower() if text.lower() in ("true", "false") else text)
    except Unreadable:
        read = None
    if isinstance(read, Decimal) and not read.is_finite():
        read = None
    if type(read) is float and read.is_integer() and abs(read) < 2**53 and "number" not in types:
        read = int(read)
    if any(type(read) in _TYPES.get(kind, ()) for kind in types):
        return [(read, "encoded JSON" if isinstance(read, dict | list) else "a value in quotes")]
    if isinstance(read, str) and not in_text and read.lstrip()[:1] in ("{", "["):
        return [(read, "encoded JSON")]
    if in_text and "array" in types:
        return [(value.split(",") if value else [], "")]
    return [(None, "")] if in_text and not value and "null" in types else []
