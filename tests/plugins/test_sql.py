"""What `reach check` says of a SQL tool, and what holds even where it has not been asked."""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from reach_plugins.sql import IDLE_SECONDS, Query, Sql
from reach_plugins.sql.url import Url
from reach_sidecar.api import Tool
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy.load import load
from reach_sidecar.policy.source import PolicyError
from reach_sidecar.testing import a_call, a_rig
from reach_sidecar.testing.process import eventually

SQLITE, POSTGRES = "sqlite:///shop.db", "postgresql://app:hunter2hunter2@db.invalid/shop"
IDS = {"type": "object", "properties": {"ids": {"type": "array"}}}


def loaded(query, url=POSTGRES, **tool):
    policy = {"version": 1, "tools": {"t": {"sql": {"url": url, "query": query}, **tool}}}
    return load(json.dumps(policy).encode(), Path("policy.yaml"), Catalogue.installed()).tools["t"].tool


@pytest.mark.parametrize(
    ("query", "more", "fault"),
    [
        ("select 1; select 2", {}, "more than one statement"),
        (" -- soon", {}, "begins with nothing"),
        ("commit", {"effect": "write"}, "begins with commit"),
        ("set role admin", {}, "begins with set"),
        ("attach 'other.db' as other", {"url": SQLITE}, "begins with attach"),
        ("select 'a", {}, "' at character 8 that is never closed"),
        ("select $x$ a", {}, "$x$ at character 8 that is never closed"),
        ("select /* /* */ 1", {}, "/* at character 8 that is never closed"),
        ("select 1\0 where false", {}, "NUL"),
        ("select $1", {}, "parameter $1; write it as :name"),
        ("select ?", {"url": SQLITE}, "parameter ?; write it as :name"),
        ("select @id", {"url": SQLITE}, "parameter @id; write it as :name"),
        ("select :id", {"parameters": IDS}, ":id is not among the tool's parameters; add it to their properties, or"),
        ("select :id", {"parameters": {"type": "object"}}, ":id is not among the tool's parameters"),
        ("select 1 where 1 in (:ids)", {"parameters": IDS}, "write `= any(:ids)`"),
        ("select 1 where 1 in (:ids)", {"parameters": IDS, "url": SQLITE}, "json_each(:ids)"),
        ("update t set a = 1", {}, "UPDATE writes, but t is a read; give it `effect: write`"),
        ("with d as (delete from t) select 1", {"effect": "read"}, "DELETE writes"),
        ("select 1", {"url": "mysql://app:hunter2hunter2@db.invalid/shop"}, "write the url as sqlite:///"),
        ("select 1", {"url": "sqlite://shop.db"}, "write the url as sqlite:///"),
        ("select 1", {"url": "${vault:db}"}, "write a secret as"),
    ],
)
def test_a_fault_is_reported_once_with_its_mend(query, more, fault):
    with pytest.raises(PolicyError) as caught:
        loaded(query, **more)
    [line] = str(caught.value).splitlines()
    assert fault in line
    assert "hunter2" not in line


def test_the_schema_comes_from_the_placeholders():
    tool = loaded("select :b, :a, :b")
    assert (tool.effect, tool.has_door) == ("read", True)
    assert (tool.parameters["required"], list(tool.parameters["properties"])) == (["b", "a"], ["b", "a"])


def test_a_policy_can_be_checked_without_its_secrets():
    assert loaded("select :a", "${file:/nowhere/url}").argument_names == {"a"}


def test_only_postgresql_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "reach_plugins.sql.postgres", raising=False)
    assert loaded("select 1", SQLITE).has_door
    with pytest.raises(PolicyError, match=r"install agent-reach-sidecar\[sql\]"):
        loaded("select 1")


@pytest.fixture
def file(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a #1?.db")) as db:
        db.executescript("create table t (a); insert into t values (1)")
    return tmp_path / "a #1?.db"


async def served(plugin, url, query, effect="read"):
    url = url if isinstance(url, Url) else Url.parse(url)
    return await plugin.serve(a_call(tool=Tool("tool", effect=effect)), Query(url=url, query=query))


@pytest.fixture
async def plugin():
    async with a_rig({"sql": (plugin := Sql())}, {"sql": Query(url=Url.parse(SQLITE), query="select 1")}) as rig:
        plugin.clock = rig.clock
        yield plugin


@pytest.mark.parametrize("query", ["update t set a = 2", "drop table t", "create temp table u (a)"])
async def test_sqlite_itself_refuses_a_write_in_a_read(plugin, file, query):
    result = await served(plugin, f"sqlite:///{file}", query)
    assert (result.code, "readonly database" in result.refusal.message) == ("tool_failed", True)
    assert (await served(plugin, f"sqlite:///{file}", "select a from t")).data() == [{"a": 1}]


async def test_sqlite_opens_no_other_file(plugin, file):
    result = await served(plugin, f"sqlite:///{file}", f"explain attach '{file.parent}/other.db' as other")
    assert "not authorized" in result.refusal.message


@pytest.mark.parametrize("query", ["update t set a = 2", "with d as (delete from t returning a) select a from d"])
async def test_postgresql_itself_refuses_a_write_in_a_read(plugin, postgres, query):
    postgres.run("create table if not exists t as select 1 as a")
    result = await served(plugin, postgres.url, query)
    assert (result.code, "read-only transaction" in result.refusal.message) == ("tool_failed", True)
    assert postgres.run("select a from t") == [(1,)]


async def test_a_relative_path_starts_at_the_working_directory(plugin, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    assert (await served(plugin, f"sqlite:///{file.name}", "select a from t")).data() == [{"a": 1}]


async def test_a_file_that_was_replaced_is_read_anew(plugin, file):
    await served(plugin, f"sqlite:///{file}", "select a from t")
    with closing(sqlite3.connect(file.with_name("new"))) as db:
        db.executescript("create table t (a); insert into t values (2)")
    file.with_name("new").replace(file)
    assert (await served(plugin, f"sqlite:///{file}", "select a from t")).data() == [{"a": 2}]


async def test_a_secret_that_comes_late_is_used_unless_it_changes_what_the_query_means(plugin, file):
    url = Url.parse(f"${{file:{file.parent}/url}}")
    assert "cannot read the secret file" in (await served(plugin, url, "select a from t")).refusal.reason
    file.with_name("url").write_text(f"sqlite:///{file}\n")
    assert (await served(plugin, url, "select a from t")).data() == [{"a": 1}]
    assert "other placeholders on sqlite" in (await served(plugin, url, "select a as [:a] from t")).refusal.reason


async def test_a_connection_is_used_again_and_closed_once_it_is_not(plugin, postgres):
    async def backend():
        [row] = (await served(plugin, postgres.url, "select pg_backend_pid() as pid")).data()
        await asyncio.gather(*(task for pool in plugin._pools.values() for task in pool._releasing))
        return row["pid"]

    first = await backend()
    await plugin.clock.advance(IDLE_SECONDS)
    assert await backend() == first
    await plugin.clock.advance(2 * IDLE_SECONDS)
    assert eventually(lambda: not postgres.run(f"select 1 from pg_stat_activity where pid = {first}"))
