"""One database's connections. They are made when a call needs one, so a database that is back is used at once."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

from reach_plugins.sql.failures import Failure
from reach_plugins.sql.rows import Limits
from reach_plugins.sql.statement import Statement

# A firewall may have forgotten an idle connection, which then never answers.
STALE_SECONDS = 1.0


class Connection(Protocol):
    """`begin`, `run` and `commit` raise `Failure`, and may be cancelled."""

    async def begin(self, write: bool, seconds: float) -> None:
        """Connect, if that is yet to do, and start a transaction."""

    async def run(self, statement: Statement, values: Mapping[str, Any], limits: Limits) -> bytes: ...

    async def commit(self) -> None: ...

    async def release(self) -> bool:
        """Stop and undo whatever is not committed. True if it can be used again."""

    def close(self) -> None: ...


class Pool:
    def __init__(self, new: Callable[[], Connection], size: int) -> None:
        self._new, self._slots = new, asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._releasing: set[asyncio.Task[None]] = set()
        self._calls, self._used = 0, False

    @asynccontextmanager
    async def transaction(self, write: bool, seconds: float) -> AsyncIterator[Connection]:
        self._calls, self._used = self._calls + 1, True
        try:
            await self._slots.acquire()
            connection = None
            try:
                if not (connection := await self._reused(write, seconds)):
                    await (connection := self._new()).begin(write, seconds)
                yield connection
            finally:
                # The caller does not wait for this, but the next one to need the slot does.
                self._releasing.add(task := asyncio.create_task(self._release(connection)))
                task.add_done_callback(self._releasing.discard)
        finally:
            self._calls -= 1

    async def _reused(self, write: bool, seconds: float) -> Connection | None:
        """Beginning tests the connection, before anything has been sent that could be done twice."""
        if not self._idle:
            return None
        connection, sound = self._idle.pop(), False
        try:
            with suppress(Failure, TimeoutError):
                async with asyncio.timeout(min(STALE_SECONDS, seconds / 2)):
                    await connection.begin(write, seconds)
                sound = True
        finally:
            if not sound:
                connection.close()
        return connection if sound else None

    async def _release(self, connection: Connection | None) -> None:
        try:
            if connection and await connection.release():
                self._idle.append(connection)
            elif connection:
                connection.close()
        finally:
            self._slots.release()

    def is_unused(self) -> bool:
        """Whether no call has come, or gone on, since this was last asked."""
        used, self._used = self._used, self._calls > 0
        return not used

    async def close(self) -> None:
        await asyncio.gather(*self._releasing)
        while self._idle:
            self._idle.pop().close()
