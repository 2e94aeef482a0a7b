"""What stands where something was cut."""

import hashlib
from collections.abc import Sequence
from typing import Any

from reach_plugins.trim.values import encode

TOOL = "reach_read_result"
OPENING = "[cut: "
KEY = "…"


def ref_of(text: str) -> str:
    """A result is named by its content, since call ids repeat and positions shift."""
    return hashlib.sha256(encode(text)).hexdigest()[:12]


def mark(cut: int, total: int, unit: str, names: Sequence[str] = ()) -> str:
    among = f", among them {' '.join(names)}" if names else ""
    return f"{OPENING}{cut} of {total} {unit}{among}]"


def note(text: str) -> str:
    """Tells the model how to get the rest of this result."""
    return f"{OPENING}{TOOL} has all {len(text)} characters, ref {ref_of(text)}]"


def is_mark(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(OPENING)


def key_beside(members: dict[str, Any]) -> str:
    key = KEY
    while key in members:
        key += KEY
    return key
