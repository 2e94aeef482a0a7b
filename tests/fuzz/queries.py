"""The SQL tokeniser, against SQLite itself: the same placeholders, one statement, and no write taken for a read."""

import re
import sqlite3
from contextlib import closing

from reach_plugins.sql.statement import parse

WORDS = ["select ", "with ", " as ", "delete from t", "insert into t ", "replace ", "values", "(", ")", ":a", "::", ";"]
WORDS += ["--", "/*", "*/", "'", '"', "`", "[", "]", "$$", "$a$", "E'", "\\", "\n", "?", "@", "#", "\ufeff", " is null"]
SEEDS = [
    b"select a, ':no' from t where a = :a /* :no */ and [b] in (:b) -- :no\n;",
    b"with c(n) as (select :n) delete from t where a in c",
    b"with c as materialized (select 1), d as (values (2)) select * from c, d",
    b"select $x$ :no $x$, E'\\' :no', tags[1:n], :a::int, :b is null /* /* */ */",
]
CHANGES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)


class Asked(dict):
    def __missing__(self, name):
        self[name] = None


def parsed(query, dialect):
    try:
        return parse(query, dialect)
    except ValueError as error:
        assert str(error).startswith("the query ")
        return None


def check(data):
    query = data.decode(errors="replace")
    if (statement := parsed(query, "postgresql")) and not statement.slots:
        assert query.startswith(statement.text)
    elif statement:
        assert {str(at + 1) for at in range(len(statement.slots))} <= set(re.findall(r" \$([0-9]+)", statement.text))
    if not (statement := parsed(query, "sqlite")) or re.match(r"(?is).*explain", query):
        return
    asked, actions = Asked(), []
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("create table t (a, b)")
        db.set_authorizer(lambda action, table, *_: actions.append((action, table)) or sqlite3.SQLITE_OK)
        try:
            db.execute("explain " + statement.text, asked)
        except sqlite3.Error as error:
            assert "one statement" not in str(error)
            return
    assert set(asked) == set(statement.names)
    assert statement.writes or not any((change, "t") in actions for change in CHANGES)
