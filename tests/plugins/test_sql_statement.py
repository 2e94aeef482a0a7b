"""How a query is split. The databases themselves say whether that was right."""

import random
import sqlite3
from contextlib import closing

import psycopg
import pytest

from reach_plugins.sql.statement import parse

AWKWARD = [":a", ":no", "::", ";", "'", '"', "`", "\\", "--", "/*", "*/", "$$", "$t$", "$1", "?", "%", "%s", "[", "]"]
AWKWARD += ["\n", " ", "e", "E'", "é", "订", "(", ")", "update"]


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("select :a, :b, :a", "a b"),
        ("select :a::int, b::text, c :: text", "a"),
        ("select ':no', 'it''s :no', \":no\", :a -- :no", "a"),
        (r"select E'\' :no', '\', :a", "a"),
        ("select E'a'\n'\\' :no', :a", "a"),
        ("select date'\\', :a", "a"),
        ("select $$ :no $$, $x$ $$ :no $x$, a$b$, :a", "a"),
        ("select /* /* :no */ :no */ :a", "a"),
        ("select t[1:no], t[lo:no], t[f(1):no], t[1 :no], t[u[1]:no], t[: no], t[:lo:no]", "lo"),
        ("select t[:i], t[:lo : :hi], array[:a,:b], array[case when c then :c end]", "i lo hi a b c"),
        ("select f(x := :a), doc ? 'k', 5 % :b limit:c", "a b c"),
        ("select :订单", "订单"),
    ],
)
def test_placeholders_on_postgresql(query, names):
    assert parse(query, "postgresql").names == tuple(names.split())


def test_sqlite_has_other_quotes_and_comments():
    assert parse("select [:no], `:no`, e'\\', /* /* */ :a", "sqlite").names == ("a",)


@pytest.mark.parametrize(
    ("query", "writes"),
    [
        ("/* select */ UPDATE t set a = 1", "update"),
        ("drop table t", "drop"),
        ("with d as (delete from t returning *) select * from d", "delete"),
        ("with a(x) as (select 1), b as not materialized (insert into t values (1)) select 1", "insert"),
        ("with a as (select 1) update t set a = 1", "update"),
        ("with merge as (select replace(a, 'x', 'y') from t) select max(a) replace from merge", None),
        ("(select 'update', \"delete\" from t) union (select 1, 2)", None),
    ],
)
def test_what_plainly_writes(query, writes):
    assert parse(query, "postgresql").writes == writes


def noise(rng):
    return "".join(rng.choices(AWKWARD, k=rng.randint(0, 6)))


def gap(rng, dialect):
    words = noise(rng)
    plain = words.replace("*", "* ").replace("/", "/ ")
    inner = f"{plain}/*{plain}*/{plain}" if dialect == "postgresql" else f"{plain}/* {plain}"
    return rng.choice(["", " ", "\n", "--" + words.replace("\n", "") + "\n", f"/*{inner}*/"])


def column(rng, dialect, values):
    """An expression, and what it comes to."""
    name, text = rng.choice(list(values)), noise(rng)
    doubled = text.replace("'", "''")
    choices = [(f":{name}", values[name]), (f"'{doubled}'", text), ("7 %4", 3), (f"('%'||:{name})", "%" + values[name])]
    if dialect == "postgresql":
        escaped = text.replace("\\", "\\\\").replace("'", rng.choice(["''", "\\'"]))
        choices += [(f"E'{escaped}'", text), (f"e'{escaped}'\n'{escaped}'", text * 2), (f"$q${text}$q$", text)]
        choices += [(f":{name}::text", values[name]), (f"(array['x',:{name},'y'])[2:a]", [values[name]])]
        choices += [(f"(array[:{name},'y'])[a:a]", ["y"])]
    return rng.choice(choices)


def alias(rng, dialect):
    text = "x" + noise(rng)
    quotes = ['"' + text.replace('"', '""') + '"']
    if dialect == "sqlite":
        quotes += ["`" + text.replace("`", "``") + "`", "[" + text.replace("]", "") + "]"]
    return rng.choice(quotes)


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_random_queries_mean_to_the_database_what_they_meant_to_their_author(request, dialect):
    rng = random.Random(7)
    link = (
        closing(sqlite3.connect(":memory:")) if dialect == "sqlite" else request.getfixturevalue("postgres").connect()
    )
    with link as db:
        for _ in range(2000):
            values = {name: noise(rng) for name in ("a", "ab", "e", "_1", "订单")}
            columns = [column(rng, dialect, values) for _ in range(rng.randint(1, 5))]
            parts = [f"{gap(rng, dialect)}{text}{gap(rng, dialect)} as {alias(rng, dialect)}" for text, _ in columns]
            query = f"select {','.join(parts)} from (select 2 as a) t{rng.choice(['', ';'])}{gap(rng, dialect)}"
            statement = parse(query, dialect)
            if dialect == "sqlite":
                cursor = db.execute(statement.text, {name: values[name] for name in statement.names})
            else:
                cursor = psycopg.RawCursor(db).execute(statement.text, [values[slot.name] for slot in statement.slots])
            assert list(cursor.fetchone()) == [value for _, value in columns], query
            used = {name for name in values for text, _ in columns if text in spellings(name)}
            assert set(statement.names) == used, query
            with pytest.raises(ValueError, match="more than one statement"):
                parse(f"{query};select 1", dialect)


def spellings(name):
    forms = ":{}", "('%'||:{})", ":{}::text", "(array['x',:{},'y'])[2:a]", "(array[:{},'y'])[a:a]"
    return [form.format(name) for form in forms]
