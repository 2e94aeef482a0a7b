"""The ways a server might read a URL, so that no spelling slips past a guard."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from reach_sidecar.settings import Parsed

Segments = tuple[str, ...]
_PLAIN = re.compile(r"(?:/[\w~,:@=+$-][\w~,:@=+$.-]*+)*+", re.ASCII)
METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "QUERY", "SEARCH", "PURGE", "REPORT"]
METHODS += ["COPY", "MOVE", "LOCK", "UNLOCK", "MKCOL", "PROPFIND", "PROPPATCH", "MERGE"]
_PORTS = {"http": 80, "https": 443}
# Stands for an escaped slash inside a segment while segments are joined for matching.
_INNER_SLASH = "\U0010fffe"


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, scheme: str, authority: str) -> Self:
        """Raises ValueError."""
        parts = urlsplit("//" + authority)
        host = (parts.hostname or "").rstrip(".").encode("idna").decode()
        if (scheme := scheme.lower()) not in _PORTS or not re.fullmatch(r"[\w.:%-]+", host):
            raise ValueError("not an http or https address")
        return cls(scheme, host, parts.port or _PORTS[scheme])

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


origin_of = lru_cache(256)(Origin.of)


@lru_cache(256)
def origin_at(url: str) -> Origin:
    return Origin.of(*url.split("://"))


def readings(path: str) -> list[Segments]:
    """Each list of segments that some server would make of this path, the usual one first."""
    if _PLAIN.fullmatch(path):
        return [tuple(path.split("/")[1:])]
    once = unquote(path)
    fully = unicodedata.normalize("NFKC", unquote(unquote(once))).replace("\\", "/").partition("\0")[0]
    splits = (
        [unquote(part) for part in path.split("/")],
        [unquote(part.partition(";")[0]) for part in path.split("/")],
        once.split("/"),
        [part.partition(";")[0].strip() for part in fully.split("/")],
    )
    found: dict[Segments, None] = {}
    for parts in splits:
        merged = [part for part in parts if part]
        found |= dict.fromkeys([_without_dots(merged), _without_dots(parts[1:]), tuple(merged)])
    return list(found)


def _without_dots(parts: list[str]) -> Segments:
    kept: list[str] = []
    for part in parts:
        if part == "..":
            del kept[-1:]
        elif part != ".":
            kept.append(part)
    return tuple(part for part in kept if part)


class Endpoint(Parsed):
    """A method and a path template: `GET /orders/{order_id}`. `{name*}` takes the rest of the path."""

    def __init__(self, method: str, template: str) -> None:
        self.method, self.template = method, template
        parts = [part for part in template.split("/") if part]
        pieces = re.split(r"\{([^{}/]+)\}", "/".join(parts))
        self.names = [name.removesuffix("*") for name in pieces[1::2]]
        # How many segments a matching path has, if that is fixed.
        self.length = None if "*}" in template else len(parts)
        # Sorts `/orders/new` ahead of `/orders/{id}`.
        self.generality = [("*}" in part, part.count("{"), -len(re.sub(r"\{.*?\}", "", part))) for part in parts]
        pattern = re.escape(unquote(pieces[0]))
        for at in range(1, len(pieces), 2):
            after = unquote(pieces[at + 1])
            # A parameter stops at the text that parts it from the next one, so matching never backtracks far.
            stop = re.escape(after[:1]) if at + 2 < len(pieces) and "/" not in after else ""
            pattern += ("(.+)" if pieces[at].endswith("*") else f"([^/{stop}]+)") + re.escape(after)
        self.pattern = re.compile(pattern, re.IGNORECASE | re.DOTALL)

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([A-Za-z]+)\s+(/\S*)", text.strip())
        if not match:
            raise ValueError("write a method and a path below the route's upstream, as in GET /orders/{order_id}")
        if "?" in match[2]:
            raise ValueError("leave the query out: it is read as arguments, and `match:` can tell tools apart by it")
        if match[1].upper() not in METHODS:
            raise ValueError(f"{match[1]} is not a method; use one of {', '.join(METHODS[:6])}")
        if colon := re.search(r"/:(\w+)", match[2]):
            raise ValueError(f"write the path parameter :{colon[1]} as {{{colon[1]}}}")
        bare = re.sub(r"\{[^{}/]+\}", "x", match[2])
        if "{" in bare or "}" in bare or "}{" in match[2] or match[2].count("*}") > 1:
            raise ValueError("write each path parameter as {name}, with some text between any two")
        return cls(match[1].upper(), match[2])

    def match(self, segments: Segments) -> dict[str, str] | None:
        found = self.pattern.fullmatch("/".join([part.replace("/", _INNER_SLASH) for part in segments]))
        return found and {k: v.replace(_INNER_SLASH, "/") for k, v in zip(self.names, found.groups(), strict=True)}
