"""Puts a keyed placeholder in the place of each secret and each piece of personal data."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from reach_plugins.record import shapes
from reach_plugins.record.labels import Span, labelled
from reach_plugins.record.names import LONG, Names
from reach_plugins.record.settings import Recording
from reach_sidecar.api import Lru, Unreadable, jsontext, placeholder

# Anything shorter turns up in ordinary text.
MIN_LENGTH = 6
# A longer value in a text is not looked for elsewhere.
MAX_LEARNED = 200


class Redactor:
    def __init__(self, key: bytes, settings: Sequence[Recording]) -> None:
        """One value crosses several routes, so what any of them hides is hidden on all."""
        self._key = key
        self._personal = any(each.redact_personal for each in settings)
        self._names = Names({name for each in settings for name in each.fields}, self._personal)
        self._patterns = [*shapes.KEYS, *map(re.compile, {pattern for each in settings for pattern in each.patterns})]
        self._held: Lru[str, bool] = Lru(4096)
        # What stood in a hidden field lately, since it also turns up in what users and models say.
        self._learned: Lru[str, bool] = Lru(256)
        self._known: list[str] = []
        # How many values have been learned. Text that was redacted at a lower count may still hold one.
        self.lessons = 0

    def hold(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            for spelling in (secret, quote(secret, safe=""), jsontext.dumps(secret).decode()[1:-1]):
                self._learn(self._held, spelling)

    def _learn(self, memory: Lru[str, bool], value: str) -> None:
        if len(value) >= MIN_LENGTH and not memory.get(value):
            memory.put(value, True, 1 + len(value) // 1024)
            self._known = [known for each in (self._held, self._learned) for known, _ in each.items()]
            self.lessons += 1

    def placeholder(self, text: str) -> str:
        """It depends on the value alone, so a call's argument still agrees with the request that carries it."""
        return placeholder(text, self._key) + ("@redacted.invalid" if shapes.EMAIL.fullmatch(text) else "")

    def value(self, value: Any, field: str = "", hidden: bool = False) -> Any:
        """A copy with the same structure and types."""
        if isinstance(value, dict):
            return {
                self.text(name): self.value(item, name, hidden or self._names.hides(name, _is_long(item)))
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.value(item, field, hidden) for item in value]
        if value is None or value == "" or isinstance(value, bool):
            return value
        text = jsontext.as_text(value)
        if hidden:
            # A plain word in a field called `token` is no reason to blank that word everywhere.
            if not (text.isalpha() and len(text) < LONG) or "pass" in field.lower():
                self._learn(self._learned, text)
        elif isinstance(value, str):
            return self.text(value, field)
        elif len(text) < MIN_LENGTH or self.text(text, field) == text:
            return value
        return self.placeholder(text) if isinstance(value, str) else int(self.placeholder(re.sub(r"\D", "0", text)))

    def schema(self, schema: Any) -> Any:
        """A schema's fields are about values, and hold none but for these."""
        if isinstance(schema, list):
            return [self.schema(item) for item in schema]
        if not isinstance(schema, dict):
            return self.text(schema) if isinstance(schema, str) else schema
        found: dict[str, Any] = {
            key: item if key == "pattern" and type(item) is str else self.schema(item) for key, item in schema.items()
        }
        for name, part in schema["properties"].items() if isinstance(schema.get("properties"), dict) else ():
            if isinstance(part, dict) and self._names.hides(name, False):
                for key in part.keys() & {"default", "const", "enum", "example", "examples"}:
                    found["properties"][name][key] = self.value(part[key], name, hidden=True)
        return found

    def text(self, text: str, field: str = "") -> str:
        if text.lstrip()[:1] in ("{", "["):
            with suppress(Unreadable):
                value = jsontext.load_arguments(text)
                return text if (redacted := self.value(value)) == value else jsontext.as_text(redacted)
        parts, done = [], 0
        for start, end in sorted(self._spans(text, field), key=lambda span: (span[0], -span[1])):
            if start >= done and end > start:
                parts += [text[done:start], self.placeholder(text[start:end])]
            done = max(done, end) if end > start else done
        return "".join([*parts, text[done:]])

    def _spans(self, text: str, field: str) -> Iterator[Span]:
        for start, end in labelled(text, self._names):
            yield start, end
            # With no digit it may be a plain word, as in a tool's description, which must not be blanked everywhere.
            if end - start <= MAX_LEARNED and re.search(r"[0-9]", value := text[start:end]):
                self._learn(self._learned, value)
        for known in self._known:
            if known in text:
                # Digits inside a longer number are another number.
                pattern = rf"(?<!\d){known}(?!\d)" if known.isdecimal() else re.escape(known)
                yield from (found.span() for found in re.finditer(pattern, text))
        for shape in self._patterns:
            yield from (found.span("value" if "value" in shape.groupindex else 0) for found in shape.finditer(text))
        if self._personal:
            if "@" in text or "%40" in text:
                yield from (found.span() for found in shapes.EMAIL.finditer(text))
            yield from (found.span("value") for found in shapes.CALL_ME.finditer(text))
            numbers = shapes.NUMBER.finditer(text)
            yield from (found.span() for found in numbers if shapes.is_personal(found, self._names.words(field)))


def _is_long(value: Any) -> bool:
    return isinstance(value, str) and len(value) >= LONG
