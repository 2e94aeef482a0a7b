"""A query as its database would split it: where its placeholders are, and whether it plainly writes."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

Dialect = Literal["sqlite", "postgresql"]

_LETTER = r"[A-Za-z_\x80-\U0010ffff]"
_NAME = rf"{_LETTER}(?:{_LETTER}|[0-9$])*"
_QUOTED = r"""'(?:[^']|'')*+' | "(?:[^"]|"")*+" """
_REST = rf"(?P<word>{_NAME}) | (?P<number>[0-9]+) | (?P<placeholder>:{_NAME}) | (?P<sign>::|.)"
_TOKENS = {
    "sqlite": rf"""
        (?P<space>[ \t\n\r\f]+ | --[^\n]* | /\*.*?\*/)
        | (?P<quoted>{_QUOTED} | `(?:[^`]|``)*+` | \[[^\]]*\])
        | (?P<unclosed>['"`\[] | /\*)
        | (?P<native>\?[0-9]* | :{_NAME}(?:::|\() | ::: | :[0-9$]+ | [@$\#](?:::|[0-9$]|{_LETTER})+)
        | {_REST}""",
    # A string that goes on after a line break is still an E-string.
    "postgresql": rf"""
        (?P<space>[ \t\n\r\f]+ | --[^\n\r]*) | (?P<comment>/\*)
        | (?P<quoted>[eE]'(?:[^'\\] | \\. | '' | '[ \t]*[\n\r]\s*')*+' | {_QUOTED}
            | (?P<tag>\$(?:{_LETTER}(?:{_LETTER}|[0-9])*)?\$).*?(?P=tag))
        | (?P<unclosed>[eE]?' | " | \$\w*\$)
        | (?P<native>\$[0-9]+)
        | {_REST}""",
}
_CHANGES = ("insert", "update", "delete", "merge", "replace")
_WRITES = (*_CHANGES, "create", "alter", "drop", "truncate", "refresh", "grant", "revoke", "notify")
_QUERIES = ("select", "values", "table")
# The rest would end the transaction, or change the connection for the calls that follow.
_ALLOWED = (*_QUERIES, "with", "show", "explain", "call", "do", *_WRITES)


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


class Slot(NamedTuple):
    """One of PostgreSQL's numbered parameters. It can infer no type for one that is only tested for NULL."""

    name: str
    only_tested: bool


class Statement(NamedTuple):
    text: str
    names: tuple[str, ...]
    slots: tuple[Slot, ...]
    # The keyword by which it plainly writes, if any.
    writes: str | None
    # The placeholders written as `in (:name)`, where a list would be taken for one value.
    lone_in: frozenset[str]


@lru_cache(1024)
def parse(query: str, dialect: Dialect) -> Statement:
    """Raises ValueError with the mend."""
    if re.search("[\0\ud800-\udfff]", query):
        raise ValueError("the query holds a NUL or half a surrogate pair; remove it")
    tokens = list(_tokens(query, dialect))
    while tokens and tokens[-1].text == ";":
        tokens.pop()
    words = [token.text.lower() for token in tokens]
    if ";" in words:
        raise ValueError("the query has more than one statement; give each its own tool, and join them with steps:")
    if (first := next((word for word in words if word != "("), "nothing")) not in _ALLOWED:
        raise ValueError(f"the query begins with {first[:40]}; begin it with one of: {', '.join(_ALLOWED)}")
    slots: dict[Slot, int] = {}
    text, done, lone_in = "", 0, set()
    for at, token in enumerate(tokens):
        if token.kind != "placeholder":
            continue
        name = token.text[1:]
        number = slots.setdefault(Slot(name, _only_tested(tokens[at - 1], words[at + 1 : at + 4])), len(slots) + 1)
        if dialect == "postgresql":
            text, done = f"{text}{query[done : token.start]} ${number}", token.end
        if words[max(at - 2, 0) : at + 2] == ["in", "(", words[at], ")"]:
            lone_in.add(name)
    names = tuple(dict.fromkeys(slot.name for slot in slots))
    writes = first if first in _WRITES else _change_in(words) if first == "with" else None
    return Statement(text + query[done : tokens[-1].end], names, tuple(slots), writes, frozenset(lone_in))


def _tokens(query: str, dialect: Dialect) -> Iterator[Token]:
    pattern = re.compile(_TOKENS[dialect], re.VERBOSE | re.DOTALL)
    at, brackets, last = 0, 0, Token("sign", "", 0, 0)
    while match := pattern.match(query, at):
        kind, start, at = str(match.lastgroup), at, match.end()
        if kind == "unclosed":
            raise ValueError(f"the query has a {match[0]} at character {start + 1} that is never closed; close it")
        if kind == "native":
            raise ValueError(f"the query has the parameter {match[0]}; write it as :name, after its argument")
        if kind == "placeholder" and dialect == "postgresql" and _ends_a_bound(last, start, brackets > 0):
            kind, at = "sign", start + 1
        if kind == "comment":
            at = _past_comment(query, start)
        elif kind != "space":
            yield (last := Token(kind, query[start:at], start, at))
            brackets += (last.text == "[") - (last.text == "]")


def _ends_a_bound(last: Token, colon: int, in_brackets: bool) -> bool:
    """Whether the colon after this token is a slice's, as in `tags[1:n]`. A word set apart may be a keyword."""
    if last.kind in ("number", "quoted", "placeholder") or last.text == "]":
        return True
    return in_brackets and (last.text == ")" or (last.kind == "word" and last.end == colon))


def _past_comment(query: str, start: int) -> int:
    depth = 0
    for mark in re.compile(r"/\*|\*/").finditer(query, start):
        if not (depth := depth + (1 if mark[0] == "/*" else -1)):
            return mark.end()
    raise ValueError(f"the query has a /* at character {start + 1} that is never closed; close it")


def _only_tested(before: Token, after: list[str]) -> bool:
    alone = before.text.lower() in ("(", ",", "select", "where", "having", "on", "when", "and", "or", "not")
    return alone and (after[:2] == ["is", "null"] or after == ["is", "not", "null"])


def _change_in(words: list[str]) -> str | None:
    """The first part of a WITH statement that changes rows."""
    depth = 0
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        depth += (word == "(") - (word == ")")
        begins_part = word == "(" and depth == 1 and before in ("as", "materialized")
        begins_body = word == ")" and depth == 0
        if (begins_part or begins_body) and after in _CHANGES:
            return after
        if begins_body and after in _QUERIES:
            break
    return None
