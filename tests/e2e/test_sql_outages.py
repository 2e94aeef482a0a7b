"""SQL tools when the database, the network or the password fails."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.postgres import PASSWORD, Relay
from tests.support.writes import unique

QUICKLY = {"retry": {"backoff": "1ms"}}
ADDED = [{"rows_affected": 1}]
OURS = "from pg_stat_activity where application_name = 'reach'"


@pytest.fixture(scope="module", autouse=True)
def tables(postgres):
    postgres.run("create table log (key text)")


@pytest.fixture
def relay(running, postgres):
    return running(Relay(postgres))


def policy(url, plugins=None, **settings):
    queries = {"look": "select 1 as n", "nap": "select pg_sleep(0.05)", "add": "insert into log values (:key)"}
    tools = {name: {"sql": {"url": url, "query": query, **settings}} for name, query in queries.items()}
    tools["add"]["effect"] = "write"
    return wire.policy(tools=tools, plugins=plugins or {"retry": False})


def call(sidecar, tool, key=None):
    """The rows, or the error's code."""
    body, headers = ({"key": key}, {"Idempotency-Key": key}) if key else (b"{}", {})
    envelope = wire.send(f"{sidecar.url}/_reach/tools/{tool}", body, headers).json()
    return envelope["error"]["code"] if envelope["error"] else envelope["data"]


def times_written(postgres, key):
    return len(postgres.run(f"select 1 from log where key = '{key}'"))


def test_the_sidecar_starts_without_its_database_and_uses_it_as_soon_as_it_is_back(reach, postgres):
    key = unique()
    with postgres.stopped():
        sidecar = reach(policy(postgres.url, QUICKLY))
        assert call(sidecar, "look") == call(sidecar, "add", key) == "unavailable"
    assert [line["attempt"] for line in sidecar.audit(event="result", at_least=2)] == [3, 3]
    assert (call(sidecar, "look"), call(sidecar, "add", key)) == ([{"n": 1}], ADDED)
    assert times_written(postgres, key) == 1


def test_the_breaker_counts_a_database_that_is_down(reach, postgres):
    sidecar = reach(policy(postgres.url, QUICKLY | {"breaker": {"window": 4}}))
    with postgres.stopped():
        call(sidecar, "look")
    assert sidecar.audit(event="breaker", status="open")


def test_a_restart_fails_no_write_and_doubles_none(reach, postgres):
    sidecar, keys = reach(policy(postgres.url)), [unique() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, [sidecar] * 4, ["nap"] * 4))
    postgres.stop()
    postgres.start()
    assert [(call(sidecar, "add", key), times_written(postgres, key)) for key in keys] == [(ADDED, 1)] * 4


def test_a_connection_that_has_gone_silent_fails_no_write(reach, postgres, relay):
    sidecar, key = reach(policy(relay.url)), unique()
    call(sidecar, "add", unique())
    relay.forget()
    assert (call(sidecar, "add", key), times_written(postgres, key)) == (ADDED, 1)


def test_a_write_cut_off_before_its_commit_is_made_again(reach, postgres, relay):
    sidecar, key = reach(policy(relay.url, QUICKLY)), unique()
    relay.cut_after(b"insert")
    assert (call(sidecar, "add", key), times_written(postgres, key)) == (ADDED, 1)
    assert sidecar.audit(event="attempt", status="retrying", code="upstream_failed")


def test_a_write_cut_off_at_its_commit_is_unknown_and_never_made_again(reach, postgres, relay):
    sidecar, key = reach(policy(relay.url, QUICKLY)), unique()
    relay.cut_after(b"commit\0")
    assert call(sidecar, "add", key) == call(sidecar, "add", key) == "outcome_unknown"
    assert times_written(postgres, key) == len(json.loads(sidecar.admin("/api/writes?state=unknown"))) == 1


def test_a_write_that_outlasts_the_tools_timeout_still_ends_and_its_repeat_gets_the_result(reach, postgres):
    hurried, key = policy(postgres.url), unique()
    hurried["tools"]["add"]["timeout"] = "200ms"
    sidecar = reach(hurried)
    with postgres.connect() as holder:
        holder.execute("begin; lock log")
        assert call(sidecar, "add", key) == "outcome_unknown"
    assert eventually(lambda: call(sidecar, "add", key) == ADDED)
    assert times_written(postgres, key) == 1


def test_a_server_that_never_answers_is_unavailable(reach, running, postgres):
    silent = running(wire.Listener(wire.read_to_end))
    sidecar = reach(policy(postgres.url_at(silent.server_address[1]), timeout="200ms"))
    assert call(sidecar, "add", unique()) == "unavailable"


def test_connections_are_bounded_and_closed_at_shutdown(reach, postgres):
    assert eventually(lambda: not postgres.run(f"select 1 {OURS}"))
    abandoned = "select sessions_abandoned from pg_stat_database where datname = 'postgres'"
    sidecar = reach(policy(postgres.url, connections=3))
    before = postgres.run(abandoned)
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(call, [sidecar] * 12, ["nap"] * 12)) == [[{"pg_sleep": ""}]] * 12
    assert postgres.run(f"select count(*) {OURS}") == [(3,)]
    assert sidecar.stop() == 0
    assert eventually(lambda: not postgres.run(f"select 1 {OURS}"))
    assert postgres.run(abandoned) == before


def test_a_password_may_hold_any_character_and_be_rotated(reach, postgres, tmp_path):
    old, new, file = "p@ss/w:rd#1?%41", "new & improved 密码", tmp_path / "password"
    postgres.run(f"create role rotating login password '{old}'")
    file.write_text(old + "\n")
    sidecar = reach(policy(postgres.url_at(postgres.port, "rotating", f"${{file:{file}}}"), {"breaker": False}))
    assert call(sidecar, "look") == [{"n": 1}]
    postgres.run(f"alter role rotating password '{new}'; select pg_terminate_backend(pid, 5000) {OURS}")
    file.write_text(new)
    assert eventually(lambda: call(sidecar, "look") == [{"n": 1}])


def test_no_part_of_a_url_is_shown_but_the_cause_is(reach, postgres):
    causes = {
        postgres.url_at(postgres.port, password=PASSWORD + "x"): "refused the user or the password",
        postgres.url + "_absent": "no database of that name",
        postgres.url + "?sslmode=require": "TLS failed",
        postgres.url_at(postgres.port, password=PASSWORD + "%zz"): "url is not valid",
    }
    env = {f"URL{n}": url for n, url in enumerate(causes)}
    tools = {f"t{n}": {"sql": {"url": f"${{env:URL{n}}}", "query": "select 1"}} for n in range(len(causes))}
    sidecar = reach(wire.policy(tools=tools, plugins={"retry": False}), env=env)
    shown = ""
    for tool, cause in zip(tools, causes.values(), strict=True):
        shown += wire.send(f"{sidecar.url}/_reach/tools/{tool}", b"{}").body.decode()
        assert cause in sidecar.audit(event="result", tool_name=tool, code="unavailable")[0]["reason"]
    shown += sidecar.log() + sidecar.audit_file.read_text() + sidecar.admin("/metrics")
    assert [part for part in (PASSWORD, "keeper", f":{postgres.port}/", "_absent") if part in shown] == []


def test_a_missing_file_is_never_created(reach, tmp_path):
    sidecar = reach(policy(f"sqlite:///{tmp_path}/absent.db"))
    assert call(sidecar, "look") == call(sidecar, "add", unique()) == "unavailable"
    assert list(tmp_path.iterdir()) == []
