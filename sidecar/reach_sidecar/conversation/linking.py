"""Joins a request to the model's call that it carries out."""

import asyncio
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.calls import Call, Link
from reach_sidecar.clock import Clock
from reach_sidecar.conversation.memory import Memory
from reach_sidecar.events import Caller
from reach_sidecar.heavy import aside
from reach_sidecar.lru import Lru
from reach_sidecar.store import StoreError

T = TypeVar("T")
LINK_SECONDS = 600.0
GATHER_SECONDS = 0.02
NOTE_SECONDS = 86400.0
MAX_SHAPES = 64
# How many identical calls may wait at once.
MAX_WRITES, MAX_OTHERS = 1000, 16
_NEVER = "no model call of this tool"
Shape = tuple[str, ...]
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:(\.\d*[1-9])0*|\.0+)")


# `taken`: a request is under way, or its caller never heard. `freed`: nothing was done, and it may well be tried again.
# `refused`: nothing was done, for good. `done`: its caller has the result.
State = Literal["new", "taken", "freed", "refused", "done"]


class Entry(msgspec.Struct, gc=False):
    link: Link
    caller: Caller
    # True if the session was made up by us, so that a request may give another name for it.
    minted: bool
    at: float
    state: State = "new"
    # When a request last came for it.
    used: float = 0
    # False from when a write's call is stored until the reply that holds it is out.
    delivered: bool = True


class _Rows(Protocol):
    def get(self, key: str, kind: type[T]) -> T | None: ...

    def put(self, key: str, value: Any, ttl: float) -> None: ...


class _LocalRows:
    """Where reads are linked, so that they never wait for the store."""

    def __init__(self) -> None:
        self._values: Lru[str, Any] = Lru(20_000)

    def get(self, key: str, kind: type[T]) -> T | None:
        return self._values.get(key)

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def put(self, key: str, value: Any, ttl: float) -> None:
        self._values.put(key, value, len(value))


def _loosely(value: Any) -> Any:
    """One form for what a tool's code may spell differently: 5, 5.0 and "5"; null and absent; one item and [it]."""
    if type(value) is int:
        return str(value)
    if type(value) is str and "." not in value:
        return value.lower() if value in ("True", "False") else value or None
    if isinstance(value, dict):
        return {key: found for key, item in value.items() if (found := _loosely(item)) is not None} or None
    if isinstance(value, list):
        return _loosely(value[0]) if len(value) == 1 else [_loosely(item) for item in value] or None
    if value is None:
        return None
    text = jsontext.as_text(value)
    if "." in text and (number := _WHOLE_NUMBER.fullmatch(text)):
        return number[1] + (number[2] or "")
    return text


def _values(call: Call) -> dict[str, Any]:
    return (_loosely(call.arguments) or {}) if isinstance(call.arguments, dict) else {}


def _key(tool: str, values: Mapping[str, Any], shape: Shape) -> str:
    return "link:" + jsontext.digest(tool, shape, [*map(values.get, shape)])


@lru_cache(1024)
def _shapes_key(tool: str) -> str:
    return "shapes:" + tool[:200].encode(errors="replace").decode()


class Links:
    """A request agrees with a call when it has every value that the model gave. It may have more."""

    def __init__(self, memory: Memory, clock: Clock) -> None:
        self._memory, self._store, self._clock = memory, memory.store, clock
        self._local = _LocalRows()
        self._unfiled: list[tuple[Call, Iterable[str], bool]] = []
        # Where the store is ours alone, a write that no model asks for need not look there each time.
        self._never_proposed: Lru[str, bool] = Lru(4096)

    def remember(self, call: Call, unsent: Iterable[str], minted: bool) -> None:
        if call.is_write:
            return self._file(call, unsent, minted)
        # Many in a row cost half as much each as one between two requests.
        if not self._unfiled:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._catch_up)
        return self._unfiled.append((call, unsent, minted))

    def _catch_up(self) -> None:
        unfiled, self._unfiled = self._unfiled, []
        for each in unfiled:
            self._file(*each)

    def _file(self, call: Call, unsent: Iterable[str], minted: bool) -> None:
        assert call.link
        assert call.name
        values, tool = _values(call), call.name
        shape = tuple(sorted(values.keys() - unsent))
        key, entry = _key(tool, values, shape), Entry(call.link, call.caller, minted, self._clock.now())
        most = MAX_WRITES if call.is_write else MAX_OTHERS

        def add(rows: _Rows) -> None:
            shapes = rows.get(_shapes_key(tool), list[Shape]) or []
            if shape not in shapes:
                shapes = sorted([*shapes[-MAX_SHAPES:], shape], key=len)
                rows.put(_shapes_key(tool), shapes, 30 * NOTE_SECONDS)
            # A conversation's new reply takes the place of its earlier ones, which the agent will not carry out now.
            link, oldest = entry.link, entry.at - LINK_SECONDS
            entries = [
                other
                for other in (rows.get(key, list[Entry]) or ())[-most:]
                if other.at > oldest and (other.link.session != link.session or other.link.reply == link.reply)
            ]
            rows.put(key, [*entries, entry], LINK_SECONDS)

        if call.is_write:
            self._never_proposed.put(tool, False)
            entry.delivered = False
            self._store.update(add, [key, _shapes_key(tool)])
            call.receipt.then(lambda delivered: self._store.update(partial(_confirm, key, call.id, delivered), [key]))
        else:
            add(self._local)

    async def attach(self, call: Call) -> Callable[[State], None] | None:
        """Give a request its link and its caller. Returns what to call with how it ended."""
        assert call.name
        tool, given, now = call.name, call.caller, self._clock.now()
        if self._unfiled:
            self._catch_up()
        stored = call.is_write and not self._never_proposed.get(tool)
        if not (stored or self._local.has(_shapes_key(tool))):
            call.linking = f"none: {_NEVER}"
            return None
        body = call.request.body if call.request else b""
        values = await aside(len(body) if isinstance(body, bytes) else 0, lambda: _values(call))

        def take(rows: _Rows) -> tuple[str, Entry] | str:
            shapes = rows.get(_shapes_key(tool), list[Shape]) or []
            for shape in reversed(shapes):
                if all(name in values for name in shape):
                    entries = rows.get(key := _key(tool, values, shape), list[Entry]) or []
                    if entry := _choose([e for e in entries if e.at > now - LINK_SECONDS], given, now):
                        rows.put(key, entries, LINK_SECONDS)
                        return key, entry
            return "no model call with these values" if shapes else _NEVER

        try:
            likely = [_shapes_key(tool), _key(tool, values, tuple(sorted(values)))] if call.is_write else ()
            found = await self._store.update(take, likely) if stored else take(self._local)
        except StoreError:
            found = "the store is unavailable"
        if isinstance(found, str):
            call.linking = f"none: {found}"
            if found == _NEVER and not self._store.shared and self._never_proposed.get(tool) is None:
                self._never_proposed.put(tool, True)
            return None
        key, entry = found
        call.link = link = msgspec.structs.replace(entry.link)
        if link.ambiguous:
            call.linking = "ambiguous: several conversations made this call"
        else:
            call.linking = "model call"
            call.caller = given.filled_from(entry.caller)

        def finish(state: State) -> None:
            def mark(rows: _Rows) -> None:
                entries = rows.get(key, list[Entry]) or []
                for other in entries:
                    if other.link.id == link.id and other.state != "done":
                        other.state = state
                        rows.put(key, entries, LINK_SECONDS)

            if call.is_write:
                self._store.update(mark, [key], soon=True)
            else:
                mark(self._local)

        return finish

    def tell(self, link: Link, note: str) -> None:
        """Have the model read this with the call's result. An empty note withdraws an earlier one."""
        key = f"note:{link.id}"
        if not link.ambiguous and (note or self._memory.local(key)):
            self._memory.keep(key, note, NOTE_SECONDS)

    async def notes(self, calls: Sequence[tuple[str, str]]) -> dict[str, str]:
        """What there is to tell, by the model's own id for each call."""
        keys = [f"note:{ours}" for _, ours in calls]
        found = (
            await self._memory.recall(keys, str, latest=True) if self._store.shared else map(self._memory.local, keys)
        )
        return {theirs: note for (theirs, _), note in zip(calls, found, strict=True) if note}


def _confirm(key: str, link_id: str, delivered: bool, rows: _Rows) -> None:
    entries = [e for e in rows.get(key, list[Entry]) or () if delivered or e.link.id != link_id]
    for entry in entries:
        entry.delivered |= entry.link.id == link_id
    rows.put(key, entries, LINK_SECONDS)


def _choose(entries: list[Entry], given: Caller, now: float) -> Entry | None:
    """Pick the call that a request carries out, and mark it as taken."""
    # A sidecar died with a reply unsent, and the agent asked again. That is one call, though it looks like two.
    latest = {entry.link.prompt: entry.link.reply for entry in entries}
    entries = [e for e in entries if e.delivered or e.state != "new" or latest[e.link.prompt] == e.link.reply]
    if given.actor:
        entries = [entry for entry in entries if entry.caller.actor in (None, given.actor)]
    if given.roles:
        entries = [entry for entry in entries if not entry.caller.roles or {*entry.caller.roles} == {*given.roles}]
    if given.session:
        entries = [e for e in entries if e.link.session == given.session] or [e for e in entries if e.minted]
    if given.trace:
        entries = [entry for entry in entries if entry.caller.trace == given.trace] or entries
    if not entries:
        return None
    if chosen := next((entry for entry in entries if entry.state == "new"), None):
        rivals = [entry for entry in entries if entry.state not in ("done", "refused")]
    else:
        # A repeat, which could be that of any conversation here. It counts against the one that was here last.
        last, rivals = max(reversed(entries), key=lambda entry: entry.used), entries
        undone = (e for e in entries if e.link.session == last.link.session and e.state in ("freed", "refused"))
        chosen = next(undone, last)
    if any(entry.link.session != chosen.link.session for entry in rivals):
        for entry in rivals:
            entry.link.ambiguous = True
    chosen.state, chosen.used = "done" if chosen.state == "done" else "taken", now
    return chosen
