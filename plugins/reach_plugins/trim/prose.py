"""Shortens plain text, and the long strings in JSON."""

import re
from collections.abc import Sequence

from reach_plugins.trim import identifiers, marks

_WORD = r"[\w./:@#%=?&+~-]"
_WORD_START = re.compile(f"{_WORD}*", re.ASCII)
NAMES_SHARE, TAIL_SHARE = 0.3, 0.15


def _word_length(text: str) -> int:
    """Of the word that the text begins with, or 0 for one too long to be an identifier."""
    match = _WORD_START.match(text)
    return match.end() if match and match.end() <= identifiers.LONGEST else 0


def _head_end(text: str, at: int) -> int:
    if not _word_length(text[at : at + 1]):
        return at
    return at - _word_length(text[max(0, at - identifiers.LONGEST - 1) : at][::-1])


def _tail_start(text: str, at: int) -> int:
    return at + _word_length(text[at : at + identifiers.LONGEST + 1]) if _word_length(text[at - 1 : at]) else at


def shorten(text: str, room: int, found: Sequence[tuple[str, int]]) -> str:
    """About `room` characters of a longer text: its start, a mark, and its end, where totals and errors tend to be.

    `found` are the text's identifiers. No cut falls inside a word.
    """
    tail = _tail_start(text, len(text) - int(room * TAIL_SHARE))
    left = int(room * NAMES_SHARE)
    head_room = room - int(room * TAIL_SHARE) - left
    names = []
    for name, end in found:
        if head_room < end <= tail:
            if len(name) >= left:
                break
            names.append((name, end))
            left -= len(name) + 1
    head = _head_end(text, head_room + left)
    mark = marks.mark(tail - head, len(text), "characters", [name for name, end in names if end > head])
    return text[:head] + mark + text[tail:]
