"""Which names say that their value is to be hidden."""

import re
from collections.abc import Iterable
from functools import lru_cache

from reach_plugins.record import shapes

LONG = 16


class Names:
    def __init__(self, fields: Iterable[str], personal: bool) -> None:
        listed = "|".join(re.escape(shapes.words(name)) for name in fields) or "(?!)"
        self._within = re.compile(rf"(?<![a-z0-9])(?:{listed})(?:e?s)?(?![a-z])")
        self._at_end = re.compile(self._within.pattern + r"(?:_line)?_?[0-9]*$")
        self._personal = personal
        self.words = lru_cache(4096)(shapes.words)
        self.hides = lru_cache(4096)(self._hides)
        self.ends = lru_cache(4096)(self._ends)

    def _hides(self, name: str, long: bool) -> bool:
        """For a field's name. `long` says that its value is."""
        words = self.words(name)
        return bool(self._within.search(words) or self._is_known(words, long))

    def _ends(self, phrase: str, long: bool) -> bool:
        """For the words before a value in a text, of which only the last may be its name."""
        last = phrase.rpartition(" ")[2]
        return self.is_listed(phrase) or self.hides(last, long) or self._is_known(self.words(phrase), False)

    def _is_known(self, words: str, long: bool) -> bool:
        return bool(
            shapes.SECRET_NAME.search(words)
            or (long and shapes.LONG_SECRET_NAME.search(words))
            or (self._personal and shapes.PERSONAL_NAME.search(words))
        )

    def is_listed(self, phrase: str) -> bool:
        last = phrase.rpartition(" ")[2]
        return bool(self._within.search(self.words(last)) or self._at_end.search(self.words(phrase)))

    def is_password(self, phrase: str) -> bool:
        return bool(shapes.PASSWORD_NAME.search(self.words(phrase)))

    def takes_line(self, phrase: str) -> bool:
        return self.is_password(phrase) or bool(shapes.HEADER_NAME.search(self.words(phrase)))
