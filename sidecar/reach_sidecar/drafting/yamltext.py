"""YAML laid out for a person to edit, with comments. No text can leave the scalar or the comment that holds it."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

WIDTH = 116
_PLAIN = re.compile(r"[^\W\d][\w./-]*(?: [\w./()'-]+)*")
# Outside brackets, more characters are harmless.
_PLAIN_IN_BLOCK = re.compile(r"[^\W\d](?:[^:#]|:(?=\S))*(?<! )")
_WORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}


@dataclass(frozen=True, eq=False)
class Comment:
    """As a mapping's key, it is a comment at that place. Its value is None, or keys to show commented out."""

    text: str


class Block(dict[Any, Any]):
    """A mapping that is never put on one line, and has an empty line before it in its parent."""


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def without_comments(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_comments(item) for key, item in value.items() if not isinstance(key, Comment)}
    return [without_comments(item) for item in value] if isinstance(value, list) else value


def dump(document: dict[Any, Any]) -> str:
    return "\n".join(_mapping(document, "")) + "\n"


def _scalar(value: Any, plain: re.Pattern[str] = _PLAIN) -> str:
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if plain.fullmatch(value) and value.isprintable() and value.lower() not in _WORDS:
        return value
    return '"' + printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _flow(value: Any, room: int) -> str | None:
    """The value on one line, if it fits."""
    if not isinstance(value, dict | list):
        return text if len(text := _scalar(value)) <= room else None
    parts = []
    for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
        if isinstance(key, Comment) or isinstance(item, Block) or room < 0:
            return None
        label = "" if key is None else f"{_scalar(key)}: "
        if (inner := _flow(item, room - len(label) - 2)) is None:
            return None
        parts.append(label + inner)
        room -= len(parts[-1]) + 2
    return ("{%s}" if isinstance(value, dict) else "[%s]") % ", ".join(parts)


def _wrapped(text: str, indent: str) -> list[str]:
    width = max(WIDTH - len(indent), 40)
    return [indent + line for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)]


def _mapping(mapping: dict[Any, Any], indent: str) -> Iterator[str]:
    for at, (key, value) in enumerate(mapping.items()):
        if at and (isinstance(value, Block) or (not indent and key == "routes")):
            yield ""
        if isinstance(key, Comment):
            yield from _wrapped(printable(" ".join(key.text.split())), f"{indent}# ")
            yield from (f"{indent}# {line}" for line in _mapping(value or {}, ""))
        else:
            yield from _entry(f"{indent}{_scalar(key)}:", value, indent + "  ")


def _entry(label: str, value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, str):
        yield from _text(label, value, indent)
    elif not value or not isinstance(value, dict | list):
        yield f"{label} {_flow(value, WIDTH) or _scalar(value)}"
    elif not isinstance(value, Block) and (line := _flow(value, WIDTH - len(label))):
        yield f"{label} {line}"
    elif isinstance(value, dict):
        yield label
        yield from _mapping(value, indent)
    else:
        yield label
        for item in value:
            first, *rest = _entry(f"{indent}-", item, indent + "  ")
            if first == f"{indent}-" and not rest[0].lstrip().startswith("#"):
                first += " " + rest.pop(0).lstrip()
            yield from (first, *rest)


def _text(label: str, text: str, indent: str) -> Iterator[str]:
    lines = text.split("\n")
    tidy = text == text.strip() and all(line.isprintable() for line in lines)
    if tidy and len(lines) > 1:
        yield f"{label} |-"
        yield from (line and indent + line for line in lines)
    elif tidy and len(label) + len(text) > WIDTH and " " in text and text == " ".join(text.split()):
        yield f"{label} >-"
        yield from _wrapped(text, indent)
    else:
        yield f"{label} {_scalar(text, _PLAIN_IN_BLOCK)}"
