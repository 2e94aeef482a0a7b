"""The values by which a later call would name something that was cut. Each search has a fixed bound."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from reach_plugins.trim.values import Number

LONGEST = 200
MEMBERS, CHILDREN, DEPTH, SCANNED = 50, 4, 3, 100_000

# The last word of a key, the likeliest first.
_WORDS = ("id uuid guid", "key number sku code slug ref sha", "name path url uri email", "title")
_RANKS = {word: rank for rank, words in enumerate(_WORDS, 1) for word in words.split()}
_LAST_WORD = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+)\Z")
_TOKEN = re.compile(r"\w[\w./:@#%=?&+~-]*", re.ASCII)
_PLAIN_WORDS = re.compile(r"(?:\W*+[A-Za-z]++\.?[\s,;])++", re.ASCII)
_DATE_OR_AMOUNT = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?:\d\d|\d+\.\d{1,3}\Z")
_CODE = re.compile(r"(?=.{6})\D*\d\D*\d\D*\d")


def _rank(key: str) -> int | None:
    word = _LAST_WORD.search(key[-12:])
    return 0 if key.lower() == "id" else _RANKS.get(word[0].lower()) if word else None


def is_whole_or_nothing(text: str) -> bool:
    """Half of an id or a URL would look like a whole one."""
    return len(text) <= LONGEST and _TOKEN.fullmatch(text) is not None


def shown(value: Any) -> str | None:
    text = value.text if isinstance(value, Number) else value
    if not (isinstance(text, str) and 0 < len(text) <= LONGEST):
        return None
    return f"'{text}'" if " " in text else text


def _candidates(members: dict[str, Any]) -> list[str]:
    ranked = [(_rank(key), shown(value)) for key, value in islice(members.items(), MEMBERS)]
    found = [(rank, name) for rank, name in ranked if rank is not None and name]
    return [name for _, name in sorted(found, key=lambda pair: pair[0])]


def _of_item(item: Any, seen: set[str], depth: int = DEPTH) -> Iterator[str]:
    if isinstance(item, dict) and (candidates := _candidates(item)):
        # A value that an earlier item has too, such as its owner's id, does not tell this one apart.
        yield from islice((name for name in candidates if name not in seen), 1)
        seen.update(candidates)
    elif isinstance(item, dict | list):
        children = islice(item.values() if isinstance(item, dict) else item, MEMBERS)
        for child in islice((child for child in children if isinstance(child, dict | list)), CHILDREN if depth else 0):
            yield from _of_item(child, seen, depth - 1)
    elif name := shown(item):
        yield name


def of_items(items: Iterable[Any]) -> list[list[str]]:
    """The identifiers of each item."""
    seen: set[str] = set()
    return [list(_of_item(item, seen)) for item in items]


def _past_words(text: str, at: int, end: int) -> int:
    words = _PLAIN_WORDS.match(text, at, end)
    return words.end() if words else at


def in_text(text: str, start: int = 0) -> list[tuple[str, int]]:
    """Each identifier and where it first ends. Those with a label, as in `ID: 7`, come before codes and URLs."""
    found: dict[str, tuple[int, int]] = {}
    label, label_end = None, 0
    at, end = start, start + SCANNED
    # Plain words are most of a text, and matter only straight after a label.
    while match := _TOKEN.search(text, at if label else _past_words(text, at, end), end):
        at = match.end()
        token = match[0].rstrip(".:?")
        rank = label if label and not text[label_end : match.start()].strip(" \"'") else None
        if not rank and not _DATE_OR_AMOUNT.match(token):
            rank = 4 if "://" in token else 3 if _CODE.match(token) else None
        if rank and len(token) <= LONGEST and at < end:
            found.setdefault(token, (rank, match.end()))
        label, label_end = None, match.end()
        if match[0].endswith(":") and (own := _rank(token)) is not None and own < len(_WORDS):
            label = 1 if own <= 2 else 2
    return [(token, place) for token, (_, place) in sorted(found.items(), key=lambda pair: pair[1])]
