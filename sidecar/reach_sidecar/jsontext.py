"""JSON that survives being read and written again: big integers, long decimals, NaN and lone surrogates included."""

import hashlib
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from reach_sidecar import limits
from reach_sidecar.limits import JSON_VALUES, TooMany, Unreadable

_SURROGATE = re.compile("[\ud800-\udfff]")
_CROWD = rf"""(?s)(?:(?:[^"\[{{,]++|"(?:[^"\\]++|\\.)*+")*+[\[{{,]){{{JSON_VALUES}}}+"""


def _refuse_crowds(data: bytes | str) -> None:
    """Each bracket or comma outside a string counts as a value. Most texts have too few even with those inside."""
    if isinstance(data, str):
        crowded = sum(map(data.count, "[{,")) >= JSON_VALUES and re.match(_CROWD, data) is not None
    else:
        crowded = sum(map(data.count, b"[{,")) >= JSON_VALUES and re.match(_CROWD.encode(), data) is not None
    if crowded:
        raise TooMany(JSON_VALUES, "values")


def _number(text: str) -> float | Decimal:
    value = float(text)
    return value if repr(value) == text or Decimal(repr(value)) == Decimal(text) else Decimal(text)


def _one_value_a_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        # Compared as text, since Python takes true for 1.
        last = {key: dumps(found[key], sort=True) for key in {k for k, value in pairs if found[k] is not value}}
        if any(key in last and dumps(value, sort=True) != last[key] for key, value in pairs):
            raise Unreadable("a key is given twice, with different values")
    return found


_quick = msgspec.json.Decoder(float_hook=_number).decode
_lenient = json.JSONDecoder(parse_float=_number, parse_constant=Decimal).decode
_strict = json.JSONDecoder(parse_float=_number, parse_constant=Decimal, object_pairs_hook=_one_value_a_key).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_encode_sorted = msgspec.json.Encoder(decimal_format="number", order="sorted").encode


def _decode(decoder: Callable[[str], Any], data: bytes | str) -> Any:
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")
        if len(text) > JSON_VALUES:
            _refuse_crowds(text)
        return decoder(text)
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos})") from None
    except RecursionError:
        raise Unreadable(f"it is nested more than {limits.NESTING} deep") from None
    except Unreadable:
        raise
    except (ValueError, ArithmeticError):
        raise Unreadable("it is not valid JSON (bad text encoding, or a number that is too long)") from None


def loads(data: bytes | str | msgspec.Raw) -> Any:
    """Read whatever an SDK would read. Python agents do send lone surrogates and NaN, which msgspec refuses."""
    if len(data) > JSON_VALUES:
        _refuse_crowds(data if isinstance(data, str) else bytes(data))
    try:
        return _quick(data)
    except (ValueError, ArithmeticError, RecursionError):
        return _decode(_lenient, data if isinstance(data, str) else bytes(data))


def load_arguments(data: bytes | str) -> Any:
    """Read a call's arguments, refusing what two parsers could read differently."""
    if isinstance(data, str) and data[:1] == "{" and len(data) <= 2 * limits.NESTING:
        # The usual case, quickly: with as many keys as colons, none is repeated.
        value = loads(data)
        if len(value) == data.count(":"):
            return value
    value = _decode(_strict, data)
    if len(data) > 2 * limits.NESTING and too_deep(value):
        raise Unreadable(f"it is nested more than {limits.NESTING} deep")
    return value


def too_deep(value: Any, most: int = limits.NESTING) -> bool:
    level = [value]
    for _ in range(most + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def map_leaves(value: Any, change: Callable[[Any], Any], *, keys: bool = True) -> Any:
    """A copy with `change` applied to every scalar, and to every key unless `keys` is off."""
    if isinstance(value, dict):
        return {change(key) if keys else key: map_leaves(item, change, keys=keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, change, keys=keys) for item in value]
    return change(value)


def tame(value: Any) -> Any:
    """A near copy for libraries that take neither lone surrogates nor decimals. Never forward it."""
    return map_leaves(value, tame_leaf)


def tame_leaf(item: Any) -> Any:
    if isinstance(item, str):
        return _SURROGATE.sub("\ufffd", item)
    return float(item) if isinstance(item, Decimal) else item


def dumps(value: Any, *, sort: bool = False) -> bytes:
    try:
        return _encode_sorted(value) if sort else _encode(value)
    except ValueError:
        # msgspec writes neither NaN nor a lone surrogate, so the values around one are written one by one.
        if isinstance(value, dict):
            pairs = sorted(value.items()) if sort else value.items()
            return b"{%b}" % b",".join(dumps(key) + b":" + dumps(item, sort=sort) for key, item in pairs)
        if isinstance(value, list | tuple):
            return b"[%b]" % b",".join(dumps(item, sort=sort) for item in value)
        return (str(value) if isinstance(value, Decimal) else json.dumps(value)).encode()


def as_text(value: Any) -> str:
    """A value as it would stand in a URL or a form."""
    return value if isinstance(value, str) else dumps(value).decode()


def digest(*parts: Any) -> str:
    """A name for these values, whatever the order of their keys."""
    return hashlib.sha256(dumps(parts, sort=True)).hexdigest()[:32]
