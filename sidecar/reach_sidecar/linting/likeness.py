"""Finds descriptions that are nearly the same, without comparing every pair."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

# The share of their words that two descriptions must have in common.
ALIKE = 0.8
# How many of the latest holders of a word are compared. It keeps a catalogue of very few words from being quadratic.
MOST_COMPARED = 50
_WORD = re.compile(r"([\u3400-\u9fff]+)|[^\W_\u3400-\u9fff]+")
_FILLER = {"a", "an", "the", "of", "and", "or", "is", "are", "it", "its", "this", "that", "given", "specified"}


def _words(text: str) -> frozenset[str]:
    """Chinese has no spaces, so each pair of characters stands for a word."""
    words: set[str] = set()
    for match in _WORD.finditer(text.casefold()):
        if run := match[1] and match[1].replace("的", ""):
            words.update(run[at : at + 2] for at in range(max(1, len(run) - 1)))
        elif match[0] not in _FILLER:
            words.add(match[0].removesuffix("s"))
    return frozenset(words)


def look_alikes(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The index of each text that is like an earlier one, and that one's."""
    sets = [_words(text) for text in texts]
    counts = Counter(word for words in sets for word in words)
    holders: defaultdict[str, list[int]] = defaultdict(list)
    for index, words in enumerate(sets):
        # Two sets that overlap so much must share one of their few rarest words.
        rarest = sorted(words, key=lambda word: (counts[word], word))[: len(words) - math.floor(ALIKE * len(words)) + 1]
        for other in sorted({other for word in rarest for other in holders[word][-MOST_COMPARED:]}):
            shared = len(words & sets[other])
            if shared >= ALIKE * (len(words) + len(sets[other]) - shared):
                yield index, other
                break
        for word in rarest:
            holders[word].append(index)
