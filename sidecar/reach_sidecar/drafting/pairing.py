"""Which recorded request carried out which call of the model's, going by their values."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from reach_sidecar import jsontext
from reach_sidecar.drafting import names
from reach_sidecar.protocols.values import mapping
from reach_sidecar.recordings import Call, Request, Turn

MOST_WAITING = 256
MOST_REQUESTS = 64
WORD = re.compile(r"[A-Za-z][A-Za-z_-]{0,39}")


class Pair(NamedTuple):
    call: Call
    request: Request
    # For each argument that has a value: `query.x`, `body.a.b`, a segment's number, or None if it was not found.
    places: dict[str, str | int | None]


def segments_of(request: Request) -> list[str]:
    return [unquote(segment) for segment in request.path.split("/") if segment]


def spelled(value: Any) -> str:
    """One form for what a tool's code may write differently."""
    if isinstance(value, list):
        return ",".join(map(spelled, value))
    text = jsontext.dumps(value, sort=True).decode() if isinstance(value, dict) else jsontext.as_text(value)
    return text.lower() if text in ("True", "False") else text.removesuffix(".0")


def _fields(place: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    for name, item in mapping(value).items() if depth else ():
        yield f"{place}.{name}", spelled(item)
        yield from _fields(f"{place}.{name}", item, depth - 1)


def _pair(call: Call, request: Request) -> Pair:
    body = request.arguments if request.mcp else request.body
    free: dict[str | int, str] = dict(enumerate(segments_of(request)) if not request.mcp else ())
    free |= dict([*_fields("query", request.query, 1), *_fields("body", body, 4)])
    given = {name: spelled(value) for name, value in mapping(call.arguments).items() if value not in (None, "", [])}
    places: dict[str, str | int | None] = dict.fromkeys(given)
    for by_name in (True, False):
        for name, text in given.items():
            for place in [place for place, value in free.items() if _holds(place, value, text)][::-1]:
                if places[name] is None and (not by_name or str(place).endswith(f".{name}")):
                    places[name] = place
                    del free[place]
    return Pair(call, request, places)


def _holds(place: str | int, value: str, text: str) -> bool:
    return value == text or (isinstance(place, int) and value in (f"{text}.json", f"{text}.xml"))


def _agreement(pair: Pair) -> tuple[float, ...] | None:
    """The higher the better. None if nothing speaks for the pair."""
    call, request, places = pair
    if request.call_id:
        return (2,) if request.call_id == call.id and request.tool == call.name else None
    found = sum(place is not None for place in places.values())
    words = {word.removesuffix("s") for word in names.snake_case(request.mcp or request.path).split("_")}
    shared = len(words & {word.removesuffix("s") for word in names.snake_case(call.name).split("_")})
    if not (found == len(places) > 0 or (shared and 2 * found >= len(places)) or found > 1):
        return None
    # Code that looks something up and then changes it is there for the change.
    return found / len(places) if places else 0.5, request.method != "GET", shared, found


class Pairing:
    """A session's calls are carried out between the turn that holds them and its next one."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Turn, deque[Request]]] = {}

    def add(self, entry: Turn | Request) -> Iterator[Pair]:
        if isinstance(entry, Request):
            for _, requests in self._waiting.values():
                requests.append(entry)
            return
        yield from self._close(entry.session)
        if entry.reply.calls:
            self._waiting[entry.session] = entry, deque(maxlen=MOST_REQUESTS)
        if len(self._waiting) > MOST_WAITING:
            yield from self._close(next(iter(self._waiting)))

    def finish(self) -> Iterator[Pair]:
        for session in list(self._waiting):
            yield from self._close(session)

    def _close(self, session: str) -> Iterator[Pair]:
        if session not in self._waiting:
            return
        turn, requests = self._waiting.pop(session)
        pairs = [_pair(call, request) for call in turn.reply.calls[:MOST_REQUESTS] for request in requests]
        scored = [(score, pair) for pair in pairs if (score := _agreement(pair))]
        used: set[int] = set()
        for _, pair in sorted(scored, key=lambda each: each[0], reverse=True):
            if used.isdisjoint(both := (id(pair.call), id(pair.request))):
                used.update(both)
                yield pair
