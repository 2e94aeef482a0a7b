"""The tool with which the model reads what was cut."""

import re
from typing import Annotated, Any

import msgspec

from reach_plugins.trim import marks, values
from reach_plugins.trim.writing import Plan, Writer
from reach_sidecar.api import MISSING, FieldPath, ToolSpec

# A turn has few rounds, so a page is much longer than a trimmed result.
PAGE, AROUND_A_MATCH, LONGEST_PAGE = 8000, 1500, 50_000

# Every request carries this, so it is terse.
SPEC = ToolSpec(
    marks.TOOL,
    "Read what was cut from a tool result. Optional: path picks a JSON value, as in items[3] or items[].name; "
    "find jumps to some text; offset and length count characters.",
    {
        "type": "object",
        "properties": {
            "ref": {"type": "string"},
            "path": {"type": "string"},
            "find": {"type": "string"},
            "offset": {"type": "integer"},
            "length": {"type": "integer"},
        },
        "required": ["ref"],
    },
)


class Query(msgspec.Struct, frozen=True):
    """Models fill optional arguments with null, "" or 0."""

    ref: Annotated[str, msgspec.Meta(max_length=100)]
    path: Annotated[str, msgspec.Meta(max_length=1000)] | None = None
    find: Annotated[str, msgspec.Meta(max_length=200)] | None = None
    offset: Annotated[int, msgspec.Meta(ge=0)] | None = None
    length: Annotated[int, msgspec.Meta(ge=0)] | None = None


def _at(text: str, path: str) -> str:
    whole, field = values.parse(text), FieldPath.parse(path)
    if whole is MISSING:
        raise ValueError("this result is plain text, so it has no paths; use find or offset")
    value: Any = field.get(whole)
    if value is MISSING and field.steps[0] in ("data", "error"):
        value = field.get(whole, 1)  # The model saw the result inside an envelope.
    if value is MISSING:
        raise ValueError(f"this result has nothing at {path!r}; leave path out to read it from the start")
    return value if isinstance(value, str) else Writer(value).write(Plan()) or ""


def read(text: str, query: Query) -> str:
    """One page of a result. A ValueError says what is wrong with the query."""
    text = _at(text, query.path) if query.path else text
    start, length = query.offset or 0, min(query.length or (AROUND_A_MATCH if query.find else PAGE), LONGEST_PAGE)
    if start and start >= len(text):
        raise ValueError(f"offset must be under {len(text)}; got {start}")
    if query.find:
        if not (match := re.compile(re.escape(query.find), re.IGNORECASE).search(text, start)):
            return f"{query.find!r} is not in characters {start} to {len(text)}."
        start = max(start, match.start() - length // 4)
    end = min(start + length, len(text))
    if end - start == len(text):
        return text
    more = f"; go on with offset {end}, and a length of up to {LONGEST_PAGE}" if end < len(text) else ""
    return f"{text[start:end]}\n[characters {start} to {end} of {len(text)}{more}]"
