"""Reading JSON that may not have the shape that it should."""

from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.limits import Unreadable

Json = dict[str, Any]


def objects(value: Any) -> list[Json]:
    """The objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def count(value: Any) -> int:
    return value if isinstance(value, int) else 0


def argument_text(value: Any) -> str:
    """Some servers send arguments already parsed, or not at all."""
    return value if isinstance(value, str) else "" if value is None else jsontext.as_text(value)


def as_object(text: str) -> Json:
    """Arguments for a history that goes upstream again. Servers reject one whose arguments do not parse."""
    try:
        return mapping(jsontext.load_arguments(text))
    except Unreadable:
        return {}


def sendable(text: str) -> str:
    return text if as_object(text) else "{}"


def summed(first: Any, second: Any) -> Any:
    """Two usage objects added up field by field, whatever fields the provider has."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: summed(first.get(key), second.get(key)) for key in second | first}
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    return first if second is None else second


def with_text(content: Any, text: str, append: bool, part_type: str = "text") -> Any:
    """Content with its text replaced or added to. Images and cache marks stay."""
    if not isinstance(content, list):
        return f"{content}\n\n{text}" if append and content else text
    if append:
        return [*content, {"type": part_type, "text": text}]
    texts = [part for part in objects(content) if "text" in part]
    others = [part for part in objects(content) if "text" not in part]
    return [(texts[-1] if texts else {"type": part_type}) | {"text": text}, *others]
