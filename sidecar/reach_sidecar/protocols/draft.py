"""A model request being edited."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from reach_sidecar import jsontext
from reach_sidecar.protocols.values import (
    Json,
    mapping,
)

T = TypeVar("T")
# An entry of a request's history: the agent's own bytes, or a value of ours.
Item = Raw | Json
NOTHING = Raw(b"")
_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


def split(data: bytes | Raw, decode: Callable[[bytes | Raw], T]) -> T:
    """An object's or a list's members, each as the bytes it came as wherever msgspec can skip over them."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        value = jsontext.loads(data)
        members: Any = (
            {key: Raw(jsontext.dumps(item)) for key, item in value.items()}
            if isinstance(value, dict)
            else [Raw(jsontext.dumps(item)) for item in value]
        )
        return members  # type: ignore[no-any-return]


def members(value: Raw) -> list[Raw]:
    """Empty if it is not a list."""
    return split(value, _items) if bytes(memoryview(value)[:1]) == b"[" else []


class Draft:
    """A request being edited. What is not edited keeps its bytes and its place."""

    def __init__(self, body: bytes, history_key: str) -> None:
        self.fields: Json = split(body, _fields)
        self._key = history_key
        history = self.fields.get(history_key, NOTHING)
        self.history: list[Item] = list(members(history))
        if bytes(memoryview(history)[:1]) == b'"':
            self.history.append({"role": "user", "content": history})

    def value(self, name: str) -> Any:
        found = self.fields.get(name)
        return jsontext.loads(found) if isinstance(found, Raw) else found

    def members(self, name: str) -> list[Raw]:
        return members(self.fields.get(name, NOTHING))

    def encode(self) -> bytes:
        return jsontext.dumps(self.fields | {self._key: self.history})


def opened(item: Item) -> Json:
    """An item as a value of our own, to change."""
    return mapping(jsontext.loads(item if isinstance(item, Raw) else jsontext.dumps(item)))
