"""The ways a server might read a URL, so that no spelling slips past a guard."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

Segments = tuple[str, ...]
_PLAIN = re.compile(r"(?:/[\w~,:@=+$-][\w~,:@=+$.-]*+)*+", re.ASCII)
_PARAMETERS = re.compile(";[^/]*")
_PORTS = {"http": 80, "https": 443}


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
        [unquote(part) for part in path.replace("\\", "/").split("/")],
        once.split("/"),
        once.replace("\\", "/").split("/"),
        unquote(_PARAMETERS.sub("", path)).split("/"),
        # A proxy takes the steps, and the server behind it then drops the parameters.
        ["", *(part.partition(";")[0] for part in _without_dots([part for part in once.split("/") if part]))],
        [part.partition(";")[0].strip() for part in fully.split("/")],
    )
    found: dict[Segments, None] = {}
    for parts in splits:
        merged = [part for part in parts if part]
        found |= dict.fromkeys([_without_dots(merged), _without_dots(parts[1:]), tuple(merged)])
    return list(found)


def climbs(path: str) -> bool:
    """Whether some server would find a step up in this path."""
    return any(".." in segments for segments in readings(path))


def is_one_segment(text: str) -> bool:
    """To every server, once it is escaped. WSGI and ASGI servers undo the escape of a slash before they route."""
    escaped = quote(text, safe="", errors="replace")
    return all(len(segments) == 1 for path in (f"/{escaped}", f"/x{escaped}x") for segments in readings(path))


def _without_dots(parts: list[str]) -> Segments:
    kept: list[str] = []
    for part in parts:
        if part == "..":
            del kept[-1:]
        elif part != ".":
            kept.append(part)
    return tuple(part for part in kept if part)
