"""JSON read so that whatever is written again is spelled as it came: `1.10` stays `1.10`."""

import json
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any

from reach_sidecar.api import MISSING


@dataclass(frozen=True, slots=True)
class Number:
    text: str


class _Repeated(str):
    """A key that its object has already. With a hash of its own it stands beside the first, and no value is lost."""

    def __hash__(self) -> int:
        return id(self)


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        found = {}
        for key, value in pairs:
            found[_Repeated(key) if key in found else key] = value
    return found


_decode = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=Number, object_pairs_hook=_members
).decode


def parse(text: str) -> Any:
    """The value, or MISSING if the text has to be treated as plain text."""
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return MISSING


def encode(text: str) -> bytes:
    """Half of a surrogate pair has no UTF-8, so it becomes the escape that JSON has for it."""
    return text.encode(errors="backslashreplace")


def spell(scalar: Any) -> str:
    if isinstance(scalar, str):
        return encode(encode_basestring(scalar)).decode()
    return scalar.text if isinstance(scalar, Number) else json.dumps(scalar)
