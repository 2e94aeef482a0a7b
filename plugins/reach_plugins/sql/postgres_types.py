"""JSON values to PostgreSQL's text forms, and back. No value passes through a Python type that would change it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from reach_plugins.sql import failures
from reach_sidecar.api import Unreadable, jsontext

UNKNOWN, BOOL, BYTEA, INT8, INT2, INT4, TEXT, OID, JSON, FLOAT4, FLOAT8 = 0, 16, 17, 20, 21, 23, 25, 26, 114, 700, 701
VARCHAR, DATE, TIMESTAMP, TIMESTAMPTZ, TIMETZ, NUMERIC, UUID, JSONB = 1043, 1082, 1114, 1184, 1266, 1700, 2950, 3802
# Python reads no longer number.
MAX_DIGITS = 4300

Reader = Callable[[bytes], Any]


class Type(NamedTuple):
    """A domain stands as the type that it is made from. An array has an `element`."""

    oid: int
    element: "Type | None" = None
    delimiter: bytes = b","

    @property
    def reader(self) -> Reader:
        if not self.element:
            return READERS.get(self.oid, bytes.decode)
        read, tokens = self.element.reader, re.compile(rb'(?s)[{}]|"(?:[^"\\]|\\.)*+"|[^{}"%b]+' % self.delimiter)
        # Bounds, as in `[0:1]={a,b}`, may come first.
        return lambda text: _array(tokens.findall(text, text.index(b"{")), read)


def oid_of(value: Any) -> int:
    """The type that it would have if it were written into the query. The server infers the rest from their places."""
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int) and abs(value) < 2**63:
        return INT4 if abs(value) < 2**31 else INT8
    return UNKNOWN if isinstance(value, str | list | dict | None) else NUMERIC


def written(name: str, value: list[Any] | dict[str, Any], kind: Type) -> str:
    """A list or an object, as the array or the JSON that the query takes in its place."""
    if kind.oid in (JSON, JSONB):
        return jsontext.as_text(value)
    if kind.element and isinstance(value, list):
        return _literal(value, kind.element.oid in (JSON, JSONB), kind.delimiter.decode())
    wanted = "a list" if kind.element else "one text, number or boolean"
    raise failures.bad_argument(name, f"must be {wanted}; got {'a list' if isinstance(value, list) else 'an object'}")


def _literal(items: list[Any], of_json: bool, delimiter: str) -> str:
    def element(item: Any) -> str:
        if item is None:
            return "NULL"
        if isinstance(item, list) and not of_json:
            return _literal(item, of_json, delimiter)
        text = jsontext.dumps(item).decode() if of_json else jsontext.as_text(item)
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "{" + delimiter.join(map(element, items)) + "}"


def _array(tokens: list[bytes], read: Reader) -> Any:
    open_lists: list[list[Any]] = [[]]
    for token in tokens:
        if token == b"{":
            open_lists.append([])
        elif token == b"}":
            closed = open_lists.pop()
            open_lists[-1].append(closed)
        elif token.startswith(b'"'):
            open_lists[-1].append(read(re.sub(rb"(?s)\\(.)", rb"\1", token[1:-1])))
        else:
            open_lists[-1].append(None if token == b"NULL" else read(token))
    return open_lists[0][0]


def _number(text: bytes) -> msgspec.Raw | str:
    """JSON has no NaN or Infinity, so they are text."""
    return msgspec.Raw(text) if text[-1:].isdigit() and len(text) <= MAX_DIGITS else text.decode()


def _json(text: bytes) -> Any:
    try:
        return jsontext.load_arguments(text.decode())
    except Unreadable:
        return text.decode()


def _moment(text: bytes) -> str:
    """ISO 8601, which PostgreSQL's form is but for a space and an offset's minutes."""
    if text.endswith((b"BC", b"infinity")):
        return text.decode()
    return text.decode().replace(" ", "T") + (":00" if text[-3] in b"+-" else "")


READERS: dict[int, Reader] = {
    BOOL: b"t".__eq__,
    BYTEA: lambda text: bytes.fromhex(text[2:].decode()),
    **dict.fromkeys([INT2, INT4, INT8, OID], int),
    **dict.fromkeys([NUMERIC, FLOAT4, FLOAT8], _number),
    **dict.fromkeys([JSON, JSONB], _json),
    **dict.fromkeys([TIMESTAMP, TIMESTAMPTZ, TIMETZ], _moment),
    **dict.fromkeys([TEXT, VARCHAR, DATE, UUID], bytes.decode),
}
