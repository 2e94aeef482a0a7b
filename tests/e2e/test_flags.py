"""Flags that the tests of their commands leave at the default."""

import json
import sqlite3
import sys
from contextlib import closing
from importlib.metadata import version

import pytest
from click.testing import CliRunner

from reach_sidecar.cli import main
from reach_sidecar.store.open import open_store
from reach_sidecar.store.sqlite import SPARED_ROWS
from reach_sidecar.testing.process import eventually
from tests.support import needs, wire
from tests.support.namespaces import REACH, Network
from tests.support.writes import session


def command(*words):
    done = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def admin_of(sidecar):
    return "--state", sidecar.state, "--admin", sidecar.admin_url.removeprefix("http://")


@pytest.fixture(scope="module")
def policy(upstream):
    return wire.policy(wire.route("shop", "http", upstream.url), tools={"pay": {"route": "shop", "http": "POST /pay"}})


def test_version_is_that_of_the_distribution():
    assert version("agent-reach-sidecar") in command("--version")


def test_route_explains_the_route_that_is_named(tmp_path):
    routes = [
        wire.route("plain", "llm", "http://127.0.0.1:1"),
        wire.route("routed", "llm", "http://127.0.0.1:2", plugins={"router": True}),
    ]
    (file := tmp_path / "policy.yaml").write_text(json.dumps(wire.policy(*routes)))
    plain, routed = (command("route", "--policy", file, "--route", name, "Hello") for name in ("plain", "routed"))
    assert ("No plugin routes" in plain, "No plugin routes" in routed) == (True, False)


def test_console_gives_its_address_as_json(sidecar):
    assert json.loads(command("console", "--json", *admin_of(sidecar)))["url"].startswith(sidecar.admin_url)


def test_settle_records_who_did_it_and_answers_in_json(sidecar, upstream):
    upstream.play(wire.verbatim(b"", wire.hang_up))
    assert wire.send(f"{sidecar.url}/shop/pay", {}, wire.JSON | session()).refusal == (504, "outcome_unknown")
    [write] = json.loads(command("writes", "--json", *admin_of(sidecar)))

    settled = command("writes", "settle", write["id"], "--done", "--by", "olga", "--json", *admin_of(sidecar))

    assert json.loads(settled)["id"] == write["id"]
    assert eventually(lambda: "olga" in json.dumps(sidecar.audit(tool_name="pay")))


def test_exec_shares_the_store_that_it_is_given(reach, policy, upstream, valkey, tmp_path):
    upstream.play()
    headers, other = session(), reach(policy, args=["--store", valkey.url])
    agent = f"import urllib.request as r; r.urlopen(r.Request('{upstream.url}/pay', b'id=7', {headers}))"
    with wire.reach_exec(policy, tmp_path, [sys.executable, "-c", agent], {"REACH_STORE": valkey.url}) as process:
        assert process.wait(wire.PATIENCE) == 0
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert wire.send(f"{other.url}/shop/pay", b"id=7", form | headers).refusal == (200, "replayed")


async def test_past_the_store_limit_old_conversations_are_forgotten(reach, policy, tmp_path):
    (state := tmp_path / "state").mkdir(0o700)
    store = await open_store(None, state, 0)
    await store.update(lambda rows: [rows.put(f"turn:{n}", b"x" * 200, 1000) for n in range(SPARED_ROWS + 100)])
    await store.close()

    reach(policy, folder=tmp_path, args=["--store-limit", "1"])

    with closing(sqlite3.connect(next(state.glob("*.db")))) as db:
        assert eventually(lambda: not db.execute("SELECT 1 FROM rows WHERE key = 'turn:0'").fetchall())
        assert db.execute("SELECT 1 FROM rows WHERE key = ?", [f"turn:{SPARED_ROWS}"]).fetchall()


@pytest.mark.parametrize(
    ("backend", "listing", "rules"),
    [
        ("nftables", "nft list ruleset", ["skuid 4321 return", "redirect to :1234"]),
        ("iptables", "iptables -t nat -S", ["--uid-owner 4321 -j RETURN", "--to-ports 1234"]),
    ],
)
def test_capture_redirects_to_the_port_and_spares_the_user_that_it_is_given(backend, listing, rules):
    needs.program(listing.split()[0])
    with Network() as network:
        network.pod.run([*REACH, "capture", "--backend", backend, "--port", "1234", "--uid", "4321"])
        installed = network.pod.run(listing.split()).stdout
    assert [rule for rule in rules if rule not in installed] == []
