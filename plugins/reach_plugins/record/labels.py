"""Finds the values that a hidden name stands before, in text that is not JSON. No part is scanned over and over."""

import re
from collections.abc import Iterator

from reach_plugins.record.names import LONG, Names

Span = tuple[int, int]
_SIGN = re.compile(r"(?P<sign>=>|[:=：]| is:? |[是为][:：]?)(?:\*\*)?[ \t]*")
# Read backwards from the sign: what closes the name, and its last three words.
_NAME = re.compile(r"[ \t]*(?P<quote>\]?[\"']\\*|\]|\*\*|`)?(?P<words>[\w-]+(?: [\w-]+){0,2})")
_NAME_CHARS = 80
_QUOTED = (
    r"\\\"(?P<escaped>(?:[^\\\n]|\\(?!\"))*+)(?:\\\")?"
    r"|[bu]?\"(?P<double>(?:[^\"\\\n]|\\.)*+)\"?|[bu]?'(?P<single>(?:[^'\\\n]|\\.)*+)'?"
)
_VALUE = re.compile(
    _QUOTED + r"|(?P<digits>[+(]?[0-9][0-9 ().-]{0,30}[0-9](?![!-~]{0,2}[A-Za-z0-9]))"
    r"|(?P<group>(?:[A-Za-z_][\w.]{0,63})?\(|[{\[])"
)
_BARE = re.compile(r"[^\s\"'&,;<>(){}\[\]，。]*[^\s\"'&,;<>(){}\[\]，。.]")
_ASCII = re.compile(r"[!-~]*[!-+/-~-]")
_PART = re.compile(
    _QUOTED + r"|(?P<open>(?:[A-Za-z_][\w.]{0,63})?\(|[{\[])|(?P<close>[)}\]])"
    r"|(?P<bare>[^\s\"'\\,:=(){}\[\]]++(?: [^\s\"'\\,:=(){}\[\]]++)*+)|\\[nrt]"
)
_AFTER_KEY = re.compile(r" ?[:=]\s*+[^=,)}\]]")
_NOTHING = {"", "None", "null", "True", "true", "False", "false"}
_LINE, _PARAMETER = re.compile(r"[^\r\n]*"), re.compile(r"[^\r\n&]*")
_NO_MORE = re.compile(r"(?:[|>][+-]?)?\r?\n")
_NEXT_LINE = re.compile(r"\r?\n(?P<indent>[ \t]*)(?P<rest>[^\r\n]*)")
# What follows "the password is" in a sentence that does not give it.
_PROSE = re.compile(
    r"(?:an?|the|not?|now|too|still|also|in|on|for|at|being|[a-z]{2,20}ed|missing|wrong|(?:in)?(?:correct|valid)"
    r"|empty|blank|optional|unknown|weak|strong|set|reset|sent|what)(?![^\s.,;!?])"
)
_TAG = re.compile(r"<(?P<closes>/?)(?:[\w.-]{1,64}:)?(?P<name>[\w.-]{1,64})(?:\s[^<>]{0,500})?(?<!/)>")


def labelled(text: str, names: Names) -> Iterator[Span]:
    done = 0
    for sign in _SIGN.finditer(text):
        start = sign.start()
        if start < done or not (name := _NAME.match(text[max(0, start - _NAME_CHARS) : start][::-1])):
            continue
        # Chinese has no spaces to say where a name begins.
        words = name["words"][: 6 if sign["sign"][0] in "是为" else None][::-1]
        if names.ends(words, True):
            spans, done = _value(text, sign, words, name["quote"] not in (None, "**", "`"), names)
            yield from spans
    if "<" in text:
        yield from _elements(text, names)


def _value(text: str, sign: re.Match[str], name: str, quoted: bool, names: Names) -> tuple[list[Span], int]:
    """Its spans, and where it ends."""
    at, how = sign.end(), sign["sign"].strip()
    in_prose, is_sure = how[0] in "i是为", names.ends(name, False)
    if is_sure and how[-1] in ":：" and not quoted and (empty := _NO_MORE.match(text, at)):
        return _block(text, sign.start(), empty.end() - 1)
    found = _VALUE.match(text, at)
    kind = found.lastgroup if found else None
    if found and kind in ("escaped", "double", "single"):
        return [found.span(kind)] if is_sure or len(found[kind]) >= LONG else [], found.end()
    if in_prose and _PROSE.match(text, at) and not (names.is_listed(name) and text.startswith("the ", at)):
        return [], at
    if is_sure and kind == "group" and (text[at] != "(" or quoted or how == "="):
        return _group(text, at)
    if not quoted and (names.is_listed(name) or (how in ":：" and names.takes_line(name))):
        return _matched(_PARAMETER if how == "=" else _LINE, text, at)
    if how[0] in "是为":
        spans, end = ([found.span()], found.end()) if found and kind == "digits" else _matched(_ASCII, text, at)
        return spans if is_sure else [], end
    found = found or _BARE.match(text, at)
    if not found or kind == "group" or found[0] in _NOTHING or not (is_sure or len(found[0]) >= LONG):
        return [], at
    # "The token is missing" is prose, and "the password is sesame" is not.
    is_word = found[0].isalpha() and len(found[0]) < LONG and how != "=" and not quoted
    return [] if is_word and not names.is_password(name) else [found.span()], found.end()


def _matched(pattern: re.Pattern[str], text: str, at: int) -> tuple[list[Span], int]:
    found = pattern.match(text, at)
    return ([found.span()], found.end()) if found else ([], at)


def _group(text: str, at: int) -> tuple[list[Span], int]:
    """Each value up to the closing bracket or, where that was cut off, the end. Keys stay."""
    spans, depth = list[Span](), 0
    for part in _PART.finditer(text, at):
        kind = part.lastgroup
        if kind in ("open", "close"):
            if not (depth := depth + (1 if kind == "open" else -1)):
                return spans, part.end()
        elif kind and part[0] not in _NOTHING:
            is_key = _AFTER_KEY.match(text, part.end()) and not (kind == "bare" and " " in part[0])
            spans += [] if is_key else [part.span(kind)]
    return spans, len(text)


def _block(text: str, label: int, at: int) -> tuple[list[Span], int]:
    """The next line, and those after it that are indented under the label or are items of a list."""
    before = text[text.rfind("\n", 0, label) + 1 : label]
    indent, spans = len(before) - len(before.lstrip()), list[Span]()
    while line := _NEXT_LINE.match(text, at):
        if spans and len(line["indent"]) <= indent and not line["rest"].startswith("- "):
            break
        spans += [line.span("rest")] if line["rest"] else []
        at = line.end()
    # A last line that was not indented may be a label itself, whose own value follows.
    return spans, spans[-1][0] if len(spans) == 1 else at


def _elements(text: str, names: Names) -> Iterator[Span]:
    opened: dict[str, list[int]] = {}
    for tag in _TAG.finditer(text):
        if not tag["closes"] and names.hides(tag["name"], False):
            opened.setdefault(tag["name"], []).append(tag.end())
        elif tag["closes"] and opened.get(tag["name"]):
            yield opened[tag["name"]].pop(), tag.start()
    # One that is never closed was cut off, unless it stands alone, as in "login <password> first".
    starts = (start for each in opened.values() for start in each if re.match(r"[\w<]|\s+<", text[start : start + 80]))
    yield min(starts, default=len(text)), len(text)
