"""What conversations need, kept in memory and written to the store behind the traffic."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from reach_sidecar import limits
from reach_sidecar.lru import Lru
from reach_sidecar.store import Rows, Store, StoreError

T = TypeVar("T")
CAPACITY = 16 * limits.MIB
ENTRY_BYTES = 600
GATHER_SECONDS = 0.05
RETRY_SECONDS = 1.0
WAIT_SECONDS = 0.25
AGAIN_SECONDS = 1.0
MAX_UNWRITTEN = 10_000
_ABSENT: Any = object()


class Memory:
    """With the store down, everything here goes on from memory alone."""

    def __init__(self, store: Store) -> None:
        self.store = store
        store.expendable |= {"turn:", "chain:", "blob:", "note:"}
        self._known: Lru[str, Any] = Lru(CAPACITY)
        self._unwritten: dict[str, tuple[Any, float]] = {}
        self._kept_at: Lru[str, float] = Lru(256)
        self._timer: asyncio.TimerHandle | None = None

    def local(self, key: str) -> Any:
        found = self._known.get(key)
        return None if found is _ABSENT else found

    async def recall(self, keys: Sequence[str], kind: type[T], *, latest: bool = False) -> list[T | None]:
        """Set `latest` for values that another replica may have changed."""
        stale = latest and self.store.shared
        missing = [key for key in keys if (stale and key not in self._unwritten) or self._known.get(key) is None]
        if missing and (self.store.up or not self.store.shared):  # A file that is full or locked can still be read.
            with suppress(StoreError):
                for key, value in zip(missing, await self.store.peek(missing, kind), strict=True):
                    if value is not None and (stale or self._known.get(key) is None):
                        self._known.put(key, value, _weight(value))
                    elif self._known.get(key) is None and not self.store.shared:
                        self._known.put(key, _ABSENT, ENTRY_BYTES)
        return [self.local(key) for key in keys]

    def keep(self, key: str, value: Any, ttl: float) -> None:
        self._known.put(key, value, _weight(value))
        if len(self._unwritten) < MAX_UNWRITTEN:
            self._unwritten[key] = (value, ttl)
        self._soon(0 if self.store.shared else GATHER_SECONDS)

    def keep_constant(self, key: str, value: Any, ttl: float, now: float) -> None:
        """For a key that always has the same value, and that every new conversation may bring again."""
        if now - (self._kept_at.get(key) or 0) > AGAIN_SECONDS or self.local(key) is None:
            self._kept_at.put(key, now)
            self.keep(key, value, ttl)

    def _soon(self, seconds: float) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(seconds, self.flush)

    def flush(self) -> asyncio.Future[None]:
        if self._timer:
            self._timer.cancel()
        batch, self._unwritten, self._timer = self._unwritten, {}, None

        def write(rows: Rows) -> None:
            for key, (value, ttl) in batch.items():
                rows.put(key, value, ttl)

        def retry_if_lost(done: asyncio.Future[None]) -> None:
            if not done.cancelled() and isinstance(done.exception(), StoreError):
                self._unwritten = dict(list((batch | self._unwritten).items())[-MAX_UNWRITTEN:])
                self._soon(RETRY_SECONDS)

        written = self.store.update(write)
        written.add_done_callback(retry_if_lost)
        return written

    async def settle(self) -> None:
        """Wait briefly for the store to have everything, when a crash or another replica must find it there."""
        if self.store.up:
            await asyncio.wait([self.flush()], timeout=WAIT_SECONDS)


def _weight(value: Any) -> int:
    return ENTRY_BYTES + (len(value) if isinstance(value, bytes | str) else getattr(value, "weight", 0))
