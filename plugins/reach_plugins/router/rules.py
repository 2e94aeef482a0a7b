"""Direct routing. A rule matches only if it accounts for every word, since a word left over may change the meaning."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from reach_plugins.router import language
from reach_plugins.router.settings import VALUES, Argument, Rule
from reach_sidecar.api import ToolSpec, Unreadable, jsontext

# It also bounds the time that a policy's patterns can take.
MAX_CHARS = 200
# What may be left of a request. Signs such as - or < are not among these: they can change a value.
_PUNCTUATION = " .,?!:。、"
Span = tuple[int, int]


class Unfit(Exception):
    """Why a request that has a rule's keyword is not that rule's to answer."""


class Routed(NamedTuple):
    call: tuple[str, dict[str, Any]] | None
    why: str


class _Slot:
    def __init__(self, name: str, argument: Argument, schema: Any) -> None:
        self.name, self.default = name, argument.default
        self._is_text = not (isinstance(schema, dict) and schema.get("type") in ("integer", "number", "boolean"))
        phrases = {phrase: value for value, others in argument.values.items() for phrase in (value, *others)}
        self._values = {language.tidy(phrase).casefold(): value for phrase, value in phrases.items()}
        patterns = argument.patterns or ((VALUES,) if phrases else ())
        listed = f"({language.any_of(phrases)})"
        self._patterns = [re.compile(pattern.replace(VALUES, listed), re.IGNORECASE) for pattern in patterns]

    def find(self, text: str) -> tuple[Any, set[int], list[Span]] | None:
        """The value, the positions that it takes up, and the stretches that the patterns account for."""
        matches = [match for pattern in self._patterns for match in pattern.finditer(text) if match[match.re.groups]]
        values = {self._values.get(phrase.casefold(), phrase) for phrase in (m[m.re.groups] for m in matches)}
        if not values:
            return None
        if len(values) > 1:
            raise Unfit(f"it has several values for {self.name}")
        value, place = values.pop(), {at for match in matches for at in range(*match.span(match.re.groups))}
        try:
            return value if self._is_text else jsontext.loads(value), place, [match.span() for match in matches]
        except Unreadable:
            raise Unfit(f"its value for {self.name} is of the wrong type") from None


class Matcher:
    """One rule of one tool, compiled."""

    def __init__(self, tool: ToolSpec, rule: Rule) -> None:
        schema = tool.parameters if isinstance(tool.parameters, dict) else {}
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        self.tool, self._required = tool.name, schema.get("required") or ()
        self.keywords = re.compile(language.any_of(rule.keywords), re.IGNORECASE)
        self._known = re.compile(language.any_of([*rule.keywords, *rule.ignore, *language.FILLER]), re.IGNORECASE)
        self._slots = [_Slot(name, argument, properties.get(name)) for name, argument in rule.arguments.items()]

    def arguments(self, text: str, opening: bool) -> dict[str, Any]:
        arguments, rest, taken = {}, text, set[int]()
        for slot in self._slots:
            if found := slot.find(text):
                arguments[slot.name], place, spans = found
                if taken & place:
                    raise Unfit(f"the words for {slot.name} also fill another argument")
                taken |= place
                for start, end in spans:
                    rest = rest[:start] + " " * (end - start) + rest[end:]
            elif slot.default is None:
                raise Unfit(f"it has no value for {slot.name}")
            elif opening:
                arguments[slot.name] = slot.default
            else:
                raise Unfit(f"it has no value for {slot.name}, and an earlier message may have given one")
        if missing := [name for name in self._required if name not in arguments]:
            raise Unfit(f"the rule does not fill {missing[0]}")
        left = [word for piece in self._known.sub(" ", rest).split() if (word := piece.strip(_PUNCTUATION))]
        if left:
            raise Unfit(f"the rule does not account for: {' '.join(left)}")
        return arguments


def route(request: str, matchers: Sequence[Matcher], *, opening: bool) -> Routed:
    """`opening` is whether the request is its conversation's first."""
    if len(request) > MAX_CHARS:
        return Routed(None, f"the request is over {MAX_CHARS} characters")
    text = language.without_thanks(language.tidy(request))
    if language.is_negated(text):
        return Routed(None, "the request is negated")
    if language.is_compound(text):
        return Routed(None, "the request is compound")
    if language.is_remark(text):
        return Routed(None, "the message is a remark")
    fits: list[Routed] = []
    misses = []
    for matcher in matchers:
        if keyword := matcher.keywords.search(text):
            try:
                call = matcher.tool, matcher.arguments(text, opening)
            except Unfit as unfit:
                misses.append(f"it has a keyword of {matcher.tool}, but {unfit}")
                continue
            if all(call != fit.call for fit in fits):
                fits.append(Routed(call, f'it has the keyword "{keyword[0]}", and the rule accounts for every word'))
    if len(fits) > 1:
        return Routed(None, "several rules match: " + ", ".join(fit.call[0] for fit in fits if fit.call))
    return fits[0] if fits else Routed(None, "; ".join(misses) or "it has no rule's keyword")
