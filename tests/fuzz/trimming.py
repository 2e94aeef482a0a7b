"""Trimming. Three bytes give the settings, the budget and how often each `~` stands for a long text."""

import json

from reach_plugins.trim.shaping import Shape, trim
from reach_sidecar.api import FieldPath

FIELDS = tuple(map(FieldPath.parse, ["id", "items[].name", "data.a"]))
WORDS = [
    "~",
    '"~"',
    '"id":',
    '"items":',
    '"error":',
    "[]",
    "{}",
    "null",
    "1.10",
    "\\ud800",
    "\\n",
    "\\u0000",
    "中",
    "😀",
]
ORDER = {"id": "W1234567", "note": "~", "items": [{"name": "~", "order_id": at} for at in range(8)]}
RESULTS = [
    ORDER,
    [ORDER, [["~"]]],
    {"status": "success", "data": {"a": "~", "~": 1}, "error": None},
    "~",
    {"error": "~"},
]
TEXTS = [*map(json.dumps, RESULTS), "Error: ~\n~ 中文。~", "1" * 300, "[" * 150 + '"~"' + "]" * 150]
SEEDS = [bytes([flags, 20, 30]) + text.encode() for flags in (0, 3, 12, 16) for text in TEXTS]


def is_json(text):
    try:
        return isinstance(json.loads(text), dict | list | str)
    except (ValueError, RecursionError):
        return False


def check(data):
    if len(data) < 3:
        return
    flags, budget, repeats = data[:3]
    text = data[3:].decode(errors="replace").replace("~", "on its way " * (repeats % 64))
    size = {"max_tokens": 40 + budget} if flags & 1 else {"max_chars": 120 + budget * 2}
    shape = Shape(**size, envelope=bool(flags & 2), compact=bool(flags & 4), fields=FIELDS if flags & 8 else ())
    shown = trim(text, shape, fetchable=not flags & 16)
    assert len(shown.encode()) <= 3 * shape.max_tokens if shape.max_tokens else len(shown) <= shape.max_chars
    assert is_json(shown) or not (is_json(text) or shape.envelope)
    assert shown == trim(text, shape, fetchable=not flags & 16)
    assert shown == text or flags & 14 or not shape.limit.allows(text)
