"""What each session has used: counted in memory, and added to the store behind the traffic."""

from contextlib import suppress
from functools import lru_cache

import msgspec

from reach_sidecar.api import Lru, Rows, Services, StoreError, jsontext

KEPT_SECONDS = 30 * 86400.0


class Used(msgspec.Struct, frozen=True, omit_defaults=True):
    calls: int = 0
    turns: int = 0
    tokens: int = 0
    cost: float = 0

    def __add__(self, more: "Used") -> "Used":
        return Used(self.calls + more.calls, self.turns + more.turns, self.tokens + more.tokens, self.cost + more.cost)

    def at_least(self, other: "Used") -> "Used":
        return Used(*map(max, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


@lru_cache(256)
def _key(session: str) -> str:
    return "budget:" + jsontext.digest(session)


class Tally:
    """With the store down, each sidecar goes on from what it has counted itself."""

    def __init__(self) -> None:
        self._used: Lru[str, Used] = Lru(50_000)

    async def of(self, session: str, services: Services, *, is_new: bool = False) -> Used:
        store, known = services.store, self._used.get(session)
        if (store.shared or known is None) and store.up and not is_new:
            with suppress(StoreError):
                key = _key(session)
                stored = await store.get(key, Used) if store.shared else (await store.peek([key], Used))[0]
                # Others of this session may have been counted here while we waited.
                known = (stored or Used()).at_least(self.here(session))
        return self._used.put(session, known or Used())

    def here(self, session: str | None) -> Used:
        """What this sidecar knows of, with no look at the store."""
        return self._used.get(session or "") or Used()

    def add(self, session: str, more: Used, services: Services) -> None:
        if (known := self._used.get(session)) is not None:
            self._used.put(session, known + more)
        key = _key(session)

        def add(rows: Rows) -> None:
            rows.put(key, (rows.get(key, Used) or Used()) + more, KEPT_SECONDS)

        services.store.update(add, [key], soon=not services.store.shared)
