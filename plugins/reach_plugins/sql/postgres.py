"""PostgreSQL through psycopg's libpq layer, which alone gives any statement's rows one at a time, and as text."""

import asyncio
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from reach_plugins.sql import failures
from reach_plugins.sql import postgres_types as types
from reach_plugins.sql.failures import Failure
from reach_plugins.sql.rows import Limits, affected
from reach_plugins.sql.statement import Statement
from reach_sidecar.api import Lru, jsontext

RELEASE_SECONDS = 2.0
# The server keeps the time limit too, in case the sidecar dies. The rest fixes how text is read and written.
_BEGIN = (
    "begin {access}; set local statement_timeout = {ms}; set local idle_in_transaction_session_timeout = {ms};"
    "set local standard_conforming_strings = on; set local datestyle = iso; set local intervalstyle = iso_8601;"
    "set local bytea_output = hex; set local extra_float_digits = 3"
)
_TYPE = b"""select typbasetype, case when typinput = 'pg_catalog.array_in'::regproc then typelem else 0 end, typdelim
    from pg_catalog.pg_type where oid = %d"""
# SQLSTATEs that say nothing against the statement: conflicts, resources, locks, operators and the system.
_TROUBLE = ("40", "53", "55P03", "57", "58")
# Those of a connection that failed further on, behind a pooler or a foreign table.
_LOST = ("08", "40003")
# libpq's own words name the host and the user, and may quote the url.
_CAUSES = {
    "password|authentication|pg_hba|role .* (does not exist|is not permitted)": "it refused the user or the password",
    "database .* does not exist": "it has no database of that name",
    "too many|slots are reserved": "it has too many connections",
    "the database system is": "it is starting or stopping",
    "resolve|translate host": "its host name is not known",
    "Connection refused": "the connection was refused",
    "SSL|certificate": "TLS failed",
}


class Intake:
    """A result's text as it arrives. It can be twice as long as the JSON that it becomes, which is measured later."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._cells: list[bytes | None] = []
        self._rows = self._size = 0

    def add(self, result: PGresult) -> None:
        row = [result.get_value(0, at) for at in range(result.nfields)]
        self._cells += row
        self._rows, self._size = self._rows + 1, self._size + sum(map(len, filter(None, row)))
        self._limits.check(self._rows, self._size // 2)

    def read(self, readers: list[types.Reader]) -> Iterable[tuple[Any, ...]]:
        """By column, which is quicker than by row."""
        columns = [
            [None if text is None else read(text) for text in self._cells[at :: len(readers)]]
            for at, read in enumerate(readers)
        ]
        return zip(*columns, strict=True) if columns else [()] * self._rows


class Postgres:
    def __init__(self, url: str) -> None:
        self._url = url
        self._link: psycopg.AsyncConnection[Any] | None = None
        self._types: Lru[int, types.Type] = Lru(1000)

    async def begin(self, write: bool, seconds: float) -> None:
        if not self._link:
            self._link = await _connect(self._url)
            self._pg = self._link.pgconn
        self._seconds, ms = seconds, min(math.ceil(seconds * 1000), 2**31 - 1)
        await self._ask(_BEGIN.format(access="" if write else "read only", ms=ms).encode())

    async def run(self, statement: Statement, values: Mapping[str, Any], limits: Limits) -> bytes:
        texts, oids = await self._parameters(statement, values)
        with _connected():
            self._pg.send_query_params(statement.text.encode(), texts, oids)
            self._pg.set_single_row_mode()
        end = await self._answer(intake := Intake(limits))
        if end.status != ExecStatus.TUPLES_OK:
            return affected(end.command_tuples)
        readers = [(await self._type(end.ftype(at))).reader for at in range(end.nfields)]
        names = [(end.fname(at) or b"").decode() for at in range(end.nfields)]
        return limits.encode(names, intake.read(readers))

    async def commit(self) -> None:
        try:
            await self._ask(b"commit")
        except Failure as failure:
            # Only a server that is still there to say so has surely rolled back.
            if failure.code == "upstream_failed":
                raise failures.in_doubt(failure.reason) from None
            raise

    async def release(self) -> bool:
        if not self._link:
            return False
        with suppress(Failure, TimeoutError, psycopg.Error):
            async with asyncio.timeout(RELEASE_SECONDS):
                if self._pg.transaction_status == TransactionStatus.ACTIVE:
                    # It is not used again: the request to cancel could strike the next query.
                    await self._link.cancel_safe()
                elif self._pg.transaction_status != TransactionStatus.IDLE:
                    await self._ask(b"rollback")
        return self._pg.transaction_status == TransactionStatus.IDLE

    def close(self) -> None:
        if self._link:
            self._pg.finish()

    async def _parameters(self, statement: Statement, values: Mapping[str, Any]) -> tuple[list[Any], list[int]]:
        slots = statement.slots
        given: list[Any] = [True if tested and values[name] is not None else values[name] for name, tested in slots]
        oids = [types.BOOL if tested else types.oid_of(values[name]) for name, tested in slots]
        if nested := [at for at, value in enumerate(given) if isinstance(value, list | dict)]:
            with _connected():
                self._pg.send_prepare(b"", statement.text.encode(), oids)
                await self._answer()
                self._pg.send_describe_prepared(b"")
            described = await self._answer()
            for at in nested:
                kind = await self._type(described.param_type(at))
                given[at] = types.written(slots[at].name, given[at], kind)
        return [None if value is None else jsontext.as_text(value).encode() for value in given], oids

    async def _type(self, oid: int) -> types.Type:
        if oid in types.READERS:
            return types.Type(oid)
        if known := self._types.get(oid):
            return known
        found = await self._ask(_TYPE % oid)
        base, element, delimiter = (found.get_value(0, at) or b"" for at in range(3))
        if int(base):
            return self._types.put(oid, await self._type(int(base)))
        return self._types.put(
            oid, types.Type(oid, await self._type(int(element)) if int(element) else None, delimiter)
        )

    async def _ask(self, command: bytes) -> PGresult:
        with _connected():
            self._pg.send_query(command)
        return await self._answer()

    async def _answer(self, intake: Intake | None = None) -> PGresult:
        """The last result of what has been sent. Single rows go to `intake` as they come."""
        pg, loop, last = self._pg, asyncio.get_running_loop(), None
        with _connected():
            while pg.flush():
                await _ready(pg.socket, loop.add_writer, loop.remove_writer)
            while True:
                while pg.is_busy():
                    await _ready(pg.socket, loop.add_reader, loop.remove_reader)
                    pg.consume_input()
                if (result := pg.get_result()) is None:
                    break
                if intake and result.status == ExecStatus.SINGLE_TUPLE:
                    intake.add(result)
                else:
                    last = result
        if last is None or pg.transaction_status == TransactionStatus.UNKNOWN:
            raise failures.lost()
        if last.status == ExecStatus.FATAL_ERROR:
            raise self._failure(last)
        return last

    def _failure(self, error: PGresult) -> Failure:
        """An error's detail is left out: it can show columns that the query does not."""
        fields = DiagnosticField.SQLSTATE, DiagnosticField.MESSAGE_PRIMARY, DiagnosticField.MESSAGE_HINT
        state, words, hint = ((error.error_field(field) or b"").decode(errors="replace") for field in fields)
        if state == "57014":
            return failures.timed_out(self._seconds)
        if not state or state.startswith(_LOST):
            return failures.lost()
        words = f"{words}. {hint}" if hint else words
        return failures.rejected(words, f"SQLSTATE {state}", retryable=state.startswith(_TROUBLE))


async def _connect(url: str) -> psycopg.AsyncConnection[Any]:
    try:
        return await psycopg.AsyncConnection.connect(url, client_encoding="utf8", fallback_application_name="reach")
    except psycopg.OperationalError as error:
        causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, str(error)))
        raise failures.unreachable(next(causes, "no connection could be made")) from None
    except (psycopg.Error, ValueError):
        raise failures.not_set_up("the url is not valid; escape its special characters with %") from None


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except psycopg.OperationalError:
        raise failures.lost() from None


async def _ready(socket: int, watch: Callable[[int, Callable[[], None]], None], stop: Callable[[int], bool]) -> None:
    ready = asyncio.Event()
    watch(socket, ready.set)
    try:
        await ready.wait()
    finally:
        stop(socket)
