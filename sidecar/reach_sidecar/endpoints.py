"""A tool's method and path."""

import re
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import quote, unquote

from reach_sidecar import jsontext
from reach_sidecar.limits import Unreadable
from reach_sidecar.settings import Parsed

METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "QUERY", "SEARCH", "PURGE", "REPORT"]
METHODS += ["COPY", "MOVE", "LOCK", "UNLOCK", "MKCOL", "PROPFIND", "PROPPATCH", "MERGE"]
# Stands for an escaped slash inside a segment while segments are joined for matching.
_INNER_SLASH = "\U0010fffe"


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

    def match(self, segments: tuple[str, ...]) -> dict[str, str] | None:
        found = self.pattern.fullmatch("/".join([part.replace("/", _INNER_SLASH) for part in segments]))
        return found and {k: v.replace(_INNER_SLASH, "/") for k, v in zip(self.names, found.groups(), strict=True)}

    def fill(self, values: Mapping[str, Any]) -> str:
        """The path with these values in it. Raises `Unreadable`."""

        def segment(match: re.Match[str]) -> str:
            text = jsontext.as_text(values.get(match[1], ""))
            if any(part in ("", ".", "..") for part in (text.split("/") if match[2] else [text])):
                raise Unreadable(f"{match[1]} is missing, or cannot stand in a path")
            return quote(text, safe="/" if match[2] else "", errors="surrogatepass")

        return re.sub(r"\{([^{}*]+)(\*?)\}", segment, self.template)
