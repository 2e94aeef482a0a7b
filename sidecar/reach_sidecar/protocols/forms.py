"""Queries, forms and multipart bodies as nested values, and back."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from email.message import Message
from email.parser import HeaderParser
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode

from reach_sidecar import jsontext, limits
from reach_sidecar.limits import Unreadable

MAX_FIELDS = 10_000
MAX_BRACKETS = 100_000
_ESCAPED = re.compile(r"%[0-9A-Fa-f]{2}(?:[\0-$&-\x7f]++|%[0-9A-Fa-f]{2})*+")
_NESTED = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\])+)")
_TWO_SHAPES = "a field is given both as a value and as an object"


def read_form(text: str, charset: str = "utf-8") -> dict[str, Any]:
    if text.count("&") >= MAX_FIELDS:
        raise Unreadable(f"it has more than {MAX_FIELDS} fields")
    fields = (field.partition("=") for field in text.replace("+", " ").split("&") if field)
    return _nest((_unescaped(key, charset), _unescaped(value, charset)) for key, _, value in fields)


def _unescaped(text: str, charset: str) -> str:
    """As `unquote`, which takes seconds and a gigabyte for a body full of escapes."""

    def plain(run: re.Match[str]) -> str:
        data = run[0].encode().replace(b"\\", b"\\\\").replace(b"%", b"\\x").decode("unicode_escape").encode("latin-1")
        return data.decode(charset, "surrogateescape")

    try:
        return _ESCAPED.sub(plain, text) if "%" in text else text
    except UnicodeError:
        raise Unreadable("an escape in it does not fit its charset") from None


def _fields(head: bytes) -> Message:
    return HeaderParser().parsestr(head.decode(errors="replace"))


def read_multipart(content_type: str, body: bytes) -> dict[str, Any]:
    """A file stands as its name, size and hash."""
    boundary = _fields(b"Content-Type: " + content_type.encode(errors="surrogateescape")).get_boundary("")
    # The email package would read a large upload line by line, for seconds.
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(errors="surrogateescape"), MAX_FIELDS + 2)
    if len(parts) > MAX_FIELDS + 1:  # The last is what follows the closing boundary.
        raise Unreadable(f"it has more than {MAX_FIELDS} fields")
    if not (boundary and parts and parts.pop().startswith(b"--")):
        raise Unreadable("it is not valid multipart data")
    pairs: list[tuple[str, Any]] = []
    for part in parts:
        head, gap, data = part.partition(b"\r\n\r\n")
        if (
            not gap
            or not head.startswith(b"\r\n")
            or len(head) > 4096
            or b"\n--" + boundary.encode(errors="replace") in data
        ):
            raise Unreadable("it is not valid multipart data")
        fields = _fields(head[2:])
        name = fields.get_param("name", header="Content-Disposition")
        encoded = fields.get("Content-Transfer-Encoding", "binary").lower() not in ("binary", "8bit", "7bit")
        if not isinstance(name, str) or encoded or fields.get_content_maintype() == "multipart":
            raise Unreadable("a multipart field has no plain name, is encoded, or has parts of its own")
        if (filename := fields.get_filename()) is None:
            pairs.append((name, data.decode(errors="surrogateescape")))
        else:
            pairs.append((name, {"filename": filename, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}))
    return _nest(pairs)


def _nest(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """`a[b]=1` is an object; `a[]=1`, `a[0]=1` and a repeated `a` are lists."""
    root: dict[str, Any] = {}
    # The objects that brackets have made, which a file's description is not.
    nested: set[int] = set()
    brackets = 0
    for key, value in pairs:
        if (brackets := brackets + key.count("[")) > MAX_BRACKETS:
            raise Unreadable(f"the names of its fields hold more than {MAX_BRACKETS} brackets")
        match = _NESTED.fullmatch(key) if key.endswith("]") else None
        *parents, last = [match[1], *match[2][1:-1].split("][")] if match else [key]
        if len(parents) > limits.NESTING:
            raise Unreadable(f"it is nested more than {limits.NESTING} deep")
        node = root
        for step in parents:
            if not isinstance(node := node.setdefault(step or str(len(node)), {}), dict):
                raise Unreadable(_TWO_SHAPES)
            nested.add(id(node))
        last = last or (str(len(node)) if parents else "")
        if last not in node:
            node[last] = value
        elif id(node[last]) in nested:
            raise Unreadable(_TWO_SHAPES)
        elif isinstance(node[last], list):
            node[last].append(value)
        else:
            node[last] = [node[last], value]
    return {key: _with_lists(value) for key, value in root.items()} if nested else root


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    node = {key: _with_lists(value) for key, value in node.items()}
    return [node[str(at)] for at in range(len(node))] if all(str(at) in node for at in range(len(node))) else node


def write_form(values: dict[str, Any], old: str = "") -> str:
    """Fields keep the place and spelling that they have in `old`: to a server, `a`, `a[]` and `a[0]` may differ."""
    before, unwritten, fields = read_form(old), dict(values), []
    same = {name for name in before if values.get(name) == before[name]}
    for field in old.split("&"):
        for name in read_form(field):
            key, value = unquote_plus(field.partition("=")[0]), unwritten.pop(name, None)
            repeats = key in (name, name + "[]")
            fields.append(field if name in same else _written(key if repeats else name, value, repeats))
    fields += [_written(name, value, repeats=True) for name, value in unwritten.items()]
    return "&".join(filter(None, fields))


def _written(key: str, value: Any, repeats: bool) -> str:
    """With `repeats`, a list of plain values is the same key over again."""
    repeats = repeats and isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)
    pairs = [pair for item in (value if repeats else [value]) for pair in _flatten(key, item)]
    return urlencode(pairs, quote_via=quote, errors="surrogateescape")


def _flatten(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(f"{key}[{name}]", item)
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from _flatten(f"{key}[{at}]", item)
    elif value is not None:
        yield key, jsontext.as_text(value)
