"""SQL tools at the door of a real sidecar, on SQLite and on a real PostgreSQL server."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from types import SimpleNamespace

import pytest

from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.writes import unique

TABLES = """
create table orders (id integer primary key, name text, total numeric);
insert into orders values (1, 'Ada', 12.5), (2, 'Bo', 7), (3, null, 0);
create table notes (key text primary key, body text, order_id integer references orders deferrable initially deferred);
"""
POSTGRES_ONLY = """
create type mood as enum ('so so', 'glad');
create domain amounts as integer[];
create domain document as jsonb;
create function tidy() returns integer language sql as 'delete from orders returning 1';
alter database postgres set datestyle = 'German';
alter database postgres set bytea_output = 'escape';
alter database postgres set standard_conforming_strings = off;
"""
COUNT = "with recursive c(n) as (select 1 union all select n + 1 from c {}) "
NOTE = {"type": "object", "required": ["key"], "properties": {"key": {}, "body": {}, "order": {}}}
WRITE = {"effect": "write", "parameters": NOTE}
# By name: the query, the plugin's other settings and the tool's.
BOTH = {
    "order": ("select id, total from orders where name = :name; -- by name", {}, {}),
    "like": ("select name from orders where name like :start || '%' and id % 2 = 1", {}, {}),
    "some": (
        "select id from orders where (:name is null or name = :name) order by id limit :most",
        {},
        {"parameters": {"type": "object", "properties": {"name": {}, "most": {"default": 2}}}},
    ),
    "echo": ("select :value as value", {}, {}),
    "less": ("select 1 as yes where :a < :b", {}, {}),
    "among": ("select id from orders where id in (:id)", {}, {}),
    "twins": ("select 1 as id, 2 as id, 3 as id_2, 4 as id", {}, {}),
    "count": (COUNT.format("where n < :n") + "select n from c", {}, {}),
    "pair": (COUNT.format("where n < :n") + "select n from c", {"max_rows": 2}, {}),
    "endless": (COUNT.format("") + "select n from c", {}, {}),
    "small": ("select :value as v", {"max_bytes": 20}, {}),
    "slow": (COUNT.format("") + "select max(n) from c", {"timeout": "300ms", "connections": 1}, {}),
    "hurried": (COUNT.format("") + "select min(n) from c", {"timeout": "5m", "connections": 1}, {"timeout": "300ms"}),
    "left": (COUNT.format("") + "select sum(n) from c", {"timeout": "5m", "connections": 1}, {}),
    "next": ("select 1 as n", {"connections": 1}, {}),
    "broken": ("select nothing_here from orders", {}, {"plugins": {"retry": True}}),
    "note": ("insert into notes values (:key, :body, :order)", {}, WRITE),
    "impatient": ("insert into notes values (:key, :body, :order)", {"timeout": "300ms"}, WRITE),
    "noted": ("insert into notes values (:key, :body, :order) returning key, body", {"max_bytes": 200}, WRITE),
    "touch": ("with k as (select :key as key) update notes set body = 'x' where key in (select key from k)", {}, WRITE),
}
READ_BACK = {
    "postgresql": {
        "12345678901234567890.123456789": Decimal("12345678901234567890.123456789"),
        "9223372036854775807": 2**63 - 1,
        "0.1::float8 + 0.2::float8": Decimal("0.30000000000000004"),
        "array['NaN', '-Infinity', 1e300]::float8[]": ["NaN", "-Infinity", Decimal("1e300")],
        "'NaN'::numeric": "NaN",
        "repeat('9', 5000)::numeric": "9" * 5000,
        "array[true, false, null]": [True, False, None],
        "date '2024-02-29'": "2024-02-29",
        "timestamp '2024-02-29 10:00:00.5'": "2024-02-29T10:00:00.5",
        "timestamptz '2024-02-29 10:00+02'": "2024-02-29T08:00:00+00:00",
        "array['infinity', '0044-03-15 BC']::timestamp[]": ["infinity", "0044-03-15 00:00:00 BC"],
        "timetz '10:00+05:30'": "10:00:00+05:30",
        "interval '1 month 2 hours'": "P1MT2H",
        "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
        r"array['\x00ff'::bytea, '']": ["AP8=", ""],
        """'{"a": [1.000000000000000000001, null]}'::jsonb""": {"a": [Decimal("1.000000000000000000001"), None]},
        "(repeat('[', 2000) || repeat(']', 2000))::json": "[" * 2000 + "]" * 2000,
        r"""array['a,b', 'NULL', null, '', '"\', '{订}']""": ["a,b", "NULL", None, "", '"\\', "{订}"],
        "array[[1, 2], [3, 4]]": [[1, 2], [3, 4]],
        "'[0:1]={1,2}'::amounts": [1, 2],
        "'{}'::text[]": [],
        "array['so so', 'glad']::mood[]": ["so so", "glad"],
        "array['[1]'::document]": [[1]],
        "array[box '(1,1),(0,0)', box '(2,2),(0,0)']": ["(1,1),(0,0)", "(2,2),(0,0)"],
        "int4range(1, 3)": "[1,3)",
        "''": "",
    },
    "sqlite": {
        "9223372036854775807": 2**63 - 1,
        "0.1 + 0.2": Decimal("0.30000000000000004"),
        "-1e999": "-Infinity",
        "x'00ff'": "AP8=",
        "null": None,
        "json_array(1)": "[1]",
    },
}
OWN = {
    "postgresql": {
        "ids": "select id from orders where id = any(:ids) order by id",
        "nested": "select :texts::text[] as texts, :doc::document as doc, :docs::jsonb[] as docs",
        "tidy": "select tidy()",
        "locking": "select id from orders for update",
        "setting": "select current_setting('lock_timeout') as was, set_config('lock_timeout', '7s', false)",
    },
    "sqlite": {
        "ids": "select id from orders where id in (select value from json_each(:ids)) order by id",
        "huge": "select randomblob(900000000)",
        "search": "select body from pages where pages match :words",
    },
}
only_postgresql = pytest.mark.parametrize("db", ["postgresql"], indirect=True)
only_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def started(dialect, url, connect):
    queries = OWN[dialect] | {f"value{n}": f"select {text} as v" for n, text in enumerate(READ_BACK[dialect])}
    tools = {name: {"sql": {"url": url, "query": query}} for name, query in queries.items()}
    tools |= {name: {"sql": {"url": url, "query": query, **own}, **tool} for name, (query, own, tool) in BOTH.items()}

    def rows(query):
        with closing(connect()) as connection:
            return connection.execute(query).fetchall()

    def send(tool, key=None, /, **arguments):
        headers = {"Idempotency-Key": key} if key else {}
        return wire.send(f"{sidecar.url}/_reach/tools/{tool}", json.dumps(arguments).encode(), headers)

    def data(tool, /, **arguments):
        envelope = json.loads(send(tool, **arguments).body, parse_float=Decimal, parse_constant=pytest.fail)
        assert envelope["status"] == "success", envelope
        return envelope["data"]

    def error(tool, key=None, /, **arguments):
        return SimpleNamespace(**send(tool, key, **arguments).json()["error"])

    with wire.shared_sidecar(wire.policy(tools=tools, plugins={"retry": False})) as sidecar:
        yield SimpleNamespace(
            dialect=dialect, sidecar=sidecar, connect=connect, rows=rows, send=send, data=data, error=error
        )


@pytest.fixture(scope="module")
def on_postgresql(postgres):
    postgres.run(TABLES + POSTGRES_ONLY)
    yield from started("postgresql", postgres.url.replace("postgresql:", "postgres:"), postgres.connect)


@pytest.fixture(scope="module")
def on_sqlite(tmp_path_factory):
    file = tmp_path_factory.mktemp("sql") / "shop.db"
    with closing(sqlite3.connect(file)) as db:
        db.executescript(TABLES + "create virtual table pages using fts5(body); insert into pages values ('red tea')")
    yield from started("sqlite", f"sqlite:///{file}", lambda: sqlite3.connect(file, isolation_level=None))


@pytest.fixture(params=["sqlite", "postgresql"])
def db(request):
    return request.getfixturevalue(f"on_{request.param}")


def test_rows_are_objects(db):
    assert db.data("order", name="Ada") == [{"id": 1, "total": 12.5}]
    assert db.data("order", name="Cy") == []
    assert db.data("like", start="A") == [{"name": "Ada"}]


@pytest.mark.parametrize("arguments", [{}, {"name": "Ada", "status": "paid"}])
def test_a_derived_schema_takes_exactly_the_placeholders(db, arguments):
    assert db.error("order", **arguments).code == "invalid_arguments"


def test_an_argument_that_is_left_out_is_its_default_or_null(db):
    assert db.data("some") == [{"id": 1}, {"id": 2}]
    assert db.data("some", name="Bo") == [{"id": 2}]


@pytest.mark.parametrize(
    "text",
    [
        "' or '1'='1",
        "'); drop table orders; --",
        "\\'; delete from orders; /*",
        ":key $1 ? %s %(key)s $$ {0}",
        "../../etc/passwd\r\nX-Header: 1",
        "${env:HOME}",
        "订单 🧾",
    ],
)
def test_text_that_looks_like_sql_stays_a_value(db, text):
    assert db.data("order", name=text) == []
    assert db.data("noted", key=(key := unique()), body=text) == [{"key": key, "body": text}]
    assert db.rows(f"select body from notes where key = '{key}'") == [(text,)]
    assert db.rows("select count(*) from orders") == [(3,)]


@pytest.mark.parametrize("value", ["5", "", 5, -(2**31), 2**63 - 1, 1.5, None, True])
def test_a_value_keeps_its_type(db, value):
    assert db.data("echo", value=value) == [{"value": value}]


def test_numbers_compare_as_numbers(db):
    assert db.data("less", a=9, b=10.5) == [{"yes": 1}]


@pytest.mark.parametrize("value", ["a\0b", "\ud800", ["\0"], float("nan"), float("inf")])
def test_a_value_that_would_be_changed_is_refused(db, value):
    error = db.error("echo", value=value)
    assert (error.code, "value must" in error.message) == ("invalid_arguments", True)


def test_an_integer_beyond_64_bits_is_exact_or_refused(db):
    if db.dialect == "sqlite":
        assert "too large a number" in db.error("echo", value=2**64 + 1).message
    else:
        assert db.data("echo", value=2**64 + 1) == [{"value": 2**64 + 1}]


def test_a_list_is_bound_whole_where_the_query_takes_one(db):
    assert db.data("ids", ids=[3, 1, 9]) == [{"id": 1}, {"id": 3}]
    assert db.data("ids", ids=[]) == []
    assert "got a list" in db.error("among", id=[1, 2]).message


@only_postgresql
def test_lists_and_objects_become_arrays_or_json_by_their_place(db):
    nested = {"texts": [['a","b', "NULL"], [None, "\\}"]], "doc": [1, {"a": "'"}], "docs": ["a", [1], {"b": '"'}]}
    assert db.data("nested", **nested) == [nested]
    assert "name must be one text, number or boolean; got an object" in db.error("order", name={"a": 1}).message
    assert "ids must be a list" in db.error("ids", ids={"a": 1}).message


@pytest.mark.parametrize(
    ("db", "n", "value"),
    [
        pytest.param(dialect, n, value, id=f"{dialect}-{text}")
        for dialect, values in READ_BACK.items()
        for n, (text, value) in enumerate(values.items())
    ],
    indirect=["db"],
)
def test_a_value_comes_out_as_exact_json(db, n, value):
    assert db.data(f"value{n}") == [{"v": value}]


def test_columns_of_one_name_are_all_kept(db):
    assert db.data("twins") == [{"id": 1, "id_3": 2, "id_2": 3, "id_4": 4}]


@only_sqlite
def test_a_read_can_search_full_text(db):
    assert db.data("search", words="tea") == [{"body": "red tea"}]


def test_too_many_rows_are_refused_without_being_fetched(db):
    assert len(db.data("count", n=1000)) == 1000
    for error in db.error("count", n=1001), db.error("endless"):
        assert (error.code, "more than 1000 rows. Narrow" in error.message) == ("too_large", True)


def test_a_tool_may_have_its_own_limit_on_rows(db):
    assert len(db.data("pair", n=2)) == 2
    assert "more than 2 rows" in db.error("pair", n=3).message


def test_too_many_bytes_are_refused(db):
    assert len(json.dumps(db.data("small", value="x" * 10), separators=",:")) == 20
    assert "more than 20 bytes" in db.error("small", value="x" * 11).message


@only_sqlite
def test_a_huge_value_is_not_made(db):
    assert "in one value" in db.error("huge").message


def running(db):
    query = "select 1 from pg_stat_activity where application_name = 'reach' and state <> 'idle'"
    return db.dialect == "postgresql" and db.rows(query)


@pytest.mark.parametrize("tool", ["slow", "hurried"])
def test_a_query_out_of_time_is_stopped_in_the_database(db, tool):
    assert db.error(tool).code == "timeout"
    assert db.data("next") == [{"n": 1}]  # It needs the only connection.
    assert eventually(lambda: not running(db))


def test_a_query_whose_caller_leaves_is_stopped_in_the_database(db):
    with closing(wire.connect(db.sidecar.url)) as connection:
        wire.write_request(connection, "POST", "/_reach/tools/left", {"Host": "reach"}, b"{}")
        assert eventually(lambda: db.error("slow").code == "unavailable")  # The only connection is taken.
        assert db.data("echo", value=1) == [{"value": 1}]
    assert db.data("next") == [{"n": 1}]
    assert eventually(lambda: not running(db))


def test_an_error_is_told_to_the_model_and_not_tried_again(db):
    error = db.error("broken")
    assert (error.code, "nothing_here" in error.message) == ("tool_failed", True)
    [line] = db.sidecar.audit(event="result", tool_name="broken")
    assert (line["attempt"], "nothing_here" in json.dumps(line)) == (1, False)


@only_postgresql
@pytest.mark.parametrize("tool", ["tidy", "locking"])
def test_a_read_cannot_write_by_other_means(db, tool):
    assert "read-only transaction" in db.error(tool).message
    assert db.rows("select count(*) from orders") == [(3,)]


@only_postgresql
def test_a_read_leaves_no_setting_behind(db):
    assert {db.data("setting")[0]["was"] for _ in range(10)} == {"0"}


def test_a_write_commits_once_and_says_how_many_rows_it_changed(db):
    key = unique()
    first, again = db.send("note", key, key=key), db.send("note", key, key=key)
    assert first.json()["data"] == again.json()["data"] == [{"rows_affected": 1}]
    assert again.headers["Reach-Code"] == "replayed"
    assert db.rows(f"select body from notes where key = '{key}'") == [(None,)]
    assert [db.data("touch", key=each) for each in (key, "none")] == [[{"rows_affected": 1}], [{"rows_affected": 0}]]


def test_a_write_that_breaks_a_constraint_can_be_made_again(db):
    db.data("note", key=(key := unique()))
    error = db.error("note", key, key=key, body="again")
    assert (error.code, error.message.endswith("Nothing was changed.")) == ("tool_failed", True)
    db.rows(f"delete from notes where key = '{key}' returning 1")
    assert db.send("note", key, key=key, body="again").json()["data"] == [{"rows_affected": 1}]


@pytest.mark.parametrize(
    ("tool", "arguments", "code"), [("note", {"order": 99}, "tool_failed"), ("noted", {"body": "x" * 999}, "too_large")]
)
def test_a_write_that_fails_late_is_rolled_back_and_not_in_doubt(db, tool, arguments, code):
    assert db.error(tool, key=(key := unique()), **arguments).code == code
    assert db.rows(f"select 1 from notes where key = '{key}'") == []
    assert json.loads(db.sidecar.admin("/api/writes?state=unknown")) == []


@pytest.mark.parametrize(
    ("db", "lock"),
    [("postgresql", "lock notes"), ("sqlite", "delete from notes where 0"), ("sqlite", "select * from notes")],
    indirect=["db"],
)
def test_a_write_that_waits_too_long_for_a_lock_did_nothing(db, lock):
    key = unique()
    with closing(db.connect()) as holder:
        holder.execute("begin")
        holder.execute(lock).close()
        assert db.error("impatient", key, key=key).code == "timeout"
    assert eventually(lambda: db.send("impatient", key, key=key).json()["data"] == [{"rows_affected": 1}])


def test_many_calls_at_once_each_get_their_own_result(db):
    keys = [unique() for _ in range(40)]
    with ThreadPoolExecutor(20) as threads:
        found = list(threads.map(lambda key: db.data("noted", key=key) + db.data("echo", value=key), keys))
    assert found == [[{"key": key, "body": None}, {"value": key}] for key in keys]
