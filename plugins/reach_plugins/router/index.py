"""BM25 over what is said of each tool."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import log
from operator import itemgetter
from typing import Any

from reach_plugins.router.words import terms
from reach_sidecar.api import ToolSpec

K1, B = 1.2, 0.75
MAX_CHARS = 8000
MAX_DEPTH = 8


def _schema_text(schema: Any, depth: int = 0) -> Iterator[str]:
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return
    if isinstance(description := schema.get("description"), str):
        yield description
    if isinstance(options := schema.get("enum"), list):
        yield from (option for option in options if isinstance(option, str))
    yield from _schema_text(schema.get("items"), depth + 1)
    for key in ("anyOf", "oneOf", "allOf"):
        for branch in schema[key] if isinstance(schema.get(key), list) else ():
            yield from _schema_text(branch, depth + 1)
    for key in ("properties", "$defs"):
        for name, inner in schema[key].items() if isinstance(schema.get(key), dict) else ():
            yield name
            yield from _schema_text(inner, depth + 1)


def document(tool: ToolSpec, hints: Iterable[str] = ()) -> Counter[str]:
    """What a tool is for counts for more than what it takes."""
    purpose = terms(" ".join([tool.name, *hints])) * 3 + terms(tool.description[:MAX_CHARS]) * 2
    return Counter(purpose + terms(" ".join(_schema_text(tool.parameters))[:MAX_CHARS]))


class Index:
    def __init__(self, documents: Mapping[str, Counter[str]]) -> None:
        mean = sum(counts.total() for counts in documents.values()) / max(1, len(documents)) or 1
        spread = Counter(term for counts in documents.values() for term in counts)
        rarity = {term: log(1 + (len(documents) - n + 0.5) / (n + 0.5)) for term, n in spread.items()}
        # Scores are in units of a word that only one tool has, so that a threshold suits a list of any length.
        unit = log(1 + max(len(documents) - 0.5, 0.5) / 1.5)
        self._rarity = rarity
        self._postings: dict[str, dict[str, float]] = {term: {} for term in spread}
        for name, counts in documents.items():
            damping = K1 * (1 - B + B * counts.total() / mean)
            for term, n in counts.items():
                self._postings[term][name] = rarity[term] / unit * n * (K1 + 1) / (n + damping)

    def ranked(self, query: Iterable[str]) -> list[tuple[str, float]]:
        """The tools that share a term with the query, and their scores, best first."""
        scores: defaultdict[str, float] = defaultdict(float)
        for term in dict.fromkeys(query):
            if postings := self._postings.get(term):
                for name, weight in postings.items():
                    scores[name] += weight
        return sorted(scores.items(), key=itemgetter(1), reverse=True)

    def cover(self, name: str, query: Iterable[str]) -> float:
        """The share that one tool has of the query's terms, by rarity. Terms that no tool has are mostly values."""
        known = [term for term in dict.fromkeys(query) if term in self._rarity]
        own = sum(self._rarity[term] for term in known if name in self._postings[term])
        return own and own / sum(self._rarity[term] for term in known)
