"""The default store: one file, used by one sidecar, off the event loop."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reach_sidecar.store.base import FORMAT, TIMEOUT_SECONDS, Job, Store, StoreError, Writes, run_jobs
from reach_sidecar.worker import Worker

_SETTINGS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST;"
_SETTINGS += "PRAGMA wal_autocheckpoint = 4000;"
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, value BLOB NOT NULL, expires REAL NOT NULL);
    CREATE INDEX IF NOT EXISTS by_expiry ON rows (expires);
    PRAGMA user_version = {FORMAT};
"""
SWEEP_SECONDS = 1.0
SWEEP_ROWS = 2000
ROWS_A_STATEMENT = 256
# If what must be kept fills the store by itself, conversations in progress still need their rows.
SPARED_ROWS = 10_000


class _Connection:
    """A connection and the one thread that uses it."""

    def __init__(self, path: Path) -> None:
        self.db = sqlite3.connect(path, timeout=TIMEOUT_SECONDS - 1, isolation_level=None, check_same_thread=False)
        self._worker = Worker("store")
        self.run = self._worker.run

    def query(self, sql: str, *values: Any) -> list[Any]:
        try:
            return self.db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise StoreError(str(error)) from None

    def value(self, key: str, now: float) -> bytes | None:
        rows = self.query("SELECT value FROM rows WHERE key = ? AND expires > ?", key, now)
        return rows[0][0] if rows else None

    async def close(self) -> None:
        await self.run(self.db.close)
        self._worker.close()


class SqliteStore(Store):
    def __init__(self, path: Path, now: Callable[[], float] = time.time, limit: int = 0) -> None:
        """`limit` is in bytes, and 0 means none."""
        super().__init__()
        self._now, self._limit = now, limit
        # No row up to this one is expendable.
        self._searched = 0
        self._durable = False
        try:
            os.close(os.open(path, os.O_CREAT, 0o600))
            self._writer, self._reader = _Connection(path), _Connection(path)
            [[found]] = self._writer.query("PRAGMA user_version")
            if found > FORMAT:
                raise StoreError(f"it has format {found}, but this release reads only up to {FORMAT}")
            self._writer.db.executescript(_SETTINGS if found else _SETTINGS + _SCHEMA)
        except (OSError, sqlite3.Error, StoreError) as error:
            raise StoreError(f"cannot open the store {path}: {error}") from None
        self._sweeper = asyncio.create_task(self._sweep())

    async def _commit(self, jobs: Sequence[Job]) -> None:
        await self._writer.run(self._transact, jobs)

    def _transact(self, jobs: Sequence[Job]) -> None:
        now, query = self._now(), self._writer.query
        if (durable := any(job.durable for job in jobs)) != self._durable:
            query("PRAGMA synchronous = " + ("FULL" if durable else "NORMAL"))
            self._durable = durable
        try:
            # Those that the jobs foresee come in one statement.
            known: dict[str, bytes | None] = dict.fromkeys(key for job in jobs for key in job.keys)
            if known:
                sql = f"SELECT key, value FROM rows WHERE key IN ({','.join('?' * len(known))}) AND expires > ?"
                known |= self._begun().query(sql, *known, now)
            writes = run_jobs(jobs, lambda key: known[key] if key in known else self._begun().value(key, now))
            if not 0 < len(writes) <= ROWS_A_STATEMENT:
                self._begun()
            self._write(writes, now)
            if self._writer.db.in_transaction:
                query("COMMIT")
        finally:
            if self._writer.db.in_transaction:
                query("ROLLBACK")

    def _begun(self) -> _Connection:
        """Changes that read nothing and fit in one statement need no more than that statement."""
        if not self._writer.db.in_transaction:
            self._writer.query("BEGIN IMMEDIATE")
        return self._writer

    def _write(self, writes: Writes, now: float) -> None:
        # Each statement hands the interpreter's lock to the event loop and waits to get it back, so rows go
        # many to a statement, and a deleted row is one that has expired.
        rows = [(key, row[0], now + row[1]) if row else (key, b"", 0) for key, row in writes.items()]
        for start in range(0, len(rows), ROWS_A_STATEMENT):
            some = rows[start : start + ROWS_A_STATEMENT]
            marks = ",".join(["(?,?,?)"] * len(some))
            self._writer.query(f"INSERT OR REPLACE INTO rows VALUES {marks}", *(value for row in some for value in row))

    async def _peek(self, keys: Sequence[str]) -> list[bytes | None]:
        return await self._reader.run(lambda: [self._reader.value(key, self._now()) for key in keys])

    async def _scan(self, prefix: str, limit: int) -> list[bytes]:
        sql = "SELECT value FROM rows WHERE key >= ? AND key < ? AND expires > ? LIMIT ?"
        rows = await self._reader.run(self._reader.query, sql, prefix, prefix + "\U0010ffff", self._now(), limit)
        return [value for [value] in rows]

    async def _sweep(self) -> None:
        while True:
            with suppress(StoreError):
                while await self._writer.run(self._expire) or await self._writer.run(self._shrink):
                    pass
            await asyncio.sleep(SWEEP_SECONDS)

    def _expire(self) -> bool:
        """Each of these two does a little, and says whether there is more to do."""
        sql = "DELETE FROM rows WHERE rowid IN (SELECT rowid FROM rows WHERE expires <= ? LIMIT ?)"
        self._writer.query(sql, self._now(), SWEEP_ROWS)
        [[gone, last]] = self._writer.query("SELECT changes(), (SELECT max(rowid) FROM rows)")
        # Once the last rows have gone, SQLite gives out their rowids again.
        self._searched = min(self._searched, last or 0)
        return bool(gone == SWEEP_ROWS)

    def _shrink(self) -> bool:
        query, prefixes = self._writer.query, list(self.expendable)
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        [[used]] = query(f"SELECT (page_count - freelist_count) * page_size FROM {pages}")
        if not (0 < self._limit < used and prefixes):
            return False
        # A row that is written again gets a new rowid, so the lowest are those that were used longest ago.
        older = "rowid > ? AND rowid <= (SELECT max(rowid) FROM rows) - ?"
        some = f"SELECT rowid AS id FROM rows WHERE {older} ORDER BY rowid LIMIT ?"
        [[end]] = query(f"SELECT max(id) FROM ({some})", self._searched, SPARED_ROWS, SWEEP_ROWS)
        if end is None:
            return False
        kinds = " OR ".join(["instr(key, ?) = 1"] * len(prefixes))
        query(f"DELETE FROM rows WHERE rowid > ? AND rowid <= ? AND ({kinds})", self._searched, end, *prefixes)
        self._searched = end
        return True

    async def close(self) -> None:
        self._sweeper.cancel()
        await super().close()
        await self._reader.close()
        await self._writer.close()
