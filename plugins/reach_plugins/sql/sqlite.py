import asyncio
import math
import sqlite3
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from reach_plugins.sql import failures
from reach_plugins.sql.failures import Failure
from reach_plugins.sql.rows import Limits, affected
from reach_plugins.sql.statement import Statement
from reach_plugins.sql.url import SQLITE
from reach_sidecar.api import jsontext
from reach_sidecar.api import limits as stated

T = TypeVar("T")
# How often a query looks whether it is still wanted: in steps of SQLite's machine, and while it waits for a lock.
STEPS, LOCK_SECONDS = 100_000, 0.05
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}


class Sqlite:
    """A thread that opens the file anew for each call, so that a file that was replaced is never read stale."""

    def __init__(self, url: str) -> None:
        self._uri = Path(url.removeprefix(SQLITE)).absolute().as_uri()
        self._thread = ThreadPoolExecutor(1, "sql")
        self._db: sqlite3.Connection | None = None

    async def begin(self, write: bool, seconds: float) -> None:
        self._write, self._seconds, self._deadline = write, seconds, time.monotonic() + seconds

    async def run(self, statement: Statement, values: Mapping[str, Any], limits: Limits) -> bytes:
        bound = {name: _bound(name, value) for name, value in values.items()}
        try:
            return await self._in_thread(lambda: self._run(statement.text, bound, limits))
        except sqlite3.Error as error:
            raise self._failure(error) from None

    async def commit(self) -> None:
        self._deadline = time.monotonic() + self._seconds
        try:
            await self._in_thread(lambda: self._execute("commit"))
        except sqlite3.Error as error:
            if _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CONSTRAINT):
                raise self._failure(error) from None
            raise failures.in_doubt(error.sqlite_errorname) from None

    async def release(self) -> bool:
        self._deadline = 0
        await self._in_thread(self._close_file)
        return True

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _run(self, text: str, values: Mapping[str, Any], limits: Limits) -> bytes:
        uri = f"{self._uri}?mode={'rw' if self._write else 'ro'}"
        self._db = db = sqlite3.connect(uri, timeout=LOCK_SECONDS, isolation_level=None, uri=True)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, stated.BODY_BYTES)
        db.set_authorizer(_authorise)
        db.set_progress_handler(self._is_over, STEPS)
        for step in ("pragma foreign_keys = on", "begin immediate") if self._write else ("pragma query_only = on",):
            self._execute(step)
        cursor = self._execute(text, values)
        try:
            if cursor.description is None:
                return affected(self._execute("select changes()").fetchone()[0])
            return limits.encode([column[0] for column in cursor.description], map(_finite, cursor))
        finally:
            cursor.close()  # An unfinished one would keep its lock, even on a closed connection.

    def _execute(self, text: str, values: Mapping[str, Any] | None = None) -> sqlite3.Cursor:
        """Nothing interrupts SQLite's own wait for a lock, so it waits a little at a time."""
        assert self._db
        while True:
            try:
                return self._db.execute(text, values or {})
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or self._is_over():
                    raise

    def _is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    def _close_file(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def _failure(self, error: sqlite3.Error) -> Failure:
        match _code(error):
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_INTERRUPT:
                return failures.timed_out(self._seconds)
            case sqlite3.SQLITE_CANTOPEN:
                return failures.unreachable("its file is missing or cannot be opened")
            case sqlite3.SQLITE_TOOBIG:
                return failures.too_large(f"{stated.BODY_BYTES} bytes in one value")
        trouble = _code(error) in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL)
        return failures.rejected(str(error), getattr(error, "sqlite_errorname", "an error"), retryable=trouble)


def _code(error: sqlite3.Error) -> int:
    """The primary result code. An error of Python's own module has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _authorise(action: int, *_: str | None) -> int:
    """The mode of opening guards this file, and this guards every other.

    Writes are not denied here, since virtual tables such as json_each prepare some even to be read.
    """
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def _bound(name: str, value: Any) -> Any:
    if isinstance(value, list | dict):
        return jsontext.as_text(value)
    value = float(value) if isinstance(value, Decimal) else value
    if (isinstance(value, int) and not -(2**63) <= value < 2**63) or value in _INFINITIES:
        raise failures.bad_argument(name, "is too large a number for this database; send it as text")
    return value


def _finite(row: tuple[Any, ...]) -> Any:
    return [_INFINITIES.get(value, value) for value in row] if math.inf in row or -math.inf in row else row
