"""Mending. The first byte chooses an example and how it came, and the rest edits its schema and its arguments."""

import copy

from reach_plugins.validate import Validate
from reach_plugins.validate.schemas import Schema
from reach_sidecar.api import Mend, jsontext
from reach_sidecar.testing import a_call
from tests.fuzz.mutations import mutated

SCALARS = [None, True, False, 0, 5, -1, 1.5, 10**30, "", "5", " 5.0", "1e400", "NaN", "TRUE", "a", "A", "a,b", "\ud800"]
SCALARS += [
    "[1]",
    '"{}"',
    "integer",
    "number",
    "string",
    "array",
    "object",
    "null",
    "boolean",
    "#",
    "#/$defs/n",
    [],
    {},
]
SCALARS += [
    ["a", "A"],
    ["integer", "null"],
    {"type": "integer"},
    [{"type": "integer"}, {"type": "array"}],
    {"$ref": "#"},
]
KEYS = [
    "type",
    "enum",
    "const",
    "items",
    "prefixItems",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "$ref",
    "nullable",
    "required",
]
KEYS += ["properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "pattern"]
KEYS += ["contains", "uniqueItems", "minimum", "multipleOf", "dependentRequired", "if", "then", "0", "00", "", "\ud800"]
WORDS = ["\0\0\0\0"]
EXAMPLES = [
    [{"properties": {"n": {"type": "integer"}, "e": {"enum": ["a", "b"]}}, "required": ["n"]}, {"n": "5", "e": "A"}],
    [{"additionalProperties": {"type": "array", "items": {"type": "boolean"}}}, {"0": '["true"]', "b": [True]}],
    [{"properties": {"u": {"anyOf": [{"type": "number"}, {"type": "object", "nullable": True}]}}}, {"u": "1.5"}],
    [
        {"properties": {"n": {"$ref": "#/$defs/n"}, "r": {"$ref": "#"}}, "$defs": {"n": {"type": "string"}}},
        {"r": {"n": 1}},
    ],
]
SEEDS = [bytes([at]) + edit for at in range(2 * len(EXAMPLES)) for edit in (b"", b"\0\3\5\7")]


def judged(schema, arguments, textual):
    call = a_call(stage="proposed", schema=schema, textual=textual)
    call.arguments = arguments
    return Validate().judge(call, Validate.Settings())


def check(data):
    if not data:
        return
    pair = mutated(EXAMPLES[data[0] // 2 % len(EXAMPLES)], data[1:], SCALARS, KEYS)
    if not isinstance(pair, list) or len(pair) != 2:
        return
    schema, arguments = pair
    textual, before = frozenset(arguments if data[0] % 2 and isinstance(arguments, dict) else ()), copy.deepcopy(pair)
    verdict = judged(schema, arguments, textual)
    assert pair == before, "judging changed what it was given"
    assert (verdict is None) == (schema is None or Schema(schema).accepts(arguments))
    if isinstance(verdict, Mend):
        assert judged(schema, jsontext.loads(jsontext.dumps(verdict.arguments)), frozenset()) is None
        assert verdict.reason or textual
        assert not isinstance(arguments, dict) or verdict.arguments.keys() == arguments.keys()
    elif verdict:
        assert verdict.refusal.message and verdict.refusal.reason
