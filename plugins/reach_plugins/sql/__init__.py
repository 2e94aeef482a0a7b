import asyncio
import math
import re
from collections.abc import AsyncIterator, Callable
from decimal import Decimal
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from reach_plugins.sql import failures
from reach_plugins.sql.failures import Failure
from reach_plugins.sql.pool import Connection, Pool
from reach_plugins.sql.rows import Limits
from reach_plugins.sql.sqlite import Sqlite
from reach_plugins.sql.statement import Dialect, Statement, parse
from reach_plugins.sql.url import Url, dialect_of
from reach_sidecar import api
from reach_sidecar.api import Call, Duration, Headers, Result, SecretError, Served, Services, Tool, hookimpl, jsontext

# A pool that no call has used for this long is closed, as is that of an old password or an old policy.
IDLE_SECONDS = 60.0
# A commit has the time limit anew, and this much more: to give up on it leaves the write in doubt.
COMMIT_SECONDS = 5.0
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_FOR_A_LIST = {"sqlite": "in (select value from json_each(:{}))", "postgresql": "= any(:{})"}


class Query(api.Settings, frozen=True, kw_only=True):
    url: Url
    query: str
    max_rows: Annotated[int, Meta(ge=1)] = 1000
    max_bytes: Annotated[int, Meta(ge=1, le=api.limits.BODY_BYTES)] = api.limits.MIB
    timeout: Duration = Duration(10)
    connections: Annotated[int, Meta(ge=1, le=100)] = 8

    def __post_init__(self) -> None:
        parse(self.query, self.dialect)

    @property
    def dialect(self) -> Dialect:
        return self.url.dialect or "postgresql"

    @property
    def statement(self) -> Statement:
        return parse(self.query, self.dialect)


class Sql:
    """Carries out a tool as one SQL statement on SQLite or PostgreSQL, with its arguments as bound parameters."""

    kind = "guard"
    rank = 50
    key = "sql"
    Settings = Query

    def __init__(self) -> None:
        self._pools: dict[tuple[str, int], Pool] = {}

    @hookimpl
    def declare(self, settings: Query) -> Served:
        names = settings.statement.names
        schema = {"type": "object", "properties": {name: {} for name in names}, "required": [*names]}
        return Served(parameters=schema | {"additionalProperties": False})

    @hookimpl
    def check(self, tool: Tool, settings: Query) -> str | None:
        statement = settings.statement
        if statement.writes and tool.effect != "write":
            return f"{statement.writes.upper()} writes, but {tool.name} is a read; give it `effect: write`"
        for name in statement.names:
            if name not in tool.argument_names:
                known = f", or use one of: {', '.join(sorted(tool.argument_names))}" if tool.argument_names else ""
                return f":{name} is not among the tool's parameters; add it to their properties{known}"
            match tool.parameters["properties"][name]:
                case {"type": "array"} if name in statement.lone_in:
                    mend = _FOR_A_LIST[settings.dialect].format(name)
                    return f"`in (:{name})` takes the list for one value; write `{mend}`"
        for name in sorted(tool.argument_names.difference(statement.names)):
            if f":{name}" in settings.query:
                return f":{name} counts only outside quotes and comments; join it to text as in '%' || :{name} || '%'"
        try:
            _driver(settings.url.dialect or "sqlite")
        except ValueError as error:
            return str(error)
        return None

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        services.spawn(self._close_unused(services))
        yield
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))

    @hookimpl
    async def serve(self, call: Call, settings: Query) -> Result:
        try:
            body = await self._run(call, settings)
        except Failure as failure:
            return failure.result(call.is_write)
        return Result(headers=Headers({"Content-Type": "application/json"}), body=body)

    async def _run(self, call: Call, settings: Query) -> bytes:
        pool, statement = self._prepared(settings)
        values = {name: _checked(name, call.arguments.get(name), statement) for name in statement.names}
        seconds = settings.timeout if call.is_write else min(settings.timeout, call.timeout or math.inf)
        # What it means to run out of time changes as the call goes on.
        late = failures.unreachable(f"no connection was ready within {seconds:g} s")
        try:
            async with asyncio.timeout(seconds) as limit, pool.transaction(call.is_write, seconds) as connection:
                late = failures.timed_out(seconds)
                body = await connection.run(statement, values, Limits(settings.max_rows, settings.max_bytes))
                if call.is_write:
                    late = failures.in_doubt(f"no answer came within {seconds + COMMIT_SECONDS:g} s")
                    limit.reschedule(asyncio.get_running_loop().time() + seconds + COMMIT_SECONDS)
                    await connection.commit()
                return body
        except TimeoutError:
            raise late from None

    def _prepared(self, settings: Query) -> tuple[Pool, Statement]:
        """A secret may name another kind of database by now than the query was checked for."""
        try:
            dialect = dialect_of(url := settings.url.text())
            statement, driver = parse(settings.query, dialect), _driver(dialect)
        except (SecretError, ValueError) as error:
            raise failures.not_set_up(str(error)) from None
        if statement.names != settings.statement.names:
            raise failures.not_set_up(f"the query has other placeholders on {dialect}; begin the url with its scheme")
        if (key := (url, settings.connections)) not in self._pools:
            self._pools[key] = Pool(partial(driver, url), settings.connections)
        return self._pools[key], statement

    async def _close_unused(self, services: Services) -> None:
        while True:
            await services.clock.sleep(IDLE_SECONDS)
            unused = [self._pools.pop(key) for key, pool in list(self._pools.items()) if pool.is_unused()]
            await asyncio.gather(*(pool.close() for pool in unused))


def _driver(dialect: Dialect) -> Callable[[str], Connection]:
    if dialect == "sqlite":
        return Sqlite
    try:
        from reach_plugins.sql.postgres import Postgres
    except ImportError:
        raise ValueError("PostgreSQL needs the sql extra: install agent-reach-sidecar[sql]") from None
    return Postgres


def _checked(name: str, value: Any, statement: Statement) -> Any:
    """Refuses what a database would cut short, turn into NULL, or never find."""

    def check(leaf: Any) -> Any:
        if isinstance(leaf, str) and _UNSTORABLE.search(leaf):
            raise failures.bad_argument(name, "must not hold a NUL character or half a surrogate pair")
        if isinstance(leaf, float | Decimal) and not Decimal(leaf).is_finite():
            raise failures.bad_argument(name, f"must be a finite number; got {leaf}")
        return leaf

    if isinstance(value, list) and name in statement.lone_in:
        raise failures.bad_argument(name, "must be one text, number or boolean; got a list")
    return jsontext.map_leaves(value, check)
