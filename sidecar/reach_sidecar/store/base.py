"""What the back ends share: transactions run in the order given, and those that wait together commit together."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
log = logging.getLogger("reach")

# The version of everything stored. Raise it, with a migration, when a stored shape changes incompatibly.
FORMAT = 1
TIMEOUT_SECONDS = 3.0
SOON_SECONDS = 0.002
PEEK_SECONDS = 1.0
PROBE_SECONDS = 0.5
MAX_WAITING = 10_000
BATCH = 256

# A value and its seconds to live, or None to delete.
Writes = dict[str, tuple[bytes, float] | None]
_encode = msgspec.msgpack.Encoder().encode


class StoreError(Exception):
    """The store did not answer. The transaction may or may not have been committed."""


@cache
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind).decode


def decode(data: bytes, kind: type[T]) -> T:
    value: T = _decoder(kind)(data)  # type: ignore[arg-type]
    return value


class Rows:
    """The store as one transaction sees it. Values are anything that msgspec can encode."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read
        self.writes: Writes = {}

    def raw(self, key: str) -> bytes | None:
        if key in self.writes:
            written = self.writes[key]
            return written[0] if written else None
        return self._read(key)

    def get(self, key: str, kind: type[T]) -> T | None:
        data = self.raw(key)
        return None if data is None else decode(data, kind)

    def put(self, key: str, value: Any, ttl: float) -> None:
        self.writes[key] = (_encode(value), ttl)

    def delete(self, key: str) -> None:
        self.writes[key] = None


@dataclass(slots=True)
class Job:
    change: Callable[[Rows], Any]
    keys: Sequence[str]
    durable: bool
    future: asyncio.Future[Any]
    value: Any = None
    error: Exception | None = None


def run_jobs(jobs: Sequence[Job], read: Callable[[str], bytes | None]) -> Writes:
    """Run each change on what the earlier ones left. One that raises leaves nothing behind."""
    batch = Rows(read)
    for job in jobs:
        rows = Rows(batch.raw)
        try:
            job.value, job.error = job.change(rows), None
        except StoreError:
            raise
        except Exception as error:
            job.error = error
        else:
            batch.writes |= rows.writes
    return batch.writes


class Store(ABC):
    # True if other sidecars change it too.
    shared = False

    def __init__(self) -> None:
        self._queue: list[Job] = []
        self._worker: asyncio.Task[None] | None = None
        self._probe: asyncio.TimerHandle | None = None
        self.up = True
        # Rows whose keys begin with one of these may go before their time, oldest first, if the store is too large.
        self.expendable: set[str] = set()

    def update(
        self, change: Callable[[Rows], T], keys: Sequence[str] = (), *, durable: bool = False, soon: bool = False
    ) -> asyncio.Future[T]:
        """Run `change` as a transaction, after all those asked for earlier, whether or not anyone awaits it.

        `change` may run in another thread and more than once, so it must touch nothing but its rows.
        `keys` are those it is likely to read, which saves round trips. `durable` also survives a power cut.
        With `soon`, it may wait a moment for another transaction to share a commit with.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if len(self._queue) >= MAX_WAITING:
            _fail(future, StoreError("too many transactions are waiting"))
            return future
        self._queue.append(Job(change, keys, durable, future))
        if not soon:
            self._start()
        elif len(self._queue) == 1:
            future.get_loop().call_later(SOON_SECONDS, self._start)
        return future

    def _start(self) -> None:
        if self._worker is None and self._queue:
            self._worker = asyncio.create_task(self._work())

    async def get(self, key: str, kind: type[T]) -> T | None:
        return await self.update(lambda rows: rows.get(key, kind), [key])

    async def peek(self, keys: Sequence[str], kind: type[T]) -> list[T | None]:
        """Read what is committed, without waiting behind transactions."""
        try:
            async with asyncio.timeout(PEEK_SECONDS):
                found = await self._peek(keys)
        except (StoreError, TimeoutError) as error:
            raise StoreError(self._went_down(error)) from None
        return [None if data is None else decode(data, kind) for data in found]

    async def scan(self, prefix: str, kind: type[T], limit: int = 1000) -> list[T]:
        """Values whose keys begin with `prefix`, in no order. For operators' lists, not for traffic."""
        return [decode(data, kind) for data in await self._scan(prefix, limit)]

    async def _work(self) -> None:
        while self._queue:
            jobs, self._queue = self._queue[:BATCH], self._queue[BATCH:]
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self._commit(jobs)
            except Exception as error:
                cause = self._went_down(error)
                # Those behind would only wait for the same failure.
                jobs, self._queue = jobs + self._queue, []
                for job in jobs:
                    _fail(job.future, StoreError(cause))
                continue
            if not self.up:
                self.up = True
                log.info("the store is available again")
            for job in jobs:
                if job.error:
                    _fail(job.future, job.error)
                elif not job.future.done():
                    job.future.set_result(job.value)
        self._worker = None

    def _went_down(self, error: Exception) -> str:
        cause = str(error) or "it did not answer in time"
        if self.up:
            log.error("the store is unavailable (%s): declared writes and confirmations are refused", cause)
        self.up = False
        # Those who can do without the store stop asking while it is down, so we find out when it is back.
        self._probe = self._probe or asyncio.get_running_loop().call_later(PROBE_SECONDS, self._ping)
        return cause

    def _ping(self) -> None:
        self._probe = None
        self.update(lambda rows: rows.raw("ping"))

    async def close(self) -> None:
        self._start()
        if self._worker:
            await self._worker
        if self._probe:
            self._probe.cancel()

    @abstractmethod
    async def _commit(self, jobs: Sequence[Job]) -> None:
        """Call `run_jobs` and apply its writes atomically, with nothing it read having changed in between."""

    @abstractmethod
    async def _peek(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def _scan(self, prefix: str, limit: int) -> list[bytes]: ...


def _fail(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
        if isinstance(error, StoreError):
            future.exception()  # An outage is logged once, not again for each transaction that nobody awaits.
